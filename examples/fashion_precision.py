"""AdamW on Fashion-MNIST with float32 weights, bf16 weights, and 8-bit state."""

import dataclasses
from typing import Any

import torch
from rich.progress import track
from torch import Tensor, nn
from torch.optim.lr_scheduler import LinearLR

import thalweg
from examples import fashion
from examples.digits import Examples


@dataclasses.dataclass(frozen=True)
class Mode:
    name: str
    adamw: Any
    dtype: torch.dtype
    options: dict[str, int] = dataclasses.field(default_factory=dict)


MODES = (
    Mode("PyTorch, float32", torch.optim.AdamW, torch.float32),
    Mode("PyTorch, bf16", torch.optim.AdamW, torch.bfloat16),
    Mode("Thalweg, bf16", thalweg.optim.AdamW, torch.bfloat16),
    Mode("Thalweg, bf16 and 8-bit", thalweg.optim.AdamW, torch.bfloat16, {"state_bits": 8}),
)


class Stored(nn.Module):
    """A model whose weights and gradients are stored in `dtype`, and whose arithmetic is float32.

    The modes then differ in storage alone, and run at one speed on processors with no bf16 arithmetic.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        for param in model.parameters():
            param.data = param.data.to(dtype)

    def forward(self, inputs: Tensor) -> Any:
        wide = {name: param.float() for name, param in self.model.named_parameters()}
        return torch.func.functional_call(self.model, wide, (inputs,))


def bytes_per_parameter(optimizer: torch.optim.Optimizer) -> float:
    """Weights, gradients and state."""
    held = sum(2 * p.nbytes + sum(t.nbytes for t in entry.values()) for p, entry in optimizer.state.items())
    return float(held / sum(param.numel() for param in optimizer.state))


def run(mode: Mode, seed: int, train: Examples, test: Examples) -> tuple[float, float, float]:
    """The test accuracy, the training loss and the bytes held for each parameter."""
    torch.manual_seed(seed)
    model = Stored(fashion.network(), mode.dtype)
    optimizer = mode.adamw(model.parameters(), lr=1e-3, **mode.options)
    schedule = LinearLR(optimizer, 1, 0, fashion.EPOCHS * fashion.steps_in_an_epoch(train))
    fashion.train_epochs(
        model, optimizer, schedule, train, torch.Generator().manual_seed(seed), fashion.EPOCHS
    )
    return test.score(model)[1], train.score(model)[0], bytes_per_parameter(optimizer)


def main() -> None:
    arguments = fashion.parse_arguments(__doc__)
    train, test = fashion.load(arguments.data)
    rows = []
    for mode in MODES:
        runs = [run(mode, seed, train, test) for seed in track(range(arguments.seeds), mode.name)]
        accuracies, losses, held = zip(*runs, strict=True)
        loss = sum(losses) / len(losses)
        rows.append(f"| {mode.name} | {held[0]:.2f} | {fashion.percent(accuracies)} | {loss:.4f} |")
    print(
        "| Mode | Bytes a parameter | Test accuracy, % | Training loss |\n|---|---|---|---|", *rows, sep="\n"
    )


if __name__ == "__main__":
    main()
