"""8-bit gradients, and offload."""

from collections.abc import Callable

import torch
from torch import Tensor

import thalweg
from benchmarks.steps import Bench, Row
from benchmarks.timing import interleaved, print_table


def _gradients_row(bench: Bench, shape: str) -> Row:
    model, dense = bench.model(shape, torch.bfloat16), bench.model(shape, torch.bfloat16)
    lean = {"state_bits": 8, "master_weights": False, "max_grad_norm": 1.0}
    ours = thalweg.optim.AdamW(model.weights, grad_bits=8, **lean)  # type: ignore[arg-type]
    adamw = thalweg.optim.AdamW(dense.weights, **lean)  # type: ignore[arg-type]
    momentum = thalweg.optim.SGD(dense.weights, momentum=0.9, state_bits=8)
    model.backward()
    grads = model.gradients()

    def add_to(weights: list[Tensor]) -> None:
        torch.autograd.backward(weights, grads)

    for each in (model, dense):
        add_to(each.weights)
    ours.step()
    adamw.step()
    torch.testing.assert_close(ours.grad_norm, adamw.grad_norm, rtol=0.01, atol=0)
    contenders: dict[str, Callable[[], object]] = {
        "add": lambda: add_to(model.weights),
        "dense add": lambda: add_to(dense.weights),
        "momentum": momentum.step,
        "step": ours.step,
        "dense step": adamw.step,
    }
    ms = interleaved(contenders, rounds=bench.rounds, device=bench.device, in_a_row=bench.in_a_row)
    held = sum(
        one.nbytes
        for weight in model.weights
        for one in (
            weight,
            *getattr(weight.grad, "thalweg_tensors", [weight.grad]),
            *ours.state[weight].values(),
        )
    )
    return [f"`{shape}`", f"{held / sum(map(Tensor.numel, model.weights)):.2f}", *ms.values()]


def gradients(bench: Bench) -> None:
    columns = ["Add, 8-bit", "Add, dense", "8-bit SGD with momentum", "Step, from 8 bits", "Step, from dense"]
    rows = (_gradients_row(bench, shape) for shape in bench.large())
    print_table("8-bit gradients in bf16, ms", ["Shapes", "Bytes held", *columns], rows)


def _offload_row(bench: Bench, shape: str) -> Row:
    model, twin = bench.model(shape, torch.bfloat16), bench.model(shape, torch.bfloat16)
    ours = thalweg.optim.AdamW(model.weights, state_bits=8, offload="state")
    plain = thalweg.optim.AdamW(twin.weights, state_bits=8)
    ours.step()
    plain.step()
    torch.testing.assert_close(model.weights, twin.weights, rtol=0, atol=0)
    size = sum(one.nbytes for state in ours.state.values() for one in state.values() if not one.is_cuda)
    host = torch.zeros(size, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()

    def copy() -> None:
        device.copy_(host, non_blocking=True)
        host.copy_(device, non_blocking=True)

    ms = interleaved(
        {"ours": ours.step, "copy": copy, "plain": plain.step}, rounds=bench.rounds, device="cuda"
    )
    per_parameter = size / sum(map(Tensor.numel, model.weights))
    return [f"`{shape}`", f"{per_parameter:.2f}", *ms.values(), f"{ms['copy'] / ms['ours']:.0%}"]


def offload(bench: Bench) -> None:
    """It needs a GPU."""
    columns = [
        "Shapes",
        "Host bytes",
        "Offloaded",
        "A pinned copy there and back",
        "On the GPU",
        "Of the copy",
    ]
    rows = (_offload_row(bench, shape) for shape in bench.large() if bench.device == "cuda")
    print_table("AdamW with bf16 and 8-bit state, ms", columns, rows)
