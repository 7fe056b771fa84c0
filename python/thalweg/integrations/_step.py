"""Carries a trainer's settings into a Thalweg optimizer's step."""

import math
import weakref

import torch

from thalweg._model.wrappers import real_optimizer
from thalweg.optim._backward_step import refuse
from thalweg.optim._base import Optimizer

_own_limits: weakref.WeakKeyDictionary[Optimizer, float | None] = weakref.WeakKeyDictionary()


def ours(optimizer: torch.optim.Optimizer | None) -> Optimizer | None:
    """The Thalweg optimizer inside a trainer's wrapper, or None. Call it before a checkpoint is loaded."""
    inner = None if optimizer is None else real_optimizer(optimizer)
    if not isinstance(inner, Optimizer):
        return None
    _own_limits.setdefault(inner, inner.param_groups[0]["max_grad_norm"])
    return inner


def steps_in_backward(optimizer: Optimizer) -> bool:
    return optimizer._stepper.in_backward is not None


def check_in_backward(optimizer: Optimizer, settings: dict[str, object]) -> None:
    """Refuse each of the settings that is on. Its key says what it is and how to turn it off."""
    if steps_in_backward(optimizer) and (causes := [cause for cause, is_on in settings.items() if is_on]):
        refuse(f"with {'; or with '.join(causes)}")


def clip_in_step(optimizer: Optimizer, limit: float | None, *, measure: bool) -> None:
    """With a limit of its own as well, the optimizer clips at the lower, as two passes would."""
    limits = [one for one in (_own_limits[optimizer], limit) if one]
    wanted = min(limits, default=math.inf if measure and not steps_in_backward(optimizer) else None)
    for options in (optimizer.defaults, *optimizer.param_groups):
        options["max_grad_norm"] = wanted
