"""Folders written by `torch.distributed.checkpoint`, read in one process and without joining their shards.

`.metadata` is a pickle that says where each chunk of each tensor lies. A chunk is a `torch.save` archive
inside one of the ranks' files, or a tensor in a safetensors file.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from thalweg.checkpoints.formats.byte_range import version_of
from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError, Entry
from thalweg.checkpoints.formats.folder import MAX_JSON_BYTES
from thalweg.checkpoints.formats.pickle_tree import Call, entries_of, load_tree
from thalweg.checkpoints.formats.safetensors import read_safetensors
from thalweg.checkpoints.formats.state_dict import TensorEntry, read_state
from thalweg.checkpoints.formats.tensors import numbers_in
from thalweg.checkpoints.formats.torch_file import Archive, damage_reported

_INDEX = ".metadata"
_OF_AN_AVERAGE = ("counts", "every", "start", "sigma_rel", "schedule_position")
"""Values that are read at once. All others stay on disk until they are asked for."""


def is_distributed(path: Path) -> bool:
    return path.is_dir() and ((path / _INDEX).is_file() or any(path.glob("*.distcp")))


@dataclasses.dataclass(frozen=True, slots=True)
class _Chunk:
    """A box within a tensor. Its row-major order is that of its elements in the whole."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    open: Callable[[], Entry]

    def count_before(self, place: int, shape: tuple[int, ...]) -> int:
        """How many of its elements come before this place in the whole."""
        count = 0
        for dim, (offset, size) in enumerate(zip(self.offsets, self.sizes, strict=True)):
            index, place = divmod(place, math.prod(shape[dim + 1 :]))
            count += min(max(index - offset, 0), size) * math.prod(self.sizes[dim + 1 :])
            if not offset <= index < offset + size:
                return count
        return count + place

    def place_of(self, own: Any, shape: tuple[int, ...]) -> Any:
        """Where one of its elements is in the whole. It may be a tensor of them."""
        place = 0
        for dim in reversed(range(len(shape))):
            place = place + (own % self.sizes[dim] + self.offsets[dim]) * math.prod(shape[dim + 1 :])
            own = own // self.sizes[dim]
        return place


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class _Sharded(Entry):
    name: str
    chunks: tuple[_Chunk, ...]

    def read_into(self, start: int, out: Tensor) -> None:
        filled = 0
        for chunk in self.chunks:
            first, stop = (chunk.count_before(place, self.shape) for place in (start, start + len(out)))
            if first == stop:
                continue
            entry = chunk.open()
            if (entry.dtype, entry.shape) != (self.dtype, chunk.sizes):
                raise CheckpointError(f"{entry.source}: its part of {self.name!r} is not what {_INDEX} says")
            low, high = (chunk.place_of(own, self.shape) - start for own in (first, stop - 1))
            if high - low == stop - 1 - first:
                entry.read_into(first, out[low : high + 1])
            else:
                entry.read_into(first, values := out.new_empty(stop - first))
                places = chunk.place_of(torch.arange(first, stop, device="cpu"), self.shape) - start
                out.view(torch.uint8).view(len(out), -1)[places] = values.view(torch.uint8).view(
                    len(values), -1
                )
            filled += stop - first
        if filled != len(out):
            raise CheckpointError(f"{self.source}: the shards of {self.name!r} overlap or leave a gap")


def _fields(value: Call) -> Mapping[str, Any]:
    return entries_of(value.state)


class _Folder:
    def __init__(self, folder: Path, index: Path, indexes: Sequence[Mapping[str, Any]]) -> None:
        self._folder, self._index = folder, index
        self._versions: dict[Path, tuple[int, ...]] = {}
        self._safetensors = functools.cache(read_safetensors)
        self._places = {}
        for key, place in (pair for one in indexes for pair in one["storage_data"].items()):
            offset = _fields(key).get("offset")
            self._places[_fields(key)["fqn"], None if offset is None else numbers_in(offset)] = _fields(place)

    def _find(self, name: str, offsets: tuple[int, ...] | None) -> tuple[Path, tuple[int, int]]:
        place = self._places[name, offsets]
        relative = PurePosixPath(place["relative_path"])
        if relative.is_absolute() or ".." in relative.parts:
            raise CheckpointError(f"{self._folder}: puts {name!r} outside itself, in {str(relative)!r}")
        if place.get("transform_descriptors"):
            raise CheckpointError(f"{self._folder}: is compressed or encrypted; save it with no extensions")
        path = self._folder.absolute() / relative
        if path not in self._versions:
            if not path.is_file():
                raise CheckpointError(f"{self._folder / relative}: this shard, with {name!r}, is missing")
            self._versions[path] = version_of(path)
        return path, (int(place["offset"]), int(place["length"]))

    def value(self, name: str) -> object:
        path, stretch = self._find(name, None)
        with path.open("rb") as file, damage_reported(path):
            return Archive(path, file, stretch).load()

    def tensor(self, name: str, parts: Sequence[Mapping[str, Any]]) -> Entry:
        fields = parts[0]
        shape, dtype = numbers_in(fields["size"]), vars(torch)[fields["properties"].state[0].name]
        chunks = {}
        for chunk in (_fields(chunk) for part in parts for chunk in part["chunks"]):
            offsets, sizes = numbers_in(chunk["offsets"]), numbers_in(chunk["sizes"])
            if 0 not in sizes:
                if not all(
                    0 <= at < at + n <= whole for at, n, whole in zip(offsets, sizes, shape, strict=True)
                ):
                    raise ValueError("a chunk lies outside its tensor")
                opened = functools.cache(functools.partial(self._open, name, *self._find(name, offsets)))
                chunks[offsets] = _Chunk(offsets, sizes, opened)
        return _Sharded(str(self._index), dtype, shape, name, tuple(chunks.values()))

    def _open(self, name: str, path: Path, stretch: tuple[int, int]) -> Entry:
        with path.open("rb") as file, damage_reported(path):
            if version_of(file.fileno()) != self._versions[path]:
                raise CheckpointError(f"{path}: changed while it was being read")
            if file.read(9)[8:] == b"{":
                return self._safetensors(path).entries[name]
            archive = Archive(path, file, stretch)
            tensor = archive.load()
            assert isinstance(tensor, Tensor)
            return archive.in_file(TensorEntry(str(path), tensor.dtype, tuple(tensor.shape), tensor))


def read_distributed(folder: Path, key: str | None) -> Checkpoint:
    """Open a folder, with its names as they are stored."""
    # With `use_collectives=False`, each rank writes an index of its own.
    paths = [folder / _INDEX] if (folder / _INDEX).is_file() else sorted(folder.glob(f"__*{_INDEX}"))
    if not paths:
        raise CheckpointError(
            f"{folder}: has no {_INDEX}, so its save did not finish or a copy left that out"
        )
    if sum(path.stat().st_size for path in paths) > MAX_JSON_BYTES:
        raise CheckpointError(f"{paths[0]}: may have up to {MAX_JSON_BYTES:,} bytes")
    path, texts = paths[0], [path.read_bytes() for path in paths]
    state: dict[Any, Any] = {}
    entries: dict[int, Entry] = {}
    with damage_reported(path, "is cut short or damaged, or torch.distributed.checkpoint did not write it"):
        indexes = [_fields(load_tree(text)[0]) for text in texts]
        files = _Folder(folder, path, indexes)
        nesting = {
            name: keys for one in indexes for name, keys in entries_of(one.get("planner_data")).items()
        }
        items: dict[str, list[Mapping[str, Any]]] = {}
        for name, item in (pair for one in indexes for pair in one["state_dict_metadata"].items()):
            items.setdefault(name, []).append(_fields(item))
        for name, parts in items.items():
            *parents, last = nesting.get(name, (name,))
            level = functools.reduce(lambda level, parent: level.setdefault(parent, {}), parents, state)
            if "chunks" not in parts[0]:
                level[last] = files.value(name) if last in _OF_AN_AVERAGE else None
                continue
            entry = files.tensor(name, parts)
            # One element stands for the tensor while the weights are looked for.
            level[last] = torch.empty((), dtype=entry.dtype, device="cpu").expand(entry.shape)
            if last in _OF_AN_AVERAGE and entry.shape == (2,):
                level[last] = level[last].clone()
                entry.read_into(0, level[last])
            entries[level[last].untyped_storage().data_ptr()] = entry
    # Lightning keeps all but the weights and the optimizers in this file.
    rest = folder / "meta.pt"
    checkpoint = read_state(
        state, str(folder), key or ("state_dict" if "state_dict" in state and rest.is_file() else None)
    )

    def real(entry: Entry) -> Entry:
        assert isinstance(entry, TensorEntry)
        return entries[entry.tensor.untyped_storage().data_ptr()]

    found = {name: real(entry) for name, entry in checkpoint.entries.items()}
    return dataclasses.replace(
        checkpoint, entries=found, archive=rest if rest.is_file() and checkpoint.key == "state_dict" else None
    )
