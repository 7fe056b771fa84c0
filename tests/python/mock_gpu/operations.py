"""What PyTorch's functions and operators do with the mock's tensors."""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mock_gpu.device import GPU, admit, current, holder_of, is_pinned, on_gpu, placed, poison, tensors_in
from thalweg import _compat
from thalweg._engine.stored_gradient import StoredGradient

_ANSWERS = {"device": GPU, "is_cuda": True, "is_cpu": False, "get_device": 0}
_MOVES = ("to", "cuda", "cpu", "type_as")
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")
_COPIES = ("copy_", "_foreach_copy_")


@contextlib.contextmanager
def _into(place):
    device = current()
    before, device.target = device.target, place
    try:
        yield
    finally:
        device.target = before


def _place_of(device):
    return "gpu" if isinstance(device, int) or torch.device(device).type == "cuda" else "cpu"


class _Functions(TorchFunctionMode):
    """Answers for a tensor's device, and keeps "cuda" away from PyTorch."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if name in _ANSWERS and first is not None:
            return _ANSWERS[name] if on_gpu(first) else func(*args, **kwargs)
        if name in ("numpy", "__array__") and on_gpu(first):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("tolist", "__repr__") and on_gpu(first):
            current().wait(name)
        if name == "data_ptr" and on_gpu(first):
            admit(first)
        if name == "is_pinned":
            return is_pinned(first)
        if name == "pin_memory":
            return first if is_pinned(first) else placed(first.clone(), "pinned")
        if name == "record_stream":
            return None
        if name in _MOVES:
            return self._move(first, (name,) if name in ("cuda", "cpu") else args[1:], kwargs)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)

        place = "pinned" if kwargs.pop("pin_memory", False) else None
        if (device := kwargs.get("device")) is not None and str(device) != "meta":
            place, kwargs["device"] = place or _place_of(device), "cpu"
        elif name in ("new_tensor", "__deepcopy__") and on_gpu(first):
            place = "gpu"
        if place is None:
            return func(*args, **kwargs)
        if name in _FROM_DATA:
            with _into("cpu"):
                data = func(*args, **kwargs)
            return (
                placed(data, place)
                if place == "pinned"
                else self._move(data, (GPU if place == "gpu" else "cpu",), {})
            )
        with _into(place):
            result = func(*args, **kwargs)
        return placed(result, place) if isinstance(result, Tensor) else result

    @staticmethod
    def _move(tensor, args, kwargs):
        if args and isinstance(args[0], Tensor):
            args = (GPU if on_gpu(args[0]) else args[0].device, args[0].dtype)
        args = (GPU, *args[1:]) if args and type(args[0]) is int else args
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        before = "gpu" if on_gpu(tensor) else "cpu"
        after = before if device is None else _place_of(device)
        options = {
            "non_blocking": non_blocking,
            "copy": copy or after != before,
            "memory_format": memory_format,
        }
        with _into(None if after == before else after):
            return tensor.to(None if after == "gpu" else device, dtype, **options)


class _Operators(TorchDispatchMode):
    """Enforces PyTorch's rules, and puts results where their inputs are."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled on the mock, and guarding against that slows each operator.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented  # A DTensor comes back with its shards.
        if StoredGradient in types:  # Its own operations are the mock's too.
            with _Functions(), self, torch._C._EnableTorchFunction(), _into(None):
                return StoredGradient.__torch_dispatch__(func, types, args, kwargs)
        kwargs, device, name = kwargs or {}, current(), func.overloadpacket.__name__
        if str(kwargs.get("device")).startswith("cuda") and not types:  # From inside another function.
            with _into("gpu"):
                return self.__torch_dispatch__(func, types, args, kwargs | {"device": torch.device("cpu")})
        inputs = tensors_in([args, list(kwargs.values())])
        gpus = [on_gpu(tensor) for tensor in inputs]
        place = device.target or ("gpu" if any(gpus) else "cpu")
        if name.startswith("record") and name.endswith("stream"):
            return None
        if "c10d" in func.namespace and not all(gpus) and "barrier" not in name:
            raise RuntimeError("No backend type associated with device type cpu")
        if name in _COPIES and any(gpus) and not all(gpus):
            return self._copy_across(func, args, kwargs)
        if name == "_to_copy" and gpus[0] != (place == "gpu"):
            target = torch.empty_like(
                args[0], dtype=kwargs.get("dtype"), memory_format=kwargs.get("memory_format")
            )
            non_blocking = bool(kwargs.get("non_blocking"))
            placed(target, "pinned" if non_blocking and gpus[0] else place)
            return self._copy_across(torch.ops.aten.copy_.default, (target, args[0], non_blocking), {})
        if device.in_use and not func.is_view and not name.endswith("_like"):
            self._check_not_in_use(func, inputs)
        if any(gpus):
            self._check(func, name, inputs, gpus)

        is_captured = device.graph is not None and place == "gpu" and torch.Tag.inplace_view not in func.tags
        result = device.graph.record(func, args, kwargs) if is_captured else func(*args, **kwargs)
        for tensor in tensors_in(result) if place != "cpu" and str(kwargs.get("device")) != "meta" else ():
            placed(tensor, place)
        return result

    @staticmethod
    def _check(func, name, inputs, gpus):
        # In backward, C++ makes tensors on the device that their neighbours really have.
        mixes = any(not gpu and tensor.dim() > 0 for tensor, gpu in zip(inputs, gpus, strict=True))
        if mixes and "index" not in name and torch._C._current_graph_task_id() == -1:
            raise RuntimeError(f"Expected all tensors to be on the same device in {func}")
        if mixes and "index" in name:
            current().check_no_wait("a copy between devices")
        has_mask = any(tensor.dtype == torch.bool for tensor in inputs[1:])
        is_sized_by_values = torch.Tag.dynamic_output_shape in func.tags and (name != "index" or has_mask)
        if is_sized_by_values or torch.Tag.data_dependent_output in func.tags:
            current().wait(f"a read by the host ({name})")

    @staticmethod
    def _check_not_in_use(func, inputs):
        if any(id(holder_of(tensor)) in current().in_use for tensor in inputs):
            raise RuntimeError(f"{func} uses pinned memory that a kernel may still be writing")

    @staticmethod
    def _copy_across(func, args, kwargs):
        device = current()
        device.check_no_wait("a copy between devices")
        target, source, *rest = args
        if not (any(rest) or kwargs.get("non_blocking")):
            device.wait("a copy between devices")
        elif isinstance(target, Tensor) and is_pinned(target):
            device.pending_copies.append((target.detach(), source.clone()))
            poison(target)
            return target
        return func(*args, **kwargs)


def _run_backward(*args, **kwargs):
    """A mode is off while it handles `backward`, and hooks need it on, but only once."""
    is_on = any(isinstance(mode, _Functions) for mode in torch.overrides._get_current_function_mode_stack())
    with contextlib.nullcontext() if is_on else _Functions():
        return torch.autograd.graph._engine_run_backward(*args, **kwargs)


def _without_memory(kind, like, device, make=_compat.without_memory):
    """PyTorch makes such a tensor out of the modes' sight."""
    with torch._C.DisableTorchFunction():
        tensor = make(kind, like, "cpu")
    holder_of(tensor).place = _place_of(device)
    return tensor


@contextlib.contextmanager
def modes():
    with (
        mock.patch("torch.autograd._engine_run_backward", _run_backward),
        mock.patch.object(_compat, "without_memory", _without_memory),
        _Functions(),
        _Operators(),
    ):
        yield
