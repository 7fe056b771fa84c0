"""Schedule-Free AdamW. docs/rules.md has the equations."""

from collections.abc import Callable
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg import _core
from thalweg._compat import not_compiled
from thalweg._engine import shards
from thalweg._engine.scalars import Scalars
from thalweg._engine.state import Group, ParamState
from thalweg._engine.step import Step
from thalweg._engine.tensors import local
from thalweg._interrupts import completely
from thalweg._model import modules
from thalweg.optim._base import Optimizer
from thalweg.optim._options import Betas, Shared
from thalweg.optim._rule import Rule

_Move = Callable[[Group, Tensor], None]


class _ScheduleFreeRule(Rule):
    def converted(self, group: Group, param: Tensor, old: ParamState) -> ParamState:
        if old.get("z") is not None and old.get("step") is None:
            old["step"] = max(float(group["k"]), 1)  # The package counts by group.
        return super().converted(group, param, old)

    def differences(self, group: Group) -> list[str]:
        return ["maximize=True"] if group["maximize"] else []

    def as_stock(self, param: Tensor, live: ParamState, dtype: torch.dtype | None = None) -> ParamState:
        stock = super().as_stock(param, live, dtype)
        return {key: stock[key] for key in ("z", "exp_avg_sq")} if stock["step"] != 0 else {}


class AdamWScheduleFree(Optimizer):
    """Schedule-Free AdamW, which needs no learning rate schedule (Defazio et al. 2024).

    It averages the weights instead of decaying the learning rate, and takes the arguments and checkpoints of
    `schedulefree.AdamWScheduleFree`. Call `eval()` before you evaluate or export the model, and `train()`
    before you continue training.

    Args:
        lr: The learning rate, as a float or a tensor.
        betas: The momentum, which must be above 0, and the decay rate of the squared gradient's average.
        eps: Added to the denominator for numerical stability.
        weight_decay: Decoupled weight decay, as in AdamW.
        warmup_steps: The length of a linear learning rate warm-up.
        r: Step t counts in the average in proportion to `t ** r`.
        weight_lr_power: It also counts in proportion to this power of the largest learning rate so far.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.AdamWScheduleFree(model.parameters(), lr=2.5e-3, warmup_steps=100)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
        >>> opt.eval()
        >>> torch.save(model.state_dict(), "model.pt")
        >>> opt.train()
    """

    _rule = _ScheduleFreeRule("AdamWScheduleFree")
    _fixed_options: ClassVar[dict[str, Any]] = {"differentiable": False}

    def __init__(  # type: ignore[misc]  # PyTorch takes some shared options by position.
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        start = {"k": 0, "weight_sum": 0.0, "lr_max": -1.0, "scheduled_lr": 0.0}
        group.update(start | {"train_mode": self.param_groups[0].get("train_mode", False)} | group)

    def eval(self) -> None:
        """Put the averaged weights in the model. Call this before you evaluate or export it.

        The optimizer state keeps a copy of the training weights, as `y`, until `train()`. Until then `step()`
        raises RuntimeError. With batch norm, call `thalweg.update_bn` next.
        """
        self._switch(self._keep_y, self._to_average, train_mode=False)

    def train(self) -> None:
        """Put the training weights back in the model after `eval()`, bit for bit.

        Weights that you loaded or edited since `eval()` become the new average.
        """
        self._switch(self._follow_edits, self._to_y, train_mode=True)

    @not_compiled
    def _switch(self, prepare: _Move, move: _Move, *, train_mode: bool) -> None:
        """`prepare` changes no weight, and `move` is safe to repeat."""
        groups = [group for group in self.param_groups if group["train_mode"] != train_mode]
        pairs = {id(param): (group, param) for group in groups for param in self._started(group)}.values()
        modules.reshard_all_with([param for _, param in pairs])

        def move_all() -> None:
            for group, param in pairs:
                move(group, param)
            for group in groups:
                group["train_mode"] = train_mode

        with torch.inference_mode(mode=False):
            for group, param in pairs:
                self._initialize(group, param)
                prepare(group, param)
            completely(move_all)

    def _started(self, group: Group) -> list[Tensor]:
        """A skipped first step leaves state with no weights in it."""
        return [
            param
            for param in filter(self.state.get, group["params"])
            if self.state[param].get("step", 1) != 0
        ]

    def _towards_z(self, start: Tensor, param: Tensor, share: float) -> Tensor:
        inputs = [start, local(self.state[param]["z"])]
        return self._stepper.kernels.combine(inputs, [1 - share, share], torch.empty_like(local(param)))

    def _average_of(self, y: Tensor, group: Group, param: Tensor) -> Tensor:
        master = self._stepper.kernels.master_weights(y, self.state[param].get("remainder"))
        return self._towards_z(master, param, 1 - 1 / float(group["betas"][0]))

    def _master_of(self, weight: Tensor) -> Tensor:
        """After `eval()`, the average before it was rounded. A weight that has been edited since stays so."""
        group = next(
            (one for one in self.param_groups if any(param is weight for param in one["params"])), None
        )
        if group is None or group["train_mode"] or "y" not in self.state.get(weight, {}):
            return super()._master_of(weight)
        state, kernels, share = self.state[weight], self._stepper.kernels, 1 - 1 / float(group["betas"][0])
        y = kernels.master_weights(state["y"], state.get("remainder"))
        average = kernels.combine([y, local(state["z"])], [1 - share, share], y)
        shown = local(weight).detach()
        return torch.where(self._average_of(state["y"], group, weight) == shown, average, shown)

    def _keep_y(self, group: Group, param: Tensor) -> None:
        self.state[param]["y"] = param.detach().clone()

    def _to_average(self, group: Group, param: Tensor) -> None:
        modules.assign(param, self._average_of(self.state[param]["y"], group, param))

    def _follow_edits(self, group: Group, param: Tensor) -> None:
        """Weights that were loaded or edited since `eval()` are taken as the new average."""
        found = local(param).detach().clone()
        y = self._towards_z(found, param, 1 - float(group["betas"][0]))
        if isinstance(kept := self.state[param].get("y"), Tensor) and kept.shape == param.shape:
            kept = local(kept).to(found)
            y = torch.where(self._average_of(kept, group, param) == found, kept, y)
        self.state[param]["y"] = shards.placed_like(param, y, param.shape)

    def _to_y(self, group: Group, param: Tensor) -> None:
        if "y" in self.state[param]:
            modules.assign(param, local(self.state[param]["y"]))
            del self.state[param]["y"]

    def _new_step(self) -> Step:
        if any(not group["train_mode"] and self._started(group) for group in self.param_groups):
            raise RuntimeError(
                "the model holds the averaged weights: call optimizer.train() before training on"
            )
        for group in self.param_groups:
            group["train_mode"] = True  # Before the first step the two modes are the same.
        self._stepper.scalars = self._stepper.scalars or Scalars(_core.scalars_of(self._rule), shared=False)
        return super()._new_step()
