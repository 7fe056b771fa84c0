"""Times contenders in turn, so that a noisy machine slows them all alike, and prints Markdown tables."""

import platform
import random
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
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
    before: Callable[[str], object] = lambda name: None,
    also_rans: Collection[str] = (),
) -> dict[str, float]:
    """Return each one's median wall-clock time in milliseconds. Each round takes them in a new order.

    With `together`, all ranks start each one at once, and the slowest ends it. With several calls
    `in_a_row`, a GPU works while the host prepares the next, as it does in training. `before` is called
    with each name, untimed. Any of `also_rans` that takes twice as long as another of them is timed only
    twice.
    """

    def wait() -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        if together:
            torch.distributed.barrier()

    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    racing = list(contenders)
    for number in range(rounds + 1):
        if number == 3 and also_rans:
            best = {name: min(times[name]) for name in also_rans}
            racing = [name for name in racing if best.get(name, 0) < 2 * min(best.values())]
        for name in order.sample(racing, len(racing)):
            before(name)
            wait()
            start = time.perf_counter()
            for _ in range(in_a_row):
                contenders[name]()
            wait()
            times[name].append((time.perf_counter() - start) * 1e3 / in_a_row)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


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
        fields = {key.strip(): value for key, _, value in (line.partition(": ") for line in lines)}
        name = (
            f"{fields['model name']} (family {fields['cpu family']})"
            if "cpu family" in fields
            else platform.machine()
        )
        hardware = f"{name}, {torch.get_num_threads()} threads, {thalweg._core.instruction_set()}"
    return f"{hardware}; PyTorch {torch.__version__}, Thalweg {thalweg.__version__}"
