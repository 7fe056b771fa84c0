"""Streams checkpoints through the C++ projector, in memory that does not grow with their size."""

import contextlib
import threading
from collections.abc import Generator, Iterator, Sequence

import torch

from thalweg import _core
from thalweg._landscape import Position
from thalweg._model.roles import same_bits
from thalweg._progress import progress_bar
from thalweg._threads import BRIEF_ELEMENTS, in_order
from thalweg.checkpoints import Checkpoint

Slice = tuple[str, int, int]

# A slice stays in the last cache between its reading and its products, and is long enough that the threads
# seldom wait for Python's lock. The tasks are fixed and merged in order, so the thread count changes no bit.
_SLICE = 1 << 18
_TASK = 8 * _SLICE
_POINTS_PER_PASS = 23  # With the anchors, at most 52 MB of float64 slices for each thread.


def project(
    checkpoints: Sequence[Checkpoint], names: Sequence[str], *, progress: bool = False
) -> tuple[_core.Basis, list[Position]]:
    """The basis that the first three fix, and the positions of the others."""
    anchors, points = checkpoints[:3], checkpoints[3:]
    tasks = list(_tasks(anchors[0], names))
    starts = range(0, max(len(points), 1), _POINTS_PER_PASS)
    positions = []
    with progress_bar("projecting", len(starts) * len(tasks), show=progress) as advance:
        for start in starts:
            chosen = [*anchors, *points[start : start + _POINTS_PER_PASS]]
            total = _projector(chosen)
            with contextlib.closing(_run(chosen, tasks)) as parts:
                for part in parts:
                    total.merge(part)
                    advance(1)
            positions += [Position(*position) for position in total.positions()]
    return total.basis(), positions


def _projector(checkpoints: Sequence[Checkpoint]) -> _core.Projector:
    return _core.Projector([_utf8(checkpoint.label) for checkpoint in checkpoints])


def _utf8(text: str) -> str:
    """A file's name may hold bytes that are not text."""
    return text.encode(errors="backslashreplace").decode()


def _tasks(checkpoint: Checkpoint, names: Sequence[str]) -> Iterator[list[Slice]]:
    task: list[Slice] = []
    elements = 0
    for name in names:
        size = checkpoint.entries[name].numel
        for start in range(0, size, _SLICE):
            task.append((name, start, min(start + _SLICE, size)))
            elements += task[-1][2] - start
            if elements >= _TASK:
                yield task
                task, elements = [], 0
    yield task


def _run(
    checkpoints: Sequence[Checkpoint], tasks: list[list[Slice]]
) -> Generator[_core.Projector, None, None]:
    own = threading.local()
    widest = max(entry.dtype.itemsize for checkpoint in checkpoints for entry in checkpoint.entries.values())

    def run(task: list[Slice]) -> _core.Projector:
        if not hasattr(own, "buffers"):
            own.buffers = [torch.empty(_SLICE * widest, dtype=torch.uint8, device="cpu") for _ in checkpoints]
        projector = _projector(checkpoints)
        for name, start, stop in task:
            pairs = zip(checkpoints, own.buffers, strict=True)
            slices = [checkpoint.read_range(name, start, stop, buffer) for checkpoint, buffer in pairs]
            try:
                projector.add(f"tensor {name!r}", slices)
            except ValueError:  # What is the same everywhere adds nothing, even a mask of infinities.
                if slices[0].isnan().all() or not all(same_bits(slices[0], other) for other in slices[1:]):
                    raise
        return projector

    return in_order(run, tasks, lambda task: all(stop - start <= BRIEF_ELEMENTS for _, start, stop in task))
