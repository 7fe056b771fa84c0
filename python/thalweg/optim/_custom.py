"""The base class of a user's own rule."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._compat import has_own_version, version_of
from thalweg._core import Format
from thalweg._engine import shards
from thalweg._engine.state import Group, ParamState
from thalweg._engine.step import Step
from thalweg._engine.tensors import is_sharded, working_dtype
from thalweg.optim._base import Optimizer
from thalweg.optim._options import DEFAULTS
from thalweg.optim._rule import Rule, blaming
from thalweg.optim._tensor_rule import TensorRule, cut, gradients_of

_FORMATS = {"signed": Format.signed8, "positive": Format.positive8}
_MOST_EIGHT_BIT = 7  # Each needs a stream of rounding noise.
_KIND = operator.attrgetter("device", "dtype", "__class__")
_RUN_ELEMENTS, _RUN_TENSORS = 1 << 21, 64
"""The most that are committed together. On the CPU, their directions should still be in the cache."""


class Custom(Optimizer):
    """The base class for writing your own optimizer with ordinary PyTorch operations.

    Set `default_options`, and write `init_state` and `update`. Your optimizer then has gradient clipping,
    master weights, weight averaging and FSDP2 support. To support `state_bits=8`, list the states to quantize
    in `eight_bit`. docs/custom.md has more.

    Args:
        lr: The learning rate. None means `default_options["lr"]`, or 1e-3 if there is none.
        **options: Any of your `default_options`, and any of the following, by keyword.

    Example:
        >>> class SignMomentum(thalweg.optim.Custom):
        ...     default_options = {"lr": 1e-4, "momentum": 0.9}
        ...     eight_bit = {"mean": "signed"}
        ...     def init_state(self, weight, group):
        ...         return {"mean": torch.zeros_like(weight)}
        ...     def update(self, weight, grad, state, group):
        ...         return state["mean"].lerp_(grad, 1 - group["momentum"]).sign()
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = SignMomentum(model.parameters(), momentum=0.95, max_grad_norm=1.0)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    default_options: ClassVar[Mapping[str, Any]] = {}
    """Your hyperparameters and their defaults. The constructor and each parameter group may override them."""
    eight_bit: ClassVar[Mapping[str, str]] = {}
    """States that `state_bits=8` quantizes: "signed" for a moving average, "positive" for one of squares."""
    _fixed_options: ClassVar[dict[str, Any]] = {"differentiable": False}

    def __init__(self, params: ParamsT, lr: float | Tensor | None = None, **options: Any) -> None:
        shared = {name: value for name, value in DEFAULTS.items() if name not in self._fixed_options}
        defaults = {"lr": 1e-3, **shared, **self.default_options}
        if unknown := sorted(options.keys() - defaults.keys()):
            raise TypeError(f"{type(self).__name__} has no option {unknown[0]!r}; it has {sorted(defaults)}")
        if not set(self.eight_bit.values()) <= _FORMATS.keys() or len(self.eight_bit) > _MOST_EIGHT_BIT:
            raise ValueError(f"eight_bit must call at most {_MOST_EIGHT_BIT} states 'signed' or 'positive'")
        self._start(params, defaults | options | ({} if lr is None else {"lr": lr}))

    def init_state(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        """Return a parameter's initial optimizer state. It is also called to check a loaded checkpoint.

        Args:
            weight: A copy of the parameter, in float32, or in float64 for a float64 parameter.
            group: Its parameter group, which holds the options.

        Returns:
            Tensors of any shape, by name. The names "step", "remainder", "*_codes" and "*_scales" are taken.
        """
        return {}

    def update(self, weight: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> Tensor:
        """Update one parameter's state, and return the direction of its step.

        The tensors are float32, or float64 for a float64 parameter. Under FSDP2 they are DTensors.

        Args:
            weight: The parameter, or the master weight of a 16-bit one. Do not write to it.
            grad: Its gradient, already unscaled, clipped, and negated for `maximize`. You may overwrite it.
            state: The tensors from `init_state`, dequantized. Change them in place or assign new ones.
                `state["step"]` is a 0-d tensor that counts from 1.
            group: The parameter group, which holds the options.

        Returns:
            The direction, in the weight's shape and including any weight decay. The step is then
            `weight -= lr * direction`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update()")

    def _rule_of(self, group: Group) -> Rule:
        return _UsersRule(
            eight_bit={name: _FORMATS[kind] for name, kind in self.eight_bit.items()}, owner=self
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class _UsersRule(TensorRule):
    owner: Custom

    def first_state(self, group: Group, param: Tensor) -> dict[str, Tensor]:
        first = self.owner.init_state(param.detach().to(working_dtype(param.dtype), copy=True), group)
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
        for run in cut(params, _RUN_ELEMENTS, _RUN_TENSORS):
            step.is_torn = True
            self._apply_run(step, group, run, counts)
            step.is_torn = False

    def _apply_run(self, step: Step, group: Group, params: list[Tensor], counts: Iterator[Tensor]) -> None:
        """Each stage is a loop of its own: between calls of `update`, it would run with cold caches."""
        weights, grads = params, list(gradients_of(step, group, params, copy=True))
        olds = lives = [step.state[param] for param in params]
        if params[0].itemsize == 2:
            read = step.stepper.kernels.master_weights
            weights = _like(
                params, [read(p, live.get("remainder")) for p, live in zip(params, lives, strict=True)]
            )
        if (
            weights is not params
            or group["state_bits"] == 8
            or step.skip is not None
            or step.stepper.memory.offload
        ):
            olds = [
                self.dequantized(step, p, live) | {"step": live["step"]}
                for p, live in zip(params, lives, strict=True)
            ]
        states = [{**old, "step": next(counts)} for old in olds]
        versions, grads = list(map(version_of, weights)), _like(params, grads)
        update, is_copied = self.owner.update, olds is not lives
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
                if mistake := _mistake(weight, version, *result):
                    raise ValueError(f"{step.describe(param)}: {mistake}")
            directions = [direction for direction, _ in results]
            if is_sharded(params[0]):
                directions = list(map(shards.shard_of, directions, params))
            step.apply(params[: len(directions)], directions)

    def _store_all(
        self, step: Step, group: Group, param: Tensor, old: ParamState, new: ParamState, direction: Tensor
    ) -> Tensor:
        """Store what `update` has assigned or was given a copy of. Return the direction, safe from that."""
        live = step.state[param]
        if new.keys() != old.keys():
            raise ValueError(f"update() left the state {sorted(new)}, but init_state() made {sorted(old)}")
        changed = [name for name in old if name != "step" and new[name] is not live.get(name)]
        for name in (name for name in changed if not _is_like(new[name], old[name])):
            raise ValueError(
                f"update() must leave '{name}' a tensor of shape {tuple(old[name].shape)}, placed as it was"
            )
        for name in (n for n in changed if not torch.can_cast(new[n].dtype, old[n].dtype)):
            raise ValueError(
                f"init_state() made '{name}' {old[name].dtype}, which cannot hold a {new[name].dtype}"
            )
        # Any of these may be the old value of a state that is about to be overwritten.
        results = [direction, *(shards.shard_of(new[name], old[name]) for name in changed)]
        overwritten = {_memory(live[name]) for name in changed if name in live}
        direction, *values = [
            one.clone() if overwritten and _memory(one) in overwritten else one for one in results
        ]
        for name, value in zip(changed, values, strict=True):
            self.store(step, group, param, value, name)
        return direction


def _mistake(weight: Tensor, weights_version: int, direction: Any, version: int) -> str | None:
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
