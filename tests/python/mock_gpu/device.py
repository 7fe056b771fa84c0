"""The mock's state: where each tensor lies, what is allocated, and what the host has yet to wait for."""

import ctypes
import dataclasses
import functools
import os
import weakref
from pathlib import Path

import torch

_BUILD = Path(os.environ.get("THALWEG_BUILD", Path(__file__).parents[3] / "build/cpp"))
LIBRARY = _BUILD / "tests/mock_driver/libcuda.so.1"
GPU = torch.device("cuda", 0)
STREAM = 0x57EA


class Counts(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("launches", "passes", "allocations", "pinned_bytes", "copies", "waits", "last_stream")
    )


@functools.cache
def driver():
    library = ctypes.CDLL(LIBRARY)
    library.mock_driver_counts.restype = Counts
    library.mock_driver_captured.restype = ctypes.c_int64
    library.mock_driver_replay.restype = ctypes.c_char_p
    library.mock_driver_replay.argtypes = ctypes.c_int64, ctypes.c_int64
    library.mock_driver_admit.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int
    library.mock_driver_is_pinned.restype = ctypes.c_bool
    library.mock_driver_is_pinned.argtypes = (ctypes.c_void_p,)
    return library


@dataclasses.dataclass
class Device:
    allocations: int = 0
    allocated: int = 0
    peak: int = 0
    pinned_bytes: int = 0
    """What PyTorch's pinned allocator has taken. It rounds each size up to a power of two."""
    refuses_waits: bool = False
    graph: object = None
    """The one that is being captured."""
    target: str | None = None
    """Where the function that is running was told to put its result."""
    pending_copies: list = dataclasses.field(default_factory=list)
    shown: list = dataclasses.field(default_factory=list)
    """Pinned storages that the bindings have seen since the last launch."""
    in_use: dict = dataclasses.field(default_factory=dict)
    """By id, those that a kernel may still be writing."""

    def check_no_wait(self, what):
        if self.graph is not None:
            raise RuntimeError(f"CUDA error: {what} is not permitted when stream is capturing")
        if self.refuses_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation: {what}")

    def wait(self, what):
        self.check_no_wait(what)
        self.in_use.clear()
        while self.pending_copies:
            target, values = self.pending_copies.pop(0)
            with unmocked():
                target.copy_(values)

    def _free(self, size):
        self.allocated -= size


_current = [Device()]


def current():
    return _current[0]


def start():
    driver().mock_driver_forget()
    _current[0] = Device()
    return current()


class unmocked:
    """Inside, tensors are the CPU tensors that they really are."""

    def __enter__(self):
        self._guards = (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch.inference_mode(),
        )
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error):
        for guard in reversed(self._guards):
            guard.__exit__(*error)


def holder_of(tensor):
    """The object that bears a tensor's place: its storage, so that views share it."""
    with torch._C.DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", tensor)
        dense = tensor.layout == torch.strided and torch._C._has_storage(tensor)
        return tensor.untyped_storage() if dense else tensor


def on_gpu(tensor):
    return getattr(holder_of(tensor), "place", None) == "gpu"


def is_pinned(tensor):
    holder = holder_of(tensor)
    if hasattr(holder, "place"):
        return holder.place == "pinned"
    is_ours = (
        isinstance(holder, torch.UntypedStorage) and type(tensor) is torch.Tensor and not holder.resizable()
    )
    return is_ours and driver().mock_driver_is_pinned(holder.data_ptr())


def placed(tensor, place):
    """Mark a tensor as "gpu", "pinned" or "cpu", and count it if it is new there."""
    holder, device = holder_of(tensor), current()
    if getattr(holder, "place", "cpu") != place:
        holder.place = place
        size = holder.nbytes() if isinstance(holder, torch.UntypedStorage) else 0
        if size and place == "pinned":
            device.pinned_bytes += 1 << (size - 1).bit_length()
        if size and place == "gpu":
            device.allocations += 1
            device.allocated += size
            device.peak = max(device.peak, device.allocated)
            weakref.finalize(holder, device._free, size)
    return tensor


def admit(tensor):
    """Let kernels reach a tensor's memory."""
    with torch._C.DisableTorchFunction():
        if tensor.numel() and tensor.data_ptr():
            ends = [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
            driver().mock_driver_admit(tensor.data_ptr(), (sum(ends) + 1) * tensor.itemsize, -1)


def tensors_in(value):
    """Those of an operation's arguments or results."""
    if isinstance(value, torch.Tensor):
        return [value]
    return [one for item in value for one in tensors_in(item)] if isinstance(value, tuple | list) else []


def poison(tensor):
    """Fill it as memory that has yet to be written."""
    with unmocked():
        tensor.fill_(float("nan") if tensor.is_floating_point() or tensor.is_complex() else 1)
