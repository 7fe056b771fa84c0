"""Pictures of surfaces and profiles. matplotlib and plotly are imported when they are first needed."""

from typing import TYPE_CHECKING, Unpack

from thalweg._landscape import ProfileData, Style, SurfaceData
from thalweg.plot._content import Content

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["figure", "render"]


def figure(result: SurfaceData | ProfileData, **style: Unpack[Style]) -> "Figure":
    """Draw a `Surface` or a `Profile` as a matplotlib figure, to change or to show in a notebook.

    Args:
        result: What `Plane.evaluate` or `Line.evaluate` returned.
        **style: As for its `save`.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> surface = thalweg.Plane.around(model).evaluate(model, lambda model: model.weight.norm(), grid=5)
        >>> thalweg.plot.figure(surface, title="Weight norm").savefig("norm.png", dpi=80)
    """
    from thalweg.plot import _figure

    return _figure.draw(Content(result, **style))


def render(result: SurfaceData | ProfileData, kind: str, **style: Unpack[Style]) -> bytes:
    """Draw a `Surface` or a `Profile` into memory, and return the file's contents.

    Args:
        result: What `Plane.evaluate` or `Line.evaluate` returned.
        kind: "html", "png", "svg" or "pdf".
        **style: As for its `save`.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> surface = thalweg.Plane.around(model).evaluate(model, lambda model: model.weight.norm(), grid=5)
        >>> thalweg.plot.render(surface, "pdf")[:4]
        b'%PDF'
    """
    if kind == "html":
        from thalweg.plot import _page

        return _page.page(Content(result, **style)).encode()
    from thalweg.plot import _figure

    return _figure.encode(figure(result, **style), kind)
