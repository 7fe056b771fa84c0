"""SWA and EMA."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from thalweg import _core
from thalweg.averaging._average import Average, Device
from thalweg.averaging._sawtooth import SawtoothLR

_DECAY = 0.999


class EMA(Average):
    """An exponential moving average of a model's weights.

    The first sample is copied, and each later one gets the share 1 - decay.

    Args:
        model: The whole model. Frozen parameters take no memory until they are trained.
        optimizer: The average is updated on each of its steps. With None, call `update()` after each step.
        decay: The average spans about 1 / (1 - decay) samples.
        warmup: Sample n uses min(decay, n / (n + 9)), so that the first weights are soon forgotten.
        sigma_rel: Use the power-function EMA of Karras et al. 2024 in place of `decay` and `warmup`. Its
            length is this share of the run so far, and can be changed afterwards from saved snapshots.
        buffers: By default batch norm's running statistics are averaged too. True averages all floating-point
            buffers, as timm does, and False none.
        start: Take no sample in this many steps. Skipped steps are not counted.
        every: Then take one in every so many steps.
        params: Average just these parameters, frozen or not.
        device: "cpu" keeps the average of a GPU model in pinned memory.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = thalweg.optim.AdamW(model.parameters())
        >>> ema = thalweg.EMA(model, optimizer, decay=0.999)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> with ema.applied():
        ...     outputs = model(torch.ones(4))
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        decay: float = _DECAY,
        *,
        warmup: bool = True,
        sigma_rel: float | None = None,
        buffers: bool | None = None,
        start: int = 0,
        every: int = 1,
        params: Iterable[Tensor] | None = None,
        device: Device = None,
    ) -> None:
        if sigma_rel is not None and decay != _DECAY:
            raise ValueError("decay and sigma_rel each set the average's length; give one of them")
        super().__init__(
            model,
            optimizer,
            decay=float(decay) if sigma_rel is None else None,
            warmup=bool(warmup) and sigma_rel is None,
            sigma_rel=None if sigma_rel is None else float(sigma_rel),
            start=start,
            every=every,
            params=params,
            buffers=buffers,
            device=device,
        )

    @property
    def decay(self) -> float | None:
        """It may be changed between steps. With `sigma_rel` it is None."""
        return self._sampling.decay

    @decay.setter
    def decay(self, value: float) -> None:
        if self._sigma_rel is not None:
            raise ValueError("this average's decay is set by sigma_rel")
        _core.check_sampling(float(value), self._sampling.start, self._sampling.every)
        self._sampling.decay = float(value)


class SWA(Average):
    """Stochastic weight averaging (Izmailov et al. 2018): the plain mean of a model's weights over time.

    Args:
        model: The whole model. Frozen parameters take no memory until they are trained.
        optimizer: The average is updated on its steps. With None, call `update()` after each step.
        start: Take no sample in this many steps. Skipped steps are not counted.
        every: Then take one in every so many steps.
        at: In place of `every`, sample at the low points of this `SawtoothLR`.
        buffers: By default batch norm's running statistics are averaged too, though `update_bn` is more
            exact. True averages all floating-point buffers, and False none.
        params: Average just these parameters, frozen or not.
        device: "cpu" keeps the average of a GPU model in pinned memory.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = thalweg.optim.SGD(model.parameters())
        >>> swa = thalweg.SWA(model, optimizer, start=4, every=2)
        >>> for _ in range(10):
        ...     model(torch.ones(4)).sum().backward()
        ...     optimizer.step()
        >>> swa.samples
        3
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        start: int = 0,
        every: int = 1,
        at: SawtoothLR | None = None,
        buffers: bool | None = None,
        params: Iterable[Tensor] | None = None,
        device: Device = None,
    ) -> None:
        if at is not None and not isinstance(at, SawtoothLR):
            raise TypeError(f"at is a {type(at).__name__}; it must be the SawtoothLR itself")
        if at is not None and every != 1:
            raise ValueError(f"every is {every}; with at= it must be 1, since the schedule chooses the steps")
        super().__init__(
            model, optimizer, start=start, every=every, at=at, params=params, buffers=buffers, device=device
        )
