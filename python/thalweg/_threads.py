"""Working through the pieces of large files on a few threads."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 4


def in_order(work: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result, None, None]:
    """Like `map`, but a few items ahead. Close it when done.

    Each thread has an item of its own, so that reading overlaps too and their number changes no result.
    """
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(min(threads, _MAX_THREADS), initializer=torch.set_num_threads, initargs=(1,))
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 4 * _MAX_THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # The count that was set last is the one that new threads get.
