"""Nesterov's method in the forms that PyTorch lacks."""

import functools
from collections.abc import Callable
from typing import Literal, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._engine.state import Group
from thalweg._engine.tensors import mark_written, realign
from thalweg._interrupts import Undo, undone_after
from thalweg._model.swap import Copies
from thalweg.optim._base import Loss, Optimizer
from thalweg.optim._options import Shared
from thalweg.optim._rule import Rule


class _NAGRule(Rule):
    def needs_every_gradient(self, group: Group) -> str | None:
        looks_ahead = group["form"] == "look-ahead"
        return (
            "look-ahead NAG, which puts the weights back after backward: use form='difference'"
            if looks_ahead
            else None
        )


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

    _rule = _NAGRule("NAG")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0,
        *,
        form: Literal["look-ahead", "difference"] = "look-ahead",
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())

    def _evaluate(self, closure: Callable[[], Loss] | None) -> Loss | None:
        groups = [group for group in self.param_groups if group["form"] == "look-ahead"]
        # At lr = 0 there is no shift, which lets torch.distributed.checkpoint create the state.
        if closure is None and any(group["lr"] != 0 for group in groups):
            raise ValueError(
                "look-ahead NAG needs the gradient at a shifted point: call step(closure), or use "
                "form='difference' or SGD(nesterov=True), which are the same method"
            )
        with undone_after(functools.partial(self._shift, groups)):
            return super()._evaluate(closure)

    def _shift(self, groups: list[Group], undo: Undo) -> None:
        shifts: dict[Tensor, float] = {}
        for group in groups:
            self._rule.check(group)
            for param in filter(self.state.get, group["params"]):
                self._initialize(group, param)
                shifts.setdefault(param, -float(group["lr"]) * float(group["momentum"]))
        undo.append(Copies(shifts).put_back)
        for param, shift in shifts.items():
            realign(param)
            self._stepper.kernels.combine([param, self.state[param]["momentum_buffer"]], [1, shift], param)
        mark_written(*shifts)
