"""The plane through three sets of weights."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Unpack

import numpy as np
import torch
from torch import Tensor, nn

from thalweg import _core
from thalweg._landscape import Marker, Position, names_in
from thalweg.plane._anchors import Anchors
from thalweg.plane._project import project
from thalweg.plane._results import Surface
from thalweg.plane._sweep import Measure, Options, Stop, sweep
from thalweg.plane._weights import Source, Weights, open_weights, short_labels


class Plane:
    """The origin is `w1`, the x axis points at `w2`, and `w3` has positive y. Units are Euclidean distance.

    Weights are modules or state dicts, which are copied, or the paths of checkpoints, which are read when
    needed and must not change. The vector is a module's parameters, or else the floating-point entries less
    running statistics and derived vectors. `exclude` takes more out, by patterns such as `"head.*"`. `key`
    says where in a nested checkpoint the weights are.
    """

    def __init__(
        self,
        w1: Weights,
        w2: Weights,
        w3: Weights,
        *,
        labels: Sequence[str] | None = None,
        exclude: Iterable[str] = (),
        key: str | None = None,
    ) -> None:
        self._anchors = Anchors([w1, w2, w3], labels, exclude, key)
        self._basis, _ = project(self._anchors.matched(), self._anchors.vector)

    @property
    def anchors(self) -> list[Position]:
        """Where `w1`, `w2` and `w3` are."""
        return [Position(*position) for position in self._basis.anchors()]

    def project(self, weights: Weights) -> Position:
        """The nearest point of the plane to these weights, and their distance from it."""
        source = open_weights(weights, "the point", self._anchors.key, copy=False)
        return project(self._anchors.matched([source]), self._anchors.vector)[1][0]

    def point(self, x: float, y: float, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """The state dict at (x, y), on the CPU. Batch-norm statistics are only mixed: run `update_bn`."""
        return self._anchors.combined(self._basis.coefficients(x, y), dtype)

    def evaluate(
        self,
        model: nn.Module,
        measure: Measure,
        grid: int | tuple[int, int] = 21,
        *,
        margin: float = 0.2,
        points: Mapping[str, Weights] | None = None,
        trajectories: Mapping[str, Iterable[Weights]] | None = None,
        **options: Unpack[Options],
    ) -> Surface:
        """Call `measure(model)` at every cell of a grid, and give the model back exactly as it was.

        `measure` returns a dict of numbers, or one number, the "loss". It gets the model in evaluation mode,
        under `no_grad`. `grid` is the cells along each axis, or (columns, rows). The grid covers the anchors,
        `points` and `trajectories`, with `margin` times their extent added at each side. All of those are
        measured both at their true weights and on the plane. `Options` describes the other arguments.
        """
        columns, rows = map(operator.index, grid if isinstance(grid, tuple | list) else (grid, grid))
        if not 2 <= min(columns, rows) <= max(columns, rows) <= _core.MAX_GRID:
            raise ValueError(f"grid is {grid}; it must be from 2 to {_core.MAX_GRID}")
        labels, runs, sources = open_further(points or {}, trajectories or {}, self._anchors.key)
        checkpoints = self._anchors.matched(sources)
        positions = project(checkpoints, self._anchors.vector)[1] if sources else []
        markers = markers_of(self._anchors.labels + labels, runs, self.anchors + positions)
        x, y = _core.grid_around(self.anchors + positions, columns, rows, margin)

        places = [(marker.x, marker.y) for marker in markers] + [(at_x, at_y) for at_y in y for at_x in x]
        stops: list[Stop] = [*map(Source, checkpoints[:3])]
        stops += [
            Source(each, files=source.files) for each, source in zip(checkpoints[3:], sources, strict=True)
        ]
        stops += [self._basis.coefficients(*place) for place in places]
        results = sweep(self._anchors, stops, model, measure, **options)

        for i, marker in enumerate(markers):
            marker.values, marker.plane_values = results[i], results[len(markers) + i]
        cells = results[2 * len(markers) :]
        values = {name: np.reshape([cell[name] for cell in cells], (rows, columns)) for name in results[0]}
        return Surface(
            np.array(x), np.array(y), values, markers, tuple(names_in(options.get("maximize", ())))
        )


def open_further(
    points: Mapping[str, Weights], trajectories: Mapping[str, Iterable[Weights]], key: str | None
) -> tuple[list[str], list[str | None], list[Source]]:
    """The label, the trajectory and the weights of each."""
    if not isinstance(points, Mapping) or not isinstance(trajectories, Mapping):
        raise TypeError('points and trajectories are dicts by label, as in points={"average": weights}')
    labels = [str(label) for label in points]
    runs: list[str | None] = [None] * len(points)
    sources = [open_weights(weights, str(label), key) for label, weights in points.items()]
    for name, trajectory in trajectories.items():
        if isinstance(trajectory, str | os.PathLike | Mapping | nn.Module):
            raise TypeError(
                f"trajectory {name!r} must be a list of weights, not one {type(trajectory).__name__}"
            )
        given, numbered = [], []
        for weights in trajectory:  # One at a time: a generator may yield one model as it trains.
            given.append(weights)
            numbered.append(f"{name} {len(given)}")
            sources.append(open_weights(weights, numbered[-1], key))
        if not given:
            raise ValueError(f"trajectory {name!r} is empty")
        labels += short_labels(given, numbered)
        runs += [str(name)] * len(given)
    return labels, runs, sources


def markers_of(labels: list[str], runs: list[str | None], positions: list[Position]) -> list[Marker]:
    """The first three labels and positions are the anchors'."""
    described = zip(labels, [None] * 3 + runs, positions, strict=True)
    return [Marker(label, *at, anchor=i < 3, trajectory=run) for i, (label, run, at) in enumerate(described)]
