"""Weights to step, and gradients that are new tensors at new addresses on every step, as in training."""

import collections
import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from benchmarks.shapes import Shape


@functools.cache
def _numbers(device: str) -> tuple[Tensor, Tensor]:
    """Weights and gradients that are exact in both 16-bit dtypes."""
    generator = torch.Generator().manual_seed(0)
    weights, grads = (
        torch.empty(2**20 + 7).uniform_(-scale, scale, generator=generator).bfloat16().half()
        for scale in (0.1, 0.01)
    )
    return weights.to(device), grads.to(device)


class Model:
    """The same weights and gradients each time, for tensors of these shapes."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        device: str,
        dtype: torch.dtype = torch.float32,
        *,
        channels_last: bool = False,
        transposed: bool = False,
    ) -> None:
        sizes = [torch.Size(shape).numel() for shape in shapes]

        def cut(numbers: Tensor) -> list[Tensor]:
            tensors = [
                numbers.repeat(size // len(numbers) + 1)[:size]
                .view(shape)
                .to(
                    dtype,
                    copy=True,
                    memory_format=torch.channels_last
                    if channels_last and len(shape) == 4
                    else torch.contiguous_format,
                )
                for size, shape in zip(sizes, shapes, strict=True)
            ]
            return [one.mT.contiguous().mT for one in tensors] if transposed else tensors

        weights, grads = _numbers(device)
        self.params = nn.ParameterList(cut(weights))
        self.weights: list[Tensor] = list(self.params)
        self._pools = cut(grads), cut(grads)
        self._turns: collections.Counter[str] = collections.Counter()
        self.backward()

    def backward(self, contender: str = "") -> None:
        """Have autograd adopt new gradients, in the memory that this contender did not see last."""
        self._turns[contender] += 1
        for weight in self.weights:
            weight.grad = None
        torch.autograd.backward([w.view_as(w) for w in self.weights], self._pools[self._turns[contender] % 2])

    def gradients(self) -> list[Tensor]:
        return self._pools[0]
