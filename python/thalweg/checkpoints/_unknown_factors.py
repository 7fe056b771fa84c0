"""Refuses what may be a factor of an adapter, and is not one that we know how to combine."""

import collections
import functools
import re
from collections.abc import Callable, Mapping, Sequence

from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError, Entry, all_equal
from thalweg.checkpoints.formats.folder import config_of

REMEDY = (
    "merge each adapter into its base, and average those. To average its tensors one by one, as an EMA "
    "does, pass --elementwise (elementwise=True in Python)"
)
_NAMED = re.compile(
    r"lora_|(?<![a-z])(lora|dora|loha|lokr|locon|lycoris|(hada|vera|b?oft|hi?ra|peanut|adamss)_)",
    re.IGNORECASE,
)
_LINEAR = "diff", "diff_b", "w_norm", "b_norm"
"""LyCORIS adds these to a weight as they are."""
_MOST_BESIDE = 3
"""An adapter may also train an embedding and a head."""


def check_no_factors(checkpoints: Sequence[Checkpoint], *, is_mean: bool) -> None:
    """Take matched checkpoints, less the known factors. In a mean, a tensor that all share stays as it is."""
    entries = {name: one for name, one in checkpoints[-1].entries.items() if one.dtype.is_floating_point}

    @functools.cache
    def changes(name: str) -> bool:
        return not (is_mean and all_equal([checkpoint.entries[name] for checkpoint in checkpoints]))

    is_whole_model = any(
        one.part is not None and not one.part.is_adapter and config_of(one.part) for one in checkpoints
    )
    thin = [] if is_whole_model else _low_rank_pairs(entries, changes)
    for name in [*filter(changes, filter(_is_named_like_one, entries)), *thin]:
        raise CheckpointError(
            f"{checkpoints[-1].label}: tensor {name!r} may be part of an adapter, whose update is a product "
            f"and cannot be averaged tensor by tensor; {REMEDY}"
        )


def _is_named_like_one(name: str) -> bool:
    """The first part of a long name is often a wrapper's, such as `lora_model`."""
    parts = name.split(".")
    return parts[-1] not in _LINEAR and any(map(_NAMED.search, parts[1:] if len(parts) > 2 else parts))


def _low_rank_pairs(entries: Mapping[str, Entry], changes: Callable[[str], bool]) -> list[str]:
    """The thin matrices, if nearly all that change are.

    A model's own width is not their rank, since each layer has a vector or a square matrix of that size.
    """
    sides = {
        name: (one.shape[0], one.numel // one.shape[0])
        for name, one in entries.items()
        if len(one.shape) > 1 and one.numel
    }
    downs = {name: rows for name, (rows, columns) in sides.items() if 2 * rows <= columns}
    ups = {name: columns for name, (rows, columns) in sides.items() if 2 * columns <= rows}
    beside = collections.Counter(
        size for name in entries.keys() - downs.keys() - ups.keys() for size in set(entries[name].shape[:2])
    )
    shared = collections.Counter(downs.values()) & collections.Counter(ups.values())
    ranks = {rank for rank, pairs in shared.items() if beside[rank] < pairs}
    counts = [
        collections.Counter(rank for name, rank in side.items() if rank in ranks and changes(name))
        for side in (downs, ups)
    ]
    # A gated MLP has two maps one way for each one back.
    ranks = {
        rank
        for rank, pairs in (counts[0] & counts[1]).items()
        if counts[0][rank] + counts[1][rank] != 3 * pairs
    }
    thin = [name for name, rank in (downs | ups).items() if rank in ranks]
    others = sum(map(changes, sides.keys() - set(thin))) if thin else 0
    return thin if others <= _MOST_BESIDE and others < len(thin) else []
