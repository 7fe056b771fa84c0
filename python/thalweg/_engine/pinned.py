"""Tensors in pinned host memory, which a GPU's kernels reach over the bus."""

import collections
import itertools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from thalweg import _core

_ALIGNMENT = 256
_alive: collections.Counter[int] = collections.Counter()
"""By GPU, how many allocations there are."""
_dropped_in_a_capture: list[object] = []


def wait_for_gpus() -> None:
    """Call it before the host uses such a tensor: kernels write them with no word to it."""
    for gpu in +_alive if _alive and torch.cuda.is_initialized() else ():
        torch.cuda.synchronize(gpu)


def _before_freeing(gpu: int, owner: object) -> None:
    _alive[gpu] -= 1
    if not torch.cuda.is_initialized():
        return
    if torch.cuda.is_current_stream_capturing():  # A wait would spoil the graph.
        _dropped_in_a_capture.append(owner)
    else:
        torch.cuda.synchronize(gpu)


def pinned_zeros(outlines: Sequence[Tensor], gpu: int) -> list[Tensor]:
    """Return zeros with the dtypes and layouts of these dense meta tensors.

    PyTorch's pinned allocator rounds each size up to a power of two, which nearly doubles some models. These
    share one allocation from the driver, which is freed with the last of them.
    """
    starts = [0, *itertools.accumulate(-(one.nbytes // -_ALIGNMENT) * _ALIGNMENT for one in outlines)]
    try:
        memory = _core.pinned_bytes(gpu, starts[-1] + _ALIGNMENT)
    except RuntimeError as error:
        raise torch.OutOfMemoryError(
            f"{starts[-1]:,} more bytes of host memory could not be pinned for offloading ({error}). Free "
            "some, or offload less: state_bits=8 and grad_bits=8 take a third as much"
        ) from error
    _alive[gpu] += 1
    weakref.finalize(memory, _before_freeing, gpu, memory.base).atexit = False
    return [
        torch.from_numpy(memory[start : start + max(one.nbytes, one.itemsize)])
        .view(one.dtype)
        .as_strided(one.shape, one.stride())
        .zero_()
        for one, start in zip(outlines, starts, strict=False)
    ]
