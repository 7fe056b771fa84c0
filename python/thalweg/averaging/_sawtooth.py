"""The cyclic learning rate of the SWA paper."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from thalweg import _core


class SawtoothLR(torch.optim.lr_scheduler.LRScheduler):
    """A rate that falls in a straight line to `low`, and then jumps back, every `cycle` scheduler steps.

    Step i, from 1, has the rate (1 - s) * high + s * low, where s = ((i - 1) % cycle + 1) / cycle
    (Izmailov et al. 2018). Step it once after each optimizer step.

    Args:
        optimizer: Any optimizer.
        high: The rate that each cycle falls from: a number, or a list with one for each group.
        low: The rate of each cycle's last step, likewise.
        cycle: The steps in a cycle.
        last_epoch: As for PyTorch's schedulers.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = thalweg.optim.SGD(model.parameters())
        >>> schedule = thalweg.SawtoothLR(optimizer, high=0.05, low=0.001, cycle=100)
        >>> swa = thalweg.SWA(model, optimizer, at=schedule)
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        high: float | Sequence[float],
        low: float | Sequence[float],
        cycle: int,
        last_epoch: int = -1,
    ) -> None:
        groups = len(optimizer.param_groups)
        self.high = _for_each_group("high", high, groups)
        self.low = _for_each_group("low", low, groups)
        self.cycle = operator.index(cycle)
        self._rates(1)  # Refuses a bad option before the optimizer is touched.
        super().__init__(optimizer, last_epoch)

    @property
    def at_low_point(self) -> bool:
        """Whether the rate that is now set is the last of its cycle."""
        # A scheduler that waits for its turn in a SequentialLR stands at -1.
        return self.last_epoch >= 0 and (self.last_epoch + 1) % self.cycle == 0

    def get_lr(self) -> list[float | Tensor]:
        return [*self._rates(max(self.last_epoch, 0) + 1)]

    def _rates(self, step: int) -> list[float]:
        return [
            _core.sawtooth(high, low, self.cycle, step) for high, low in zip(self.high, self.low, strict=True)
        ]


def _for_each_group(name: str, value: float | Sequence[float], groups: int) -> list[float]:
    values = list(value) if isinstance(value, Sequence) else [value] * groups
    if len(values) != groups:
        raise ValueError(f"{name} has {len(values)} values, but the optimizer has {groups} groups")
    return [float(one) for one in values]
