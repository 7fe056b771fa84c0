"""Prodigy, which estimates its own step size. docs/rules.md has the equations."""

import functools
import math
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._engine.norm import NormGroup
from thalweg._engine.scalars import Scalars
from thalweg._engine.state import Entry
from thalweg._engine.step import Group, Work
from thalweg._engine.tensors import is_sharded, is_under_fsdp1
from thalweg.optim._base import Optimizer
from thalweg.optim._rule import Betas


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

    _rule = "Prodigy"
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
        *,
        foreach: bool | None = None,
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
        return Scalars(self._rule, shared=True)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        first, group = self.param_groups[0], self.param_groups[-1]
        start = {"k": 0, "d": first["d0"], "d_max": first["d0"]}
        group.update({name: first.get(name, start.get(name, 0.0)) for name in self._scalars.names})

    def _loaded_group(self, saved: Group) -> Group:
        return {"d_denom": 0.0, "d_hat": 0.0} | saved

    def _run(self, work: Work) -> None:
        first = self.param_groups[0]
        is_flattened = first["fsdp_in_use"] or any(map(is_under_fsdp1, first["params"][:1]))
        if (
            is_flattened
            and self._norm.group is None
            and dist.is_initialized()
            and not any(map(is_sharded, first["params"]))
        ):
            self._norm.group = dist.group.WORLD
        super()._run(work)

    def _check_in_backward(self) -> str:
        return "with Prodigy, whose step size needs every gradient before it can step any parameter"

    def _conformed(self, group: Group, param: Tensor, entry: Entry) -> Entry:
        """The package flattens its samples, keeps one zero for zero weights, and may have no mean."""
        s, start = entry.get("s"), entry.get("p0")
        if isinstance(s, Tensor) and isinstance(start, Tensor):
            start = start.expand_as(s) if start.ndim == 0 else start
            is_flat = group["slice_p"] == 1 and s.shape == start.shape == (param.numel(),)
            entry["s"], entry["p0"] = (
                (s.reshape(param.shape), start.reshape(param.shape))
                if is_flat and param.ndim != 1
                else (s, start)
            )
            if not {"exp_avg", "exp_avg_codes"} & entry.keys() and group["betas"][0] == 0:
                entry["exp_avg"] = torch.zeros_like(param)
        return super()._conformed(group, param, entry)

    def _own_formula(self, group: Group) -> list[str]:
        return ["maximize=True"] if group["maximize"] else []

    def _as_stock(self, param: Tensor, entry: Entry, dtype: torch.dtype | None = None) -> Entry:
        stock = super()._as_stock(param, entry, dtype)
        if not (count := int(stock["step"])):
            return {}  # The first weights have not been recorded for good.
        return stock | {"step": count, "s": stock["s"].flatten(), "p0": stock["p0"].flatten()}
