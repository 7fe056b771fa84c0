"""Which checkpoints go into an average, in what order and with what coefficients."""

import contextlib
import copy
import dataclasses
import itertools
import math
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from thalweg import _core
from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError
from thalweg.checkpoints.formats.names import CHECKPOINT_SUFFIXES, natural_order
from thalweg.checkpoints.formats.open import InMemory, open_checkpoint
from thalweg.checkpoints.formats.repeats import find_repeats, same_weights

Input = str | os.PathLike[str] | Mapping[str, Any] | nn.Module

_POOR_FIT = 0.2
_COUNTER = re.compile(r"(epoch|ep|e|steps?|iter(ation)?s?|it|ckpt|checkpoint|updates?|batch)$")
_METRIC = re.compile(
    r"(?<![a-z])(val|loss|acc|accuracy|ppl|wer|cer|bleu|auc|score|map|dice|iou|err|error|psnr|fid|reward)$|loss$"
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    given: tuple[Path, ...]
    """All that were named, also those that `last` leaves out."""
    inputs: tuple[Path, ...]
    coefficients: tuple[float, ...]
    divisor: float | None = None
    """What the user's weights were divided by, if they were normalised."""
    repeats: tuple[tuple[Path, Path], ...] = ()
    """Each input that is not counted, with the one whose weights it repeats."""
    sigma_rel: float | None = None
    profile_error: float | None = None
    scores: tuple[tuple[Path, float], ...] = ()
    """For a greedy soup: each input's own score, best first."""
    score: float | None = None


def make_recipe(
    inputs: Iterable[Input],
    *,
    weights: Sequence[float] | None = None,
    normalize: bool = True,
    ema: float | None = None,
    sigma_rel: float | None = None,
    last: int | None = None,
    keep_order: bool = False,
    key: str | None = None,
    newest_last: bool = False,
    may_change: bool = False,
) -> Recipe:
    """See `average_checkpoints`. `newest_last` sorts a plain mean's inputs too, where their names allow.

    `may_change` copies the inputs that are in memory.
    """
    if isinstance(inputs, str | os.PathLike | Mapping | nn.Module):
        raise TypeError("inputs must be a list of paths or state dicts; got one path or state dict")
    if is_list := isinstance(inputs, Sequence):
        _check_distinct(inputs)
    copies = may_change or not is_list  # A generator may yield one model again and again as it trains.
    given = tuple(_path_of(one, number, copies=copies) for number, one in enumerate(inputs, 1))
    paths = list(given)
    if not paths:
        raise ValueError("there are no checkpoints to average")
    if weights is not None and ema is not None:
        raise ValueError("weights and ema each set the coefficients; give one of them")
    if weights is None and not normalize:
        raise ValueError("normalising can be turned off only when weights are given")
    for path in (path for path in paths if not isinstance(path, InMemory)):
        path.stat()  # Otherwise `last` could hide a mistyped name.
    if sigma_rel is not None:
        if weights is not None or ema is not None or last is not None:
            raise ValueError("sigma_rel chooses the coefficients itself, and takes no weights, ema or last")
        return _post_hoc(given, float(sigma_rel), key)
    in_order = ema is not None or last is not None
    # In one numbered series every name is a step of its own, and those that `last` leaves out need not open.
    repeats = (
        {}
        if weights is not None
        or (in_order and len(series_in(paths)) == 1 and len({p.resolve() for p in paths}) == len(paths))
        else find_repeats(paths, key)
    )
    paths = [path for index, path in enumerate(paths) if index not in repeats]
    if in_order and not keep_order:
        paths = oldest_first(paths)
    elif newest_last and weights is None and not keep_order and len(series_in(paths)) == 1:
        with contextlib.suppress(ValueError):
            paths = oldest_first(paths)
    if last is not None:
        if not 1 <= last <= len(paths):
            raise ValueError(f"last must be from 1 to {len(paths)}, the number of checkpoints; got {last}")
        paths = paths[-last:]
    if weights is not None:
        numbers = [float(weight) for weight in weights]
        _check_weights(numbers, len(paths))
        divisor = _positive_sum(numbers) if normalize else None
        return Recipe(given, tuple(paths), tuple(number / (divisor or 1) for number in numbers), divisor)
    count = len(paths)
    coefficients = (1 / count,) * count if ema is None else _ema_coefficients(ema, count)
    return Recipe(
        given, tuple(paths), coefficients, repeats=tuple((given[i], given[j]) for i, j in repeats.items())
    )


def _check_distinct(inputs: Iterable[Input]) -> None:
    seen: dict[tuple[int, ...], tuple[int, Input]] = {}
    for number, one in enumerate(inputs, 1):
        values = one.values() if isinstance(one, Mapping) else ()
        addresses = tuple(value.data_ptr() for value in values if type(value) is Tensor)
        if any(addresses) and (first := seen.setdefault(addresses, (number, one)))[1] is not one:
            raise ValueError(
                f"inputs {first[0]} and {number} are the same tensors. A state dict follows its model as "
                "that trains: keep copy.deepcopy(model.state_dict())"
            )


def _path_of(one: Input, number: int, *, copies: bool) -> Path:
    if isinstance(one, str | os.PathLike):
        return Path(one)
    if not isinstance(one, Mapping | nn.Module):
        raise TypeError(
            f"input {number} is a {type(one).__name__}; it must be a path, a state dict or a module"
        )
    path, state = InMemory(f"<state dict {number}>"), one.state_dict() if isinstance(one, nn.Module) else one
    path.state = copy.deepcopy(state) if copies else state
    return path


def _post_hoc(given: tuple[Path, ...], sigma_rel: float, key: str | None) -> Recipe:
    _core.power_exponent(sigma_rel)
    found: dict[tuple[float, float], tuple[Path, Checkpoint]] = {}
    stated: dict[str, tuple[Path, object]] = {}
    repeats = []
    for path in given:
        checkpoint = open_checkpoint(path, key)
        if checkpoint.snapshot is None:
            raise CheckpointError(
                f"{path}: is not the state_dict() of a thalweg.EMA with sigma_rel, from which alone an EMA's "
                "length can be chosen afterwards"
            )
        if checkpoint.snapshot[0] == 0:
            continue  # It is from before the first sample.
        for what, value in {"run": checkpoint.snapshot.run, "start": checkpoint.snapshot.start}.items():
            if value is not None and (other := stated.setdefault(what, (path, value)))[1] != value:
                raise CheckpointError(
                    f"{path}: its {what} is {value!r}, and that of {other[0]} is {other[1]!r}. Snapshots "
                    "must be of one run, from averages that were made together with the same start"
                )
        first, original = found.setdefault(checkpoint.snapshot[:2], (path, checkpoint))
        if original is not checkpoint:
            if not same_weights([original], [checkpoint]):
                raise CheckpointError(
                    f"{path}: differs from {first} at the same step, so they are from two runs"
                )
            repeats.append((path, first))
    if not found:
        raise CheckpointError(f"{given[-1]}: this average has no sample yet, and nor has any other input")
    snapshots = sorted(found)
    for path, checkpoint in found.values():
        if lacking := sorted(found[snapshots[-1]][1].entries.keys() - checkpoint.entries.keys()):
            raise CheckpointError(
                f"{path}: lacks {lacking[0]!r}, which may have been frozen then. "
                "Give only the later snapshots, or make the EMAs with params=model.parameters()"
            )
    coefficients, error = _core.post_hoc(snapshots, sigma_rel)
    if error > _POOR_FIT:
        warnings.warn(
            f"these snapshots miss the profile of sigma_rel={sigma_rel:g} by {error:.0%}. "
            "Choose a length nearer to theirs, or give more of them",
            stacklevel=2,
        )
    inputs = tuple(found[snapshot][0] for snapshot in snapshots)
    return Recipe(given, inputs, tuple(coefficients), None, tuple(repeats), sigma_rel, error)


def _ema_coefficients(decay: float, count: int) -> tuple[float, ...]:
    """Those of `thalweg.EMA` with no warm-up, which copies its first sample."""
    if not 0 <= decay < 1:
        raise ValueError(f"ema must be at least 0 and less than 1; got {decay}")
    return tuple((1 - decay if i else 1) * decay ** (count - 1 - i) for i in range(count))


def _check_weights(weights: list[float], count: int) -> None:
    if len(weights) != count:
        raise ValueError(f"{count} checkpoints need {count} weights; got {weights}")
    if not math.isfinite(sum(map(abs, weights))):
        raise ValueError(f"weights must be finite; got {weights}")


def _positive_sum(weights: list[float]) -> float:
    total = math.fsum(weights)
    if total <= 1e-12 * max(map(abs, weights)):  # 0.1 + 0.2 - 0.3 is 0 too.
        raise ValueError(
            f"weights must have a positive sum to be normalised; got {weights}. "
            "To use them as they are, pass --no-normalize (normalize=False in Python)"
        )
    return total


def series_in(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Group the paths that differ only in their numbers."""
    series: dict[str, list[Path]] = {}
    for path in paths:
        stem = path.with_suffix("") if path.suffix in CHECKPOINT_SUFFIXES else path
        series.setdefault(re.sub(r"[0-9]+", "0", os.path.abspath(stem)), []).append(path)  # noqa: PTH100
    return series


def runs_in(paths: Iterable[Path]) -> list[list[Path]]:
    """Like `series_in`, but `seed-1/step-5` and `seed-2/step-9` are in two runs."""
    runs: list[list[Path]] = []
    for series in series_in(paths).values():
        parts = {path: Path(os.path.abspath(path)).parts for path in series}  # noqa: PTH100
        varying = [i for i, column in enumerate(zip(*parts.values(), strict=True)) if len(set(column)) > 1]
        by_folder: dict[tuple[str, ...], list[Path]] = {}
        for path in series:
            by_folder.setdefault(parts[path][: max(varying, default=0)], []).append(path)
        runs += by_folder.values() if len(by_folder) < len(series) else [series]
    return runs


def oldest_first(paths: list[Path]) -> list[Path]:
    """Sort one numbered series. Names do not say where `best.pt` falls among the epochs."""
    series = series_in(paths)
    ordered = natural_order(paths)
    if len(series) == 1:
        unclear = [pair for pair in itertools.pairwise(ordered) if _sorted_by_metric(*pair)]
    elif len(series) == len(paths) and ordered == paths:
        unclear = []
    else:
        unclear = list(itertools.pairwise(group[0] for group in series.values()))
    if not unclear:
        return ordered
    one, other = unclear[0]
    raise ValueError(
        f"the names do not show whether {one} or {other} is older; give one numbered series, "
        "or list them oldest first with --keep-order (keep_order=True in Python)"
    )


def _sorted_by_metric(one: Path, other: Path) -> bool:
    """Whether the first number in which they differ may be a loss and not a step. `one` sorts first."""
    fields = (
        re.findall(r"([a-z]*)[^a-z0-9]*([0-9]+(?:[._,][0-9]+)*)", str(path).lower()) for path in (one, other)
    )
    differing = [(label, a, b) for (label, a), (_, b) in zip(*fields, strict=False) if a != b]
    if not differing:
        return False
    (label, a, b), *later = differing
    first_differing = next((x + y for x, y in zip(a.split("_"), b.split("_"), strict=False) if x != y), "")
    if "." in first_differing or _METRIC.search(label):
        return True
    disagrees = any(_COUNTER.search(name) and natural_order([x, y]) != [x, y] for name, x, y in later)
    return disagrees and not _COUNTER.search(label)
