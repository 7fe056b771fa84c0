"""Ties an average to an optimizer's steps."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from thalweg._driver import not_compiled
from thalweg._tensors import local
from thalweg.optim._base import Optimizer

if TYPE_CHECKING:
    from thalweg.averaging._average import Average


def real_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer inside the wrappers of accelerate and Lightning, which may not step it on every call."""
    while any(
        cls.__name__ in ("AcceleratedOptimizer", "LightningOptimizer") for cls in type(optimizer).__mro__
    ):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}; it must be a torch.optim.Optimizer or None"
        )
    return optimizer


def is_dummy_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is the step with which torch.distributed.checkpoint creates state, and not training.

    A warm-up may start at lr = 0 too, but not with gradients that are all zero.
    """
    groups = optimizer.param_groups
    if optimizer.state or any(getattr(g.get("lr"), "is_cuda", False) or g.get("lr") != 0 for g in groups):
        return False
    return not any(p.grad is not None and local(p.grad).any() for group in groups for p in group["params"])


def follow(average: "Average", optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    """Start following, and return the call that stops it. The optimizer does not keep the average alive."""
    if isinstance(optimizer, Optimizer):
        optimizer._averages.add(average)
        reference: Any = weakref.ref(average)
        return lambda: optimizer._averages.discard(reference())
    return weakref.finalize(average, _Hooks(weakref.proxy(average), optimizer).remove)


class _Hooks:
    """Samples after any other optimizer's step."""

    def __init__(self, average: "Average", optimizer: torch.optim.Optimizer) -> None:
        self._average = average
        self._pending = False
        self._skipped_before: Tensor | None = None
        self._handles = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @not_compiled
    def _before(self, optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
        self._average._check_not_applied("step the optimizer")
        self._pending = not is_dummy_step(optimizer)
        self._skipped_before = _skipped_steps(optimizer)

    @not_compiled
    def _after(self, optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
        # A subclass that calls super().step() fires each hook twice.
        if not self._pending:
            return
        self._pending = False
        skipped = getattr(optimizer, "found_inf", None)  # GradScaler sets this on fused optimizers.
        if self._skipped_before is not None and (now := _skipped_steps(optimizer)) is not None:
            skipped = now - self._skipped_before.to(now.device)
        self._average._sample(forced=False, skipped=None if skipped is None else torch.as_tensor(skipped))


def _skipped_steps(optimizer: torch.optim.Optimizer) -> Tensor | None:
    """The count of one of ours inside a ZeroRedundancyOptimizer."""
    inner = getattr(optimizer, "optim", None)
    return inner.skipped_steps if isinstance(inner, Optimizer) else None
