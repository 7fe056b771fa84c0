"""Runs a `Custom` rule, one whole tensor at a time."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from thalweg._compat import has_own_version, version_of
from thalweg._engine import shards
from thalweg._engine.state import Group, ParamState
from thalweg._engine.step import Step
from thalweg._engine.tensors import is_sharded, working_dtype
from thalweg.optim._rule import blaming
from thalweg.optim._tensor_rule import TensorRule, cut, gradients_of

Update = Callable[[Tensor, Tensor, dict[str, Tensor], Group], Tensor]
_KIND = operator.attrgetter("device", "dtype", "__class__")
_RUN_ON_GPU, _RUN_ON_CPU, _RUN_TENSORS = 1 << 21, 1 << 19, 64
"""The most that are committed together. On the CPU, their directions should still be in the cache."""


@dataclasses.dataclass(eq=False, kw_only=True)
class UsersRule(TensorRule):
    init_state: Callable[[Tensor, Group], dict[str, Tensor]]
    update: Update

    def first_state(self, group: Group, param: Tensor) -> dict[str, Tensor]:
        first = self.init_state(param.detach().to(working_dtype(param.dtype), copy=True), group)
        for name, value in first.items():
            if name in ("step", "remainder") or name.endswith(("_codes", "_scales")):
                raise ValueError(f"init_state() gave '{name}', a name that is taken")
            if not isinstance(value, Tensor):
                raise ValueError(
                    f"init_state() gave '{name}' as a {type(value).__name__}; it must be a tensor"
                )
        # Two names may have been given one tensor.
        return {name: value.clone() for name, value in first.items()}

    def differences(self, group: Group) -> list[str]:
        return []

    def batches(self, group: Group) -> Iterator[list[Tensor]]:
        return (list(alike) for _, alike in itertools.groupby(group["params"], _KIND))

    def apply(self, step: Step, group: Group, params: list[Tensor]) -> None:
        counts = iter(torch.stack([step.state[param]["step"] for param in params]).add_(1).unbind())
        for run in cut(params, _RUN_ON_GPU if params[0].is_cuda else _RUN_ON_CPU, _RUN_TENSORS):
            step.is_torn = True
            self._apply_run(step, group, run, counts)
            step.is_torn = False

    def inputs(
        self, step: Step, group: Group, params: list[Tensor]
    ) -> tuple[list[Tensor], list[ParamState], bool]:
        """The weights and states as plain numbers, and whether any state may be a copy."""
        weights, lives = params, [step.state[param] for param in params]
        if params[0].itemsize == 2:
            read = step.stepper.kernels.master_weights
            weights = _like(
                params, [read(p, live.get("remainder")) for p, live in zip(params, lives, strict=True)]
            )
        if (
            weights is params
            and group["state_bits"] != 8
            and step.skip is None
            and not step.stepper.memory.offload
        ):
            return weights, lives, False
        pairs = zip(params, lives, strict=True)
        return weights, [self.dequantized(step, p, live) | {"step": live["step"]} for p, live in pairs], True

    def _apply_run(self, step: Step, group: Group, params: list[Tensor], counts: Iterator[Tensor]) -> None:
        """Each stage is a loop of its own: between calls of `update`, it would run with cold caches."""
        grads = list(gradients_of(step, group, params, copy=True))
        weights, olds, is_copied = self.inputs(step, group, params)
        states = [{**old, "step": next(counts)} for old in olds]
        versions, grads = list(map(version_of, weights)), _like(params, grads)
        update = self.update
        results: list[tuple[Any, int]] = []
        try:
            for param, weight, grad, old, state in zip(params, weights, grads, olds, states, strict=True):
                direction: Any = update(weight, grad, state, group)
                # The next call may write to whatever this one has returned or assigned.
                state["step"] = old["step"]
                if not (isinstance(direction, Tensor) and has_own_version(direction)):
                    direction = direction.clone() if isinstance(direction, Tensor) else None
                is_assigned = len(state) != len(old) or any(
                    map(operator.is_not, map(state.get, old), old.values())
                )
                if (is_copied or is_assigned) and _is_like(direction, weight):
                    with blaming(step.groups, param):
                        direction = self._store_all(step, group, param, old, state, direction)
                results.append((direction, 0 if direction is None else version_of(direction)))
        finally:  # Those that `update` has finished are stepped, even if it fails on the next.
            for param, weight, version, result in zip(params, weights, versions, results, strict=False):
                if mistake := mistake_in(weight, version, *result):
                    raise ValueError(f"{step.describe(param)}: {mistake}")
            directions = [direction for direction, _ in results]
            if is_sharded(params[0]):
                directions = list(map(shards.shard_of, directions, params))
            step.apply(params[: len(directions)], directions)

    def _store_all(
        self, step: Step, group: Group, param: Tensor, old: ParamState, new: ParamState, direction: Tensor
    ) -> Tensor:
        """Store what `update` has assigned or was given a copy of. Return the direction, safe from that."""
        check_state(old, new)
        live = step.state[param]
        changed = [name for name in old if name != "step" and new[name] is not live.get(name)]
        # Any of these may be the old value of a state that is about to be overwritten.
        results = [direction, *(shards.shard_of(new[name], old[name]) for name in changed)]
        overwritten = {_memory(live[name]) for name in changed if name in live}
        direction, *values = [
            one.clone() if overwritten and _memory(one) in overwritten else one for one in results
        ]
        for name, value in zip(changed, values, strict=True):
            self.store(step, group, param, value, name)
        return direction


def check_state(old: ParamState, new: ParamState) -> None:
    """Raise unless what `update` has left can be stored."""
    if new.keys() != old.keys():
        raise ValueError(f"update() left the state {sorted(new)}, but init_state() made {sorted(old)}")
    for name in (name for name in old if new[name] is not old[name]):
        if not _is_like(new[name], old[name]):
            raise ValueError(
                f"update() must leave '{name}' a tensor of shape {tuple(old[name].shape)}, placed as it was"
            )
        if not torch.can_cast(new[name].dtype, old[name].dtype):
            raise ValueError(
                f"init_state() made '{name}' {old[name].dtype}, which cannot hold a {new[name].dtype}"
            )


def mistake_in(weight: Tensor, weights_version: int, direction: Any, version: int) -> str | None:
    """The versions are those from before `update` and from just after it."""
    if version_of(weight) != weights_version:
        return "update() wrote to the weight; it must return the direction instead"
    if not (_is_like(direction, weight) and direction.is_floating_point()):
        return f"update() must return a floating-point tensor of shape {tuple(weight.shape)}"
    if version_of(direction) != version:
        return "update() wrote to this direction again; it must not reuse that tensor"
    return None


def _like(params: list[Tensor], own: list[Tensor]) -> list[Tensor]:
    """Local shards as DTensors, if these parameters are."""
    pairs = zip(params, own, strict=True)
    return (
        [shards.placed_like(param, one, param.shape) for param, one in pairs]
        if is_sharded(params[0])
        else own
    )


def _is_like(value: object, other: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == other.shape and is_sharded(value) == is_sharded(other)


def _memory(tensor: Tensor) -> int:
    return shards.shard_of(tensor, tensor).untyped_storage().data_ptr()
