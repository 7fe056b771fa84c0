"""Sums over ranks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def groups_of(mesh: Any) -> list[dist.ProcessGroup]:
    """Summing over each of these in turn sums over a mesh. A new group over all its ranks could hang.

    Replicas are the first dimension, so they are summed last, and all get the same bits.
    """
    return [mesh.get_group(dim) for dim in reversed(range(mesh.ndim))]


def all_reduce(tensor: Tensor, groups: Sequence[dist.ProcessGroup]) -> None:
    """Sum in place over each group in turn, by way of a device that it serves. NCCL takes no CPU tensor."""
    for group in groups:
        served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        if tensor.device.type in served:
            dist.all_reduce(tensor, group=group)
        else:
            moved = tensor.to(getattr(group, "bound_device_id", None) or torch.device(served[0]))
            dist.all_reduce(moved, group=group)
            tensor.copy_(moved)
