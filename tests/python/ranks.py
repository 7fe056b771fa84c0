"""Runs test bodies on several gloo ranks on loopback. The processes are started once and reused."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import traceback

import pytest
import torch
import torch.distributed as dist


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), size, rank)
    while True:
        function, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            pipe.send((function(*arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))


class Ranks:
    def __init__(self, folder_factory):
        self._folder_factory = folder_factory
        self._worlds = {}

    def run(self, size, function, *arguments):
        """Return each rank's result of a module-level function."""
        if size not in self._worlds:
            self._worlds[size] = self._start(size)
        pipes = [pipe for _, pipe in self._worlds[size]]
        for pipe in pipes:
            pipe.send((function, arguments))
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, 300)
            result, error = ready[0].recv() if ready else (None, "no answer")
            if error:
                self._stop(size)  # The other ranks may be stuck in a collective.
                pytest.fail(error, pytrace=False)
            results[ready[0]] = result
        return [results[pipe] for pipe in pipes]

    def _start(self, size):
        context, store = multiprocessing.get_context("spawn"), self._folder_factory.mktemp("ranks") / "store"
        world = []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, store, theirs), daemon=True)
            process.start()
            world.append((process, ours))
        return world

    def _stop(self, size):
        for process, _ in self._worlds.pop(size):
            process.kill()
            process.join()

    def close(self):
        for size in list(self._worlds):
            self._stop(size)
