"""Rules in tensor code. They get plain numbers, and give updates for the engine to commit."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from thalweg._compat import copy_on_write, is_under_fsdp1
from thalweg._core import BLOCK_SIZE, Format
from thalweg._engine import shards, state
from thalweg._engine.seed import seed_of
from thalweg._engine.state import Group, ParamState
from thalweg._engine.step import Step
from thalweg._engine.tensors import is_sharded, local, working_dtype
from thalweg.optim._rule import Rule


@dataclasses.dataclass(eq=False)
class TensorRule(Rule):
    """A subclass declares its slots with `first_state` and `eight_bit`, and defines `batches` and `apply`."""

    name: str | None = None
    eight_bit: dict[str, Format] = dataclasses.field(default_factory=dict)
    """The states that `state_bits=8` narrows, and to what."""
    decays: ClassVar[bool] = False
    """Whether the engine is to apply the group's `weight_decay`, decoupled."""

    def first_state(self, group: Group, param: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def converted(self, group: Group, param: Tensor, old: ParamState) -> ParamState:
        if param.is_complex() or is_under_fsdp1(param):
            raise ValueError("this rule takes no complex parameter, and none that FSDP1 has flattened")
        with torch.no_grad():
            first = self.first_state(group, param)
        given = state.converted(self, group, param, old, fresh=True)
        is_fresh = all(value is None for value in old.values())
        return state.with_declared(group, param, given | first if is_fresh else given, first, self.eight_bit)

    def dequantized(self, step: Step, param: Tensor, live: ParamState) -> dict[str, Tensor]:
        """The declared states. Where the host cannot know if the step is skipped, they are copies."""
        plain = {}
        for key, value in live.items():
            name = key.removesuffix("_codes")
            if name != key and value.dtype == torch.bfloat16:
                plain[name] = _beside(step, param, value).to(working_dtype(param.dtype))
            elif name != key:
                shard = torch.empty(local(value).shape, dtype=working_dtype(param.dtype), device=param.device)
                step.stepper.kernels.core.decode(self.eight_bit[name], value, live[f"{name}_scales"], shard)
                plain[name] = shards.placed_like(param, shard, param.shape)
            elif is_declared(key, value):
                plain[key] = _beside(step, param, value, copy=step.skip is not None)
        return plain

    def store(self, step: Step, group: Group, param: Tensor, shard: Tensor, name: str) -> None:
        """Write a state's new local shard, unless the step is skipped."""
        if name in (live := step.state[param]):
            skip = None if step.skip is None else step.skip.to(param.device)
            stored = local(live[name])
            new = shard if skip is None else torch.where(skip != 0, _beside(step, param, stored), shard)
            if _is_offloaded(param, stored):
                step.stepper.kernels.combine([new.to(stored.dtype)], [1], stored)
            else:
                stored.copy_(new)
            return
        self.encode(step, group, param, shard.to(working_dtype(param.dtype)).contiguous(), name)

    def encode(
        self, step: Step, group: Group, param: Tensor, values: Tensor, name: str, rows: slice | None = None
    ) -> None:
        """Likewise for a narrow state, or for some rows of it."""
        live = step.state[param]
        first = step.shards[id(param)][2] if is_sharded(param) else 0
        step.stepper.kernels.core.encode(
            values,
            self.eight_bit[name],
            rows_of(live[f"{name}_codes"], rows),
            scales_of(param, live[f"{name}_scales"], rows) if f"{name}_scales" in live else None,
            step=live["step"] + 1,
            skip=None if step.skip is None else step.skip.to(param.device),
            place=(step.places[id(param)] + (seed_of(group) or 0)) % 2**32,
            first=first + (0 if rows is None else rows.start * values.shape[1:].numel()),
            state=list(self.eight_bit).index(name),
        )


def rows_of(tensor: Tensor, rows: slice | None) -> Tensor:
    """Of the local shard. None means all."""
    return local(tensor) if rows is None else local(tensor)[rows]


def scales_of(param: Tensor, scales: Tensor, rows: slice | None) -> Tensor:
    """Those of these rows. A vector's must start at a block."""
    if rows is None or param.ndim > 1:
        return rows_of(scales, rows)
    return scales[:, rows.start // BLOCK_SIZE : rows.stop // BLOCK_SIZE]


def _is_offloaded(param: Tensor, value: Tensor) -> bool:
    return param.is_cuda and not value.is_cuda and local(value).is_pinned()


def _beside(step: Step, param: Tensor, value: Tensor, *, copy: bool = False) -> Tensor:
    """A state on its parameter's device. A kernel fetches it, so that nothing waits."""
    if not _is_offloaded(param, value):
        return value.clone() if copy else value
    shard = torch.empty_like(local(value), device=param.device)
    return shards.with_shard(value, step.stepper.kernels.combine([value], [1], shard))


def is_declared(key: str, value: object) -> bool:
    """Whether this entry of a parameter's state holds the values or the codes of one of the rule's own."""
    return isinstance(value, Tensor) and key not in ("step", "remainder") and not key.endswith("_scales")


def dense_gradient(step: Step, param: Tensor) -> Tensor:
    """Its local shard as a plain tensor."""
    grad: Any = step.gradients.get(id(param), param.grad) if step.gradients else param.grad
    if type(grad) is not Tensor and type(grad := local(grad)) is not Tensor:
        grad = grad.to(working_dtype(param.dtype), copy=True)
    return grad  # type: ignore[no-any-return]


def unscale(step: Step, group: Group, grad: Tensor) -> Tensor:
    """In place: unscale and clip a copy of a gradient, and negate it for `maximize`."""
    if step.grad_factor is not None:
        grad.mul_(step.grad_factor.to(grad.device))
    return grad.neg_() if group["maximize"] else grad


def gradients_of(step: Step, group: Group, params: list[Tensor], *, copy: bool) -> Iterator[Tensor]:
    """Each local shard of a batch in the working dtype, and unscaled."""
    dtype, changes = working_dtype(params[0].dtype), step.grad_factor is not None or group["maximize"]
    must_copy = changes or (copy and params[0].is_cuda)
    for param in params:
        grad = dense_gradient(step, param)
        if must_copy or grad.dtype is not dtype:
            grad = grad.to(dtype, copy=True)
        elif copy:
            grad = copy_on_write(grad)
        yield unscale(step, group, grad) if changes else grad


def cut(params: list[Tensor], most: int, most_tensors: float = math.inf) -> Iterator[list[Tensor]]:
    """Runs of at most this many elements, or of one parameter."""
    run: list[Tensor] = []
    size = 0
    for param in params:
        size += param.numel()
        if run and (size > most or len(run) >= most_tensors):
            yield run
            run, size = [], param.numel()
        run.append(param)
    if run:
        yield run
