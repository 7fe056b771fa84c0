"""What all our optimizers share: PyTorch's interface on one side, one call to the engine on the other."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from thalweg import _core
from thalweg._compat import UnscalesIfFused, not_compiled
from thalweg._engine import shards
from thalweg._engine.norm import GlobalNorm
from thalweg._engine.pinned import wait_for_gpus
from thalweg._engine.record import Record, Recorder
from thalweg._engine.scalars import as_numbers
from thalweg._engine.seed import choose_seed
from thalweg._engine.state import Group
from thalweg._engine.step import Memory, Step, Stepper
from thalweg._engine.tensors import is_dense, local, may_be_dummy_step, realign
from thalweg._model import modules
from thalweg._model.wrappers import names_by_id
from thalweg.optim import _checkpoint, _copies
from thalweg.optim._cut_short import CutShort, warn_of_saving
from thalweg.optim._options import DEFAULTS
from thalweg.optim._rule import Rule, blaming, describe
from thalweg.optim._stored_gradients import StoredGradients

Loss = TypeVar("Loss")


class Optimizer(UnscalesIfFused, torch.optim.Optimizer):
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

    _rule: Rule
    _fixed_options: ClassVar[dict[str, Any]] = {}
    _omitted: ClassVar[dict[str, Any]] = {"master_weights": True, "cautious_weight_decay": False}
    """Options that groups lack while they have these values. A distributed checkpoint must have every key
    that the live groups do, and older ones lack these."""
    _gradients: StoredGradients | None = None
    _keeps_zeros = False
    """Whether the last `zero_grad` had `set_to_none=False`."""

    def _set_up(self, arguments: dict[str, Any]) -> None:
        """Take a subclass constructor's `locals()`. The stock class's constructor is never called."""
        shared = arguments["shared"]
        for name in (name for name in shared if name not in DEFAULTS or name in self._fixed_options):
            raise TypeError(f"{type(self).__name__}.__init__() got an unexpected keyword argument {name!r}")
        own = {key: value for key, value in arguments.items() if key not in ("self", "__class__", "shared")}
        self._start(own.pop("params"), DEFAULTS | own | shared)

    def _start(self, params: ParamsT, options: dict[str, Any]) -> None:
        defaults: dict[str, Any] = options | self._fixed_options | {"thalweg_format": _core.FORMAT}
        self._stepper = Stepper(
            defaults.pop("grad_norm_group"), memory=Memory(defaults.pop("grad_bits"), defaults.pop("offload"))
        )
        for name in (name for name, value in self._omitted.items() if defaults[name] is value):
            del defaults[name]
        self._rule_of(defaults).check(defaults)
        _core.check_defaults(self._rule_of(defaults), defaults)
        torch.optim.Optimizer.__init__(self, params, defaults)
        self.param_groups[0]["skipped_steps"] = 0

    def _rule_of(self, group: Group) -> Rule:
        return self._rule

    def _initialize(self, group: Group, param: Tensor) -> None:
        with blaming(self.param_groups, param):
            self._rule_of(group).initialize(group, param, self.state, self._stepper.memory)

    def _loaded_group(self, saved: Group) -> Group:
        """A saved group's options under our names."""
        return saved

    def __getstate__(self) -> dict[str, Any]:
        # Plain values only, so that a pickle depends on none of our inner classes. A process group cannot be
        # pickled; without it, the next clipped step says so if it is needed.
        group = "local" if self._stepper.norm.group == "local" else None
        ours = {"report": self._stepper.report, "grad_norm_group": group}
        self._wait_if_offloaded()
        return super().__getstate__() | {
            "thalweg": ours | {"memory": dataclasses.asdict(self._stepper.memory)}
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `load_state_dict` calls this too, with nothing of ours in the state.
        state = dict(state)
        if (ours := state.pop("thalweg", None)) is not None:
            self._stepper = Stepper(ours["grad_norm_group"], ours["report"], Memory(**ours.get("memory", {})))
        torch.optim.Optimizer.__setstate__(self, state)
        self.defaults["thalweg_format"] = _core.FORMAT
        self._follow_params()

    def _follow_params(self) -> None:
        if self._stepper.memory.stores_gradients:
            self._gradients = self._gradients or StoredGradients(self, self._stepper.memory)
            self._gradients.follow(self.param_groups)

    def _wait_if_offloaded(self) -> None:
        if self._stepper.memory.offload:
            wait_for_gpus()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._stepper.norm = GlobalNorm(self._stepper.norm.group)
        return twin

    @property
    def grad_norm(self) -> Tensor:
        """The last step's global gradient norm, before clipping, as a 0-d tensor.

        It is NaN unless you use `max_grad_norm` or `step_in_backward`. `max_grad_norm=math.inf` measures it
        without clipping.
        """
        return self._stepper.report[1].clone()

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps were skipped because of inf or NaN gradients, as a 0-d tensor."""
        return self._stepper.report[0].to(torch.int64)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._rule_of(options := self.defaults | param_group).check(options)
            if self._stepper.memory.grad_bits == 8 and (
                why := self._rule_of(options).refuses_8_bit_gradients()
            ):
                raise ValueError(f"{type(self).__name__} cannot take grad_bits=8: {why}")
            whole = dataclasses.asdict(self._stepper.memory) | {"grad_norm_group": self._stepper.norm.group}
            for name in (name for name in whole if param_group.get(name) is not None):
                if param_group[name] != whole[name]:
                    raise ValueError(f"{name} is an option of the whole optimizer, not of one group")
                # ZeroRedundancyOptimizer copies its arguments into each group, and back again from ours. A
                # process group left there would keep its state from being saved.
                param_group[name] = None
        torch.optim.Optimizer.add_param_group(self, param_group)
        self._follow_params()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._keeps_zeros = not set_to_none
        self._follow_params()
        try:
            if self._stepper.unfinished is not None:
                self._stepper.unfinished.abandon()
        finally:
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
        self._take_step()
        return loss

    def _evaluate(self, closure: Callable[[], Loss] | None) -> Loss | None:
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()

    @not_compiled
    def _take_step(self) -> None:
        try:
            with self._stepper.lock:
                (self._stepper.in_backward or self._step_all)()
        except BaseException:
            # GradScaler removes these only after a step that returns, and would multiply a stale scale in.
            for name in ("grad_scale", "found_inf"):
                vars(self).pop(name, None)
            raise

    def _step_all(self) -> None:
        stepper, last = self._stepper, self._stepper.unfinished
        was_ahead, stepper.is_ahead = stepper.is_ahead, False
        if was_ahead and all(param.grad is None for group in self.param_groups for param in group["params"]):
            return
        if isinstance(last, CutShort) and not last.can_be_finished():
            last.abandon()
        step = last.step if isinstance(last, CutShort) and stepper.unfinished else self._new_step()
        try:
            step.end()
        finally:
            stepper.unfinished = CutShort(step) if step.has_begun else None

    def _new_step(self) -> Step:
        _copies.settle()
        self._follow_params()
        if self._stepper.needs_seed and not self.state:
            choose_seed(
                self.param_groups,
                needs_gradient=may_be_dummy_step(self),
                grad_bits=self._stepper.memory.grad_bits,
            )
            self._stepper.needs_seed = False
        groups, found_inf = list(self.param_groups), getattr(self, "found_inf", None)
        rules = list(map(self._rule_of, groups))
        for group, rule in zip(groups, rules, strict=True):
            rule.check_before_step(group)
        return Step(
            self._stepper,
            functools.partial(describe, groups, names=self._stepper.names),
            self.state,
            [
                part
                for follower in self._stepper.followers
                if (part := follower.part_in_step(self)) is not None
            ],
            groups,
            rules,
            self.defaults,
            getattr(self, "grad_scale", None),
            # With no gradients to check, GradScaler gives the number 0.
            torch.as_tensor(found_inf) if isinstance(found_inf, Tensor) or found_inf else None,
        )

    @contextlib.contextmanager
    def record(self, model: nn.Module | None = None) -> Iterator[Record]:
        """Measure each parameter's gradient, update and weight norms, on the step inside a `with` block.

        With `step_in_backward`, put `backward()` inside it too. Under FSDP2 every rank must enter it.

        Args:
            model: Gives the parameters' names. It is not needed if the optimizer was given
                `model.named_parameters()`, or under `attach` or `step_in_backward`.

        Example:
            >>> model = torch.nn.Linear(4, 2)
            >>> opt = thalweg.optim.SGD(model.named_parameters(), lr=0.5)
            >>> model.bias.grad = torch.tensor([3.0, 4.0])
            >>> with opt.record() as stats:
            ...     opt.step()
            >>> stats.grad_norms, round(stats.update_norms["bias"], 3)
            ({'bias': 5.0}, 2.5)
        """
        stepper = self._stepper
        if stepper.recorder is not None or stepper.unfinished is not None:
            raise RuntimeError(
                "record() must be around the whole step, with backward() if that steps, and cannot be nested"
            )
        if model is not None:
            modules.reshard(model)
            stepper.names = names_by_id(model)
        recorder = stepper.recorder = Recorder()
        try:
            yield recorder
        finally:
            stepper.recorder = None
        recorder.finish()

    def master_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """Return a copy of the model's state dict with float32 in place of bf16 and fp16.

        It has the master weights, and so the updates that were too small to show in 16 bits. A float32 model
        loads it strictly. With `offload` it is on the CPU.

        Example:
            >>> model = torch.nn.Linear(4, 2).bfloat16()
            >>> thalweg.optim.AdamW(model.parameters()).master_state_dict(model)["weight"].dtype
            torch.float32
        """

        def copy_of(tensor: Tensor) -> Tensor:
            is_narrow = tensor.dtype in (torch.bfloat16, torch.float16) and is_dense(local(tensor))
            shard = self._master_of(tensor) if is_narrow else local(tensor).detach().clone()
            return shards.with_shard(tensor, shard.cpu() if self._stepper.memory.offload else shard)

        return modules.copied_state_dict(model, copy_of)

    def _master_of(self, weight: Tensor) -> Tensor:
        realign(weight)
        remainder = self.state.get(weight, {}).get("remainder")
        if remainder is not None and (remainder.shape != weight.shape or remainder.is_floating_point()):
            remainder = None  # The next step drops it too.
        if remainder is not None and not local(remainder).is_pinned():
            remainder = local(remainder).to(weight.device)
        return self._stepper.kernels.master_weights(weight, remainder)

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state for a checkpoint, from which training resumes bit for bit.

        It includes master weights and 8-bit state as they are stored. PyTorch's optimizer can load it too,
        unless it is 8-bit: then use `stock_state_dict()`.
        """
        _copies.settle()
        self._wait_if_offloaded()
        if self._stepper.unfinished is not None:
            warn_of_saving(self._stepper.unfinished.step)
        # A flattened distributed checkpoint restores only the keys that the live groups have.
        self.param_groups[0]["skipped_steps"] = int(self.skipped_steps)
        export = functools.partial(_checkpoint.export, rule_of=self._rule_of)
        with self.register_state_dict_post_hook(export, prepend=True):
            saved = super().state_dict()
        for group in saved["param_groups"]:
            group.update(as_numbers(group, _core.scalars_of(self._rule_of(group))))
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
        options = {one for group in self.param_groups for one in self._rule_of(group).differences(group)}
        if any(group.get("cautious_weight_decay") for group in self.param_groups):
            options.add("cautious_weight_decay=True")
        if options:
            raise ValueError(
                f"PyTorch has no {', '.join(sorted(options))}, so it could not continue this run"
            )
        return _checkpoint.decoded(
            self, self._rule_of, self._stepper.memory, dtype, dropped=self._rule_of(self.defaults).defaults
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a checkpoint.

        Saved options replace the current ones, except that a `max_grad_norm`, `state_bits=8`,
        `master_weights=False` or `cautious_weight_decay` that you set is kept.

        Args:
            state_dict: A `state_dict()` from this class, or from the one that it replaces: PyTorch's,
                bitsandbytes' or torchao's.

        Raises:
            ValueError: The state does not fit the parameters. Nothing is changed.
        """
        load = _checkpoint.Load(
            self._stepper, self._rule_of, self._loaded_group, self._fixed_options, self._omitted
        )
        with (
            self.register_load_state_dict_pre_hook(load.lift_out),
            self.register_load_state_dict_post_hook(load.put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)
