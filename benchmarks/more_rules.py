"""Adafactor, Schedule-Free, Prodigy and Muon, beside the packages that they match."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import thalweg
from benchmarks.limit import limit
from benchmarks.steps import Bench, Contenders, Row
from benchmarks.tensors import Model
from benchmarks.timing import print_table

Passes = Callable[[Tensor, Tensor, dict[str, Tensor]], list[list[Tensor]]]
"""From a gradient, its weight and its state: the arrays of each loop, whose first is only read."""

_CHECKED = 20  # The first tensors.
ABSOLUTE = {"lr": 1e-3, "scale_parameter": False, "relative_step": False}
RULES: dict[str, tuple[str, dict[str, Any], Passes]] = {
    "Adafactor": ("torch.optim.Adafactor", {}, lambda g, w, _: [[g], [g], [w], [g, w]]),
    "Adafactor, absolute": (
        "transformers.optimization.Adafactor",
        ABSOLUTE,
        lambda g, w, _: [[g], [g], [g, w]],
    ),
    "Schedule-Free": (
        "schedulefree.AdamWScheduleFree",
        {},
        lambda g, w, s: [[g, w, s["z"], s["exp_avg_sq"]]],
    ),
    "Prodigy": (
        "prodigyopt.Prodigy",
        {"d0": 1e-4, "growth_rate": 1.0},
        lambda g, w, s: [[g, s["s"]], [w], [s["p0"]], [g, w, s["exp_avg"], s["exp_avg_sq"]]],
    ),
}


def _check(ours: Model, theirs: Model, starts: list[Tensor], tolerance: float) -> None:
    for mine, other, start in zip(ours.weights, theirs.weights, starts, strict=False):
        if not (mine.cpu() - other.cpu()).norm() <= tolerance * (other.cpu() - start.cpu()).norm():
            raise AssertionError(f"a tensor of shape {tuple(mine.shape)} is off its reference's path")


def _pair(models: list[Model], path: str, options: dict[str, Any], tolerance: float) -> list[Any]:
    module, name = path.rsplit(".", 1)
    makers = getattr(thalweg.optim, name), getattr(importlib.import_module(module), name)
    starts = [weight.detach().clone() for weight in models[0].weights[:_CHECKED]]
    optimizers = [make(model.weights, **options) for make, model in zip(makers, models, strict=True)]
    for optimizer in optimizers:
        getattr(optimizer, "train", bool)()
        optimizer.step()
    _check(models[0], models[1], starts, tolerance)
    return optimizers


def _row(bench: Bench, shape: str, label: str) -> Row:
    """Where the reference's package is not installed, the result is checked against ours on the CPU."""
    path, options, passes = RULES[label]
    has_reference = importlib.util.find_spec(path.partition(".")[0]) is not None
    model = bench.model(shape)
    reference = bench.model(shape) if has_reference else Model(bench.tensors(shape)[:_CHECKED], "cpu")
    path = path if has_reference else f"thalweg.optim.{path.rpartition('.')[2]}"
    ours, theirs = _pair([model, reference], path, options, 1e-2)
    jobs = [passes(g, w, ours.state[w]) for g, w in zip(model.gradients(), model.weights, strict=True)]
    loops = [limit(each) for each in zip(*jobs, strict=True)]
    contenders: Contenders = {
        "ours": (model, ours.step),
        "limit": (model, lambda: [loop() for loop in loops]),
    }
    ms = bench.time(contenders | ({"theirs": (reference, theirs.step)} if has_reference else {}), shape)
    moved = sum(2 * len(arrays) - 1 for arrays in jobs[0]) * 4
    ratios = f"{ms['limit'] / ms['ours']:.0%}", ms["theirs"] / ms["ours"] if has_reference else None
    return [f"`{shape}`", label, moved, ms["ours"], ms["limit"], ms.get("theirs"), *ratios]


def with_sums(bench: Bench) -> None:
    columns = ["Shapes", "Rule", "Bytes moved", "Thalweg", "Limit", "Reference", "Of the limit", "Speed-up"]
    rows = (_row(bench, shape, label) for shape in bench.large() for label in RULES)
    print_table("Adafactor, Schedule-Free and Prodigy in float32, ms", columns, rows)


def _muon_row(bench: Bench, width: int, layers: int) -> Row:
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * layers
    models = [Model(shapes, bench.device) for _ in range(2)]
    ours, theirs = _pair(models, "torch.optim.Muon", {}, 0.05)
    ms = bench.time({"ours": (models[0], ours.step), "theirs": (models[1], theirs.step)}, "")
    dtype = thalweg.optim._muon.fast_dtype(torch.device(bench.device))
    return [width, layers, str(dtype).removeprefix("torch."), *ms.values(), ms["theirs"] / ms["ours"]]


def muon(bench: Bench) -> None:
    """Without bf16 instructions PyTorch's step is so slow that only the smallest model is timed."""
    is_fast = thalweg.optim._muon.fast_dtype(torch.device(bench.device)) == torch.bfloat16
    sizes = [(128, 4), (256, 6), (512, 4)] if is_fast else [(256, 1)]
    columns = ["Width", "Layers", "Our iteration", "Thalweg", "PyTorch", "Speed-up"]
    print_table("Muon on a transformer's matrices, ms", columns, (_muon_row(bench, *size) for size in sizes))
