"""What SWA and EMA share."""

import contextlib
import dataclasses
import functools
import operator
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from thalweg import _core
from thalweg._compat import not_compiled
from thalweg._engine import shards
from thalweg._engine.accumulators import Accumulators
from thalweg._engine.step import Step, Stepper, stepper_of
from thalweg._engine.tensors import is_capturing, local
from thalweg._interrupts import Undo, undone_after
from thalweg._model import modules
from thalweg._model.batch_norm import report_to
from thalweg._model.modules import saved_buffers
from thalweg._model.roles import same_bits
from thalweg._model.swap import WeightSwap, copy_in_state_dicts
from thalweg._model.wrappers import real_optimizer, unwrapped
from thalweg.averaging import _follow
from thalweg.averaging._frozen import has_stood_still
from thalweg.averaging._sawtooth import SawtoothLR
from thalweg.averaging._state import Foreign, SavedAverage, Statistics, counts_of, read_foreign
from thalweg.averaging._tracked import Tracked

Device = torch.device | str | None


class Average:
    """A running average of a model's weights, in float32 or wider. Make one with `EMA` or `SWA`.

    With a Thalweg optimizer it is updated inside the fused step, with any other by a hook, and with none by
    `update()`.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> isinstance(thalweg.EMA(model), thalweg.averaging.Average)
        True
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        *,
        start: int,
        every: int,
        params: Iterable[Tensor] | None,
        buffers: bool,
        device: Device,
        decay: float | None = None,
        warmup: bool = False,
        sigma_rel: float | None = None,
        at: SawtoothLR | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
        if device is not None and torch.device(device).type != "cpu":
            raise ValueError(f"device is {device!r}; it must be 'cpu', or None to stay beside each parameter")
        _core.check_sampling(decay, operator.index(start), operator.index(every))
        self._wrapped, self._model = model, unwrapped(model)
        self._optimizer = None if optimizer is None else real_optimizer(optimizer)
        self._schedule = at
        self._position = -1  # The schedule's, at the last step.
        self._sampling = Accumulators(decay, start, every, on_cpu=device is not None, warmup=warmup)
        self._set_sigma_rel(sigma_rel)
        self._tracked = Tracked(self._model, params, self._sampling, buffers=buffers)
        self._statistics = Statistics()
        self._statistics_expire = False  # Another tool's last only until training goes on.
        self._stepper = Stepper()
        self._swap: WeightSwap | None = None
        self._has_stepped = self._is_checked = False
        self._start_following()

    def _set_sigma_rel(self, sigma_rel: float | None) -> None:
        self._sampling.power = None if sigma_rel is None else _core.power_exponent(sigma_rel)
        self._sigma_rel = sigma_rel

    def _start_following(self) -> None:
        self._stop = _follow.follow(self, self._optimizer)

    def _follow(self, optimizer: torch.optim.Optimizer) -> None:
        """For a trainer, which may make its optimizer only when training starts."""
        self._stop()
        self._optimizer, self._is_checked = real_optimizer(optimizer), False
        self._start_following()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stop": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_following()

    @property
    def _is_applied(self) -> bool:
        return self._swap is not None

    @property
    def samples(self) -> int:
        """How many samples the average holds. On a GPU, reading this waits for it."""
        return int(self._sampling.counts[1])

    def detach(self) -> None:
        """Stop following the optimizer. The average stays as it is, and `update()` still adds to it."""
        self._stop()
        self._optimizer = None
        self._start_following()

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

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """Swap the average into the model, for a `with` block.

        On exit, also by an error or Ctrl-C, the model's parameters, buffers and modes are as they were.

        Example:
            >>> model = torch.nn.Linear(4, 2)
            >>> ema = thalweg.EMA(model)
            >>> ema.update()
            >>> with ema.applied():
            ...     outputs = model(torch.ones(4))
        """
        return undone_after(self._swap_in)

    def _swap_in(self, undo: Undo, *, with_old_statistics: bool = False) -> None:
        self._check_not_applied("apply it again")
        sampling, samples = self._sampling, self.samples
        if samples == 0:
            raise RuntimeError(
                f"the average has no sample yet, after {int(sampling.counts[0])} steps with "
                f"start={sampling.start} and every={sampling.every}"
                + ("" if self._schedule is None else ", at the schedule's low points")
            )
        pairs = [(param, sampling.fit(i)) for i, param in enumerate(self._tracked.averaged().values())]
        pairs = [(param, average) for param, average in pairs if not has_stood_still(param, average)]
        params = [param for param, _ in pairs]
        if with_old_statistics or self._statistics.samples == samples:
            buffers = saved_buffers(self._model)
            pairs += [
                (buffers[name], one) for name, one in self._statistics.buffers.items() if name in buffers
            ]
        undo.append(functools.partial(setattr, self, "_swap", None))
        self._swap = WeightSwap(self._model, params, undo, via_cpu=sampling.on_cpu)
        copy_in_state_dicts(self._model, params, undo, on_cpu=sampling.on_cpu)
        report_to(self._keep_statistics, undo)
        self._swap.write(pairs)

    def _displaced(self) -> dict[str, Tensor]:
        """Inside `applied()`, copies of the model's own values where the average may have put its own."""
        own = {} if self._swap is None else self._swap.own_values()
        tensors = self._tracked.tensors | saved_buffers(self._model)
        return {
            name: shards.placed_like(
                tensors[name], own[id(tensors[name])].to(tensors[name].device), tensors[name].shape
            )
            for name in (*self._tracked.names, *self._statistics.buffers)
            if id(tensors.get(name)) in own
        }

    def _keep_statistics(self, written: Iterable[Tensor]) -> None:
        ids, old = set(map(id, written)), self._statistics
        new = {
            name: one.to("cpu", copy=True)
            for name, one in saved_buffers(self._model).items()
            if id(one) in ids
        }
        if new:
            self._statistics_expire = False
            self._statistics = Statistics(
                self.samples, (old.buffers if old.samples == self.samples else {}) | new
            )

    def model_state_dict(self) -> dict[str, Any]:
        """Export the averaged model: a copy of its state dict, which `model.load_state_dict` loads strictly.

        Batch norm has the statistics that `update_bn` last gave it inside `applied()`. If there are none, it
        has the averaged ones with `buffers=True`, and otherwise the live model's.

        Example:
            >>> model = torch.nn.Linear(4, 2)
            >>> ema = thalweg.EMA(model)
            >>> ema.update()
            >>> torch.save(ema.model_state_dict(), "ema.pt")
        """
        if self._is_applied:
            params, on_cpu = self._model.parameters(), self._sampling.on_cpu
            with undone_after(functools.partial(copy_in_state_dicts, self._model, params, on_cpu=on_cpu)):
                return self._wrapped.state_dict()
        if self._statistics.buffers and (since := self.samples - self._statistics.samples):
            warnings.warn(
                f"the average has taken {since} samples since update_bn gave it its statistics: run "
                "thalweg.update_bn(loader, model) inside applied() again",
                stacklevel=2,
            )
        with undone_after(functools.partial(self._swap_in, with_old_statistics=True)):
            return self.model_state_dict()

    def start_from(self, weights: Foreign, samples: int | None = None) -> None:
        """Take over another tool's average, and go on from it with this one's options.

        Args:
            weights: An averaged model or its state dict, such as PyTorch's `AveragedModel`, timm's
                `ModelEmaV3` or diffusers' `EMAModel`; or tensors in the order of `model.parameters()`.
            samples: How many updates went into it. It is needed unless `weights` holds that count.

        Example:
            >>> model = torch.nn.Linear(4, 2)
            >>> old = torch.optim.swa_utils.AveragedModel(model)
            >>> old.update_parameters(model)
            >>> swa = thalweg.SWA(model)
            >>> swa.start_from(old)
            >>> swa.samples
            1
        """
        tensors = self._tracked.refresh()
        running = {name: one for name, one in saved_buffers(self._model).items() if ".running_" in f".{name}"}
        found, samples = read_foreign(weights, samples, self._model, tensors | running)
        statistics = {
            name: value
            for name in running.keys() - tensors.keys()
            if not same_bits((value := found.pop(name)).to(running[name]), running[name])
        }
        counts = counts_of(self._sampling.start + samples * self._sampling.every, samples)
        state = dataclasses.replace(
            self._state({}), weights=found, counts=counts, statistics=Statistics(samples, statistics)
        )
        self._load(dataclasses.replace(state, frozen=None))
        self._statistics_expire = True

    def state_dict(self) -> dict[str, Any]:
        """What is needed to resume. As with a module's, the tensors are the live ones and not copies."""
        weights = {
            name: shards.placed_like(param, self._sampling.fit(index), param.shape)
            for index, (name, param) in enumerate(self._tracked.averaged().items())
        }
        self._sampling.wait_for_gpus()
        return self._state(weights).to_dict()

    def _state(self, weights: dict[str, Tensor]) -> SavedAverage:
        sampling = self._sampling
        options = sampling.decay, sampling.warmup, self._sigma_rel, sampling.start, sampling.every
        frozen = tuple(self._tracked.frozen)
        return SavedAverage(*options, self._position, sampling.counts, weights, frozen, self._statistics)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in a saved average and its options. If they do not fit, raise ValueError and do nothing."""
        self._load(SavedAverage.from_dict(state_dict))

    def _load(self, state: SavedAverage) -> None:
        sampling, tracked = self._sampling, self._tracked
        self._check_not_applied("load the average")
        if (state.decay is None and state.sigma_rel is None) != (
            sampling.decay is None and sampling.power is None
        ):
            raise ValueError(f"an {type(self).__name__} cannot load the state of the other kind of average")
        state.check_fits(tracked, saved_buffers(self._model))
        needless = {
            name
            for name, param in tracked.tensors.items()
            if state.frozen is None and tracked.takes_all and isinstance(param, nn.Parameter)
            if name in state.weights and has_stood_still(param, state.weights[name])
        }
        sampling.wait_for_gpus()
        tracked.keep_only(state.weights.keys() - needless)
        for index, name in enumerate(tracked.names):
            modules.assign(sampling.fit(index), local(state.weights[name]))
        modules.assign(sampling.counts, state.counts)
        sampling.decay, sampling.warmup = state.decay, state.warmup
        sampling.start, sampling.every, self._position = state.start, state.every, state.position
        self._set_sigma_rel(state.sigma_rel)
        buffers = {name: one.to("cpu", copy=True) for name, one in state.statistics.buffers.items()}
        self._statistics, self._statistics_expire = Statistics(state.statistics.samples, buffers), False

    def _check_not_applied(self, action: str) -> None:
        if self._is_applied:
            raise RuntimeError(f"cannot {action} while the model holds the average: leave applied() first")

    def _is_due(self) -> bool:
        schedule = self._schedule
        if schedule is None:
            return True
        if is_capturing(next(iter(self._tracked.tensors.values()))):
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
        self._tracked.for_step()
        if self._statistics_expire:
            self._statistics, self._statistics_expire = Statistics(), False
        if self._optimizer is not None and not forced:
            if not self._is_checked:
                _follow.check_shared(self._tracked.tensors.values(), self._optimizer)
            self._has_stepped = self._is_checked = True
        self._sampling.forced = forced
        self._sampling.due = forced or self._is_due()
        return self._sampling

    def _before_any_step(self) -> None:
        self._tracked.wake()

    def part_in_step(self) -> Accumulators | None:
        """This average's part in the step that a Thalweg optimizer is about to take."""
        assert self._optimizer is not None
        if _follow.may_be_dummy_step(self._optimizer) and not _follow.has_gradient(self._optimizer):
            return None
        return self._plan(forced=False)

    @not_compiled
    def _sample(self, *, forced: bool, skipped: Tensor | None = None, by: Any = None) -> None:
        # Our optimizers' state has the part of each 16-bit weight that the weight itself cannot hold.
        optimizer = self._optimizer if by is None else by
        state = optimizer.state if optimizer is not None and stepper_of(optimizer) else {}
        with self._stepper.lock:
            Step(self._stepper, self._describe, state, [self._plan(forced=forced)], found_inf=skipped).end()

    def _describe(self, param: Tensor) -> str:
        return next(f"parameter '{name}'" for name, other in self._tracked.tensors.items() if other is param)
