"""Trains a small network on handwritten digits with each rule, beside PyTorch, and draws the loss curves."""

import argparse
import dataclasses
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor

import thalweg
from examples import digits

MOMENTUM = {"lr": 0.01, "momentum": 0.9}
RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "Gradient descent": ("SGD", {"lr": 0.1}),
    "Momentum": ("SGD", MOMENTUM),
    "Nesterov": ("SGD", MOMENTUM | {"nesterov": True}),
    "Nesterov, look-ahead": ("NAG", MOMENTUM),
    "Nesterov, difference": ("NAG", MOMENTUM | {"form": "difference"}),
    "Adagrad": ("Adagrad", {"lr": 0.01}),
    "RMSprop": ("RMSprop", {"lr": 0.001}),
    "Adadelta": ("Adadelta", {}),
    "Adam": ("Adam", {}),
    "AdamW": ("AdamW", {}),
    "AMSGrad": ("Adam", {"amsgrad": True}),
    "Adamax": ("Adamax", {}),
    "NAdam": ("NAdam", {}),
    "RAdam": ("RAdam", {"lr": 0.01}),
    "Lion": ("Lion", {"lr": 0.001}),
}


@dataclasses.dataclass
class Run:
    losses: list[float]
    accuracy: float
    step_microseconds: float


def train(make: Any, options: dict[str, Any], data: tuple[digits.Examples, digits.Examples]) -> Run:
    torch.manual_seed(0)
    model, shuffle = digits.network(64), torch.Generator().manual_seed(0)
    optimizer = make(model.parameters(), **options)
    losses, step_times, closure_time = [data[0].score(model)[0]], [], 0.0
    for _ in range(10):
        model.train()
        for inputs, labels in data[0].batches(32, shuffle):

            def closure(inputs: Tensor = inputs, labels: Tensor = labels) -> None:
                nonlocal closure_time
                begin = time.perf_counter()
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                closure_time = time.perf_counter() - begin

            start = time.perf_counter()
            optimizer.step(closure)  # Only look-ahead NAG needs the closure.
            step_times.append(time.perf_counter() - start - closure_time)
        losses.append(data[0].score(model)[0])
    return Run(losses, data[1].score(model)[1], statistics.median(step_times) * 1e6)


def draw(runs: dict[str, tuple[Run, Run | None]], path: Path) -> None:
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    panels = figure.subplots(3, 5, sharex=True, sharey=True).flatten()
    for panel, (name, (ours, theirs)) in zip(panels, runs.items(), strict=False):
        panel.semilogy(ours.losses, color="#0072B2", linewidth=2.5, label="Thalweg")
        if theirs is not None:
            panel.semilogy(theirs.losses, color="#E69F00", linestyle="--", label="PyTorch")
        panel.set_title(name, fontsize="medium")
    panels[0].legend()
    figure.supxlabel("epoch")
    figure.supylabel("training loss")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"))
    path = parser.parse_args().out / "loss-curves.png"
    torch.set_num_threads(1)  # The network is too small for more to help.
    data, console = digits.load(), Console()
    runs = {}
    for name, (rule, options) in track(RULES.items(), "Training", console=console):
        stock = getattr(torch.optim, rule, None)
        runs[name] = train(getattr(thalweg.optim, rule), options, data), stock and train(stock, options, data)

    table = Table("Rule", "Accuracy", "PyTorch's", "Step, µs", "PyTorch's", title="Digits, after 10 epochs")
    for name, pair in runs.items():
        accuracies = [f"{run.accuracy:.1%}" if run else "" for run in pair]
        table.add_row(name, *accuracies, *(f"{run.step_microseconds:.0f}" if run else "" for run in pair))
    console.print(table)
    draw(runs, path)
    print(f"The loss curves are in {path}")
    if failed := [name for name, (ours, _) in runs.items() if ours.accuracy < 0.95]:
        raise SystemExit(f"Below 95%: {', '.join(failed)}")


if __name__ == "__main__":
    main()
