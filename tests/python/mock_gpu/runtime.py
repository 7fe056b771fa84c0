"""The calls of `torch.cuda`, and NCCL. All streams are one, and gloo carries the collectives."""

import contextlib
import functools
from unittest import mock

import torch
import torch._dynamo  # It takes note of these calls when it is imported.
import torch.distributed as dist

from mock_gpu import graph
from mock_gpu.device import GPU, current, on_gpu


class _Queue(contextlib.nullcontext):
    """A stream, or an event on one."""

    device = GPU
    stream_id, device_index, device_type = 0, 0, 1

    def __init__(self, *args, **kwargs):
        super().__init__()

    def synchronize(self):
        current().wait("synchronize")

    def is_capturing(self):
        return current().graph is not None

    def record_event(self, event=None):
        return _Queue()

    def _nothing(self, *args):
        pass

    record = wait = wait_event = wait_stream = _nothing


def _set_sync_debug_mode(mode):
    current().refuses_waits = mode == "error"


def _group_by_device(group, lists, *args):
    """C++ does this for PyTorch's optimizers, and would say "cpu"."""
    return {
        (GPU if on_gpu(tensors[0][0]) else device, dtype): (tensors, indices)
        for (device, dtype), (tensors, indices) in group(lists, *args).items()
    }


def _reset_peak(device=None):
    current().peak = current().allocated


def _start_gloo(start, backend=None, *args, device_id=None, **kwargs):
    return start("gloo", *args, **kwargs)


def _constant(value):
    return lambda *args, **kwargs: value


@contextlib.contextmanager
def calls(*, is_announced):
    stream, grouping = _Queue(), torch._C._group_tensors_by_device_and_dtype
    cuda = {
        "is_available": _constant(is_announced),
        "is_initialized": _constant(True),
        "is_bf16_supported": _constant(True),
        "device_count": _constant(1),
        "current_device": _constant(0),
        "get_device_name": _constant("Mock GPU"),
        "get_device_capability": _constant((9, 0)),
        "get_rng_state": _constant(torch.get_rng_state()),
        "default_generators": [torch.Generator()],
        "current_stream": _constant(stream),
        "synchronize": lambda device=None: stream.synchronize(),
        "is_current_stream_capturing": stream.is_capturing,
        "set_sync_debug_mode": _set_sync_debug_mode,
        "CUDAGraph": graph.Graph,
        "graph": graph.capture,
        "memory_stats": lambda device=None: {"allocation.all.allocated": current().allocations},
        "memory_allocated": lambda device=None: current().allocated,
        "max_memory_allocated": lambda device=None: current().peak,
        "reset_peak_memory_stats": _reset_peak,
    }
    cuda |= dict.fromkeys(("Stream", "Event", "stream", "device"), _Queue)
    idle = "_lazy_init", "set_device", "set_rng_state", "manual_seed_all", "empty_cache"
    cuda |= dict.fromkeys(idle, _constant(None))
    nccl = {
        "init_process_group": functools.partial(_start_gloo, dist.init_process_group),
        "get_backend_config": _constant("cuda:nccl"),
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch.accelerator, current_stream=_constant(stream)),
        mock.patch.multiple(dist, **nccl),
        mock.patch(
            "torch._C._group_tensors_by_device_and_dtype", functools.partial(_group_by_device, grouping)
        ),
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
    ):
        yield
