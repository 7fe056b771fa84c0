"""Runs tests' code in other processes: on gloo ranks on loopback, under torchrun, or as a program."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import runpy
import subprocess
import sys
import traceback

import pytest
import torch
import torch.distributed as dist

# Importing these takes seconds, and making any optimizer does. A fork of a process that has them takes none.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["torch", "torch._dynamo"])


def torchrun(*arguments, folder=None):
    """Return what two ranks print."""
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, *launch, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment, cwd=folder)
    assert run.returncode == 0, run.stderr
    return run.stdout


def _run_program(path, name, environment):
    os.chdir(path.parent)
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(path.with_suffix(f".{name}.{stream}"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream)
    runpy.run_path(str(path), run_name="__main__")


def run_program(text, folder, ranks=None, **environment):
    """Return what a Python program prints. It starts with only PyTorch imported.

    With `ranks`, that many run, with the variables that torchrun sets. Unlike its processes, they end with no
    shutdown of Python, which gloo's threads can abort.
    """
    (path := folder / "program.py").write_text(text)
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    if ranks:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        environment |= {"MASTER_ADDR": store.host, "MASTER_PORT": str(store.port), "GROUP_RANK": "0"}
        environment |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
        environment |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RUN_ID": "tests"}
    running = {}
    for rank in map(str, range(ranks or 1)):
        own = environment | ({"RANK": rank, "LOCAL_RANK": rank} if ranks else {})
        (process := _forks.Process(target=_run_program, args=(path, rank, own))).start()
        running[process.sentinel] = rank, process
    try:
        while running:
            ended = multiprocessing.connection.wait(running, 300)
            assert ended, "it has hung"
            rank, process = running.pop(ended[0])
            process.join()
            assert process.exitcode == 0, path.with_suffix(f".{rank}.2").read_text()
    finally:
        for _, process in running.values():
            process.kill()
    return "".join(path.with_suffix(f".{rank}.1").read_text() for rank in range(ranks or 1))


def _serve(rank, size, store, pipe):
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
    """The processes are started once and reused."""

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
        store = self._folder_factory.mktemp("ranks") / "store"
        world = []
        for rank in range(size):
            ours, theirs = _forks.Pipe()
            process = _forks.Process(target=_serve, args=(rank, size, store, theirs), daemon=True)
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
