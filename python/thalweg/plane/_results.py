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
        """Write .html, .png, .svg, .pdf or .json, as the name says. After an error the path is as it was."""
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
    """Metrics over a grid on a plane: `values[name][row][column]` is at `(x[column], y[row])`."""


class Profile(ProfileData, _Saved):
    """Metrics along a segment: `values[name][i]` is at (1 - t[i]) w1 + t[i] w2."""


def read(path: Path) -> Surface | Profile:
    data = _format.read(path)
    return (Surface if isinstance(data, SurfaceData) else Profile)(**vars(data))
