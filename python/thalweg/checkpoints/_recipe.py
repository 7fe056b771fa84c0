"""Which checkpoints go into an average, in what order and with what coefficients."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from thalweg.checkpoints._names import CHECKPOINT_SUFFIXES, natural_order


@dataclasses.dataclass(frozen=True)
class Recipe:
    given: tuple[Path, ...]
    """All that were named, also those that `last` leaves out."""
    inputs: tuple[Path, ...]
    coefficients: tuple[float, ...]
    divisor: float | None = None
    """What the user's weights were divided by, if they were normalised."""


def make_recipe(
    inputs: Iterable[str | os.PathLike[str]],
    *,
    weights: Sequence[float] | None = None,
    normalize: bool = True,
    ema: float | None = None,
    last: int | None = None,
    keep_order: bool = False,
) -> Recipe:
    """See `average_checkpoints`."""
    if isinstance(inputs, str | os.PathLike):
        raise TypeError("inputs must be a list of paths; got one path")
    given = tuple(Path(path) for path in inputs)
    paths = list(given)
    if not paths:
        raise ValueError("there are no checkpoints to average")
    if weights is not None and ema is not None:
        raise ValueError("weights and ema each set the coefficients; give one of them")
    if weights is None and not normalize:
        raise ValueError("normalising can be turned off only when weights are given")
    for path in paths:
        path.stat()  # Otherwise `last` could hide a mistyped name.
    if (ema is not None or last is not None) and not keep_order:
        paths = _oldest_first(paths)
    if last is not None:
        if not 1 <= last <= len(paths):
            raise ValueError(f"last must be from 1 to {len(paths)}, the number of checkpoints; got {last}")
        paths = paths[-last:]
    if weights is not None:
        numbers = [float(weight) for weight in weights]
        _check_weights(numbers, len(paths))
        divisor = _positive_sum(numbers) if normalize else None
        return Recipe(given, tuple(paths), tuple(number / (divisor or 1) for number in numbers), divisor)
    _check_distinct(paths)
    count = len(paths)
    coefficients = (1 / count,) * count if ema is None else _ema_coefficients(ema, count)
    return Recipe(given, tuple(paths), coefficients)


def _ema_coefficients(decay: float, count: int) -> tuple[float, ...]:
    """Those of `thalweg.EMA`, which copies its first sample."""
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


def _oldest_first(paths: list[Path]) -> list[Path]:
    """Sort one numbered series. Names do not say where `best.pt` falls among the epochs."""
    series: dict[str, Path] = {}
    for path in paths:
        stem = path.with_suffix("") if path.suffix in CHECKPOINT_SUFFIXES else path
        series.setdefault(re.sub(r"[0-9]+", "0", os.path.abspath(stem)), path)  # noqa: PTH100
    ordered = natural_order(paths)
    if len(series) == 1:
        unclear = [pair for pair in itertools.pairwise(ordered) if _sorted_by_metric(*pair)]
    elif len(series) == len(paths) and ordered == paths:
        unclear = []
    else:
        unclear = list(itertools.pairwise(series.values()))
    if not unclear:
        return ordered
    one, other = unclear[0]
    raise ValueError(
        f"the names do not show whether {one} or {other} is older; give one numbered series, "
        "or list them oldest first with --keep-order (keep_order=True in Python)"
    )


def _sorted_by_metric(one: Path, other: Path) -> bool:
    """Whether the first number in which they differ is a fraction, and so a loss and not a step."""
    numbers = (re.findall(r"[0-9]+(?:\.[0-9]+)?", str(path)) for path in (one, other))
    return "." in next((a + b for a, b in zip(*numbers, strict=False) if a != b), "")


def _check_distinct(paths: list[Path]) -> None:
    """Overlapping patterns, or a `last.ckpt` that is a link, would count one checkpoint twice."""
    first: dict[Path, Path] = {}
    files = [path.resolve() for path in paths]
    if len(set(files)) == 1:
        return
    for path, file in zip(paths, files, strict=True):
        if file in first:
            again = "is given twice" if path == first[file] else f"is the same checkpoint as {first[file]}"
            raise ValueError(f"{path} {again}; leave one out, or use weights to count it more")
        first[file] = path
