"""Finds the tensors in the tree of a `torch.save` file's pickle."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thalweg import _compat
from thalweg.checkpoints.formats.pickle_tree import Call, entries_of, name_of
from thalweg.checkpoints.formats.state_dict import Unreadable

LoadStorage = Callable[[str, torch.dtype, int], torch.UntypedStorage]

STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "Untyped": torch.uint8,
}
_FAULTS = {
    "_rebuild_sparse_tensor": Unreadable.SPARSE,
    "_rebuild_nested_tensor": Unreadable.SPARSE,
    "_rebuild_qtensor": Unreadable.QUANTISED,
    "_rebuild_meta_tensor_no_storage": Unreadable.META,
}


class PickledModel(dict[Any, Any]):
    """Stands for a module that was saved whole."""


def with_tensors(tree: Any, load_storage: LoadStorage) -> Any:
    """A copy in which each tensor is real, and any other object is a dict of its items, which may be none.

    `load_storage` takes a record's key, its dtype and its size in bytes.
    """
    made: dict[int, Any] = {}
    unfilled: list[Any] = []

    def copy(node: Any) -> Any:
        is_list = isinstance(node, list) or (
            isinstance(node, tuple) and any(isinstance(x, Call) for x in node)
        )
        if not (is_list or isinstance(node, Call | dict)):
            return node
        if id(node) not in made:
            if (tensor := _tensor(node, load_storage) if isinstance(node, Call) else None) is not None:
                return made.setdefault(id(node), tensor)
            is_model = any(map(entries_of(getattr(node, "state", None)).get, _compat.MODULE_FIELDS))
            made[id(node)] = [] if is_list else PickledModel() if is_model else {}
            unfilled.append(node)
        return made[id(node)]

    top = copy(tree)
    for node in unfilled:  # It grows meanwhile. A pickle may be nested too deeply for recursion.
        if isinstance(made[id(node)], list):
            made[id(node)] += map(copy, node)
        else:
            made[id(node)].update((key, copy(value)) for key, value in entries_of(node).items())
    return top


def _tensor(call: Call, load_storage: LoadStorage) -> Tensor | Unreadable | None:
    match name_of(call), call.arguments:
        case ("torch._utils", name), _ if name in _FAULTS:
            return Unreadable(_FAULTS[name])
        case ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state"), (inner, *_):
            return _tensor(inner, load_storage)
        case ("torch._tensor", "_rebuild_from_type" | "_rebuild_from_type_v2"), (rebuild, kind, given, _):
            is_plain = name_of(kind)[1] == "Tensor"
            return (
                _tensor(rebuild(*given), load_storage) if is_plain else Unreadable.of_type(name_of(kind)[1])
            )
        case ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2"), given:
            return _view(load_storage, None, *given[:4], *given[6:])
        case ("torch._utils", "_rebuild_tensor_v3"), given:
            return _view(load_storage, vars(torch)[given[6].name], *given[:4], *given[7:])
    return None


def _view(
    load_storage: LoadStorage,
    dtype: torch.dtype | None,
    storage: Any,
    offset: int,
    shape: Any,
    strides: tuple[int, ...],
    flags: dict[str, bool] | None = None,
) -> Tensor:
    _, kind, key, _device, count = storage.reference
    stored = STORAGES.get(name_of(kind)[1].removesuffix("Storage"), torch.uint8)
    whole = torch.empty(0, dtype=dtype or stored, device="cpu")
    whole.set_(load_storage(str(key), stored, count * stored.itemsize))
    tensor = whole.as_strided(numbers_in(shape), strides, offset)  # This checks the bounds.
    tensor = tensor.conj() if flags and flags.get("conj") else tensor
    return _compat.negated_view(tensor) if flags and flags.get("neg") else tensor


def numbers_in(size: Any) -> tuple[int, ...]:
    """A `torch.Size`, or a tuple."""
    return tuple(map(int, size.arguments[0] if isinstance(size, Call) else size))
