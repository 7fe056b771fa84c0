"""Writes an average as a `torch.save` file, a piece at a time.

It is a copy of one input's file with other weights, so whatever loads that input loads it too.
"""

import contextlib
import math
import shutil
import struct
import sys
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from thalweg.checkpoints._combine import Column, Section, each_piece
from thalweg.checkpoints.formats.byte_range import bytes_of
from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError
from thalweg.checkpoints.formats.distributed import read_distributed
from thalweg.checkpoints.formats.names import names_in_model
from thalweg.checkpoints.formats.pickle_tree import Name, Stored, dump_tree, entries_of, load_tree
from thalweg.checkpoints.formats.tensors import STORAGES
from thalweg.checkpoints.formats.torch_file import RECORD_KEY, Archive, damage_reported, read_torch_file

_ALIGNMENT = 64
_STORAGE_NAMES = {dtype: name for name, dtype in STORAGES.items() if name != "Untyped"}


def write_torch_file(
    path: Path, sections: Sequence[Section], sigma_rel: float | None, advance: Callable[[float], None]
) -> None:
    """The sections' templates share an archive. With none, the file is a bare state dict."""
    template, record = sections[0].template, sections[0].metadata[RECORD_KEY]
    columns = [column for section in sections for column in section.columns]
    with contextlib.ExitStack() as stack:
        tree: Any = {}
        protocol, source = 2, None
        if (original := template.archive) is not None:
            file = stack.enter_context(original.open("rb"))
            with damage_reported(original):
                source = Archive(original, file)
                tree, protocol = load_tree(source.read("data.pkl"))
            if source.is_swapped:
                raise CheckpointError(f"{original}: has the other byte order; write a .safetensors file")
        with damage_reported(
            original or path, "holds objects that cannot be copied; write a .safetensors file"
        ):
            taken = {str(reference[2]) for reference in dump_tree(tree, protocol)[1]}
            free = (key for number in range(len(taken) + len(columns)) if (key := str(number)) not in taken)
            keys = {id(column): next(free) for column in columns}
            for section in sections:
                tensors = {column.name: _tensor(column, keys[id(column)]) for column in section.columns}
                tensors |= {name: tensors[kept] for name, kept in section.aliases.items()}
                _put_in(tree, section.template, tensors, sigma_rel)
            data, references = dump_tree(tree, protocol)

        out = stack.enter_context(zipfile.ZipFile(path, "w"))
        small = {"data.pkl": data, "byteorder": sys.byteorder, "version": "3\n", RECORD_KEY: record}
        for name, contents in small.items():
            out.writestr(zipfile.ZipInfo(f"archive/{name}"), contents)
        pieces = stack.enter_context(contextlib.closing(each_piece(columns, lambda *piece: piece[2].clone())))
        for column in columns:
            with _record(out, keys[id(column)]) as target:
                left = column.nbytes
                while left:
                    written = target.write(bytes_of(next(pieces)))
                    left -= written
                    advance(written)
        for key in sorted(taken.intersection(str(reference[2]) for reference in references)):
            assert source is not None
            try:
                with source.open(f"data/{key}") as kept, _record(out, key) as target:
                    shutil.copyfileobj(kept, target, 1 << 20)
            except (KeyError, zipfile.BadZipFile, EOFError) as error:
                raise CheckpointError(f"{original}: is damaged beside its weights ({error})") from error


def _put_in(tree: Any, template: Checkpoint, tensors: Mapping[str, Any], sigma_rel: float | None) -> None:
    if template.archive is None:
        tree.update(tensors)
        return
    if (given := Path(template.label)).is_dir() and template.folder is None:
        names = names_in_model(read_distributed(given, template.key))
        entries_of(tree)[template.key] = {}
    else:
        names = names_in_model(read_torch_file(template.archive, template.key or "."))
    holder, weights = _descend({}, entries_of(tree), template.key)
    for stored, plain in names.items():
        if plain in tensors:
            weights[stored] = tensors[plain]
        else:
            weights.pop(stored, None)
    if sigma_rel is not None:
        holder["sigma_rel"] = sigma_rel


def _descend(
    holder: dict[Any, Any], level: dict[Any, Any], key: str | None
) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The dict that a key leads to, after the one that holds it. A name may itself have a slash."""
    if not key:
        return holder, level
    name = max((name for name in level if f"{key}/".startswith(f"{name}/")), key=lambda name: len(str(name)))
    return _descend(level, entries_of(level[name]), key[len(str(name)) + 1 :])


def _tensor(column: Column, key: str) -> Any:
    """As `torch.save` pickles one."""
    strides = torch.empty(column.shape, device="meta").stride()
    layout = 0, column.shape, strides, False, Name("collections", "OrderedDict")()
    if column.dtype in _STORAGE_NAMES:
        kind = Name("torch", f"{_STORAGE_NAMES[column.dtype]}Storage")
        storage = Stored(("storage", kind, key, "cpu", math.prod(column.shape)))
        return Name("torch._utils", "_rebuild_tensor_v2")(storage, *layout)
    storage = Stored(("storage", Name("torch.storage", "UntypedStorage"), key, "cpu", column.nbytes))
    dtype = Name("torch", str(column.dtype).removeprefix("torch."))
    return Name("torch._utils", "_rebuild_tensor_v3")(storage, *layout, dtype)


def _record(out: zipfile.ZipFile, key: str) -> IO[bytes]:
    """Its contents are aligned, for `torch.load(mmap=True)`."""
    assert out.fp is not None
    info = zipfile.ZipInfo(f"archive/data/{key}")
    info.CRC = info.compress_size = 0
    padding = -(out.fp.tell() + len(info.FileHeader(zip64=True)) + 4) % _ALIGNMENT
    info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    return out.open(info, "w", force_zip64=True)
