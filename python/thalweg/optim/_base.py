"""What all our optimizers share: PyTorch's interface on one side, one call to the engine on the other."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, overload

import torch
from torch import Tensor

from thalweg import _core
from thalweg._driver import Driver, Work, not_compiled
from thalweg._norm import GlobalNorm, NormGroup
from thalweg.optim import _checkpoint, _state
from thalweg.optim._handover import hand_over

if TYPE_CHECKING:
    from thalweg.averaging._average import Average

Loss = TypeVar("Loss")


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` whose step is one pass over all its tensors.

    Beside its stock class's arguments, each subclass takes:

    max_grad_norm
        Clip by the norm of all gradients together, and skip a step whose norm is not finite. `.grad` is
        left as it is. `math.inf` measures and skips without clipping.
    state_bits
        32 or 8. It may differ between groups.
    grad_norm_group
        The process group that the parameters are spread over, under ZeRO or pipeline stages.

    Nothing is bound at construction: parameters, state and options may be replaced between steps.
    """

    _rule: ClassVar[str]
    """The name of the C++ rule."""
    _stock: ClassVar[type[torch.optim.Optimizer] | None] = None
    _formula_defaults: ClassVar[dict[str, Any]] = {}
    """Our options that change the formula, with the values that give PyTorch's."""
    _fixed_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, arguments: dict[str, Any]) -> None:
        """Take a subclass constructor's `locals()`."""
        defaults = {key: value for key, value in arguments.items() if key not in ("self", "__class__")}
        params = defaults.pop("params")
        self._start(defaults.pop("grad_norm_group"))
        defaults |= self._fixed_options | {"thalweg_format": _checkpoint.FORMAT}
        _core.check_group(self._rule, defaults)
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        # Plain values only, so that a pickle depends on none of our inner classes. A process group cannot be
        # pickled; without it, the next clipped step says so if it is needed.
        group = "local" if self._norm.group == "local" else None
        return super().__getstate__() | {"thalweg": {"report": self._driver.report, "grad_norm_group": group}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` calls this too, with nothing of ours in the state."""
        state = dict(state)
        if (ours := state.pop("thalweg", None)) is not None:
            self._start(ours["grad_norm_group"], ours["report"])
        super().__setstate__(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._norm = GlobalNorm(self._norm.group)
        return twin

    def _start(self, norm_group: NormGroup, report: Tensor | None = None) -> None:
        self._norm = GlobalNorm(norm_group)
        self._driver = Driver(report)
        self._averages: weakref.WeakSet[Average] = weakref.WeakSet()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Only with fused=True, as in PyTorch: trainers take this flag to mean that they must not clip.
        return bool(self.defaults["fused"])

    @property
    def grad_norm(self) -> Tensor:
        """The last step's norm from before clipping, as a 0-d tensor. NaN without `max_grad_norm`."""
        return self._driver.report[1].clone()

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps were skipped for a gradient that was not finite, as a 0-d tensor."""
        return self._driver.report[0].to(torch.int64)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _core.check_group(self._rule, self.defaults | param_group)
            if param_group.get("grad_norm_group") is not None:
                if param_group["grad_norm_group"] != self._norm.group:
                    raise ValueError("grad_norm_group is an option of the whole optimizer, not of one group")
                # ZeroRedundancyOptimizer copies its arguments into each group, and back again from ours. A
                # process group left there would keep its state from being saved.
                param_group["grad_norm_group"] = None
        super().add_param_group(param_group)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Take one step. A closure computes the gradients and returns the loss."""
        loss = self._evaluate(closure)
        self._update()
        return loss

    def _evaluate(self, closure: Callable[[], Loss] | None) -> Loss | None:
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()

    @not_compiled
    def _update(self) -> None:
        samplings = [average._before_step() for average in self._averages]
        found_inf = getattr(self, "found_inf", None)
        self._driver.run(
            Work(
                describe=self._describe,
                state=self.state,
                averages=[sampling for sampling in samplings if sampling is not None],
                rule=self._rule,
                groups=self.param_groups,
                conform=self._conform,
                shard=self._norm.shard,
                hand_over=functools.partial(hand_over, self),
                norm=self._norm,
                grad_scale=getattr(self, "grad_scale", None),
                found_inf=found_inf if found_inf is None else torch.as_tensor(found_inf),
            )
        )

    def state_dict(self) -> dict[str, Any]:
        """The state as it is held. PyTorch can load it too, unless it is 8-bit."""
        with self.register_state_dict_post_hook(_checkpoint.export, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def stock_state_dict(self) -> dict[str, Any]:
        """A state dict for the stock class of this name, with 8-bit state decoded and no remainders."""
        return _checkpoint.to_stock(self, self.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or PyTorch's. If it does not fit, raise ValueError and change nothing."""
        load = _checkpoint.Load()
        with (
            self.register_load_state_dict_pre_hook(load.lift_out),  # type: ignore[arg-type]
            self.register_load_state_dict_post_hook(load.put_back, prepend=True),  # type: ignore[arg-type]
        ):
            super().load_state_dict(state_dict)

    def _conform(self, group: dict[str, Any], param: Tensor) -> None:
        with self._blaming(param):
            entry = _state.conformed(
                self._rule, group, param, self.state.get(param, {}), seed=len(self.state)
            )
        self.state[param] = entry

    def _own_formula(self, group: dict[str, Any]) -> list[str]:
        """Name what makes this group's formula differ from the stock class's."""
        if self._stock is None:
            return [self._rule]
        return [
            f"{key}={group[key]!r}" for key, stock in self._formula_defaults.items() if group[key] != stock
        ]

    def _describe(self, param: Tensor) -> str:
        for number, group in enumerate(self.param_groups):
            for index, other in enumerate(group["params"]):
                if other is param:
                    name = f" ('{group['param_names'][index]}')" if "param_names" in group else ""
                    return f"parameter {index}{name} of group {number}"
        return f"an averaged parameter of shape {tuple(param.shape)}"

    @contextlib.contextmanager
    def _blaming(self, param: Tensor) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self._describe(param)}: {error}") from None
