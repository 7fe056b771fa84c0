"""What every kind of checkpoint looks like once it is open."""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from thalweg._model.roles import same_bits


class CheckpointError(ValueError):
    """A checkpoint cannot be read or does not fit the others. The message names it and the cause.

    Example:
        >>> thalweg.checkpoints.open_checkpoint("absent.pt")
        Traceback (most recent call last):
        thalweg.checkpoints.formats.checkpoint.CheckpointError: absent.pt: No such file or directory
    """


@dataclasses.dataclass(frozen=True)
class Part:
    """One set of weights in a Hugging Face folder. Equal parts of two folders play the same role."""

    place: Path
    """The subfolder, as a relative path."""
    stem: str
    """`model`, `diffusion_pytorch_model` or `adapter_model`."""
    variant: str | None
    file: Path = dataclasses.field(compare=False)
    """What its library loads: the weights, or the index of their shards."""

    @property
    def is_adapter(self) -> bool:
        return self.stem == "adapter_model"

    @property
    def config_name(self) -> str:
        return "adapter_config.json" if self.is_adapter else "config.json"

    def __str__(self) -> str:
        return str(self.place / self.file.name)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Entry(abc.ABC):
    """One tensor of a `Checkpoint`, which has not been read.

    Attributes:
        source: The file, or the shard, that holds it.
        dtype: As it is stored.
        shape: That of the whole tensor.

    Example:
        >>> thalweg.checkpoints.wrap_state_dict({"weight": torch.ones(2, 3)}).entries["weight"].numel
        6
    """

    source: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @abc.abstractmethod
    def read_into(self, start: int, out: Tensor) -> None:
        """Fill `out`, a flat, contiguous CPU tensor of this dtype, with the elements from `start` on."""


class Snapshot(NamedTuple):
    """What the state of an EMA with `sigma_rel` says of itself. Its start and its run may be unknown."""

    steps: float
    sigma_rel: float
    start: int | None
    run: int | None


def all_equal(entries: Sequence[Entry]) -> bool:
    """Bit for bit. Most tensors that differ do so at once, so it starts with a short read."""
    first, *others = dict.fromkeys(entries)
    if any((other.dtype, other.shape) != (first.dtype, first.shape) for other in others):
        return False
    start = 0
    while others and start < first.numel:
        count = min(first.numel - start, 1 << 16 if start else 256)
        ours, theirs = torch.empty((2, count), dtype=first.dtype, device="cpu")
        first.read_into(start, ours)
        for other in others:
            other.read_into(start, theirs)
            if not same_bits(ours, theirs):
                return False
        start += count
    return True


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """Named tensors that are read on demand, from `open_checkpoint` or `wrap_state_dict`.

    It holds no file open, and threads may share it.

    Attributes:
        label: What messages call it: the path, for a file.
        entries: Each tensor's `Entry`, by name.
        metadata: The notes in a safetensors file's header, and an average's record.

    Example:
        >>> checkpoint = thalweg.checkpoints.wrap_state_dict({"weight": torch.arange(6).view(2, 3)})
        >>> checkpoint.read_range("weight", 2, 4)
        tensor([2, 3])
    """

    label: str
    entries: Mapping[str, Entry]
    """By name, without the prefixes of DDP and `torch.compile`. Tied names share one `Entry`."""
    implied: frozenset[str] = frozenset()
    """The names that are not stored, but known to be tied to one that is."""
    ignored: tuple[str, ...] = ()
    """The names of values among the weights that are not tensors."""
    left_out: tuple[str, ...] = ()
    """The tensors that lie beside the weights in the file, or that matching it with others has dropped."""
    borrowed: frozenset[str] = frozenset()
    """The names that it lacks, such as a head's. Their entries are from one that it was matched with."""
    key: str | None = None
    """Where in a nested file the weights were found."""
    folder: Path | None = None
    """The Hugging Face folder, if it is one."""
    part: Part | None = None
    """Which of a folder's sets of weights it is. A file that lies in such a folder has one too."""
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    siblings: tuple[str, ...] = ()
    """The keys of the other sets of weights in its file."""
    lists: tuple[str, ...] = ()
    """The keys of the lists of tensors in its file. Having no names, those cannot be matched."""
    archive: Path | None = None
    """The `torch.save` file that holds the weights or, beside a distributed checkpoint, all else."""
    snapshot: Snapshot | None = None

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
