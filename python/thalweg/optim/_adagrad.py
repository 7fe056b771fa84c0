"""The rules that divide by accumulated squares, with no bias correction. docs/rules.md has the equations."""

import dataclasses
import functools
from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._engine.seed import choose_seed
from thalweg._engine.state import Group, ParamState
from thalweg.optim._base import Optimizer
from thalweg.optim._options import Shared
from thalweg.optim._rule import Rule


@dataclasses.dataclass(eq=False)
class _AdagradRule(Rule):
    start: float = 0
    """As in PyTorch, the sums start from the constructor's value and never from a group's."""

    def converted(self, group: Group, param: Tensor, old: ParamState) -> ParamState:
        return super().converted(group | {"initial_accumulator_value": self.start}, param, old)


_adagrad_rule = functools.partial(_AdagradRule, "Adagrad", torch.optim.Adagrad, {"eps_inside_root": False})


class Adagrad(Optimizer, torch.optim.Adagrad):
    """Adagrad, which divides by the root of the sum of squared gradients (Duchi et al. 2011).

    A fused drop-in replacement for `torch.optim.Adagrad`.

    Args:
        lr: The learning rate, as a float or a tensor.
        lr_decay: Step t uses the learning rate `lr / (1 + (t - 1) * lr_decay)`.
        weight_decay: The L2 penalty, which is added to the gradient.
        initial_accumulator_value: The starting value of the sum. As in PyTorch, a group cannot override it.
        eps: Added to the denominator for numerical stability.
        eps_inside_root: Divide by `sqrt(sum + eps)` instead of `sqrt(sum) + eps`. Not in PyTorch.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.Adagrad(model.parameters(), lr=1e-2)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    def __init__(  # type: ignore[misc]  # PyTorch takes some shared options by position.
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        eps_inside_root: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())
        choose_seed(self.param_groups, needs_gradient=False, grad_bits=self._stepper.memory.grad_bits)
        for group in self.param_groups:
            for param in group["params"]:
                if param.device.type in ("cpu", "cuda") and (param.is_floating_point() or param.is_complex()):
                    self._initialize(group, param)

    def _rule_of(self, group: Group) -> Rule:
        # The constructor checks its defaults before it has stored them.
        return _adagrad_rule(getattr(self, "defaults", group)["initial_accumulator_value"])

    def share_memory(self) -> None:
        """Move the optimizer state to shared memory, for processes that train one model (Hogwild)."""
        for state in self.state.values():
            for key in state.keys() - {"step"}:
                state[key].share_memory_()


class RMSprop(Optimizer, torch.optim.RMSprop):
    """RMSprop, which divides by the root of a moving average of squared gradients (Hinton 2012).

    A fused drop-in replacement for `torch.optim.RMSprop`.

    Args:
        lr: The learning rate, as a float or a tensor.
        alpha: The decay rate of the moving average, v.
        eps: Added to the denominator for numerical stability.
        weight_decay: The L2 penalty, which is added to the gradient.
        momentum: The momentum factor.
        centered: Normalize by the gradient's variance instead of its mean square (Graves 2013).
        eps_inside_root: Divide by `sqrt(v + eps)` instead of `sqrt(v) + eps`. Not in PyTorch.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.RMSprop(model.parameters(), lr=1e-3, momentum=0.9)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    _rule = Rule("RMSprop", torch.optim.RMSprop, {"eps_inside_root": False})

    def __init__(  # type: ignore[misc]  # PyTorch takes some shared options by position.
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        eps_inside_root: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())


class Adadelta(Optimizer, torch.optim.Adadelta):
    """Adadelta, which scales each update by the size of recent updates (Zeiler 2012).

    A fused drop-in replacement for `torch.optim.Adadelta`.

    Args:
        lr: The learning rate, as a float or a tensor. The paper has none, which is the same as 1.
        rho: The decay rate of the moving averages of squared gradients and squared updates.
        eps: Added inside both square roots for numerical stability.
        weight_decay: The L2 penalty, which is added to the gradient.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.Adadelta(model.parameters(), rho=0.9)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    _rule = Rule("Adadelta", torch.optim.Adadelta)

    def __init__(  # type: ignore[misc]  # PyTorch takes some shared options by position.
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())
