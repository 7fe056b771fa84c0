"""Which of a parameter's state lies in pinned host memory, and how it gets there."""

import torch
from torch import Tensor

from thalweg._compat import is_under_fsdp1
from thalweg._engine import shards
from thalweg._engine.pinned import pinned_zeros
from thalweg._engine.state import ParamState
from thalweg._engine.tensors import is_dense, local

_LEAST_ELEMENTS = 4096


def is_worth_offloading(param: Tensor) -> bool:
    return param.is_cuda and param.numel() >= _LEAST_ELEMENTS and is_dense(local(param))


def on_host(param: Tensor) -> Tensor:
    """A parameter like this one on the CPU, with no values. State that is converted for it stays there."""
    if is_under_fsdp1(param):
        raise ValueError("offload does not work under FSDP1: use FSDP2")
    return shards.with_shard(param, torch.empty_like(local(param).detach(), device="cpu"))


def offloaded(param: Tensor, state: ParamState, old: ParamState) -> ParamState:
    """Pin all that has a number for each element or block, and put the rest, such as counts, on the GPU."""
    result = dict(state)
    unpinned: dict[str, Tensor] = {}
    for key, value in state.items():
        if not isinstance(value, Tensor):
            continue
        is_ours = key == "remainder" or key.endswith(("_codes", "_scales"))
        if is_ours or (value.shape == param.shape and value.is_floating_point()):
            unpinned |= {} if local(value).is_pinned() else {key: local(value)}
        elif _is_beside(param, old.get(key), value):
            result[key] = old[key]
        else:
            result[key] = shards.with_shard(value, local(value).to(param.device))
    outlines = [torch.empty_like(shard, device="meta") for shard in unpinned.values()]
    for key, pinned in zip(
        unpinned, pinned_zeros(outlines, param.get_device()) if unpinned else (), strict=True
    ):
        result[key] = shards.with_shard(state[key], pinned.copy_(unpinned[key]))
    return result


def _is_beside(param: Tensor, old: object, new: Tensor) -> bool:
    """Whether `new` is just a copy on the host of one that is valid where it is."""
    wanted = type(new), param.device, new.dtype, new.shape, new.stride()
    return isinstance(old, Tensor) and (type(old), old.device, old.dtype, old.shape, old.stride()) == wanted
