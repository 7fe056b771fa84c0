"""The C++ engine. Bad arguments raise ValueError before anything is written."""

import enum
from collections.abc import Generator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from thalweg._engine.step import Control, Rule, Step

_T = TypeVar("_T")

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

def check_group(rule: Rule, group: dict[str, Any], /) -> None: ...
def check_defaults(rule: Rule, group: dict[str, Any], /) -> None:
    """Like `check_group`, but a negative `lr` is refused too."""

def pinned_bytes(device: int, count: int, /) -> NDArray[np.uint8]:
    """Host memory that every GPU reaches. It is freed with the array."""

def trim_heap() -> None:
    """Give freed memory back to the system. Copying tensors one by one leaves holes that glibc would keep."""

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
    gradient8 = 9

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

def traits_of(form: Format, /) -> FormatTraits: ...
def slots(
    rule: Rule, group: dict[str, Any], cuda_index: int, weight: DType, quantized: bool, is_vector: bool, /
) -> list[Slot]: ...
def scalars_of(rule: Rule, /) -> list[str]: ...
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
    def read_masters(
        self, weights: Sequence[Tensor], remainders: Sequence[Tensor | None], outs: Sequence[Tensor], /
    ) -> None: ...
    def copy_flat(
        self, tensors: Sequence[Tensor], remainders: Sequence[Tensor | None], flat: Tensor, gathers: bool, /
    ) -> None: ...
    def decode(self, form: Format, codes: Tensor, scales: Tensor, plain: Tensor, /) -> None: ...
    def encode(
        self,
        plain: Tensor,
        form: Format,
        codes: Tensor,
        scales: Tensor | None,
        /,
        step: Tensor,
        skip: Tensor | None,
        place: int,
        first: int,
        state: int = 0,
        write: int = 0,
        adds: bool = False,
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

class Block(Generic[_T]):
    """A context manager that runs a generator up to its `yield`, and on exit closes it."""

    def __init__(self, generator: Generator[_T], /) -> None: ...
    def __enter__(self) -> _T: ...
    def __exit__(self, *error: object) -> None: ...

class ParameterError(ValueError):
    """Its arguments are a message and the parameter."""

class StalledError(RuntimeError):
    """Likewise, or None for the parameter."""

class Found:
    """What `prepare` has found. A parameter comes after its group's number."""

    is_ready: bool
    """If not, see to the next three lists, and prepare again."""
    without_gradient: list[tuple[int, Tensor]]
    """The gradient is placed otherwise, pending, or lazily negated: put one in `Step.gradients`."""
    unconverted: list[tuple[int, Tensor]]
    """The weight or its state is new, or has another form or place than when it was last converted."""
    unfit_averages: list[tuple[int, int]]
    """An average's number and an index: that accumulator does not suit its weight, or that is not aligned."""
    fallen_back: list[tuple[int, Tensor]]
    """The engine cannot address these."""
    waiting: list[tuple[int, Tensor]]
    """These need an update from tensor code."""
    written: list[Tensor]
    gpu: int
    """The first CUDA device among the parameters, or -1."""
    clips: bool

class Stepper:
    """`Engine` in engine.hpp, over a step's groups. Each call acts on what was last prepared."""

    has_begun: bool

    def prepare(self, step: Step, with_gradients: bool, /) -> Found: ...
    def prepare_piece(self, step: Step, params: list[Tensor], updates: list[Tensor] | None, /) -> Found: ...
    def step(self, control: Control, /) -> None: ...
    def begin(self, control: Control, /) -> None: ...
    def apply(self, update_scale: float | None, /) -> None:
        """With a scale, it commits the piece's updates."""

    def end(self) -> None: ...
    def abandon(self) -> None: ...
    def bad_gradient(self) -> int | None:
        """See `Engine::bad_gradient`. It is an index among all the optimizer's parameters."""
    def stepped(self) -> list[Tensor]: ...
    def release(self) -> None:
        """Let go of all that `prepare` held."""
