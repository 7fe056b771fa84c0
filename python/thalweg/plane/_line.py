"""The segment between two sets of weights."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Unpack

import numpy as np
import torch
from torch import Tensor, nn

from thalweg._engine.kernels import Kernels
from thalweg._landscape import names_in
from thalweg.plane._anchors import Anchors
from thalweg.plane._results import Profile
from thalweg.plane._sweep import Measure, Options, sweep
from thalweg.plane._weights import Weights, open_each

_MAX_GRID = 1_000_001


class Line:
    """Linear interpolation between two checkpoints, (1 - t) `w1` + t `w2`, to look for a loss barrier.

    Args:
        w1: A module, a state dict or the path of a checkpoint. It is copied or read at once.
        w2: Likewise.
        labels: Their names in pictures. By default, those of the files.
        exclude: Patterns, such as `"head.*"`, of tensors that stay as they are in `w1`.
        key: Where in a nested checkpoint the weights are.

    Example:
        >>> one, other = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
        >>> profile = thalweg.Line(one, other).evaluate(one, lambda model: model(torch.ones(4)).square())
        >>> profile.barrier
        {'loss': 0.0}
    """

    def __init__(
        self,
        w1: Weights,
        w2: Weights,
        *,
        labels: Sequence[str] | None = None,
        exclude: Iterable[str] = (),
        key: str | None = None,
    ) -> None:
        self._anchors = Anchors(*open_each([w1, w2], labels, key), exclude, key)
        first, last = self._anchors.states
        combiner, total = Kernels(), torch.zeros(3, dtype=torch.float64, device="cpu")
        for name in sorted(self._anchors.varying.intersection(self._anchors.vector)):
            combiner.gram(first[name], [last[name]], total)
            if not total[0].isfinite():
                label = self._anchors.labels[bool(first[name].isfinite().all())]
                raise ValueError(f"{label}: tensor {name!r} holds a NaN or an infinity")
        self.length = math.sqrt(total[0])
        """The distance between the ends."""
        if self.length == 0:
            raise ValueError(
                f"{' and '.join(self._anchors.labels)} are the same weights, so they fix no line"
            )

    def point(self, t: float, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """The state dict at `t`, as `Plane.point` gives it."""
        if not math.isfinite(t):
            raise ValueError(f"t is {t}; it must be finite")
        return self._anchors.combined([1 - t, t], dtype)

    def evaluate(
        self, model: nn.Module, measure: Measure, grid: int = 21, **options: Unpack[Options]
    ) -> Profile:
        """Measure at `grid` evenly spaced points from end to end, as `Plane.evaluate` does."""
        if not 2 <= operator.index(grid) <= _MAX_GRID:
            raise ValueError(f"grid is {grid}; it must be from 2 to {_MAX_GRID}")
        t = np.linspace(0, 1, grid)
        results = sweep(self._anchors, [[1 - at, at] for at in t.tolist()], model, measure, **options)
        values = {name: np.array([result[name] for result in results]) for name in results[0]}
        first, last = self._anchors.labels
        return Profile(t, values, (first, last), self.length, tuple(names_in(options.get("maximize", ()))))
