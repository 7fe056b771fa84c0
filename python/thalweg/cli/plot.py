"""`thalweg plot`."""

from pathlib import Path
from typing import Annotated

import typer

from thalweg.cli import _plane_arguments as arguments
from thalweg.plane import commands


def plot(
    surface: Annotated[Path, typer.Argument(help="The JSON of a surface or a profile.", show_default=False)],
    output: Annotated[list[Path], arguments.OUTPUT],
    metric: Annotated[list[str] | None, typer.Option(help="Draw only this metric. May be repeated.")] = None,
    cap: Annotated[list[str] | None, typer.Option(help="Where a metric's bands end, as in loss=2.5.")] = None,
    maximize: arguments.Maximize = None,
    title: arguments.Title = None,
    force: arguments.Force = False,
) -> None:
    """Draw a saved surface."""
    arguments.check_outputs(output, force)
    caps = dict(map(_cap, cap or ()))
    result = commands.read(surface)
    for path in output:
        result.save(path, title=title, metrics=metric, maximize=maximize or (), cap=caps)


def _cap(text: str) -> tuple[str, float]:
    try:
        name, value = text.rsplit("=", 1)
        return name, float(value)
    except ValueError:
        raise ValueError(f"--cap is {text!r}; it must be a metric and a number, as in loss=2.5") from None
