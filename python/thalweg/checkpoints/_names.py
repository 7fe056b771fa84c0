"""The names of tensors and of files."""

import dataclasses
import os
import re
from collections.abc import Iterable
from typing import TypeVar

from thalweg.checkpoints._checkpoint import Checkpoint, CheckpointError

AnyPath = TypeVar("AnyPath", bound=str | os.PathLike[str])


def plain_names(names: Iterable[str], label: str = "the state dict") -> dict[str, str]:
    """Map each name to what it would be without DDP's `module.` and `torch.compile`'s `_orig_mod.`.

    `module.` goes only if every name starts with it, since a model may call one of its own parts that.
    """
    plain = {name: re.sub(r"(?<![^.])_orig_mod\.", "", name) for name in names}
    while plain and all(name.startswith("module.") for name in plain.values()):
        plain = {stored: name.removeprefix("module.") for stored, name in plain.items()}
    first: dict[str, str] = {}
    for stored, name in plain.items():
        if first.setdefault(name, stored) != stored:
            raise CheckpointError(f"{label}: {first[name]!r} and {stored!r} both stand for {name!r}")
    return plain


def with_plain_names(checkpoint: Checkpoint) -> Checkpoint:
    plain = plain_names(checkpoint.entries, checkpoint.label)
    entries = {plain[name]: entry for name, entry in checkpoint.entries.items()}
    implied = frozenset(plain[name] for name in checkpoint.implied)
    return dataclasses.replace(checkpoint, entries=entries, implied=implied)


def natural_order(paths: Iterable[AnyPath]) -> list[AnyPath]:
    """Sort paths with their numbers taken as numbers: step-2, step-9, step-10."""
    return sorted(paths, key=lambda path: natural_key(os.path.abspath(path)))  # noqa: PTH100


def natural_key(text: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", text))]
