"""Measures a model at each of a list of weights. Planes and lines differ only in the list."""

import contextlib
import functools
import math
import numbers
import operator
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat, TypedDict

from torch import nn

from thalweg._engine.ranks import Ranks, meeting
from thalweg._interrupts import undone_after
from thalweg._landscape import Metrics, names_in
from thalweg._model import modules
from thalweg._model.batch_norm import Forward
from thalweg._model.wrappers import unwrapped
from thalweg._progress import progress_bar
from thalweg.plane._anchors import Anchors
from thalweg.plane._journal import Journal, digest
from thalweg.plane._repeatable import Batches, seeded
from thalweg.plane._visit import layers_to_recalibrate, visitor
from thalweg.plane._weights import Source, read_all

Measure = Callable[[Any], Mapping[str, SupportsFloat] | SupportsFloat]
Stop = Source | Sequence[float]
"""Weights to load, or coefficients of the anchors."""

PATIENCE_SECONDS = 600.0
_ABSENT = "every rank must call evaluate(), or the one that does must pass split=False"
_NO_LOADER = (
    "the model has batch norm, whose statistics hold only for the weights that they were gathered with. "
    "Pass bn_loader=, a loader of training data, to recompute them at every point. To mix the anchors' "
    "statistics instead, pass recompute_bn=False (--no-recompute-bn)"
)


class Options(TypedDict, total=False):
    bn_loader: Iterable[Any] | None
    """Training batches, from which batch norm is recomputed at every point. They are read once and held."""
    bn_batches: int | None
    """Use only this many of them."""
    bn_forward: Forward | None
    """Runs one batch, as `forward` does for `update_bn`."""
    recompute_bn: bool | None
    """By default, all layers but those with the same statistics in every anchor. False mixes the anchors'."""
    maximize: Collection[str]
    """The metrics, such as accuracy, of which more is better. They are checked at the first point."""
    seed: int
    """Every point starts from the random state that this gives."""
    resume: str | os.PathLike[str] | None
    """A file that records each result, so that the same call can go on after an interruption."""
    progress: bool
    """Show a bar with the time left, if stderr is a terminal."""
    split: bool
    """Share the points among the ranks of `torch.distributed`, all of which must then make this call."""


def sweep(
    anchors: Anchors,
    stops: Sequence[Stop],
    model: nn.Module,
    measure: Measure,
    *,
    bn_loader: Iterable[Any] | None = None,
    bn_batches: int | None = None,
    bn_forward: Forward | None = None,
    recompute_bn: bool | None = None,
    maximize: Collection[str] = (),
    seed: int = 0,
    resume: str | os.PathLike[str] | None = None,
    progress: bool = True,
    split: bool = True,
) -> list[Metrics]:
    if not isinstance(model, nn.Module) or not callable(measure):
        raise TypeError("evaluate() takes a module, and then a function that measures it")
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        model = unwrapped(model)  # DDP would give every rank the buffers of rank 0's point.
    layers = layers_to_recalibrate(model, anchors, recompute_bn)
    if layers and bn_loader is None:
        raise ValueError(_NO_LOADER)
    if bn_batches is not None and operator.index(bn_batches) < 1:
        raise ValueError(f"bn_batches is {bn_batches}; it must be 1 or more")

    together = meeting("plane", _ABSENT, PATIENCE_SECONDS) if split else contextlib.nullcontext(Ranks())
    with together as ranks, seeded(model, bn_loader, seed) as reseed:
        held = bn_loader if layers and bn_loader is not None else ()
        only_read = bn_forward is None and modules.is_stock(model)
        batches = Batches(held, bn_batches, whole=bn_forward is not None, only_read=only_read)
        identity = _identity(anchors, stops, batches, seed) if resume is not None or ranks.size > 1 else {}
        for rank, other in enumerate(ranks.exchange(identity)):
            for name in (name for name in identity if other[name] != identity[name]):
                raise ValueError(
                    f"ranks {ranks.rank} and {rank} have different {name}. Each rank measures whole points, "
                    "so all need the same weights and all of the data, with no DistributedSampler"
                )
        journal = (
            Journal(Path(resume), identity, len(stops)) if resume is not None and ranks.rank == 0 else None
        )

        with undone_after(functools.partial(visitor, model, anchors, layers, bn_forward)) as moved:

            def visit(index: int) -> Metrics:
                stop = stops[index]
                if isinstance(stop, Source):
                    stop.check_unchanged()
                moved.visit(read_all(stop.checkpoint) if isinstance(stop, Source) else stop, batches, reseed)
                metrics = _metrics(measure(model))
                for name in names_in(maximize):
                    if name not in metrics:
                        raise ValueError(
                            f"there is no metric {name!r} to maximize; there are {list(metrics)}"
                        )
                return metrics

            # A GPU may choose other kernels from one run to the next.
            tolerance = 1e-2 if any(param.is_cuda for param in model.parameters()) else 1e-5
            with progress_bar("evaluating", 1, show=progress and ranks.rank == 0) as advance:
                return _visit_all(visit, len(stops), ranks, journal, tolerance, advance)


def _visit_all(
    visit: Callable[[int], Metrics],
    count: int,
    ranks: Ranks,
    journal: Journal | None,
    tolerance: float,
    advance: Callable[[float], None],
) -> list[Metrics]:
    """No digest can cover the user's function, so every run and rank measures some points again."""
    first, *others = ranks.exchange(visit(0))
    for rank, other in enumerate(others, start=1):
        if not _agree(first, other, tolerance):
            raise ValueError(
                f"at the same weights rank 0 measures {first} and rank {rank} measures {other}. Each rank "
                "measures whole points, so each needs all of the data"
            )
    if journal is not None:
        if 0 not in journal.results:
            journal.add({0: first})
        elif not _agree(first, journal.results[0], tolerance):
            raise journal.refusal(f"its first point measured {journal.results[0]}, and now measures {first}")
    known = ranks.exchange(list(journal.results.items()) if journal is not None else [])[0]
    results: dict[int, Metrics] = {0: first} | dict(known)
    for index in _telling(results):
        now = ranks.exchange(visit(index))[0]
        if journal is not None and not _agree(now, results[index], tolerance):
            raise journal.refusal(f"its point {index + 1} measured {results[index]}, and now measures {now}")

    pending = [index for index in range(count) if index not in results]
    if ranks.size > 1 and pending:
        pending.insert(0, 0)  # Beside ranks that are at other points, this shows whether they interfere.
    for start in range(0, len(pending), ranks.size):
        chosen = pending[start : start + ranks.size]
        mine = visit(chosen[ranks.rank]) if ranks.rank < len(chosen) else None
        found = dict(zip(chosen, ranks.exchange(mine), strict=False))
        if not _agree(first, found.pop(0, first), tolerance):
            raise ValueError(
                "the function's result depends on what other ranks are measuring. It must not reduce across "
                "ranks; or pass split=False on all of them"
            )
        for metrics in found.values():
            if metrics.keys() != first.keys():
                raise ValueError(
                    f"the function returned {list(first)} at one point and {list(metrics)} at another"
                )
        if journal is not None:
            journal.add(found)
        results |= found
        advance(len(chosen) / len(pending))
    return [results[index] for index in range(count)]


def _telling(results: Mapping[int, Metrics]) -> list[int]:
    """The recorded points that would best show an edited function: the last, and each metric's extremes."""
    found = {max(results)}
    for name in results[0]:
        finite = {index: metrics[name] for index, metrics in results.items() if math.isfinite(metrics[name])}
        found |= {pick(finite, key=finite.__getitem__) for pick in (min, max) if finite}
    return sorted(found - {0})[-6:]


def _identity(anchors: Anchors, stops: Sequence[Stop], batches: Batches, seed: int) -> dict[str, str]:
    points = (stop.checkpoint for stop in stops if isinstance(stop, Source))
    return {
        "anchors": digest((s[name] for s in anchors.states for name in sorted(s)), anchors.vector),
        "points": digest(point.read(name) for point in points for name in sorted(point.entries)),
        "grid settings": digest((), [stop for stop in stops if not isinstance(stop, Source)]),
        "seeds": str(seed),
        "batch-norm batches": digest(batches.tensors),
    }


def _agree(a: Metrics, b: Metrics, tolerance: float) -> bool:
    return a.keys() == b.keys() and all(
        math.isclose(a[name], b[name], rel_tol=tolerance) or (math.isnan(a[name]) and math.isnan(b[name]))
        for name in a
    )


def _metrics(result: Any) -> Metrics:
    named = result if isinstance(result, Mapping) else {"loss": result}
    metrics = {}
    for name, value in named.items():
        number = value.item() if hasattr(value, "shape") and math.prod(value.shape) == 1 else value
        if not isinstance(name, str) or not isinstance(number, numbers.Real):
            raise TypeError(
                f"the function must return a number or a dict of named numbers; {name!r} is {value!r:.60}"
            )
        metrics[name] = float(number)
    if not metrics:
        raise ValueError("the function returned no metrics")
    return metrics
