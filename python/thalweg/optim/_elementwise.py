"""Runs a `Custom` rule that treats each element alone, on flat pieces that fit the cache."""

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from thalweg._compat import version_of
from thalweg._engine.state import Group
from thalweg._engine.step import Step
from thalweg._engine.tensors import is_capturing, is_sharded, local, working_dtype
from thalweg.optim._probe import check_elementwise
from thalweg.optim._tensor_rule import cut, dense_gradient, is_declared, rows_of, scales_of, unscale
from thalweg.optim._users_rule import Update, UsersRule

_ON_GPU, _EAGER, _COMPILED = 1 << 24, 1 << 19, 1 << 20
"""A piece's elements. On the CPU it should stay in the cache, along with any temporaries."""
_NOT_THE_RULES = "params", "param_names", "lr", "initial_lr", "thalweg_format", "skipped_steps"
_BEST_WHOLE = range(1 << 16, 1 << 22)
"""Without `compile`, copying such a CPU tensor into pieces costs more than it saves."""


@dataclasses.dataclass
class Memo:
    """What an optimizer keeps from one step to the next."""

    compiled_for: type | None
    checked: set[tuple[Any, ...]] = dataclasses.field(default_factory=set)
    scratch: dict[tuple[torch.dtype, int], Tensor] = dataclasses.field(default_factory=dict)
    """On the CPU, new memory for each piece would cost more in page faults than the arithmetic does."""
    counts: dict[int, tuple[Tensor, int, object]] = dataclasses.field(default_factory=dict)
    """By a GPU parameter's id: its step count, that tensor's version, and a mark that equal counts share."""


class _Piece(NamedTuple):
    """Whole local shards, or some rows of one."""

    params: list[Tensor]
    rows: slice | None
    weights: list[Tensor]
    grads: list[Tensor]
    out: Tensor
    step: Tensor

    def parts(self, flat: Tensor) -> Iterator[Tensor]:
        return map(Tensor.view_as, flat.split_with_sizes(list(map(Tensor.numel, self.weights))), self.weights)


@dataclasses.dataclass(eq=False, kw_only=True)
class ElementwiseRule(UsersRule):
    """A batch is one large tensor, or small ones that share a piece."""

    memo: Memo
    needs_whole_batches: ClassVar[bool] = (
        True  # On the CPU, PyTorch may round a loop's last elements otherwise.
    )

    def first_state(self, group: Group, param: Tensor) -> dict[str, Tensor]:
        first = super().first_state(group, param)
        for name, value in first.items():
            if value.shape != param.shape or not value.is_floating_point():
                raise ValueError(
                    f"with elementwise = True, '{name}' must be floating-point, in the weight's shape"
                )
        return first

    def _piece_size(self, param: Tensor) -> int:
        return _ON_GPU if param.is_cuda else _EAGER if self.memo.compiled_for is None else _COMPILED

    def _goes_whole(self, param: Tensor) -> bool:
        return (
            self.memo.compiled_for is None
            and param.numel() in _BEST_WHOLE
            and param.is_cpu
            and not is_sharded(param)
        )

    def batches(self, group: Group) -> Iterator[list[Tensor]]:
        for alike in super().batches(group):
            yield from cut(list(filter(self._goes_whole, alike)), _BEST_WHOLE.stop // 2)
            rest, size = list(itertools.filterfalse(self._goes_whole, alike)), self._piece_size(alike[0])
            # Sharing takes copies, which for a larger tensor cost more than a call of its own.
            yield from ([param] for param in rest if param.numel() >= size // 8)
            yield from cut([param for param in rest if param.numel() < size // 8], size)

    def apply(self, step: Step, group: Group, params: list[Tensor]) -> None:
        """Tensors share a piece if they have the same step count and the same formats of state."""
        if self._goes_whole(params[0]):
            super().apply(step, group, params)
            return
        alike: dict[tuple[Any, ...], list[Tensor]] = {}
        for param, mark in zip(params, self._marks_of_counts(step, params), strict=True):
            alike.setdefault((mark, *step.state[param]), []).append(param)
        for sharing in alike.values():
            step.is_torn = True
            step.apply(sharing, self._directions(step, group, sharing))
            step.is_torn = False

    def check_before_step(self, group: Group) -> None:
        """Once for a group, and again if any of its options is switched on or off."""
        options = {key: value for key, value in group.items() if key not in _NOT_THE_RULES}
        key = id(group), *options, *map(_as_switch, options.values())
        if key in self.memo.checked or not group["params"] or is_capturing(first := group["params"][0]):
            return
        if (alike := (repr(options), first.dtype)) not in self.memo.checked:
            with torch.no_grad():
                check_elementwise(super().first_state, self.update, group, working_dtype(first.dtype))
        self.memo.checked |= {key, alike}

    def _marks_of_counts(self, step: Step, params: list[Tensor]) -> list[Any]:
        """A GPU's counts are read only when they are new. Those that always step together stay equal."""
        counts = [step.state[param]["step"] for param in params]
        if len(params) == 1:
            self.memo.counts.pop(id(params[0]), None)
            return [None]
        if not params[0].is_cuda:
            return torch.stack(counts).tolist()
        known = [self.memo.counts.get(id(param), (param, 0, None)) for param in params]
        if all(
            old is new and version == version_of(new)
            for (old, version, _), new in zip(known, counts, strict=True)
        ):
            marks = [mark for _, _, mark in known]
        else:
            marks = list(range(len(params))) if is_capturing(params[0]) else torch.stack(counts).tolist()
        new_marks = {mark: object() for mark in marks}
        for param, count, mark in zip(params, counts, marks, strict=True):
            self.memo.counts[id(param)] = count, version_of(count), new_marks[mark]
        return marks

    def _directions(self, step: Step, group: Group, params: list[Tensor]) -> list[Tensor]:
        first, weights = params[0], list(map(local, params)) if is_sharded(params[0]) else params
        grads, count = [dense_gradient(step, param) for param in params], step.state[first]["step"] + 1
        sizes = list(map(Tensor.numel, weights))
        flat = self._room(first, sum(sizes), 0)
        if len(params) > 1 or len(flat) <= self._piece_size(first):
            self._update(step, group, _Piece(params, None, weights, grads, flat, count))
        else:
            row = len(flat) // len(weights[0])
            height = max(1, self._piece_size(first) // row)
            for top in range(0, len(weights[0]), height):
                rows, out = slice(top, top + height), flat[top * row : (top + height) * row]
                self._update(
                    step, group, _Piece(params, rows, [weights[0][rows]], [grads[0][rows]], out, count)
                )
        return list(map(Tensor.view_as, flat.split_with_sizes(sizes), weights))

    def _room(self, param: Tensor, size: int, index: int) -> Tensor:
        dtype, most = working_dtype(param.dtype), self._piece_size(param)
        if param.is_cuda or size > most:
            return torch.empty(size, dtype=dtype, device=param.device)
        if (dtype, index) not in self.memo.scratch:
            with torch.inference_mode(mode=False):
                self.memo.scratch[dtype, index] = torch.empty(most, dtype=dtype, device="cpu")
        return self.memo.scratch[dtype, index][:size]

    def _update(self, step: Step, group: Group, piece: _Piece) -> None:
        first, size, kernels = piece.params[0], len(piece.out), step.stepper.kernels
        if size == 0:
            return
        lives, rooms = (
            [step.state[param] for param in piece.params],
            (self._room(first, size, n) for n in itertools.count(1)),
        )

        def column(key: str) -> list[Tensor]:
            tensors = [live[key] for live in lives]
            return (
                [rows_of(one, piece.rows) for one in tensors] if piece.rows or is_sharded(first) else tensors
            )

        def gathered(tensors: list[Tensor], flat: Tensor, remainders: Sequence[Tensor] = ()) -> Tensor:
            if all(working_dtype(dtype) is flat.dtype for dtype in {one.dtype for one in tensors}):
                return kernels.gather(tensors, flat, remainders)
            for tensor, part in zip(tensors, piece.parts(flat), strict=True):
                kernels.combine([tensor], [1], part)
            return flat

        def joined(tensors: list[Tensor], remainders: Sequence[Tensor] = (), *, copy: bool = False) -> Tensor:
            one = tensors[0]
            if (
                len(tensors) == 1
                and not copy
                and (one.dtype, one.device) == (piece.out.dtype, first.device)
                and one.is_contiguous()
            ):
                return one.view(-1)
            return gathered(tensors, next(rooms), remainders)

        weight = joined(
            piece.weights, column("remainder") if first.itemsize == 2 and "remainder" in lives[0] else ()
        )
        if self.memo.compiled_for is None:
            grad = gathered(piece.grads, piece.out)
        else:
            grad = joined(piece.grads, copy=step.grad_factor is not None or group["maximize"])
        unscale(step, group, grad)
        state = {}
        for key in (key for key in lives[0] if is_declared(key, lives[0][key])):
            name = key.removesuffix("_codes")
            if f"{name}_scales" not in lives[0]:
                state[name] = joined(column(key), copy=step.skip is not None)
                continue
            state[name] = next(rooms)
            for live, codes, part in zip(lives, column(key), piece.parts(state[name]), strict=True):
                scales = scales_of(first, live[f"{name}_scales"], piece.rows)
                kernels.core.decode(self.eight_bit[name], codes, scales, part)

        self._call(group, weight, grad, state, piece)

        for name, new in state.items():
            if name not in lives[0]:
                for param, part in zip(piece.params, piece.parts(new), strict=True):
                    self.encode(step, group, param, part, name, piece.rows)
            elif step.skip is not None:
                kernels.scatter(
                    torch.where(step.skip.to(first.device) != 0, joined(column(name)), new), column(name)
                )
            elif new.data_ptr() != (stored := column(name))[0].data_ptr():
                kernels.scatter(new, stored)

    def _call(
        self, group: Group, weight: Tensor, grad: Tensor, state: dict[str, Tensor], piece: _Piece
    ) -> None:
        version = version_of(weight)
        # PyTorch would compile again for one element, and for each kind of view.
        if self.memo.compiled_for is None or len(weight) == 1:
            _update_piece(self.update, weight, grad, piece.out, state, piece.step, group)
        else:
            tensors = map(Tensor.detach, (weight, grad, piece.out))
            state = {name: value.detach() for name, value in state.items()}
            _compiled(self.memo.compiled_for)(self.update, *tensors, state, piece.step, group)
        if version_of(weight) != version:
            raise ValueError("update() wrote to the weight; it must return the direction instead")


def _as_switch(value: object) -> object:
    if isinstance(value, tuple | list):
        return tuple(map(_as_switch, value))
    return value if isinstance(value, str | None) else isinstance(value, int | float) and bool(value)


def _update_piece(
    update: Update,
    weight: Tensor,
    grad: Tensor,
    out: Tensor,
    state: dict[str, Tensor],
    count: Tensor,
    group: Group,
) -> None:
    new = {**state, "step": count}
    direction = update(weight, grad if grad is out else grad.clone(), new, group)
    results = direction, *map(new.get, state)
    if len(new) != len(state) + 1 or not all(
        isinstance(one, Tensor) and one.shape == out.shape for one in results
    ):
        raise ValueError("update() must return a tensor of the weight's shape, and leave each state one")
    assigned = [name for name in state if new[name] is not state[name]]
    values = [
        new[name].clone() for name in assigned
    ]  # Each may be the gradient, or another state's old value.
    out.copy_(direction)
    for name, value in zip(assigned, values, strict=True):
        state[name].copy_(value)


@functools.cache
def _compiled(owner: type) -> Callable[..., None]:
    """PyTorch compiles one code object only a few times, so each class has its own."""
    own = types.FunctionType(_update_piece.__code__.replace(co_name=f"update_{owner.__name__}"), globals())
    # Without the last option, `beta ** step` would be worked out again for every few elements.
    return torch.compile(
        own, dynamic=True, options={"cpp.dynamic_threads": True, "realize_opcount_threshold": 0}
    )
