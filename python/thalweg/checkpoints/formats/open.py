"""Telling what a path holds, and putting a Hugging Face folder's shards together."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any

from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError, Entry, Part
from thalweg.checkpoints.formats.distributed import is_distributed, read_distributed
from thalweg.checkpoints.formats.folder import is_index, only_part, part_at, read_json
from thalweg.checkpoints.formats.names import with_plain_names
from thalweg.checkpoints.formats.safetensors import read_safetensors
from thalweg.checkpoints.formats.state_dict import wrap_state_dict
from thalweg.checkpoints.formats.torch_file import read_torch_file


class InMemory(PosixPath):
    """A state dict, where the path of a file is expected."""

    state: Mapping[str, Any]


def open_checkpoint(path: str | os.PathLike[str], key: str | None = None) -> Checkpoint:
    """Open a checkpoint without loading it: tensors are read when you ask for them. No code in it runs.

    Args:
        path: A safetensors file, a `torch.save` file, a Hugging Face folder or the index of its shards, or a
            `torch.distributed.checkpoint` folder.
        key: Where in a nested checkpoint the weights are, such as `"ema"` or `"model/student"`. It is needed
            only if there are several candidates, and a file of bare weights ignores it.

    Example:
        >>> torch.save({"model": torch.nn.Linear(4, 2).state_dict(), "step": 7}, "run.pt")
        >>> thalweg.checkpoints.open_checkpoint("run.pt").read("weight").shape
        torch.Size([2, 4])
    """
    return open_part(path if isinstance(path, InMemory) else Path(path), None, key)


def is_model_folder(path: Path) -> bool:
    """Whether it is laid out as Hugging Face's libraries do."""
    return path.is_dir() and not is_distributed(path)


def open_part(given: Path, part: Part | None, key: str | None) -> Checkpoint:
    """With no `part`, a folder must hold only one."""
    if isinstance(given, InMemory):
        return wrap_state_dict(given.state, str(given), key)
    try:
        if part is None and is_distributed(given):
            return with_plain_names(read_distributed(given, key))
        part = part or (only_part(given) if given.is_dir() else part_at(given))
        file = given if part is None else part.file
        checkpoint = _read_shards(file) if is_index(file) else _read_file(file, key)
    except OSError as error:
        raise CheckpointError(f"{error.filename or given}: {error.strerror or error}") from error
    if not checkpoint.entries:
        raise CheckpointError(f"{given}: holds no weights")
    folder = given if given.is_dir() else given.parent if is_index(file) else None
    label = given if part is None or not given.is_dir() else given / part.place
    return with_plain_names(dataclasses.replace(checkpoint, label=str(label), folder=folder, part=part))


def _read_file(path: Path, key: str | None) -> Checkpoint:
    """Go by the first bytes, since `.bin` and `.ckpt` are used for either format."""
    if path.exists() and not path.is_file():
        raise CheckpointError(f"{path}: is not a regular file")
    with path.open("rb") as file:
        head = file.read(32)
    if not head:
        raise CheckpointError(f"{path}: is empty")
    if head.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path}: is a Git LFS pointer, not the weights; run `git lfs pull`")
    if head[8:9] == b"{":
        checkpoint = read_safetensors(path)
        if path.name.startswith("shard-") and "DCP_SHARDING_INFO" in checkpoint.metadata:
            raise CheckpointError(
                f"{path}: holds one rank's slices of each tensor; save with enable_consolidation=True, or "
                "join the shards with PyTorch's consolidate_safetensors_files"
            )
        return checkpoint
    if head.startswith(b"PK\x03\x04"):
        return read_torch_file(path, key)
    if head.startswith(b"\x80"):
        raise CheckpointError(
            f"{path}: is a bare pickle, as PyTorch wrote before 1.6, which cannot be read safely; "
            "if you trust it, load it and save it again with torch.save"
        )
    raise CheckpointError(f"{path}: is neither a safetensors file nor one written by torch.save")


def _read_shards(index: Path) -> Checkpoint:
    shards: dict[str, Checkpoint] = {}
    entries: dict[str, Entry] = {}
    for name, file in _weight_map(index).items():
        if file not in shards:
            # By the name alone: the files of a cached snapshot are links that lead out of its folder.
            if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
                raise CheckpointError(f"{index}: puts tensor {name!r} outside its folder, in {file!r}")
            if not (index.parent / file).is_file():
                raise CheckpointError(f"{index.parent / file}: this shard, with tensor {name!r}, is missing")
            shards[file] = _read_file(index.parent / file, None)
        if name not in shards[file].entries:
            raise CheckpointError(f"{shards[file].label}: lacks tensor {name!r}, which the index puts there")
        entries[name] = shards[file].entries[name]
    # `from_pretrained` loads all that a shard holds, listed or not.
    for shard in shards.values():
        for name, entry in shard.entries.items():
            if entries.setdefault(name, entry) is not entry:
                raise CheckpointError(f"{shard.label}: tensor {name!r} is also in {entries[name].source}")
    return Checkpoint(str(index), entries, frozenset().union(*(shard.implied for shard in shards.values())))


def _weight_map(index: Path) -> dict[str, str]:
    index.stat()
    contents = read_json(index)
    files = contents.get("weight_map") if isinstance(contents, dict) else None
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise CheckpointError(f"{index}: has no 'weight_map' from tensor names to file names")
    return files
