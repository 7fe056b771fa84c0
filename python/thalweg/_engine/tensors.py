"""What the engine needs to know about PyTorch's tensors."""

import torch
from torch import Tensor

from thalweg import _compat, _core

_PLAIN = Tensor, torch.nn.Parameter


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor) not in _PLAIN and _core.kind_of(type(tensor)) is _core.Kind.sharded


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    return _compat.local_shard(tensor) if is_sharded(tensor) else tensor


def realign(tensor: Tensor) -> None:
    """`from_pretrained` leaves weights where they lie in their file, which may be at any byte."""
    shard = local(tensor)
    if shard.data_ptr() % shard.itemsize:
        with torch.inference_mode(shard.is_inference()):
            shard.data = shard.data.clone()


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a weight's plain state and averages."""
    return torch.promote_types(dtype, torch.float32)


def mark_written(*tensors: Tensor) -> None:
    """Tell autograd that weights have changed, and make autocast forget its copies of the old ones."""
    torch.autograd.graph.increment_version([*tensors, *(local(one) for one in tensors if is_sharded(one))])
    torch.clear_autocast_cache()


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on this tensor now goes into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
