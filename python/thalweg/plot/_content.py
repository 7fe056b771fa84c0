"""What a picture says, whichever library draws it."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from thalweg._landscape import Array, Marker, ProfileData, SurfaceData, names_in
from thalweg.plot._bands import Bands, bands_of, number

MAX_PANELS = 24
MAX_LABELS = 16
MAX_DOTS = 50  # On a longer path, their outlines would hide it.

# Okabe and Ito's colours for colour-blind readers: those that stand out from viridis come first.
_COLOURS = ("#d55e00", "#56b4e9", "#cc79a7", "#e69f00", "#0072b2", "#009e73")
# Weights that were rounded after being averaged miss the plane by less than this share of the window.
_ON_PLANE = 1e-4


def printable(text: str, longest: int = 40) -> str:
    """Spell out control characters, and cut the middle out of what is too long."""
    if len(text) > longest:
        text = f"{text[: longest // 2 - 1]}…{text[-longest // 2 :]}"
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@dataclasses.dataclass(frozen=True)
class Panel:
    """One metric over the plane. A surface that only has positions gets one panel with no metric."""

    title: str
    metric: str | None = None
    bands: Bands | None = None


@dataclasses.dataclass(frozen=True)
class Series:
    """A trajectory, or all the lone points."""

    name: str
    markers: list[Marker]
    colour: str
    joined: bool


@dataclasses.dataclass(frozen=True)
class Curve:
    x: Array
    y: Array
    colour: str
    dashed: bool = False
    joined: bool = True


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    curves: list[Curve]
    counted: bool = False
    """Whether x takes whole numbers."""
    from_zero: bool = False


def _numbers_of(series: Series) -> Array:
    """The number in which its labels differ, such as a step, if that rises. Otherwise 1, 2, 3 and so on."""
    parts = [re.split(r"([0-9]{1,15})", marker.label) for marker in series.markers]
    if len(set(map(len, parts))) == 1:
        differing = [column for column in zip(*parts, strict=True) if len(set(column)) > 1]
        if differing and all(text.isascii() and text.isdigit() for column in differing for text in column):
            numbers = np.array(list(map(float, differing[-1])))
            if (np.diff(numbers) > 0).all():
                return numbers
    return np.arange(1.0, len(series.markers) + 1)


class Content:
    def __init__(
        self,
        result: SurfaceData | ProfileData,
        title: str | None = None,
        metrics: Sequence[str] | None = None,
        maximize: Collection[str] = (),
        cap: Mapping[str, float] | None = None,
    ) -> None:
        self.result = result
        self.title = None if title is None else printable(title, 100)
        self.metrics = list(dict.fromkeys(names_in(metrics or result.values)))
        self.maximize = [*result.maximize, *names_in(maximize)]
        self.cap = cap or {}
        for name in [*self.metrics, *self.maximize, *self.cap]:
            if name not in result.values:
                raise ValueError(f"there is no metric {name!r}; there are {list(result.values)}")
        if len(self.metrics) > MAX_PANELS:
            raise ValueError(f"a picture holds {MAX_PANELS} metrics, not {len(self.metrics)}: choose some")

    @property
    def surface(self) -> SurfaceData:
        assert isinstance(self.result, SurfaceData)
        return self.result

    @property
    def extent(self) -> Array:
        return np.array([np.ptp(self.surface.x), np.ptp(self.surface.y)])

    @property
    def axis_titles(self) -> tuple[str, str]:
        if (shares := self.surface.explained_variance) is not None:
            return f"PC 1 ({shares[0]:.1%} of variance)", f"PC 2 ({shares[1]:.1%})"
        units = (
            "distance in weight space" if self.surface.units == "distance" else "filter-normalised direction"
        )
        return f"x ({units})", "y"

    def is_in_view(self, marker: Marker) -> bool:
        x, y = self.surface.x, self.surface.y
        return bool(x[0] <= marker.x <= x[-1] and y[0] <= marker.y <= y[-1])

    def panel_size(self, side: float) -> Array:
        """A width and height of about this square's area, at one scale on both axes."""
        shape = self.extent / self.extent.max()
        return np.asarray(shape * side * min(1 / math.sqrt(shape.min()), 1.6))

    def panels(self) -> list[Panel]:
        panels = []
        for name in self.metrics:
            masked, cells = self.surface.masked[name], self.surface.values[name]
            note = f" ({masked} of {cells.size} cells not finite)" if masked else ""
            anchors = [marker.values[name] for marker in self.surface.markers if marker.anchor]
            bands = bands_of(cells, anchors, maximize=name in self.maximize, cap=self.cap.get(name))
            panels.append(Panel(printable(name) + note, name, bands))
        return panels or [Panel("positions on the plane")]

    def series(self) -> list[Series]:
        groups: dict[str | None, list[Marker]] = {}
        for marker in self.surface.markers:
            if not marker.anchor:
                groups.setdefault(marker.trajectory, []).append(marker)
        lone = [Series("single points", groups.pop(None), "#000000", joined=False)] if None in groups else []
        return lone + [
            Series(printable(str(name)), markers, _COLOURS[i % len(_COLOURS)], joined=True)
            for i, (name, markers) in enumerate(groups.items())
        ]

    def is_off_plane(self, marker: Marker) -> bool:
        return bool(marker.distance > _ON_PLANE * self.extent.max())

    def labelled(self) -> list[Marker]:
        """In order of importance: the anchors, lone points, and each trajectory's last point."""
        markers = [marker for marker in self.surface.markers if marker.anchor]
        for series in self.series():
            markers += series.markers[-1:] if series.joined else series.markers
        if self.surface.explained_variance is not None:  # With no anchors, the run's start is worth a label.
            markers += self.surface.markers[:1]
        return list(filter(self.is_in_view, markers))[:MAX_LABELS]

    def label(self, marker: Marker, panel: Panel) -> list[str]:
        """Its lines. Off the plane it gives the true value beside the plane's, and the distance."""
        name = printable(marker.label, 28)
        run = [
            m for m in self.surface.markers if m.trajectory is not None and m.trajectory == marker.trajectory
        ]
        if any(map(self.is_off_plane, run[:-1])):
            return [name]  # The charts have the whole trajectory's numbers.
        off = [f"{number(marker.distance)} off the plane"] if self.is_off_plane(marker) else []
        if panel.metric is None:
            return [name, *off]
        digits = panel.bands.digits if panel.bands else 3
        true, plane = (number(each[panel.metric], digits) for each in (marker.values, marker.plane_values))
        return [name, f"{true} (plane: {plane})" if off else true, *off]

    def charted(self, shown: Collection[int]) -> list[Series]:
        """If a distance is in no label: the trajectories, and the lone points if it is one of theirs."""
        hidden = [m for m in self.surface.markers if id(m) not in shown and self.is_off_plane(m)]
        lone = any(marker.trajectory is None for marker in hidden)
        return [series for series in self.series() if hidden and (series.joined or lone)]

    def charts(self, shown: Collection[int] = ()) -> list[Chart]:
        """A profile's curves. For a surface, what its labels leave out; `shown` has their markers' ids."""
        if isinstance(self.result, ProfileData):
            return [self._profile_chart(self.result, name) for name in self.metrics]
        charted = self.charted(shown)
        if not charted:
            return []
        titles = [f"{printable(name, 24)} (dashed: on the plane)" for name in self.metrics]
        charts = [
            Chart(title, "checkpoint", [], counted=True, from_zero=i == 0)
            for i, title in enumerate(["distance from the plane", *titles])
        ]
        for series in charted:
            x, markers = _numbers_of(series), series.markers
            distances = np.array([marker.distance for marker in markers])
            charts[0].curves.append(Curve(x, distances, series.colour, joined=series.joined))
            for chart, name in zip(charts[1:], self.metrics, strict=True):
                true, plane = np.array([(m.values[name], m.plane_values[name]) for m in markers]).T
                chart.curves.append(Curve(x, true, series.colour, joined=series.joined))
                chart.curves.append(Curve(x, plane, series.colour, dashed=True, joined=series.joined))
        return charts

    def _profile_chart(self, profile: ProfileData, name: str) -> Chart:
        values = profile.values[name]
        excess = profile.excess(name) * (-1 if name in self.maximize else 1)
        first, last = (printable(label, 20) for label in profile.labels)
        curves = [
            Curve(profile.t, values, "#0072b2"),
            Curve(profile.t[[0, -1]], values[[0, -1]], "#666666", True),
        ]
        title = f"{printable(name)}: barrier {number(excess.max())}"
        return Chart(title, f"from {first} (0) to {last} (1)", curves)
