"""Nesterov's method in the forms that PyTorch lacks."""

import functools
from collections.abc import Callable
from typing import Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg import _core
from thalweg._engine import modules
from thalweg._engine.norm import NormGroup
from thalweg._engine.sums import Combiner
from thalweg._engine.tensors import local
from thalweg.optim._base import Loss, Optimizer


class NAG(Optimizer):
    """Nesterov's accelerated gradient.

    The look-ahead form takes the gradient at a shifted point, so `step` needs a closure, and the optimizer
    keeps a copy of the weights while that runs. `form="difference"` needs neither. For everyday training,
    `SGD(nesterov=True)` is the same method with less state.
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
        unshifted: dict[Tensor, Tensor] = {}
        try:
            for group in groups:
                _core.check_group(self._rule, group)
                shift = -float(group["lr"]) * float(group["momentum"])
                for param in group["params"]:
                    if self.state.get(param) and param not in unshifted:
                        self._conform(group, param)
                        unshifted[param] = local(param).detach().clone()
                        self._combiner.combine(
                            [param, self.state[param]["momentum_buffer"]], [1, shift], param
                        )
            return super()._evaluate(closure)
        finally:
            for param, saved in reversed(unshifted.items()):
                modules.assign(param, saved)
