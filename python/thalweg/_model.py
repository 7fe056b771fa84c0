"""Borrowing a user's model: finding its parameters, and giving it back exactly as it was."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._tensors import local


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
    return [
        module for module in model.modules() if any(c.__name__ == "FSDPModule" for c in type(module).__mro__)
    ]


def reshard(modules: Iterable[Any]) -> None:
    for module in modules:
        module.reshard()


def assign(target: Tensor, source: Tensor) -> None:
    """Copy a local shard's values into a tensor, rounding to nearest."""
    with torch.no_grad():
        local(target).copy_(source)
    torch.autograd.graph.increment_version(target)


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
        reshard(sharded_modules(model))
        for module, mode, own in zip(modules, modes, buffers, strict=True):
            module.training = mode
            module._buffers.clear()  # A forward pass may have replaced or added some.
            module._buffers.update(own)
        for tensor, copy in zip(tensors, copies, strict=True):
            _put_back(tensor, copy)


def _put_back(tensor: Tensor, copy: Tensor) -> None:
    shard = local(tensor)
    if (shard.shape, shard.dtype) != (copy.shape, copy.dtype):
        tensor.data = copy.to(shard.device)  # It was resized or cast in the meantime.
    elif shard.layout != torch.strided or 0 not in shard.stride():
        with torch.inference_mode(shard.is_inference()):
            assign(tensor, copy)
    else:
        # An expanded buffer, such as position ids, can be written only through its distinct elements.
        distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in shard.stride())
        assign(shard[distinct], copy[distinct])
