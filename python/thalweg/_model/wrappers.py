"""The wrappers that other libraries put around a model or an optimizer."""

from typing import Any

import torch
from torch import nn

from thalweg import _compat

PARALLEL_CHILD = "module"
"""DDP's. A model may give a part of its own that name too."""
_CHILDREN = _compat.COMPILED_CHILD, _compat.CHECKPOINTED_CHILD
_INNER_OPTIMIZERS = {
    "AcceleratedOptimizer": "optimizer",
    "LightningOptimizer": "optimizer",
    "DPOptimizer": "original_optimizer",
}


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP, `torch.compile` and activation checkpointing."""
    is_parallel = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    children = _compat.own_children(model)
    inner = next(
        (name for name in ((PARALLEL_CHILD,) if is_parallel else _CHILDREN) if name in children), None
    )
    return model if inner is None else unwrapped(children[inner])


def without_wrappers(name: str) -> str:
    """A tensor's name without the parts that `torch.compile` and activation checkpointing add."""
    return ".".join(part for part in name.split(".") if part not in _CHILDREN)


def names_by_id(model: nn.Module) -> dict[int, str]:
    return {id(param): without_wrappers(name) for name, param in unwrapped(model).named_parameters()}


def real_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer inside a wrapper, such as accelerate's, which may not step it on every call."""
    for cls in type(optimizer).__mro__:
        if cls.__name__ in _INNER_OPTIMIZERS:
            return real_optimizer(getattr(optimizer, _INNER_OPTIMIZERS[cls.__name__]))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}; it must be a torch.optim.Optimizer or None"
        )
    if _compat.takes_hooks(optimizer):
        return optimizer
    inner = [value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer)]
    if len(inner) != 1:
        raise TypeError(f"a {type(optimizer).__name__} takes no hooks: pass the optimizer that it wraps")
    return real_optimizer(inner[0])
