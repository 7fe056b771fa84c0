"""The ways to fix a plane: three anchors, a run's principal components, or random directions."""

import abc
import functools
import math
import operator
import zlib
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from thalweg import _core
from thalweg._engine.tensors import working_dtype
from thalweg._landscape import Marker, Position, Units
from thalweg._model import modules
from thalweg._model.roles import Role
from thalweg.checkpoints import Checkpoint, CheckpointError
from thalweg.checkpoints.formats.checkpoint import all_equal
from thalweg.plane._anchors import Anchors
from thalweg.plane._project import project
from thalweg.plane._rows import Rows
from thalweg.plane._weights import Source, read_all

MAX_CHECKPOINTS = 1000
_POINTS_PER_PASS = 200
_CLEARLY_BENT = 0.02
"""The second variance as a share of the first. Above this, no further pass is needed to rule out a line."""
_MOST_IN_BUFFERS = 0.01


class Frame(Anchors, abc.ABC):
    units: Units = "distance"
    explained_variance: tuple[float, float] | None = None

    @abc.abstractmethod
    def locate(self, points: Sequence[Source] = (), *, progress: bool = False) -> list[Position]:
        """Where its own checkpoints are, and then these points."""

    @abc.abstractmethod
    def coefficients(self, x: float, y: float) -> Sequence[float]:
        """Of its `states`."""

    def shown(self, points: Sequence[Source]) -> list[Source]:
        """Its own checkpoints and then these points, under one set of names, in the order of `locate`."""
        pairs = zip(self.matched(points), [*self._sources, *points], strict=True)
        return [Source(checkpoint, files=source.files) for checkpoint, source in pairs]

    def markers(self, positions: Sequence[Position]) -> list[Marker]:
        """For its own checkpoints."""
        return [Marker(label, *at, anchor=True) for label, at in zip(self.labels, positions, strict=False)]


class Triangle(Frame):
    _basis: _core.Basis | None = None

    def locate(self, points: Sequence[Source] = (), *, progress: bool = False) -> list[Position]:
        further: list[Position] = []
        if points or self._basis is None:
            basis, further = project(self.matched(points), self.vector, progress=progress)
            self._basis = self._basis or basis
        return [*(Position(*position) for position in self._basis.anchors()), *further]

    def coefficients(self, x: float, y: float) -> Sequence[float]:
        assert self._basis is not None
        return self._basis.coefficients(x, y)


class _Offsets(Frame):
    """A point is the first checkpoint plus some float32 offsets, of which the last two are the axes.

    So a 16-bit checkpoint is among the inputs of every mixture, which is then rounded without bias.
    """

    _directions: Sequence[dict[str, Tensor]] = ()
    _shares: Tensor
    """The origin and the two axes, as combinations of the `Rows` of its own checkpoints and directions."""

    @abc.abstractmethod
    def _offsets(self) -> Sequence[Mapping[str, Tensor]]: ...

    @abc.abstractmethod
    def _nearest(self, x: float, y: float) -> Checkpoint: ...

    @functools.cached_property
    def states(self) -> list[dict[str, Tensor]]:
        first = read_all(self.matched()[0])
        return [first] + [
            {name: offset.get(self._first_name.get(name, name), tensor) for name, tensor in first.items()}
            for offset in self._offsets()
        ]

    def coefficients(self, x: float, y: float) -> Sequence[float]:
        if not (math.isfinite(x) and math.isfinite(y)):
            raise ValueError(f"the point is ({x}, {y}); its coordinates must be finite")
        return [1.0] * (len(self.states) - 2) + [x, y]

    def mix(self, name: str, inputs: Sequence[Tensor], coefficients: Sequence[float], out: Tensor) -> Tensor:
        if self.roles[name] is Role.weight:
            return super().mix(name, inputs, coefficients, out)
        modules.copy_into(out, self._nearest(*coefficients[-2:]).read(name))
        return out

    def _project(self, points: Sequence[Source], *, progress: bool) -> list[Position]:
        count, positions = len(self._sources), []
        for start in range(0, len(points), _POINTS_PER_PASS):
            chosen = points[start : start + _POINTS_PER_PASS]
            gram = Rows(self.matched(chosen), self.vector, self._directions, progress).gram()
            gap = self._shares.new_zeros(3, len(chosen))
            shares = torch.cat([self._shares[:, :count], gap, self._shares[:, count:]], dim=1)
            positions += _positions(gram, shares)[count : count + len(chosen)]
        return positions


def _positions(gram: Tensor, shares: Tensor) -> list[Position]:
    """Those of all the rows. The axes need not be orthogonal."""
    origin, axes = shares[0], shares[1:]
    centred = gram - (origin @ gram)[:, None]  # Column j has the products with row j less the origin.
    along = axes @ centred
    at = torch.linalg.solve(axes @ gram @ axes.T, along)
    squared = centred.diagonal() - origin @ centred
    rest = squared - (at * along).sum(0)
    distances = rest.where(rest > 1e-13 * gram.diagonal().max(), 0).sqrt()
    return [Position(*row) for row in torch.vstack([at, distances]).T.tolist()]


def _centred(gram: Tensor) -> Tensor:
    return gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()


class Principal(_Offsets):
    """It holds the run newest first, so that names, heads and excluded tensors are the last checkpoint's."""

    def __init__(
        self,
        sources: Sequence[Source],
        labels: list[str],
        exclude: Iterable[str],
        key: str | None,
        *,
        progress: bool,
    ) -> None:
        if not 3 <= len(sources) <= MAX_CHECKPOINTS:
            raise ValueError(f"a plane is fitted to 3 to {MAX_CHECKPOINTS} checkpoints; got {len(sources)}")
        super().__init__(sources[::-1], labels[::-1], exclude, key)
        self._moving = [name for name in self.vector if name in self.varying]
        gram = Rows(self._checkpoints, self._moving, progress=progress).gram()
        centred = _centred(gram)
        self._variance = float(centred.trace())
        values, vectors = torch.linalg.eigh(centred)
        values, vectors = values.flip(0)[:2], vectors.T.flip(0)[:2]
        if not values[1] > 1e-10 * values[0] or self._bend_is_rounding(values, vectors):
            raise ValueError(
                f"the checkpoints from {labels[0]} to {labels[-1]} lie on a line, so they fix no plane"
            )
        # The run goes from left to right, and its bend is at the top.
        vectors[0] *= math.copysign(1, vectors[0, 0] - vectors[0, -1])
        vectors[1] *= -math.copysign(1, vectors[1, 0] + vectors[1, -1])
        self._shares = torch.vstack(
            [torch.full_like(vectors[0], 1 / len(gram)), vectors / values.sqrt()[:, None]]
        )
        self._own = _positions(gram, self._shares)
        self.explained_variance = float(values[0] / centred.trace()), float(values[1] / centred.trace())

    def _bend_is_rounding(self, values: Tensor, vectors: Tensor) -> bool:
        """Whether `Plane` would refuse the two ends with the checkpoint that is farthest from their line."""
        if values[1] > _CLEARLY_BENT * values[0]:
            return False
        (x, y), ends = vectors, [int(vectors[0].argmin()), int(vectors[0].argmax())]
        heights = y - y[ends[0]] - (x - x[ends[0]]) * (y[ends[1]] - y[ends[0]]) / (x[ends[1]] - x[ends[0]])
        try:
            project([self._checkpoints[i] for i in (*ends, int(heights.abs().argmax()))], self._moving)
        except CheckpointError:
            raise
        except ValueError:
            return True
        return False

    def check_buffers(self, names: Sequence[str]) -> None:
        moving = [name for name in names if name in self._moving]
        share = (
            float(_centred(Rows(self._checkpoints, moving).gram()).trace()) / self._variance if moving else 0
        )
        if share > _MOST_IN_BUFFERS:
            raise ValueError(
                f"{share:.0%} of the movement to which this plane was fitted is in the model's buffers, "
                f"which files do not tell from weights: fit it again with exclude={moving!r}"
            )

    @functools.cached_property
    def varying(self) -> set[str]:
        return {
            name for name in self.roles if not all_equal([one.entries[name] for one in self._checkpoints])
        }

    def _offsets(self) -> Sequence[Mapping[str, Tensor]]:
        return Rows(self._checkpoints, self._moving).mixed(self._shares)

    def _nearest(self, x: float, y: float) -> Checkpoint:
        distances = [math.dist(position[:2], (x, y)) for position in self._own]
        return self._checkpoints[distances.index(min(distances))]

    def locate(self, points: Sequence[Source] = (), *, progress: bool = False) -> list[Position]:
        return self._own[::-1] + self._project(points, progress=progress)

    def shown(self, points: Sequence[Source]) -> list[Source]:
        sources, count = super().shown(points), len(self._sources)
        return sources[:count][::-1] + sources[count:]

    def markers(self, positions: Sequence[Position]) -> list[Marker]:
        return [
            Marker(label, *at, trajectory="run")
            for label, at in zip(self.labels[::-1], positions, strict=False)
        ]


class Random(_Offsets):
    """Filter-normalised directions (Li et al. 2018)."""

    units = "filter-normalised"
    moves_buffers = False

    def __init__(
        self, sources: Sequence[Source], labels: list[str], exclude: Iterable[str], key: str | None, seed: int
    ) -> None:
        super().__init__(sources, labels, exclude, key)
        (centre,) = self._checkpoints
        self._directions = [{}, {}]
        moving = sources[0].trained or centre.entries
        saved_as = {name: group[0] for group in centre.ties for name in group}
        for name in (name for name in self.vector if name in moving and len(centre.entries[name].shape) > 1):
            weight = centre.read(name)
            if weight.isnan().any():
                raise CheckpointError(f"{centre.label}: tensor {name!r} holds a NaN")
            if weight.isfinite().all() and weight.any():
                text = f"{operator.index(seed)} {saved_as.get(name, name)}".encode(errors="backslashreplace")
                generator = torch.Generator().manual_seed(zlib.crc32(text))
                for direction in self._directions:
                    direction[name] = _filter_normalised(weight, generator)
        if not self._directions[0]:
            raise ValueError(
                f"{centre.label} has no matrix or filter to move, other than zeros or excluded ones"
            )
        self._shares = torch.tensor([[0, 0, 0], [0, 1, 0], [0, 0, 1]], dtype=torch.float64, device="cpu")

    @functools.cached_property
    def varying(self) -> set[str]:
        """Running statistics count, since they hold at the centre alone."""
        return {
            name
            for name, role in self.roles.items()
            if self._first_name.get(name, name) in self._directions[0]
            or name.endswith(("running_mean", "running_var"))
            if role in (Role.weight, Role.statistic)
        }

    def _offsets(self) -> Sequence[Mapping[str, Tensor]]:
        return self._directions

    def _nearest(self, x: float, y: float) -> Checkpoint:
        return self._checkpoints[0]

    def locate(self, points: Sequence[Source] = (), *, progress: bool = False) -> list[Position]:
        return [Position(0.0, 0.0, 0.0), *self._project(points, progress=progress)]


def _filter_normalised(weight: Tensor, generator: torch.Generator) -> Tensor:
    dtype = working_dtype(weight.dtype)
    noise = torch.randn(weight.shape, generator=generator, dtype=dtype, device="cpu").flatten(1)
    wanted, own = (
        torch.linalg.vector_norm(one.flatten(1), dim=1, keepdim=True, dtype=dtype) for one in (weight, noise)
    )
    return noise.mul_(torch.where(own > 0, wanted / own, 0)).view(weight.shape)
