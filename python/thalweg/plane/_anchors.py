"""The weights that fix a plane or a line, and which of their tensors make up the vector."""

import dataclasses
import fnmatch
import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from thalweg._engine.kernels import Kernels
from thalweg._model import modules
from thalweg._model.roles import Role, roles_of, same_bits
from thalweg.checkpoints import Checkpoint, CheckpointError, match_checkpoints
from thalweg.checkpoints.formats.checkpoint import all_equal
from thalweg.checkpoints.formats.folder import config_of
from thalweg.checkpoints.formats.names import rename_like
from thalweg.plane._weights import Source, read_all


class Anchors:
    """A point is a combination of `states`. The first source gives the names and all that does not vary."""

    moves_buffers = True
    """False leaves alone a buffer of the measured model that a file made look like a weight."""

    def __init__(
        self, sources: Sequence[Source], labels: list[str], exclude: Iterable[str], key: str | None
    ) -> None:
        self.labels = labels
        self.key = key
        self._kernels = Kernels()
        self._sources = sources
        self._checkpoints = match_checkpoints([source.checkpoint for source in self._sources], like=0)
        known = next((source.parameters for source in self._sources if source.parameters is not None), None)
        entries = self._checkpoints[0].entries
        parts = (one.part for one in self._checkpoints if one.part is not None and one.part.is_adapter)
        self.adapter_config = config_of(next(parts, None))
        if known is not None:
            known = frozenset(rename_like(known, entries).values())
        excluded = self._excluded([exclude] if isinstance(exclude, str) else list(exclude))
        self.roles = {name: role for name, role in roles_of(entries, known).items() if name not in excluded}
        """Of all the tensors but the excluded ones, which are the first anchor's everywhere."""
        weight_names = {name for name, role in self.roles.items() if role is Role.weight}
        if not weight_names:
            raise ValueError(
                f"{self._checkpoints[0].label} has no floating-point weights, or all are excluded"
            )
        self._first_name = {name: min(group) for group in self._ties() for name in group}
        self.vector = self._without_ties(weight_names)
        """The weights' names, with one for each tied tensor."""
        for name in (name for name, role in self.roles.items() if role is Role.code):
            if not all_equal([checkpoint.entries[name] for checkpoint in self._checkpoints]):
                raise CheckpointError(
                    f"tensor {name!r} is quantised and differs between {' and '.join(self.labels[:3])}; "
                    "use the checkpoints from before quantisation"
                )

    def check_buffers(self, names: Sequence[str]) -> None:
        """A model has shown that these of `vector` are buffers. Raises if they have bent the plane."""

    def matched(self, points: Sequence[Source] = ()) -> list[Checkpoint]:
        """The anchors and then the points, checked to be of one model."""
        for source in [*self._sources, *points]:
            source.check_unchanged()
        return match_checkpoints([*self._checkpoints, *map(self._without_extras, points)], like=0)

    def _without_extras(self, point: Source) -> Checkpoint:
        """The anchors may lack a module's buffers and frozen parameters, as an adapter's checkpoint does."""
        checkpoint, wanted = point.checkpoint, self._checkpoints[0].entries
        if point.parameters is None:
            return checkpoint
        names = rename_like(checkpoint.entries, wanted)
        kept = {
            name: one
            for name, one in checkpoint.entries.items()
            if names[name] in wanted or name in point.trained
        }
        return dataclasses.replace(checkpoint, entries=kept)

    @functools.cached_property
    def states(self) -> list[dict[str, Tensor]]:
        """All their tensors, in memory."""
        return [read_all(checkpoint) for checkpoint in self.matched()]

    @functools.cached_property
    def varying(self) -> set[str]:
        """The names of the tensors that differ from point to point."""
        first, *others = self.states
        return {
            name for name in self.roles if not all(same_bits(first[name], other[name]) for other in others)
        }

    def mix(self, name: str, inputs: Sequence[Tensor], coefficients: Sequence[float], out: Tensor) -> Tensor:
        """Set `out` to a varying tensor at a point. At an anchor it is that anchor's, whatever its role."""
        role = self.roles[name]
        if role is Role.derived:
            modules.copy_into(out, inputs[max(range(len(inputs)), key=coefficients.__getitem__)])
            return out
        if role is Role.statistic:  # Past the anchors, a variance could turn negative.
            inside = [max(coefficient, 0) for coefficient in coefficients]
            coefficients = [coefficient / sum(inside) for coefficient in inside]
        if 0 in coefficients:  # 0 times infinity is NaN.
            used = [i for i, coefficient in enumerate(coefficients) if coefficient != 0]
            inputs, coefficients = [inputs[i] for i in used], [coefficients[i] for i in used]
        dither = self._first_name.get(name, name) if out.itemsize == 2 else None
        return self._kernels.combine(inputs, coefficients, out, dither=dither)

    def combined(self, coefficients: Sequence[float], dtype: torch.dtype | None) -> dict[str, Tensor]:
        state = {}
        for name, first in self.states[0].items():
            inputs = [each[name] for each in self.states]
            own = first.dtype
            if self.roles.get(name) in (Role.weight, Role.statistic):
                own = functools.reduce(
                    torch.promote_types, (one.entries[name].dtype for one in self._checkpoints)
                )
                own = own if first.is_complex() else dtype or own
            out = torch.empty_like(first, dtype=own)
            state[name] = (
                self.mix(name, inputs, coefficients, out) if name in self.varying else out.copy_(first)
            )
        return state

    def _excluded(self, patterns: list[str]) -> set[str]:
        first = self._checkpoints[0]
        names: set[str] = set()
        for pattern in patterns:
            found = {name for name in first.entries if name == pattern or fnmatch.fnmatchcase(name, pattern)}
            if not found:
                raise ValueError(f"the pattern {pattern!r} matches no tensor of {first.label}")
            names |= found.union(*(group for group in self._ties() if found.intersection(group)))
        return names

    def _ties(self) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(group for checkpoint in self._checkpoints for group in checkpoint.ties))

    def _without_ties(self, names: set[str]) -> list[str]:
        """One anchor is enough to show a tie, since cloning a state dict hides it."""
        repeats = {name: kept for name, kept in self._first_name.items() if name != kept and name in names}
        for name, kept in repeats.items():
            for checkpoint in self._checkpoints:
                if not all_equal([checkpoint.entries[kept], checkpoint.entries[name]]):
                    raise CheckpointError(
                        f"{checkpoint.label}: {kept!r} and {name!r} differ, but another anchor ties them"
                    )
        return sorted(names - repeats.keys())
