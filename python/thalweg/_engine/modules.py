"""Borrowing a user's model: finding its parameters, and giving it back exactly as it was."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._engine.tensors import local, mark_written


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP and `torch.compile`."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def sharded_modules(model: nn.Module) -> list[Any]:
    """The modules under FSDP2, which hold gathered copies of their parameters until `reshard()`."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Importing it is slow, and its users already have.
    return [] if fsdp is None else [m for m in model.modules() if isinstance(m, fsdp.FSDPModule)]


def reshard(model: nn.Module) -> None:
    for module in sharded_modules(model):
        module.reshard()


def assign(target: Tensor, source: Tensor) -> None:
    """Copy a local shard's values into a tensor, rounding to nearest."""
    shard = local(target)
    if shard.layout == torch.strided and 0 in shard.stride():
        # An expanded buffer, such as position ids, can be written only through its distinct elements.
        distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in shard.stride())
        shard, source = shard.detach()[distinct], source[distinct]
    with torch.inference_mode() if shard.is_inference() else torch.no_grad():
        shard.copy_(source)
    mark_written(target)


@contextlib.contextmanager
def restoring(model: nn.Module, params: Iterable[Tensor] = (), *, via_cpu: bool = False) -> Iterator[None]:
    """On exit, also by an exception, put back these parameters and the model's buffers and modes."""
    modules = list(model.modules())
    modes = [module.training for module in modules]
    buffers = [dict(module._buffers) for module in modules]
    tensors = [*params, *model.buffers()]
    copies = [local(tensor).detach().to("cpu" if via_cpu else tensor.device, copy=True) for tensor in tensors]
    try:
        yield
    finally:
        reshard(model)
        if model.training != modes[0]:
            model.train(modes[0])  # Some modules merge weights or keep a cache while they evaluate.
        for module, mode, own in zip(modules, modes, buffers, strict=True):
            if module.training != mode:
                module.training = mode
            for key in [key for key in dict(module._buffers) if key not in own]:
                del module._buffers[key]  # A forward pass may have added or replaced some.
            for key, buffer in own.items():
                module._buffers[key] = buffer
        for tensor, copy in zip(tensors, copies, strict=True):
            _put_back(tensor, copy)


def _put_back(tensor: Tensor, copy: Tensor) -> None:
    shard = local(tensor)
    if (shard.shape, shard.dtype) != (copy.shape, copy.dtype):
        tensor.data = copy.to(shard.device)  # It was resized or cast in the meantime.
    else:
        assign(tensor, copy)
