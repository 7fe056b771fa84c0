"""Works out which tensors an average has, and how each is made of the inputs'."""

import contextlib
import dataclasses
import fnmatch
import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from thalweg._model.roles import Role, roles_of
from thalweg.checkpoints._adapters import Adapters
from thalweg.checkpoints._combine import Column, Section
from thalweg.checkpoints._match import match_tensors, renamed_like
from thalweg.checkpoints._output import is_folder, is_torch_file
from thalweg.checkpoints._recipe import Recipe
from thalweg.checkpoints._unknown_factors import check_no_factors
from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError, Entry
from thalweg.checkpoints.formats.folder import parts_of
from thalweg.checkpoints.formats.open import is_model_folder, open_checkpoint, open_part
from thalweg.checkpoints.formats.safetensors import DTYPES
from thalweg.checkpoints.formats.settings import check_settings
from thalweg.checkpoints.formats.torch_file import RECORD_KEY

_RECORD_VERSION = 1


def open_sets(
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


def twins_of(paths: Sequence[Path], chosen: list[Checkpoint], like: int) -> list[list[Checkpoint]]:
    """The inputs' other weights of the same model, such as an EMA. A loader may well prefer those."""
    twins = []
    for key in chosen[like].siblings if chosen[like].archive == paths[like] else ():
        with contextlib.suppress(CheckpointError):
            if all(key in checkpoint.siblings for checkpoint in chosen):
                opened = [open_checkpoint(path, key) for path in paths]
                if not opened[like].entries.keys().isdisjoint(chosen[like].entries):
                    twins.append(opened)
    return twins


class Plan:
    """The plan for one set of weights."""

    def __init__(
        self,
        checkpoints: list[Checkpoint],
        recipe: Recipe,
        like: int,
        dtype: torch.dtype | None,
        rank: int | None,
        path: Path,
        *,
        elementwise: bool,
    ) -> None:
        template, in_folder = checkpoints[like], is_folder(path)
        self.like, self.original, self.dtype = like, template, dtype
        part = template.part if in_folder else None
        self.prefix = "" if part is None or (part.place == Path() and part.variant is None) else f"{part}:"
        check_settings(checkpoints, but_scale=not elementwise)
        checkpoints = [renamed_like(checkpoint, template) for checkpoint in checkpoints]
        bare = [dataclasses.replace(_keeping(one, ()), part=None) for one in checkpoints]
        self.adapters = Adapters(
            bare if elementwise else checkpoints, recipe.coefficients, like, rank, has_config=in_folder
        )
        factors = self.adapters.factors
        self.checkpoints = match_tensors(
            [_keeping(c, c.entries.keys() - factors.keys()) for c in checkpoints], like
        )
        if not elementwise and recipe.coefficients != (1,):
            others = [_keeping(c, c.entries.keys() - self.adapters.linear) for c in self.checkpoints]
            check_no_factors(others, is_mean=math.isclose(math.fsum(recipe.coefficients), 1))
        matched = self.checkpoints[like]
        dtype = dtype if part is None or part.variant is None else None  # A variant is named after its dtype.
        # In a `torch.save` file all of a tied weight's names lead to one record.
        models = [matched] if in_folder else [] if is_torch_file(path) else self.checkpoints
        columns, implied = _columns(self.checkpoints, recipe.coefficients, models, dtype)
        columns += [
            Column(name, (entry,), (1.0,), Role.weight if entry.shape else Role.derived, dtype)
            for name, entry in factors.items()
        ]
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


def without(sets: list[list[Checkpoint]], patterns: Sequence[str]) -> list[list[Checkpoint]]:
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
