"""`thalweg line`."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from thalweg.cli import _plane_arguments as arguments
from thalweg.cli._errors import printable
from thalweg.cli._evaluation import evaluate_and_save
from thalweg.plane import Line

End = Annotated[Path, typer.Argument(help="A checkpoint.", show_default=False)]


def line(
    first: End,
    last: End,
    script: arguments.Script,
    output: Annotated[list[Path], arguments.OUTPUT],
    grid: Annotated[int, typer.Option(min=2, help="Points from end to end.")] = 21,
    bn_batches: arguments.BnBatches = None,
    recompute_bn: arguments.RecomputeBn = None,
    seed: arguments.Seed = 0,
    exclude: arguments.Exclude = None,
    key: arguments.Key = None,
    maximize: arguments.Maximize = None,
    title: arguments.Title = None,
    force: arguments.Force = False,
) -> None:
    """Interpolate between two checkpoints, and print the loss barrier. It resumes as `plane` does."""
    arguments.check_outputs(output, force)
    between = Line(first, last, exclude=exclude or (), key=key)
    profile = evaluate_and_save(
        functools.partial(between.evaluate, grid=grid),
        between,
        script,
        output,
        title,
        {"bn_batches": bn_batches, "recompute_bn": recompute_bn, "maximize": maximize or (), "seed": seed},
    )
    if profile is not None:
        for name, values in profile.values.items():
            print(
                printable(
                    f"{name}: from {values[0]:.4g} to {values[-1]:.4g}, barrier {profile.barrier[name]:.4g}"
                )
            )
