"""Tensors in pinned host memory, which a GPU's kernels reach over the bus."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from thalweg import _core

_ALIGNMENT = 256


def pinned_zeros(outlines: Sequence[Tensor], gpu: int) -> list[Tensor]:
    """Return zeros with the dtypes and layouts of these dense meta tensors.

    PyTorch's pinned allocator rounds each size up to a power of two, which nearly doubles some models. These
    share one allocation from the driver, which is freed with the last of them.
    """
    starts = [0, *itertools.accumulate(-(one.nbytes // -_ALIGNMENT) * _ALIGNMENT for one in outlines)]
    memory = _core.pinned_bytes(gpu, starts[-1] + _ALIGNMENT)
    return [
        torch.from_numpy(memory[start : start + max(one.nbytes, one.itemsize)])
        .view(one.dtype)
        .as_strided(one.shape, one.stride())
        .zero_()
        for one, start in zip(outlines, starts, strict=False)
    ]
