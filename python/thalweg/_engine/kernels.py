"""The engine's kernels other than the step."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from thalweg import _core
from thalweg._engine.tensors import local, working_dtype


class Kernels:
    """Holds the engine's scratch memory. Use one from one thread and one CUDA stream at a time.

    Tensors share a shape and a device, and may have any floating or complex dtype and any strides.
    A DTensor stands for its local shard.
    """

    def __init__(self) -> None:
        self.core = _core.Engine()

    def __reduce__(self) -> tuple[type["Kernels"], tuple[()]]:
        return Kernels, ()

    def combine(
        self,
        inputs: Sequence[Tensor],
        coefficients: Sequence[float],
        out: Tensor,
        *,
        dither: str | None = None,
        first: int = 0,
    ) -> Tensor:
        """Set `out` to the weighted sum, added in float64 and rounded once. It may be one of the inputs.

        With `dither`, the tensor's name, 16-bit inputs are mixed without bias, as `Engine::combine`
        describes. `first` is where these views start in the whole tensor. A caller who writes a model's
        tensor must then call `mark_written`.
        """
        seed = None if dither is None else zlib.crc32(dither.encode(errors="backslashreplace"))
        self.core.combine(inputs, coefficients, out, seed, first)
        return out

    def gram(self, origin: Tensor, points: Sequence[Tensor], sums: Tensor) -> None:
        """Add to the float64 `sums`, of three columns, as `Engine::gram` in engine.hpp describes."""
        self.core.gram(origin, points, sums)

    def master_weights(self, weight: Tensor, remainder: Tensor | None) -> Tensor:
        """A weight's local shard with its remainder, in the working dtype."""
        out = torch.empty_like(local(weight).detach(), dtype=working_dtype(weight.dtype))
        self.core.read_masters([weight], [remainder], [out])
        return out

    def gather(
        self, tensors: Sequence[Tensor], flat: Tensor, remainders: Sequence[Tensor | None] = ()
    ) -> Tensor:
        """Copy tensors of any shapes, one after another, into a flat one of their working dtype."""
        self.core.copy_flat(tensors, remainders, flat, True)
        return flat

    def scatter(self, flat: Tensor, tensors: Sequence[Tensor]) -> None:
        """The reverse, for tensors of its dtype."""
        self.core.copy_flat(tensors, (), flat, False)

    def fingerprint(self, tensor: Tensor) -> Tensor:
        """A sum over a whole local shard. Unlike its version, it shows a write through `.data`."""
        shard = local(tensor).detach()
        shard = shard.clone() if shard.data_ptr() % shard.itemsize else shard
        sums = shard.new_zeros((1, 3), dtype=torch.float64)
        self.gram(shard.new_ones(()).expand_as(shard), [shard], sums)
        return sums.view(torch.int64)[0, 0]  # So that a NaN equals itself.
