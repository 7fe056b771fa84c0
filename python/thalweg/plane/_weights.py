"""One set of weights, whether it came as a module, a state dict or a path."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from thalweg._model import modules
from thalweg._model.swap import swapping
from thalweg._model.wrappers import unwrapped
from thalweg.checkpoints import Checkpoint, CheckpointError, open_checkpoint, plain_names, wrap_state_dict

Weights = nn.Module | Mapping[str, Any] | str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    parameters: frozenset[str] | None = None
    """Their names. Only a module tells them from its buffers."""
    trained: frozenset[str] = frozenset()
    """Those of a module's parameters that are not frozen."""
    files: Mapping[Path, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    def check_unchanged(self) -> None:
        for path, version in self.files.items():
            if not path.exists() or _version(path) != version:
                raise CheckpointError(f"{path}: has changed or gone since it was opened")


def open_weights(weights: Weights, label: str, key: str | None, *, copy: bool = True) -> Source:
    """Files are read on demand. Weights in memory are copied, so that training cannot move them."""
    if isinstance(weights, str | os.PathLike):
        checkpoint = open_checkpoint(weights, key)
        paths = [Path(file).absolute() for file in {entry.source for entry in checkpoint.entries.values()}]
        return Source(checkpoint, files={path: _version(path) for path in paths})
    if isinstance(weights, nn.Module):
        with _unfolded(weights):
            tensors = named_tensors(weights)
            parameters = frozenset(
                name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)
            )
            trained = frozenset(name for name in parameters if tensors[name].requires_grad)
            return Source(
                wrap_state_dict(read_all(wrap_state_dict(tensors, label, key)), label), parameters, trained
            )
    if not isinstance(weights, Mapping):
        raise TypeError(f"{label} is a {type(weights).__name__}; it must be a module, a state dict or a path")
    checkpoint = wrap_state_dict(weights, label, key)
    return Source(wrap_state_dict(read_all(checkpoint), label) if copy else checkpoint)


def open_each(
    weights: Iterable[Weights], labels: Sequence[str] | None, key: str | None, stem: str = "w"
) -> tuple[list[Source], list[str]]:
    """The sources and their labels. One at a time, since a generator may yield one model as it trains."""
    if isinstance(labels, str):
        raise ValueError(f"labels is {labels!r}; it must be a list of names")
    given, numbered, sources = [], [], []
    for index, each in enumerate(weights):
        given.append(each)
        numbered.append(str(labels[index]) if labels and index < len(labels) else f"{stem}{index + 1}")
        sources.append(open_weights(each, numbered[-1], key))
    if labels is not None and len(labels) != len(given):
        raise ValueError(f"labels is {labels!r}; it must hold {len(given)} names")
    return sources, short_labels(given, numbered) if labels is None else numbered


def check_is_list(weights: object, name: str) -> None:
    if isinstance(weights, str | os.PathLike | Mapping | nn.Module):
        raise TypeError(f"{name} must be a list of weights, not one {type(weights).__name__}")


def _unfolded(model: nn.Module) -> contextlib.AbstractContextManager[object]:
    """Weights are written in training mode, so they are read in it too."""
    is_plain = modules.sharded_modules(model) or not modules.Modes(model).matter
    return contextlib.nullcontext() if is_plain else swapping(model, model.parameters(), via_cpu=True)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's own tensors, under the names that a checkpoint of it has."""
    if modules.sharded_modules(model):
        raise ValueError("the model is sharded by FSDP; load its full state dict into a plain copy of it")
    state = unwrapped(model).state_dict(keep_vars=True)
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    return {plain: tensors[name] for name, plain in plain_names(tensors, "the model").items()}


def read_all(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Tied names share a tensor."""
    names = {entry: name for name, entry in checkpoint.entries.items()}
    tensors = {entry: checkpoint.read(name) for entry, name in names.items()}
    return {name: tensors[entry] for name, entry in checkpoint.entries.items()}


def short_labels(weights: Sequence[Weights], otherwise: Sequence[str]) -> list[str]:
    """For paths, the first of these that tells them apart: the stem, the folder, and more of the path."""
    paths = {
        i: Path(each).absolute() for i, each in enumerate(weights) if isinstance(each, str | os.PathLike)
    }
    stems = {i: path.name if path.is_dir() else path.stem for i, path in paths.items()}
    choices = [
        stems,
        {i: f"{path.parent.name}/{stems[i]}" for i, path in paths.items()},
        {i: "/".join((*path.parts[-3:-1], stems[i])) for i, path in paths.items()},
        {i: str(weights[i]) for i in paths},
    ]
    chosen = next((c for c in choices if len(set(c.values())) == len(set(paths.values()))), choices[-1])
    return [chosen.get(i, label) for i, label in enumerate(otherwise)]


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
