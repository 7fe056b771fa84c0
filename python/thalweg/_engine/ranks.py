"""Lets ranks share small values where not all of them may come.

They talk through the process group's store. A collective that some ranks never join hangs in silence, or
pairs up with whichever one those ranks call next.
"""

import contextlib
import json
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from thalweg._engine.collectives import is_distributed

WARN_AFTER_SECONDS = 15.0


class Ranks:
    """With no store, this process is alone."""

    def __init__(self, store: Any = None, advice: str = "", patience: float = 0) -> None:
        self._store, self._advice, self._patience = store, advice, patience
        self.rank, self.size = (0, 1) if store is None else (dist.get_rank(), dist.get_world_size())
        self._round = 0
        self._last = time.monotonic()

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, which is anything that JSON holds."""
        if self._store is None:
            return [value]
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(value))
        self._wait(self._store, keys)
        values = [json.loads(text) for text in self._store.multi_get(keys)]
        if self._round > 0:  # All have come to this round, so all have read the last.
            self._store.delete_key(f"{self._round - 1}/{self.rank}")
        self._round += 1
        return values

    def leave(self) -> None:
        """Rank 0 may hold the store, so it goes last."""
        if self._store is not None:
            self._store.set(f"left/{self.rank}", "")
            if self.rank == 0:
                self._wait(self._store, [f"left/{rank}" for rank in range(self.size)])

    def _wait(self, store: Any, keys: list[str]) -> None:
        start = time.monotonic()
        patience = max(self._patience, 10 * (start - self._last))
        warn = self._round == 0
        while not store.check(keys):
            waited = time.monotonic() - start
            if store.check(["failed"]) and not store.check(keys):
                raise RuntimeError(store.get("failed").decode())
            if waited > patience or (warn and waited > WARN_AFTER_SECONDS):
                late = [rank for rank, key in enumerate(keys) if not store.check([key])]
                text = f"rank {self.rank} has waited {waited:.0f} s for ranks {late}: {self._advice}"
                if waited > patience:
                    raise TimeoutError(text)
                warnings.warn(text, RuntimeWarning, stacklevel=1)
                warn = False
            time.sleep(min(0.0002 + waited / 20, 0.1))
        self._last = time.monotonic()


@contextlib.contextmanager
def meeting(topic: str, advice: str, patience: float) -> Iterator[Ranks]:
    """Wait up to `patience` seconds for all ranks. An error on one inside the block is an error on all."""
    if not (is_distributed() and dist.get_world_size() > 1):
        yield Ranks()
        return
    world: Any = dist.group.WORLD
    prefixed = dist.PrefixStore  # type: ignore[attr-defined]
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun keeps the store when it restarts.
    shared = prefixed(f"thalweg/{topic}/{attempt}", world.get_group_store())
    calls = f"calls/{dist.get_rank()}"
    store = prefixed(str(shared.add(calls, 1)), shared)
    ranks = Ranks(store, advice, patience)
    try:
        ranks.exchange(None)
    except BaseException:  # Nobody came. Stay in step with them for the next call.
        store.delete_key(f"0/{ranks.rank}")
        shared.add(calls, -1)
        raise
    try:
        yield ranks
    except BaseException as error:
        with contextlib.suppress(dist.DistError):
            store.compare_set("failed", "", f"rank {ranks.rank} failed: {error!r}")
        raise
    ranks.leave()
