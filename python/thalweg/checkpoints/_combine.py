"""Combining stored tensors piece by piece, in memory that depends on neither their size nor their number."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from thalweg._engine.kernels import Kernels
from thalweg._model.roles import Role, same_bits
from thalweg._threads import BRIEF_ELEMENTS, in_order
from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError, Entry

PIECE = 1 << 19  # Elements. Long enough to hide Python's overhead, and near the size of a core's cache.
_GROUP = 4  # Inputs held at once. More are added to a float64 sum, which gives the same bits.
_WIDEST = 8  # Bytes of an element that safetensors can hold.


class NotFiniteError(CheckpointError):
    """An input has diverged."""


@dataclasses.dataclass(frozen=True)
class Column:
    """One tensor of the output, and what it is made from."""

    name: str
    entries: tuple[Entry, ...]
    coefficients: tuple[float, ...]
    role: Role
    wanted_dtype: torch.dtype | None = None
    seed_name: str = ""
    """One name for all those that are tied to it."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entries[0].shape

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {entry.dtype for entry in self.entries}

    @property
    def averaged(self) -> bool:
        return self.role in (Role.weight, Role.statistic)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The result's. By default, the narrowest that holds every input's."""
        own = reduce(torch.promote_types, self.dtypes) if self.averaged else self.entries[-1].dtype
        return self.wanted_dtype or own if own.is_floating_point and self.role is not Role.code else own

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def dither(self) -> str | None:
        """With equal coefficients, rounding to nearest favours no input."""
        return None if len(set(self.coefficients)) == 1 else self.seed_name


@dataclasses.dataclass
class Section:
    """One set of weights in the output."""

    template: Checkpoint
    columns: list[Column]
    aliases: dict[str, str]
    """For each tied name that has no column, the one that has."""
    metadata: dict[str, str]
    settings: dict[str, Any]
    """What must change in its configuration."""


T = TypeVar("T")
Write = Callable[[str, int, Tensor], None]


def combine_columns(columns: Sequence[Column], write: Write, advance: Callable[[float], None]) -> None:
    """Call `write(name, start, values)` for every piece, from several threads, and `advance(bytes)` after."""

    def use(column: Column, start: int, values: Tensor) -> int:
        write(column.name, start, values)
        return values.nbytes

    with contextlib.closing(each_piece(columns, use)) as sizes:
        for size in sizes:
            advance(size)


def each_piece(
    columns: Sequence[Column], use: Callable[[Column, int, Tensor], T]
) -> Generator[T, None, None]:
    """Yield, in order, what `use` makes of each piece. It runs in several threads. Close this when done."""
    local = threading.local()

    def work(piece: tuple[Column, int, int]) -> T:
        if not hasattr(local, "worker"):
            local.worker = _Worker()
        return use(*piece[:2], local.worker.piece(*piece))

    return in_order(work, _pieces(columns), lambda piece: piece[2] <= BRIEF_ELEMENTS)


def _pieces(columns: Sequence[Column]) -> Iterator[tuple[Column, int, int]]:
    for column in columns:
        numel = math.prod(column.shape)
        for start in range(0, numel, PIECE):
            yield column, start, min(PIECE, numel - start)


class _Buffer:
    def __init__(self, itemsize: int = _WIDEST) -> None:
        self._bytes = torch.empty(PIECE * itemsize, dtype=torch.uint8, device="cpu")
        self._view = self._bytes

    def view(self, dtype: torch.dtype, count: int) -> Tensor:
        if self._view.dtype != dtype or self._view.numel() != count:  # Most pieces are like the one before.
            self._view = self._bytes[: count * dtype.itemsize].view(dtype)
        return self._view

    def read(self, entry: Entry, start: int, count: int) -> Tensor:
        values = self.view(entry.dtype, count)
        entry.read_into(start, values)
        return values


class _Worker:
    """One thread's buffers. A piece that it returns lasts until it is asked for the next."""

    def __init__(self) -> None:
        self._kernels = Kernels()
        self._inputs = [_Buffer() for _ in range(_GROUP)]
        self._sum = _Buffer(torch.complex128.itemsize)
        self._out = _Buffer()

    def piece(self, column: Column, start: int, count: int) -> Tensor:
        if not column.averaged:
            return self._copy(column, start, count)
        out = self._combine(column, start, count)
        if not all(map(math.isfinite, torch.aminmax(_real(out)))) and not self._is_constant(
            column, start, out
        ):
            self._settle_non_finite(column, start, out)
        return out

    def _copy(self, column: Column, start: int, count: int) -> Tensor:
        *earlier, last = column.entries
        out = self._out.read(last, start, count)
        for entry in earlier if column.role is Role.code else ():
            values = self._inputs[0].read(entry, start, count)
            if not same_bits(values, out):
                raise CheckpointError(
                    f"{entry.source}: tensor {column.name!r} ({entry.dtype}) differs from that in "
                    f"{last.source} ({last.dtype}), and quantised weights cannot be averaged; "
                    "use the checkpoints from before quantisation"
                )
        return out.to(column.dtype)

    def _combine(self, column: Column, start: int, count: int) -> Tensor:
        dtype = column.dtype
        carried: list[Tensor] = []
        for first in range(0, len(column.entries), _GROUP):
            group = slice(first, first + _GROUP)
            entries = zip(self._inputs, column.entries[group], strict=False)
            inputs = [buffer.read(entry, start, count) for buffer, entry in entries]
            if group.stop >= len(column.entries):
                out = self._out.view(dtype, count)
            else:
                out = self._sum.view(torch.promote_types(dtype, torch.float64), count)
            coefficients = [1.0] * len(carried) + list(column.coefficients[group])
            self._kernels.combine(carried + inputs, coefficients, out, dither=column.dither, first=start)
            carried = [out]
        return carried[0]

    def _is_constant(self, column: Column, start: int, out: Tensor) -> bool:
        """Copy a piece that is the same in several inputs. Packed codes may look like NaN here and there."""
        first, *others = column.entries
        values = self._inputs[0].read(first, start, len(out))
        if not others or values.dtype != out.dtype or not 0 < values.isnan().sum() < len(out):
            return False
        if not all(same_bits(values, self._inputs[1].read(other, start, len(out))) for other in others):
            return False
        out.copy_(values)
        return True

    def _settle_non_finite(self, column: Column, start: int, out: Tensor) -> None:
        """Keep infinities on which all inputs agree, as in an attention mask. Otherwise name the cause."""
        result = _real(out)
        odd = ~result.isfinite()
        first = None
        for entry in column.entries:
            values = _real(self._inputs[0].read(entry, start, len(out)))[odd].double()
            first = values if first is None else first
            if values.isnan().any():
                raise NotFiniteError(f"{entry.source}: tensor {column.name!r} holds a NaN")
            for these, those, owner in ((values, first, entry), (first, values, column.entries[0])):
                if (these.isinf() & (these != those)).any():
                    raise NotFiniteError(f"{owner.source}: tensor {column.name!r} holds an infinity")
        assert first is not None
        if not first.isinf().all():
            raise CheckpointError(f"with these coefficients, tensor {column.name!r} overflows {out.dtype}")
        result[odd] = first.to(result.dtype)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
