"""State dicts: what leaves an optimizer, and what may enter one."""

import copy
import dataclasses
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thalweg._compat import is_under_fsdp1
from thalweg._engine import state
from thalweg._engine.collectives import is_distributed
from thalweg._engine.offload import on_host
from thalweg._engine.seed import seed_of
from thalweg._engine.state import Group, ParamState
from thalweg._engine.step import Memory, Stepper
from thalweg._engine.tensors import is_sharded, local
from thalweg.optim import _copies, _foreign
from thalweg.optim._options import OWN_DEFAULTS, switched_on
from thalweg.optim._rule import Rule, blaming, current_format

StateDict = dict[str, Any]
RuleOf = Callable[[Group], Rule]


def _params(groups: list[Group], saved_groups: list[Group]) -> dict[Any, tuple[int, Tensor]]:
    """Map each key of a state dict to its group's index and its parameter."""
    return {
        key: (index, param)
        for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True))
        for key, param in zip(saved["params"], group["params"], strict=True)
    }


def export(optimizer: Optimizer, state_dict: StateDict, rule_of: RuleOf) -> None:
    """Finish a state dict in place."""
    states, groups = state_dict["state"], optimizer.param_groups
    has_other_ranks = is_distributed() and torch.distributed.get_world_size() > 1
    for key, (index, param) in _params(groups, state_dict["param_groups"]).items():
        if not (live := states.get(key)):
            continue
        live = state.as_edited(param, live)
        if is_under_fsdp1(param):
            live = state.all_float(param, live)  # It gathers only one dtype, and only the weight's shape.
        states[key] = {name: _exported(name, value) for name, value in live.items()}
        if (seed := seed_of(groups[index])) is not None and has_other_ranks and not is_sharded(param):
            states[key].setdefault("noise_seed", seed)  # It may be inside ZeRO.
        if not rule_of(groups[index]).is_saved(groups[index], live):
            del states[key]


def _exported(name: str, value: Any) -> Any:
    if name == "step" and isinstance(value, Tensor):
        return value.cpu()  # There, all of PyTorch's paths can take it.
    if name == "remainder" and value.dtype == torch.int16 and is_sharded(value):
        return value.int()  # Neither gloo nor NCCL can gather int16 into a full state dict.
    return value


def decoded(
    optimizer: Optimizer,
    rule_of: RuleOf,
    memory: Memory,
    dtype: torch.dtype | None,
    dropped: Iterable[str] = (),
) -> StateDict:
    """A state dict with plain state, and without our own options or the `dropped` ones."""
    saved = optimizer.state_dict()
    groups, states = saved["param_groups"], dict(saved["state"])
    for key, (index, param) in _params(optimizer.param_groups, groups).items():
        if key in states:
            states[key] = rule_of(groups[index]).as_stock(
                on_host(param) if memory.offloads(param) else param, states[key], dtype
            )
    ours = {*OWN_DEFAULTS, *dropped, "thalweg_format", "skipped_steps"}
    return {
        "state": states,
        "param_groups": [{key: value for key, value in group.items() if key not in ours} for group in groups],
    }


_FORM = operator.attrgetter("dtype", "device", "layout", "requires_grad")


def _kind_of(group: Group, param: Tensor, saved: ParamState) -> tuple[Any, ...]:
    """If one parameter's state needs no converting, neither does another's of this kind. It may have none."""
    if type(param) is not torch.nn.Parameter or param.is_complex() or "step" not in saved:
        return ()
    shape = param.shape
    kind = [id(group), len(shape), _FORM(param), shape if group["state_bits"] == 8 else None]
    for key, value in saved.items():
        if type(value) is not Tensor or key.endswith("_scales"):  # The values of scales show their version.
            return ()
        own = value.shape
        kind += key, _FORM(value), own == shape or (own and (own, shape))
    return tuple(kind)


@dataclasses.dataclass
class Load:
    """The two hooks of one `load_state_dict`. They keep the state away from PyTorch, which would cast it."""

    stepper: Stepper
    rule_of: RuleOf
    with_our_names: Callable[[Group], Group]
    fixed_options: dict[str, Any]
    omitted_options: Iterable[str]

    def lift_out(self, optimizer: Optimizer, state_dict: StateDict) -> StateDict:
        """Check and convert everything, and change nothing yet."""
        live, saved = optimizer.param_groups, state_dict["param_groups"]
        sizes = [[len(group["params"]) for group in groups] for groups in (saved, live)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"the loaded groups have {sizes[0]} parameters, but the optimizer's have {sizes[1]}"
            )
        if any(
            isinstance(one, dict) and _foreign.is_of_bitsandbytes(one) for one in state_dict["state"].values()
        ):
            saved = [
                _foreign.bitsandbytes_group(self.rule_of(own).name, one)
                for own, one in zip(live, saved, strict=True)
            ]
        groups = [self._merged(optimizer, *pair) for pair in zip(live, saved, strict=True)]
        self._skipped_steps = state.checked_counter("skipped_steps", groups[0].setdefault("skipped_steps", 0))

        # For each parameter: its group's index, its saved state, and that as it is to be held.
        self._found: list[tuple[int, Tensor, ParamState, ParamState | None]] = []
        self._live: set[int] = set()
        others, ready = dict(state_dict["state"]), set[tuple[Any, ...]]()
        for key, (index, param) in _params(live, saved).items():
            if not (given := others.pop(key, None)):
                continue
            old = optimizer.state.get(param, {})
            self._live |= set(map(id, given.values())).intersection(map(id, old.values()))
            if (kind := _kind_of(groups[index], param, given)) in ready and 0 <= given[
                "step"
            ].item() <= 2**53:
                self._found.append((index, param, given, dict(given)))
                continue
            loaded = self._loaded(optimizer, groups[index], param, given)
            is_as_given = loaded.keys() == given.keys() and all(loaded[name] is given[name] for name in given)
            if is_as_given and kind and self.rule_of(groups[index]).name and not self.stepper.memory.offload:
                ready.add(kind)
            # Beside state that it will replace, a converted copy is only a check, and is made again later.
            # Not so in pinned memory, which could run out then.
            is_kept = is_as_given or not old or self.stepper.memory.offloads(param)
            self._found.append((index, param, given, loaded if is_kept else None))
        return {**state_dict, "state": others, "param_groups": groups}

    def put_back(self, optimizer: Optimizer) -> None:
        shared = []
        for index, param, saved, loaded in self._found:
            if new := loaded or self._loaded(optimizer, optimizer.param_groups[index], param, saved):
                optimizer.state[param] = new
                shared += [(param, key) for key in new if self._is_the_callers(key, new[key], saved)]
        _copies.copy_later(optimizer, shared)
        self.stepper.report = self.stepper.report.new_tensor([self._skipped_steps, math.nan])
        if self.stepper.scalars is not None and self.stepper.report.is_cuda:  # A capture may come next.
            self.stepper.scalars.for_step(optimizer.param_groups, self.stepper.report.device)
            self.stepper.scalars.show(optimizer.param_groups)
        if self.stepper.unfinished is not None:
            self.stepper.unfinished.abandon(quietly=True)

    def _is_the_callers(self, key: str, value: Any, saved: ParamState) -> bool:
        """Not if it is this optimizer's own, and was loaded in place."""
        if value is saved.get(key):
            return isinstance(value, Tensor) and id(value) not in self._live
        if _foreign.is_of_bitsandbytes(saved):
            return isinstance(value, Tensor) and value.is_floating_point()  # It may be, under another key.
        source = saved.get(key, saved.get(key.removesuffix("_codes")))
        if not (isinstance(value, Tensor) and isinstance(source, Tensor)) or id(source) in self._live:
            return False
        return (value.dtype, value.device) == (source.dtype, source.device) and not self._was_pinned(
            value, source
        )

    def _was_pinned(self, value: Tensor, source: Tensor) -> bool:
        return (
            bool(self.stepper.memory.offload) and local(value).is_pinned() and not local(source).is_pinned()
        )

    def _merged(self, optimizer: Optimizer, live: Group, saved: Group) -> Group:
        """Saved options win, as in PyTorch, except for any of ours that the user has switched on."""
        version = current_format(saved)
        options = *optimizer.defaults, *self.omitted_options
        group = {key: live[key] for key in options if key in live} | self.with_our_names(saved)
        group |= switched_on(live) | self.fixed_options | {"thalweg_format": version}
        if getattr(live.get("lr"), "is_cuda", False):  # On the CPU, a captured graph would not follow it.
            group["lr"] = torch.as_tensor(group["lr"]).to(live["lr"])
        self.rule_of(group).check(group)
        return group

    def _loaded(self, optimizer: Optimizer, group: Group, param: Tensor, saved: ParamState) -> ParamState:
        with blaming(optimizer.param_groups, param):
            if saved.get("step") is not None:
                state.checked_counter("step", saved["step"])
            given = _foreign.as_ours(self.rule_of(group).name, saved)
            given.pop("noise_seed", None)
            new = self.rule_of(group).held(group, param, given, self.stepper.memory)
        if saved.get("remainder") is not None and param.itemsize > 2:
            new["remainder"] = saved["remainder"]  # Until the next step, in case the model is yet to be cast.
        return {
            key: value if isinstance(value, Tensor) else copy.deepcopy(value) for key, value in new.items()
        }


_STOCK_FORMULAS = {
    "bias_correction": True,
    "eps_inside_root": False,
    "scale_parameter": True,
    "beta1": None,
    "form": None,
    "use_muon": True,
    "transposed": False,
    "split": None,
    "muon_beta2": None,
    "cautious_weight_decay": False,
}
"""Our options that change a formula, with the values that give PyTorch's."""


def for_stock(saved: StateDict) -> StateDict:
    """Like `stock_state_dict`, from a saved state dict alone. PyTorch casts the state when it loads it."""
    ours = {*OWN_DEFAULTS, *_STOCK_FORMULAS, "thalweg_format", "skipped_steps"}
    for group in saved["param_groups"]:
        current_format(group)
        for key in (key for key, stock in _STOCK_FORMULAS.items() if group.get(key, stock) != stock):
            raise ValueError(f"PyTorch has no {key}={group[key]!r}, so it could not continue this run")

    def plain(entry: ParamState) -> ParamState:
        codes = next((value for key, value in entry.items() if key.endswith("_codes")), torch.empty(0))
        decoded = state.decoded(torch.empty(codes.shape, dtype=torch.float32), entry)
        return {key: value for key, value in decoded.items() if key != "noise_seed"}

    return saved | {
        "state": {key: plain(entry) for key, entry in saved["state"].items()},
        "param_groups": [
            {key: group[key] for key in group if key not in ours} for group in saved["param_groups"]
        ],
    }
