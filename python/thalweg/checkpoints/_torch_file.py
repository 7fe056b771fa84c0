"""Files written by `torch.save`. No code in them runs."""

import pickle
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from thalweg.checkpoints._checkpoint import Checkpoint, CheckpointError
from thalweg.checkpoints._state_dict import read_state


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
    state = _load(path)
    places = [state]
    if isinstance(state, Mapping):
        places += state.values() if key is None else [state.get(key)]
    if any(map(_is_model, places)):
        raise CheckpointError(
            f"{path}: holds a whole pickled model, which only its own code can read; save its state_dict()"
        )
    return read_state(state, str(path), key)


def _load(path: Path) -> object:
    unknown: list[str] = []
    try:
        unknown = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        with (
            torch.serialization.safe_globals([(_StandIn, name) for name in unknown]),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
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
