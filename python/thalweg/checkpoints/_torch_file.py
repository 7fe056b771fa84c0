"""Files written by `torch.save`. No code in them runs."""

import dataclasses
import pickle
import sys
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from thalweg.checkpoints._byte_range import FileEntry, version_of
from thalweg.checkpoints._checkpoint import Checkpoint, CheckpointError, Entry
from thalweg.checkpoints._state_dict import find_weights, read_state


class _Attributes(dict[str, Any]):
    """The `__dict__` of a stand-in. It drops the state that it is given, and notes if that was a model's."""

    of_model = False

    def update(self, state: object) -> None:  # type: ignore[override]
        self.of_model = isinstance(state, dict) and bool(state.get("_parameters") or state.get("_modules"))


class _StandIn:
    """Takes the place of every class and function that `weights_only` does not know.

    Training scripts save an `argparse.Namespace`, a path or NumPy's random state beside the weights. Each
    becomes a plain `OrderedDict`, the one type on which PyTorch's unpickler sets both items and attributes.
    """

    def __new__(cls, *_: object) -> Any:
        instance: OrderedDict[Any, Any] = OrderedDict()
        instance.__dict__ = _Attributes()
        return instance


def _is_model(value: object) -> bool:
    attributes = getattr(value, "__dict__", None)
    return isinstance(value, torch.nn.Module) or (isinstance(attributes, _Attributes) and attributes.of_model)


def read_torch_file(path: Path, key: str | None) -> Checkpoint:
    """Open a file, with its names as they are stored."""
    version = version_of(path)
    state = _load(path, "cpu")
    places = [state]
    if isinstance(state, Mapping):
        places += state.values() if key is None else [state.get(key)]
    if any(map(_is_model, places)):
        raise CheckpointError(
            f"{path}: holds a whole pickled model, which only its own code can read; save its state_dict()"
        )
    checkpoint = read_state(state, str(path), key)
    if not _has_our_byte_order(path):
        return checkpoint

    # Mapped pages stay resident, so only the rare strided tensor is read through the mapping. Loaded to the
    # meta device, each storage tells where it lies in the file.
    _, weights = find_weights(_load(path, "meta"), str(path), key)
    in_file: dict[Entry, Entry] = {}
    for name, entry in checkpoint.entries.items():
        tensor = weights[name]
        start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
        if start is not None and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            offset = start + tensor.storage_offset() * tensor.itemsize
            in_file[entry] = FileEntry(
                entry.source, entry.dtype, entry.shape, path.absolute(), version, offset
            )
    entries = {name: in_file.get(entry, entry) for name, entry in checkpoint.entries.items()}
    return dataclasses.replace(checkpoint, entries=entries)


def _has_our_byte_order(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        orders = [archive.read(name).decode() for name in archive.namelist() if name.endswith("/byteorder")]
    return (orders or ["little"]) == [sys.byteorder]


def _load(path: Path, device: str) -> object:
    unknown: list[str] = []
    try:
        unknown = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        with (
            torch.serialization.safe_globals([(_StandIn, name) for name in unknown]),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(path, map_location=device, weights_only=True, mmap=True)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise CheckpointError(f"{path}: {_explain(error, unknown)}") from error


def _explain(error: Exception, unknown: list[str]) -> str:
    if "torchscript" in str(error).lower():
        return "is a TorchScript program; save its state_dict()"
    if "Unsupported operand" in str(error):
        return "is damaged, or was not written by torch.save with its default pickle protocol"
    if unknown or isinstance(error, pickle.UnpicklingError):
        objects = f" ({', '.join(unknown[:3])})" if unknown else ""
        return f"holds objects that only their own code can read{objects}; save a state dict of plain tensors"
    return "is cut short or damaged, or is an archive that torch.save did not write"
