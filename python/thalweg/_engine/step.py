"""Takes one step of the engine: for an optimizer, for its averages, or for an average alone."""

import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from thalweg import _core
from thalweg._engine import shards
from thalweg._engine.accumulators import Accumulators
from thalweg._engine.collectives import is_distributed
from thalweg._engine.norm import GlobalNorm
from thalweg._engine.scalars import Scalars
from thalweg._engine.shards import Place
from thalweg._engine.tensors import local, realign

Group = dict[str, Any]


class Follower(Protocol):
    """What an optimizer knows of an average."""

    def _before_step(self) -> Accumulators | None:
        """Its part in the step that is about to be taken."""


class Stepped(Protocol):
    """What a step asks of its optimizer."""

    _norm: GlobalNorm
    _scalars: Scalars | None

    def _conform(self, group: Group, param: Tensor) -> None: ...
    def _migrate(self, group: Group) -> None: ...
    def _migrate_blocks(self, param: Tensor) -> None: ...
    def _hand_over(self, pairs: list[tuple[Group, Tensor]]) -> None: ...


@dataclasses.dataclass(slots=True)
class Work:
    """One step. The engine reads the fields of `_Work` in _core.pyi."""

    describe: Callable[[Tensor], str]
    state: dict[Tensor, Any]
    averages: list[Accumulators]
    optimizer: Stepped | None = None
    rule: str = ""
    groups: list[Group] = dataclasses.field(default_factory=list)
    shards: dict[int, Place] = dataclasses.field(default_factory=dict)
    gradients: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None
    chosen: dict[int, Tensor] | None = None
    measures_norm: bool = False
    """Add the squares of the gradients to the optimizer's running norm."""
    is_first_piece: bool = True
    """Of a step that is taken as several."""
    only_decides: bool = False
    """Check everything and settle the clip and the skip, for later pieces that are `decided`."""
    decided: bool = False

    def repair(self, kind: _core.Repair, owner: Any, subject: Any) -> None:
        if kind is _core.Repair.average:
            owner.fit(subject)
            return
        if kind is _core.Repair.address:
            realign(subject)
            return
        assert self.optimizer is not None
        match kind:
            case _core.Repair.version:
                self.optimizer._migrate(owner)
            case _core.Repair.shard:
                norm = self.optimizer._norm
                self.shards[id(subject)] = shards.place_of(
                    subject, norm.part_of(subject), norm.mesh_of(subject)
                )
            case _core.Repair.gradient:
                self.gradients[id(subject)] = (
                    shards.shard_of(subject.grad, subject).resolve_conj().resolve_neg()
                )
            case _core.Repair.state:
                self.optimizer._conform(owner, subject)
            case _core.Repair.blocks if not (subject.is_cuda and torch.cuda.is_current_stream_capturing()):
                self.optimizer._migrate_blocks(subject)


@dataclasses.dataclass(slots=True)
class _Control:
    """See `_Control` in _core.pyi."""

    report: Tensor
    grad_scale: Tensor | None
    found_inf: Tensor | None
    averages: list[Accumulators]
    decided: bool
    advances_scalars: bool
    norm_parts: Tensor | None = None
    exchange: Callable[[], None] | None = None
    scalars: Tensor | None = None
    exchange_sums: Callable[[Tensor, int], None] | None = None
    outcome: Tensor | None = None


def _scalar_on(device: torch.device, value: Tensor | None) -> Tensor | None:
    """The engine reads any floating dtype, so a GradScaler's tensors need no copy."""
    return None if value is None else value.to(device, None if value.is_floating_point() else torch.float32)


class Driver:
    """Holds the engine and the report of its steps. A copy keeps only the report."""

    def __init__(self, report: Tensor | None = None) -> None:
        self.report = (
            torch.tensor([0, math.nan], dtype=torch.float64, device="cpu") if report is None else report
        )
        """The steps skipped, and the last gradient norm."""
        self._stepper = _core.Stepper()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Driver"], tuple[Tensor]]:
        return Driver, (self.report,)

    def run(self, work: Work) -> Tensor | None:
        """Work that `only_decides` gives its gradients' factor and its skip, unless there can be neither."""
        with self._lock:
            try:
                return self._run(work)
            except (_core.ParameterError, _core.StalledError) as error:
                message, param = error.args
                kind = ValueError if isinstance(error, ValueError) else RuntimeError
                raise kind(message if param is None else f"{work.describe(param)}: {message}") from None
            finally:
                self._stepper.release()

    def _prepare(self, work: Work) -> tuple[list[tuple[Group, Tensor]], list[Tensor], int, bool]:
        # Each round gets one kind of repair further, and a last one finds nothing to do.
        for _ in range(len(_core.Repair) + 1):
            repairs, handed_over, written, gpu, clips = self._stepper.prepare(work)
            if not repairs:
                return handed_over, written, gpu, clips
            for repair in repairs:
                work.repair(*repair)
        kind, owner, subject = repairs[0]
        param = owner.params[subject] if kind is _core.Repair.average else subject
        raise _core.ParameterError(f"its {kind.name} is not dense tensors on its own device", param)

    def _run(self, work: Work) -> Tensor | None:
        handed_over, written, gpu, clips = self._prepare(work)
        optimizer = work.optimizer
        if optimizer is not None and handed_over:
            optimizer._hand_over(handed_over)

        # What is decided once for the step lives on one device, a GPU if there is one, so that none waits.
        if not written and optimizer is not None:  # A rank with no gradient still joins the collectives.
            params = (param for group in work.groups for param in group["params"])
            gpu = next((param.get_device() for param in params if param.is_cuda), gpu)
        if gpu >= 0 and self.report.get_device() != gpu:
            self.report = self.report.to(torch.device("cuda", gpu))
        home = self.report.device
        for average in work.averages:
            average.counts = average.counts.to(home)
        control = _Control(
            self.report,
            _scalar_on(home, work.grad_scale),
            _scalar_on(home, work.found_inf),
            work.averages,
            work.decided,
            work.is_first_piece,
        )
        if optimizer is not None and not work.decided:
            if clips:
                control.norm_parts, control.exchange = optimizer._norm.plan(home)
            if work.measures_norm:
                control.norm_parts = optimizer._norm.room_for_more(home)
            if is_distributed():
                control.exchange_sums = optimizer._norm.exchange_sums
        if work.only_decides:
            control.outcome = torch.empty(2, dtype=torch.float64, device=home)
        scalars = None if optimizer is None else optimizer._scalars
        if scalars is not None:
            control.scalars = scalars.for_step(work.groups, home)
        self._stepper.step(control)
        if scalars is not None:
            scalars.show(work.groups)
        if not work.only_decides:
            torch.autograd.graph.increment_version(written)
        return control.outcome if clips or work.found_inf is not None else None

    def master_weights(self, param: Tensor, state: dict[Tensor, Any]) -> Tensor:
        """A parameter's shard with its remainder, in the working dtype: an average of one sample."""
        counts = torch.zeros(2, dtype=torch.float64, device=local(param).device)
        average = Accumulators(
            None, 0, 1, False, forced=True, params=[param], accumulators=[None], counts=counts
        )
        master = average.fit(0)
        self.run(Work(lambda _: f"a parameter of shape {tuple(param.shape)}", state, [average]))
        return master
