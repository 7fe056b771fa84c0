"""What `thalweg plane --eval` needs to know about a model. Copy this file, and change its three functions.

After `python -m examples.plane_demo`:

    thalweg plane out/snapshot-{1,2,3}.pt out/average.pt --eval examples/my_eval.py -o out/mine.html
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from examples import digits

TRAIN, TEST = digits.load()


def build_model() -> nn.Module:
    """The network, on the device to measure it on. Its weights do not matter."""
    return digits.network(128)


def measure(model: nn.Module) -> dict[str, float]:
    """Any named numbers. The model comes in evaluation mode, with its batch norm recomputed."""
    return {"training loss": TRAIN.score(model)[0], "test error (%)": 100 * (1 - TEST.score(model)[1])}


def bn_loader() -> Iterable[tuple[Tensor, Tensor]]:
    """Training batches, for a model with batch norm.

    For batches that do not start with the model's input, also define `bn_forward(model, batch)`.
    """
    return TRAIN.batches(128, shuffle=torch.Generator().manual_seed(0))
