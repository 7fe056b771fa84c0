"""What SWA and EMA share."""

import contextlib
import dataclasses
import functools
import operator
import secrets
import warnings
import weakref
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
from thalweg._interrupts import Undo, completely, undone_after
from thalweg._model import modules
from thalweg._model.batch_norm import report_to
from thalweg._model.modules import saved_buffers
from thalweg._model.roles import same_bits
from thalweg._model.swap import WeightSwap, copy_in_state_dicts
from thalweg._model.watch import Watch
from thalweg._model.wrappers import real_optimizer, unwrapped
from thalweg.averaging._export import exported, is_plain_to_export, still_shown
from thalweg.averaging._follow import Following
from thalweg.averaging._sawtooth import SawtoothLR
from thalweg.averaging._state import Foreign, SavedAverage, Statistics, counts_of, read_foreign
from thalweg.averaging._tracked import Tracked, has_stood_still

Device = torch.device | str | None

_new_runs: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
"""Averages of one model that start before the same step are of one run."""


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
        buffers: bool | None,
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
        inner = [] if optimizer is None else [real_optimizer(optimizer)]
        self._schedule = at
        self._position = -1  # The schedule's, at the last step.
        self._sampling = Accumulators(decay, start, every, on_cpu=device is not None, warmup=warmup)
        self._set_sigma_rel(sigma_rel)
        self._tracked = Tracked(self._model, params, self._sampling, buffers=buffers)
        self._statistics = Statistics()
        self._statistics_expire = False  # Another tool's last only until training goes on.
        self._stepper = Stepper()
        self._swap: WeightSwap | None = None
        self._start_run()
        self._start_following(inner, [])

    def _set_sigma_rel(self, sigma_rel: float | None) -> None:
        self._sampling.power = None if sigma_rel is None else _core.power_exponent(sigma_rel)
        self._sigma_rel = sigma_rel

    def _start_run(self) -> None:
        self._run: int | None = _new_runs.setdefault(self._model, secrets.randbits(48))

    def _start_following(
        self, followed: list[torch.optim.Optimizer], ignored: list[torch.optim.Optimizer]
    ) -> None:
        self._following = Following(self)
        self._following.ignored.update(ignored)
        for optimizer in followed:
            self._following.add(optimizer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_following": (self._following.followed, list(self._following.ignored))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_following(*state["_following"])

    @property
    def model(self) -> nn.Module:
        """The model that is averaged, without DDP's or `torch.compile`'s wrapper."""
        return self._model

    @property
    def is_applied(self) -> bool:
        """Whether the model holds the average now, inside `applied()`."""
        return self._swap is not None

    @property
    def samples(self) -> int:
        """How many samples the average holds. On a GPU, reading this waits for it."""
        return int(self._sampling.counts[1])

    def follow(self, optimizer: torch.optim.Optimizer) -> None:
        """Count this optimizer's steps too, as when it takes over from the first.

        Where two optimizers step in each iteration, follow the one that steps last and `ignore` the other.
        """
        self._following.add(real_optimizer(optimizer))

    def ignore(self, optimizer: torch.optim.Optimizer) -> None:
        """Let this optimizer step the model, and take no sample when it does."""
        self._following.remove(inner := real_optimizer(optimizer))
        self._following.ignored.add(inner)

    def detach(self) -> None:
        """Stop following any optimizer. The average stays as it is, and `update()` still adds to it."""
        for optimizer in self._following.followed:
            self._following.remove(optimizer)

    def reset(self) -> None:
        """Forget all samples and steps, to start a new average with the same options."""
        self._check_not_applied("reset the average")
        modules.assign(self._sampling.counts, counts_of(0, 0))
        self._position, self._statistics, self._following.has_stepped = -1, Statistics(), False
        self._tracked.restart()
        self._start_run()

    def update(self) -> None:
        """With no optimizer, count a step and sample it if it is due.

        With one, take an extra sample now, as before training. Right after a step that was sampled it does
        nothing, and after one that `start`, `every` or `at` left out it raises RuntimeError.
        """
        follows_a_step, self._following.has_stepped = self._following.has_stepped, False
        if not self._following.followed:
            self._sample(forced=False)
        elif not follows_a_step:
            self._sample(forced=True)
        elif not self._last_step_was_sampled():
            raise RuntimeError(
                "this average follows an optimizer, and its start, every or at has left out the last step, "
                "so update() would overrule those. Remove the call; or, to choose the samples yourself, "
                "make the average with no optimizer"
            )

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

    def copy_to_model(self) -> None:
        """Put the average into the model for good, as when training has ended."""
        pairs = self._values(with_old_statistics=False)
        modules.reshard(self._model)
        completely(
            functools.partial(
                modules.write_in_training_mode, self._model, pairs, modules.Modes(self._model).get()
            )
        )

    def _values(self, *, with_old_statistics: bool) -> list[tuple[Tensor, Tensor]]:
        """Each tensor of the model that the average replaces, with its local shard's values."""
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
        if with_old_statistics or self._statistics.samples == samples:
            buffers = saved_buffers(self._model)
            pairs += [
                (buffers[name], one) for name, one in self._statistics.buffers.items() if name in buffers
            ]
        return pairs

    def _swap_in(self, undo: Undo, *, exports: bool = False) -> None:
        pairs, on_cpu = self._values(with_old_statistics=exports), self._sampling.on_cpu
        params = [target for target, _ in pairs]
        if not exports:
            _guard_the_others(self._model, params, undo)
        undo.append(functools.partial(setattr, self, "_swap", None))
        self._swap = WeightSwap(self._model, params, undo, via_cpu=on_cpu)
        copy_in_state_dicts(self._model, params, undo, on_cpu=on_cpu)
        report_to(self._keep_statistics, undo)
        self._swap.write(pairs)

    def live_weights(self) -> dict[str, Tensor]:
        """By name, the model's own values of all that the average replaces, also inside `applied()`.

        They are not copies. Do not write to them.
        """
        own = {} if self._swap is None else self._swap.own_values()
        tensors = self._tracked.refresh() | saved_buffers(self._model)
        live = {
            name: tensors[name]
            for name in (*self._tracked.names, *self._statistics.buffers)
            if name in tensors
        }
        return {
            name: shards.placed_like(one, own[id(one)].to(one.device), one.shape)
            if id(one) in own
            else one.detach()
            for name, one in live.items()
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

    def model_state_dict(self, dtype: torch.dtype | None = None) -> dict[str, Any]:
        """Export the averaged model: a copy of its state dict, which `model.load_state_dict` loads strictly.

        Batch norm has the statistics that `update_bn` last gave it inside `applied()`. If there are none, it
        has the averaged ones, or with `buffers=False` the live model's.

        Args:
            dtype: That of its floating-point tensors. By default each has the model's. With
                `torch.float32`, a bf16 model's average is not rounded.

        Example:
            >>> model = torch.nn.Linear(4, 2)
            >>> ema = thalweg.EMA(model)
            >>> ema.update()
            >>> torch.save(ema.model_state_dict(), "ema.pt")
        """
        if (
            not self.is_applied
            and self._statistics.buffers
            and (since := self.samples - self._statistics.samples)
        ):
            warnings.warn(
                f"the average has taken {since} samples since update_bn gave it its statistics: run "
                "thalweg.update_bn(loader, model) inside applied() again",
                stacklevel=2,
            )
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(f"dtype is {dtype!r}; it must be a floating-point one, such as torch.float32")
        on_cpu = self._sampling.on_cpu
        if not self.is_applied and is_plain_to_export(self._wrapped):
            values = self._values(with_old_statistics=True)
            self._sampling.wait_for_gpus()
            return exported(self._wrapped, values, dtype, on_cpu=on_cpu)
        with contextlib.ExitStack() as swap:
            if not self.is_applied:
                swap.enter_context(undone_after(functools.partial(self._swap_in, exports=True)))
            if dtype is not None:
                self._sampling.wait_for_gpus()
                pairs = list(zip(self._sampling.params, self._sampling.accumulators, strict=True))
                return exported(self._wrapped, still_shown(pairs), dtype, on_cpu=on_cpu)
            params = self._model.parameters()
            with undone_after(functools.partial(copy_in_state_dicts, self._model, params, on_cpu=on_cpu)):
                return self._wrapped.state_dict()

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
        return SavedAverage(
            *options,
            self._position,
            sampling.counts,
            weights,
            frozen,
            self._statistics,
            None if self._sigma_rel is None else self._run,
        )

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
        buffers, option = saved_buffers(self._model), tracked.buffers
        try:
            tracked.choose_buffers(buffers.keys() & state.weights.keys())
            state.check_fits(tracked, buffers)
        except ValueError:
            tracked.set_buffers(option)
            raise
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
        self._run = state.run
        buffers = {name: one.to("cpu", copy=True) for name, one in state.statistics.buffers.items()}
        self._statistics, self._statistics_expire = Statistics(state.statistics.samples, buffers), False

    def _check_not_applied(self, action: str) -> None:
        if self.is_applied:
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
        _new_runs.pop(self._model, None)
        self._sampling.forced = forced
        self._sampling.due = forced or self._is_due()
        return self._sampling

    @not_compiled
    def _sample(
        self, *, forced: bool, skipped: Tensor | None = None, by: torch.optim.Optimizer | None = None
    ) -> None:
        # Our optimizers' state has the part of each 16-bit weight that the weight itself cannot hold.
        states = [one.state for one in (self._following.followed if by is None else [by]) if stepper_of(one)]
        state = (
            states[0] if len(states) == 1 else {key: value for one in states for key, value in one.items()}
        )
        with self._stepper.lock:
            Step(self._stepper, self._describe, state, [self._plan(forced=forced)], found_inf=skipped).end()

    def _describe(self, param: Tensor) -> str:
        return next(f"parameter '{name}'" for name, other in self._tracked.tensors.items() if other is param)


def _guard_the_others(model: nn.Module, swapped: list[Tensor], undo: Undo) -> None:
    """A frozen base is too large to copy, so a write to it can only be reported."""
    ids, watch = set(map(id, swapped)), Watch()
    others = {name: param for name, param in model.named_parameters() if id(param) not in ids}
    watch.changed(others)
    changed: list[str] = []

    def check() -> None:
        changed.extend(watch.changed(others))
        if changed:
            raise RuntimeError(
                f"'{changed[0]}' was changed inside applied(), as by merging an adapter, and is not "
                "restored, since it is not averaged. Reload it. To merge an average, call copy_to_model() "
                "first"
            )

    undo.append(check)
