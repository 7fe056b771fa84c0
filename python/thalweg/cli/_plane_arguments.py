"""The arguments that `thalweg project`, `plane` and `plot` share."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from thalweg._whole_file import check_target
from thalweg.checkpoints import natural_order
from thalweg.plane._results import suffix_of
from thalweg.plane._weights import short_labels

Checkpoints = Annotated[
    list[Path],
    typer.Argument(
        help="The three checkpoints that fix the plane, then any more to place on it.", show_default=False
    ),
]
OUTPUT = typer.Option("--output", "-o", help="A .html, .png, .svg, .pdf or .json file. May be repeated.")
Exclude = Annotated[
    list[str] | None,
    typer.Option(help="Leave out the tensors that match this, as in 'head.*'. May be repeated."),
]
Key = Annotated[str | None, typer.Option(help="Where in a nested checkpoint the weights are.")]
Join = Annotated[bool, typer.Option(help="Join files whose names differ only in numbers into a trajectory.")]
Title = Annotated[str | None, typer.Option(help="A title for the picture.")]
Maximize = Annotated[
    list[str] | None, typer.Option(help="A metric, such as accuracy, whose best value is its greatest.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace outputs that exist.")]


def check_outputs(outputs: Iterable[Path], force: bool) -> None:
    for path in outputs:
        suffix_of(path)
        check_target(path, force=force)


def split_checkpoints(
    paths: Sequence[Path], join: bool
) -> tuple[list[Path], dict[str, Path], dict[str, list[Path]]]:
    """The anchors, the lone points by label, and the trajectories by name, each in natural order."""
    if len(paths) < 3:
        raise ValueError(f"a plane needs three checkpoints; got {len(paths)}")
    groups: dict[str, list[Path]] = {}
    for path in dict.fromkeys(paths[3:]):
        name = path.with_name(re.sub(r"[0-9]+", "*", path.name)) if join and path.name else path
        groups.setdefault(str(name), []).append(path)
    lone = [group[0] for group in groups.values() if len(group) == 1]
    labels = short_labels(lone, list(map(str, lone)))
    points = dict(zip(labels if len(set(labels)) == len(lone) else map(str, lone), lone, strict=True))
    return (
        list(paths[:3]),
        points,
        {name: natural_order(group) for name, group in groups.items() if len(group) > 1},
    )
