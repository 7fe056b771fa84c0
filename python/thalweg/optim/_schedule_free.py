"""Schedule-Free AdamW. docs/rules.md has the equations."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._engine import modules
from thalweg._engine.norm import NormGroup
from thalweg._engine.scalars import Scalars
from thalweg._engine.state import Entry
from thalweg._engine.step import Driver, Group, Work
from thalweg._engine.sums import Combiner
from thalweg._engine.tensors import local, not_compiled
from thalweg._uninterrupted import uninterrupted
from thalweg.optim._base import Optimizer
from thalweg.optim._rule import Betas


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

    _rule = "AdamWScheduleFree"
    _fixed_options: ClassVar[dict[str, Any]] = {"differentiable": False}

    def __init__(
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
        *,
        maximize: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        master_weights: bool = True,
        grad_norm_group: NormGroup = None,
    ) -> None:
        self._set_up(locals())

    @functools.cached_property
    def _scalars(self) -> Scalars:  # type: ignore[override]
        return Scalars(self._rule, shared=False)

    @functools.cached_property
    def _tools(self) -> tuple[Driver, Combiner]:
        return Driver(), Combiner()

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
        with self._switched(self._to_average, train_mode=False):
            pass

    def train(self) -> None:
        """Put the training weights back in the model after `eval()`, bit for bit.

        Weights that you loaded or edited since `eval()` become the new average.
        """
        with self._switched(self._from_average, train_mode=True):
            pass

    @uninterrupted
    def _switched(self, move: Callable[[Group, Tensor], None], *, train_mode: bool) -> Iterator[None]:
        if groups := [group for group in self.param_groups if group["train_mode"] != train_mode]:
            self._switch(groups, move, train_mode)
        yield

    @not_compiled
    def _switch(self, groups: list[Group], move: Callable[[Group, Tensor], None], train_mode: bool) -> None:
        pairs = {id(param): (group, param) for group in groups for param in self._started(group)}.values()
        for group, param in pairs:
            self._conform(group, param)
        modules.reshard_all_with([param for _, param in pairs])
        with torch.inference_mode(mode=False), torch.no_grad():
            for group, param in pairs:
                move(group, param)
        for group in groups:
            group["train_mode"] = train_mode

    def _started(self, group: Group) -> list[Tensor]:
        """A skipped first step leaves state with no weights in it."""
        return [
            param
            for param in group["params"]
            if (entry := self.state.get(param)) and entry.get("step", 1) != 0
        ]

    def _towards_z(self, start: Tensor, param: Tensor, share: float) -> Tensor:
        z = local(self.state[param]["z"])
        return self._tools[1].combine([start, z], [1 - share, share], torch.empty_like(local(param)))

    def _average_of(self, group: Group, param: Tensor) -> Tensor:
        y = self._tools[0].master_weights(param, self.state)
        return self._towards_z(y, param, 1 - 1 / float(group["betas"][0]))

    def _to_average(self, group: Group, param: Tensor) -> None:
        average = self._average_of(group, param)
        self.state[param]["y"] = param.detach().clone()
        modules.assign(param, average)

    def _from_average(self, group: Group, param: Tensor) -> None:
        """Weights that were loaded or edited meanwhile are taken as the new average."""
        found = local(param).detach().clone()
        weights = self._towards_z(found, param, 1 - float(group["betas"][0]))
        if isinstance(kept := self.state[param].pop("y", None), Tensor) and kept.shape == param.shape:
            modules.assign(param, local(kept))
            weights = torch.where(self._average_of(group, param) == found, local(param), weights)
        modules.assign(param, weights)

    def _run(self, work: Work) -> None:
        for group in self.param_groups:
            if not group["train_mode"] and self._started(group):
                raise RuntimeError(
                    "the model holds the averaged weights: call optimizer.train() before training on"
                )
        for group in self.param_groups:
            group["train_mode"] = True  # Before the first step the two modes are the same.
        super()._run(work)

    def _conformed(self, group: Group, param: Tensor, entry: Entry) -> Entry:
        if entry.get("z") is not None and entry.get("step") is None:
            entry["step"] = max(float(group["k"]), 1)  # The package counts by group.
        return super()._conformed(group, param, entry)

    def _own_formula(self, group: Group) -> list[str]:
        return ["maximize=True"] if group["maximize"] else []

    def _as_stock(self, param: Tensor, entry: Entry, dtype: torch.dtype | None = None) -> Entry:
        stock = super()._as_stock(param, entry, dtype)
        return {key: stock[key] for key in ("z", "exp_avg_sq")} if stock["step"] != 0 else {}
