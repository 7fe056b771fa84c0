"""What `.grad` holds when a gradient is kept as 8-bit blocks, or in pinned host memory."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thalweg import _compat
from thalweg._core import Format
from thalweg._engine.collectives import is_distributed
from thalweg._engine.kernels import Kernels
from thalweg._engine.tensors import is_dense

_View = Callable[[Tensor], Tensor]


class Noise(NamedTuple):
    """See `Rounding` in engine.hpp."""

    step: Tensor
    place: int
    first: int


@dataclasses.dataclass(eq=False)
class Store:
    """The numbers of one gradient: `values` and any scales, as the step reads them."""

    tensors: tuple[Tensor, Tensor | None] | None
    """None once a later gradient has taken their memory."""
    outline: Tensor
    device: torch.device
    kernels: Kernels
    draw_noise: Callable[[], Noise | None]
    """It gives None once its optimizer has let go of the parameter."""
    param: weakref.ref[Tensor]
    writes: int = 0

    def held(self) -> tuple[Tensor, Tensor | None]:
        if self.tensors is None:
            raise RuntimeError("this gradient was offloaded, and a later one has its memory: keep a clone()")
        return self.tensors

    def read(self) -> Tensor:
        (values, scales), dense = self.held(), torch.empty_like(self.outline, device=self.device)
        if scales is None:
            return self.kernels.combine([values], [1], dense)
        self.kernels.core.decode(Format.gradient8, values, scales, dense)
        return dense

    def write(self, dense: Tensor, *, adds: bool = False) -> None:
        values, scales = self.held()
        if scales is None:
            self.kernels.combine([dense, values][: 1 + adds], [1] * (1 + adds), values)
            return
        if self.writes == 0:
            self._noise: Noise = self.draw_noise() or self._noise
        self.writes += 1
        self.kernels.core.encode(
            dense.contiguous(),
            Format.gradient8,
            values,
            scales,
            self._noise.step,
            None,
            self._noise.place,
            self._noise.first,
            write=self.writes,
            adds=adds,
        )


class StoredGradient(Tensor):
    """Adding to it is one kernel. Any other operation runs on a dense copy, which is stored if it changed."""

    store: Store
    views: tuple[_View, ...]
    """What makes this of the whole gradient."""
    __torch_function__ = _compat.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(store: Store, outline: Tensor, views: tuple[_View, ...] = ()) -> "StoredGradient":
        with _compat.inference_mode(False):  # A view shares the version counter of its base.
            gradient: StoredGradient = _compat.without_memory(StoredGradient, outline, store.device)
        gradient.store, gradient.views = store, views
        return gradient

    @property
    def thalweg_tensors(self) -> tuple[Tensor, Tensor | None] | None:
        """For the bindings."""
        return None if self.views else self.store.held()

    def view_of(self, whole: Tensor) -> Tensor:
        return functools.reduce(lambda tensor, view: view(tensor), self.views, whole)

    def dense(self) -> Tensor:
        return self.view_of(self.store.read())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if func is torch.ops.aten.add_.Tensor and _is_plain_sum(first, args[1], kwargs.get("alpha", 1)):
            with _compat.span("thalweg.accumulate"):
                first.store.write(args[1], adds=True)
            return first
        if func.is_view and isinstance(first, cls):
            return first._viewed(func, args[1:], kwargs)
        if "foreach" in func.name() and len(first) > 1:  # So that only one is dense at a time.
            results = [
                func(*([one[i]] if isinstance(one, list) else one for one in args), **kwargs)
                for i in range(len(first))
            ]
            return None if results[0] is None else [result[0] for result in results]
        return _on_dense_copies(func, args, kwargs)

    def _viewed(self, func: Any, args: Any, kwargs: Any) -> Any:
        outlines = func(self.view_of(self.store.outline), *args, **kwargs)
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return self.of(self.store, outlines, self.views)

        def view(index: int | None, tensor: Tensor) -> Any:
            result = func(tensor, *args, **kwargs)
            return result if index is None else result[index]

        if isinstance(outlines, Tensor):
            return self.of(self.store, outlines, (*self.views, functools.partial(view, None)))
        return [
            self.of(self.store, one, (*self.views, functools.partial(view, i)))
            for i, one in enumerate(outlines)
        ]

    # These do not pass through `__torch_dispatch__`.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device):
            if value is not self:
                self.copy_(value)
        elif (param := self.store.param()) is not None and param.grad is self:
            param.grad = value  # The model is being cast or moved.
        else:
            raise RuntimeError("this 8-bit or offloaded gradient cannot be cast or moved: use a clone()")

    def share_memory_(self) -> Tensor:
        return self.dense().share_memory_()  # type: ignore[no-any-return]

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("an 8-bit or offloaded gradient has no dense memory to share: use a clone()")

    def __format__(self, spec: str) -> str:
        return format(self.dense(), spec)

    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dense().numpy(force=force)
        array.flags.writeable = False  # A write would be lost.
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredGradient({self.dense()})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dense()


def _is_plain_sum(first: Any, other: Any, alpha: Any) -> bool:
    is_whole = isinstance(first, StoredGradient) and not first.views
    return (
        is_whole
        and alpha == 1
        and isinstance(other, Tensor)
        and is_dense(other)
        and other.shape == first.shape
    )


def _on_dense_copies(func: Any, args: Any, kwargs: Any) -> Any:
    is_collective = func.namespace == "c10d"  # Those do not say what they write, and may finish later.
    written = _compat.tree_leaves(args) if is_collective else _compat.written_by(func, args, kwargs)
    stores = {one.store: None for one in written if isinstance(one, StoredGradient)}
    if written and not stores and is_distributed() and _compat.current_backward_pass() != -1:
        raise RuntimeError(
            "grad_bits=8 and offload='all' save nothing under DDP, whose buckets hold every gradient: use "
            "FSDP2"
        )
    if torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"{func.name()} cannot reshape an 8-bit or offloaded gradient in place")
    wholes: dict[Store, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def dense(gradient: StoredGradient) -> Tensor:
        if gradient.store not in wholes:
            wholes[gradient.store] = gradient.store.read()
        originals[id(copy := gradient.view_of(wholes[gradient.store]))] = gradient
        return copy

    dense_args, dense_kwargs = _compat.tree_map_only(StoredGradient, dense, (args, kwargs))
    result = func(*dense_args, **dense_kwargs)
    for work in _compat.tree_leaves(result) if is_collective else ():
        if isinstance(work, torch.ScriptObject):
            work.wait()  # type: ignore[attr-defined]
    for store in stores:
        store.write(wholes[store])
        if func.name().endswith("zero_"):
            store.writes = 0  # As in a resumed run, which starts with no gradient.
    return _compat.tree_map_only(Tensor, lambda one: originals.get(id(one), one), result)
