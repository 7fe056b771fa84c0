"""Ties an average to an optimizer's steps."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from thalweg._engine.step import Follower
from thalweg._engine.tensors import local, not_compiled
from thalweg.optim._base import Optimizer


class Sampler(Follower, Protocol):
    """What the hooks ask of an average."""

    def _check_not_applied(self, action: str) -> None: ...
    def _sample(self, *, forced: bool, skipped: Tensor | None = None) -> None: ...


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


def may_be_dummy_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this could be the step with which torch.distributed.checkpoint creates state."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return not optimizer.state and all(not getattr(lr, "is_cuda", False) and lr == 0 for lr in rates)


def has_gradient(optimizer: torch.optim.Optimizer) -> bool:
    """A warm-up may start at lr = 0 too, but not with gradients that are all zero."""
    grads = (param.grad for group in optimizer.param_groups for param in group["params"])
    return any(grad is not None and local(grad).any() for grad in grads)


def follow(average: Sampler, optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    """Start following, and return the call that stops it. The optimizer does not keep the average alive."""
    if isinstance(optimizer, Optimizer):
        optimizer._followers.add(average)
        reference: Any = weakref.ref(average)
        return lambda: optimizer._followers.discard(reference())
    return weakref.finalize(average, _Hooks(weakref.proxy(average), optimizer).remove)


class _Hooks:
    """Samples after any other optimizer's step."""

    def __init__(self, average: Sampler, optimizer: torch.optim.Optimizer) -> None:
        self._average = average
        self._pending = self._may_be_dummy = False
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
        self._pending = True
        self._may_be_dummy = may_be_dummy_step(optimizer)
        self._skipped_before = _skipped_steps(optimizer)

    @not_compiled
    def _after(self, optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
        # A subclass that calls super().step() fires each hook twice.
        if not self._pending:
            return
        self._pending = False
        if self._may_be_dummy and not has_gradient(optimizer):  # Only now has a closure made the gradients.
            return
        skipped = getattr(optimizer, "found_inf", None)  # GradScaler sets this on fused optimizers.
        if self._skipped_before is not None and (now := _skipped_steps(optimizer)) is not None:
            skipped = now - self._skipped_before.to(now.device)
        self._average._sample(forced=False, skipped=None if skipped is None else torch.as_tensor(skipped))


def _skipped_steps(optimizer: torch.optim.Optimizer) -> Tensor | None:
    """The count of one of ours inside a ZeroRedundancyOptimizer."""
    inner = getattr(optimizer, "optim", None)
    return inner.skipped_steps if isinstance(inner, Optimizer) else None
