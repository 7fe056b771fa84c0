"""SWA and EMA."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from thalweg import _core
from thalweg._engine import modules, shards
from thalweg._engine.accumulators import Accumulators
from thalweg._engine.loan import lent
from thalweg._engine.step import Driver, Work
from thalweg._engine.tensors import is_sharded, local, not_compiled
from thalweg._uninterrupted import uninterrupted
from thalweg.averaging import _follow
from thalweg.averaging._copied import copied_state_dicts
from thalweg.averaging._sawtooth import SawtoothLR
from thalweg.averaging._tracked import Tracked
from thalweg.optim._base import Optimizer

FORMAT = 1
"""The version of `state_dict()`."""

Device = torch.device | str | None


class Average:
    """A running average of a model's parameters, in float32 or wider. Buffers are not averaged.

    With a Thalweg optimizer it is updated in the step's own pass, with any other by a hook, and with none
    by `update()`. Step i is sampled if i > start and i - start is a multiple of `every`. Skipped steps are
    not counted. `params` chooses some of the model's parameters. `device="cpu"` keeps the average of a GPU
    model in pinned memory.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        *,
        decay: float | None,
        start: int,
        every: int,
        at: SawtoothLR | None,
        params: Iterable[Tensor] | None,
        device: Device,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
        if device is not None and torch.device(device).type != "cpu":
            raise ValueError(f"device is {device!r}; it must be 'cpu', or None to stay beside each parameter")
        _core.check_sampling(decay, operator.index(start), operator.index(every))
        self._model = modules.unwrapped(model)
        self._optimizer = None if optimizer is None else _follow.real_optimizer(optimizer)
        self._schedule = at
        self._position: int | None = None  # The schedule's, at the last step.
        self._sampling = Accumulators(decay, start, every, on_cpu=device is not None)
        self._tracked = Tracked(self._model, params, self._sampling)
        self._driver = Driver()
        self._is_applied = self._has_stepped = self._is_checked = False
        self._start_following()

    def _start_following(self) -> None:
        self._stop = None if self._optimizer is None else _follow.follow(self, self._optimizer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stop": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_following()

    @property
    def samples(self) -> int:
        """How many samples the average holds. On a GPU, reading this waits for it."""
        return int(self._sampling.counts[1])

    def detach(self) -> None:
        """Stop following the optimizer."""
        if self._stop is not None:
            self._stop()
        self._optimizer = self._stop = None

    def update(self) -> None:
        """With no optimizer, count a step and sample it if it is due.

        With one, take an extra sample now, unless the step just taken was sampled already.
        """
        follows_a_step, self._has_stepped = self._has_stepped, False
        if self._optimizer is None:
            self._sample(forced=False)
        elif not (follows_a_step and self._last_step_was_sampled()):
            self._sample(forced=True)

    def _last_step_was_sampled(self) -> bool:
        sampling = self._sampling
        since = int(sampling.counts[0]) - sampling.start
        return sampling.due and since > 0 and since % sampling.every == 0

    @uninterrupted
    def applied(self) -> Iterator[None]:
        """Let the model hold the average. On exit its parameters, buffers and modes are as they were."""
        self._check_not_applied("apply it again")
        if self.samples == 0:
            sampling = self._sampling
            raise RuntimeError(
                f"the average has no sample yet, after {int(sampling.counts[0])} steps with "
                f"start={sampling.start} and every={sampling.every}"
                + ("" if self._schedule is None else ", at the schedule's low points")
            )
        on_cpu = self._sampling.on_cpu
        pairs = [(param, self._sampling.fit(index)) for index, param in enumerate(self._tracked.refresh())]
        pairs = [(param, average) for param, average in pairs if not _has_stood_still(param, average)]
        params = [param for param, _ in pairs]
        with (
            lent(self._model, params, via_cpu=on_cpu) as loan,
            copied_state_dicts(self._model, params, on_cpu),
        ):
            self._is_applied = True
            try:
                loan.write(pairs)
                yield
            finally:
                self._is_applied = False

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values. As with a module's, the tensors are the live ones and not copies."""
        sampling = self._sampling
        weights = {}
        for index, (name, param) in enumerate(self._named_params().items()):
            shard = sampling.fit(index)
            weights[name] = shards.placed_like(param, shard, param.shape) if is_sharded(param) else shard
        sampling.wait_for_gpus()
        return {
            "thalweg_format": FORMAT,
            "decay": sampling.decay,
            "start": sampling.start,
            "every": sampling.every,
            "schedule_position": -1 if self._position is None else self._position,
            "counts": sampling.counts,
            "weights": weights,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in a saved average and its options. If they do not fit, raise ValueError and do nothing."""
        params = self._named_params()
        self._check_saved(state_dict, params)
        sampling = self._sampling
        sampling.wait_for_gpus()
        for index, name in enumerate(params):
            modules.assign(sampling.fit(index), local(state_dict["weights"][name]))
        modules.assign(sampling.counts, state_dict["counts"])
        sampling.decay, sampling.start, sampling.every = (
            state_dict[key] for key in ("decay", "start", "every")
        )
        self._position = state_dict["schedule_position"]

    def _check_saved(self, saved: Mapping[str, Any], params: dict[str, Tensor]) -> None:
        if saved.get("thalweg_format") != FORMAT:
            raise ValueError(
                f"this is not the state of an average in format {FORMAT}: "
                f"its 'thalweg_format' is {saved.get('thalweg_format')!r}"
            )
        if missing := {"decay", "start", "every", "schedule_position", "counts", "weights"} - saved.keys():
            raise ValueError(f"the saved average has no {sorted(missing)}")
        if (saved["decay"] is None) != (self._sampling.decay is None):
            raise ValueError(f"an {type(self).__name__} cannot load the state of the other kind of average")
        _core.check_sampling(saved["decay"], saved["start"], saved["every"])
        counts = saved["counts"]
        if counts.shape != (2,) or not all(0 <= count <= 2**53 for count in counts.tolist()):
            raise ValueError(
                f"the saved counts are {counts}; they must be the steps seen and the samples taken"
            )
        if odd := sorted(params.keys() ^ (saved["weights"].keys() - self._tracked.left_alone)):
            raise ValueError(
                f"{len(odd)} parameters are in only the model or the saved average, such as '{odd[0]}'"
            )
        for name, param in params.items():
            weights = saved["weights"][name]
            if weights.shape != param.shape:
                raise ValueError(
                    f"the saved '{name}' has shape {tuple(weights.shape)}, not {tuple(param.shape)}"
                )
            shards.check_placed_alike(f"the saved '{name}'", weights, param)

    def _named_params(self) -> dict[str, Tensor]:
        params = self._tracked.refresh()
        return dict(zip(self._tracked.names, params, strict=True))

    def _check_not_applied(self, action: str) -> None:
        if self._is_applied:
            raise RuntimeError(f"cannot {action} while the model holds the average: leave applied() first")

    def _is_due(self) -> bool:
        schedule = self._schedule
        if schedule is None:
            return True
        if self._sampling.params[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph cannot follow at=, which is read on the CPU: use start= and every="
            )
        stands_still, self._position = self._position == schedule.last_epoch, schedule.last_epoch
        # A schedule that stands at its low point is stepped by the epoch, or has passed the rate to another.
        return schedule.at_low_point and not (
            stands_still
            and float(schedule.optimizer.param_groups[0]["lr"]) != float(schedule.get_last_lr()[0])
        )

    def _plan(self, *, forced: bool) -> Accumulators:
        self._check_not_applied("take a sample" if forced else "step")
        params = self._tracked.refresh()
        if self._optimizer is not None and not forced:
            if not self._is_checked:
                _follow.check_shared(params, self._optimizer)
            self._has_stepped = self._is_checked = True
        self._sampling.forced = forced
        self._sampling.due = forced or self._is_due()
        return self._sampling

    def _before_step(self) -> Accumulators | None:
        """This average's part in the step that a Thalweg optimizer is about to take."""
        assert self._optimizer is not None
        if _follow.may_be_dummy_step(self._optimizer) and not _follow.has_gradient(self._optimizer):
            return None
        return self._plan(forced=False)

    @not_compiled
    def _sample(self, *, forced: bool, skipped: Tensor | None = None, by: object = None) -> None:
        # Our optimizers' state has the part of each 16-bit weight that the weight itself cannot hold.
        optimizer = self._optimizer if by is None else by
        state = optimizer.state if isinstance(optimizer, Optimizer) else {}
        self._driver.run(Work(self._describe, state, [self._plan(forced=forced)], found_inf=skipped))

    def _describe(self, param: Tensor) -> str:
        return next(f"parameter '{name}'" for name, other in self._named_params().items() if other is param)


def _has_stood_still(param: Tensor, average: Tensor) -> bool:
    """If so it is left alone. Its bits may be packed codes, and a NaN among those would not survive."""
    if param.requires_grad:
        return False
    weight = local(param).detach()
    return bool(((average.to(weight.device, weight.dtype) == weight) | weight.isnan()).all())


class SWA(Average):
    """Stochastic weight averaging (Izmailov et al. 2018): the mean of the samples.

    With `at`, a `SawtoothLR`, the samples are the steps after `start` that fall on its low points.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        start: int = 0,
        every: int = 1,
        at: SawtoothLR | None = None,
        params: Iterable[Tensor] | None = None,
        device: Device = None,
    ) -> None:
        if at is not None and not isinstance(at, SawtoothLR):
            raise TypeError(f"at is a {type(at).__name__}; it must be the SawtoothLR itself")
        if at is not None and every != 1:
            raise ValueError(f"every is {every}; with at= it must be 1, since the schedule chooses the steps")
        super().__init__(
            model, optimizer, decay=None, start=start, every=every, at=at, params=params, device=device
        )


class EMA(Average):
    """An exponential moving average: the first sample is copied, and each later one weighs 1 - decay."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        decay: float = 0.999,
        *,
        start: int = 0,
        every: int = 1,
        params: Iterable[Tensor] | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(
            model,
            optimizer,
            decay=float(decay),
            start=start,
            every=every,
            at=None,
            params=params,
            device=device,
        )

    @property
    def decay(self) -> float:
        """It may be changed between steps, for a warm-up."""
        assert self._sampling.decay is not None
        return self._sampling.decay

    @decay.setter
    def decay(self, value: float) -> None:
        _core.check_sampling(float(value), self._sampling.start, self._sampling.every)
        self._sampling.decay = float(value)
