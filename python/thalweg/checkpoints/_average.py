"""The average of checkpoint files."""

import contextlib
import dataclasses
import fnmatch
import json
import math
import operator
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import torch

from thalweg._progress import progress_bar
from thalweg._roles import Role, roles_of
from thalweg.checkpoints._adapters import Adapters
from thalweg.checkpoints._checkpoint import Checkpoint, CheckpointError, Entry, all_equal
from thalweg.checkpoints._combine import Column, Section
from thalweg.checkpoints._folder import parts_of
from thalweg.checkpoints._match import match_tensors, renamed_like
from thalweg.checkpoints._open import is_model_folder, open_checkpoint, open_part
from thalweg.checkpoints._output import Output, check_output, is_folder, is_torch_file
from thalweg.checkpoints._recipe import Recipe, make_recipe
from thalweg.checkpoints._safetensors import DTYPES
from thalweg.checkpoints._settings import check_settings, check_vocabularies
from thalweg.checkpoints._torch_file import RECORD_KEY

_DTYPES = {
    "float64": torch.float64,
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
_DTYPES |= {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_RECORD_VERSION = 1


@dataclasses.dataclass(frozen=True)
class AverageSummary:
    """What `average_checkpoints` did.

    Attributes:
        output: The file or folder that was written.
        inputs: Those that were used, in the order of `coefficients`.
        repeats: Each input that was not counted, with the one whose weights it repeats.
        averaged: The names of the tensors that were averaged.
        copied: Integer, boolean, derived and quantised tensors, which are the last input's.
        promoted: Tensors whose dtype differs between the inputs, written in one that holds them all.
        partial: Tensors that only some inputs have, such as a fine-tune's head: the average of those.
        ignored: Values among the weights that are not tensors, and so are not averaged.
        left_out: The tensors and files that an input holds and the output does not.
        stale_batch_norm: Whether batch-norm statistics differed, so that `update_bn` should recompute them.
        truncation_error: With `rank`, what was dropped of the adapters' mean update, as a share of its norm.
        profile_error: With `sigma_rel`, how far the best fit is from that EMA's profile, likewise.
        template: For a `.pt` output, the input from which all but the weights is copied.

    Example:
        >>> torch.save(torch.nn.BatchNorm1d(4).state_dict(), "only.pt")
        >>> thalweg.checkpoints.average_checkpoints(["only.pt"], "out.safetensors").copied
        ('num_batches_tracked',)
    """

    output: Path
    inputs: tuple[Path, ...]
    coefficients: tuple[float, ...]
    repeats: tuple[tuple[Path, Path], ...]
    averaged: tuple[str, ...]
    copied: tuple[str, ...]
    promoted: tuple[str, ...]
    partial: tuple[str, ...]
    ignored: tuple[str, ...]
    left_out: tuple[str, ...]
    stale_batch_norm: bool
    truncation_error: float | None
    profile_error: float | None
    template: Path | None


def average_checkpoints(
    inputs: Iterable[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    *,
    weights: Sequence[float] | None = None,
    normalize: bool = True,
    ema: float | None = None,
    sigma_rel: float | None = None,
    last: int | None = None,
    keep_order: bool = False,
    key: str | None = None,
    exclude: Sequence[str] = (),
    dtype: torch.dtype | str | None = None,
    rank: int | None = None,
    force: bool = False,
    progress: bool = True,
) -> AverageSummary:
    """Write the average of checkpoints, summed in float64 and rounded once. No code in them runs.

    Args:
        inputs: safetensors files, `torch.save` files, Hugging Face folders and
            `torch.distributed.checkpoint` folders, in any mix.
        output: A `.safetensors` file; a `.pt` or `.ckpt` file, which is the last such input with the average
            for its weights; or a folder for `from_pretrained`.
        weights: One number of any sign for each input. By default all count the same.
        normalize: Divide `weights` by their sum.
        ema: Use the coefficients of an exponential moving average with this decay.
        sigma_rel: Build the EMA of this length from saved states of `thalweg.EMA(sigma_rel=...)`.
        last: Use only this many of the newest inputs.
        keep_order: For `ema` and `last`, take the inputs as oldest first, and do not sort them by name.
        key: Where in a nested `torch.save` file the weights are, if there are several candidates.
        exclude: Shell-style patterns for the names of tensors to leave out.
        dtype: That of the output's floating-point tensors. By default, the inputs'.
        rank: For LoRA adapters, truncate their mean to this rank. By default it is exact.
        force: Replace an existing output.
        progress: Show a bar on stderr, if that is a terminal.

    Raises:
        CheckpointError: An input cannot be read, does not fit the others or holds a NaN.
        ValueError: An argument is out of range, or the output would replace an input.
        OSError: An input is missing, or the output exists or cannot be written.

    After any error or interruption the output is as it was.

    Example:
        >>> for step in (1, 2):
        ...     torch.save(torch.nn.Linear(4, 2).state_dict(), f"step-{step}.pt")
        >>> thalweg.checkpoints.average_checkpoints(["step-1.pt", "step-2.pt"], "mean.pt").coefficients
        (0.5, 0.5)
    """
    recipe = make_recipe(
        inputs,
        weights=weights,
        normalize=normalize,
        ema=ema,
        sigma_rel=sigma_rel,
        last=last,
        keep_order=keep_order,
        key=key,
        newest_last=is_torch_file(Path(output)),
    )
    return write_average(
        recipe, Path(output), key=key, exclude=exclude, dtype=dtype, rank=rank, force=force, progress=progress
    )


def write_average(
    recipe: Recipe,
    path: Path,
    *,
    key: str | None,
    exclude: Sequence[str],
    dtype: torch.dtype | str | None,
    rank: int | None,
    force: bool,
    progress: bool,
) -> AverageSummary:
    dtype = None if dtype is None else _dtype_named(dtype)
    if rank is not None and operator.index(rank) < 1:
        raise ValueError(f"rank must be 1 or more; got {rank}")
    check_output(path, recipe.given, force=force)
    sets, like, unmatched = _open_sets(recipe.inputs, key, whole=is_folder(path))
    if is_torch_file(path):
        like = max((i for i, checkpoint in enumerate(sets[0]) if checkpoint.archive is not None), default=-1)
        sets += _twins(recipe.inputs, sets[0], like) if recipe.sigma_rel is None else []
    if key not in (None, ".") and all(checkpoint.key is None for each in sets for checkpoint in each):
        raise ValueError(f"the key {key!r} chooses nothing: every input holds bare weights")
    if is_folder(path) and sets[0][like].folder is None:
        raise ValueError(
            f"{path}: an output folder takes its configuration from an input folder, and there is none; "
            "for one file, end the name with .safetensors or .pt"
        )
    check_vocabularies([checkpoint.folder for checkpoint in sets[0] if checkpoint.folder is not None])
    sets = _without(sets, [exclude] if isinstance(exclude, str) else exclude)
    averages = [_Average(each, recipe, like, dtype, rank, path) for each in sets]
    for twin in averages[1:] if is_torch_file(path) else ():
        twin.prefix = f"{twin.section.template.key}/"
    if rank is not None and not any(average.adapters.factors for average in averages):
        raise ValueError("rank is for LoRA adapters, and the inputs hold none")

    output = Output(path, sets[0][like].folder if is_folder(path) else None)
    sections = [average.section for average in averages]
    size = sum(column.nbytes for section in sections for column in section.columns)
    with progress_bar("Averaging", size, show=progress) as advance:
        output.write(sections, recipe.sigma_rel, advance, force=force)

    def names(chosen: Callable[[Column], object]) -> tuple[str, ...]:
        return tuple(
            one.prefix + column.name for one in averages for column in one.section.columns if chosen(column)
        )

    inputs = [(one.prefix, checkpoint) for one in averages for checkpoint in one.checkpoints]
    original = sets[0][like]
    is_copy = is_torch_file(path) and Path(original.label) == original.archive
    kept = {*original.left_out, *original.ignored} if is_copy else set()
    unaveraged = [
        name
        for name in original.siblings
        if is_copy and all(name != (each[like].key or ".") for each in sets)
    ]
    errors = [error for one in averages if (error := one.adapters.truncation_error) is not None]
    return AverageSummary(
        output=path,
        inputs=recipe.inputs,
        coefficients=recipe.coefficients,
        repeats=recipe.repeats,
        averaged=names(lambda column: column.averaged),
        copied=(*names(lambda column: not column.averaged), *unaveraged),
        promoted=names(lambda column: len(column.dtypes) > 1 and dtype is None),
        partial=tuple(
            dict.fromkeys(prefix + name for prefix, one in inputs for name in sorted(one.borrowed))
        ),
        ignored=tuple(
            dict.fromkeys(prefix + name for prefix, one in inputs for name in one.ignored if name not in kept)
        ),
        left_out=tuple(
            dict.fromkeys(
                [
                    *(prefix + name for prefix, one in inputs for name in one.left_out if name not in kept),
                    *unmatched,
                    *output.left_out,
                ]
            )
        ),
        stale_batch_norm=bool(
            names(lambda column: column.name.endswith("running_var") and not all_equal(column.entries))
        ),
        truncation_error=max(errors, default=None),
        profile_error=recipe.profile_error,
        template=recipe.inputs[like] if is_torch_file(path) and original.archive is not None else None,
    )


def _dtype_named(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}; got {name!r}")
    return _DTYPES[name]


def _open_sets(
    paths: Sequence[Path], key: str | None, *, whole: bool
) -> tuple[list[list[Checkpoint]], int, list[str]]:
    """Every input's sets of weights, the index of the one to imitate, and the variants that some lack."""
    if not (whole and all(map(is_model_folder, paths))):
        opened = [open_checkpoint(path, key) for path in paths]
        folders = [index for index, checkpoint in enumerate(opened) if checkpoint.folder is not None]
        return [opened], folders[-1] if whole and folders else -1, []
    parts = [{part: part for part in parts_of(path)} for path in paths]
    if all(len(own) == 1 for own in parts):
        return [[open_checkpoint(path, key) for path in paths]], -1, []
    shared = [part for part in parts[-1] if all(part in own for own in parts)]
    unmatched = {
        part: path for path, own in zip(paths, parts, strict=True) for part in own if part not in shared
    }
    for part, having in unmatched.items():
        if not any((part.place, part.stem) == (other.place, other.stem) for other in shared):
            lacking = next(path for path, own in zip(paths, parts, strict=True) if part not in own)
            raise CheckpointError(f"{lacking}: lacks the weights {part}, which {having} has")
    sets = [
        [open_part(path, own[part], key) for path, own in zip(paths, parts, strict=True)] for part in shared
    ]
    return sets, -1, list(map(str, unmatched))


def _twins(paths: Sequence[Path], chosen: list[Checkpoint], like: int) -> list[list[Checkpoint]]:
    """The inputs' other weights of the same model, such as an EMA. A loader may well prefer those."""
    twins = []
    for key in chosen[like].siblings if chosen[like].archive == paths[like] else ():
        with contextlib.suppress(CheckpointError):
            if all(key in checkpoint.siblings for checkpoint in chosen):
                opened = [open_checkpoint(path, key) for path in paths]
                if not opened[like].entries.keys().isdisjoint(chosen[like].entries):
                    twins.append(opened)
    return twins


class _Average:
    """The plan for one set of weights."""

    def __init__(
        self,
        checkpoints: list[Checkpoint],
        recipe: Recipe,
        like: int,
        dtype: torch.dtype | None,
        rank: int | None,
        path: Path,
    ) -> None:
        template, in_folder = checkpoints[like], is_folder(path)
        part = template.part if in_folder else None
        self.prefix = "" if part is None or (part.place == Path() and part.variant is None) else f"{part}:"
        check_settings(checkpoints, but_scale=True)
        checkpoints = [renamed_like(checkpoint, template) for checkpoint in checkpoints]
        # An EMA averages each of an adapter's factors, so one that is chosen afterwards must too.
        factored = checkpoints if recipe.sigma_rel is None else [_keeping(one, ()) for one in checkpoints]
        self.adapters = Adapters(factored, recipe.coefficients, like, rank, has_config=in_folder)
        factors = self.adapters.factors
        self.checkpoints = match_tensors(
            [_keeping(c, c.entries.keys() - factors.keys()) for c in checkpoints], like
        )
        matched = self.checkpoints[like]
        dtype = dtype if part is None or part.variant is None else None  # A variant is named after its dtype.
        # In a `torch.save` file all of a tied weight's names lead to one record.
        models = [matched] if in_folder else [] if is_torch_file(path) else self.checkpoints
        columns, implied = _columns(self.checkpoints, recipe.coefficients, models, dtype)
        columns += [Column(name, (entry,), (1.0,), Role.weight, dtype) for name, entry in factors.items()]
        metadata = _shared_metadata(checkpoints) | {"format": "pt", RECORD_KEY: _record(recipe, checkpoints)}
        kinds = {
            column.dtype
            for column in columns
            if column.role is Role.weight and column.dtypes != {column.dtype}
        }
        settings = self.adapters.config | (
            {"dtype": str(kinds.pop()).removeprefix("torch.")} if len(kinds) == 1 else {}
        )
        self.section = Section(
            dataclasses.replace(matched, entries={**template.entries, **matched.entries}),
            columns,
            implied,
            metadata,
            settings,
        )


def _keeping(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    entries = {name: entry for name, entry in checkpoint.entries.items() if name in names}
    return dataclasses.replace(checkpoint, entries=entries, implied=checkpoint.implied.intersection(entries))


def _without(sets: list[list[Checkpoint]], patterns: Sequence[str]) -> list[list[Checkpoint]]:
    names = {name for each in sets for checkpoint in each for name in checkpoint.entries}
    kept = set(names)
    for pattern in patterns:
        matching = {name for name in names if fnmatch.fnmatchcase(name, pattern)}
        if not matching:
            raise ValueError(f"no tensor matches the excluded pattern {pattern!r}")
        kept -= matching
    if any(kept.isdisjoint(each[-1].entries) for each in sets):
        raise ValueError("every tensor is excluded")
    return [[_keeping(checkpoint, kept) for checkpoint in each] for each in sets]


def _columns(
    checkpoints: Sequence[Checkpoint],
    coefficients: Sequence[float],
    models: Sequence[Checkpoint],
    dtype: torch.dtype | None,
) -> tuple[list[Column], dict[str, str]]:
    """The tensors to write, and each tied name to drop with the one that is kept.

    A name is dropped only if all of `models` drop it, so that the output loads wherever they do.
    """
    tied: dict[tuple[Entry, ...], list[str]] = {}
    for name in checkpoints[-1].entries:
        tied.setdefault(tuple(checkpoint.entries[name] for checkpoint in checkpoints), []).append(name)
    roles = [roles_of(checkpoint.entries) for checkpoint in checkpoints]
    columns = []
    implied: dict[str, str] = {}
    for entries, names in tied.items():
        for entry in entries:
            if entry.dtype not in DTYPES.values():
                raise CheckpointError(
                    f"{entry.source}: tensor {names[0]!r} is {entry.dtype}, which cannot be written"
                )
        role = Role.code if any(each[names[0]] is Role.code for each in roles) else roles[-1][names[0]]
        having = [
            index for index, checkpoint in enumerate(checkpoints) if names[0] not in checkpoint.borrowed
        ]
        own = [coefficients[index] for index in having]
        if len(having) < len(checkpoints):
            share = math.fsum(own)
            own = [one / share if share > 0 else 1 / len(own) for one in own]
        made_of = tuple(entries[index] for index in having), tuple(own)
        stored = [name for name in names if not all(name in model.implied for model in models)] or names[:1]
        columns += [Column(name, *made_of, role, dtype, min(names)) for name in stored]
        implied |= {name: stored[0] for name in names if name not in stored}
    return columns, implied


def _shared_metadata(checkpoints: Sequence[Checkpoint]) -> dict[str, str]:
    """What the safetensors inputs agree on, such as an adapter's settings."""
    first, *others = [one.metadata for one in checkpoints if one.metadata and one.archive is None] or [{}]
    return {name: text for name, text in first.items() if all(other.get(name) == text for other in others)}


def _record(recipe: Recipe, checkpoints: Sequence[Checkpoint]) -> str:
    inputs = [
        {"path": checkpoint.label, "key": checkpoint.key, "coefficient": coefficient}
        for checkpoint, coefficient in zip(checkpoints, recipe.coefficients, strict=True)
    ]
    return json.dumps({"version": _RECORD_VERSION, "inputs": inputs})
