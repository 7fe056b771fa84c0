"""Pictures of surfaces and profiles. matplotlib and plotly are imported when they are first needed."""

from typing import TYPE_CHECKING, Unpack

from thalweg._landscape import ProfileData, Style, SurfaceData
from thalweg.plot._content import Content

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["figure", "render"]


def figure(result: SurfaceData | ProfileData, **style: Unpack[Style]) -> "Figure":
    """A matplotlib figure, to change or to show in a notebook. pyplot does not know of it."""
    from thalweg.plot import _figure

    return _figure.draw(Content(result, **style))


def render(result: SurfaceData | ProfileData, kind: str, **style: Unpack[Style]) -> bytes:
    """The contents of an "html", "png", "svg" or "pdf" file."""
    if kind == "html":
        from thalweg.plot import _page

        return _page.page(Content(result, **style)).encode()
    from thalweg.plot import _figure

    return _figure.encode(figure(result, **style), kind)
