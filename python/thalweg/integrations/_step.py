"""Carries a trainer's settings into a Thalweg optimizer's step."""

import math
import weakref
from typing import Any

import torch

from thalweg._engine.step import stepper_of
from thalweg._model.wrappers import names_by_id, real_optimizer

_own_limits: weakref.WeakKeyDictionary[torch.optim.Optimizer, float | None] = weakref.WeakKeyDictionary()


def ours(optimizer: torch.optim.Optimizer | None) -> Any:
    """The Thalweg optimizer inside a trainer's wrapper, or None. Call it before a checkpoint is loaded."""
    if optimizer is None or not stepper_of(inner := real_optimizer(optimizer)):
        return None
    _own_limits.setdefault(inner, inner.param_groups[0]["max_grad_norm"])
    return inner


def learn_names(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
    if (stepper := stepper_of(optimizer)) is not None:
        stepper.names = names_by_id(model)


def steps_in_backward(optimizer: torch.optim.Optimizer) -> bool:
    return (stepper := stepper_of(optimizer)) is not None and stepper.in_backward is not None


def check_in_backward(optimizer: torch.optim.Optimizer, settings: dict[str, object]) -> None:
    """Refuse each of the settings that is on. Its key says what it is and how to turn it off."""
    if steps_in_backward(optimizer) and (causes := [cause for cause, is_on in settings.items() if is_on]):
        raise RuntimeError(f"step_in_backward cannot be used with {'; or with '.join(causes)}")


def clip_in_step(optimizer: torch.optim.Optimizer, limit: float | None, *, measure: bool) -> None:
    """With a limit of its own as well, the optimizer clips at the lower, as two passes would."""
    limits = [one for one in (_own_limits[optimizer], limit) if one]
    wanted = min(limits, default=math.inf if measure and not steps_in_backward(optimizer) else None)
    for options in (optimizer.defaults, *optimizer.param_groups):
        options["max_grad_norm"] = wanted
