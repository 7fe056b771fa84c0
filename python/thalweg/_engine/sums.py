"""The two kernels that averaging and the plane are built on."""

import zlib
from collections.abc import Sequence

from torch import Tensor

from thalweg import _core


class Combiner:
    """Holds the engine's scratch memory. Use one from one thread and one CUDA stream at a time.

    Tensors share a shape and a device, and may have any floating or complex dtype and any strides.
    A DTensor stands for its local shard.
    """

    def __init__(self) -> None:
        self._engine = _core.Engine()

    def __reduce__(self) -> tuple[type["Combiner"], tuple[()]]:
        return Combiner, ()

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
        self._engine.combine(inputs, coefficients, out, seed, first)
        return out

    def gram(self, origin: Tensor, points: Sequence[Tensor], sums: Tensor) -> None:
        """Add to the float64 `sums`, of three columns, as `Engine::gram` in engine.hpp describes."""
        self._engine.gram(origin, points, sums)
