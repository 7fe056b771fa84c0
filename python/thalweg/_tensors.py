"""What the engine needs to know about PyTorch's tensors."""

import enum
import sys
from typing import Any

import torch
from torch import Tensor


class Kind(enum.IntEnum):
    """Mirrors `Kind` in the bindings."""

    PLAIN = 0
    SHARDED = 1
    FOREIGN = 2


def kind_of(cls: type[Any]) -> Kind:
    """Classify a type. A subclass is plain if it leaves PyTorch's operations alone."""
    if cls is Tensor or cls is torch.nn.Parameter:
        return Kind.PLAIN
    # Importing DTensor takes a second, and none can exist until somebody has.
    dtensor = sys.modules.get("torch.distributed.tensor")
    if dtensor is not None and issubclass(cls, dtensor.DTensor):
        return Kind.SHARDED
    if not issubclass(cls, Tensor) or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return Kind.FOREIGN
    function = cls.__torch_function__
    untouched = function is torch.nn.Parameter.__torch_function__ or (
        getattr(function, "__func__", None) is Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    )
    return Kind.PLAIN if untouched else Kind.FOREIGN


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and kind_of(type(tensor)) is Kind.SHARDED


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a weight's plain state and averages."""
    return torch.promote_types(dtype, torch.float32)


def mark_written(tensor: Tensor) -> None:
    """Tell autograd that a weight has changed, and make autocast forget its copy of the old one."""
    torch.autograd.graph.increment_version((tensor, local(tensor)))
    torch.clear_autocast_cache()
