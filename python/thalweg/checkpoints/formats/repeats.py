"""Finds the inputs that are another input again, as `last.pt` and `best.pt` are some epoch's file."""

import re
from collections.abc import Sequence
from pathlib import Path

from thalweg.checkpoints.formats.byte_range import bytes_of
from thalweg.checkpoints.formats.checkpoint import Checkpoint, all_equal
from thalweg.checkpoints.formats.folder import config_of, parts_of
from thalweg.checkpoints.formats.open import is_model_folder, open_part


def find_repeats(paths: Sequence[Path], key: str | None) -> dict[int, int]:
    """Map each repeat's index to that of the one to keep, which has a number in its name if any does."""
    opened = [
        [open_part(path, part, key) for part in (parts_of(path) if is_model_folder(path) else [None])]
        for path in paths
    ]
    kept: dict[bytes, list[int]] = {}
    repeats = {}
    for index in sorted(range(len(paths)), key=lambda index: not re.search("[0-9]", paths[index].stem)):
        alike = kept.setdefault(b"".join(map(_glance, opened[index])), [])
        original = next((other for other in alike if same_weights(opened[index], opened[other])), None)
        if original is None:
            alike.append(index)
        else:
            repeats[index] = original
    return (
        dict(sorted(repeats.items())) if len(repeats) < len(paths) - 1 else {}
    )  # Among no others, none counts too much.


def _glance(checkpoint: Checkpoint) -> bytes:
    """A little from some tensors. It spares comparing every pair of inputs."""
    names = sorted(checkpoint.entries)
    chosen = names[:: max(len(names) // 16, 1)]
    pieces = (checkpoint.read_range(name, 0, min(checkpoint.entries[name].numel, 16)) for name in chosen)
    return b"".join(bytes(bytes_of(piece)) for piece in pieces)


def same_weights(these: Sequence[Checkpoint], those: Sequence[Checkpoint]) -> bool:
    return len(these) == len(those) and all(
        one.entries.keys() == other.entries.keys()
        and (one.folder is None or other.folder is None or config_of(one.part) == config_of(other.part))
        and all(
            all_equal([one.entries[name], other.entries[name]])
            for name in sorted(one.entries, key=lambda n: one.entries[n].numel)
        )
        for one, other in zip(these, those, strict=True)
    )
