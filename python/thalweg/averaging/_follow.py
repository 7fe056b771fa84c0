"""Ties an average to an optimizer's steps."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from thalweg._compat import not_compiled
from thalweg._engine.step import Follower, stepper_of
from thalweg._engine.tensors import local


class Sampler(Follower, Protocol):
    """What the hooks ask of an average."""

    def _before_any_step(self) -> None: ...
    def _check_not_applied(self, action: str) -> None: ...
    def _sample(self, *, forced: bool, skipped: Tensor | None = None, by: object = None) -> None: ...


def may_be_dummy_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this could be the step with which torch.distributed.checkpoint creates state."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return not optimizer.state and all(not getattr(lr, "is_cuda", False) and lr == 0 for lr in rates)


def has_gradient(optimizer: torch.optim.Optimizer) -> bool:
    """A warm-up may start at lr = 0 too, but not with gradients that are all zero."""
    grads = (param.grad for group in optimizer.param_groups for param in group["params"])
    return any(grad is not None and local(grad).any() for grad in grads)


def _ids(optimizer: torch.optim.Optimizer) -> set[int]:
    return {id(param) for group in optimizer.param_groups for param in group["params"]}


def check_shared(params: Iterable[Tensor], optimizer: torch.optim.Optimizer) -> None:
    if _ids(optimizer).isdisjoint(map(id, params)):
        raise ValueError(
            "the average's model shares no parameter with its optimizer, so it would never move. Give it the "
            "model that is trained, and not a copy; or leave out the optimizer, and call update() "
            "after each step"
        )


def follow(average: Sampler, optimizer: torch.optim.Optimizer | None) -> Callable[[], object]:
    """Start following, and return the call that stops it. The optimizer does not keep the average alive."""
    _watch_all_optimizers()
    _averages.add(average)
    if optimizer is None:
        return lambda: None
    _watches[average] = _Watch(optimizer)
    reference: Any = weakref.ref(average)
    followers = stepper.followers if (stepper := stepper_of(optimizer)) else weakref.WeakSet[Follower]()
    followers.add(average)

    def stop() -> None:
        _watches.pop(reference(), None)
        followers.discard(reference())

    return stop


class _Watch:
    """Samples after the steps that our own pass does not.

    Those are the followed optimizer's if it is not ours, and those of any that has taken its place: a new one
    over the same parameters, or the one inside a wrapper whose own `step` is never called. An optimizer that
    steps beside the followed one, or inside its step, adds no samples.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._followed = self._leader = weakref.ref(optimizer)
        self._led = _ids(optimizer)
        self._beside: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._newcomers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        """Those that have stepped once since the leader did."""
        self._stepping: int | None = None  # The optimizer whose step is to be sampled.
        self._in_leaders_step = self._may_be_dummy = False
        self._skipped_before: Tensor | None = None

    def _takes_the_lead(self, optimizer: torch.optim.Optimizer) -> bool:
        if optimizer is self._followed():
            self._beside.update(filter(None, [self._leader()]))
            return True
        if optimizer in self._beside:
            return False
        own = _ids(optimizer)
        led = self._led if (leader := self._leader()) is None else _ids(leader)
        if optimizer in self._newcomers or (led <= own and not self._in_leaders_step):
            return True
        (self._beside if own.isdisjoint(led) else self._newcomers).add(optimizer)
        return False

    def before(self, average: Sampler, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is not self._leader():
            if not self._takes_the_lead(optimizer):
                return
            self._leader, self._led = weakref.ref(optimizer), _ids(optimizer)
            self._newcomers.discard(optimizer)
        if self._newcomers:
            self._beside |= self._newcomers
            self._newcomers.clear()
        self._in_leaders_step, self._stepping = True, None
        if optimizer is self._followed() and stepper_of(optimizer):
            return
        average._check_not_applied("step the optimizer")
        self._stepping = id(optimizer)
        self._may_be_dummy = may_be_dummy_step(optimizer)
        self._skipped_before = _skipped_steps(optimizer)

    def after(self, average: Sampler, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is self._leader():
            self._in_leaders_step = False
        if self._stepping != id(optimizer):
            return
        self._stepping = None
        if self._may_be_dummy and not has_gradient(optimizer):  # Only now has a closure made the gradients.
            return
        skipped = getattr(optimizer, "found_inf", None)  # GradScaler sets this on fused optimizers.
        if self._skipped_before is not None and (now := _skipped_steps(optimizer)) is not None:
            skipped = now - self._skipped_before.to(now.device)
        average._sample(
            forced=False, skipped=None if skipped is None else torch.as_tensor(skipped), by=optimizer
        )


_averages: weakref.WeakSet[Sampler] = weakref.WeakSet()
_watches: weakref.WeakKeyDictionary[Sampler, _Watch] = weakref.WeakKeyDictionary()


@not_compiled
def _before(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for average in list(_averages):
        average._before_any_step()
    for average, watch in list(_watches.items()):
        watch.before(average, optimizer)


@not_compiled
def _after(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for average, watch in list(_watches.items()):
        watch.after(average, optimizer)


@functools.cache
def _watch_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)


def _skipped_steps(optimizer: torch.optim.Optimizer) -> Tensor | None:
    """The count of one of ours, which may be inside a ZeroRedundancyOptimizer."""
    inner: Any = getattr(optimizer, "optim", optimizer)
    return inner.skipped_steps if stepper_of(inner) else None
