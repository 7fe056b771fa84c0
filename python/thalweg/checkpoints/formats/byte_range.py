"""Tensors that lie in one stretch of a file, and are read from it with no mapping to stay resident."""

import dataclasses
import os
from pathlib import Path

import torch
from torch import Tensor

from thalweg.checkpoints.formats.checkpoint import CheckpointError, Entry


def version_of(file: int | Path) -> tuple[int, ...]:
    status = os.stat(file)  # noqa: PTH116  It may be a descriptor.
    return status.st_ino, status.st_size, status.st_mtime_ns


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class FileEntry(Entry):
    path: Path
    version: tuple[int, ...]
    offset: int

    def read_into(self, start: int, out: Tensor) -> None:
        rest, offset = bytes_of(out), self.offset + start * self.dtype.itemsize
        # Opened for each read, since 50 checkpoints of 30 shards would pass the usual limit on open files.
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            while rest and (count := os.preadv(descriptor, [rest], offset)):
                rest, offset = rest[count:], offset + count
            if rest or version_of(descriptor) != self.version:
                raise CheckpointError(f"{self.source}: changed while it was being read")
        finally:
            os.close(descriptor)
