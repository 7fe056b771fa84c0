"""What `opt.record()` adds to a step."""

import torch

import thalweg
from benchmarks.steps import Bench, Row
from benchmarks.timing import print_table


def _row(bench: Bench, shape: str, dtype: torch.dtype, bits: int) -> Row:
    model = bench.model(shape, dtype)
    optimizer = thalweg.optim.AdamW(model.weights, state_bits=bits)

    def recorded() -> float:
        with optimizer.record() as stats:
            optimizer.step()
        return float(stats.grad_norms[0])

    torch.testing.assert_close(recorded(), float(model.gradients()[0].double().norm()), rtol=1e-5, atol=0)
    ms = bench.time({"plain": (model, optimizer.step), "recorded": (model, recorded)}, shape)
    return [
        f"`{shape}`",
        "float32" if bits == 32 else "bf16, 8-bit",
        *ms.values(),
        ms["recorded"] / ms["plain"],
    ]


def record(bench: Bench) -> None:
    rows = (
        _row(bench, shape, *storage)
        for shape in bench.shapes
        for storage in ((torch.float32, 32), (torch.bfloat16, 8))
    )
    print_table("AdamW, ms", ["Shapes", "Storage", "A step", "Recorded", "Ratio"], rows)
