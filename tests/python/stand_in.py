"""A GPU for machines that have none: CPU tensors that say they are on `cuda:0`, and the stand-in driver.

The library compiles, loads and launches its real kernels, and `tests/stand_in` runs their PTX. A kernel may
reach only the tensors that the bindings have been shown. As on a GPU, PyTorch refuses to mix these tensors
with others.
"""

import contextlib
import ctypes
import functools
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LIBRARY = Path(__file__).parents[2] / "build/cpp/tests/stand_in/libcuda.so.1"
GPU = torch.device("cuda", 0)
STREAM = 0x57EA
_STREAM_OBJECT = mock.Mock(device=GPU)


class Counts(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64) for name in ("launches", "passes", "allocations", "waits", "last_stream")
    ]


@functools.cache
def driver():
    library = ctypes.CDLL(LIBRARY)
    library.stand_in_counts.restype = Counts
    library.stand_in_replay.restype = ctypes.c_char_p
    library.stand_in_admit.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int
    return library


def _place(tensor):
    """None, "gpu" or "pinned"."""
    with torch._C.DisableTorchFunction():
        dense = tensor.layout == torch.strided and torch._C._has_storage(tensor)
        return getattr(tensor.untyped_storage() if dense else tensor, "place", None)


def _placed(tensor, place):
    with torch._C.DisableTorchFunction():
        (tensor.untyped_storage() if tensor.layout == torch.strided else tensor).place = place
    return tensor


class _Functions(TorchFunctionMode):
    """Answers for a tensor's device, and moves it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        on_gpu = bool(args) and isinstance(args[0], Tensor) and _place(args[0]) == "gpu"
        if on_gpu and name in ("device", "is_cuda", "is_cpu"):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        if on_gpu and name == "numpy":
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "is_pinned":
            return _place(args[0]) == "pinned"
        if name in ("to", "cuda", "cpu"):
            return self._move(args[0], args[1:] if name == "to" else (name,), kwargs)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return _placed(func(*args, **kwargs), "pinned")
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            place = "gpu" if torch.device(kwargs["device"]).type == "cuda" else None
            result = func(*args, **kwargs | {"device": "cpu"})
            return _placed(
                result.clone() if name == "as_tensor" and _place(result) != place else result, place
            )
        result = func(*args, **kwargs)
        return _placed(result, "gpu") if on_gpu and name == "__deepcopy__" else result

    @staticmethod
    def _move(tensor, args, kwargs):
        if args and isinstance(args[0], Tensor):
            args = (GPU if _place(args[0]) == "gpu" else args[0].device, args[0].dtype)
        copy = kwargs.pop("copy", False)
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        before = "gpu" if _place(tensor) == "gpu" else None
        after = before if device is None else "gpu" if device.type == "cuda" else None
        result = tensor.to(
            None if after else device, dtype, copy=copy or after != before, memory_format=memory_format
        )
        return result if result is tensor else _placed(result, after)


class _Operations(TorchDispatchMode):
    """Puts results where their inputs are."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result = func(*args, **kwargs or {})
        if func.overloadpacket.__name__ in ("copy_", "_foreach_copy_") or "gpu" not in map(_place, inputs):
            return result
        mixes = any(_place(tensor) != "gpu" and tensor.dim() > 0 for tensor in inputs)
        if mixes and "index" not in func.__name__ and torch._C._current_graph_task_id() == -1:
            raise RuntimeError(f"Expected all tensors to be on the same device in {func}")
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                _placed(leaf, "gpu")
        return result


class _View(ctypes.Structure):
    """DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim", "dtype")),
    )


_ViewFunction = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_View))
_StreamFunction = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p)
)
_VIEW = 5  # The word of DLPack's exchange table that holds that function. The next holds the other.


def _copy_exchange_table():
    """The bindings look the table up once, so they must find our copy before their first use."""
    name = ctypes.c_char_p(b"dlpack_exchange_api")
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    words = ctypes.c_uint64 * 7
    table = words(*words.from_address(pointer_of(Tensor.__dlpack_c_exchange_api__, name)))
    table.name = name  # The capsule does not keep it alive.
    Tensor.__dlpack_c_exchange_api__ = capsule_of(table, name, None)
    return table


_table = _copy_exchange_table()
_real_view = _ViewFunction(_table[_VIEW])


@_ViewFunction
def _view(tensor, out):
    try:
        _real_view(tensor, out)
    except (RuntimeError, BufferError):
        return -1
    place = _place(tensor)
    if place and out[0].data and tensor.numel():
        last = sum(
            (length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        driver().stand_in_admit(out[0].data, (last + 1) * tensor.element_size(), -1)
    if place == "gpu":
        out[0].device_type, out[0].device_id = 2, 0
    return 0


@_StreamFunction
def _current_stream(device_type, device, out):
    out[0] = STREAM
    return 0


def _run_backward(*args, **kwargs):
    """A mode is off while it handles `backward`, and hooks need it on."""
    with _Functions():
        return torch.autograd.graph._engine_run_backward(*args, **kwargs)


class _Graph:
    """Holds Thalweg's launches alone. PyTorch's own operations run at once."""

    def replay(self):
        assert driver().stand_in_replay() is None


@contextlib.contextmanager
def _capture(graph):
    driver().stand_in_begin_capture()
    try:
        with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
            yield
    finally:
        driver().stand_in_end_capture()


@contextlib.contextmanager
def gpu():
    """While it lasts, `cuda` is the stand-in."""
    driver().stand_in_forget()
    real = _table[_VIEW:]
    _table[_VIEW:] = [ctypes.cast(function, ctypes.c_void_p).value for function in (_view, _current_stream)]
    calls = {
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: None,
        "is_available": lambda: False,  # Or PyTorch's optimizers would ask the runtime for a stream.
        "device_count": lambda: 1,
        "get_device_capability": lambda device=None: (9, 0),
        "current_stream": lambda device=None: _STREAM_OBJECT,
        "default_generators": [torch.Generator()],
        "CUDAGraph": _Graph,
        "graph": _capture,
        "_lazy_init": lambda: None,
    }
    try:
        has_amp = mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False)
        in_backward = mock.patch("torch.autograd._engine_run_backward", _run_backward)
        with mock.patch.multiple(torch.cuda, **calls), has_amp, in_backward, _Functions(), _Operations():
            yield
    finally:
        _table[_VIEW:] = real
