"""`thalweg project`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from thalweg.cli import _plane_arguments as arguments
from thalweg.cli._errors import printable
from thalweg.plane import Plane, commands


def project(
    checkpoints: arguments.Checkpoints,
    pca: arguments.Pca = False,
    keep_order: arguments.KeepOrder = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    output: Annotated[list[Path] | None, arguments.OUTPUT] = None,
    exclude: arguments.Exclude = None,
    key: arguments.Key = None,
    join: arguments.Join = True,
    title: arguments.Title = None,
    force: arguments.Force = False,
) -> None:
    """Print where checkpoints lie on a plane, and how far from it they are."""
    arguments.check_outputs(output or (), force)
    own, further = (
        arguments.split_run(checkpoints, join and not keep_order)
        if pca
        else arguments.split_off(checkpoints, 3)
    )
    plane = Plane.fit(own, keep_order=keep_order, exclude=exclude or (), key=key) if pca else own
    surface, files = commands.project(plane, *arguments.group(further, join), exclude or (), key)

    rows = [
        {"path": file, "x": marker.x, "y": marker.y, "distance": marker.distance}
        for file, marker in zip(files, surface.markers, strict=True)
    ]
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        print(f"{'x':>12} {'y':>12} {'distance':>12}  checkpoint")
        for row in rows:
            print(
                *(f"{row[column]:12.6g}" for column in ("x", "y", "distance")), f" {printable(row['path'])}"
            )
        arguments.print_variance(surface)
    for file in output or ():
        surface.save(file, title=title)
