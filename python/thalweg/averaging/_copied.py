"""A state dict shares the model's memory, so one from inside `applied()` would revert with the model."""

import contextlib
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from thalweg._engine.tensors import is_sharded


class _Copier:
    """A hook of `state_dict`."""

    def __init__(self, params: Iterable[Tensor], on_cpu: bool) -> None:
        self._lent = set(map(id, params))
        self._on_cpu = on_cpu
        self._copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
        params = ((name, param) for name, param in module._parameters.items() if id(param) in self._lent)
        for name, tensor in itertools.chain(params, module._buffers.items()):
            value = state.get(prefix + name)
            if isinstance(value, Tensor) and value is not tensor:  # `keep_vars` asks for the tensor itself.
                copy = self._copies.get(id(tensor))  # Tied names share one.
                if copy is None or not any(copy is other for other in state.values()):
                    device = "cpu" if self._on_cpu and not is_sharded(value) else value.device
                    copy = self._copies[id(tensor)] = value.to(device, copy=True)
                state[prefix + name] = copy


class _Hooks(OrderedDict[int, Any]):
    """A module's hooks. A copy or a pickle of the model does not get ours."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ([item for item in self.items() if not isinstance(item[1], _Copier)],)


@contextlib.contextmanager
def _hooked(module: nn.Module, copier: _Copier) -> Iterator[None]:
    own = module._state_dict_hooks
    module._state_dict_hooks = _Hooks([(id(copier), copier), *own.items()])
    try:
        yield
    finally:
        own.update((key, hook) for key, hook in module._state_dict_hooks.items() if hook is not copier)
        module._state_dict_hooks = own


@contextlib.contextmanager
def copied_state_dicts(model: nn.Module, params: Iterable[Tensor], on_cpu: bool) -> Iterator[None]:
    """Inside, a state dict of the model or of any part has copies of these parameters and of the buffers."""
    copier = _Copier(params, on_cpu)
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if module._parameters or module._buffers:
                undo.enter_context(_hooked(module, copier))
        yield
