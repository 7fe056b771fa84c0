"""Takes one step of the engine: for an optimizer, for its averages, or for an average alone."""

import dataclasses
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from thalweg import _core
from thalweg._norm import GlobalNorm
from thalweg._sampling import Sampling

Group = dict[str, Any]
Function = TypeVar("Function", bound=Callable[..., Any])


def not_compiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, which would spend seconds loading Dynamo when we are imported."""
    return cast(Function, torch._compile._disable_dynamo(function))


@dataclasses.dataclass(slots=True)
class Work:
    """A step, and the callbacks with which the engine settles what is rare."""

    describe: Callable[[Tensor], str]
    state: dict[Tensor, Any]
    averages: Sequence[Sampling]
    rule: str = ""
    groups: list[Group] = dataclasses.field(default_factory=list)
    conform: Any = None
    shard: Any = None
    hand_over: Any = None
    norm: GlobalNorm | None = None
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None


class Driver:
    """Holds the engine's scratch memory and the report of its steps. A copy keeps only the report."""

    def __init__(self, report: Tensor | None = None) -> None:
        self.report = (
            torch.tensor([0, math.nan], dtype=torch.float64, device="cpu") if report is None else report
        )
        """The steps skipped, and the last gradient norm."""
        self._stepper = _core.Stepper()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Driver"], tuple[Tensor]]:
        return Driver, (self.report,)

    def run(self, work: Work) -> None:
        with self._lock:
            try:
                self._run(work)
            finally:
                self._stepper.release()

    def _run(self, work: Work) -> None:
        handed_over, written, gpu, clips = self._stepper.prepare(
            work.rule, work.groups, work.state, work.averages, work
        )
        if handed_over:
            work.hand_over(handed_over)

        # What is decided once for the step lives on one device, a GPU if there is one, so that none waits.
        if gpu >= 0 and self.report.get_device() != gpu:
            self.report = self.report.to(torch.device("cuda", gpu))
        home = self.report.device
        for average in work.averages:
            average.counts = average.counts.to(home)
        parts, exchange = work.norm.plan(home) if clips and work.norm else (None, None)
        self._stepper.step(
            self.report,
            None if work.grad_scale is None else work.grad_scale.to(home, torch.float32),
            None if work.found_inf is None else work.found_inf.to(home, torch.float32),
            work.averages,
            parts,
            exchange,
        )
        torch.autograd.graph.increment_version(written)
