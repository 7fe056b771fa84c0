"""What every kind of checkpoint looks like once it is open."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor


class CheckpointError(ValueError):
    """A checkpoint cannot be read or does not fit the others. The message names it and the cause."""


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Entry(abc.ABC):
    """One stored tensor. `source` names the file, or the shard, that holds it."""

    source: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @abc.abstractmethod
    def read_into(self, start: int, out: Tensor) -> None:
        """Fill `out`, a flat, contiguous CPU tensor of this dtype, with the elements from `start` on."""


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """Named tensors that are read on demand. It holds no file open, and threads may share it."""

    label: str
    """What messages call it: the path, for a file."""
    entries: Mapping[str, Entry]
    """By name, without the prefixes of DDP and `torch.compile`. Tied names share one `Entry`."""
    implied: frozenset[str] = frozenset()
    """The names that are not stored, but known to be tied to one that is."""
    ignored: tuple[str, ...] = ()
    """The names of values among the weights that are not tensors."""
    key: str | None = None
    """Where in a nested file the weights were found."""
    folder: Path | None = None
    """The Hugging Face folder, if it is one."""
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The notes in a safetensors file's header."""

    @property
    def ties(self) -> list[tuple[str, ...]]:
        """Each group of two or more names that stand for one tensor."""
        groups: dict[Entry, list[str]] = {}
        for name, entry in self.entries.items():
            groups.setdefault(entry, []).append(name)
        return [tuple(names) for names in groups.values() if len(names) > 1]

    def read(self, name: str) -> Tensor:
        """A contiguous copy of a whole tensor, on the CPU."""
        entry = self.entries[name]
        return self.read_range(name, 0, entry.numel).view(entry.shape)

    def read_range(self, name: str, start: int, stop: int, buffer: Tensor | None = None) -> Tensor:
        """A flat CPU copy of elements `start` to `stop`, counted in row-major order, in the stored dtype.

        Given `buffer`, a flat, contiguous CPU tensor of any dtype, the result is a view of its first bytes.
        """
        entry = self.entries[name]
        if not 0 <= start <= stop <= entry.numel:
            raise IndexError(f"{name!r} has {entry.numel} elements; got the range {start} to {stop}")
        size = (stop - start) * entry.dtype.itemsize
        if buffer is None or size == 0:
            out = torch.empty(stop - start, dtype=entry.dtype, device="cpu")
        elif buffer.nbytes < size:
            raise ValueError(f"the buffer has {buffer.nbytes} bytes, and the range needs {size}")
        else:
            out = buffer.view(torch.uint8)[:size].view(entry.dtype)
        if size > 0:
            entry.read_into(start, out)
        return out
