"""Steps that are taken in pieces: a user's rule, Muon, and stepping in backward."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import thalweg
from benchmarks.steps import Bench, Row
from benchmarks.timing import interleaved, print_table


class AdEMAMix(thalweg.optim.Custom):
    default_options: ClassVar = {
        "betas": (0.9, 0.999, 0.9999),
        "alpha": 5.0,
        "eps": 1e-8,
        "weight_decay": 0.01,
    }

    def init_state(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        return {name: torch.zeros_like(weight) for name in ("fast", "slow", "squares")}

    def update(self, weight: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> Tensor:
        beta1, beta2, beta3 = group["betas"]
        fast = state["fast"].lerp_(grad, 1 - beta1) / (1 - beta1 ** state["step"])
        squares = state["squares"].lerp_(grad * grad, 1 - beta2) / (1 - beta2 ** state["step"])
        direction: Tensor = fast.add_(state["slow"].lerp_(grad, 1 - beta3), alpha=group["alpha"])
        return direction.div_(squares.sqrt_().add_(group["eps"])).add_(weight, alpha=group["weight_decay"])


def _plain_loop(rule: thalweg.optim.Custom, weights: list[Any]) -> Callable[[], None]:
    """The same lines, with nothing of ours around them."""
    group = rule.defaults
    states = [
        rule.init_state(weight.detach(), group)
        | {"step": torch.zeros((), dtype=torch.float64, device=weight.device)}
        for weight in weights
    ]

    @torch.no_grad()
    def step() -> None:
        for weight, state in zip(weights, states, strict=True):
            state["step"] += 1
            weight.sub_(rule.update(weight, weight.grad, state, group), alpha=group["lr"])

    return step


def _custom_row(bench: Bench, shape: str) -> Row:
    model, twin = bench.model(shape), bench.model(shape)
    ours = AdEMAMix(model.weights)
    plain = _plain_loop(ours, twin.weights)
    for _ in range(2):
        ours.step()
        plain()
    torch.testing.assert_close(model.weights, twin.weights)
    ms = bench.time({"ours": (model, ours.step), "plain": (twin, plain)}, shape)
    return [f"`{shape}`", ms["ours"], ms["plain"], ms["plain"] / ms["ours"]]


def custom(bench: Bench) -> None:
    rows = (_custom_row(bench, shape) for shape in bench.shapes)
    print_table(
        "AdEMAMix as a `Custom` in float32, ms", ["Shapes", "Thalweg", "Plain loop", "Speed-up"], rows
    )


def _iteration(make: Callable[..., Any], count: int, device: str, *, in_backward: bool) -> Callable[[], None]:
    """The tensors have 400 shapes, and so Muon has 400 batches. In backward each is a bucket."""
    model = nn.ParameterList(torch.randn(2 + i % 20, 2 + i // 20 % 20, device=device) for i in range(count))
    params = list(model)
    grads, optimizer = [torch.randn_like(param) for param in params], make(params)
    if in_backward:
        thalweg.step_in_backward(model, optimizer, bucket_bytes=0)

    def run() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(params, grads)
        optimizer.step()

    return run


def scaling(bench: Bench) -> None:
    counts = (10, 100) if bench.tiny else (1000, 10_000)
    ways = {
        "AdamW in backward": functools.partial(_iteration, thalweg.optim.AdamW, in_backward=True),
        "Muon": functools.partial(_iteration, thalweg.optim.Muon, in_backward=False),
        "Muon in backward": functools.partial(_iteration, thalweg.optim.Muon, in_backward=True),
        "`Custom`": functools.partial(_iteration, AdEMAMix, in_backward=False),
        "`Custom` in backward": functools.partial(_iteration, AdEMAMix, in_backward=True),
    }

    def row(name: str) -> Row:
        contenders = {str(count): ways[name](count, bench.device) for count in counts}
        few, many = interleaved(contenders, rounds=min(bench.rounds, 5), device=bench.device).values()
        return [name, few, many, many / few]

    columns = ["Step", *(f"{count:,} tensors" for count in counts), "Ratio"]
    print_table("Backward and a step over tiny tensors, ms", columns, map(row, ways))
