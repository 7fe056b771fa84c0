"""The whole job under Hugging Face's `Trainer`: a bf16 Llama, AdamW, gradient clipping and an EMA.

The model is built from its config and reads bytes, so this needs no network.
"""

import dataclasses
import gc
import math
import statistics
import tempfile
import time
from typing import Any

import torch
import transformers
from torch import Tensor

import thalweg
from benchmarks.timing import print_table
from thalweg.integrations.transformers import attach

WARM_UP = 3
DECAY = 0.999


@dataclasses.dataclass(frozen=True)
class Size:
    config: dict[str, Any]
    batch: int
    length: int
    steps: int
    lr: float


def _llama(width: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
    }


SIZES = {
    "1b": Size(_llama(2048, 16, 32, 128256), batch=4, length=512, steps=33, lr=1e-4),
    "tiny": Size(_llama(64, 1, 4, 256), batch=2, length=16, steps=5, lr=1e-2),
}


@dataclasses.dataclass
class Result:
    losses: list[float]
    average_loss: float
    """On held-out text."""
    tokens_a_second: float
    peak_mb: float | None


class _Clock(transformers.TrainerCallback):
    """Times the steps after the first few."""

    def __init__(self, device: str) -> None:
        self._device = device
        self.times: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step in (WARM_UP, args.max_steps):
            if self._device == "cuda":
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())


class _StockEma(transformers.TrainerCallback):
    """In bf16 like the model, which is PyTorch's fastest way, although small updates are lost."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._weights = [param.detach() for param in model.parameters()]
        self._averages = [weight.clone() for weight in self._weights]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        torch._foreach_lerp_(self._averages, self._weights, 1 - DECAY)

    def apply(self) -> None:
        torch._foreach_copy_(self._weights, self._averages)


def run(size: Size, device: str, text: str, *, ours: bool) -> Result:
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    with torch.device(device):
        build: Any = transformers.AutoModelForCausalLM.from_config
        model = build(transformers.LlamaConfig(**size.config), dtype=torch.bfloat16)
    rows = torch.tensor(list(text.encode())).unfold(0, size.length, size.length)
    examples: Any = [dict[str, Tensor](input_ids=row, labels=row) for row in rows]
    optimizer = (
        thalweg.optim.AdamW(model.parameters(), size.lr, state_bits=8)
        if ours
        else torch.optim.AdamW(model.parameters(), size.lr, fused=True)
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=size.steps,
            per_device_train_batch_size=size.batch,
            max_grad_norm=1.0,
            logging_steps=1,
            save_strategy="no",
            prediction_loss_only=True,
            disable_tqdm=True,
            use_cpu=device == "cpu",
            dataloader_pin_memory=False,
        )
        held_out, train = examples[: size.batch], examples[size.batch :]
        trainer = transformers.Trainer(model, arguments, train_dataset=train, optimizers=(optimizer, None))
        trainer.remove_callback(transformers.PrinterCallback)
        if ours:
            attach(trainer, thalweg.EMA(model, decay=DECAY))
        else:
            trainer.add_callback(stock_ema := _StockEma(model))
        trainer.add_callback(clock := _Clock(device))
        trainer.train()
        peak = torch.cuda.max_memory_allocated() / 1e6 if device == "cuda" else None
        if not ours:
            stock_ema.apply()
        average_loss = trainer.evaluate(held_out)["eval_loss"]
    assert model.device.type == device
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    if not (losses[-1] < losses[0] and math.isfinite(average_loss)):
        raise AssertionError(
            f"the run did not train: its losses are {losses}, and its average's {average_loss}"
        )
    tokens = (size.steps - WARM_UP) * size.batch * size.length
    return Result(losses, average_loss, tokens / (clock.times[1] - clock.times[0]), peak)


def compare(name: str, device: str, text: str, rounds: int) -> None:
    results: dict[bool, list[Result]] = {False: [], True: []}
    for ours in [False, True] * rounds:
        results[ours].append(run(SIZES[name], device, text, ours=ours))
    speeds = {ours: statistics.median(one.tokens_a_second for one in own) for ours, own in results.items()}

    def row(label: str, ours: bool) -> list[object]:
        last = results[ours][-1]
        losses = (f"{loss:.4f}" for loss in (last.losses[0], last.losses[-1], last.average_loss))
        return [label, *losses, last.peak_mb, speeds[ours], f"{speeds[ours] / speeds[False]:.2f}"]

    print_table(
        f"The `{name}` Llama in bf16 under `Trainer`, with clipping and an EMA",
        [
            "AdamW",
            "First loss",
            "Last loss",
            "The EMA's held-out loss",
            "Peak MB",
            "Tokens a second",
            "Speed-up",
        ],
        [row("PyTorch fused", False), row("Thalweg, 8-bit", True)],
    )
