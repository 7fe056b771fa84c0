"""Lion, which steps by the sign of its momentum. docs/rules.md has the equations."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._engine.norm import NormGroup
from thalweg.optim._base import Optimizer
from thalweg.optim._rule import Betas


class Lion(Optimizer):
    """Lion (Chen et al. 2023). Its weight decay is decoupled."""

    _rule = "Lion"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        master_weights: bool = True,
        grad_norm_group: NormGroup = None,
    ) -> None:
        self._set_up(locals())
