"""Reads the pickle in a `torch.save` file. Nothing that it names is imported or called.

PyTorch's own safe reader stops at the first object that it does not know, and training scripts save many
beside the weights. Here tensors and plain containers are rebuilt by our own functions, and all else becomes
an inert stand-in.
"""

import collections
import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thalweg.checkpoints._state_dict import Unreadable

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


class _StandIn(dict[Any, Any]):
    """An object of an unknown class. It keeps items, since a dict's subclass may hold the weights."""

    is_model = False
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def __call__(self, *_: object, **__: object) -> "_StandIn":
        return _StandIn()

    def __setstate__(self, state: object) -> None:
        self.is_model = isinstance(state, dict) and bool(state.get("_parameters") or state.get("_modules"))

    def _drop(self, _: object) -> None:
        pass

    append = extend = add = _drop


def is_model(value: object) -> bool:
    return isinstance(value, _StandIn) and value.is_model


def _tensor(
    storage: tuple[Callable[[], torch.UntypedStorage], torch.dtype],
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype | None = None,
    flags: dict[str, bool] | None = None,
) -> Tensor:
    load, stored = storage
    whole = torch.empty(0, dtype=dtype or stored, device="cpu").set_(load())
    tensor = whole.as_strided(shape, strides, offset)  # This checks the bounds.
    tensor = tensor.conj() if flags and flags.get("conj") else tensor
    return torch._neg_view(tensor) if flags and flags.get("neg") else tensor


class _Unpickler(pickle._Unpickler):
    """The pure Python one. With the other, a few bytes can ask for a table of gigabytes."""

    def __init__(self, data: bytes, load_storage: LoadStorage) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8", errors="replace")
        self._load_storage = load_storage

    def persistent_load(self, reference: Any) -> Any:
        _, kind, key, _device, count = reference
        dtype = kind if isinstance(kind, torch.dtype) else torch.uint8
        return functools.partial(self._load_storage, str(key), dtype, count * dtype.itemsize), dtype

    def find_class(self, module: str, name: str) -> Any:
        """Each result is new, since a pickle can set attributes on it."""
        if module in ("torch", "torch.cuda", "torch.storage") and name.removesuffix("Storage") in STORAGES:
            return STORAGES[name.removesuffix("Storage")]
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module == "torch._utils" and name in _FAULTS:
            return lambda *_: Unreadable(_FAULTS[name])
        match module, name:
            case "collections", "OrderedDict":
                return lambda items=(): _Ordered(items)
            case "torch", "Size":
                return lambda lengths: tuple(lengths)
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *given: _tensor(*given[:4], None, *given[6:])  # type: ignore[call-arg]
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda *given: _tensor(*given[:4], *given[6:])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type" | "_rebuild_from_type_v2":
                return lambda rebuild, kind, given, _: (
                    rebuild(*given) if kind.__name__ == "Tensor" else Unreadable.of_type(kind.__name__)
                )
        return type(name.replace("\0", ""), (_StandIn,), {})


class _Ordered(collections.OrderedDict[Any, Any]):
    def __setstate__(self, _: object) -> None:
        """Drops a state dict's `_metadata`, and anything that would hide a method."""


def unpickle(data: bytes, load_storage: LoadStorage) -> object:
    """`load_storage` takes a record's key, its dtype and its size in bytes."""
    return _Unpickler(data, load_storage).load()
