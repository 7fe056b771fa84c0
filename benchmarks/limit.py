"""The limit: a loop that reads and writes the same arrays as a step, with one addition each."""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_MAX_STREAMS = 8


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(os.environ.get("THALWEG_BUILD", "build/cpp") + "/benchmarks/cpp/libthalweg_limit.so")


def limit(jobs: Sequence[Sequence[Tensor]]) -> Callable[[], None]:
    """Return the loop over these lists of dense tensors. Each list's first is only read."""
    device = jobs[0][0].device
    chunk_size = 8192 if device.type == "cuda" else 65536
    chunks = [-(-job[0].numel() // chunk_size) for job in jobs]
    rows = []
    for job, first_chunk in zip(jobs, itertools.accumulate([0, *chunks[:-1]]), strict=True):
        padding = [0] * (_MAX_STREAMS - len(job))
        addresses, widths = [t.data_ptr() for t in job], [t.element_size() for t in job]
        rows.append([job[0].numel(), first_chunk, len(job), *addresses, *padding, *widths, *padding])
    table = torch.tensor(rows, device=device)
    owners = torch.repeat_interleave(torch.tensor(chunks)).to(device)
    wide = ctypes.c_int64

    def on_cpu() -> None:
        sizes = wide(len(jobs)), wide(len(owners)), wide(chunk_size)
        _library().limit_cpu(wide(table.data_ptr()), *sizes, torch.get_num_threads(), 0)

    def on_gpu() -> None:
        pointers = wide(table.data_ptr()), wide(owners.data_ptr())
        if _library().limit_cuda(*pointers, wide(len(owners)), wide(chunk_size), 0):
            raise RuntimeError("the limit's launch failed")

    return on_gpu if device.type == "cuda" else on_cpu
