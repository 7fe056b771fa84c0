"""Draws with plotly, into one HTML file that needs no network."""

import html
from typing import Any

import numpy as np
import plotly.io

from thalweg._landscape import Array, Marker, SurfaceData
from thalweg.plot import _bands, _labels
from thalweg.plot._bands import number
from thalweg.plot._content import MAX_DOTS, Chart, Content, Panel, printable

Plot = dict[str, Any]

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>
body {{ margin: 24px; font: 14px Arial, sans-serif; color: #222; background: white }}
h1 {{ font-size: 20px }}
section {{ display: flex; flex-wrap: wrap; gap: 12px; overflow-x: auto }}
table {{ margin-top: 20px; border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ padding: 4px 12px; border-bottom: 1px solid #ddd; text-align: right }}
th:first-child, td:first-child {{ text-align: left }}
</style>
</head>
<body>
<h1>{title}</h1>
<p>Hover for values. Drag to zoom, and double-click to go back.</p>
{body}
</body>
</html>
"""
_CONFIG = {
    "displaylogo": False,
    "responsive": False,
    "typesetMath": False,
    "modeBarButtons": [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d", "toImage"]],
}
_BUTTONS_3D = {"modeBarButtons": [["tableRotation", "pan3d", "zoom3d", "resetCameraLastSave3d", "toImage"]]}
_MARGIN = {"l": 60, "r": 100, "t": 60, "b": 50, "autoexpand": False}
_ABOVE = {"x": 0.5, "y": 1, "yref": "paper", "yanchor": "bottom", "pad": {"b": 8}}  # Clear of the buttons.
_PIXELS_PER_POINT = 1.5


def page(content: Content) -> str:
    is_surface = isinstance(content.result, SurfaceData)
    panels = [_panel(content, panel) for panel in content.panels()] if is_surface else []
    # The table has every distance, so it does not matter if a label finds no room.
    labelled = {id(marker) for marker in content.labelled()} if is_surface else set()
    relief = _relief(content) if is_surface else []
    plots = [*panels, *relief, *map(_chart, content.charts(labelled))]
    divisions = [
        plotly.io.to_html(
            plot,
            _CONFIG | (_BUTTONS_3D if "scene" in plot["layout"] else {}),
            include_plotlyjs=i == 0,
            full_html=False,
            validate=False,
            div_id=f"plot-{i}",
            default_width=plot["layout"]["width"],
            default_height=plot["layout"]["height"],
        )
        for i, plot in enumerate(plots)
    ]
    maps = len(panels) + len(relief)
    body = [f"<section>{''.join(part)}</section>" for part in (divisions[:maps], divisions[maps:])]
    if is_surface:
        body.insert(1, _key(content))
        body.append(_table(content))
    title = content.title or ("Loss plane" if is_surface else "Loss along a line")
    return _PAGE.format(title=_text(title), body="\n".join(body))


def _text(text: str) -> str:
    """plotly reads tags in its text, as the page does."""
    return html.escape(text, quote=False)


def _layout(title: str, x_title: str, width: float, height: float) -> Plot:
    axis = {"ticks": "outside", "showline": True, "linecolor": "#222", "zeroline": False, "showgrid": False}
    return {
        "title": {"text": _text(title), "font": {"size": 15}, "xref": "paper"} | _ABOVE,
        "font": {"family": "Arial, sans-serif", "color": "#222"},
        "width": round(width) + _MARGIN["l"] + _MARGIN["r"],
        "height": round(height) + _MARGIN["t"] + _MARGIN["b"],
        "margin": _MARGIN,
        "showlegend": False,
        "hovermode": "closest",
        "hoverdistance": 8,
        "xaxis": axis | {"title": {"text": _text(x_title)}},
        "yaxis": axis,
    }


def _panel(content: Content, panel: Panel) -> Plot:
    surface = content.surface
    size = content.panel_size(400)
    layout = _layout(panel.title, content.axis_titles[0], *np.maximum(size, 40))
    framed = {"mirror": True, "constrain": "domain"}
    layout["xaxis"] |= framed | {"range": surface.x[[0, -1]].tolist()}
    layout["yaxis"] |= framed | {
        "range": surface.y[[0, -1]].tolist(),
        "scaleanchor": "x",
        "title": {"text": content.axis_titles[1]},
    }
    layout["plot_bgcolor"] = "white" if panel.metric is None else _bands.MASKED
    layout["annotations"] = _annotations(content, panel, size)

    traces = (
        [_contours(surface, panel.metric, panel.bands)] if panel.metric is not None and panel.bands else []
    )
    for series in content.series():
        if series.joined:
            dots = {"size": 7, "color": series.colour, "line": {"color": "white", "width": 1}}
            dots |= {} if len(series.markers) <= MAX_DOTS else {"size": 2, "line": {"width": 0}}
            line = {"mode": "lines+markers", "line": {"color": series.colour}, "marker": dots}
            traces.append(_scatter(series.markers, panel) | line)
    lone = [marker for marker in surface.markers if marker.trajectory is None]
    symbols = ["circle" if m.anchor else "triangle-down" if content.is_off_plane(m) else "star" for m in lone]
    dots = {"size": 12, "color": "white", "line": {"color": "black", "width": 1.2}, "symbol": symbols}
    traces.append(_scatter(lone, panel) | {"mode": "markers", "marker": dots})
    for series in (
        series for series in content.series() if series.joined
    ):  # An average often lies on its end.
        traces.append(
            _scatter(series.markers[-1:], panel)
            | {"mode": "markers", "marker": {"size": 5, "color": series.colour}}
        )
    return {"data": traces, "layout": layout}


def _relief(content: Content) -> list[Plot]:
    """One 3-D view with a menu of metrics, since a browser allows a page only a few."""
    panels = [panel for panel in content.panels() if panel.bands is not None]
    views = [_relief_traces(content, panel) for panel in panels]
    traces = [trace | {"visible": view is views[0]} for view in views for trace in view]
    buttons = [
        {
            "label": _text(panel.title),
            "method": "update",
            "args": [
                {"visible": [other is view for other in views for _ in other]},
                {"scene.zaxis.title.text": _text(printable(str(panel.metric)))},
            ],
        }
        for panel, view in zip(panels, views, strict=True)
    ]
    if not panels:
        return []
    width, depth = np.maximum(content.extent / content.extent.max(), 0.3).tolist()
    titles = [*content.axis_titles, _text(printable(str(panels[0].metric)))]
    scene: Plot = {
        f"{axis}axis": {"title": {"text": title}} for axis, title in zip("xyz", titles, strict=True)
    }
    scene |= {
        "aspectmode": "manual",
        "aspectratio": {"x": width, "y": depth, "z": 0.5},
        "camera": {"eye": {"x": 0.5, "y": -0.95, "z": 1.3}, "center": {"x": 0, "y": 0, "z": -0.12}},
    }
    layout = _layout("3-D view (drag to turn)", "", 500, 420)
    del layout["xaxis"], layout["yaxis"]
    layout |= {"scene": scene, "margin": {"l": 0, "r": 0, "t": _MARGIN["t"], "b": 0}}
    if len(panels) > 1:
        layout["updatemenus"] = [{"buttons": buttons, "x": 0, "xanchor": "left", "y": 1, "yanchor": "bottom"}]
    return [{"data": traces, "layout": layout}]


def _relief_traces(content: Content, panel: Panel) -> list[Plot]:
    """The ground is cut off where the colours end, so that one wall does not flatten the basin."""
    surface, metric, bands = content.surface, panel.metric, panel.bands
    assert metric is not None
    assert bands is not None

    def level(values: Array, lift: float = 0) -> list[Any]:
        heights = np.minimum(bands.heights(values), bands.beyond)
        return list((bands.best + bands.sign * heights + lift * bands.beyond).tolist())

    flat = _contours(surface, metric, bands)
    ground = {key: flat[key] for key in ("x", "y", "text", "hovertemplate", "colorscale")} | {
        "type": "surface",
        "z": level(surface.values[metric]),
        "surfacecolor": np.nan_to_num(flat["z"]).tolist(),
        "cmin": flat["zmin"],
        "cmax": flat["zmax"],
        "showscale": False,
    }
    traces = [ground]
    groups = [(series.markers, series.colour, True) for series in content.series() if series.joined]
    for markers, colour, joined in [
        *groups,
        ([m for m in surface.markers if m.trajectory is None], "white", False),
    ]:
        seen = list(filter(content.is_in_view, markers))
        look = {
            "type": "scatter3d",
            "z": level(np.array([marker.plane_values[metric] for marker in seen]), lift=0.02),
            "mode": "lines+markers" if joined else "markers",
            "line": {"color": colour, "width": 5},
            "marker": {"size": 3 if joined else 5, "color": colour, "line": {"color": "black", "width": 1}},
        }
        traces.append(_scatter(seen, panel) | look)
    return traces


def _contours(surface: SurfaceData, metric: str, bands: _bands.Bands) -> Plot:
    """plotly spaces contours evenly, so it is given each cell's place among the bands."""
    cells, count = surface.values[metric], _bands.COUNT
    places = np.interp(bands.heights(cells), [*bands.offsets, bands.beyond], np.arange(count + 2))
    return {
        "type": "contour",
        "x": surface.x.tolist(),
        "y": surface.y.tolist(),
        "z": places.tolist(),
        "text": [[number(cell, 6) for cell in row] for row in cells],
        "hovertemplate": "<b>%{text}</b><br>x %{x:.4~g}, y %{y:.4~g}<extra></extra>",
        "connectgaps": False,
        "line": {"smoothing": 0},
        "autocontour": False,
        "contours": {"start": 1, "end": count, "size": 1, "showlines": False},
        "zmin": 0,
        "zmax": count + 1,
        "colorscale": [[i / count, colour] for i, colour in enumerate(_bands.COLOURS)],
        "colorbar": {
            "tickvals": list(range(count + 1)),
            "ticktext": bands.labels(),
            "thickness": 16,
            "ypad": 0,
        },
    }


def _scatter(markers: list[Marker], panel: Panel) -> Plot:
    def hover(marker: Marker) -> str:
        lines = [f"<b>{_text(printable(marker.label, 200))}</b>"]
        if panel.metric is not None:
            true, plane = marker.values[panel.metric], marker.plane_values[panel.metric]
            lines.append(f"{number(true, 6)} (plane: {number(plane, 6)})")
        lines.append(f"x {marker.x:.4g}, y {marker.y:.4g}, distance {marker.distance:.4g}")
        return "<br>".join(lines)

    x, y = [marker.x for marker in markers], [marker.y for marker in markers]
    return {"type": "scatter", "x": x, "y": y, "hoverinfo": "text", "hovertext": list(map(hover, markers))}


def _annotations(content: Content, panel: Panel, size: Array) -> list[Plot]:
    def in_points(markers: list[Marker]) -> Array:
        corner = content.surface.x[0], content.surface.y[0]
        spots = np.reshape([(marker.x, marker.y) for marker in markers], (-1, 2))
        return np.asarray((spots - corner) / content.extent * size / _PIXELS_PER_POINT)

    markers = content.labelled()
    labels = [content.label(marker, panel) for marker in markers]
    # Only the browser knows the text's size. These are generous for 11-pixel Arial.
    pixels = np.array([(6.6 * max(map(len, lines)) + 8, 14.5 * len(lines) + 6) for lines in labels])
    offsets = _labels.place(
        in_points(markers),
        pixels / _PIXELS_PER_POINT,
        in_points(content.surface.markers),
        size / _PIXELS_PER_POINT,
    )
    look = {"bgcolor": "rgba(255,255,255,0.88)", "font": {"size": 11}, "arrowwidth": 1, "standoff": 5}
    return [
        look
        | {"x": marker.x, "y": marker.y, "text": "<br>".join(map(_text, lines))}
        | {"ax": offset[0] * _PIXELS_PER_POINT, "ay": -offset[1] * _PIXELS_PER_POINT, "arrowhead": 0}
        | {"arrowcolor": "#999"}
        for marker, lines, offset in zip(markers, labels, offsets, strict=True)
        if offset is not None
    ]


def _chart(chart: Chart) -> Plot:
    traces = [
        {
            "type": "scatter",
            "x": curve.x.tolist(),
            "y": curve.y.tolist(),
            "mode": ("lines" if curve.dashed else "lines+markers") if curve.joined else "markers",
            "line": {"color": curve.colour, "dash": "dash" if curve.dashed else "solid"},
            "marker": {"color": curve.colour, "symbol": "line-ew-open" if curve.dashed else "circle"},
            "hoverinfo": "x+y",
        }
        for curve in chart.curves
    ]
    size = (260, 150) if chart.counted else (420, 280)
    layout = _layout(chart.title, chart.x_title, *size)
    layout["yaxis"]["rangemode"] = "tozero" if chart.from_zero else "normal"
    if chart.counted:
        layout["xaxis"]["dtick"] = 1 + max(len(curve.x) for curve in chart.curves) // 6
    return {"data": traces, "layout": layout}


def _key(content: Content) -> str:
    entries = ["○ anchor", "☆ on the plane", "▽ off the plane, projected"] + [
        f'<span style="color: {series.colour}">●</span> {_text(series.name)}'
        for series in content.series()
        if series.joined
    ]
    return f"<p>{' &emsp; '.join(entries)}</p>"


def _table(content: Content) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_text(printable(cell, 200))}</{tag}>" for cell in cells) + "</tr>"

    names = [text for name in content.metrics for text in (name, "on the plane")]
    rows = [row("th", ["weights", "x", "y", "distance", *names])]
    for marker in content.surface.markers:
        values = [each[name] for name in content.metrics for each in (marker.values, marker.plane_values)]
        label = marker.label if marker.trajectory is None else f"{marker.trajectory}: {marker.label}"
        rows.append(
            row("td", [label, *(number(n, 4) for n in (marker.x, marker.y, marker.distance, *values))])
        )
    return f"<table>{''.join(rows)}</table>"
