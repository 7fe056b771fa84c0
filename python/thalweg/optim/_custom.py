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

    def __init__(self, params: ParamsT, lr: float | Tensor | None = None, **options: Any) -> None:
        defaults = {**_SHARED_OPTIONS, **self.default_options}
        if unknown := sorted(options.keys() - defaults.keys()):
            raise TypeError(f"{type(self).__name__} has no option {unknown[0]!r}; it has {sorted(defaults)}")
        if not set(self.eight_bit.values()) <= _FORMATS.keys() or len(self.eight_bit) > _MOST_NARROW:
            raise ValueError(f"eight_bit must call at most {_MOST_NARROW} states 'signed' or 'positive'")
        self._set_up(defaults | options | {"params": params} | ({} if lr is None else {"lr": lr}))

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
