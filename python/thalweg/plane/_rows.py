"""Many checkpoints as the rows of one matrix, which is multiplied a block of columns at a time."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from thalweg._engine.tensors import working_dtype
from thalweg._progress import progress_bar
from thalweg._threads import in_order
from thalweg.checkpoints import Checkpoint, CheckpointError

_BLOCK = 1 << 20  # Elements, in float64, for each thread.
_LEAST_WIDTH = 1 << 12


def _reals(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)


@dataclasses.dataclass
class Rows:
    """Each checkpoint less the first, and then the directions, which are 0 in any tensor that they lack."""

    checkpoints: Sequence[Checkpoint]
    names: Sequence[str]
    directions: Sequence[Mapping[str, Tensor]] = ()
    progress: bool = False

    def __len__(self) -> int:
        return len(self.checkpoints) + len(self.directions)

    def gram(self) -> Tensor:
        total = torch.zeros(len(self), len(self), dtype=torch.float64, device="cpu")

        def products(name: str, _: int, block: Tensor) -> Tensor:
            if not (part := block @ block.T).diagonal().isfinite().all():
                label = self.checkpoints[int(block.isfinite().all(1).int().argmin())].label
                raise CheckpointError(f"{label}: tensor {name!r} holds a NaN or an infinity")
            return part

        self._each_block(products, total.add_)
        return total

    def mixed(self, shares: Tensor) -> list[dict[str, Tensor]]:
        """`shares` times the matrix, in float32 or wider."""
        entries = {name: self.checkpoints[0].entries[name] for name in self.names}
        results = [
            {
                name: torch.empty(e.shape, dtype=working_dtype(e.dtype), device="cpu")
                for name, e in entries.items()
            }
            for _ in shares
        ]

        def store(name: str, start: int, block: Tensor) -> Tensor:
            first = start * (1 + entries[name].dtype.is_complex)
            with torch.inference_mode():  # The caller's mode, whichever it is, does not reach this thread.
                for result, row in zip(results, shares @ block, strict=True):
                    _reals(result[name])[first : first + len(row)] = row
            return shares

        self._each_block(store, lambda _: None)
        return results

    def _each_block(
        self, use: Callable[[str, int, Tensor], Tensor], collect: Callable[[Tensor], object]
    ) -> None:
        width, own = max(_BLOCK // len(self), _LEAST_WIDTH), threading.local()
        sizes = {name: self.checkpoints[0].entries[name].numel for name in self.names}
        spans = [
            (name, at, min(at + width, size)) for name, size in sizes.items() for at in range(0, size, width)
        ]

        def work(span: tuple[str, int, int]) -> Tensor:
            if not hasattr(own, "room"):
                own.room = torch.empty((len(self) + 1, 2 * width), dtype=torch.float64, device="cpu")
            return use(*span[:2], self._block(*span, own.room))

        with (
            progress_bar("reading", len(spans), show=self.progress) as advance,
            contextlib.closing(in_order(work, spans)) as results,
        ):
            for result in results:
                collect(result)
                advance(1)

    def _block(self, name: str, start: int, stop: int, room: Tensor) -> Tensor:
        columns = (stop - start) * (1 + self.checkpoints[0].entries[name].dtype.is_complex)
        block = room.view(-1)[: len(self) * columns].view(len(self), columns)
        weights = block[: len(self.checkpoints)]
        for row, checkpoint in zip(weights, self.checkpoints, strict=True):
            row.copy_(_reals(checkpoint.read_range(name, start, stop, room[-1])))
        first = weights[0].clone()
        if not first.sum().isfinite():  # What is the same everywhere adds nothing, even a mask of infinities.
            same = ((weights == first) | (weights.isnan() & ~first.isnan().all())).all(0)
            weights[:, same], first[same] = 0, 0
        weights -= first
        for row, direction in zip(block[len(weights) :], self.directions, strict=True):
            row.copy_(_reals(direction[name].view(-1)[start:stop])) if name in direction else row.zero_()
        return block
