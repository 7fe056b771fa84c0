"""Shows the mock's tensors to the bindings as CUDA ones. A kernel may reach only those they have seen."""

import contextlib
import ctypes
from unittest import mock

import torch
from torch import Tensor

from mock_gpu.device import STREAM, admit, current, holder_of, is_pinned, on_gpu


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
_CPU, _CUDA = 1, 2
_VIEW = 5  # The word of DLPack's exchange table that holds that function. The next holds the other.


_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _copy_exchange_table():
    """The bindings look the table up once, so they must find our copy before their first use."""
    name = ctypes.c_char_p(b"dlpack_exchange_api")
    capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    words = ctypes.c_uint64 * 7
    table = words(*words.from_address(_pointer_of(Tensor.__dlpack_c_exchange_api__, name)))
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
    gpu = on_gpu(tensor)
    if gpu:
        admit(tensor)
        out[0].device_type, out[0].device_id = _CUDA, 0
    elif is_pinned(tensor):
        admit(tensor)
        current().shown.append(holder_of(tensor))
    return 0


@_StreamFunction
def _current_stream(device_type, index, out):
    """The engine asks for this just before it launches."""
    device = current()
    device.in_use |= {id(holder): holder for holder in device.shown}
    device.shown.clear()
    out[0] = STREAM
    return 0


def _from_dlpack(source, *, real=torch.utils.dlpack.from_dlpack):
    """The bindings lend the engine's scratch memory to a collective this way."""
    if source.__dlpack_device__()[0] != _CUDA:
        return real(source)
    capsule = source.__dlpack__()
    _View.from_address(_pointer_of(capsule, b"dltensor")).device_type = _CPU
    tensor = real(capsule)
    holder_of(tensor).place = "gpu"
    return tensor


@contextlib.contextmanager
def exchange():
    real = _table[_VIEW:]
    _table[_VIEW:] = [ctypes.cast(function, ctypes.c_void_p).value for function in (_view, _current_stream)]
    try:
        with mock.patch("torch.utils.dlpack.from_dlpack", _from_dlpack):
            yield
    finally:
        _table[_VIEW:] = real
