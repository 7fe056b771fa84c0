"""Files written by `torch.save`: a zip archive of one pickle, and of a record for each storage."""

import dataclasses
import functools
import io
import struct
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from thalweg.checkpoints._byte_range import FileEntry, version_of
from thalweg.checkpoints._checkpoint import Checkpoint, CheckpointError, Entry
from thalweg.checkpoints._state_dict import TensorEntry, read_state
from thalweg.checkpoints._unpickle import is_model, unpickle

MAX_INFLATED_BYTES = 64 << 30
"""Compressed records are held in memory."""

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_DAMAGED = "is cut short or damaged, or is an archive that torch.save did not write"


class _Archive:
    """Every offset comes from the zip's own directory, since any tool may have rewritten it."""

    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        self._file = file
        self._zip = zipfile.ZipFile(file)
        self._root = self._zip.namelist()[0].partition("/")[0]
        if self.has("constants.pkl"):
            raise CheckpointError(f"{path}: is a TorchScript program; save its state_dict()")
        inflated = sum(
            one.file_size for one in self._zip.infolist() if one.compress_type != zipfile.ZIP_STORED
        )
        if inflated > MAX_INFLATED_BYTES:
            raise CheckpointError(
                f"{path}: is compressed, and over the limit of {MAX_INFLATED_BYTES >> 30} GB for that"
            )
        self._is_swapped = (
            self.read("byteorder").decode() if self.has("byteorder") else "little"
        ) != sys.byteorder
        self.mapping = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=path.stat().st_size)
        self.storage = functools.cache(self._storage)

    def has(self, name: str) -> bool:
        return f"{self._root}/{name}" in self._zip.NameToInfo

    def read(self, name: str) -> bytes:
        return self._zip.read(f"{self._root}/{name}")

    def _storage(self, key: str, dtype: torch.dtype, size: int) -> torch.UntypedStorage:
        record = self._zip.getinfo(f"{self._root}/data/{key}")
        if record.file_size < size:
            raise ValueError("a record is too short")
        if size == 0:
            return torch.UntypedStorage(0)
        storage: torch.UntypedStorage
        if record.compress_type == zipfile.ZIP_STORED:
            self._file.seek(record.header_offset)
            magic, name_length, extra_length = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
            start = record.header_offset + _LOCAL_HEADER.size + name_length + extra_length
            if magic != b"PK\x03\x04" or start + size > self.mapping.nbytes():
                raise ValueError("a record is not where the directory says")
            storage = self.mapping[start : start + size]
        else:
            storage = torch.frombuffer(bytearray(self._zip.read(record)), dtype=torch.uint8).untyped_storage()
        if self._is_swapped:
            storage = storage.clone()
            storage.byteswap(dtype)
        return storage

    def offset_of(self, tensor: Tensor) -> int | None:
        """Where in the file its values lie, if they lie there just as they are."""
        offset = tensor.data_ptr() - self.mapping.data_ptr()
        is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        return offset if is_plain and 0 <= offset < self.mapping.nbytes() else None


def read_torch_file(path: Path, key: str | None) -> Checkpoint:
    """Open a file, with its names as they are stored."""
    with path.open("rb") as file:
        version = version_of(file.fileno())
        try:
            archive = _Archive(path, file)
            state = unpickle(archive.read("data.pkl"), archive.storage)
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise CheckpointError(f"{path}: {_DAMAGED}") from error
    places = [state]
    if isinstance(state, Mapping):
        places += state.values() if key is None else [state.get(key)]
    if any(map(is_model, places)):
        raise CheckpointError(
            f"{path}: holds a whole pickled model, which only its own code can read; save its state_dict()"
        )
    checkpoint = read_state(state, str(path), key)

    # Mapped pages stay resident, so only the rare strided tensor is read through the mapping.
    @functools.cache
    def in_file(entry: Entry) -> Entry:
        assert isinstance(entry, TensorEntry)
        if (offset := archive.offset_of(entry.tensor)) is None:
            return dataclasses.replace(entry, owner=archive.mapping)
        return FileEntry(entry.source, entry.dtype, entry.shape, path.absolute(), version, offset)

    return dataclasses.replace(
        checkpoint, entries={name: in_file(e) for name, e in checkpoint.entries.items()}
    )
