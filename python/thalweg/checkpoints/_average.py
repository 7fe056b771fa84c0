"""The average of checkpoint files."""

import dataclasses
import fnmatch
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from thalweg._progress import progress_bar
from thalweg.checkpoints._checkpoint import Checkpoint, CheckpointError, Entry
from thalweg.checkpoints._combine import Column, combine_columns
from thalweg.checkpoints._match import match_checkpoints
from thalweg.checkpoints._open import open_checkpoint
from thalweg.checkpoints._output import Output, check_output
from thalweg.checkpoints._recipe import Recipe, make_recipe
from thalweg.checkpoints._safetensors import DTYPES

_RECORD_KEY = "thalweg.average"
_RECORD_VERSION = 1


@dataclasses.dataclass(frozen=True)
class AverageSummary:
    """What `average_checkpoints` did."""

    output: Path
    inputs: tuple[Path, ...]
    """Those that were used, in the order of `coefficients`."""
    coefficients: tuple[float, ...]
    averaged: tuple[str, ...]
    copied: tuple[str, ...]
    """Integer, boolean and quantised tensors, which are the last input's."""
    promoted: tuple[str, ...]
    """Tensors whose dtype differs between the inputs, written in one that holds them all."""
    ignored: tuple[str, ...]
    """Values among the weights that are not tensors, and so are not in the output."""
    left_out: tuple[str, ...]
    """For an output folder, what the input folder holds that was not copied."""
    stale_batch_norm: bool
    """Whether there are batch-norm statistics, which `thalweg.update_bn` should now recompute."""


def average_checkpoints(
    inputs: Iterable[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    *,
    weights: Sequence[float] | None = None,
    normalize: bool = True,
    ema: float | None = None,
    last: int | None = None,
    keep_order: bool = False,
    key: str | None = None,
    exclude: Sequence[str] = (),
    force: bool = False,
    progress: bool = True,
) -> AverageSummary:
    """Write the average of checkpoints, summed in float64 and rounded once. No code in them runs.

    Args:
        inputs: safetensors files, `torch.save` files and Hugging Face folders, in any mix.
        output: A name that ends with `.safetensors`, or a folder for `from_pretrained`.
        weights: One number of any sign for each input. By default all count the same.
        normalize: Divide `weights` by their sum.
        ema: Use the coefficients of an exponential moving average with this decay.
        last: Use only this many of the newest inputs.
        keep_order: For `ema` and `last`, take the inputs as oldest first, and do not sort them by name.
        key: Where in a nested `torch.save` file the weights are, if there are several candidates.
        exclude: Shell-style patterns for the names of tensors to leave out.
        force: Replace an existing output.
        progress: Show a bar on stderr, if that is a terminal.

    Raises:
        CheckpointError: An input cannot be read, does not fit the others or holds a NaN.
        ValueError: An argument is out of range, or the output would replace an input.
        OSError: An input is missing, or the output exists or cannot be written.

    After any error or interruption the output is as it was.
    """
    recipe = make_recipe(
        inputs, weights=weights, normalize=normalize, ema=ema, last=last, keep_order=keep_order
    )
    return write_average(recipe, Path(output), key=key, exclude=exclude, force=force, progress=progress)


def write_average(
    recipe: Recipe, path: Path, *, key: str | None, exclude: Sequence[str], force: bool, progress: bool
) -> AverageSummary:
    check_output(path, recipe.given, force=force)
    checkpoints = [open_checkpoint(given, key) for given in recipe.inputs]
    if key not in (None, ".") and all(checkpoint.key is None for checkpoint in checkpoints):
        raise ValueError(f"the key {key!r} chooses nothing: every input holds bare weights")
    checkpoints = match_checkpoints(_without(checkpoints, [exclude] if isinstance(exclude, str) else exclude))
    output = Output(path, checkpoints)
    columns, implied = _columns(checkpoints, [output.template] if output.template else checkpoints)
    metadata = _shared_metadata(checkpoints) | implied
    metadata |= {"format": "pt", _RECORD_KEY: _record(recipe, checkpoints)}
    with (
        output.open(columns, metadata, force=force) as write,
        progress_bar("Averaging", sum(column.nbytes for column in columns), show=progress) as advance,
    ):
        combine_columns(columns, recipe.coefficients, write, advance)
    return AverageSummary(
        output=path,
        inputs=recipe.inputs,
        coefficients=recipe.coefficients,
        averaged=tuple(column.name for column in columns if column.averaged),
        copied=tuple(column.name for column in columns if not column.averaged),
        promoted=tuple(column.name for column in columns if len(column.dtypes) > 1),
        ignored=tuple(dict.fromkeys(name for checkpoint in checkpoints for name in checkpoint.ignored)),
        left_out=tuple(output.left_out),
        stale_batch_norm=any(column.name.rpartition(".")[2] == "running_var" for column in columns),
    )


def _without(checkpoints: list[Checkpoint], patterns: Sequence[str]) -> list[Checkpoint]:
    names = {name for checkpoint in checkpoints for name in checkpoint.entries}
    kept = set(names)
    for pattern in patterns:
        matching = {name for name in names if fnmatch.fnmatchcase(name, pattern)}
        if not matching:
            raise ValueError(f"no tensor matches the excluded pattern {pattern!r}")
        kept -= matching
    if not kept:
        raise ValueError("every tensor is excluded")
    return [
        dataclasses.replace(checkpoint, entries={n: e for n, e in checkpoint.entries.items() if n in kept})
        for checkpoint in checkpoints
    ]


def _columns(
    checkpoints: Sequence[Checkpoint], models: Sequence[Checkpoint]
) -> tuple[list[Column], dict[str, str]]:
    """The tensors to write, and each tied name to drop with the one that is kept.

    A name is dropped only if all of `models` drop it, so that the output loads wherever they do.
    """
    tied: dict[tuple[Entry, ...], list[str]] = {}
    for name in checkpoints[-1].entries:
        tied.setdefault(tuple(checkpoint.entries[name] for checkpoint in checkpoints), []).append(name)
    columns = []
    implied: dict[str, str] = {}
    for entries, names in tied.items():
        for entry in entries:
            if entry.dtype not in DTYPES.values():
                raise CheckpointError(
                    f"{entry.source}: tensor {names[0]!r} is {entry.dtype}, which cannot be written"
                )
        stored = [name for name in names if not all(name in model.implied for model in models)] or names[:1]
        columns += [Column(name, entries) for name in stored]
        implied |= {name: stored[0] for name in names if name not in stored}
    return columns, implied


def _shared_metadata(checkpoints: Sequence[Checkpoint]) -> dict[str, str]:
    """What the safetensors inputs agree on, such as an adapter's settings."""
    first, *others = [checkpoint.metadata for checkpoint in checkpoints if checkpoint.metadata] or [{}]
    return {name: text for name, text in first.items() if all(other.get(name) == text for other in others)}


def _record(recipe: Recipe, checkpoints: Sequence[Checkpoint]) -> str:
    inputs = [
        {"path": checkpoint.label, "key": checkpoint.key, "coefficient": coefficient}
        for checkpoint, coefficient in zip(checkpoints, recipe.coefficients, strict=True)
    ]
    return json.dumps({"version": _RECORD_VERSION, "inputs": inputs})
