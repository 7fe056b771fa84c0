"""What a class says about its rule, and how that rule's state is made."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from thalweg import _core
from thalweg._engine import state
from thalweg._engine.state import Entry
from thalweg._engine.step import Group

Betas = tuple[float | Tensor, float | Tensor]


class WithRule(torch.optim.Optimizer):
    """A rule's class sets these attributes, and overrides the methods where its stock class has a quirk."""

    _rule: ClassVar[str]
    """The name of the C++ rule."""
    _stock: ClassVar[type[torch.optim.Optimizer] | None] = None
    _formula_defaults: ClassVar[dict[str, Any]] = {}
    """Our options that change the formula, with the values that give PyTorch's."""
    _fixed_options: ClassVar[dict[str, Any]] = {}

    def _engine_group(self, group: Group) -> Group:
        """The group as the engine is to read it."""
        return group

    def _check_group(self, group: Group) -> None:
        """This reads options that are tensors on a GPU, so a step leaves it to the engine."""
        _core.check_group(self._rule, self._engine_group(group))
        self._check_own_options(group)

    def _check_own_options(self, group: Group) -> None:
        """Those that the engine does not read."""

    def _loaded_group(self, saved: Group) -> Group:
        """A saved group's options under our names."""
        return saved

    def _conformed(self, group: Group, param: Tensor, entry: Entry) -> Entry:
        """Return the state in the form that the engine steps, or new state if there is none."""
        fresh = all(value is None for value in entry.values())
        return state.conformed(self._rule, group, param, entry, fresh=fresh)

    def _is_saved(self, group: Group, entry: Entry) -> bool:
        """Whether a parameter's state belongs in a state dict."""
        return True

    def _as_stock(self, param: Tensor, entry: Entry, dtype: torch.dtype | None = None) -> Entry:
        """Return the state as the stock class holds it: decoded, and in the parameter's dtype or this one."""
        result = state.decoded(param, state.as_edited(param, entry))
        for key, value in result.items():
            inexact = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
            if inexact and key not in ("step", "mu_product"):
                result[key] = value.to(param.dtype if dtype is None or param.is_complex() else dtype)
        return result

    def _own_formula(self, group: Group) -> list[str]:
        """Name what makes this group's formula differ from the stock class's."""
        if self._stock is None:
            return [self._rule]
        return [
            f"{key}={group[key]!r}" for key, stock in self._formula_defaults.items() if group[key] != stock
        ]

    def _conform(self, group: Group, param: Tensor) -> None:
        with self._blaming(param):
            entry = self._conformed(group, param, state.as_edited(param, self.state.get(param, {})))
        self.state[param] = entry

    def _migrate(self, group: Group) -> None:
        """For state that did not come through `load_state_dict`: from a pickle, or through ZeRO."""
        check_format(group)
        for param in group["params"]:
            self._migrate_blocks(param)
        group["thalweg_format"] = self.defaults["thalweg_format"] = _core.FORMAT

    def _migrate_blocks(self, param: Tensor) -> None:
        if entry := self.state.get(param):
            with self._blaming(param):
                self.state[param] = state.migrated(param, state.as_edited(param, entry))

    def _describe(self, param: Tensor) -> str:
        for number, group in enumerate(self.param_groups):
            for index, other in enumerate(group["params"]):
                if other is param:
                    name = f" ('{group['param_names'][index]}')" if "param_names" in group else ""
                    return f"parameter {index}{name} of group {number}"
        return f"an averaged parameter of shape {tuple(param.shape)}"

    @contextlib.contextmanager
    def _blaming(self, param: Tensor) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self._describe(param)}: {error}") from None


def check_format(group: Group) -> None:
    if (found := group.get("thalweg_format", _core.FORMAT)) not in range(1, _core.FORMAT + 1):
        raise ValueError(
            f"the state has format {found!r}, and this release reads up to format {_core.FORMAT}"
        )
