"""Nesterov's method in the forms that PyTorch lacks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg import _core
from thalweg._engine.loan import Copies
from thalweg._engine.norm import NormGroup
from thalweg._engine.sums import Combiner
from thalweg._engine.tensors import mark_written, realign
from thalweg._uninterrupted import uninterrupted
from thalweg.optim._base import Loss, Optimizer


class NAG(Optimizer):
    """Nesterov's accelerated gradient (Nesterov 1983; Sutskever et al. 2013).

    For everyday training use `SGD(nesterov=True)`, which is the same method in less memory.

    Args:
        lr: The learning rate, as a float or a tensor.
        momentum: The momentum factor.
        weight_decay: The L2 penalty, which is added to the gradient.
        form: "look-ahead" takes the gradient at a shifted point, so `step` needs a closure, and the optimizer
            keeps a copy of the weights while that runs. "difference" keeps the previous gradient instead.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.NAG(model.parameters(), lr=0.1)
        >>> def closure():
        ...     opt.zero_grad()
        ...     loss = model(torch.ones(8, 4)).square().mean()
        ...     loss.backward()
        ...     return loss
        >>> loss = opt.step(closure)
    """

    _rule = "NAG"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        form: Literal["look-ahead", "difference"] = "look-ahead",
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        master_weights: bool = True,
        grad_norm_group: NormGroup = None,
    ) -> None:
        self._set_up(locals())

    @functools.cached_property
    def _combiner(self) -> Combiner:
        return Combiner()

    def _evaluate(self, closure: Callable[[], Loss] | None) -> Loss | None:
        groups = [group for group in self.param_groups if group["form"] == "look-ahead"]
        # At lr = 0 there is no shift, which lets torch.distributed.checkpoint create the state.
        if closure is None and any(group["lr"] != 0 for group in groups):
            raise ValueError(
                "look-ahead NAG needs the gradient at a shifted point: call step(closure), or use "
                "form='difference' or SGD(nesterov=True), which are the same method"
            )
        with self._shifted(groups):
            return super()._evaluate(closure)

    @uninterrupted
    def _shifted(self, groups: list[dict[str, Any]]) -> Iterator[None]:
        shifts: dict[Tensor, float] = {}
        for group in groups:
            _core.check_group(self._rule, group)
            for param in filter(self.state.get, group["params"]):
                self._conform(group, param)
                shifts.setdefault(param, -float(group["lr"]) * float(group["momentum"]))
        unshifted = Copies(shifts)
        try:
            for param, shift in shifts.items():
                realign(param)
                self._combiner.combine([param, self.state[param]["momentum_buffer"]], [1, shift], param)
            mark_written(*shifts)
            yield
        finally:
            unshifted.put_back()
