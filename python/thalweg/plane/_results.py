"""What evaluating a plane or a line gives, and its files."""

import os
from pathlib import Path
from typing import Self, Unpack

from thalweg import plot
from thalweg._landscape import ProfileData, Style, SurfaceData
from thalweg._whole_file import whole_file
from thalweg.plane import _format

SUFFIXES = (".html", ".png", ".svg", ".pdf", ".json")


def suffix_of(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path} must end in one of {', '.join(SUFFIXES)}")
    return path.suffix.lower()


class _Saved:
    def save(self, path: str | os.PathLike[str], **style: Unpack[Style]) -> None:
        """Write .html, .png, .svg, .pdf or .json, as the name says. After an error the path is as it was.

        Args:
            path: The file. An .html page works offline, and has hover values and a 3-D view.
            **style: `title`; `metrics`, those to draw; `maximize`, those of which more is better; and `cap`,
                the value at which each one's colours end.
        """
        assert isinstance(self, Surface | Profile)
        suffix = suffix_of(Path(path))
        data = _format.dumps(self).encode() if suffix == ".json" else plot.render(self, suffix[1:], **style)
        with whole_file(path, force=True) as partial:
            partial.write_bytes(data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the JSON that `save` writes. Values that were not finite come back as NaN."""
        result = read(Path(path))
        if not isinstance(result, cls):
            raise ValueError(f"{path} holds a {type(result).__name__}, not a {cls.__name__}")
        return result


class Surface(SurfaceData, _Saved):
    """A loss landscape, as `Plane.evaluate` returns it.

    Attributes:
        x: The grid's coordinates, with `y`.
        values: Each metric's grid: `values[name][row][column]` is at `(x[column], y[row])`.
        markers: The checkpoints that are shown on it.
        masked: Each metric's count of cells that are not finite.
        explained_variance: On a PCA plane, the shares of the run's variance along x and y.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> surface = thalweg.Plane.around(model).evaluate(model, lambda model: model.weight.norm(), grid=5)
        >>> surface.save("surface.json")
        >>> thalweg.Surface.load("surface.json").save("surface.html", title="Weight norm")
    """


class Profile(ProfileData, _Saved):
    """The loss between two checkpoints, as `Line.evaluate` returns it.

    Attributes:
        t: The places that were measured, from 0 to 1.
        values: Each metric's row: `values[name][i]` is at (1 - t[i]) w1 + t[i] w2.
        barrier: Each metric's greatest rise above the straight line between its ends.
        length: The distance between the ends.

    Example:
        >>> one, other = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
        >>> thalweg.Line(one, other).evaluate(one, lambda model: model.weight.norm()).save("line.png")
    """


def read(path: Path) -> Surface | Profile:
    data = _format.read(path)
    return (Surface if isinstance(data, SurfaceData) else Profile)(**vars(data))
