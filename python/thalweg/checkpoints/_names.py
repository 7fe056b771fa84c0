"""The names of tensors and of files."""

import dataclasses
import os
import re
from collections.abc import Iterable
from typing import TypeVar

from thalweg.checkpoints._checkpoint import Checkpoint, CheckpointError

AnyPath = TypeVar("AnyPath", bound=str | os.PathLike[str])

CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")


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
    names = list(checkpoint.entries)
    if len(names) > 1 and [name for name in names if not name.startswith("module.")] == ["n_averaged"]:
        names.remove("n_averaged")  # PyTorch's `AveragedModel` is one more wrapper, and this is its count.
    plain = plain_names(names, checkpoint.label)
    entries = {plain[name]: checkpoint.entries[name] for name in names}
    implied = frozenset(plain[name] for name in names if name in checkpoint.implied)
    return dataclasses.replace(checkpoint, entries=entries, implied=implied)


def natural_order(paths: Iterable[AnyPath]) -> list[AnyPath]:
    """Sort paths with their numbers taken as numbers: step-2, step-9, step-10."""
    return sorted(paths, key=_natural_key)


def _natural_key(path: str | os.PathLike[str]) -> list[str | int]:
    text = os.path.abspath(path)  # noqa: PTH100  `resolve` would lose the name of a link.
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", text))]
