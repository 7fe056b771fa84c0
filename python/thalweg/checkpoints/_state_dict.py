"""State dicts in memory, and finding the weights among what is saved beside them."""

import dataclasses
import math
import re
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from thalweg._core import Kind, kind_of
from thalweg.checkpoints._checkpoint import Checkpoint, CheckpointError, Entry
from thalweg.checkpoints._names import with_plain_names

_TOP = "."
_MAX_DEPTH = 4
_TRAINING_STATE = re.compile(
    r"(?<![a-z])(optim|optimi[sz]er|scheduler|scaler|loop|hyper_parameter|hparam|extra_state)s?(?![a-z])"
)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class _TensorEntry(Entry):
    tensor: Tensor

    def read_into(self, start: int, out: Tensor) -> None:
        _copy_range(self.tensor, start, out)


def _copy_range(tensor: Tensor, start: int, out: Tensor) -> None:
    """Copy whole rows at once and descend into the two ends, so that a strided tensor is never flattened."""
    if tensor.dim() <= 1 or tensor.is_contiguous():
        out.copy_(tensor.reshape(-1)[start : start + len(out)])
        return
    width = math.prod(tensor.shape[1:])
    while len(out) > 0:
        row, column = divmod(start, width)
        rows = 0 if column else len(out) // width
        count = rows * width or min(width - column, len(out))
        if rows:
            out[:count].view(rows, *tensor.shape[1:]).copy_(tensor[row : row + rows])
        else:
            _copy_range(tensor[row], column, out[:count])
        start, out = start + count, out[count:]


def wrap_state_dict(
    state: Mapping[str, Any], label: str = "the state dict", key: str | None = None
) -> Checkpoint:
    """View a state dict, or a dict that holds one, as a checkpoint. Its tensors are not copied."""
    return with_plain_names(read_state(state, label, key))


def read_state(state: object, label: str, key: str | None) -> Checkpoint:
    """The weights in a saved object, with their names as they are stored."""
    key, weights = find_weights(state, label, key)
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    distinct: dict[Hashable, Entry] = {}
    entries = {}
    for name, tensor in tensors.items():
        if (fault := _fault(tensor)) is not None:
            raise CheckpointError(f"{label}: tensor {name!r} {fault}")
        entry = _TensorEntry(label, tensor.dtype, tuple(tensor.shape), tensor.detach())
        entries[name] = distinct.setdefault(_identity(tensor) if tensor.numel() else name, entry)
    ignored = tuple(str(name) for name in weights if name not in tensors)
    for name in ignored:
        if "." in name and not name.endswith("._extra_state"):
            raise CheckpointError(
                f"{label}: {name!r} is not a plain tensor; quantised or packed weights cannot be read"
            )
    return Checkpoint(label, entries, ignored=ignored, key=None if key == _TOP else key)


def _identity(tensor: Tensor) -> Hashable:
    place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
    return place, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _fault(tensor: Tensor) -> str | None:
    if kind_of(type(tensor)) is not Kind.plain:
        return f"is a {type(tensor).__name__}; save a full state dict of plain tensors"
    if tensor.is_quantized:
        return "is quantised; use the checkpoint from before quantisation"
    if tensor.is_meta:
        return "is on the meta device, and has no values"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is sparse or nested; only dense tensors can be read"
    return None


def find_weights(state: object, label: str, key: str | None) -> tuple[str, Mapping[str, Any]]:
    if not isinstance(state, Mapping):
        raise CheckpointError(f"{label}: holds a {type(state).__name__}, not a state dict")
    found = dict(_tensor_dicts(state))
    if key in found:
        return key, found[key]
    likely = [path for path in found if not _TRAINING_STATE.search(path.lower())]
    if len(likely) > 1:
        likely = [path for path in likely if _could_be_weights(found[path], loose=path == _TOP)] or likely
    choices = ", ".join(map(repr, likely))
    if not likely:
        raise CheckpointError(f"{label}: holds no weights")
    if key is not None and likely != [_TOP]:
        raise CheckpointError(f"{label}: has no weights under {key!r}; the choices for --key are {choices}")
    if len(likely) > 1:
        raise CheckpointError(
            f"{label}: the weights could be any of {choices}; choose with --key (key= in Python)"
        )
    return likely[0], found[likely[0]]


def _tensor_dicts(top: Mapping[Any, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Every dict of named tensors outside an optimizer's state, with the keys that lead to it."""
    queue: deque[tuple[tuple[str, ...], Mapping[Any, Any]]] = deque([((), top)])
    seen = set()  # A pickle may hold one dict in many places, or in itself.
    while queue:
        keys, state = queue.popleft()
        if "param_groups" in state:
            continue
        names = [name for name, value in state.items() if isinstance(value, Tensor)]
        if names and all(isinstance(name, str) for name in names):
            yield "/".join(keys) or _TOP, state
        if id(state) not in seen and len(keys) < _MAX_DEPTH:
            seen.add(id(state))
            queue += [((*keys, str(k)), value) for k, value in state.items() if isinstance(value, Mapping)]


def _could_be_weights(state: Mapping[str, Any], *, loose: bool) -> bool:
    """Metrics are scalars and random states are integers. Tensors loose beside a dict need a layer's name."""
    return any(
        isinstance(value, Tensor)
        and value.dim() > 0
        and (value.is_floating_point() or value.is_complex())
        and (not loose or "." in name or name in ("weight", "bias"))
        for name, value in state.items()
    )
