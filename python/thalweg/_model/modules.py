"""What we need to know of a user's model: its buffers, its shards and its modes."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thalweg import _compat
from thalweg._engine.tensors import is_sharded, local, mark_written
from thalweg._model.wrappers import without_wrappers


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that a state dict holds."""
    found = {
        id(buffer): (without_wrappers(f"{prefix}.{name}".lstrip(".")), buffer)
        for prefix, module in model.named_modules()
        for name, buffer in _compat.own_buffers(module).items()
        if buffer is not None and name not in _compat.unsaved_buffers(module)
    }
    return dict(found.values())


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and the saved buffers, under the names that an average gives them."""
    return {without_wrappers(name): param for name, param in model.named_parameters()} | saved_buffers(model)


def copied_state_dict(model: nn.Module, copy_of: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Its state dict with each tensor replaced. `copy_of` gets the model's own, and a tied one once."""
    state = model.state_dict(keep_vars=True)
    copies: dict[int, Tensor] = {}
    for name, value in list(state.items()):
        if isinstance(value, Tensor):
            state[name] = copies[id(value)] = copies[id(value)] if id(value) in copies else copy_of(value)
    return state


def sharded_modules(model: nn.Module) -> list[Any]:
    """The modules under FSDP, which hold gathered copies of their parameters until `reshard()`."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Importing it is slow, and its users already have.
    kinds = () if fsdp is None else (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)
    return [module for module in model.modules() if isinstance(module, kinds)] if kinds else []


def reshard(model: nn.Module) -> None:
    for module in sharded_modules(model):
        if hasattr(type(module), "reshard"):
            module.reshard()
        else:
            _compat.reshard_fsdp1(module)


def reshard_all_with(params: Sequence[Tensor]) -> None:
    """For a caller that has the parameters and not the model: reshard FSDP2's modules."""
    for module in _compat.all_fsdp2_modules() if any(map(is_sharded, params)) else ():
        module.reshard()


def copy_into(shard: Tensor, source: Tensor) -> None:
    """Call it with autograd off."""
    if shard.layout == torch.strided and 0 in shard.stride():
        # An expanded buffer, such as position ids, can be written only through its distinct elements.
        distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in shard.stride())
        shard, source = shard.detach()[distinct], source[distinct]
    shard.copy_(source)


def assign(target: Tensor, source: Tensor) -> None:
    """Copy a local shard's values into a tensor, rounding to nearest."""
    with _compat.inference_mode(local(target).is_inference()):
        copy_into(local(target).detach(), source.detach())
    mark_written(target)


def write_in_training_mode(
    model: nn.Module, pairs: Sequence[tuple[Tensor, Tensor]], own_modes: Sequence[bool]
) -> None:
    """Assign each pair, and set the modes. A layer that caches or folds weights then uses the new ones."""
    modes = Modes(model)
    modes.switch(training=True)
    for target, source in pairs:
        assign(target, source)
    modes.set(own_modes)


def acts_on_mode(module: nn.Module) -> bool:
    """Whether `train()` or `eval()` may do more than set a flag, such as fold a weight or drop a cache."""
    kind = type(module)
    return (
        kind.train is not nn.Module.train
        or kind.eval is not nn.Module.eval
        or not {"train", "eval"}.isdisjoint(vars(module))
        or "training" not in vars(module)  # TorchScript keeps it elsewhere.
    )


def is_stock(model: nn.Module) -> bool:
    """Whether it is PyTorch's own layers alone, which write neither their weights nor their inputs."""
    return not _compat.has_forward_hooks(model.modules()) and all(
        type(module).__module__.startswith("torch.nn.modules.")
        and "forward" not in vars(module)
        and not (getattr(module, "max_norm", None) or getattr(module, "inplace", False))
        for module in model.modules()
    )


class Modes:
    """Switches a model between training and evaluation. The root comes first in `modules`."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self.matter = any(map(acts_on_mode, self.modules))

    def get(self) -> list[bool]:
        return [module.training for module in self.modules]

    def switch(self, training: bool) -> None:
        """As the model's own `train()` or `eval()` does, which may keep some modules as they are."""
        if self.matter:
            self.modules[0].train() if training else self.modules[0].eval()
        else:
            self.set([training] * len(self.modules))

    def set(self, modes: Sequence[bool]) -> None:
        if not self.matter:
            for module, mode in zip(self.modules, modes, strict=True):
                vars(module)["training"] = mode
            return
        self.switch(modes[0])
        for module, mode in zip(self.modules, modes, strict=True):
            if module.training != mode:
                module.train() if mode else module.eval()
                module.training = mode
