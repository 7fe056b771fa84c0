"""Files written by `torch.save`: a zip archive of one pickle, and of a record for each storage."""

import contextlib
import dataclasses
import functools
import io
import os
import struct
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import torch

from thalweg.checkpoints.formats.byte_range import FileEntry, version_of
from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError, Entry
from thalweg.checkpoints.formats.pickle_tree import load_tree
from thalweg.checkpoints.formats.state_dict import TensorEntry, read_state
from thalweg.checkpoints.formats.tensors import PickledModel, with_tensors

MAX_INFLATED_BYTES = 64 << 30
"""Compressed records are held in memory."""

RECORD_KEY = "thalweg.average"
"""Where an average says how it was made: in safetensors' metadata, or in a record of this name."""

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_DAMAGED = "is cut short or damaged, or is an archive that torch.save did not write"


class _Window(io.RawIOBase):
    """One stretch of a file, as a file."""

    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := offset + (0, self._at, self._length)[whence]) < 0:
            raise OSError("a seek to before the start")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self._at, 0)
        data = os.pread(self._file.fileno(), left if size < 0 else min(size, left), self._start + self._at)
        self._at += len(data)
        return data


class Archive:
    """Every offset comes from the zip's own directory, since any tool may have rewritten it.

    It may be only a `stretch` of the file: an offset and a length.
    """

    def __init__(self, path: Path, file: io.BufferedReader, stretch: tuple[int, int] | None = None) -> None:
        self._path, self._file, self._version = path, file, version_of(file.fileno())
        self._start = 0 if stretch is None else stretch[0]
        self._zip = zipfile.ZipFile(file if stretch is None else _Window(file, *stretch))
        for record in (record for record in self._zip.infolist() if record.CRC == 0):
            del record.CRC  # `set_crc32_options(False)` leaves zeros, and zipfile checks none that is absent.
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
        self.is_swapped = (
            self.read("byteorder").decode() if self.has("byteorder") else "little"
        ) != sys.byteorder
        self.mapping = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=path.stat().st_size)
        self.storage = functools.cache(self._storage)

    def has(self, name: str) -> bool:
        return f"{self._root}/{name}" in self._zip.NameToInfo

    def read(self, name: str) -> bytes:
        return self._zip.read(f"{self._root}/{name}")

    def open(self, name: str) -> IO[bytes]:
        return self._zip.open(f"{self._root}/{name}")

    def load(self) -> object:
        return with_tensors(load_tree(self.read("data.pkl"))[0], self.storage)

    def _storage(self, key: str, dtype: torch.dtype, size: int) -> torch.UntypedStorage:
        record = self._zip.getinfo(f"{self._root}/data/{key}")
        if record.file_size < size:
            raise ValueError("a record is too short")
        if size == 0:
            return torch.UntypedStorage(0)
        storage: torch.UntypedStorage
        if record.compress_type == zipfile.ZIP_STORED:
            self._file.seek(self._start + record.header_offset)
            magic, name_length, extra_length = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
            start = self._file.tell() + name_length + extra_length
            if magic != b"PK\x03\x04" or start + size > self.mapping.nbytes():
                raise ValueError("a record is not where the directory says")
            storage = self.mapping[start : start + size]
        else:
            storage = torch.frombuffer(bytearray(self._zip.read(record)), dtype=torch.uint8).untyped_storage()
        if self.is_swapped:
            storage = storage.clone()
            storage.byteswap(dtype)
        return storage

    def in_file(self, entry: Entry) -> Entry:
        """Mapped pages stay resident, so only the rare strided tensor is read through the mapping."""
        assert isinstance(entry, TensorEntry)
        tensor = entry.tensor
        offset = tensor.data_ptr() - self.mapping.data_ptr()
        is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        if not (is_plain and 0 <= offset < self.mapping.nbytes()):
            return dataclasses.replace(entry, owner=self.mapping)
        return FileEntry(entry.source, entry.dtype, entry.shape, self._path.absolute(), self._version, offset)


@contextlib.contextmanager
def damage_reported(path: Path, fault: str = _DAMAGED) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise CheckpointError(f"{path}: {fault}") from error


def read_torch_file(path: Path, key: str | None) -> Checkpoint:
    """Open a file, with its names as they are stored."""
    with path.open("rb") as file, damage_reported(path):
        archive = Archive(path, file)
        state = archive.load()
        metadata = {RECORD_KEY: archive.read(RECORD_KEY).decode()} if archive.has(RECORD_KEY) else {}
    places = [state]
    if isinstance(state, Mapping):
        places += state.values() if key is None else [state.get(key)]
    if any(isinstance(place, PickledModel) for place in places):
        raise CheckpointError(
            f"{path}: holds a whole pickled model, which only its own code can read; save its state_dict()"
        )
    checkpoint = read_state(state, str(path), key)
    in_file = functools.cache(archive.in_file)
    entries = {name: in_file(entry) for name, entry in checkpoint.entries.items()}
    return dataclasses.replace(checkpoint, entries=entries, metadata=metadata, archive=path)
