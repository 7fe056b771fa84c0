"""Fashion-MNIST (Xiao, Rasul and Vollgraf 2017), and the network that the experiments train on it."""

import argparse
import gzip
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from examples.digits import Examples

BATCH = 128
EPOCHS = 10


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="a folder with the four idx files, gzipped or not (default: Debian's dataset-fashion-mnist)",
    )
    parser.add_argument("--seeds", type=int, default=5)
    return parser.parse_args()


def _read(folder: Path, name: str, header: int) -> Tensor:
    plain, packed = folder / name, folder / f"{name}.gz"
    if not plain.is_file() and not packed.is_file():
        raise SystemExit(
            f"{packed} is missing: install dataset-fashion-mnist, or name its folder with --data"
        )
    content = plain.read_bytes() if plain.is_file() else gzip.decompress(packed.read_bytes())
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)


def load(folder: Path) -> tuple[Examples, Examples]:
    """The first 50,000 training images, and the 10,000 test images."""

    def part(prefix: str) -> Examples:
        images = _read(folder, f"{prefix}-images-idx3-ubyte", 16).view(-1, 784)
        return Examples(
            images[:50_000] / 255, _read(folder, f"{prefix}-labels-idx1-ubyte", 8)[:50_000].long()
        )

    return part("train"), part("t10k")


def network() -> nn.Sequential:
    def layer(inputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, 128), nn.BatchNorm1d(128), nn.ReLU()]

    return nn.Sequential(*layer(784), *layer(128), nn.Linear(128, 10))


def steps_in_an_epoch(train: Examples) -> int:
    return -(-len(train.labels) // BATCH)


def train_epochs(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    schedule: torch.optim.lr_scheduler.LRScheduler,
    train: Examples,
    shuffle: torch.Generator,
    epochs: int,
) -> None:
    model.train()
    for _ in range(epochs):
        for inputs, labels in train.batches(BATCH, shuffle):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            schedule.step()


def percent(accuracies: Sequence[float]) -> str:
    """The mean and the standard deviation over seeds."""
    deviation = statistics.stdev(accuracies) if len(accuracies) > 1 else 0
    return f"{100 * statistics.mean(accuracies):.2f} ± {100 * deviation:.2f}"
