"""Checking that checkpoints are of one model."""

import dataclasses
from collections.abc import Sequence

from thalweg.checkpoints._checkpoint import Checkpoint, CheckpointError


def match_checkpoints(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Return them with the same names and shapes, or raise an error that names the file and the tensor.

    safetensors files keep one name of a tied weight. If another checkpoint shows the tie, the missing names
    are added. Floating-point dtypes may differ between checkpoints; others may not.
    """
    ties = list(dict.fromkeys(group for checkpoint in checkpoints for group in checkpoint.ties))
    matched = [_with_ties(checkpoint, ties) for checkpoint in checkpoints]
    for other in matched[1:]:
        _check_names(matched[0], other)
        _check_names(other, matched[0])
        _check_entries(matched[0], other)
    return matched


def _with_ties(checkpoint: Checkpoint, ties: Sequence[tuple[str, ...]]) -> Checkpoint:
    entries = dict(checkpoint.entries)
    for group in ties:
        present = {entries[name] for name in group if name in entries}
        if len(present) == 1:
            entries |= dict.fromkeys(group, present.pop())
    implied = checkpoint.implied | (entries.keys() - checkpoint.entries.keys())
    return dataclasses.replace(checkpoint, entries=entries, implied=implied)


def _check_names(having: Checkpoint, other: Checkpoint) -> None:
    missing = [name for name in having.entries if name not in other.entries]
    if missing:
        more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise CheckpointError(f"{other.label}: lacks tensor {missing[0]!r}{more}, which {having.label} has")


def _check_entries(first: Checkpoint, other: Checkpoint) -> None:
    for name, expected in first.entries.items():
        entry = other.entries[name]
        if entry.shape != expected.shape:
            found, wanted = f"has shape {list(entry.shape)}", str(list(expected.shape))
        elif entry.dtype == expected.dtype or (
            entry.dtype.is_floating_point and expected.dtype.is_floating_point
        ):
            continue
        else:
            found, wanted = f"is {entry.dtype}", str(expected.dtype)
        raise CheckpointError(f"{entry.source}: tensor {name!r} {found}, but {wanted} in {expected.source}")
