"""Times contenders in turn, so that a noisy machine slows them all alike, and prints Markdown tables."""

import platform
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

import thalweg


def interleaved(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int,
    device: str = "cpu",
    together: bool = False,
    in_a_row: int = 1,
) -> dict[str, float]:
    """Return each one's median wall-clock time in milliseconds. Each round takes them in a new order.

    With `together`, all ranks start each one at once, and the slowest ends it. With several calls
    `in_a_row`, a GPU works while the host prepares the next, as it does in training.
    """

    def wait() -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        if together:
            torch.distributed.barrier()

    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds + 2):
        for name in order.sample(list(contenders), len(contenders)):
            wait()
            start = time.perf_counter()
            for _ in range(in_a_row):
                contenders[name]()
            wait()
            times[name].append((time.perf_counter() - start) * 1e3 / in_a_row)
    return {name: statistics.median(taken[2:]) for name, taken in times.items()}


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print each row as soon as it is known."""
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) and cell < 1000 else _plain(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def _plain(cell: object) -> str:
    return f"{cell:,.0f}" if isinstance(cell, float) else "" if cell is None else str(cell)


def describe_machine(device: str) -> str:
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(
            (line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine()
        )
        hardware = f"{name}, {torch.get_num_threads()} threads, {thalweg._core.instruction_set()}"
    return f"{hardware}; PyTorch {torch.__version__}, Thalweg {thalweg.__version__}"
