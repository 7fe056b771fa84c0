"""The base class of a user's own rule."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._compat import version_of
from thalweg._core import Format
from thalweg._engine import shards
from thalweg._engine.state import Group, ParamState
from thalweg._engine.step import Step
from thalweg._engine.tensors import is_sharded, local, working_dtype
from thalweg.optim._base import Optimizer
from thalweg.optim._options import DEFAULTS
from thalweg.optim._rule import Rule
from thalweg.optim._tensor_rule import TensorRule, cut, gradient_of

_FORMATS = {"signed": Format.signed8, "positive": Format.positive8}
_MOST_EIGHT_BIT = 7  # Each needs a stream of rounding noise.
_BATCH = {"cpu": 1 << 18, "cuda": 1 << 21}
"""Elements of directions that are committed together. On the CPU they should still be in the cache."""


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
        for device, params in itertools.groupby(group["params"], operator.attrgetter("device")):
            yield from cut(list(params), _BATCH["cuda" if device.type == "cuda" else "cpu"])

    def apply(self, step: Step, group: Group, params: list[Tensor]) -> None:
        states = [step.state[param] for param in params]
        counts = torch.stack([state["step"] for state in states]).add_(1).unbind()
        directions, versions = [], []
        step.is_torn = True
        try:
            for param, state, count in zip(params, states, counts, strict=True):
                directions.append(self._direction(step, group, param, state, count))
                versions.append(version_of(directions[-1]))
        except ValueError as error:
            raise ValueError(f"{step.describe(param)}: {error}") from error
        finally:
            if list(map(version_of, directions)) != versions:
                raise ValueError(
                    "update() wrote to a direction that it had returned; it must not reuse that tensor"
                )
            step.apply(params[: len(directions)], directions)
        step.is_torn = False

    def _direction(self, step: Step, group: Group, param: Tensor, live: ParamState, count: Tensor) -> Tensor:
        """Run the user's `update`, and store the state that it leaves."""
        weight, grad, sharded = param.detach(), gradient_of(step, group, param, copy=True), is_sharded(param)
        if param.itemsize == 2:
            weight = shards.placed_like(
                param, step.stepper.kernels.master_weights(param, live.get("remainder")), param.shape
            )
        old, version = self.dequantized(step, param, live), version_of(weight)
        state = {**old, "step": count}
        direction = self.owner.update(
            weight, shards.placed_like(param, grad, param.shape) if sharded else grad, state, group
        )

        if version_of(weight) != version:
            raise ValueError("update() wrote to the weight; it must return the direction instead")
        if not (_is_like(direction, weight) and direction.is_floating_point()):
            raise ValueError(f"update() must return a floating-point tensor of shape {tuple(param.shape)}")
        if len(state) != len(old) + 1 or not old.keys() <= state.keys():
            raise ValueError(f"update() left the state {sorted(state)}, but init_state() made {sorted(old)}")
        direction = (shards.shard_of(direction, param) if sharded else direction).resolve_neg()
        if changed := [name for name in old if state[name] is not live.get(name)]:
            for name in (name for name in changed if not _is_like(state[name], old[name])):
                raise ValueError(
                    f"update() must leave '{name}' a tensor of shape {tuple(old[name].shape)}, placed as it "
                    "was"
                )
            # What update() has returned or assigned may be the old value of a state that is now overwritten.
            overwritten = {_memory(live[name]) for name in changed if name in live}
            results = [direction, *(shards.shard_of(state[name], old[name]) for name in changed)]
            direction, *values = [one.clone() if _memory(one) in overwritten else one for one in results]
            for name, value in zip(changed, values, strict=True):
                self.store(step, param, live, value, name)
        return direction


def _is_like(value: object, other: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == other.shape and is_sharded(value) == is_sharded(other)


def _memory(tensor: Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr()
