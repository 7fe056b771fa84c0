"""Rules that are tensor code: they give each weight's direction, and the engine commits it.

A step is several of the engine's. The first checks everything and settles the clip and the skip. Each batch
of directions is then committed as the gradient of plain SGD, which brings the remainder and the averages with
it. The last steps any groups that have a C++ rule.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from thalweg import _core
from thalweg._engine import state
from thalweg._engine.accumulators import Accumulators
from thalweg._engine.opened import Opener
from thalweg._engine.state import Entry
from thalweg._engine.step import Group, Work
from thalweg._engine.tensors import is_sharded, is_under_fsdp1, local
from thalweg.optim._base import Optimizer

_COMMIT = {"thalweg_rule": "SGD", "momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}


class Member(NamedTuple):
    param: Tensor
    place: int
    """Among all the optimizer's parameters."""


class Batch(NamedTuple):
    group: int
    members: list[Member]


class TensorRule(Optimizer):
    _rule = "SGD"
    _fixed_options: ClassVar[dict[str, Any]] = {"differentiable": False}

    def _narrow(self) -> dict[str, _core.Format]:
        """The states that may be 8-bit."""
        raise NotImplementedError

    def _first_state(self, group: Group, param: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def _batches_in(self, group: Group, members: list[Member]) -> Iterator[list[Member]]:
        raise NotImplementedError

    def _directions(self, group: Group, members: list[Member], opener: Opener) -> tuple[list[Tensor], float]:
        """Return each one's local direction, and a factor for them all."""
        raise NotImplementedError

    def _is_tensor_code(self, group: Group) -> bool:
        return True

    def _decay(self, group: Group) -> Any:
        """The decoupled weight decay that the engine is to apply."""
        return 0

    def _engine_group(self, group: Group) -> Group:
        return group | _COMMIT | {"weight_decay": self._decay(group), "thalweg_group": group}

    def _work(self, averages: list[Accumulators]) -> Work:
        work = super()._work(averages)
        work.groups = [self._engine_group(group) for group in work.groups]
        return work

    @functools.cached_property
    def _coder(self) -> _core.Engine:
        return _core.Engine()

    @functools.cached_property
    def _known(self) -> dict[int, Hashable]:
        """By a parameter's id, the form of its state when it was last conformed."""
        return {}

    @functools.cached_property
    def _handed_over(self) -> set[int]:
        return set()

    def _conformed(self, group: Group, param: Tensor, entry: Entry) -> Entry:
        group = group.get("thalweg_group", group)
        fresh = all(value is None for value in entry.values())
        in_tensor_code = self._is_tensor_code(group)
        if in_tensor_code and (param.is_complex() or is_under_fsdp1(param)):
            raise ValueError(
                f"{type(self).__name__} takes no complex parameter, and none that FSDP1 has flattened"
            )
        entry = state.conformed(
            self._rule, self._engine_group(group), param, entry, fresh=fresh or in_tensor_code
        )
        if not in_tensor_code:
            return entry
        with torch.no_grad():
            return state.with_own(
                group, param, entry, self._first_state(group, param), self._narrow(), fresh=fresh
            )

    def _form_of(self, group: Group, param: Tensor) -> Hashable:
        tensors = (("", param), *self.state.get(param, {}).items())
        forms = ((key, t.shape, t.dtype, t.device) if isinstance(t, Tensor) else None for key, t in tensors)
        return group["state_bits"], *forms

    def _batches(self) -> list[Batch]:
        """They do not depend on which parameters have gradients."""
        batches, place = [], 0
        for index, group in enumerate(self.param_groups):
            members = [Member(param, place + i) for i, param in enumerate(group["params"])]
            place += len(members)
            if self._is_tensor_code(group):
                batches += [Batch(index, batch) for batch in self._batches_in(group, members)]
        return batches

    @contextlib.contextmanager
    def _opened(self, member: Member, opener: Opener) -> Iterator[dict[str, Tensor]]:
        param = member.param
        first = self._shards[id(param)][2] if is_sharded(param) else 0
        with self._blaming(param), opener.state(param, self.state[param], member.place, first) as opened:
            yield opened

    def _run(self, work: Work) -> None:
        for group in self.param_groups:
            self._check_own_options(group)
        self._handed_over.clear()
        outcome = self._driver.run(dataclasses.replace(work, averages=[], only_decides=True, gradients={}))
        factor, skip = (None, None) if outcome is None else outcome
        if skip is not None and not skip.is_cuda:
            if skip:
                return
            factor, skip = None if factor == 1 else factor, None

        left = {
            id(param): param
            for group in self.param_groups
            for param in group["params"]
            if param.grad is not None
            and (work.chosen is None or id(param) in work.chosen)
            and id(param) not in self._handed_over
        }
        batches = [
            Batch(group, own)
            for group, members in self._batches()
            if (own := [m for m in members if id(m.param) in left])
        ]
        self._get_ready(batches)
        piece = dataclasses.replace(work, decided=True, measures_norm=False, grad_scale=None, found_inf=skip)
        opener = Opener(self._coder, self._narrow(), factor, skip)
        places = [{id(param): i for i, param in enumerate(average.params)} for average in work.averages]
        stepped: set[int] = set()
        for batch in batches:
            chosen = {id(member.param): member.param for member in batch.members}
            # Each piece starts from the averages' counts as they were, so that all take the same sample.
            averages = [
                average.part([own[key] for key in chosen if key in own], average.counts.clone())
                for average, own in zip(work.averages, places, strict=True)
            ]
            self._commit(batch, opener, dataclasses.replace(piece, chosen=chosen, averages=averages))
            stepped.update(chosen)

        piece.chosen = {key: param for key, param in left.items() if key not in stepped}
        piece.averages = [average.without(stepped) for average in work.averages]
        piece.grad_scale = None if factor is None else factor.reciprocal()
        if piece.chosen or piece.averages:
            self._driver.run(piece)
        for average, part in zip(work.averages, piece.averages, strict=True):
            average.counts = part.counts

    def _get_ready(self, batches: list[Batch]) -> None:
        seen = set()
        for index, members in batches:
            for param, _ in members:
                if id(param) in seen:
                    raise ValueError(f"{self._describe(param)}: it is listed twice")
                seen.add(id(param))
                if self._known.get(id(param)) != self._form_of(self.param_groups[index], param):
                    self._conform(self.param_groups[index], param)
                    self._known[id(param)] = self._form_of(self.param_groups[index], param)

    def _commit(self, batch: Batch, opener: Opener, work: Work) -> None:
        with torch.no_grad(), torch.autocast(local(batch.members[0].param).device.type, enabled=False):
            directions, scale = self._directions(self.param_groups[batch.group], batch.members, opener)
        work.gradients = {
            id(member.param): one for member, one in zip(batch.members, directions, strict=True)
        }
        group = work.groups[batch.group]
        work.groups = list(work.groups)
        work.groups[batch.group] = group | {
            "lr": group["lr"] * scale,
            "weight_decay": group["weight_decay"] / scale,
        }
        self._driver.run(work)
        # The engine's SGD counts only beside 16-bit weights, whose rounding needs that.
        for param in (member.param for member in batch.members if member.param.itemsize > 2):
            self.state[param]["step"].add_(1 if opener.skip is None else 1 - opener.skip.to(param.device))


def cut(members: list[Member], most: int) -> Iterator[list[Member]]:
    """Runs of at most this many elements, or of one parameter."""
    run: list[Member] = []
    size = 0
    for member in members:
        size += member.param.numel()
        if run and size > most:
            yield run
            run, size = [], member.param.numel()
        run.append(member)
    if run:
        yield run
