"""The C++ engine. Bad arguments raise ValueError before anything is written."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

BLOCK_SIZE: int
MAX_GRID: int
MAX_SCALARS: int
FORMAT: int
"""The version of what we add to PyTorch's state dict. Each group holds it, as `thalweg_format`."""

def version() -> str: ...
def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def set_instruction_set(name: str, /) -> None: ...
def cuda_info() -> tuple[str, str, list[tuple[str, int, str]]]:
    """NVRTC and the driver in words, and each GPU's name, compute capability and problem, if it has one."""

def check_group(rule: str, group: dict[str, Any], /) -> None: ...
def check_defaults(rule: str, group: dict[str, Any], /) -> None:
    """Like `check_group`, but a negative `lr` is refused too."""

def pinned_bytes(device: int, count: int, /) -> NDArray[np.uint8]:
    """Host memory that every GPU reaches. It is freed with the array."""

def check_sampling(decay: float | None, start: int, every: int) -> None: ...
def power_exponent(sigma_rel: float, /) -> float: ...
def post_hoc(snapshots: Sequence[tuple[float, float]], sigma_rel: float, /) -> tuple[list[float], float]:
    """See power_profile.hpp. A snapshot is its steps and its `sigma_rel`."""

def sawtooth(high: float, low: float, cycle: int, step: int, /) -> float: ...
def worth_quantizing(shape: Sequence[int], /) -> bool:
    """Whether `state_bits=8` applies to a parameter of this shape."""

def blocks(shape: Sequence[int], /) -> tuple[int, int]:
    """The shape of the scales of 8-bit state."""

class Kind(enum.Enum):
    plain = 0
    sharded = 1
    foreign = 2

def kind_of(cls: type[Any], /) -> Kind:
    """A DTensor is sharded. Any other subclass is plain if it leaves PyTorch's operations alone."""

# The table of state, which slot.hpp and format.hpp document.

class DType(enum.Enum):
    float64 = 0
    float32 = 1
    bfloat16 = 2
    float16 = 3
    int16 = 4
    int8 = 5
    uint8 = 6

class Format(enum.Enum):
    none = 0
    float64 = 1
    float32 = 2
    bfloat16 = 3
    signed8 = 4
    positive8 = 5
    scales = 6
    remainder16 = 7
    remainder8 = 8

class Role(enum.Enum):
    step = 0
    product = 1
    remainder = 2
    values = 3
    scales = 4
    summary = 5

class Extent(enum.Enum):
    element = 0
    block = 1
    tensor = 2
    row = 3
    column = 4
    sample = 5

class FormatTraits:
    dtype: DType
    suffix: str
    stochastic: bool
    blocked: bool

class Slot:
    name: str
    key: str
    role: Role
    extent: Extent
    slice: int
    format: Format
    initial: float
    needed: bool

def traits_of(form: Format, /) -> FormatTraits: ...
def slots(
    rule: str, group: dict[str, Any], cuda_index: int, weight: DType, quantized: bool, is_vector: bool, /
) -> list[Slot]: ...
def scalars_of(rule: str, /) -> list[str]: ...
def recode(
    source: Format,
    values: Tensor,
    scales: Tensor | None,
    target: Format,
    new_values: Tensor,
    new_scales: Tensor | None,
    /,
) -> None:
    """Copy state between formats, on the CPU."""

class Engine:
    def combine(
        self,
        inputs: Sequence[Tensor],
        coefficients: Sequence[float],
        out: Tensor,
        /,
        seed: int | None,
        first: int,
    ) -> None: ...
    def gram(self, origin: Tensor, points: Sequence[Tensor], sums: Tensor, /) -> None: ...
    def decode(self, form: Format, codes: Tensor, scales: Tensor, plain: Tensor, /) -> None: ...
    def encode(
        self,
        plain: Tensor,
        form: Format,
        codes: Tensor,
        scales: Tensor,
        /,
        step: Tensor,
        skip: Tensor | None,
        place: int,
        first: int,
        state: int,
    ) -> None:
        """See `Rounding` in engine.hpp. `place` is its `id`."""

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
    warmup: bool
    power: float | None

class _Work(Protocol):
    rule: str
    """For the groups that do not name another under "thalweg_rule"."""
    groups: list[dict[str, Any]]
    state: dict[Tensor, Any]
    @property
    def averages(self) -> Sequence[_Average]: ...
    shards: dict[int, tuple[Any, int, int, bool, bytes | None]]
    """By a DTensor's id: its spec, its norm part, its first element, and whether its state may be 8-bit.

    Last, unless it is replicated, come int64s: its mesh's number, its whole shape and its shard's offsets.
    """
    gradients: dict[int, Tensor]
    """By a parameter's id: a plain tensor to use in place of its gradient."""
    chosen: dict[int, Tensor] | None
    """By id, the only parameters to step."""

class _Control(Protocol):
    """See `Control` in engine.hpp. The tensors share one device."""

    report: Tensor
    grad_scale: Tensor | None
    found_inf: Tensor | None
    @property
    def averages(self) -> Sequence[_Average]: ...
    decided: bool
    """An earlier piece of the step has clipped and reported, so this does neither."""
    norm_parts: Tensor | None
    """With these the norm is measured, also where nothing is clipped."""
    exchange: Callable[[], None] | None
    scalars: Tensor | None
    advances_scalars: bool
    exchange_sums: Callable[[Tensor, int], None] | None
    outcome: Tensor | None

class Repair(enum.Enum):
    version = 0
    """With a group and None: it has state of another format."""
    shard = 1
    """With a group and a parameter, as are the next three: `shards` lacks it, or has an old spec."""
    gradient = 2
    """Its gradient is placed otherwise, pending, or lazily negated: put one in `gradients`."""
    state = 3
    """Its state is missing, or not as `slots` lists it."""
    blocks = 4
    """Its 8-bit state has been replaced, perhaps by blocks of an old version."""
    average = 5
    """With an average and an index: that accumulator does not suit its parameter."""
    address = 6
    """With anything and a parameter: it does not start at a multiple of its element's size."""

class ParameterError(ValueError):
    """Its arguments are a message and the parameter."""

class StalledError(RuntimeError):
    """Likewise, or None for the parameter."""

class Stepper:
    def prepare(
        self, work: _Work, /
    ) -> tuple[list[tuple[Repair, Any, Any]], list[tuple[dict[str, Any], Tensor]], list[Tensor], int, bool]:
        """Check and plan a step. If it returns any repairs, make them and call it again.

        The rest is the (group, parameter) pairs that the engine cannot serve, the tensors that it will write,
        the first CUDA device among them or -1, and whether it clips.
        """

    def step(self, control: _Control, /) -> None: ...
    def release(self) -> None:
        """Let go of all that `prepare` held."""
