"""A frozen parameter is its own average, for as long as nothing writes to it."""

import torch
from torch import Tensor

from thalweg._compat import version_of
from thalweg._engine.tensors import local
from thalweg._model.roles import same_bits

_GLANCE = 64


class Frozen:
    """Remembers a few of a parameter's elements, to notice if it is changed by hand."""

    def __init__(self, param: Tensor, *, from_now: bool = True) -> None:
        self.param = param
        self._version = self._read_version() if from_now else -1
        self._glance = _glance(param) if from_now else None

    def _read_version(self) -> int:
        return version_of(self.param)

    def has_moved(self, *, closely: bool) -> bool:
        """Only looking `closely` shows a write through `.data`. That waits for a GPU."""
        version = self._read_version()
        if not closely and version == self._version:
            return False
        if self.param.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        before, now = self._glance, _glance(self.param)
        self._version, self._glance = version, now
        return before is not None and now is not None and not same_bits(before.to(now), now)


def _glance(param: Tensor) -> Tensor | None:
    shard = local(param).detach()
    if shard.is_meta or shard.layout != torch.strided or shard.numel() == 0:
        return None
    stride = shard.numel() // _GLANCE | 1
    return shard.take(torch.arange(0, shard.numel(), stride, device=shard.device))


def has_stood_still(param: Tensor, average: Tensor) -> bool:
    """If so it is left alone. Its bits may be packed codes, and a NaN among those would not survive."""
    if param.requires_grad:
        return False
    weight = local(param).detach()
    return not weight.is_meta and bool(
        ((local(average).to(weight.device, weight.dtype) == weight) | weight.isnan()).all()
    )
