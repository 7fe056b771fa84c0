"""The numbers that a rule keeps for a whole group, such as Prodigy's `d`."""

from typing import Any

import torch
from torch import Tensor

from thalweg import _core

_SPARE_ROWS = 256


class Scalars:
    """The engine advances them on its own device, and the groups show them.

    There they are Python numbers. On a GPU they are views of its own, so that no step waits or allocates, and
    a replayed graph updates them. What is put in a group counts.
    """

    def __init__(self, names: list[str], *, shared: bool) -> None:
        self.names = names
        self._shared = shared
        self._numbers = torch.empty(0, dtype=torch.float64, device="cpu")
        self._rooms = [self._numbers]
        self._shown: list[list[Any]] = []

    def _in(self, groups: list[dict[str, Any]]) -> list[list[Any]]:
        return [
            [group.get(name, 0) for name in self.names] for group in (groups[:1] if self._shared else groups)
        ]

    def for_step(self, groups: list[dict[str, Any]], device: torch.device) -> Tensor:
        rows = self._in(groups)
        ids = [[list(map(id, row)) for row in each] for each in (rows, self._shown)]
        if ids[0] != ids[1] or self._numbers.device != device:
            padding = [0.0] * (_core.MAX_SCALARS - len(self.names))
            numbers = torch.tensor(
                [[*map(float, row), *padding] for row in rows], dtype=torch.float64, device="cpu"
            )
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("call opt.step() once before capturing a CUDA graph")
            # A captured graph has their address, so there is room for more groups, and none is ever freed.
            if self._rooms[-1].device != device or len(self._rooms[-1]) < len(rows):
                with torch.inference_mode(mode=False):
                    self._rooms.append(
                        numbers.new_zeros(len(rows) + _SPARE_ROWS, _core.MAX_SCALARS).to(device)
                    )
            self._numbers = self._rooms[-1][: len(rows)].copy_(numbers)
        return self._numbers

    def show(self, groups: list[dict[str, Any]]) -> None:
        on_gpu = self._numbers.is_cuda
        rows = [row.unbind() for row in self._numbers] if on_gpu else self._numbers.tolist()
        for index, group in enumerate(groups):
            row = dict(zip(self.names, rows[0 if self._shared else index], strict=False))
            group.update(row if on_gpu else as_numbers(row, self.names))
        self._shown = self._in(groups)


def as_numbers(group: dict[str, Any], names: list[str]) -> dict[str, float]:
    """Those of a group, as Python numbers."""
    return {name: (int if name == "k" else float)(group[name]) for name in names if name in group}
