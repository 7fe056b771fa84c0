"""A plane in weight space, and the loss landscape over it."""

import itertools
import math
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from thalweg import _core
from thalweg._landscape import Array, Marker, Position, names_in
from thalweg.checkpoints import oldest_first, runs_in
from thalweg.checkpoints.formats.repeats import find_repeats
from thalweg.plane._frames import Frame, Principal, Random, Triangle
from thalweg.plane._results import Surface
from thalweg.plane._sweep import Measure, Options, Stop, sweep
from thalweg.plane._weights import Source, Weights, check_is_list, open_each, open_weights

Limits = tuple[float, float] | None


class Plane:
    """A two-dimensional slice of weight space, over which to draw a loss landscape.

    `Plane(w1, w2, w3)` passes through three sets of weights. The origin is `w1`, the x axis points at `w2`,
    `w3` has positive y, and units are Euclidean distance. See also `Plane.fit` and `Plane.around`.

    Args:
        w1: A module or a state dict, which is copied; or the path of a checkpoint, which is read when needed
            and must not change.
        w2: Likewise.
        w3: Likewise.
        labels: Their names in pictures. By default, those of the files.
        exclude: Patterns, such as `"head.*"`, of tensors that stay as they are in `w1`.
        key: Where in a nested checkpoint the weights are.

    Example:
        >>> models = [torch.nn.Linear(4, 1) for _ in range(3)]
        >>> plane = thalweg.Plane(*models)
        >>> surface = plane.evaluate(models[0], lambda model: model(torch.ones(4)).square(), grid=5)
        >>> surface.save("plane.png")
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
        self._frame: Frame = Triangle(*open_each([w1, w2, w3], labels, key), exclude, key)
        self._frame.locate()

    @classmethod
    def _on(cls, frame: Frame) -> Self:
        plane = cls.__new__(cls)
        plane._frame = frame
        return plane

    @classmethod
    def fit(
        cls,
        checkpoints: Iterable[Weights],
        *,
        labels: Sequence[str] | None = None,
        exclude: Iterable[str] = (),
        key: str | None = None,
        keep_order: bool = False,
        progress: bool = True,
    ) -> Self:
        """The PCA plane of a training run, with the run's path drawn on it. Files are streamed.

        The origin is the checkpoints' mean, and the axes are their first two principal components.

        Args:
            checkpoints: 3 to 1000 paths, state dicts or modules, oldest first. Paths that differ only in
                their step numbers are sorted by those, and a file that repeats another counts once.
            labels: Their names in pictures. By default, those of the files.
            exclude: Patterns of tensors that stay as they are in the last checkpoint.
            key: Where in a nested checkpoint the weights are.
            keep_order: Take the checkpoints just as they are listed.
            progress: Show a bar on stderr, if that is a terminal.

        Example:
            >>> run = [torch.nn.Linear(4, 1).state_dict() for _ in range(5)]
            >>> plane = thalweg.Plane.fit(run)
            >>> len(plane.anchors), len(plane.explained_variance)
            (5, 2)
        """
        check_is_list(checkpoints, "checkpoints")
        given, again = itertools.tee(checkpoints)
        sources, names = open_each(given, labels, key, "checkpoint ")
        order = range(len(sources)) if keep_order else _by_step(list(again), key)
        sources, names = [sources[i] for i in order], [names[i] for i in order]
        return cls._on(Principal(sources, names, exclude, key, progress=progress))

    @classmethod
    def around(
        cls, weights: Weights, seed: int = 0, *, exclude: Iterable[str] = (), key: str | None = None
    ) -> Self:
        """The plane of two random, filter-normalised directions about one model (Li et al. 2018).

        The model is at (0, 0), and (1, 0) is one direction away. Each filter of a direction has the norm of
        the model's. Biases, norm layers' weights and the frozen part of a module do not move.

        Args:
            weights: A module, a state dict or the path of a checkpoint.
            seed: Chooses the directions.
            exclude: Patterns of further tensors that do not move.
            key: Where in a nested checkpoint the weights are.

        Example:
            >>> model = torch.nn.Linear(4, 1)
            >>> plane = thalweg.Plane.around(model, seed=0)
            >>> surface = plane.evaluate(model, lambda model: model(torch.ones(4)).square(), grid=5)
            >>> surface.x.tolist()
            [-1.0, -0.5, 0.0, 0.5, 1.0]
        """
        labels = None if isinstance(weights, str | os.PathLike) else ["model"]
        return cls._on(Random(*open_each([weights], labels, key), exclude, key, seed))

    @property
    def anchors(self) -> list[Position]:
        """Where the weights that fix the plane are, in order."""
        return self._frame.locate()

    @property
    def explained_variance(self) -> tuple[float, float] | None:
        """From `fit`: the shares of the run's variance that lie along x and along y. Otherwise None."""
        return self._frame.explained_variance

    def project(self, weights: Weights) -> Position:
        """The nearest point of the plane to a module, state dict or checkpoint, and the distance to it."""
        return self._frame.locate([open_weights(weights, "the point", self._frame.key, copy=False)])[-1]

    def point(self, x: float, y: float, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """The state dict at (x, y), on the CPU. For batch norm, load it and run `update_bn`."""
        return self._frame.combined(self._frame.coefficients(x, y), dtype)

    def evaluate(
        self,
        model: nn.Module,
        measure: Measure,
        grid: int | tuple[int, int] = 21,
        *,
        xlim: Limits = None,
        ylim: Limits = None,
        margin: float = 0.2,
        points: Mapping[str, Weights] | None = None,
        trajectories: Mapping[str, Iterable[Weights]] | None = None,
        **options: Unpack[Options],
    ) -> Surface:
        """Measure a model at every cell of a grid, and give it back exactly as it was.

        Args:
            model: The module that each point's weights are loaded into.
            measure: Takes the model, in evaluation mode and under `no_grad`. It returns a dict of numbers, or
                one number, the "loss".
            grid: The cells along each axis, or (columns, rows).
            xlim: The range of x, as (low, high). By default it covers all the points, or for `around` is
                (-1, 1).
            ylim: Likewise for y.
            margin: Room around the points, as a share of their extent.
            points: More weights to mark, by label. Each is measured as it is and on the plane.
            trajectories: Lists of weights to join in order, by name.
            **options: `bn_loader`, `bn_batches`, `bn_forward` and `recompute_bn` for batch norm; `maximize`,
                `seed`, `resume`, `progress` and `split`. docs/plane.md describes them.
        """
        columns, rows = map(operator.index, grid if isinstance(grid, tuple | list) else (grid, grid))
        if not 2 <= min(columns, rows) <= max(columns, rows) <= _core.MAX_GRID:
            raise ValueError(f"grid is {grid}; it must be from 2 to {_core.MAX_GRID}")
        frame = self._frame
        surface, sources = lay_out(
            frame, points or {}, trajectories or {}, (columns, rows), margin, xlim, ylim
        )
        markers = surface.markers
        places = [(marker.x, marker.y) for marker in markers]
        places += [(x, y) for y in surface.y.tolist() for x in surface.x.tolist()]
        stops: list[Stop] = [*sources, *(frame.coefficients(*place) for place in places)]
        results = sweep(frame, stops, model, measure, **options)

        for i, marker in enumerate(markers):
            marker.values, marker.plane_values = results[i], results[len(markers) + i]
        cells = results[2 * len(markers) :]
        surface.values = {
            name: np.reshape([cell[name] for cell in cells], (rows, columns)) for name in results[0]
        }
        surface.maximize = tuple(names_in(options.get("maximize", ())))
        return surface


def _by_step(given: list[Weights], key: str | None) -> list[int]:
    """Each numbered series in order, which a glob does not give, and no `last.pt` that repeats one."""
    files = {i: Path(each) for i, each in enumerate(given) if isinstance(each, str | os.PathLike)}
    repeats = find_repeats(list(files.values()), key)
    repeated = {index for place, index in enumerate(files) if place in repeats}
    index_of = {path: index for index, path in reversed(files.items()) if index not in repeated}
    places = {index: (index, 0) for index in range(len(given)) if index not in repeated}
    for run in runs_in(index_of):
        first = min(map(index_of.__getitem__, run))
        places |= {index_of[path]: (first, rank) for rank, path in enumerate(oldest_first(run))}
    return sorted(places, key=places.__getitem__)


def lay_out(
    frame: Frame,
    points: Mapping[str, Weights],
    trajectories: Mapping[str, Iterable[Weights]],
    grid: tuple[int, int] = (2, 2),
    margin: float = 0.2,
    xlim: Limits = None,
    ylim: Limits = None,
    *,
    progress: bool = False,
) -> tuple[Surface, list[Source]]:
    """A surface with no values yet, and the weights of each of its markers."""
    if not isinstance(points, Mapping) or not isinstance(trajectories, Mapping):
        raise TypeError('points and trajectories are dicts by label, as in points={"average": weights}')
    x, y = _axis("xlim", xlim, grid[0]), _axis("ylim", ylim, grid[1])
    named: list[tuple[str, str | None]] = [(str(label), None) for label in points]
    sources = [open_weights(weights, str(label), frame.key) for label, weights in points.items()]
    for name, trajectory in trajectories.items():
        check_is_list(trajectory, f"trajectory {name!r}")
        own, labels = open_each(trajectory, None, frame.key, f"{name} ")
        if not own:
            raise ValueError(f"trajectory {name!r} is empty")
        if name == "run" and isinstance(frame, Principal):
            raise ValueError("the fitted checkpoints are the trajectory 'run'; give this one another name")
        sources += own
        named += [(label, str(name)) for label in labels]

    positions = frame.locate(sources, progress=progress)
    markers = frame.markers(positions)
    further = zip(named, positions[len(markers) :], strict=True)
    markers += [Marker(label, *at, trajectory=run) for (label, run), at in further]
    around = _core.grid_around(positions, *grid, margin)
    if isinstance(frame, Random):
        around = np.linspace(-1, 1, grid[0]).tolist(), np.linspace(-1, 1, grid[1]).tolist()
    x, y = np.array(around[0]) if x is None else x, np.array(around[1]) if y is None else y
    surface = Surface(x, y, {}, markers, (), frame.units, frame.explained_variance)
    return surface, frame.shown(sources)


def _axis(name: str, limits: Limits, count: int) -> Array | None:
    if limits is None:
        return None
    ends = [float(end) for end in limits] if isinstance(limits, Iterable) else []
    if len(ends) == 2 and math.isfinite(ends[1] - ends[0]):
        axis = np.linspace(ends[0], ends[1], count)
        if (axis[1:] > axis[:-1]).all():
            return axis
    raise ValueError(f"{name} is {limits}; it must be two finite numbers, the lower first")
