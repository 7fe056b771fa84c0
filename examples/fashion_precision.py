"""AdamW on Fashion-MNIST with float32 weights, bf16 weights, and 8-bit state."""

import torch
from rich.progress import track
from torch.optim.lr_scheduler import LinearLR

from examples import fashion
from examples.digits import Examples
from examples.precision import MODES, Mode, Stored, bytes_per_parameter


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
