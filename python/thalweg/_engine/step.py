"""One step of the engine: for an optimizer with its averages, or for an average alone."""

import collections
import dataclasses
import functools
import itertools
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from thalweg import _core
from thalweg._compat import span
from thalweg._engine import shards
from thalweg._engine.accumulators import Accumulators
from thalweg._engine.collectives import is_distributed
from thalweg._engine.kernels import Kernels
from thalweg._engine.norm import GlobalNorm, NormGroup
from thalweg._engine.offload import is_worth_offloading
from thalweg._engine.record import Recorder
from thalweg._engine.scalars import Scalars
from thalweg._engine.state import Group, ParamState
from thalweg._engine.tensors import is_sharded, realign

_FAULTS = _core.ParameterError, _core.StalledError
_SMALL = 1 << 16


class Rule(Protocol):
    """What a step needs of a group's rule. optim/_rule.py documents it."""

    name: str | None
    defaults: dict[str, Any]
    needs_whole_batches: ClassVar[bool]

    def initialize(
        self, group: Group, param: Tensor, states: dict[Tensor, ParamState], memory: "Memory"
    ) -> None: ...
    def fall_back(self, step: "Step", group: Group, params: list[Tensor]) -> Callable[[], None]: ...
    def batches(self, group: Group) -> Iterable[list[Tensor]]: ...
    def apply(self, step: "Step", group: Group, params: list[Tensor]) -> None: ...


class Follower(Protocol):
    def part_in_step(self, optimizer: torch.optim.Optimizer) -> Accumulators | None:
        """An average's part in the step that is about to be taken."""


class Unfinished(Protocol):
    step: "Step"

    def abandon(self, *, quietly: bool = False) -> None:
        """Give up the rest of a step, and say so if part of it has been taken."""


@dataclasses.dataclass(frozen=True)
class Memory:
    """Options of a whole optimizer. They are in no group, so that a checkpoint loads with or without them."""

    grad_bits: int = 32
    offload: str | None = None

    def __post_init__(self) -> None:
        if self.grad_bits not in (32, 8):
            raise ValueError(f"grad_bits is {self.grad_bits!r}; it must be 32 or 8")
        if self.offload not in (None, "state", "all"):
            raise ValueError(f"offload is {self.offload!r}; it must be None, 'state' or 'all'")

    @property
    def stores_gradients(self) -> bool:
        return self.grad_bits == 8 or self.offload == "all"

    def offloads(self, param: Tensor) -> bool:
        return self.offload is not None and is_worth_offloading(param)


class Stepper:
    """What an optimizer or an average keeps from one step to the next. A copy starts afresh."""

    def __init__(
        self, norm_group: NormGroup = None, report: Tensor | None = None, memory: Memory | None = None
    ) -> None:
        self.core, self.kernels, self.memory = _core.Stepper(), Kernels(), memory or Memory()
        self.lock = threading.RLock()
        self.report = (
            torch.tensor([0, math.nan], dtype=torch.float64, device="cpu") if report is None else report
        )
        """The steps skipped, and the last gradient norm."""
        self.norm = GlobalNorm(norm_group)
        self.shards: dict[int, shards.Place] = {}
        self.scalars: Scalars | None = None
        self.followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self.unfinished: Unfinished | None = None
        self.in_backward: Callable[[], None] | None = None
        """While parameters are stepped in backward, this takes the place of the optimizer's step."""
        self.names: dict[int, str] = {}
        """By id, those of parameters whose model has been seen."""
        self.recorder: Recorder | None = None
        self.has_warned_of_skip = False
        self.steps_in_backward = 0
        self.is_ahead = False
        """The step for the last backward pass is complete, although `step()` may yet be called for it."""
        self.needs_seed = True
        """Whether empty state means a first step. It does not for a rule that keeps none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, ()


def stepper_of(optimizer: object) -> Stepper | None:
    """None unless the optimizer is one of ours."""
    stepper = getattr(optimizer, "__dict__", {}).get("_stepper")
    return stepper if isinstance(stepper, Stepper) else None


def names_in(groups: list[Group], stepper: Stepper) -> dict[int, str]:
    given = (zip(map(id, group["params"]), group.get("param_names", ()), strict=False) for group in groups)
    return stepper.names | dict(itertools.chain.from_iterable(given))


@dataclasses.dataclass(slots=True)
class Control:
    """See `Control` in engine.hpp. The tensors share one device."""

    report: Tensor
    grad_scale: Tensor | None
    found_inf: Tensor | None
    averages: list[Accumulators]
    late_norm: bool
    norm_parts: Tensor | None = None
    exchange: Callable[[], None] | None = None
    scalars: Tensor | None = None
    exchange_sums: Callable[[Tensor, int], None] | None = None
    outcome: Tensor | None = None


@dataclasses.dataclass(eq=False)
class Step:
    """`end()` takes the whole step. To take it in pieces, first call `begin()`, and `apply()` for each.

    The caller holds the stepper's lock. Nothing is written until all that a call is given has been checked.
    """

    stepper: Stepper
    describe: Callable[[Tensor], str]
    state: dict[Tensor, ParamState]
    averages: list[Accumulators]
    groups: list[Group] = dataclasses.field(default_factory=list)
    rules: Sequence[Rule] = dataclasses.field(default_factory=list)
    """One for each group."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None
    grad_factor: Tensor | None = None
    """Once it has begun, for tensor code: what unscales and clips the gradients, if anything does."""
    skip: Tensor | None = None
    """Likewise, whether the step is skipped. On the CPU it is None unless so."""
    is_torn: bool = False
    """Tensor code has changed state that has no weights to match yet."""

    def __post_init__(self) -> None:
        self._core, self.shards = self.stepper.core, self.stepper.shards
        self._core.abandon()
        self.gradients: dict[int, Tensor] = {}
        """By a parameter's id, a plain tensor to use in place of its gradient."""
        self.fallen_back: set[int] = set()
        """The ids of the parameters that PyTorch has stepped."""
        self.squares: dict[int, Tensor] = {}
        if self.groups and (recorder := self.stepper.recorder) is not None:
            params = [param for group in self.groups for param in group["params"]]
            self.squares = recorder.start(params, names_in(self.groups, self.stepper), self.grad_scale)
        self._recorder = self.stepper.recorder if self.squares else None

    @property
    def has_begun(self) -> bool:
        return self._core.has_begun

    def stepped(self) -> list[Tensor]:
        return self._core.stepped()

    def begin(self) -> None:
        """Settle which averages take a sample. Gradients come later, and their norm is summed then."""
        for param in (param for group in self.groups for param in group["params"]):
            if is_sharded(param) and param.requires_grad:
                self.stepper.norm.part_of(param)
        try:
            self._begin(self._prepare(with_gradients=False), late_norm=True)
        except _FAULTS as error:
            raise self._named(error) from None
        finally:
            self._core.release()

    def apply(self, params: list[Tensor], updates: list[Tensor] | None = None, scale: float = 1) -> None:
        """Step these parameters now, by their gradients or by `scale` times tensor code's updates."""
        try:
            found = self._prepare(params, updates)
            torch.autograd.graph.increment_version(found.written)
            with span("thalweg.update"):
                self._core.apply(None if updates is None else scale)
        except _FAULTS as error:
            raise self._named(error) from None
        finally:
            self._core.release()
        if updates is None:
            self._run_tensor_code(found.waiting)
            for param in params if self.gradients else ():
                self.gradients.pop(id(param), None)

    def end(self) -> None:
        """Step all the other parameters that have gradients, and complete the averages."""
        try:
            self._end()
        except _FAULTS as error:
            raise self._named(error) from None
        finally:
            self._core.release()

    def abandon(self) -> None:
        """Leave the other parameters as they are. What was stepped stays in the averages, uncounted."""
        self._core.abandon()
        self._core.release()

    @functools.cached_property
    def batches(self) -> dict[int, tuple[int, list[Tensor]]]:
        """For each parameter of tensor code, by id: its group's number and its whole batch."""
        found: dict[int, tuple[int, list[Tensor]]] = {}
        for number, (group, rule) in enumerate(zip(self.groups, self.rules, strict=True)):
            for params in rule.batches(group):
                before = len(found)
                found.update(dict.fromkeys(map(id, params), (number, params)))
                if len(found) != before + len(params):
                    listed = collections.Counter(id(param) for one in self.groups for param in one["params"])
                    twice = next(param for param in params if listed[id(param)] > 1)
                    raise ValueError(f"{self.describe(twice)}: it is listed twice")
        return found

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """By a parameter's id, its index among all of them, which fixes its rounding noise."""
        params = (param for group in self.groups for param in group["params"])
        return {id(param): place for place, param in enumerate(params)}

    def _named(self, error: Exception) -> Exception:
        message, param = error.args
        kind = ValueError if isinstance(error, ValueError) else RuntimeError
        return kind(message if param is None else f"{self.describe(param)}: {message}")

    def _end(self) -> None:
        found = self._prepare()
        if found.waiting:
            self.batches  # noqa: B018  It may refuse.
            if not self.has_begun:
                self._begin(found, late_norm=False)
            stepped = set(map(id, self.stepped()))
            self._run_tensor_code([pair for pair in found.waiting if id(pair[1]) not in stepped])
            if found.written or self.averages:  # That code may have moved the tensors that are left.
                found = self._prepare()
        torch.autograd.graph.increment_version(found.written)
        with span("thalweg.update"):
            if self.has_begun:
                self._core.end()
            else:
                self._start(self._core.step, self._control(found, late_norm=False))
        if found.clips and not self.stepper.has_warned_of_skip and self.grad_scale is None:
            self._warn_of_skip()

    def _warn_of_skip(self) -> None:
        """Once. Under a GradScaler, overflows are routine."""
        if (place := self._core.bad_gradient()) is not None:
            self.stepper.has_warned_of_skip = True
            param = [param for group in self.groups for param in group["params"]][place]
            warnings.warn(
                f"a step was skipped, because the gradient of {self.describe(param)} holds an inf or a NaN. "
                "opt.skipped_steps counts such steps, and this warning is not repeated",
                stacklevel=2,
            )

    def _prepare(
        self,
        params: list[Tensor] | None = None,
        updates: list[Tensor] | None = None,
        with_gradients: bool = True,
    ) -> _core.Found:
        """Let the engine read all the parameters or some, and supply what it asks for until it is content."""
        for _ in range(4):  # A round each for gradients, state and averages, and a last that finds nothing.
            with span("thalweg.prepare"):
                if params is None:
                    found = self._core.prepare(self, with_gradients)
                else:
                    found = self._core.prepare_piece(self, params, updates)
            if found.is_ready:
                if self._recorder is not None:
                    self._recorder.note(found.written)
                if found.fallen_back:
                    self._fall_back(found.fallen_back)
                return found
            for _, param in found.without_gradient:
                self.gradients[id(param)] = shards.shard_of(param.grad, param).resolve_conj().resolve_neg()
            fresh: dict[tuple[Any, ...], ParamState] = {}
            for number, param in found.unconverted:
                if (kind := self._kind_if_fresh(number, param)) in fresh:
                    self.state[param] = {key: value.clone() for key, value in fresh[kind].items()}
                    continue
                self._initialize(number, param)
                if kind:
                    fresh[kind] = self.state.get(param, {})
            for number, index in found.unfit_averages:
                param = self.averages[number].params[index]
                realign(param)
                self.averages[number].fit(index)
        raise _core.ParameterError("its state or average is not dense tensors on its own device", param)

    def _kind_if_fresh(self, number: int, param: Tensor) -> tuple[Any, ...]:
        """Small parameters of one kind start with equal state, which is quicker to copy than to work out."""
        if (
            type(param) is not torch.nn.Parameter
            or self.state.get(param)
            or self.rules[number].name is None
            or self.stepper.memory.offload
            or param.numel() > _SMALL
            or param.data_ptr() % param.itemsize
        ):
            return ()
        return number, param.dtype, param.device, param.shape, param.stride()

    def _initialize(self, number: int, param: Tensor) -> None:
        realign(param)
        self.stepper.needs_seed = True
        try:
            if is_sharded(param):
                norm = self.stepper.norm
                self.shards[id(param)] = shards.place_of(param, norm.part_of(param), norm.mesh_of(param))
            self.rules[number].initialize(self.groups[number], param, self.state, self.stepper.memory)
        except ValueError as error:
            raise _core.ParameterError(str(error), param) from None

    def _fall_back(self, pairs: list[tuple[int, Tensor]]) -> None:
        by_group: dict[int, list[Tensor]] = {}
        for number, param in pairs:
            if id(param) not in self.fallen_back:
                by_group.setdefault(number, []).append(param)
        calls = [self.rules[n].fall_back(self, self.groups[n], params) for n, params in by_group.items()]
        self.fallen_back.update(id(param) for _, param in pairs)
        for call, params in zip(calls, by_group.values(), strict=True):
            call() if self._recorder is None else self._recorder.around(params, call)

    def _control(self, found: _core.Found, *, late_norm: bool) -> Control:
        """What is decided once for the step lives on one device: a GPU if there is one, so none waits."""
        stepper, gpu = self.stepper, found.gpu
        if not (found.written or found.waiting):  # A rank with no gradient still joins the collectives.
            params = (param for group in self.groups for param in group["params"])
            gpu = next((param.get_device() for param in params if param.is_cuda), gpu)
        if gpu >= 0 and stepper.report.get_device() != gpu:
            stepper.report = stepper.report.to(torch.device("cuda", gpu))
        home = stepper.report.device
        for average in self.averages:
            average.counts = average.counts.to(home)
        scale, found_inf = _scalar_on(home, self.grad_scale), _scalar_on(home, self.found_inf)
        control = Control(stepper.report, scale, found_inf, self.averages, late_norm)
        if found.clips or late_norm:
            control.norm_parts, control.exchange = stepper.norm.plan(home, clips=found.clips)
        if is_distributed():
            control.exchange_sums = stepper.norm.exchange_sums
        if stepper.scalars is not None:
            control.scalars = stepper.scalars.for_step(self.groups, home)
        return control

    def _start(self, call: Callable[[Control], None], control: Control) -> None:
        if (scalars := self.stepper.scalars) is None:
            call(control)
            return
        try:
            call(control)
            scalars.show(self.groups)
        except BaseException:  # Ctrl-C is raised as soon as the engine returns, with its work done.
            scalars.show(self.groups)
            raise

    def _begin(self, found: _core.Found, *, late_norm: bool) -> None:
        control = self._control(found, late_norm=late_norm)
        if found.clips or self.grad_scale is not None or self.found_inf is not None:
            control.outcome = control.report.new_empty(2)
            self.grad_factor, self.skip = control.outcome
        self._start(self._core.begin, control)
        if self.skip is not None and not self.skip.is_cuda and not self.skip:
            self.grad_factor, self.skip = None if self.grad_factor == 1 else self.grad_factor, None

    def _run_tensor_code(self, waiting: list[tuple[int, Tensor]]) -> None:
        is_skipped = self.skip is not None and not self.skip.is_cuda and bool(self.skip)
        if self._recorder is not None:
            self._recorder.note_gradients([param for _, param in waiting], is_skipped=is_skipped)
        if not waiting or is_skipped:
            return
        if self.is_torn:
            raise RuntimeError(
                "the last step was cut short while a rule was changing its state, so it cannot be finished: "
                "call zero_grad() on the optimizer to go on without the rest of it"
            )
        chosen: dict[int, tuple[int, list[Tensor]]] = {}
        for number, param in waiting:
            if (key := id(self.batches[id(param)][1])) not in chosen:
                chosen[key] = number, []
            chosen[key][1].append(param)
        for number, params in chosen.values():
            with span("thalweg.rule"), torch.no_grad(), torch.autocast(params[0].device.type, enabled=False):
                self.rules[number].apply(self, self.groups[number], params)


def _scalar_on(device: torch.device, value: Tensor | None) -> Tensor | None:
    """The engine reads any floating dtype, so a GradScaler's tensors need no copy."""
    return None if value is None else value.to(device, None if value.is_floating_point() else torch.float32)
