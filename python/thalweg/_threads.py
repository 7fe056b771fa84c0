"""Working through the pieces of large files on a few threads."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 4
_BRIEF_RUN = 32
BRIEF_ELEMENTS = 1 << 15


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], is_brief: Callable[[Item], bool] = lambda _: False
) -> Generator[Result, None, None]:
    """Like `map`, but a few items ahead. Close it when done.

    Each thread has an item of its own, so that reading overlaps too and their number changes no result.
    Brief items are mostly Python, whose lock threads would fight for, so they take runs of those in turn.
    """
    threads, turn = torch.get_num_threads(), threading.Lock()
    pool = ThreadPoolExecutor(min(threads, _MAX_THREADS), initializer=torch.set_num_threads, initargs=(1,))
    pending: collections.deque[Future[list[Result]]] = collections.deque()

    def take(run: list[Item], brief: bool) -> list[Result]:
        with turn if brief else contextlib.nullcontext():
            return list(map(work, run))

    try:
        for brief, alike in itertools.groupby(items, is_brief):
            while run := list(itertools.islice(alike, _BRIEF_RUN if brief else 1)):
                pending.append(pool.submit(take, run, brief))
                if len(pending) > 4 * _MAX_THREADS:
                    yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # The count that was set last is the one that new threads get.
