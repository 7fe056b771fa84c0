"""Puts each gradient into 8-bit blocks, or into pinned host memory, as it arrives."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from thalweg import _core
from thalweg._compat import is_under_fsdp1, not_compiled
from thalweg._engine import shards
from thalweg._engine.kernels import Kernels
from thalweg._engine.offload import is_worth_offloading
from thalweg._engine.pinned import pinned_zeros
from thalweg._engine.seed import seed_of, sum_of_bits
from thalweg._engine.state import is_worth_quantizing
from thalweg._engine.step import Memory
from thalweg._engine.stored_gradient import Noise, Store, StoredGradient
from thalweg._engine.tensors import is_dense, is_sharded, local, wait_for_gradient


class StoredGradients:
    """Only its optimizer keeps it alive, so gradients are dense again once that is dropped."""

    def __init__(self, optimizer: torch.optim.Optimizer, memory: Memory) -> None:
        self._optimizer, self._memory = weakref.ref(optimizer), memory
        self._hooks: dict[int, tuple[Tensor, RemovableHandle]] = {}
        self._places: dict[int, tuple[int, int]] = {}
        """By a parameter's id, its group's number and its index among all parameters."""
        self._pinned: dict[int, Store] = {}
        """Pinning is slow, so each gradient takes the memory of the last."""
        self._kernels = functools.cache(lambda device: Kernels())  # Autograd has a thread for each device.

    def __del__(self) -> None:
        for _, hook in self._hooks.values():
            hook.remove()

    def follow(self, groups: list[dict[str, Any]]) -> None:
        """Hook the parameters that are new, swapped in or unfrozen. Until then their gradients are dense."""
        listed = [(number, param) for number, group in enumerate(groups) for param in group["params"]]
        self._places = {id(param): (number, place) for place, (number, param) in enumerate(listed)}
        wanted = {id(param): param for _, param in listed if param.requires_grad and not is_lazy(param)}
        for key in self._hooks.keys() - wanted.keys():
            self._hooks.pop(key)[1].remove()
            self._pinned.pop(key, None)
        for key in wanted.keys() - self._hooks.keys():
            hook = functools.partial(_call, weakref.WeakMethod(self._arrive))
            self._hooks[key] = wanted[key], wanted[key].register_post_accumulate_grad_hook(hook)

    @not_compiled
    def _arrive(self, param: Any) -> None:
        if is_under_fsdp1(param):
            raise RuntimeError("grad_bits=8 and offload='all' do not work under FSDP1: use FSDP2")
        if (grad := param.grad) is None or grad.requires_grad or not is_dense(shard := local(grad)):
            return
        if is_sharded(param) and grad.placements != param.placements:
            return  # It has yet to be reduced.
        wait_for_gradient(grad)
        quantizes = self._memory.grad_bits == 8 and is_worth_quantizing(param)
        pins = self._memory.offload == "all" and is_worth_offloading(param)
        if (quantizes or pins) and shard.numel():
            store = self._new_store(param, shard, quantizes=quantizes, pins=pins)
            store.write(shard)
            param.grad = shards.with_shard(grad, StoredGradient.of(store, store.outline))
        elif is_sharded(grad) and shard.untyped_storage().nbytes() > shard.nbytes:
            param.grad = shards.with_shard(grad, shard.clone())  # It would keep FSDP2's whole buffer alive.

    def _new_store(self, param: Tensor, shard: Tensor, *, quantizes: bool, pins: bool) -> Store:
        layout = torch.contiguous_format if quantizes else torch.preserve_format
        outlines = [outline := torch.empty_like(shard, device="meta", memory_format=layout)]
        if quantizes:
            outlines = [
                outline.to(torch.int8),
                outline.new_empty(_core.blocks(shard.shape), dtype=torch.float32),
            ]
        if not pins:
            tensors = [torch.empty_like(one, device=shard.device) for one in outlines]
        elif (last := self._pinned.get(id(param))) and _form(last.outline) == _form(outline):
            tensors, last.tensors = [one for one in last.held() if one is not None], None
        else:
            tensors = pinned_zeros(outlines, shard.get_device())
        noise = functools.partial(_call, weakref.WeakMethod(self._noise), id(param))
        held = tensors[0], tensors[1] if quantizes else None
        store = Store(held, outline, shard.device, self._kernels(shard.device), noise, weakref.ref(param))
        if pins:
            self._pinned[id(param)] = store
        return store

    def _noise(self, key: int) -> Noise | None:
        """With no count of steps, as before the first or for plain SGD, the weights tell steps apart."""
        if (optimizer := self._optimizer()) is None or key not in self._hooks:
            return None
        param, (number, place) = self._hooks[key][0], self._places[key]
        count = optimizer.state.get(param, {}).get("step")
        seed = None if count is None else seed_of(optimizer.param_groups[number])
        count = sum_of_bits(param).abs() if count is None else local(torch.as_tensor(count))
        first = shards.place_of(param, 0, None)[2] if is_sharded(param) else 0
        return Noise(count.to(param.device, torch.float64), (place + (seed or 0)) % 2**32, first)


def _call(method: weakref.WeakMethod[Any], argument: object) -> Any:
    return None if (bound := method()) is None else bound(argument)


def _form(tensor: Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride()
