"""Stochastic gradient descent. docs/rules.md has the equations."""

from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._engine import state
from thalweg._engine.state import Group, ParamState
from thalweg.optim._base import Optimizer
from thalweg.optim._options import Shared
from thalweg.optim._rule import Rule


class _SGDRule(Rule):
    def converted(self, group: Group, param: Tensor, old: ParamState) -> ParamState:
        # PyTorch's SGD keeps no count, and takes a missing buffer to mean the first step with momentum.
        started = any(old.get(key) is not None for key in ("momentum_buffer", "momentum_buffer_codes"))
        if started and old.get("step") is None:
            old["step"] = 1
        elif not started and group["momentum"] != 0:
            old["step"] = 0
        return state.converted(self, group, param, old, fresh=not started)

    def is_saved(self, group: Group, live: ParamState) -> bool:
        # A skipped first step leaves a zero buffer. PyTorch would take it for one in use, and dampen.
        return not (group["dampening"] and live.get("step") == 0)

    def as_stock(self, param: Tensor, live: ParamState, dtype: torch.dtype | None = None) -> ParamState:
        # PyTorch would let the count go stale.
        return {key: value for key, value in super().as_stock(param, live, dtype).items() if key != "step"}


class SGD(Optimizer, torch.optim.SGD):
    """Stochastic gradient descent, with optional momentum (Polyak 1964) or Nesterov momentum.

    A fused drop-in replacement for `torch.optim.SGD`.

    Args:
        lr: The learning rate, as a float or a tensor.
        momentum: The momentum factor. With 0 there is no momentum buffer.
        dampening: The gradient enters the momentum buffer multiplied by `1 - dampening`.
        weight_decay: The L2 penalty, which is added to the gradient.
        nesterov: Use Nesterov momentum (Sutskever et al. 2013). It needs `momentum` above 0 and no dampening.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    _rule = _SGDRule("SGD", torch.optim.SGD)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        if nesterov and momentum == 0:
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        self._set_up(locals())
