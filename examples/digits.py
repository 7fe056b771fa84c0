"""scikit-learn's 1,797 handwritten digits, and the small network that the demos train on them."""

import dataclasses
from collections.abc import Iterator

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn


@dataclasses.dataclass(frozen=True)
class Examples:
    inputs: Tensor
    labels: Tensor

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        count = len(self.labels)
        order = torch.arange(count) if shuffle is None else torch.randperm(count, generator=shuffle)
        for chosen in order.split(size):
            yield self.inputs[chosen], self.labels[chosen]

    @torch.no_grad()
    def score(self, model: nn.Module) -> tuple[float, float]:
        """The mean loss and the accuracy. It leaves the model in evaluation mode."""
        logits = model.eval()(self.inputs)
        accuracy = (logits.argmax(1) == self.labels).float().mean()
        return nn.functional.cross_entropy(logits, self.labels).item(), accuracy.item()


def load() -> tuple[Examples, Examples]:
    """A stratified 70/30 split into training and test examples."""
    inputs, labels = load_digits(return_X_y=True)
    train, test = train_test_split(range(len(labels)), test_size=0.3, stratify=labels, random_state=0)
    inputs, labels = torch.tensor(inputs / 16, dtype=torch.float32), torch.tensor(labels)
    return Examples(inputs[train], labels[train]), Examples(inputs[test], labels[test])


def network(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(64, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 10))
