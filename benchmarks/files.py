"""Averaging safetensors files, beside reading them and writing one, and beside the usual script."""

import math
import multiprocessing
import re
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from benchmarks.timing import interleaved, print_table
from thalweg.checkpoints import average_checkpoints
from thalweg.checkpoints.formats.safetensors import Writer

Job = Callable[[Sequence[Path], Path], object]

_MEGABYTE = 10**6
_BLOCK = 1 << 21  # Bytes that the limit moves at once, which stay in cache.


def write_inputs(
    folder: Path,
    *,
    count: int,
    tensors: int,
    megabytes: float,
    dtype: torch.dtype = torch.float32,
    sparse: bool = False,
) -> list[Path]:
    """Files of equal tensors. Sparse ones are zeros but for each tensor's end, and take no disk space."""
    numel = int(megabytes * _MEGABYTE) // tensors // dtype.itemsize
    layout = {f"layers.{i}.weight": (dtype, (numel,)) for i in range(tensors)}
    generator = torch.Generator().manual_seed(0)
    paths = [folder / f"step-{i}.safetensors" for i in range(count)]
    for path in paths:
        writer = Writer(path, layout, {})
        for name in layout:
            values = torch.randn(min(numel, 1000) if sparse else numel, generator=generator)
            writer.write(name, numel - len(values), values.to(dtype))
    return paths


def _ours(paths: Sequence[Path], output: Path) -> None:
    average_checkpoints(paths, output, progress=False)


def _limit(paths: Sequence[Path], output: Path) -> None:
    """Read every input, and write as many bytes as one has."""
    block = memoryview(bytearray(_BLOCK))
    with output.open("wb", buffering=0) as out:
        for path in paths:
            with path.open("rb", buffering=0) as file:
                while count := file.readinto(block):
                    if path == paths[-1]:
                        out.write(block[:count])


def _load_all(paths: Sequence[Path], output: Path) -> None:
    states = [load_file(path) for path in paths]
    save_file({name: torch.stack([state[name] for state in states]).mean(0) for name in states[0]}, output)


def _check(paths: Sequence[Path], output: Path) -> None:
    """Compare the end of every tensor with a float64 mean."""
    *inputs, result = (safe_open(path, "pt") for path in (*paths, output))
    for name in inputs[0].keys():  # noqa: SIM118  It is not a dict.
        ends = [file.get_slice(name)[-1000:] for file in (*inputs, result)]
        mean = torch.stack(ends[:-1]).double().mean(0)
        torch.testing.assert_close(ends[-1], mean.to(ends[-1].dtype))


def _status_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def _growth(job: Job, paths: Sequence[Path], output: Path) -> float:
    before = _status_bytes("VmRSS")
    job(paths, output)
    return (_status_bytes("VmHWM") - before) / _MEGABYTE


def peak_megabytes(paths: Sequence[Path], output: Path, job: Job = _ours) -> float:
    """How far a new process's resident memory rises above what its imports take. The result is checked."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak = pool.submit(_growth, job, paths, output).result()
    _check(paths, output)
    output.unlink()
    return peak


def _time_row(dtype: torch.dtype, megabytes: float, rounds: int) -> Sequence[object]:
    with tempfile.TemporaryDirectory() as name:
        paths = write_inputs(Path(name), count=3, tensors=100, megabytes=megabytes, dtype=dtype)
        output = Path(name, "out.safetensors")
        peaks = [peak_megabytes(paths, output, job) for job in (_ours, _load_all)]

        def timed(job: Job) -> Callable[[], object]:
            return lambda: (job(paths, output), output.unlink())  # type: ignore[func-returns-value]

        ms = interleaved({job.__name__: timed(job) for job in (_ours, _limit, _load_all)}, rounds=rounds)
    label = str(dtype).removeprefix("torch.")
    return [label, *ms.values(), f"{ms['_ours'] / ms['_limit']:.2f}", *map(math.ceil, peaks)]


def _memory_row(count: int, tensors: int, megabytes: float) -> Sequence[object]:
    with tempfile.TemporaryDirectory() as name:
        paths = write_inputs(Path(name), count=count, tensors=tensors, megabytes=megabytes, sparse=True)
        return [count, tensors, megabytes, math.ceil(peak_megabytes(paths, Path(name, "out.safetensors")))]


def averaging(*, megabytes: float = 1000.0, rounds: int = 5) -> None:
    """Files are in the page cache, under TMPDIR, and need 5 times `megabytes` there. It runs on the CPU."""
    print_table(
        f"Averaging three files of {megabytes:,.0f} MB, ms",
        ["Dtype", "Thalweg", "Read and write", "Load all", "Over read and write", "Peak MB", "Load all, MB"],
        (_time_row(dtype, megabytes, rounds) for dtype in (torch.float32, torch.bfloat16)),
    )
    cases = [(3, 100, megabytes), (50, 100, megabytes), (3, 1, 4.4 * megabytes)]
    print_table(
        "Peak memory over start-up",
        ["Files", "Tensors in each", "MB in each", "Peak MB"],
        (_memory_row(*case) for case in cases),
    )
