"""Where a DTensor's local shard lies, and how state is laid out beside it."""

import array
import math
from typing import Any

import torch
from torch import Tensor

from thalweg import _compat, _core
from thalweg._engine.tensors import is_sharded, local


def sharded_dims(param: Any) -> set[int]:
    return {placement.dim % param.ndim for placement in param.placements if hasattr(placement, "dim")}


def groups_over(param: Any) -> list[Any] | None:
    """The process groups that hold its other shards. None if this rank has no part in it."""
    if not is_sharded(param):
        return []
    mesh = param.device_mesh
    if mesh.get_coordinate() is None:
        return None
    return [
        mesh.get_group(dim) for dim, placement in enumerate(param.placements) if not placement.is_replicate()
    ]


def shard_bytes(param: Any) -> int:
    """The mean size of its shards, which is the same on all ranks."""
    pairs = zip(param.device_mesh.shape, param.placements, strict=True) if is_sharded(param) else ()
    shards = math.prod(size for size, placement in pairs if not placement.is_replicate())
    return int(param.numel() * param.itemsize // shards)


def may_quantize(param: Any) -> bool:
    """Whether every shard holds whole 8-bit blocks. The answer is the same on all ranks."""
    if param.ndim < 2 or param.is_complex() or not _core.worth_quantizing(param.shape):
        return False
    dims = sharded_dims(param)
    if dims <= {0}:
        return True
    cuts = math.prod(
        size
        for size, placement in zip(param.device_mesh.shape, param.placements, strict=True)
        if getattr(placement, "dim", 0) % param.ndim == 1
    )
    return bool(param.ndim == 2 and param.shape[1] % (cuts * _core.BLOCK_SIZE) == 0)


Place = tuple[Any, int, int, bool, bytes | None]


def place_of(param: Any, norm_part: int, mesh: int | None) -> Place:
    """A DTensor's spec, its norm part, its first element, and whether its state may be 8-bit.

    Last, unless it is replicated, come int64s: its mesh's number, its whole shape and its shard's offsets.
    """
    offsets = _compat.shard_offsets(param)
    # With this, whole rows round as they would unsharded.
    first = sum(offset * math.prod(param.shape[dim + 1 :]) for dim, offset in enumerate(offsets))
    box = None if mesh is None else array.array("q", [mesh, *param.shape, *offsets]).tobytes()
    return _compat.spec_of(param), norm_part, first, may_quantize(param), box


def shard_of(tensor: Any, like: Any) -> Tensor:
    """The part of a tensor that lies beside the shard of `like`. A partial one is reduced first."""
    if is_sharded(like) and tensor.placements != like.placements:
        tensor = tensor.redistribute(like.device_mesh, like.placements)
    shard = local(tensor)
    # The result of a collective is a wrapper that waits for it on first use.
    return shard if type(shard) is Tensor or not hasattr(shard, "wait") else shard.wait()


def placed_like(param: Any, shard: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Wrap this rank's shard of a tensor of this global shape, which is cut as the parameter is."""
    if not is_sharded(param):
        return shard
    # `from_local` would move a shard that is offloaded to the CPU, so it is given only one with no memory.
    outline = from_local(torch.empty_like(shard, device="meta"), param.device_mesh, param.placements, shape)
    return with_shard(outline, shard.detach())


def with_shard(tensor: Any, shard: Tensor) -> Tensor:
    """A DTensor like this one around another local shard. For a plain tensor, that is the shard itself."""
    return type(tensor)(shard, _compat.spec_of(tensor), requires_grad=False) if is_sharded(tensor) else shard


def from_local(shard: Tensor, mesh: Any, placements: Any, shape: tuple[int, ...]) -> Any:
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        shard, mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride
    )


def cut_like(param: Any, tensor: Tensor) -> Tensor:
    """Cut a whole tensor, which every rank has, as the parameter is cut."""
    if not is_sharded(param) or is_sharded(tensor):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.detach(), param.device_mesh, param.placements, src_data_rank=None)


def check_placed_alike(what: str, tensor: Tensor, param: Tensor) -> None:
    """Raise ValueError unless both are plain, or this rank has the same shard of both."""

    def place(t: Any) -> str:
        return (
            f"{t.placements} at {tuple(t.device_mesh.get_coordinate() or ())}" if is_sharded(t) else "whole"
        )

    if place(tensor) != place(param):
        raise ValueError(
            f"{what} is {place(tensor)}, but the parameter is {place(param)}: "
            "save and load sharded state with torch.distributed.checkpoint"
        )
