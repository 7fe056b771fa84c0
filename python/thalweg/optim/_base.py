"""What all our optimizers share: PyTorch's interface on one side, one call to the engine on the other."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, Self, TypeVar, overload

import torch
from torch import Tensor

from thalweg import _core
from thalweg._engine.accumulators import Accumulators
from thalweg._engine.norm import GlobalNorm, NormGroup
from thalweg._engine.scalars import Scalars
from thalweg._engine.shards import Place
from thalweg._engine.step import Driver, Follower, Group, Work
from thalweg._engine.tensors import not_compiled
from thalweg.optim import _checkpoint, _copies
from thalweg.optim._handover import hand_over
from thalweg.optim._rule import WithRule

Loss = TypeVar("Loss")


class Optimizer(WithRule):
    """The base class of Thalweg's optimizers: a `torch.optim.Optimizer` with one fused step for all tensors.

    Use one of its subclasses, such as `AdamW`, or subclass `Custom` to write your own. Parameters, state and
    options may be replaced between steps.

    Args:
        defaults: The parameter groups' default options. A subclass takes them by keyword instead: its own,
            such as `lr`, and the following.

    Example:
        >>> weight = torch.nn.Parameter(torch.zeros(2))
        >>> opt = thalweg.optim.SGD([weight], lr=0.1, max_grad_norm=1.0)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> opt.step()
        >>> float(opt.grad_norm), int(opt.skipped_steps)
        (5.0, 0)
    """

    _scalars: Scalars | None = None

    def _set_up(self, arguments: dict[str, Any]) -> None:
        """Take a subclass constructor's `locals()`. The stock class's constructor is never called."""
        defaults = {key: value for key, value in arguments.items() if key not in ("self", "__class__")}
        params = defaults.pop("params")
        self._start(defaults.pop("grad_norm_group"))
        # A distributed checkpoint must have every key that the live groups do, and older ones lack this.
        if defaults["master_weights"] is True:
            del defaults["master_weights"]
        defaults |= self._fixed_options | {"thalweg_format": _core.FORMAT}
        self._check_group(defaults)
        _core.check_defaults(self._rule, self._engine_group(defaults))
        torch.optim.Optimizer.__init__(self, params, defaults)
        self.param_groups[0]["skipped_steps"] = 0

    def __getstate__(self) -> dict[str, Any]:
        # Plain values only, so that a pickle depends on none of our inner classes. A process group cannot be
        # pickled; without it, the next clipped step says so if it is needed.
        group = "local" if self._norm.group == "local" else None
        return super().__getstate__() | {"thalweg": {"report": self._driver.report, "grad_norm_group": group}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `load_state_dict` calls this too, with nothing of ours in the state.
        state = dict(state)
        if (ours := state.pop("thalweg", None)) is not None:
            self._start(ours["grad_norm_group"], ours["report"])
        torch.optim.Optimizer.__setstate__(self, state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._norm = GlobalNorm(self._norm.group)
        return twin

    def _start(self, norm_group: NormGroup, report: Tensor | None = None) -> None:
        self._norm = GlobalNorm(norm_group)
        self._driver = Driver(report)
        self._shards: dict[int, Place] = {}
        self._followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._finish: Callable[[], None] | None = None
        """Takes the place of the step's pass, while parameters are stepped in backward."""
        self._keeps_zeros = False

    def _work(self, averages: list[Accumulators]) -> Work:
        return Work(self._describe, self.state, averages, self, self._rule, self.param_groups, self._shards)

    def _run(self, work: Work) -> None:
        """Take a step, or a piece of one."""
        self._driver.run(work)

    def _batched_together(self) -> list[list[Tensor]]:
        """Parameters whose bits may depend on being stepped in one piece."""
        return []

    def _check_in_backward(self) -> str | None:
        """Why the rule cannot step in backward, if it cannot."""
        return None

    def _sampling(self) -> list[Accumulators]:
        """The averages' parts in the step that is about to be taken."""
        return [part for follower in self._followers if (part := follower._before_step()) is not None]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Only with fused=True, as in PyTorch: trainers take this flag to mean that they must not clip.
        return bool(self.defaults["fused"])

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self.defaults["fused"] = value

    @property
    def grad_norm(self) -> Tensor:
        """The last step's global gradient norm, before clipping, as a 0-d tensor.

        It is NaN unless you use `max_grad_norm` or `step_in_backward`. `max_grad_norm=math.inf` measures it
        without clipping.
        """
        return self._driver.report[1].clone()

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps were skipped because of inf or NaN gradients, as a 0-d tensor."""
        return self._driver.report[0].to(torch.int64)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check_group(self.defaults | param_group)
            if param_group.get("grad_norm_group") is not None:
                if param_group["grad_norm_group"] != self._norm.group:
                    raise ValueError("grad_norm_group is an option of the whole optimizer, not of one group")
                # ZeroRedundancyOptimizer copies its arguments into each group, and back again from ours. A
                # process group left there would keep its state from being saved.
                param_group["grad_norm_group"] = None
        torch.optim.Optimizer.add_param_group(self, param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._keeps_zeros = not set_to_none
        super().zero_grad(set_to_none)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Update every parameter that has a gradient.

        Args:
            closure: An optional function that computes the gradients and returns the loss.

        Returns:
            The closure's loss, or None without a closure.
        """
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
        _copies.settle()
        if self._finish is not None:
            self._finish()
            return
        work = self._work(self._sampling())
        found_inf = getattr(self, "found_inf", None)
        work.grad_scale = getattr(self, "grad_scale", None)
        # With no gradients to check, GradScaler gives the number 0.
        work.found_inf = torch.as_tensor(found_inf) if isinstance(found_inf, Tensor) or found_inf else None
        try:
            self._run(work)
        except BaseException:
            # GradScaler removes these only after a step that returns, and would multiply a stale scale in.
            for name in ("grad_scale", "found_inf"):
                vars(self).pop(name, None)
            raise

    def _hand_over(self, pairs: list[tuple[Group, Tensor]]) -> None:
        hand_over(self, pairs, self._stock)

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state for a checkpoint, from which training resumes bit for bit.

        It includes master weights and 8-bit state as they are stored. PyTorch's optimizer can load it too,
        unless it is 8-bit: then use `stock_state_dict()`.
        """
        _copies.settle()
        # A flattened distributed checkpoint restores only the keys that the live groups have.
        self.param_groups[0]["skipped_steps"] = int(self.skipped_steps)
        with self.register_state_dict_post_hook(_checkpoint.export, prepend=True):  # type: ignore[arg-type]
            saved = super().state_dict()
        if self._scalars is not None:
            for group in saved["param_groups"]:
                group.update(self._scalars.plain(group))
        return saved

    def stock_state_dict(self, dtype: torch.dtype | None = None) -> dict[str, Any]:
        """Export the state for the `torch.optim` class of the same name.

        8-bit state is dequantized, and master weights are dropped. Schedule-Free and Prodigy export for their
        original packages.

        Args:
            dtype: The dtype of the exported state. By default each parameter's, as in PyTorch. Pass
                `torch.float32` to continue a 16-bit run with a float32 model.

        Raises:
            ValueError: PyTorch lacks this optimizer, or an option that changes its formula.
        """
        return _checkpoint.to_stock(self, self.state_dict(), dtype)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a checkpoint. Cast the model to its training dtype first.

        Saved options replace the current ones, except that a `max_grad_norm`, `state_bits=8` or
        `master_weights=False` that you set is kept.

        Args:
            state_dict: A `state_dict()` from this class, or from the one that it replaces, such as PyTorch's.

        Raises:
            ValueError: The state does not fit the parameters. Nothing is changed.
        """
        load = _checkpoint.Load(self._driver)
        with (
            self.register_load_state_dict_pre_hook(load.lift_out),  # type: ignore[arg-type]
            self.register_load_state_dict_post_hook(load.put_back, prepend=True),  # type: ignore[arg-type]
        ):
            super().load_state_dict(state_dict)
