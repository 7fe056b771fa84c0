"""The one way to put other weights into a user's model, and to give it back exactly as it was.

Weights are written in training mode, and the modes are then restored. A module that folds one weight into
another when it evaluates, or keeps a table made from them, then does so with the new ones.
"""

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from thalweg import _compat
from thalweg._engine.tensors import is_sharded, local, mark_written
from thalweg._interrupts import Undo, undone_after
from thalweg._model import modules
from thalweg._model.roles import same_bits


class Copies:
    """Some tensors' values, to be put back any number of times."""

    def __init__(self, tensors: Iterable[Tensor], *, via_cpu: bool = False) -> None:
        self.tensors = list({id(tensor): tensor for tensor in tensors if not is_lazy(tensor)}.values())
        self._copies = [local(t).detach().to("cpu" if via_cpu else t.device, copy=True) for t in self.tensors]
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        return list(map(_compat.version_of, self.tensors))

    def by_id(self) -> dict[int, Tensor]:
        return dict(zip(map(id, self.tensors), self._copies, strict=True))

    def were_written(self) -> bool:
        """Quick, but blind to a write through `.data`."""
        return self._read_versions() != self._versions

    def changed(self) -> list[Tensor]:
        pairs = zip(self.tensors, self._copies, strict=True)
        return [
            t
            for t, copy in pairs
            if t.layout == torch.strided and not same_bits(local(t).to(copy.device), copy)
        ]

    def put_back(self) -> None:
        if not self.tensors:
            return
        with _compat.inference_mode(True):  # This way both kinds of tensor can be written.
            for tensor, copy in zip(self.tensors, self._copies, strict=True):
                shard = local(tensor)
                if (shard.shape, shard.dtype) != (
                    copy.shape,
                    copy.dtype,
                ):  # It was resized or cast meanwhile.
                    with _compat.inference_mode(False):
                        tensor.data = copy.to(shard.device, copy=True)
                else:
                    modules.copy_into(shard, copy)
        mark_written(*self.tensors)
        self._versions = self._read_versions()


class Buffers:
    """Which buffers a model has. A forward pass may add or replace some."""

    def __init__(self, all_modules: Iterable[nn.Module]) -> None:
        self._held = [(buffers, dict(buffers)) for buffers in map(_compat.own_buffers, all_modules)]

    def put_back(self) -> None:
        for buffers, own in self._held:
            for key in [key for key in dict(buffers) if key not in own] if len(buffers) != len(own) else ():
                del buffers[key]
            for key, buffer in own.items():
                buffers[key] = buffer


class WeightSwap:
    """Running `undo` leaves these parameters, and the model's buffers and modes, as they are now."""

    def __init__(
        self, model: nn.Module, params: Iterable[Tensor], undo: Undo, *, via_cpu: bool = False
    ) -> None:
        modules.reshard(model)
        self.modes = modules.Modes(model)
        self.buffers = Buffers(self.modes.modules)
        self.undo = undo
        self._model = model
        self._own_modes = self.modes.get()
        params = list(params)
        near = folded_into(self.modes.modules, params) if self.modes.matter else []
        self._own = Copies([*params, *near, *model.buffers()], via_cpu=via_cpu)
        self._unfolded = Copies(())
        undo.append(self._restore)
        if self.modes.matter and not all(self._own_modes):
            self.modes.switch(training=True)
            self._unfolded = Copies(self._own.changed(), via_cpu=via_cpu)

    def switch_autograd_off(self) -> None:
        self.undo.append(functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()))
        torch.set_grad_enabled(False)

    def own_values(self) -> dict[int, Tensor]:
        """By a tensor's id, what its local shard will be set back to."""
        return self._own.by_id()

    def to_training(self) -> None:
        """Make the model ready to be written. Unfolding a weight is not exact, so that is put back."""
        self.modes.switch(training=True)
        self._unfolded.put_back()

    def write(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Give each of some swapped tensors new values, and leave the model in its own modes."""
        self.to_training()
        for target, source in pairs:
            modules.assign(target, source)
        self.modes.set(self._own_modes)

    def _restore(self) -> None:
        modules.reshard(self._model)
        try:
            if self.modes.matter:
                self.modes.switch(training=True)
                self.buffers.put_back()
                self._own.put_back()
                self._unfolded.put_back()
            self.modes.set(self._own_modes)
        finally:
            self.buffers.put_back()
            self._own.put_back()


def folded_into(all_modules: Iterable[nn.Module], params: list[Tensor]) -> list[Tensor]:
    """What these may be folded into: the parameters of a module that acts on its mode, and its children's."""
    swapped = set(map(id, params))
    found: list[Tensor] = []
    for module in filter(modules.acts_on_mode, all_modules):
        own = [param for member in (module, *module.children()) for param in member.parameters(recurse=False)]
        found += own if not swapped.isdisjoint(map(id, own)) else []
    return found


def swapping(
    model: nn.Module, params: Iterable[Tensor], *, via_cpu: bool = False
) -> contextlib.AbstractContextManager[WeightSwap]:
    """On exit, also by an error or Ctrl-C, these parameters and the buffers and modes are as they were."""
    return undone_after(lambda undo: WeightSwap(model, params, undo, via_cpu=via_cpu))


def copy_in_state_dicts(model: nn.Module, params: Iterable[Tensor], undo: Undo, *, on_cpu: bool) -> None:
    """Until `undo`, a state dict of any part of the model has copies of these parameters and the buffers.

    It would otherwise share their memory, and change back when the swap ends.
    """
    copier = _Copier(params, on_cpu)

    def unhook(module: nn.Module, own: dict[int, Any]) -> None:
        own.update(
            {key: hook for key, hook in _compat.state_dict_hooks(module).items() if hook is not copier}
        )
        _compat.set_state_dict_hooks(module, own)

    for module in model.modules():
        if _compat.own_parameters(module) or _compat.own_buffers(module):
            own = _compat.state_dict_hooks(module)
            undo.append(functools.partial(unhook, module, own))
            _compat.set_state_dict_hooks(module, _Hooks([(id(copier), copier), *own.items()]))


class _Copier:
    """A hook of `state_dict`."""

    def __init__(self, params: Iterable[Tensor], on_cpu: bool) -> None:
        self._swapped = set(map(id, params))
        self._on_cpu = on_cpu
        self._copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
        params = (pair for pair in _compat.own_parameters(module).items() if id(pair[1]) in self._swapped)
        for name, tensor in itertools.chain(params, _compat.own_buffers(module).items()):
            value = state.get(prefix + name)
            if isinstance(value, Tensor) and value is not tensor:  # `keep_vars` asks for the tensor itself.
                copy = self._copies.get(id(tensor))  # Tied names share one.
                if copy is None or not any(copy is other for other in state.values()):
                    device = "cpu" if self._on_cpu and not is_sharded(value) else value.device
                    copy = self._copies[id(tensor)] = value.to(device, copy=True)
                state[prefix + name] = copy


class _Hooks(collections.OrderedDict[int, Any]):
    """A module's hooks. A copy or a pickle of the model does not get ours."""

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, ([item for item in self.items() if not isinstance(item[1], _Copier)],)
