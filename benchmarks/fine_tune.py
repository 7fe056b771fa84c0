"""Fine-tunes a language model with each AdamW, and reports its loss, its times and its peak memory.

A model from the Hub trains in a plain loop. `1b` and `tiny` are built from a config, and train under
`Trainer` with clipping and an EMA.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import importlib
import multiprocessing
import pydoc_data.topics
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import thalweg
from benchmarks import under_trainer
from benchmarks.timing import describe_machine, print_table

LENGTH = 64
HELD_OUT = 64
WARM_UP = 3


@dataclasses.dataclass(frozen=True)
class Mode:
    label: str
    module: str
    name: str
    dtype: torch.dtype
    options: dict[str, Any]
    only_timed: bool = False
    in_backward: bool = False


LEAN = {"state_bits": 8, "master_weights": False}
MODES = {
    "float32": Mode("PyTorch fused, float32", "torch.optim", "AdamW", torch.float32, {"fused": True}),
    "bf16": Mode("Thalweg, bf16", "thalweg.optim", "AdamW", torch.bfloat16, {}),
    "8-bit": Mode("Thalweg, bf16 and 8-bit", "thalweg.optim", "AdamW", torch.bfloat16, {"state_bits": 8}),
    "no-master": Mode(
        "Thalweg, bf16, 8-bit and no master weights", "thalweg.optim", "AdamW", torch.bfloat16, LEAN
    ),
    "8-bit-gradients": Mode(
        "The same, with 8-bit gradients", "thalweg.optim", "AdamW", torch.bfloat16, LEAN | {"grad_bits": 8}
    ),
    "in-backward": Mode(
        "The same, in backward instead", "thalweg.optim", "AdamW", torch.bfloat16, LEAN, in_backward=True
    ),
    "stock-bf16": Mode("PyTorch fused, bf16", "torch.optim", "AdamW", torch.bfloat16, {"fused": True}),
    "bitsandbytes": Mode(
        "bitsandbytes 8-bit, bf16", "bitsandbytes.optim", "AdamW8bit", torch.bfloat16, {}, True
    ),
    "torchao": Mode(
        "torchao 8-bit, bf16",
        "torchao.optim",
        "AdamW8bit",
        torch.bfloat16,
        {"bf16_stochastic_round": True},
        True,
    ),
}


class WideProducts(TorchDispatchMode):
    """Multiplies bf16 matrices in float32 and rounds the result, as bf16 hardware does.

    PyTorch's own fallback for processors without it is many times slower.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if func.overloadpacket in (aten.mm, aten.addmm, aten.bmm) and args[0].dtype == torch.bfloat16:
            return func(*(arg.float() for arg in args), **(kwargs or {})).bfloat16()
        return func(*args, **(kwargs or {}))


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def run(mode: Mode, arguments: argparse.Namespace, rows: Tensor) -> tuple[float | None, float, float, float]:
    """Return the held-out loss, the median ms of a step and of an iteration, and the peak MB of training."""
    device, steps = arguments.device, arguments.peer_steps if mode.only_timed else arguments.steps
    adamw = getattr(importlib.import_module(mode.module), mode.name)
    load: Any = AutoModelForCausalLM.from_pretrained
    load(arguments.model)  # This imports the model's code, which is not to be counted.
    at_start = megabytes("VmRSS")
    model = load(arguments.model, dtype=mode.dtype).to(device).eval()  # With no dropout, the runs compare.
    model.training = True  # For step_in_backward.
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of loading.
    clips = {"max_grad_norm": 1.0} if arguments.clip and "thalweg" in mode.module else {}
    optimizer = adamw(model.parameters(), lr=arguments.lr, weight_decay=0.01, **mode.options, **clips)
    if mode.in_backward:
        thalweg.step_in_backward(model, optimizer)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, arguments.steps)
    emulated = (
        mode.dtype == torch.bfloat16 and device == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )

    held_out, train = rows[:HELD_OUT].to(device), rows[HELD_OUT:].to(device)
    times = []
    for step in range(steps):
        count = arguments.batch * arguments.micro_batches
        batches = train[torch.arange(step * count, (step + 1) * count) % len(train)].split(arguments.batch)
        start = _now(device)
        for batch in batches:
            with WideProducts() if emulated else contextlib.nullcontext():  # type: ignore[no-untyped-call]
                (model(batch, labels=batch).loss / len(batches)).backward()
        if arguments.clip and "thalweg" not in mode.module:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        middle = _now(device)
        optimizer.step()
        end = _now(device)
        optimizer.zero_grad()
        schedule.step()
        times.append((end - middle, _now(device) - start))
    peak = torch.cuda.max_memory_allocated() / 1e6 if device == "cuda" else megabytes("VmHWM") - at_start
    step_ms, iteration_ms = (1e3 * statistics.median(each) for each in zip(*times[WARM_UP:], strict=True))
    return None if mode.only_timed else _loss(model, held_out), step_ms, iteration_ms, peak


@torch.no_grad()
def _loss(model: Any, rows: Tensor) -> float:
    """In float32 arithmetic for every mode, from the weights as the model holds them."""
    model.float()
    return statistics.mean(float(model(batch, labels=batch).loss) for batch in rows.split(4))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fine_tune", description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's language reference")
    parser.add_argument("--model", help="by default distilbert/distilgpt2, or 1b on a GPU")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each optimizer under the Trainer")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=2, help=f"rows of {LENGTH} tokens in a micro-batch")
    parser.add_argument("--micro-batches", type=int, default=1)
    parser.add_argument("--clip", action="store_true", help="clip the gradient norm at 1")
    parser.add_argument("--peer-steps", type=int, default=10, help="for the optimizers that are only timed")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.peer_steps) <= WARM_UP:
        parser.error(f"the first {WARM_UP} steps are not timed, so take more")

    reference = "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
    text = arguments.text.read_text("utf-8-sig") if arguments.text else re.sub(" +", " ", reference)
    arguments.model = arguments.model or ("1b" if arguments.device == "cuda" else "distilbert/distilgpt2")
    print(describe_machine(arguments.device))
    if arguments.model in under_trainer.SIZES:
        under_trainer.compare(arguments.model, arguments.device, text, arguments.rounds)
        return

    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids)
    if len(tokens) < (least := (HELD_OUT + arguments.batch) * LENGTH):
        parser.error(f"the text has {len(tokens)} tokens; it needs {least} or more")
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]

    untrained = _loss(AutoModelForCausalLM.from_pretrained(arguments.model).eval(), rows[:HELD_OUT])
    print(f"The held-out loss starts at {untrained:.4f}.")
    # A process for each mode gives each its own peak.
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:

        def row(mode: Mode) -> list[object]:
            loss, *rest = pool.submit(run, mode, arguments, rows).result()
            return [mode.label, loss and f"{loss:.4f}", *rest]

        columns = ["AdamW", "Held-out loss", "Step, ms", "Iteration, ms", "Peak MB"]
        print_table(f"Fine-tuning {arguments.model}", columns, (row(MODES[name]) for name in arguments.modes))


if __name__ == "__main__":
    main()
