"""One gradient that is kept until `opt.step()`, to show whether anything has changed the gradients."""

import functools
from typing import Any

import torch
from torch import Tensor

from thalweg._engine.tensors import is_sharded, local


class Witness:
    def __init__(self, param: Tensor, grad: Tensor) -> None:
        self.param, self._grad = param, grad
        self._class = type(grad)
        self._version = self._read_version()
        if is_sharded(grad):
            grad.__class__ = _counting_writes(self._class)

    def _read_version(self) -> int:
        return self._grad._version + (local(self._grad)._version if is_sharded(self._grad) else 0)

    def dismiss(self) -> bool:
        """Return whether the gradient is still there, and unchanged."""
        self._grad.__class__ = self._class
        return self.param.grad is self._grad and self._read_version() == self._version


@functools.cache
def _counting_writes(sharded: Any) -> Any:
    """A foreach operation, as in `clip_grad_norm_`, writes to a DTensor and leaves its version alone."""

    def torch_function(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if getattr(func, "__name__", "").endswith("_") and args and isinstance(args[0], list | tuple):
                torch.autograd.graph.increment_version([one for one in args[0] if isinstance(one, cls)])
            return func(*args, **kwargs or {})

    return type(
        sharded.__name__, (sharded,), {"__slots__": (), "__torch_function__": classmethod(torch_function)}
    )
