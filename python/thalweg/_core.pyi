"""The C++ engine. Bad arguments raise ValueError before anything is written."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

BLOCK_SIZE: int
MAX_GRID: int

def version() -> str: ...
def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def set_instruction_set(name: str, /) -> None: ...
def cuda_architectures() -> str: ...
def cuda_device_count() -> int: ...
def check_group(rule: str, group: dict[str, Any], /) -> None: ...
def check_sampling(decay: float | None, start: int, every: int) -> None: ...
def sawtooth(high: float, low: float, cycle: int, step: int, /) -> float: ...
def narrows(shape: Sequence[int], /) -> bool:
    """Whether `state_bits=8` applies to a parameter of this shape."""

def blocks(shape: Sequence[int], /) -> tuple[int, int]:
    """The shape of the scales of 8-bit state."""

def layout(
    rule: str, group: dict[str, Any], cuda_index: int, weight_dtype: str, narrow: bool, /
) -> tuple[list[tuple[str, str | None, float]], str | None, str | None]:
    """States as (name, dtype or None if unused, initial value); the product's name; the remainder's dtype."""

def recode(
    source: Tensor, source_scales: Tensor | None, target: Tensor, target_scales: Tensor | None, seed: int
) -> None:
    """Copy state between formats, on the CPU. The dtypes tell the formats."""

class Engine:
    def combine(self, inputs: Sequence[Tensor], coefficients: Sequence[float], out: Tensor, /) -> None: ...
    def gram(self, origin: Tensor, points: Sequence[Tensor], sums: Tensor, /) -> None: ...

class Basis:
    """The plane's geometry, which basis.hpp documents. A position is [x, y, distance]."""

    def anchors(self) -> list[list[float]]: ...
    def coefficients(self, x: float, y: float, /) -> list[float]: ...

class Projector:
    def __init__(self, names: Sequence[str], /) -> None: ...
    def add(self, name: str, tensors: Sequence[Tensor], /) -> None:
        """Works on the calling thread alone, without the GIL."""

    def merge(self, other: Projector, /) -> None: ...
    def basis(self) -> Basis: ...
    def positions(self) -> list[list[float]]: ...

def grid_around(
    positions: Sequence[Sequence[float]], columns: int, rows: int, margin: float, /
) -> tuple[list[float], list[float]]: ...

class _Average(Protocol):
    params: list[Tensor]
    accumulators: list[Tensor | None]
    counts: Tensor
    decay: float | None
    start: int
    every: int
    due: bool
    forced: bool

    def fit(self, index: int, /) -> Tensor:
        """Make or convert an accumulator to suit its parameter."""

class _Host(Protocol):
    def describe(self, param: Tensor, /) -> str:
        """Name a parameter for an error."""

    def conform(self, group: dict[str, Any], param: Tensor, /) -> None:
        """Create a parameter's state, or bring it into the form that `layout` gives."""

    def shard(self, param: Any, grad: Any, /) -> tuple[Tensor, int, int, bool]:
        """For a DTensor: its local gradient, norm part, first element, and whether its state may narrow."""

class Stepper:
    def prepare(
        self,
        rule: str,
        groups: list[dict[str, Any]],
        state: dict[Tensor, Any],
        averages: Sequence[_Average],
        host: _Host,
        /,
    ) -> tuple[list[tuple[dict[str, Any], Tensor]], list[Tensor], int, bool]:
        """Check and plan a step.

        Returns the (group, parameter) pairs that the engine cannot serve, the tensors that it will write,
        the first CUDA device among them or -1, and whether it clips.
        """

    def step(
        self,
        report: Tensor,
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
        averages: Sequence[_Average],
        norm_parts: Tensor | None,
        exchange: Callable[[], None] | None,
    ) -> None:
        """Take the step. The tensors here share one device; see `Control` in engine.hpp."""

    def release(self) -> None:
        """Let go of all that `prepare` held."""
