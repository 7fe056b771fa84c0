"""Prodigy, which estimates its own step size. docs/rules.md has the equations."""

import math
from typing import Any, ClassVar, Unpack

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg import _core
from thalweg._compat import is_under_fsdp1
from thalweg._engine.scalars import Scalars
from thalweg._engine.state import Group, ParamState
from thalweg._engine.step import Step
from thalweg._engine.tensors import is_sharded
from thalweg.optim._base import Optimizer
from thalweg.optim._options import Betas, Shared
from thalweg.optim._rule import Rule


class _ProdigyRule(Rule):
    def needs_every_gradient(self, group: Group) -> str:
        return "Prodigy, whose step size needs every gradient before it can step any parameter"

    def converted(self, group: Group, param: Tensor, old: ParamState) -> ParamState:
        """The package flattens its samples, keeps one zero for zero weights, and may have no mean."""
        s, start = old.get("s"), old.get("p0")
        if isinstance(s, Tensor) and isinstance(start, Tensor):
            old["p0"] = start = start.expand_as(s) if start.ndim == 0 and s.ndim else start
            if group["slice_p"] == 1 and s.shape == start.shape == (param.numel(),) and param.ndim != 1:
                old["s"], old["p0"] = s.reshape(param.shape), start.reshape(param.shape)
            if not {"exp_avg", "exp_avg_codes"} & old.keys() and group["betas"][0] == 0:
                old["exp_avg"] = torch.zeros_like(param)
        return super().converted(group, param, old)

    def differences(self, group: Group) -> list[str]:
        return ["maximize=True"] if group["maximize"] else []

    def as_stock(self, param: Tensor, live: ParamState, dtype: torch.dtype | None = None) -> ParamState:
        stock = super().as_stock(param, live, dtype)
        if not (count := int(stock["step"])):
            return {}  # The first weights have not been recorded for good.
        return stock | {"step": count, "s": stock["s"].flatten(), "p0": stock["p0"].flatten()}


class Prodigy(Optimizer):
    """Prodigy, a variant of Adam that estimates its own learning rate (Mishchenko and Defazio 2024).

    It takes the arguments and checkpoints of `prodigyopt.Prodigy`. Each parameter group shows the estimate as
    `group["d"]`, which on a GPU is a 0-d tensor that each step updates in place. Under ZeRO or pipeline
    parallelism, pass `grad_norm_group`.

    Args:
        lr: A multiplier of the estimated learning rate. Leave it at 1, or let a scheduler decay it.
        betas: The decay rates of the moving averages of the gradient and of its square.
        beta3: The decay rate of the sums behind the estimate. None means `sqrt(betas[1])`.
        eps: Added to the denominator for numerical stability.
        weight_decay: The strength of the weight decay.
        decouple: Decay the weights directly, as AdamW does. False adds an L2 penalty to the gradient.
        use_bias_correction: Apply Adam's bias correction.
        safeguard_warmup: Leave `lr` out of the estimate's denominator, so that a warm-up does not inflate it.
        d0: The initial estimate.
        d_coef: A factor on the estimate. Tune this instead of `lr`.
        growth_rate: The largest factor by which the estimate may grow in one step.
        fsdp_in_use: Sum the estimate's statistics over all ranks. FSDP is normally detected without it.
        slice_p: Estimate from every `slice_p`-th element only, to save memory. DTensors need 1.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.Prodigy(model.parameters(), weight_decay=0.01)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
        >>> opt.param_groups[0]["d"]  # The estimate starts at d0.
        1e-06
    """

    _rule = _ProdigyRule("Prodigy")
    _fixed_options: ClassVar[dict[str, Any]] = {"differentiable": False}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: Betas = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        first, group = self.param_groups[0], self.param_groups[-1]
        start = {"k": 0, "d": first["d0"], "d_max": first["d0"]}
        group.update({name: first.get(name, start.get(name, 0.0)) for name in _core.scalars_of(self._rule)})

    def _loaded_group(self, saved: Group) -> Group:
        return {"d_denom": 0.0, "d_hat": 0.0} | saved

    def _new_step(self) -> Step:
        first, norm = self.param_groups[0], self._stepper.norm
        is_flattened = first["fsdp_in_use"] or any(map(is_under_fsdp1, first["params"][:1]))
        if (
            is_flattened
            and norm.group is None
            and dist.is_initialized()
            and not any(map(is_sharded, first["params"]))
        ):
            norm.group = dist.group.WORLD
        self._stepper.scalars = self._stepper.scalars or Scalars(_core.scalars_of(self._rule), shared=True)
        return super()._new_step()
