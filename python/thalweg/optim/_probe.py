"""Checks, on made-up numbers, that a rule which says so treats each element alone."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thalweg._compat import version_of
from thalweg._engine.state import Group
from thalweg.optim._users_rule import Update, check_state, mistake_in

_SIZE, _WATCHED = 8192, 128
_SHAPES = (64, 128), (4, 32, 64), (16, 8, 8, 8), (_WATCHED,), (), (2048, 512)
_STEPS = 1, 2, 840, 1_000_000


def check_elementwise(
    first_state: Callable[[Group, Tensor], dict[str, Tensor]],
    update: Update,
    group: Group,
    dtype: torch.dtype,
) -> None:
    """The results for the first elements must change neither with the other elements, nor with the shape."""
    options = {key: value if key == "params" else _on_cpu(value) for key, value in group.items()}
    generator = torch.Generator().manual_seed(0)
    weight, *grads = torch.randn(3, _SIZE, dtype=dtype, device="cpu", generator=generator)
    start, steps = first_state(options, weight), list(_STEPS)

    def results(inputs: list[Tensor], shape: tuple[int, ...] = (_SIZE,)) -> tuple[Tensor, bool]:
        """Those of each step, and whether the rule drew random numbers."""
        size = math.prod(shape)
        weight, *others = (one.repeat(-(size // -_SIZE))[:size].view(shape) for one in inputs)
        state, found = dict(zip(start, others[2:], strict=True)), []
        with torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            for number, grad in zip(steps, itertools.cycle(others[:2])):
                direction = _checked_update(update, weight, grad.clone(), state, number, options)
                found += [
                    one.flatten()[:_WATCHED].to(torch.float64, copy=True)
                    for one in (direction, *state.values())
                ]
            return torch.stack(found), not torch.equal(before, torch.get_rng_state())

    # The watched elements are small, so that a norm which is clamped either way still changes.
    inputs = [*(_scaled(one, slice(_WATCHED), 1e-3) for one in (weight, *grads)), *start.values()]
    while True:
        try:
            expected = results(inputs)[0]
            break
        except Exception:  # Its schedule may end before the last of these steps.
            if steps.pop() == 1:
                raise
    if not torch.allclose(results(inputs)[0], expected, 0, 0, equal_nan=True):
        _refuse("on something outside `state`, such as a random generator of its own")
    for index, factor in itertools.product(range(len(inputs)), (0, 1e12, math.nan)):
        changed = [
            *inputs[:index],
            _scaled(inputs[index], slice(_WATCHED, None), factor),
            *inputs[index + 1 :],
        ]
        with contextlib.suppress(RuntimeError):  # As when a NaN is given as a probability.
            if not torch.allclose(results(changed)[0], expected, 0, 0, equal_nan=True):
                _refuse("on other elements, as with a norm or a mean")

    inputs = [1e3 * weight, *grads, *start.values()]  # So that a small weight decay shows.
    expected, is_random = results(inputs)
    for shape in (shape for shape in _SHAPES if not is_random or math.prod(shape) == _SIZE):
        actual = results(inputs, shape)[0]
        if not torch.allclose(actual, expected[:, : actual.shape[1]], 1e-5, 1e-6, equal_nan=True):
            _refuse("on the tensor's shape")


def _checked_update(
    update: Update, weight: Tensor, grad: Tensor, state: dict[str, Tensor], number: int, group: Group
) -> Tensor:
    count = state["step"] = torch.tensor(number, dtype=torch.float64, device="cpu")
    old, version = dict(state), version_of(weight)
    direction: Any = update(weight, grad, state, group)
    if mistake := mistake_in(
        weight, version, direction, version_of(direction) if torch.is_tensor(direction) else 0
    ):
        raise ValueError(mistake)
    if version_of(count):
        raise ValueError("update() wrote to state['step'], which is counted for it")
    check_state(old, state)
    del state["step"]
    return direction  # type: ignore[no-any-return]


def _scaled(tensor: Tensor, part: slice, factor: float) -> Tensor:
    result = tensor.clone()
    if result.is_floating_point():
        result[part] *= factor
    return result


def _on_cpu(value: object) -> object:
    if type(value) in (tuple, list):
        return type(value)(map(_on_cpu, value))  # type: ignore[call-arg,call-overload]
    return value.cpu() if isinstance(value, Tensor) else value


def _refuse(cause: str) -> None:
    raise ValueError(f"the rule has elementwise = True, but an element's update depends {cause}")
