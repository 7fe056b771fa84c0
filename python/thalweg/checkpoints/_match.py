"""Checking that checkpoints are of one model."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError, all_equal
from thalweg.checkpoints.formats.folder import config_of
from thalweg.checkpoints.formats.names import is_dropped_on_loading, rename_like
from thalweg.checkpoints.formats.settings import check_folders, check_settings


def match_checkpoints(checkpoints: Sequence[Checkpoint], like: int = -1) -> list[Checkpoint]:
    """Return checkpoints with the same names and shapes, or raise an error naming the file and the tensor.

    safetensors files keep one name of a tied weight. If another checkpoint shows the tie, the missing names
    are added. Floating-point dtypes may differ between checkpoints; others may not. Folders must agree in
    their settings and vocabularies. Those of transformers may differ as a base and its fine-tune do, and then
    get the names and the heads of one of them.

    Args:
        checkpoints: From `open_checkpoint` or `wrap_state_dict`.
        like: The index of the one whose names and heads all get.

    Example:
        >>> from thalweg.checkpoints import match_checkpoints, wrap_state_dict
        >>> both = [wrap_state_dict(torch.nn.Linear(4, 2).state_dict()) for _ in range(2)]
        >>> list(match_checkpoints(both)[0].entries)
        ['weight', 'bias']
    """
    check_settings(checkpoints)
    check_folders([checkpoint.folder for checkpoint in checkpoints if checkpoint.folder is not None])
    return match_tensors(checkpoints, like)


def match_tensors(checkpoints: Sequence[Checkpoint], like: int) -> list[Checkpoint]:
    wanted = checkpoints[like].entries
    if any(checkpoint.entries.keys() != wanted.keys() for checkpoint in checkpoints):
        of_transformers = any("model_type" in config_of(checkpoint.part) for checkpoint in checkpoints)
        checkpoints = [renamed_like(c, checkpoints[like], prefixes=of_transformers) for c in checkpoints]
        checkpoints = _with_heads(_tied_alike(checkpoints), like) if of_transformers else checkpoints
    matched = _tied_alike(checkpoints)
    for other in matched[1:]:
        _check_names(matched[0], other)
        _check_names(other, matched[0])
        _check_entries(matched[0], other)
    return matched


def renamed_like(checkpoint: Checkpoint, other: Checkpoint, *, prefixes: bool = False) -> Checkpoint:
    names = rename_like(checkpoint.entries, other.entries, prefixes=prefixes)
    entries = {names[name]: entry for name, entry in checkpoint.entries.items()}
    implied, borrowed = (
        frozenset(map(names.__getitem__, own)) for own in (checkpoint.implied, checkpoint.borrowed)
    )
    return dataclasses.replace(checkpoint, entries=entries, implied=implied, borrowed=borrowed)


def _tied_alike(checkpoints: Sequence[Checkpoint], more: Sequence[tuple[str, ...]] = ()) -> list[Checkpoint]:
    ties = list(dict.fromkeys([*more, *(group for checkpoint in checkpoints for group in checkpoint.ties)]))
    return [_with_ties(checkpoint, ties) for checkpoint in checkpoints]


def _with_heads(checkpoints: Sequence[Checkpoint], like: int) -> list[Checkpoint]:
    """Let them differ in heads, which are modules beside the body, and in constants that loading drops."""
    shared = set.intersection(*(set(checkpoint.entries) for checkpoint in checkpoints))
    if not shared:
        return list(checkpoints)
    checkpoints = _tied_alike(checkpoints, [tie for one in checkpoints for tie in _hidden_ties(one, shared)])
    shared = set.intersection(*(set(checkpoint.entries) for checkpoint in checkpoints))
    body = {name.partition(".")[0] for name in shared} - {"cls", "lm_head"}  # Each holds several heads.
    unshared = {
        name: entry for one in checkpoints for name, entry in one.entries.items() if name not in shared
    }
    shapes = collections.Counter(
        entry.shape for name, entry in unshared.items() if name.partition(".")[0] in body
    )

    def may_lack(name: str) -> bool:
        parts, entry = name.split("."), unshared[name]
        # A mask token, which loading makes if a file lacks it. Two of one shape could be one that was
        # renamed.
        is_token = "mask" in parts[-1] and entry.shape[-1:] == (entry.numel,) and shapes[entry.shape] == 1
        return parts[0] not in body or "pooler" in parts[:2] or is_dropped_on_loading(name) or is_token

    wanted = checkpoints[like].entries
    result = []
    for checkpoint in checkpoints:
        extra = [name for name in checkpoint.entries if name not in wanted and may_lack(name)]
        lacking = {
            name: entry for name, entry in wanted.items() if name not in checkpoint.entries and may_lack(name)
        }
        entries = {name: entry for name, entry in checkpoint.entries.items() if name not in extra} | lacking
        result.append(
            dataclasses.replace(
                checkpoint,
                entries=entries,
                implied=checkpoint.implied.difference(extra),
                left_out=(*checkpoint.left_out, *(name for name in extra if name not in checkpoint.implied)),
                borrowed=checkpoint.borrowed.union(lacking),
            )
        )
    return result


def _hidden_ties(checkpoint: Checkpoint, shared: set[str]) -> Iterator[tuple[str, str]]:
    """A tied tensor may be stored twice in one file, and once in another. Constant vectors show no tie."""
    for name, entry in checkpoint.entries.items():
        for other in sorted(shared) if name not in shared and entry.dtype.is_floating_point else ():
            if all_equal([entry, checkpoint.entries[other]]):
                if len(entry.shape) > 1 or checkpoint.read(name).flatten().double().diff().any():
                    yield other, name
                break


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
