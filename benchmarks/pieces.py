"""Steps that are taken in pieces: a user's rule, Muon, and stepping in backward."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import thalweg
from benchmarks.steps import Bench, Contenders, Row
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


class Elementwise(AdEMAMix):
    elementwise = True
    eight_bit: ClassVar = {"fast": "signed", "squares": "positive", "slow": "bf16"}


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
    ways: dict[str, tuple[type[AdEMAMix], torch.dtype, dict[str, Any]]] = {
        "whole": (AdEMAMix, torch.float32, {}),
        "elementwise": (Elementwise, torch.float32, {}),
    }
    if not bench.tiny:
        ways["compiled"] = Elementwise, torch.float32, {"compile": True}
        ways["compiled, narrow"] = Elementwise, torch.bfloat16, {"compile": True, "state_bits": 8}
    twin, starts = bench.model(shape), bench.model(shape).weights
    contenders: Contenders = {"plain": (twin, _plain_loop(AdEMAMix(twin.weights), twin.weights))}
    contenders["plain"][1]()
    for name, (kind, dtype, options) in ways.items():
        model = bench.model(shape, dtype)
        ours = kind(model.weights, **options)
        ours.step()
        masters = list(ours.master_state_dict(model.params).values())
        torch.testing.assert_close(masters, twin.weights, rtol=0, atol=1e-5)
        assert not torch.equal(masters[0], starts[0])
        contenders[name] = model, ours.step
    plain, *others = bench.time(contenders, shape).values()
    return [f"`{shape}`", plain, *(plain / ms for ms in others)]


def custom(bench: Bench) -> None:
    print_table(
        "AdEMAMix as a `Custom`: its speed over that of the same lines in a plain float32 loop",
        ["Shapes", "Plain loop, ms", "Whole tensors", "`elementwise`", "And `compile`", "And bf16, 8-bit"],
        (_custom_row(bench, shape) for shape in bench.shapes),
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
