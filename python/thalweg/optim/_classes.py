"""The stand-ins for PyTorch's classes, with its arguments in its order. docs/rules.md has the equations."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._norm import NormGroup
from thalweg.optim._base import Optimizer

Betas = tuple[float | Tensor, float | Tensor]


class SGD(Optimizer):
    """Gradient descent, momentum, and Nesterov momentum with one gradient."""

    _rule = "SGD"
    _stock = torch.optim.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        grad_norm_group: NormGroup = None,
    ) -> None:
        if nesterov and momentum == 0:
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(locals())


class Adagrad(Optimizer):
    """Adagrad (Duchi et al. 2011). `eps_inside_root` divides by sqrt(G + eps)."""

    _rule = "Adagrad"
    _stock = torch.optim.Adagrad
    _formula_defaults: ClassVar = {"eps_inside_root": False}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        eps_inside_root: bool = False,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        grad_norm_group: NormGroup = None,
    ) -> None:
        super().__init__(locals())
        for group in self.param_groups:
            for param in group["params"]:
                if param.device.type in ("cpu", "cuda") and (param.is_floating_point() or param.is_complex()):
                    self._conform(group, param)

    def _conform(self, group: dict[str, Any], param: Tensor) -> None:
        # As in PyTorch, the sums start from the constructor's value and never from a group's.
        super()._conform(
            group | {"initial_accumulator_value": self.defaults["initial_accumulator_value"]}, param
        )

    def share_memory(self) -> None:
        """Move the sums to shared memory, for processes that train one model together."""
        for entry in self.state.values():
            for key in entry.keys() - {"step"}:
                entry[key].share_memory_()


class RMSprop(Optimizer):
    """RMSprop (Hinton 2012). `eps_inside_root` divides by sqrt(E + eps)."""

    _rule = "RMSprop"
    _stock = torch.optim.RMSprop
    _formula_defaults: ClassVar = {"eps_inside_root": False}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        eps_inside_root: bool = False,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        grad_norm_group: NormGroup = None,
    ) -> None:
        super().__init__(locals())


class Adadelta(Optimizer):
    """Adadelta (Zeiler 2012)."""

    _rule = "Adadelta"
    _stock = torch.optim.Adadelta

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        grad_norm_group: NormGroup = None,
    ) -> None:
        super().__init__(locals())


class Adam(Optimizer):
    """Adam (Kingma and Ba 2015) and AMSGrad (Reddi et al. 2018).

    `bias_correction=False` uses the moments as they are. `eps_inside_root` divides by sqrt(v + eps).
    """

    _rule = "Adam"
    _stock: ClassVar[type[torch.optim.Adam]] = torch.optim.Adam
    _formula_defaults: ClassVar = {"bias_correction": True, "eps_inside_root": False}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        eps_inside_root: bool = False,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        grad_norm_group: NormGroup = None,
    ) -> None:
        super().__init__(locals())


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019)."""

    _stock = torch.optim.AdamW
    _fixed_options: ClassVar = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        bias_correction: bool = True,
        eps_inside_root: bool = False,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        grad_norm_group: NormGroup = None,
    ) -> None:
        Optimizer.__init__(self, locals())


class Adamax(Optimizer):
    """Adamax (Kingma and Ba 2015). The paper has `eps=0`."""

    _rule = "Adamax"
    _stock = torch.optim.Adamax

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        grad_norm_group: NormGroup = None,
    ) -> None:
        super().__init__(locals())


class NAdam(Optimizer):
    """Nadam (Dozat 2016). `momentum_decay=None` keeps the momentum constant."""

    _rule = "NAdam"
    _stock = torch.optim.NAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float | None = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        grad_norm_group: NormGroup = None,
    ) -> None:
        super().__init__(locals())

    def _own_formula(self, group: dict[str, Any]) -> list[str]:
        return ["momentum_decay=None"] if group["momentum_decay"] is None else []


class RAdam(Optimizer):
    """Rectified Adam (Liu et al. 2020)."""

    _rule = "RAdam"
    _stock = torch.optim.RAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        grad_norm_group: NormGroup = None,
    ) -> None:
        super().__init__(locals())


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
        grad_norm_group: NormGroup = None,
    ) -> None:
        super().__init__(locals())
