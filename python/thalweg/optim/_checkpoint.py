"""State dicts: what leaves an optimizer, and what may enter one."""

import copy
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from thalweg import _core
from thalweg._tensors import is_sharded
from thalweg.optim import _state

if TYPE_CHECKING:
    from thalweg.optim._base import Optimizer

FORMAT = 1
"""The version of what we add to PyTorch's state dict. Each group holds it, as `thalweg_format`."""

OWN_DEFAULTS = {"max_grad_norm": None, "state_bits": 32}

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


def export(optimizer: "Optimizer", state_dict: StateDict) -> None:
    """Finish a state dict in place."""
    state = state_dict["state"]
    for key, (index, _) in _params(optimizer.param_groups, state_dict["param_groups"]).items():
        if entry := state.get(key):
            state[key] = {name: _exported(name, value) for name, value in entry.items()}
            if optimizer._rule == "SGD" and _is_absent_in_pytorch(state[key], optimizer.param_groups[index]):
                del state[key]
    state_dict["param_groups"][0]["skipped_steps"] = int(optimizer.skipped_steps)


def _is_absent_in_pytorch(entry: _state.Entry, group: dict[str, Any]) -> bool:
    """For SGD. A count alone has no effect, and would be a key that an unused parameter lacks. And PyTorch
    would take the zero buffer that a skipped first step leaves for one in use, and dampen the next."""
    return entry.keys() == {"step"} or bool(group["dampening"] and entry.get("step") == 0)


def _exported(name: str, value: Any) -> Any:
    if name == "step" and isinstance(value, Tensor):
        return value.cpu()  # There, all of PyTorch's paths can take it.
    if name == "remainder" and value.dtype == torch.int16 and is_sharded(value):
        return value.int()  # Neither gloo nor NCCL can gather int16 into a full state dict.
    return value


def to_stock(optimizer: "Optimizer", state_dict: StateDict) -> StateDict:
    groups = state_dict["param_groups"]
    if options := sorted({option for group in groups for option in optimizer._own_formula(group)}):
        raise ValueError(f"PyTorch has no {', '.join(options)}, so it could not continue this run")
    state = dict(state_dict["state"])
    for key, (_, param) in _params(optimizer.param_groups, groups).items():
        if key in state:
            state[key] = _state.decoded(param, state[key])
    ours = {*OWN_DEFAULTS, *optimizer._formula_defaults, "thalweg_format", "skipped_steps"}
    return {
        "state": state,
        "param_groups": [{key: value for key, value in group.items() if key not in ours} for group in groups],
    }


class Load:
    """The two hooks of one `load_state_dict`. They keep the state away from PyTorch, which would cast it."""

    def __init__(self) -> None:
        self._entries: dict[Tensor, _state.Entry] = {}
        self._skipped_steps = 0.0

    def lift_out(self, optimizer: "Optimizer", state_dict: StateDict) -> StateDict:
        """Check and convert everything, and change nothing yet."""
        live, saved = optimizer.param_groups, state_dict["param_groups"]
        sizes = [[len(group["params"]) for group in groups] for groups in (saved, live)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"the loaded groups have {sizes[0]} parameters, but the optimizer's have {sizes[1]}"
            )
        groups = [_merged(optimizer, *pair) for pair in zip(live, saved, strict=True)]
        self._skipped_steps = _state.checked_counter("skipped_steps", groups[0].pop("skipped_steps", 0))

        others = dict(state_dict["state"])
        for seed, (key, (index, param)) in enumerate(_params(live, saved).items()):
            if entry := others.pop(key, None):
                self._entries[param] = _loaded(optimizer, groups[index], param, entry, seed)
        return {**state_dict, "state": others, "param_groups": groups}

    def put_back(self, optimizer: "Optimizer") -> None:
        optimizer.state.update(self._entries)
        optimizer._driver.report = optimizer._driver.report.new_tensor([self._skipped_steps, math.nan])


def _merged(optimizer: "Optimizer", live: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """Saved options win, as in PyTorch, except for clipping or 8-bit state that the user has switched on."""
    if saved.get("thalweg_format", FORMAT) != FORMAT:
        raise ValueError(
            f"the state has format {saved['thalweg_format']!r}, and this release reads format {FORMAT}"
        )
    group = {key: live[key] for key in optimizer.defaults if key in live} | saved
    group |= {key: live[key] for key, default in OWN_DEFAULTS.items() if live[key] != default}
    group |= optimizer._fixed_options
    _core.check_group(optimizer._rule, group)
    return group


def _loaded(
    optimizer: "Optimizer", group: dict[str, Any], param: Tensor, saved: dict[str, Any], seed: int
) -> _state.Entry:
    with optimizer._blaming(param):
        if saved.get("step") is not None:
            _state.checked_counter("step", saved["step"])
        entry = _state.conformed(optimizer._rule, group, param, saved, seed=seed)
    # Copy what is still the caller's, unless it is this optimizer's own and was loaded in place.
    live = optimizer.state.get(param, {})
    for key, value in entry.items():
        if value is not live.get(key) and _shares_memory(
            value, saved.get(key, saved.get(key.removesuffix("_codes")))
        ):
            entry[key] = value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
    return entry


def _shares_memory(value: Any, saved: Any) -> bool:
    if isinstance(value, Tensor) and isinstance(saved, Tensor):
        return (value.dtype, value.device) == (saved.dtype, saved.device)
    return value is saved
