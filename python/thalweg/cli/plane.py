"""`thalweg plane`."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from thalweg import _core
from thalweg.cli import _plane_arguments as arguments
from thalweg.cli._errors import printable
from thalweg.cli._evaluation import evaluate_and_save
from thalweg.plane import Plane, Surface

Range = Annotated[
    tuple[float, float] | None, typer.Option(metavar="LOW HIGH", help="The range of this axis.")
]


def plane(
    checkpoints: arguments.Checkpoints,
    script: arguments.Script,
    output: Annotated[list[Path], arguments.OUTPUT],
    pca: arguments.Pca = False,
    keep_order: arguments.KeepOrder = False,
    around: Annotated[
        bool,
        typer.Option("--around", help="Use random, filter-normalised directions about the first checkpoint."),
    ] = False,
    grid: Annotated[int, typer.Option(min=2, max=_core.MAX_GRID, help="Cells along each axis.")] = 21,
    xlim: Range = None,
    ylim: Range = None,
    margin: Annotated[float, typer.Option(help="Room around the points, as a share of their extent.")] = 0.2,
    bn_batches: arguments.BnBatches = None,
    recompute_bn: arguments.RecomputeBn = None,
    seed: arguments.Seed = 0,
    exclude: arguments.Exclude = None,
    key: arguments.Key = None,
    join: arguments.Join = True,
    maximize: arguments.Maximize = None,
    title: arguments.Title = None,
    force: arguments.Force = False,
) -> None:
    """Draw a loss landscape. If interrupted, run it again to go on."""
    arguments.check_outputs(output, force)
    if pca and around:
        raise ValueError("--pca and --around each choose the plane; give one of them")
    own, further = (
        arguments.split_run(checkpoints, join and not keep_order)
        if pca
        else arguments.split_off(checkpoints, 1 if around else 3)
    )
    if around:
        chosen = Plane.around(own[0], seed, exclude=exclude or (), key=key)
    else:
        chosen = (
            Plane.fit(own, keep_order=keep_order, exclude=exclude or (), key=key)
            if pca
            else Plane(*own, exclude=exclude or (), key=key)
        )
    points, trajectories = arguments.group(further, join)
    evaluate = functools.partial(
        chosen.evaluate,
        grid=grid,
        xlim=xlim,
        ylim=ylim,
        margin=margin,
        points=points,
        trajectories=trajectories,
    )
    surface = evaluate_and_save(
        evaluate,
        chosen,
        script,
        output,
        title,
        {"bn_batches": bn_batches, "recompute_bn": recompute_bn, "maximize": maximize or (), "seed": seed},
    )
    if surface is not None:
        _summarise(surface)


def _summarise(surface: Surface) -> None:
    arguments.print_variance(surface)
    last = {marker.trajectory: marker for marker in surface.markers}
    for marker in surface.markers:
        if marker.trajectory is None or (marker is last.get("run") and surface.explained_variance):
            values = ", ".join(f"{name} {value:.4g}" for name, value in marker.values.items())
            print(printable(f"{marker.label}: {values}"))
    for name, count in surface.masked.items():
        if count:
            print(printable(f"{name} is not finite in {count} of {surface.values[name].size} cells"))
