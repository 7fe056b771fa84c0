"""Ties an average to the steps of the optimizers that it is given, and refuses those that it cannot place."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from thalweg._compat import not_compiled
from thalweg._engine.accumulators import Accumulators
from thalweg._engine.step import stepper_of
from thalweg._engine.tensors import has_gradient, may_be_dummy_step
from thalweg.averaging._tracked import Tracked


class Sampler(Protocol):
    """What is asked of an average."""

    _tracked: Tracked

    def _check_not_applied(self, action: str) -> None: ...
    def _plan(self, *, forced: bool) -> Accumulators: ...
    def _sample(
        self, *, forced: bool, skipped: Tensor | None = None, by: Optimizer | None = None
    ) -> None: ...


class Following:
    """One of ours samples inside its own step, and any other optimizer by a hook after it.

    Only the average keeps this alive, so dropping the average ends the following.
    """

    def __init__(self, average: Sampler) -> None:
        self.followed: list[Optimizer] = []
        self.ignored: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.has_stepped = False
        self._reference = weakref.ref(average)
        self._checked: set[int] = set()
        self._stepping: int | None = None
        """The id of the optimizer whose step a hook is to sample."""
        self._may_be_dummy = False
        self._skipped_before: Tensor | None = None
        _hook_all_optimizers()
        _all.add(self)

    @property
    def _average(self) -> Sampler:
        return self._reference()  # type: ignore[return-value]

    def add(self, optimizer: Optimizer) -> None:
        self.ignored.discard(optimizer)
        self.followed += [] if optimizer in self.followed else [optimizer]
        if stepper := stepper_of(optimizer):
            stepper.followers.add(self)

    def remove(self, optimizer: Optimizer) -> None:
        self.followed = [one for one in self.followed if one is not optimizer]
        self._checked.discard(id(optimizer))
        self._stepping = None
        if stepper := stepper_of(optimizer):
            stepper.followers.discard(self)

    def part_in_step(self, optimizer: Optimizer) -> Accumulators | None:
        if self._reference() is None or (may_be_dummy_step(optimizer) and not _has_gradient(optimizer)):
            return None
        self._note_step(optimizer)
        return self._average._plan(forced=False)

    def _trains_the_model(self, optimizer: Optimizer) -> bool:
        ours = set(map(id, self._average._tracked.refresh().values()))
        return any(id(param) in ours for group in optimizer.param_groups for param in group["params"])

    def _note_step(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._checked and not self._trains_the_model(optimizer):
            raise ValueError(
                "the average's model shares no parameter with its optimizer, so it would never move. Give "
                "it the model that is trained, and not a copy; or leave out the optimizer, and call "
                "update() after each step"
            )
        self._checked.add(id(optimizer))
        self.has_stepped = True

    def before(self, optimizer: Optimizer) -> None:
        if self._reference() is None:  # A traceback may keep this alive for longer.
            return
        self._average._tracked.wake()
        if optimizer in self.followed:
            if not stepper_of(optimizer):
                self._expect(optimizer)
        elif not self.followed or any(optimizer in (one, *_inside(one)) for one in self.ignored):
            return
        elif wrapper := next((one for one in self.followed if optimizer in _inside(one)), None):
            if self._stepping != id(wrapper):  # Some wrappers, such as SAM, have no `step` of their own.
                self._expect(optimizer)
        elif set(self.followed).isdisjoint(_inside(optimizer)) and self._trains_the_model(optimizer):
            raise RuntimeError(
                f"this {type(optimizer).__name__} would change weights of which there is an "
                f"{type(self._average).__name__}, but that was not given it. Call follow(optimizer) on the "
                "average to sample its steps, ignore(optimizer) not to, or detach() if the average is "
                "finished"
            )

    def _expect(self, optimizer: Optimizer) -> None:
        self._average._check_not_applied("step the optimizer")
        self._stepping, self._may_be_dummy = id(optimizer), may_be_dummy_step(optimizer)
        self._skipped_before = _skipped_steps(optimizer)

    def after(self, optimizer: Optimizer) -> None:
        if self._stepping != id(optimizer) or self._reference() is None:
            return
        self._stepping = None
        if self._may_be_dummy and not _has_gradient(optimizer):  # Only now has a closure made the gradients.
            return
        skipped = getattr(optimizer, "found_inf", None)  # GradScaler sets this on fused optimizers.
        if self._skipped_before is not None and (now := _skipped_steps(optimizer)) is not None:
            skipped = now - self._skipped_before.to(now.device)
        self._note_step(optimizer)
        self._average._sample(
            forced=False, skipped=None if skipped is None else torch.as_tensor(skipped), by=optimizer
        )


def _inside(wrapper: Optimizer, around: tuple[Optimizer, ...] = ()) -> Iterator[Optimizer]:
    """The optimizers that this one holds, as ZeRO and Lookahead do."""
    for name, value in vars(wrapper).items():
        for one in value if isinstance(value, list | tuple) and name != "param_groups" else (value,):
            if isinstance(one, Optimizer) and one not in (wrapper, *around):
                yield one
                yield from _inside(one, (wrapper, *around))


def _has_gradient(optimizer: Optimizer) -> bool:
    return any(has_gradient(param) for group in optimizer.param_groups for param in group["params"])


def _skipped_steps(optimizer: Optimizer) -> Tensor | None:
    """The count of one of ours, which may be inside a wrapper."""
    ours: list[Any] = [one for one in (optimizer, *_inside(optimizer)) if stepper_of(one)]
    return ours[0].skipped_steps if len(ours) == 1 else None


_all: weakref.WeakSet[Following] = weakref.WeakSet()


@not_compiled
def _before(optimizer: Optimizer, *_: object) -> None:
    for following in list(_all):
        following.before(optimizer)


@not_compiled
def _after(optimizer: Optimizer, *_: object) -> None:
    for following in list(_all):
        following.after(optimizer)


@functools.cache
def _hook_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)
