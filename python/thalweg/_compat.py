"""Every private name of another library that we use. tests/python/test_compat.py checks what each means.

The bindings also read a DTensor's `_local_tensor` and `_spec`, in torch.cpp.
"""

import contextlib
import operator
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.utils import _pytree

Function = TypeVar("Function", bound=Callable[..., Any])
_NO_SPAN = contextlib.nullcontext()

# Tensors and autograd.

inference_mode = torch._C._InferenceMode
"""Unlike the public one, Ctrl-C cannot leave it half entered or half left."""
negated_view = torch._neg_view
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
no_torch_function = torch._C._disabled_torch_function_impl
current_backward_pass = torch._C._current_graph_task_id


def version_of(tensor: Tensor) -> int:
    """How often it has been written. A tensor from inference mode keeps no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def has_own_version(tensor: Tensor) -> bool:
    """A view shares its count with the other views of its base."""
    return tensor._base is None and not tensor.is_inference()


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that shares its memory until either is written, where that is safe.

    Writing copies the whole storage, and crashes if that is not resizable, as after `torch.load`.
    """
    storage = tensor.untyped_storage()
    try:
        return (
            torch._lazy_clone(tensor)
            if storage.resizable() and storage.nbytes() == tensor.nbytes and 0 not in tensor.stride()
            else tensor.clone()
        )
    except RuntimeError:  # It is in shared memory, for one.
        return tensor.clone()


def not_compiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, which would spend seconds loading Dynamo when we are imported."""
    return cast(Function, torch._compile._disable_dynamo(function))


def without_memory(kind: type[Tensor], like: Tensor, device: torch.device) -> Any:
    """An instance of a subclass with `__torch_dispatch__`, which has only a layout, a dtype and a device."""
    return Tensor._make_wrapper_subclass(kind, like.shape, like.stride(), dtype=like.dtype, device=device)


def written_by(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that this call of an ATen operator changes."""
    declared = operation._schema.arguments
    given = dict(zip((one.name for one in declared), args, strict=False)) | kwargs
    return tree_leaves(
        [given.get(one.name, ()) for one in declared if one.alias_info and one.alias_info.is_write]
    )


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: call this when the pass ends, unless it fails or is only a reentrant checkpoint's."""

    def if_outermost() -> None:
        if torch._C._current_autograd_node() is None:
            callback()

    torch.autograd.Variable._execution_engine.queue_callback(if_outermost)


def span(name: str) -> contextlib.AbstractContextManager[object]:
    """A range in PyTorch's profiler. While that is off, a real one would take microseconds."""
    return torch.profiler.record_function(name) if torch._C._autograd._profiler_enabled() else _NO_SPAN


def cpu_multiplies_bf16() -> bool:
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return bool(native and torch.ops.mkldnn._is_mkldnn_bf16_supported())


# Optimizers.


class UnscalesIfFused:
    """Asks a `GradScaler` to leave unscaling and skipping to the step.

    Only with fused=True, as in PyTorch: trainers take this flag to mean that they must not clip.
    """

    defaults: dict[str, Any]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return bool(self.defaults["fused"])

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self.defaults["fused"] = value


def takes_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Not if it is a wrapper that never ran its base class's constructor."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


BITSANDBYTES_STATE = "__bnb_optimizer_quant_state__"
TORCHAO_STATE = "torchao.optim.subclass_8bit.OptimState8bit"
"""Its attributes are `codes`, `scale` and `qmap`."""

# Modules.

BatchNorm = _NormBase
Convolution = _ConvNd
COMPILED_CHILD = "_orig_mod"
CHECKPOINTED_CHILD = "_checkpoint_wrapped_module"
MODULE_FIELDS = "_parameters", "_modules"
"""What a pickled module's attributes hold."""

own_parameters: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
own_children: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
unsaved_buffers: Callable[[nn.Module], set[str]] = operator.attrgetter("_non_persistent_buffers_set")
state_dict_hooks: Callable[[nn.Module], dict[int, Any]] = operator.attrgetter("_state_dict_hooks")


def set_state_dict_hooks(module: nn.Module, hooks: dict[int, Any]) -> None:
    vars(module)["_state_dict_hooks"] = hooks


def shapes_its_state_dict(module: nn.Module) -> bool:
    """Whether code of its own has a say in what it saves."""
    kind, base = type(module), nn.Module
    overrides = kind.state_dict, kind._save_to_state_dict, kind.get_extra_state
    return bool(module._state_dict_hooks or module._state_dict_pre_hooks) or overrides != (
        base.state_dict,
        base._save_to_state_dict,
        base.get_extra_state,
    )


def has_forward_hooks(modules: Iterable[nn.Module]) -> bool:
    shared = nn.modules.module
    return bool(shared._global_forward_hooks or shared._global_forward_pre_hooks) or any(
        module._forward_hooks or module._forward_pre_hooks for module in modules
    )


# DTensors and FSDP.

local_shard: Callable[[Tensor], Tensor] = operator.attrgetter("_local_tensor")
spec_of: Callable[[Tensor], Any] = operator.attrgetter("_spec")


def shard_offsets(tensor: Any) -> Sequence[int]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]


def is_under_fsdp1(param: Tensor) -> bool:
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


def reshard_fsdp1(module: Any) -> None:
    """FSDP1 has no public call for this. Between a forward pass and its backward pass it gathers again."""
    if module._is_root is None or (handle := module._handle) is None:
        return
    if module.training_state.name == "IDLE" and handle.uses_sharded_strategy and not handle.needs_unshard():
        sys.modules["torch.distributed.fsdp._runtime_utils"]._reshard(module, handle, True)


def all_fsdp2_modules() -> list[Any]:
    registry = sys.modules.get("torch.distributed._composable_state")
    modules = [] if registry is None else registry._module_state_mapping
    return [module for module in modules if hasattr(type(module), "reshard")]


# Pickles. These are the ones in Python: with the others, a few bytes can ask for a table of gigabytes.

Pickler = pickle._Pickler
Unpickler = pickle._Unpickler

# Trainers. A callback can neither wrap an evaluation nor see where a run resumes from.

TRAINER_METHODS = {
    "clip_grad_norm": "_clip_grad_norm",
    "get_grad_norm": "_get_grad_norm",
    "get_output_dir": "_get_output_dir",
    "load_best_model": "_load_best_model",
    "load_optimizer_and_scheduler": "_load_optimizer_and_scheduler",
    "save_checkpoint": "_save_checkpoint",
}
"""Those of Hugging Face's `Trainer`, by the names that we use."""
WITHOUT_PUSH = {"_internal_call": True}
"""For its `save_model`."""
checkpoint_connector: Callable[[Any], Any] = operator.attrgetter("_checkpoint_connector")
"""That of Lightning's `Trainer`, whose `dump_checkpoint` makes every checkpoint."""
