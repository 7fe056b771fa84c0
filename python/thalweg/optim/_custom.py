"""The base class of a user's own rule."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._core import Format
from thalweg._engine.state import Group
from thalweg.optim._base import Optimizer
from thalweg.optim._elementwise import ElementwiseRule, Memo
from thalweg.optim._options import DEFAULTS
from thalweg.optim._rule import Rule
from thalweg.optim._users_rule import UsersRule

_FORMATS = {"signed": Format.signed8, "positive": Format.positive8, "bf16": Format.bfloat16}
_MOST_EIGHT_BIT = 7  # Each needs a stream of rounding noise.


class Custom(Optimizer):
    """The base class for writing your own optimizer with ordinary PyTorch operations.

    Set `default_options`, and write `init_state` and `update`. Your optimizer then has gradient clipping,
    master weights, weight averaging and FSDP2 support. To support `state_bits=8`, list the states to quantize
    in `eight_bit`. docs/custom.md has more.

    Args:
        lr: The learning rate. None means `default_options["lr"]`, or 1e-3 if there is none.
        compile: Fuse `update` with `torch.compile`. It needs `elementwise = True`.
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
    """States that `state_bits=8` narrows: "signed" for a moving average, "positive" for one of squares, and
    "bf16" for a slow signed average or one that is orthogonalized."""
    elementwise: ClassVar[bool] = False
    """Set it if `update` treats each element alone. It is then given flat pieces, which is faster."""
    _fixed_options: ClassVar[dict[str, Any]] = {"differentiable": False}
    _omitted: ClassVar[dict[str, Any]] = {"master_weights": True}
    _compiles = False

    def __init__(
        self, params: ParamsT, lr: float | Tensor | None = None, *, compile: bool = False, **options: Any
    ) -> None:
        lacking = "cautious_weight_decay", *self._fixed_options
        shared = {name: value for name, value in DEFAULTS.items() if name not in lacking}
        defaults = {"lr": 1e-3, **shared, **self.default_options}
        if unknown := sorted(options.keys() - defaults.keys()):
            raise TypeError(f"{type(self).__name__} has no option {unknown[0]!r}; it has {sorted(defaults)}")
        if not set(self.eight_bit.values()) <= _FORMATS.keys() or len(self.eight_bit) > _MOST_EIGHT_BIT:
            raise ValueError(
                f"eight_bit must call at most {_MOST_EIGHT_BIT} states 'signed' or 'positive', or 'bf16'"
            )
        if compile and not self.elementwise:
            raise ValueError(f"compile=True needs {type(self).__name__} to set elementwise = True")
        self._compiles = compile
        self._start(params, defaults | options | ({} if lr is None else {"lr": lr}))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_compiles": self._compiles}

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

        The tensors are float32, or float64 for a float64 parameter. Under FSDP2 they are DTensors. With
        `elementwise = True` they may be flat pieces, which hold part of a parameter, or several.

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
        formats = {name: _FORMATS[kind] for name, kind in self.eight_bit.items()}
        own: dict[str, Any] = {"eight_bit": formats, "init_state": self.init_state, "update": self.update}
        return ElementwiseRule(**own, memo=self._memo) if self.elementwise else UsersRule(**own)

    @functools.cached_property
    def _memo(self) -> Memo:
        return Memo(compiled_for=type(self) if self._compiles else None)
