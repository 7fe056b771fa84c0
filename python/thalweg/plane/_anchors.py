"""The weights that fix a plane or a line, and which of their tensors make up the vector."""

import fnmatch
import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from thalweg._engine.sums import Combiner
from thalweg.checkpoints import Checkpoint, CheckpointError, match_checkpoints
from thalweg.plane._weights import Source, Weights, open_weights, read_all, short_labels

_STATISTICS = ("running_mean", "running_var")


class Anchors:
    def __init__(
        self,
        weights: Sequence[Weights],
        labels: Sequence[str] | None,
        exclude: Iterable[str],
        key: str | None,
    ) -> None:
        if labels is None:
            labels = short_labels(weights, [f"w{i + 1}" for i in range(len(weights))])
        if isinstance(labels, str) or len(labels) != len(weights):
            raise ValueError(f"labels is {labels!r}; it must hold {len(weights)} names")
        self.labels = [str(label) for label in labels]
        self.key = key
        self._sources = [
            open_weights(each, label, key) for each, label in zip(weights, self.labels, strict=True)
        ]
        self._checkpoints = match_checkpoints([source.checkpoint for source in self._sources])
        self.moving = self._choose([exclude] if isinstance(exclude, str) else list(exclude))
        """The names of the tensors that vary from point to point. All others are as in the first anchor."""
        self.vector = self._without_ties()
        """The same, with one name for each tied tensor."""

    def matched(self, points: Sequence[Source] = ()) -> list[Checkpoint]:
        """The anchors and then the points, checked to be of one model."""
        for source in [*self._sources, *points]:
            source.check_unchanged()
        return match_checkpoints([*self._checkpoints, *(point.checkpoint for point in points)])

    @functools.cached_property
    def states(self) -> list[dict[str, Tensor]]:
        """All their tensors, in memory."""
        return [read_all(checkpoint) for checkpoint in self.matched()]

    def combined(self, coefficients: Sequence[float], dtype: torch.dtype | None) -> dict[str, Tensor]:
        combiner, state = Combiner(), {}
        for name, first in self.states[0].items():
            if name in self.moving:
                inputs = [each[name] for each in self.states]
                widest = functools.reduce(torch.promote_types, (tensor.dtype for tensor in inputs))
                out = torch.empty_like(first, dtype=widest if first.is_complex() else dtype or widest)
                state[name] = combiner.combine(inputs, coefficients, out)
            else:
                state[name] = first.clone()
        return state

    def _choose(self, exclude: list[str]) -> set[str]:
        first = self._checkpoints[0]
        known = next((source.parameters for source in self._sources if source.parameters is not None), None)
        names = {
            name
            for name, entry in first.entries.items()
            if (entry.dtype.is_floating_point or entry.dtype.is_complex)
            and (name.rpartition(".")[2] not in _STATISTICS if known is None else name in known)
        }
        for pattern in exclude:
            found = {name for name in first.entries if name == pattern or fnmatch.fnmatchcase(name, pattern)}
            if not found:
                raise ValueError(f"the pattern {pattern!r} matches no tensor of {first.label}")
            names -= found.union(*(group for group in self._ties() if found.intersection(group)))
        if not names:
            raise ValueError(f"{first.label} has no floating-point weights, or all are excluded")
        return names

    def _ties(self) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(group for checkpoint in self._checkpoints for group in checkpoint.ties))

    def _without_ties(self) -> list[str]:
        """One anchor is enough to show a tie, since cloning a state dict hides it."""
        repeats = set()
        for group in self._ties():
            kept, *others = sorted(group)
            repeats.update(others)
            for checkpoint in self._checkpoints:
                for name in self.moving.intersection(others):
                    _check_equal(checkpoint, kept, name)
        return sorted(self.moving - repeats)


def _check_equal(checkpoint: Checkpoint, kept: str, name: str, step: int = 1 << 22) -> None:
    size = checkpoint.entries[name].numel
    for start in range(0, size, step) if checkpoint.entries[name] is not checkpoint.entries[kept] else ():
        if not torch.equal(*(checkpoint.read_range(n, start, min(start + step, size)) for n in (kept, name))):
            raise CheckpointError(
                f"{checkpoint.label}: {kept!r} and {name!r} differ, but another anchor ties them"
            )
