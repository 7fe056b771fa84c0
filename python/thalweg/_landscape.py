"""Loss landscapes as data: what `plane` measures and `plot` draws."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Metrics = dict[str, float]
Units = Literal["distance", "filter-normalised"]


def names_in(names: Collection[str]) -> list[str]:
    """One name may be given bare."""
    return [names] if isinstance(names, str) else list(names)


class Position(NamedTuple):
    """The nearest point of a plane to some weights, as `Plane.project` gives it.

    Attributes:
        x: Along the plane's first axis.
        y: Along its second.
        distance: How far the weights are from the plane, in Euclidean distance.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> x, y, distance = thalweg.Plane.around(model).project(model)
    """

    x: float
    y: float
    distance: float


@dataclasses.dataclass
class Marker:
    """A checkpoint that is shown on a `Surface`.

    Attributes:
        label: Its name in pictures.
        x: With `y`, its projection onto the plane.
        distance: How far it is from the plane.
        anchor: Whether it is one of the three that fix the plane, or the centre of `Plane.around`.
        trajectory: Markers that share this name are joined in order.
        values: Each metric at the weights themselves.
        plane_values: Each metric at (x, y) on the plane.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> surface = thalweg.Plane.around(model).evaluate(model, lambda model: 1.5, grid=2)
        >>> surface.markers[0].values
        {'loss': 1.5}
    """

    label: str
    x: float
    y: float
    distance: float
    anchor: bool = False
    trajectory: str | None = None
    values: Metrics = dataclasses.field(default_factory=dict)
    plane_values: Metrics = dataclasses.field(default_factory=dict)


class Style(TypedDict, total=False):
    """How to draw. JSON keeps every metric, and none of this."""

    title: str | None
    metrics: Sequence[str] | None
    """Those to draw, in order. By default, all."""
    maximize: Collection[str]
    """Metrics, such as accuracy, whose bands spread from the maximum, besides those given to `evaluate`."""
    cap: Mapping[str, float]
    """For any metric, the value at which its bands end."""


@dataclasses.dataclass(eq=False)
class SurfaceData:
    """Metrics over a grid on a plane: `values[name][row][column]` is at `(x[column], y[row])`."""

    x: Array
    y: Array
    values: dict[str, Array]
    markers: list[Marker]
    """The anchors, then the further points, then the trajectories."""
    maximize: tuple[str, ...] = ()
    """The metrics of which more is better."""
    units: Units = "distance"
    """Those of x and y."""
    explained_variance: tuple[float, float] | None = None
    """On a run's PCA plane, the shares of its variance that lie along x and along y."""

    @property
    def masked(self) -> dict[str, int]:
        """For each metric, the number of cells where it is not finite."""
        return {name: int((~np.isfinite(cells)).sum()) for name, cells in self.values.items()}


@dataclasses.dataclass(eq=False)
class ProfileData:
    """Metrics along a segment: `values[name][i]` is at (1 - t[i]) w1 + t[i] w2."""

    t: Array
    values: dict[str, Array]
    labels: tuple[str, str]
    length: float
    """The distance between the ends."""
    maximize: tuple[str, ...] = ()
    """The metrics of which more is better."""

    def excess(self, name: str) -> Array:
        """How far a metric lies above the straight line between its values at the ends."""
        values = self.values[name]
        with np.errstate(invalid="ignore"):
            return np.asarray(values - ((1 - self.t) * values[0] + self.t * values[-1]))

    @property
    def barrier(self) -> Metrics:
        """Each metric's greatest `excess`, or shortfall if maximized. Not finite if any value is not."""
        sign = {name: -1 if name in self.maximize else 1 for name in self.values}
        return {name: float((sign[name] * self.excess(name)).max()) + 0.0 for name in self.values}
