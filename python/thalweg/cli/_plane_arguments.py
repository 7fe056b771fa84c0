"""The arguments that `thalweg project`, `plane`, `line` and `plot` share."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from thalweg._whole_file import check_target
from thalweg.checkpoints import natural_order, runs_in
from thalweg.plane import Surface
from thalweg.plane.commands import short_labels, suffix_of

Checkpoints = Annotated[
    list[Path],
    typer.Argument(
        help="Those that fix the plane, by default three, and then any more to place on it.",
        show_default=False,
    ),
]
Script = Annotated[
    Path,
    typer.Option(
        "--eval",
        help="A Python file that defines build_model(), measure(model) and, for batch norm, bn_loader().",
    ),
]
Pca = Annotated[bool, typer.Option("--pca", help="Use the first two principal components of the whole run.")]
KeepOrder = Annotated[
    bool, typer.Option("--keep-order", help="With --pca, all the checkpoints are the run, oldest first.")
]
BnBatches = Annotated[int | None, typer.Option(help="Use only this many batches for batch norm.")]
RecomputeBn = Annotated[
    bool | None, typer.Option(help="By default, all batch norm that is not frozen.", show_default=False)
]
Seed = Annotated[
    int, typer.Option(help="Gives the random state that every point starts from, and any directions.")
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


def split_off(paths: Sequence[Path], count: int) -> tuple[list[Path], list[Path]]:
    if len(paths) < count:
        raise ValueError(f"a plane needs three checkpoints; got {len(paths)}")
    return list(paths[:count]), list(paths[count:])


def split_run(paths: Sequence[Path], join: bool) -> tuple[list[Path], list[Path]]:
    """The first numbered series of three or more, and the rest. With no such series, all are the run."""
    paths = list(dict.fromkeys(paths))
    run = next((series for series in runs_in(paths) if join and len(series) >= 3), paths)
    return run, [path for path in paths if path not in run]


def group(paths: Sequence[Path], join: bool) -> tuple[dict[str, Path], dict[str, list[Path]]]:
    """The lone points by label, and the trajectories by name, each in natural order."""
    groups: dict[str, list[Path]] = {}
    for path in dict.fromkeys(paths):
        name = path.with_name(re.sub(r"[0-9]+", "*", path.name)) if join and path.name else path
        groups.setdefault(str(name), []).append(path)
    lone = [group[0] for group in groups.values() if len(group) == 1]
    labels = short_labels(lone, list(map(str, lone)))
    points = dict(zip(labels if len(set(labels)) == len(lone) else map(str, lone), lone, strict=True))
    return points, {name: natural_order(group) for name, group in groups.items() if len(group) > 1}


def print_variance(surface: Surface) -> None:
    if (shares := surface.explained_variance) is not None:
        print(
            f"The plane holds {sum(shares):.1%} of the run's variance: "
            f"{shares[0]:.1%} on x and {shares[1]:.1%} on y."
        )
