"""Draws with matplotlib, for PNG, SVG and PDF."""

import io
import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from thalweg._landscape import Marker, ProfileData
from thalweg.plot import _bands, _labels
from thalweg.plot._content import MAX_DOTS, Chart, Content, Panel

_SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,  # A label such as $x$ is text.
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.limits": (-3, 5),
    "axes.grid": False,
    "axes.linewidth": 0.6,
    "axes.titlesize": 9.5,
    "font.size": 8,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "thalweg",
}
_DOT: dict[str, Any] = {
    "marker": "o",
    "markersize": 6,
    "markerfacecolor": "white",
    "markeredgecolor": "black",
}
_KEY = {"anchor": _DOT, "on the plane": _DOT | {"marker": "*", "markersize": 10}}
_KEY["off the plane, projected"] = _DOT | {"marker": "v"}
_CHART_HEIGHT = 1.7


def encode(figure: Figure, kind: str) -> bytes:
    undated = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}[kind]
    out = io.BytesIO()
    with matplotlib.rc_context(_SETTINGS):
        figure.savefig(out, format=kind, dpi=300, metadata=undated, bbox_inches="tight", pad_inches=0.05)
    return out.getvalue()


def draw(content: Content) -> Figure:
    with matplotlib.rc_context(_SETTINGS):
        if isinstance(content.result, ProfileData):
            charts = content.charts()
            rows, columns = _arranged(len(charts))
            figure = _blank(content, 3.3 * columns, 2.5 * rows)
            for i, chart in enumerate(charts):
                _draw_chart(figure.add_subplot(rows, columns, i + 1), chart)
            return figure
        hoped = {id(marker) for marker in content.labelled()}
        figure, shown = _draw_surface(content, hoped)
        if len(content.charted(shown)) > len(content.charted(hoped)):
            figure, _ = _draw_surface(content, shown)  # A label found no room; its distance must still show.
        return figure


def _arranged(count: int) -> tuple[int, int]:
    columns = 2 if count == 4 else min(count, 3)
    return math.ceil(count / columns), columns


def _blank(content: Content, width: float, height: float) -> Figure:
    figure = Figure((width, height + (0.25 if content.title else 0)), dpi=144, layout="constrained")
    FigureCanvasAgg(figure)
    if content.title:
        figure.suptitle(content.title, fontsize=11)
    return figure


def _draw_surface(content: Content, labelled: set[int]) -> tuple[Figure, set[int]]:
    """Takes the ids of the markers that every panel is expected to label, and returns those that it does."""
    panels, charts = content.panels(), content.charts(labelled)
    rows, columns = _arranged(len(panels))
    width, height = content.panel_size(2.7 if len(panels) > 1 else 3.4)
    width = max(columns * (width + 1.3), 4.6)
    chart_columns = max(1, min(len(charts), int(width / 2.3)))
    chart_rows = math.ceil(len(charts) / chart_columns)
    heights = [rows * (max(height, 1.2) + 0.7), *([chart_rows * _CHART_HEIGHT] if charts else [])]
    key = _key(content)
    for series in content.charted(labelled):
        if not series.joined:
            key.append((Line2D([], [], color=series.colour, linestyle="", marker="."), series.name))
    key_columns = max(1, min(len(key), int(width / 1.5)))
    figure = _blank(content, width, sum(heights) + 0.2 * math.ceil(len(key) / key_columns))
    parts = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]

    axes = [parts[0].add_subplot(rows, columns, i + 1) for i in range(len(panels))]
    for each, panel in zip(axes, panels, strict=True):
        _draw_panel(each, content, panel)
    for i, chart in enumerate(charts):
        _draw_chart(parts[1].add_subplot(chart_rows, chart_columns, i + 1), chart)
    if key:
        handles, names = zip(*key, strict=True)
        figure.legend(handles, names, loc="outside lower center", ncols=key_columns, frameon=False)

    # Labels are placed in points, so the layout must be final first.
    figure.draw_without_rendering()
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    shown = [_draw_labels(each, content, panel) for each, panel in zip(axes, panels, strict=True)]
    return figure, set.intersection(*shown)


def _kind(content: Content, marker: Marker) -> str:
    if marker.anchor:
        return "anchor"
    return "off the plane, projected" if content.is_off_plane(marker) else "on the plane"


def _key(content: Content) -> list[tuple[Line2D, str]]:
    kinds = {_kind(content, marker) for marker in content.surface.markers if marker.trajectory is None}
    paths = [series for series in content.series() if series.joined]
    if not paths and "off the plane, projected" not in kinds:
        return []
    key = [(Line2D([], [], linestyle="", markeredgewidth=0.8, **_KEY[k]), k) for k in _KEY if k in kinds]
    return key + [(Line2D([], [], color=p.colour, marker="o", markersize=3), p.name) for p in paths[:24]]


def _draw_panel(axes: Axes, content: Content, panel: Panel) -> None:
    surface, bands = content.surface, panel.bands
    if panel.metric is not None:
        axes.set_facecolor(_bands.MASKED)
    if panel.metric is not None and bands is not None:
        heights = np.ma.masked_invalid(bands.heights(surface.values[panel.metric]))
        filled = axes.contourf(
            surface.x, surface.y, heights, bands.offsets, colors=_bands.COLOURS, extend="max"
        )
        filled.set(edgecolor="face", linewidth=0.2)  # Closes the hairline gaps that PDF viewers show.
        bar = axes.figure.colorbar(filled, cax=axes.inset_axes((1.03, 0, 0.045, 1)), extendfrac="auto")
        bar.set_ticks(bands.offsets.tolist(), labels=bands.labels(), fontsize=7)
        bar.ax.yaxis.set_inverted(bands.sign < 0)
    outline = [patheffects.withStroke(linewidth=2.2, foreground="white")]
    for series in content.series():
        if series.joined:
            x, y = np.array([(marker.x, marker.y) for marker in series.markers]).T
            style = "o-" if len(x) <= MAX_DOTS else "-"
            axes.plot(x, y, style, color=series.colour, linewidth=1.1, markersize=2.6, path_effects=outline)
    for kind, look in _KEY.items():
        chosen = [m for m in surface.markers if m.trajectory is None and _kind(content, m) == kind]
        axes.plot(
            [m.x for m in chosen], [m.y for m in chosen], linestyle="", markeredgewidth=0.8, zorder=4, **look
        )
    for series in (series for series in content.series() if series.joined):
        last = series.markers[-1]  # An average often lies on top of it.
        axes.plot(last.x, last.y, "o", color=series.colour, markersize=3.2, markeredgewidth=0, zorder=5)
    axes.set(xlim=surface.x[[0, -1]], ylim=surface.y[[0, -1]], aspect="equal")
    axes.set(title=panel.title, xlabel=content.axis_titles[0], ylabel=content.axis_titles[1])
    axes.ticklabel_format(style="plain", useOffset=False)  # A shared power of ten would land on a title.
    axes.locator_params(axis="x", nbins=max(2, round(content.panel_size(6)[0])), steps=[1, 2, 5, 10])
    axes.locator_params(axis="y", nbins=max(2, round(content.panel_size(6)[1])), steps=[1, 2, 5, 10])


def _draw_labels(axes: Axes, content: Content, panel: Panel) -> set[int]:
    def in_points(markers: list[Marker]) -> Any:
        pixels = axes.transData.transform(np.reshape([(m.x, m.y) for m in markers], (-1, 2)))
        return (pixels - axes.bbox.min) * scale

    scale = 72 / axes.figure.dpi
    markers = content.labelled()
    box = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": "none", "alpha": 0.88}
    line = {"arrowstyle": "-", "color": "black", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
    line["path_effects"] = [patheffects.withStroke(linewidth=1.3, foreground="white")]
    look: dict[str, Any] = {"fontsize": 7, "ha": "center", "va": "center", "color": "black", "bbox": box}
    texts = ["\n".join(content.label(marker, panel)) for marker in markers]
    sizes = []
    for text in texts:
        trial = axes.text(0, 0, text, **look)
        sizes.append(np.multiply(trial.get_window_extent().size, scale) + 3)
        trial.remove()
    offsets = _labels.place(
        in_points(markers),
        np.array(sizes),
        in_points(content.surface.markers),
        np.multiply(axes.bbox.size, scale),
    )
    for marker, text, offset in zip(markers, texts, offsets, strict=True):
        if offset is not None:
            at = (marker.x, marker.y)
            axes.annotate(text, at, tuple(offset), textcoords="offset points", arrowprops=line, **look)
    return {id(marker) for marker, offset in zip(markers, offsets, strict=True) if offset is not None}


def _draw_chart(axes: Axes, chart: Chart) -> None:
    for curve in chart.curves:
        axes.plot(
            curve.x,
            curve.y,
            color=curve.colour,
            linestyle=("--" if curve.dashed else "-") if curve.joined else "",
            linewidth=1,
            marker="_" if curve.dashed else "o",
            markersize=(0 if curve.joined else 6) if curve.dashed else 2.6,
        )
    axes.set_title(chart.title, fontsize=8 if chart.counted else None)
    axes.set_xlabel(chart.x_title)
    axes.spines[["top", "right"]].set_visible(False)
    if chart.from_zero:
        axes.set_ylim(bottom=0)
    if chart.counted:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
