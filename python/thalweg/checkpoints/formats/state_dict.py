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
from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError, Entry, Snapshot
from thalweg.checkpoints.formats.names import with_plain_names

_TOP = "."
_MAX_DEPTH = 4
_TRAINING_STATE = re.compile(
    r"(?<![a-z])(optim|optimi[sz]er|scheduler|scaler|loop|hyper_parameter|hparam|extra_state)s?(?![a-z])"
)


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """Stands for a tensor whose values cannot be read. That is a fault only among the weights."""

    QUANTISED = "is quantised; use the checkpoint from before quantisation"
    META = "is on the meta device, and has no values"
    SPARSE = "is sparse or nested; only dense tensors can be read"

    fault: str

    @classmethod
    def of_type(cls, name: str) -> "Unreadable":
        return cls(f"is a {name}; save a full state dict of plain tensors")


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class TensorEntry(Entry):
    tensor: Tensor
    owner: object = None
    """What must outlive the tensor's memory."""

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
    """View a state dict as a `Checkpoint`. Its tensors are not copied.

    Args:
        state: A state dict, or a dict that holds one.
        label: What errors call it.
        key: Where the weights are, if there are several candidates.

    Example:
        >>> saved = {"model": torch.nn.Linear(4, 2).state_dict(), "step": 7}
        >>> thalweg.checkpoints.wrap_state_dict(saved).key
        'model'
    """
    return with_plain_names(read_state(state, label, key))


def read_state(state: object, label: str, key: str | None) -> Checkpoint:
    """The weights in a saved object, with their names as they are stored."""
    key, weights = find_weights(state, label, key)
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor | Unreadable)}
    distinct: dict[Hashable, Entry] = {}
    entries = {}
    for name, tensor in tensors.items():
        if (fault := _fault(tensor)) is not None:
            raise CheckpointError(f"{label}: tensor {name!r} {fault}")
        assert isinstance(tensor, Tensor)
        entry = TensorEntry(label, tensor.dtype, tuple(tensor.shape), tensor.detach())
        entries[name] = distinct.setdefault(_identity(tensor) if tensor.numel() else name, entry)
    ignored = tuple(str(name) for name in weights if name not in tensors)
    for name in ignored:
        if "." in name and not name.endswith("._extra_state"):
            raise CheckpointError(
                f"{label}: {name!r} is not a plain tensor; quantised or packed weights cannot be read"
            )
    assert isinstance(state, Mapping)
    left_out = tuple(_beside(state, key))
    levels = dict(_tensor_dicts(state))
    siblings = tuple(
        path
        for path, level in levels.items()
        if path != key and _could_be_weights(level, loose=path == _TOP)
        if not (_is_average(level) or _TRAINING_STATE.search(path.lower()))
    )
    return Checkpoint(
        label,
        entries,
        ignored=ignored,
        left_out=left_out,
        key=None if key == _TOP else key,
        siblings=siblings,
        lists=tuple(_tensor_lists(state)),
        snapshot=_snapshot_of(levels.get(key.rpartition("/")[0] or _TOP, {})),
    )


def _is_average(level: Mapping[str, Any]) -> bool:
    return {"thalweg_format", "counts", "weights"} <= level.keys()


def _snapshot_of(level: Mapping[str, Any]) -> Snapshot | None:
    counts, every, sigma_rel = level.get("counts"), level.get("every"), level.get("sigma_rel")
    if not (_is_average(level) and isinstance(counts, Tensor) and counts.shape == (2,)):
        return None
    if not (isinstance(every, int) and isinstance(sigma_rel, float)):
        return None
    more = level.get("schedule_position")
    run = more[3] if isinstance(more, tuple) and len(more) > 3 and isinstance(more[3], int) else None
    return Snapshot(float(counts[1]) * every, sigma_rel, level.get("start"), run)


def _beside(state: Mapping[Any, Any], key: str) -> Iterator[str]:
    """The tensors in the dicts that lead to the weights."""
    for path, level in _tensor_dicts(state) if key != _TOP else ():
        if path == _TOP or key.startswith(f"{path}/"):
            names = (str(name) for name, value in level.items() if isinstance(value, Tensor))
            yield from (name if path == _TOP else f"{path}/{name}" for name in names)


def _identity(tensor: Tensor) -> Hashable:
    place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
    return place, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _fault(tensor: Tensor | Unreadable) -> str | None:
    if isinstance(tensor, Unreadable):
        return tensor.fault
    if kind_of(type(tensor)) is not Kind.plain:
        return Unreadable.of_type(type(tensor).__name__).fault
    if tensor.is_quantized:
        return Unreadable.QUANTISED
    if tensor.is_meta:
        return Unreadable.META
    return Unreadable.SPARSE if tensor.layout != torch.strided or tensor.is_nested else None


def find_weights(state: object, label: str, key: str | None) -> tuple[str, Mapping[str, Any]]:
    if not isinstance(state, Mapping):
        raise CheckpointError(f"{label}: holds a {type(state).__name__}, not a state dict")
    found = dict(_tensor_dicts(state))
    for average in [path for path, level in found.items() if _is_average(level)]:
        inside = "" if average == _TOP else f"{average}/"
        del found[average]  # The state of one of our averages stands for its weights.
        found.pop(f"{inside}statistics/buffers", None)
        key = f"{inside}weights" if key == average else key
    if key is None and {"pytorch-lightning_version", "state_dict"} <= state.keys():
        key = "state_dict"  # What Lightning loads, whatever its callbacks keep beside it.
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


def _levels(top: Mapping[Any, Any]) -> Iterator[tuple[tuple[str, ...], Mapping[Any, Any]]]:
    """Every dict outside an optimizer's state, after the keys that lead to it."""
    queue: deque[tuple[tuple[str, ...], Mapping[Any, Any]]] = deque([((), top)])
    seen = set()  # A pickle may hold one dict in many places, or in itself.
    while queue:
        keys, state = queue.popleft()
        if "param_groups" in state:
            continue
        yield keys, state
        if id(state) not in seen and len(keys) < _MAX_DEPTH:
            seen.add(id(state))
            named = ((k if isinstance(k, str | int) else type(k).__name__, v) for k, v in state.items())
            queue += [((*keys, str(name)), value) for name, value in named if isinstance(value, Mapping)]


def _tensor_dicts(top: Mapping[Any, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for keys, state in _levels(top):
        names = [name for name, value in state.items() if isinstance(value, Tensor | Unreadable)]
        if names and all(isinstance(name, str) for name in names):
            yield "/".join(keys) or _TOP, state


def _tensor_lists(top: Mapping[Any, Any]) -> Iterator[str]:
    """Those that may be weights with no names, as in an EMA's `shadow_params`, or a list of state dicts."""
    for keys, state in _levels(top):
        for name, items in state.items():
            if isinstance(name, str) and isinstance(items, list | tuple) and items:
                first = items[0] if isinstance(items[0], Mapping) else dict(enumerate(items[:2]))
                if _could_be_weights(first, loose=False):
                    yield "/".join((*keys, name))


def _could_be_weights(state: Mapping[Any, Any], *, loose: bool) -> bool:
    """Metrics are scalars and random states are integers. Tensors loose beside a dict need a layer's name."""
    return any(
        isinstance(value, Tensor)
        and value.dim() > 0
        and (value.is_floating_point() or value.is_complex())
        and (not loose or "." in name or name in ("weight", "bias"))
        for name, value in state.items()
    )
