"""State dicts: what leaves an optimizer, and what may enter one."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from thalweg import _core
from thalweg._engine import state
from thalweg._engine.state import Entry
from thalweg._engine.step import Driver
from thalweg._engine.tensors import is_sharded, is_under_fsdp1
from thalweg.optim import _copies
from thalweg.optim._rule import WithRule, check_format

OWN_DEFAULTS = {"max_grad_norm": None, "state_bits": 32, "master_weights": True}

StateDict = dict[str, Any]


def _params(
    groups: list[dict[str, Any]], saved_groups: list[dict[str, Any]]
) -> dict[Any, tuple[int, Tensor]]:
    """Map each key of a state dict to its group's index and its parameter."""
    return {
        key: (index, param)
        for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True))
        for key, param in zip(saved["params"], group["params"], strict=True)
    }


def export(optimizer: WithRule, state_dict: StateDict) -> None:
    """Finish a state dict in place."""
    entries = state_dict["state"]
    for key, (index, param) in _params(optimizer.param_groups, state_dict["param_groups"]).items():
        if not (entry := entries.get(key)):
            continue
        entry = state.as_edited(param, entry)
        if is_under_fsdp1(param):
            entry = state.all_float(param, entry)  # It gathers only one dtype, and only the weight's shape.
        entries[key] = {name: _exported(name, value) for name, value in entry.items()}
        if not optimizer._is_saved(optimizer.param_groups[index], entry):
            del entries[key]


def _exported(name: str, value: Any) -> Any:
    if name == "step" and isinstance(value, Tensor):
        return value.cpu()  # There, all of PyTorch's paths can take it.
    if name == "remainder" and value.dtype == torch.int16 and is_sharded(value):
        return value.int()  # Neither gloo nor NCCL can gather int16 into a full state dict.
    return value


def to_stock(optimizer: WithRule, state_dict: StateDict, dtype: torch.dtype | None) -> StateDict:
    groups = state_dict["param_groups"]
    if options := sorted({option for group in groups for option in optimizer._own_formula(group)}):
        raise ValueError(f"PyTorch has no {', '.join(options)}, so it could not continue this run")
    return decoded(optimizer, state_dict, dtype, tuple(optimizer._formula_defaults))


def decoded(
    optimizer: WithRule, state_dict: StateDict, dtype: torch.dtype | None, dropped: tuple[str, ...] = ()
) -> StateDict:
    """With plain state, and without our own options or the `dropped` ones."""
    groups, entries = state_dict["param_groups"], dict(state_dict["state"])
    for key, (_, param) in _params(optimizer.param_groups, groups).items():
        if key in entries:
            entries[key] = optimizer._as_stock(param, entries[key], dtype)
    ours = {*OWN_DEFAULTS, *dropped, "thalweg_format", "skipped_steps"}
    return {
        "state": entries,
        "param_groups": [{key: value for key, value in group.items() if key not in ours} for group in groups],
    }


class Load:
    """The two hooks of one `load_state_dict`. They keep the state away from PyTorch, which would cast it."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._entries: list[tuple[int, Tensor, Entry, Entry | None]] = []
        """The group's index, the parameter, its saved state, and that as it is to be held."""
        self._live: set[int] = set()
        self._skipped_steps = 0.0

    def lift_out(self, optimizer: WithRule, state_dict: StateDict) -> StateDict:
        """Check and convert everything, and change nothing yet."""
        live, saved = optimizer.param_groups, state_dict["param_groups"]
        sizes = [[len(group["params"]) for group in groups] for groups in (saved, live)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"the loaded groups have {sizes[0]} parameters, but the optimizer's have {sizes[1]}"
            )
        groups = [_merged(optimizer, *pair) for pair in zip(live, saved, strict=True)]
        self._skipped_steps = state.checked_counter("skipped_steps", groups[0].setdefault("skipped_steps", 0))

        others = dict(state_dict["state"])
        for key, (index, param) in _params(live, saved).items():
            if entry := others.pop(key, None):
                loaded = _loaded(optimizer, groups[index], param, entry)
                # Beside state that it will replace, a converted copy is only a check, and is made again
                # later.
                live = optimizer.state.get(param, {})
                self._live.update(id(value) for key, value in entry.items() if value is live.get(key))
                self._entries.append((index, param, entry, None if live else loaded))
        return {**state_dict, "state": others, "param_groups": groups}

    def put_back(self, optimizer: WithRule) -> None:
        shared = []
        for index, param, saved, loaded in self._entries:
            if entry := loaded or _loaded(optimizer, optimizer.param_groups[index], param, saved):
                optimizer.state[param] = entry
                shared += [(param, key) for key in entry if self._is_the_callers(key, entry[key], saved)]
        _copies.copy_later(optimizer, shared)
        self._driver.report = self._driver.report.new_tensor([self._skipped_steps, math.nan])

    def _is_the_callers(self, key: str, value: Any, saved: Entry) -> bool:
        """Not if it is this optimizer's own, and was loaded in place."""
        source = saved.get(key, saved.get(key.removesuffix("_codes")))
        if not (isinstance(value, Tensor) and isinstance(source, Tensor)) or id(source) in self._live:
            return False
        return (value.dtype, value.device) == (source.dtype, source.device)


def _merged(optimizer: WithRule, live: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """Saved options win, as in PyTorch, except for any of ours that the user has switched on."""
    check_format(saved)
    group = {key: live[key] for key in optimizer.defaults if key in live} | optimizer._loaded_group(saved)
    group |= {key: live[key] for key, default in OWN_DEFAULTS.items() if live.get(key, default) != default}
    group |= optimizer._fixed_options | {"thalweg_format": _core.FORMAT}
    optimizer._check_group(group)
    return group


def _loaded(optimizer: WithRule, group: dict[str, Any], param: Tensor, saved: dict[str, Any]) -> Entry:
    with optimizer._blaming(param):
        if saved.get("step") is not None:
            state.checked_counter("step", saved["step"])
        entry = optimizer._conformed(group, param, dict(saved))
    return {key: value if isinstance(value, Tensor) else copy.deepcopy(value) for key, value in entry.items()}
