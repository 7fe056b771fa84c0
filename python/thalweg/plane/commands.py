"""What the command line needs beyond the public interface. It is not for users."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from thalweg._model import modules
from thalweg.plane._frames import Triangle
from thalweg.plane._line import Line
from thalweg.plane._plane import Plane, lay_out
from thalweg.plane._results import Surface, read, suffix_of
from thalweg.plane._sweep import Options
from thalweg.plane._visit import layers_to_recalibrate, targets_of
from thalweg.plane._weights import open_each, short_labels

__all__ = ["Options", "needs_bn_loader", "project", "read", "short_labels", "suffix_of"]


def needs_bn_loader(between: Plane | Line, model: nn.Module, recompute: bool | None) -> bool:
    anchors = between._frame if isinstance(between, Plane) else between._anchors
    return bool(layers_to_recalibrate(model, anchors, recompute))


def project(
    plane: Plane | Sequence[Path], points: Any, runs: Any, exclude: Sequence[str], key: str | None
) -> tuple[Surface, list[str]]:
    """A surface of markers alone, and their files. Given three paths, one pass finds plane and points."""
    frame = plane._frame if isinstance(plane, Plane) else Triangle(*open_each(plane, None, key), exclude, key)
    surface, sources = lay_out(frame, points, runs, progress=True)
    return surface, [source.checkpoint.label for source in sources]


def load_into(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Its names are matched with the model's as an anchor's are."""
    for name, target in targets_of(model, state, "the checkpoint", {}).items():
        modules.assign(target, state[name])
