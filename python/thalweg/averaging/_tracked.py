"""Keeps an average's accumulators matched to a model's parameters, which may be replaced at any time."""

import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from thalweg import _core
from thalweg._engine import modules
from thalweg._engine.accumulators import Accumulators
from thalweg._roles import Role, roles_of

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def _is_opaque(param: Tensor) -> bool:
    """A frozen tensor subclass, such as torchao's quantised weights."""
    return not param.requires_grad and _core.kind_of(type(param)) is _core.Kind.foreign


class Tracked:
    """Fills in a `Accumulators`'s parameters and accumulators, and holds their `names`."""

    def __init__(self, model: nn.Module, chosen: Iterable[Tensor] | None, sampling: Accumulators) -> None:
        self._model = model
        self._sampling = sampling
        self._takes_all = chosen is None
        self._holders: list[dict[str, Any]] = []
        self._held: list[object] = []
        self.left_alone: set[str] = set()
        """The names of the parameters that are not weights."""
        found = self._find()
        if chosen is not None:
            skipped = {id(param) for param in model.parameters()} - set(map(id, found.values()))
            wanted = {id(param) for param in chosen if id(param) not in skipped}
            found = {name: param for name, param in found.items() if id(param) in wanted}
            if len(found) != len(wanted):
                raise ValueError("params holds a tensor that is not a floating-point parameter of the model")
        if not found:
            raise ValueError("there is no floating-point parameter to average")
        self.names = list(found)
        sampling.params, sampling.accumulators = list(found.values()), [None] * len(found)
        self._note_structure()

    def refresh(self) -> list[Tensor]:
        """Return the parameters as they are now. Comparing the modules' dicts is cheaper than naming them."""
        held = self._contents()
        if len(held) != len(self._held) or not all(map(operator.is_, held, self._held)):
            self._match(self._find())
            self._note_structure()
        return self._sampling.params

    def _contents(self) -> list[object]:
        return [item for holder in self._holders for item in holder.values()]

    def _note_structure(self) -> None:
        self._holders = [holder for m in self._model.modules() for holder in (m._parameters, m._modules)]
        self._held = self._contents()

    def _find(self) -> dict[str, Tensor]:
        modules.reshard(self._model)
        named = {
            ".".join(part for part in name.split(".") if part not in _WRAPPERS): param
            for name, param in self._model.named_parameters()
        }
        roles = roles_of(named, named)
        self.left_alone = {
            name for name, param in named.items() if roles[name] is not Role.weight or _is_opaque(param)
        }
        return {name: param for name, param in named.items() if name not in self.left_alone}

    def _match(self, found: dict[str, Tensor]) -> None:
        """A parameter is the same one if it is the same object, as after pruning, or has the same name."""
        sampling = self._sampling
        by_object = {id(param): index for index, param in enumerate(sampling.params)}
        by_name = {name: index for index, name in enumerate(self.names)}
        sources = {name: by_object.get(id(param), by_name.get(name)) for name, param in found.items()}
        sources = {name: index for name, index in sources.items() if self._takes_all or index is not None}
        params = [found[name] for name in sources]
        if params and len(params) == len(sampling.params) and all(map(operator.is_, params, sampling.params)):
            self.names = list(sources)
            return
        accumulators: list[Tensor | None] = [None] * len(params)
        if sampling.counts[1] > 0:
            for place, (name, index) in enumerate(sources.items()):
                if index is None or found[name].shape != sampling.params[index].shape:
                    raise RuntimeError(
                        f"the model's parameter '{name}' is new or has a new shape, so the average has no "
                        "samples of it. Call detach() on the average before such a change, and make a new one"
                    )
                accumulators[place] = sampling.accumulators[index]
        sampling.wait_for_gpus()
        self.names, sampling.params, sampling.accumulators = list(sources), params, accumulators
