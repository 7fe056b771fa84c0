"""safetensors files, read and written by byte range.

The format's own library checks the header. It cannot stream: its slices either read the whole tensor or stay
resident in a mapping, and it writes only from memory.
"""

import json
import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from thalweg.checkpoints.formats.byte_range import FileEntry, bytes_of, version_of
from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError, Entry

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_LENGTH = struct.Struct("<Q")


def read_safetensors(path: Path) -> Checkpoint:
    """Open a file, with its names as they are stored."""
    label, absolute = str(path), path.absolute()
    with path.open("rb") as file:
        version = version_of(file.fileno())
        try:
            safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{label}: is cut short or damaged ({error})") from error
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        header = json.loads(file.read(length))
    metadata = header.pop("__metadata__", None) or {}
    entries: dict[str, Entry] = {}
    for name, info in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if info["dtype"] not in DTYPES:
            raise CheckpointError(f"{label}: tensor {name!r} has the unsupported dtype {info['dtype']}")
        offset = _LENGTH.size + length + info["data_offsets"][0]
        entries[name] = FileEntry(
            label, DTYPES[info["dtype"]], tuple(info["shape"]), absolute, version, offset
        )
    # `safetensors.torch.save_model` notes each tied name that it drops, with the name that it keeps.
    implied = {
        name: entries[kept]
        for name, kept in metadata.items()
        if kept in entries and name not in entries and name != "format"
    }
    notes = {name: text for name, text in metadata.items() if name not in implied}
    return Checkpoint(label, entries | implied, implied=frozenset(implied), metadata=notes)


class Writer:
    """Creates a file with its header. The values then come in any order, and from any thread."""

    def __init__(
        self,
        path: Path,
        tensors: Mapping[str, tuple[torch.dtype, tuple[int, ...]]],
        metadata: Mapping[str, str],
    ) -> None:
        codes = {dtype: code for code, dtype in DTYPES.items()}
        header: dict[str, Any] = {"__metadata__": dict(metadata)}
        end = 0
        # Widest first, after a padded header, so that every tensor is aligned.
        for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):
            begin, end = end, end + math.prod(shape) * dtype.itemsize
            header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": (begin, end)}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(_LENGTH.pack(len(text)) + text)
        self._path = path
        self._offsets = {name: _LENGTH.size + len(text) + header[name]["data_offsets"][0] for name in tensors}

    def write(self, name: str, start: int, values: Tensor) -> None:
        """Store a tensor's elements from `start` on. `values` is flat, contiguous and of its dtype."""
        with self._path.open("r+b") as file:
            file.seek(self._offsets[name] + start * values.itemsize)
            file.write(bytes_of(values))
