"""Trains one small transformer on real text with each rule, over the same number of rates and seeds."""

import argparse
import dataclasses
import functools
import math
import pydoc_data.topics
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.timing import describe_machine, print_table
from thalweg import optim

STEPS, LENGTH, BATCH, HELD_OUT, WARM_UP, CHECKS = 400, 64, 16, 128, 20, 8
SHARED: dict[str, Any] = {"max_grad_norm": 1.0, "weight_decay": 0.0}


POLAR_EXPRESS = [
    (8.157, -22.483, 15.879),
    (4.043, -2.809, 0.5),
    (3.892, -2.772, 0.506),
    (3.286, -2.368, 0.464),
    (2.347, -1.71, 0.423),
]
"""From Amsel et al. 2025, for five steps with a safety factor of 1.02, as in modded-nanogpt."""


def _muon(model: Any, rate: float, kind: type[optim.Muon] = optim.Muon, **options: Any) -> optim.Muon:
    return kind(
        optim.muon_groups(model, adamw_lr=None), rate, adjust_lr_fn="match_rms_adamw", **SHARED, **options
    )


def _adamw(model: Any, rate: float, **options: Any) -> optim.AdamW:
    return optim.AdamW(model.parameters(), rate, (0.9, 0.95), **SHARED | options)


RULES: dict[str, tuple[float, Callable[[Any, float], Any]]] = {
    "AdamW": (1.5e-3, _adamw),
    "AdamW, decay 0.1": (1.5e-3, functools.partial(_adamw, weight_decay=0.1)),
    "AdamW, cautious decay 0.1": (
        1.5e-3,
        functools.partial(_adamw, weight_decay=0.1, cautious_weight_decay=True),
    ),
    "AdEMAMix": (
        7.5e-4,
        lambda model, rate: optim.AdEMAMix(
            model.parameters(), rate, (0.9, 0.95, 0.99), 5, STEPS, STEPS, **SHARED
        ),
    ),
    "Muon": (6e-3, _muon),
    "Muon, Polar Express": (6e-3, functools.partial(_muon, ns_coefficients=POLAR_EXPRESS)),
    "NorMuon": (6e-3, functools.partial(_muon, kind=optim.NorMuon)),
    "Adafactor": (
        1.5e-3,
        lambda model, rate: optim.Adafactor(model.parameters(), rate, scale_parameter=False, **SHARED),
    ),
    "Schedule-Free": (
        3e-3,
        lambda model, rate: optim.AdamWScheduleFree(
            model.parameters(), rate, (0.9, 0.95), warmup_steps=WARM_UP, **SHARED
        ),
    ),
    "Prodigy": (0.5, lambda model, rate: optim.Prodigy(model.parameters(), rate, (0.9, 0.95), **SHARED)),
}
"""The middle of each one's rates, which are a factor of 2 apart."""


@dataclasses.dataclass
class Run:
    rate: float
    steps: list[int] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)


def train(name: str, rate: float, rows: Tensor, steps: int, seed: int = 0) -> Run:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig.from_dict({"vocab_size": 256, "use_cache": False, **sizes}))
    optimizer = RULES[name][1](model, rate)
    is_free = isinstance(optimizer, optim.AdamWScheduleFree)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: 1 if is_free else min((step + 1) / WARM_UP, (steps - step) / (steps - WARM_UP)),
    )
    held_out, rest = rows[:HELD_OUT], rows[HELD_OUT:]
    rest = rest[torch.randperm(len(rest))]
    run, spent = Run(rate), 0.0
    for step in range(steps):
        batch = rest[torch.arange(step * BATCH, (step + 1) * BATCH) % len(rest)]
        start = time.perf_counter()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        spent += time.perf_counter() - start
        if (step + 1) * CHECKS // steps > step * CHECKS // steps:
            getattr(optimizer, "eval", bool)()
            with torch.no_grad():
                run.losses.append(float(model(held_out, labels=held_out).loss))
            getattr(optimizer, "train", bool)()
            run.steps.append(step + 1)
            run.seconds.append(spent)
    return run


def draw(best: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, run in best.items():
        by_step.plot(run.steps, run.losses, marker=".", label=name)
        by_time.plot(run.seconds, run.losses, marker=".")
    by_step.set(xlabel="Steps", ylabel="Held-out loss, nats a byte")
    by_time.set(xlabel="Seconds of training")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare_rules", description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--rates", type=int, default=3, help="how many to try with each rule")
    parser.add_argument("--seeds", type=int, default=3, help="how many to run at each rule's best rate")
    parser.add_argument("--picture", type=Path, default=Path("rules.png"))
    arguments = parser.parse_args()
    if arguments.steps <= WARM_UP or min(arguments.rates, arguments.seeds) < 1:
        parser.error(f"take more than {WARM_UP} steps, and one rate and one seed or more")

    text = re.sub(" +", " ", "\n".join(dict.fromkeys(pydoc_data.topics.topics.values())))
    rows = torch.tensor(list(text.encode())).unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    print(describe_machine("cpu"))
    runs: dict[str, list[Run]] = {name: [] for name in RULES}
    for index in range(arguments.rates):  # The rules take turns, so that a slow minute falls on all.
        for name, (middle, _) in RULES.items():
            runs[name].append(
                train(name, middle * 2.0 ** (index - arguments.rates // 2), rows, arguments.steps)
            )
    best = {
        name: min(own, key=lambda run: (math.isnan(run.losses[-1]), run.losses[-1]))
        for name, own in runs.items()
    }
    seeds = {name: [run] for name, run in best.items()}
    for seed in range(1, arguments.seeds):
        for name, run in best.items():
            seeds[name].append(train(name, run.rate, rows, arguments.steps, seed))
    means = {
        name: Run(
            own[0].rate,
            own[0].steps,
            torch.tensor([run.seconds for run in runs[name] + own[1:]]).median(0).values.tolist(),
            torch.tensor([run.losses for run in own]).mean(0).tolist(),
        )
        for name, own in seeds.items()
    }
    means = dict(sorted(means.items(), key=lambda item: item[1].losses[-1]))
    table = (
        [
            name,
            f"{run.rate:g}",
            f"{run.losses[-1]:.3f}",
            ", ".join(f"{other.losses[-1]:.3f}" for other in seeds[name]),
            ", ".join(f"{other.rate:g}: {other.losses[-1]:.2f}" for other in runs[name]),
            run.seconds[-1],
        ]
        for name, run in means.items()
    )
    print_table(
        "A small transformer",
        ["Rule", "Best rate", "Held-out loss", "Each seed", "At each rate", "Seconds"],
        table,
    )
    draw(means, arguments.picture)


if __name__ == "__main__":
    main()
