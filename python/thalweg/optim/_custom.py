"""The base class of a user's own rule."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg import _core
from thalweg._engine import shards
from thalweg._engine.opened import Opener
from thalweg._engine.step import Driver, Group
from thalweg._engine.tensors import is_sharded, working_dtype
from thalweg.optim._tensor_rule import Member, TensorRule, cut

_SHARED_OPTIONS = {
    "lr": 1e-3,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "fused": None,
    "max_grad_norm": None,
    "state_bits": 32,
    "master_weights": True,
    "grad_norm_group": None,
}
_FORMATS = {"signed": _core.Format.signed8, "positive": _core.Format.positive8}
_MOST_NARROW = 7  # Each needs a stream of rounding noise.
_BATCH = 1 << 21  # Elements of directions that are committed together.


class Custom(TensorRule):
    """Your own rule, in tensor code, with clipping, master weights, 8-bit state, averages and sharding.

    Set `default_options`, and write `init_state` and `update`. docs/custom.md has more.

    Example:
        >>> class SignMomentum(thalweg.optim.Custom):
        ...     default_options = {"lr": 1e-4, "momentum": 0.9}
        ...     eight_bit = {"mean": "signed"}
        ...     def init_state(self, weight, group):
        ...         return {"mean": torch.zeros_like(weight)}
        ...     def update(self, weight, grad, state, group):
        ...         return state["mean"].lerp_(grad, 1 - group["momentum"]).sign()
    """

    default_options: ClassVar[Mapping[str, Any]] = {}
    """The rule's options, which the constructor takes by name and each group may override."""
    eight_bit: ClassVar[Mapping[str, str]] = {}
    """The states that `state_bits=8` narrows: "signed" for a decaying mean, "positive" for one of squares."""

    def __init__(self, params: ParamsT, lr: float | Tensor | None = None, **options: Any) -> None:
        defaults = {**_SHARED_OPTIONS, **self.default_options}
        if unknown := sorted(options.keys() - defaults.keys()):
            raise TypeError(f"{type(self).__name__} has no option {unknown[0]!r}; it has {sorted(defaults)}")
        if not set(self.eight_bit.values()) <= _FORMATS.keys() or len(self.eight_bit) > _MOST_NARROW:
            raise ValueError(f"eight_bit must call at most {_MOST_NARROW} states 'signed' or 'positive'")
        self._set_up(defaults | options | {"params": params} | ({} if lr is None else {"lr": lr}))

    def init_state(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        """Return a parameter's first state, as tensors of any shape. `weight` is a copy."""
        return {}

    def update(self, weight: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> Tensor:
        """Advance `state`, and return the direction: the weight moves by minus `lr` times that.

        All are float32, or float64 beside such a parameter, and DTensors if it is one. `grad` is clipped, and
        is yours to overwrite; `weight` is not. `state["step"]` is a 0-d tensor that counts from 1.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update()")

    @functools.cached_property
    def _reader(self) -> Driver:
        return Driver()

    def _narrow(self) -> dict[str, _core.Format]:
        return {name: _FORMATS[kind] for name, kind in self.eight_bit.items()}

    def _first_state(self, group: Group, param: Tensor) -> dict[str, Tensor]:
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

    def _batches_in(self, group: Group, members: list[Member]) -> Iterator[list[Member]]:
        return cut(members, _BATCH)

    def _directions(self, group: Group, members: list[Member], opener: Opener) -> tuple[list[Tensor], float]:
        return [self._direction(group, member, opener) for member in members], 1

    def _direction(self, group: Group, member: Member, opener: Opener) -> Tensor:
        param = member.param
        weight = param.detach()
        if param.itemsize == 2:
            weight = shards.placed_like(param, self._reader.master_weights(param, self.state), param.shape)
        grad = shards.placed_like(
            param, opener.gradient(param, negated=group["maximize"], copy=True), param.shape
        )
        version = weight._version
        with self._opened(member, opener) as state:
            direction = self.update(weight, grad, state, group)
            if weight._version != version:
                raise ValueError("update() wrote to the weight; it must return the direction instead")
            fits = (
                isinstance(direction, Tensor)
                and direction.is_floating_point()
                and direction.shape == param.shape
            )
            if not fits or is_sharded(direction) != is_sharded(param):
                raise ValueError(
                    f"update() must return a floating-point tensor of shape {tuple(param.shape)}"
                )
        return shards.shard_of(direction, param).resolve_neg()

    def _own_formula(self, group: Group) -> list[str]:
        return []
