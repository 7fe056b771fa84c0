"""What the engine needs to know about PyTorch's tensors."""

from typing import Any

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


def is_dense(tensor: Tensor) -> bool:
    """Whether it is real floating-point numbers, in memory that the engine can read."""
    is_plain = _core.kind_of(type(tensor)) is _core.Kind.plain and tensor.layout == torch.strided
    is_real = tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.is_neg()
    return (
        is_plain
        and is_real
        and tensor.device.type in ("cpu", "cuda")
        and (tensor.data_ptr() != 0 or not tensor.numel())
    )


def has_gradient(param: Tensor) -> bool:
    """A warm-up may start at lr = 0, as a dummy step does, but not with only zeros."""
    return param.grad is not None and bool(local(param.grad).any())


def wait_for_gradient(grad: Any) -> None:
    """For a hook. If FSDP2 has offloaded it, PyTorch 2.10 and 2.11 have not waited for the copy."""
    if is_sharded(grad) and not grad.is_cuda and grad.device_mesh.device_type == "cuda":
        torch.cuda.current_stream().synchronize()


def may_be_dummy_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this could be the step with which torch.distributed.checkpoint creates state."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return not optimizer.state and all(not getattr(lr, "is_cuda", False) and lr == 0 for lr in rates)
