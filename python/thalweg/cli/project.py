"""`thalweg project`."""

import json
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from thalweg import _core
from thalweg.cli import _plane_arguments as arguments
from thalweg.cli._errors import printable
from thalweg.plane import Position, Surface, _project
from thalweg.plane._anchors import Anchors
from thalweg.plane._plane import markers_of, open_further


def project(
    checkpoints: arguments.Checkpoints,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    output: Annotated[list[Path] | None, arguments.OUTPUT] = None,
    exclude: arguments.Exclude = None,
    key: arguments.Key = None,
    join: arguments.Join = True,
    title: arguments.Title = None,
    force: arguments.Force = False,
) -> None:
    """Print where checkpoints lie on the plane through the first three, and how far from it they are."""
    arguments.check_outputs(output or (), force)
    first, points, trajectories = arguments.split_checkpoints(checkpoints, join)
    anchors = Anchors(first, None, exclude or (), key)
    labels, runs, sources = open_further(points, trajectories, key)
    opened = anchors.matched(sources)
    basis, further = _project.project(opened, anchors.vector, progress=True)
    positions = [Position(*position) for position in basis.anchors()] + further

    rows = list(zip((checkpoint.label for checkpoint in opened), positions, strict=True))
    if as_json:
        print(json.dumps([{"path": path, **position._asdict()} for path, position in rows], indent=1))
    else:
        print(f"{'x':>12} {'y':>12} {'distance':>12}  checkpoint")
        for path, position in rows:
            print(*(f"{number:12.6g}" for number in position), f" {printable(path)}")
    x, y = _core.grid_around(positions, 2, 2, 0.2)
    surface = Surface(np.array(x), np.array(y), {}, markers_of(anchors.labels + labels, runs, positions))
    for file in output or ():
        surface.save(file, title=title)
