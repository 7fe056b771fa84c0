"""Projecting checkpoint files, and Thalweg's own share of a grid."""

import copy
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

import thalweg
from benchmarks.timing import interleaved, print_table
from examples import my_eval, plane_demo
from thalweg.plane._frames import Triangle
from thalweg.plane._weights import open_each

# VmHWM starts afresh in a new program, whereas getrusage's peak is inherited from the parent.
_MEASURE_MEMORY = """
import re, sys
from pathlib import Path
from thalweg.cli.project import project

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

before = peak()
project([Path(path) for path in sys.argv[2:]], pca=sys.argv[1] == "PCA", as_json=True)
print(peak() - before, file=sys.stderr)
"""
_TENSORS = 8
_CASES = [(".safetensors", "three anchors"), (".pt", "three anchors"), (".safetensors", "PCA")]


def planes(megabytes: int = 256, files: int = 8, grid: int = 21, rounds: int = 5) -> None:
    print_table(
        f"Projecting {files} files of {megabytes} MB",
        [
            "format",
            "plane",
            "read once, ms",
            "project, ms",
            "ratio",
            "MB over start-up",
            "error against float64",
        ],
        (_projection(*case, megabytes, files, rounds) for case in _CASES),
    )
    print_table(
        f"A {grid} by {grid} grid on digits",
        ["the model's work, counted as", "that alone, ms", "evaluate, ms", "Thalweg's share, %"],
        _grid(grid, rounds),
    )


def _tensor(file: int, index: int, size: int) -> Tensor:
    """Like a run's checkpoints, these lie close together and far from the origin."""
    start, step = (torch.Generator().manual_seed(seed) for seed in (index, (file + 1) * _TENSORS + index))
    return torch.randn(size, generator=start) + 0.002 * (file + 1) * torch.randn(size, generator=step)


def _reference(kind: str, files: int, size: int) -> list[list[float]]:
    """A QR factorisation of the differences, in float64, carried from one tensor to the next."""
    r = np.empty((0, files - 1))
    for index in range(_TENSORS):
        weights = np.stack([_tensor(file, index, size).double().numpy() for file in range(files)], axis=1)
        r = np.asarray(np.linalg.qr(np.vstack([r, weights[:, 1:] - weights[:, :1]]), mode="r"))
    r *= np.sign(np.diag(r))[:, None]
    points = np.vstack([np.zeros(files - 1), r.T])
    if kind == "PCA":
        left, values, _ = np.linalg.svd(points - points.mean(0), full_matrices=False)
        points = left * values
    return [[x, y, float(np.linalg.norm(rest))] for x, y, *rest in points]


def _projection(suffix: str, kind: str, megabytes: int, files: int, rounds: int) -> Sequence[object]:
    size = (megabytes << 20) // 4 // _TENSORS
    save = torch.save if suffix == ".pt" else safetensors.torch.save_file
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"step-{file}{suffix}") for file in range(files)]
        for file, path in enumerate(paths):
            save({f"layer{index}.weight": _tensor(file, index, size) for index in range(_TENSORS)}, path)
        command = [sys.executable, "-c", _MEASURE_MEMORY, kind, *map(str, paths)]
        run = subprocess.run(command, capture_output=True, text=True, check=True)
        found = [[row["x"], row["y"], row["distance"]] for row in json.loads(run.stdout)]
        error = float(np.abs(np.abs(found) - np.abs(_reference(kind, files, size))).max())
        if not error < 1e-6:
            raise AssertionError(f"the coordinates are off by {error}")
        project = thalweg.Plane.fit if kind == "PCA" else _project
        contenders = {"read": lambda: _read(paths), "project": lambda: project(paths)}
        read, projected = interleaved(contenders, rounds=rounds).values()
    return suffix, kind, read, projected, projected / read, float(run.stderr.split()[-1]), error


def _read(paths: list[Path]) -> None:
    buffer = bytearray(1 << 20)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _project(paths: list[Path]) -> None:
    Triangle(*open_each(paths[:3], None, None), (), None).locate(open_each(paths[3:], None, None)[0])


def _grid(grid: int, rounds: int) -> list[Sequence[object]]:
    model, snapshots, _ = plane_demo.train()
    plane, batches, twin = thalweg.Plane(*snapshots), list(my_eval.bn_loader()), copy.deepcopy(model)
    evaluate = functools.partial(
        plane.evaluate, model, my_eval.measure, grid, bn_loader=batches, progress=False
    )

    surface = evaluate()
    twin.load_state_dict(plane.point(surface.x[-1], surface.y[0]))
    thalweg.update_bn(batches, twin)
    if my_eval.measure(twin) != {name: cells[0, -1] for name, cells in surface.values.items()}:
        raise AssertionError("a cell differs from the same weights measured directly")

    @torch.no_grad()
    def alone(batch_norm_pass: Callable[[], object]) -> None:
        for _ in range(grid * grid + 2 * len(surface.markers)):
            batch_norm_pass()
            my_eval.measure(twin)

    def forward_passes() -> None:
        twin.train()
        for inputs, _ in batches:
            twin(inputs)

    contenders = {
        "update_bn and the metrics": lambda: alone(lambda: thalweg.update_bn(batches, twin)),
        "bare forward passes and the metrics": lambda: alone(forward_passes),
    }
    times = interleaved({**contenders, "evaluate": evaluate}, rounds=rounds)
    whole = times.pop("evaluate")
    return [(name, time, whole, 100 * (1 - time / whole)) for name, time in times.items()]
