"""A state dict shares the model's memory, so one from inside `applied()` would revert with the model."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from thalweg._engine.tensors import is_sharded


class _Copier:
    def __init__(self, params: Iterable[Tensor], on_cpu: bool) -> None:
        self._lent = set(map(id, params))
        self._on_cpu = on_cpu
        self._copies: weakref.WeakValueDictionary[tuple[int, int], Tensor] = weakref.WeakValueDictionary()

    def replace(self, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        params = ((name, param) for name, param in module._parameters.items() if id(param) in self._lent)
        for name, tensor in itertools.chain(params, module._buffers.items()):
            value = state.get(prefix + name)
            if isinstance(value, Tensor) and value is not tensor:  # `keep_vars` asks for the tensor itself.
                key = id(state), id(tensor)  # Tied names share a copy.
                if (copy := self._copies.get(key)) is None or not any(
                    copy is other for other in state.values()
                ):
                    device = "cpu" if self._on_cpu and not is_sharded(value) else value.device
                    copy = self._copies[key] = value.to(device, copy=True)
                state[prefix + name] = copy


_copiers: weakref.WeakKeyDictionary[nn.Module, list[_Copier]] = weakref.WeakKeyDictionary()


def _hook(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    """It does nothing in a copy of the model, which inherits it."""
    for copier in _copiers.get(module, ())[-1:]:
        copier.replace(module, state, prefix)


@contextlib.contextmanager
def copied_state_dicts(model: nn.Module, params: Iterable[Tensor], on_cpu: bool) -> Iterator[None]:
    """Inside, a state dict of the model or of any part has copies of these parameters and of the buffers."""
    copier = _Copier(params, on_cpu)
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if module._parameters or module._buffers:
                _copiers.setdefault(module, []).append(copier)
                undo.callback(_copiers[module].pop)
                undo.enter_context(nn.Module.register_state_dict_post_hook(module, _hook))
        yield
