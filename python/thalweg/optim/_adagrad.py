"""The rules that divide by accumulated squares, with no bias correction. docs/rules.md has the equations."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._engine.norm import NormGroup
from thalweg._engine.state import Entry
from thalweg._engine.step import Group
from thalweg.optim._base import Optimizer


class Adagrad(Optimizer, torch.optim.Adagrad):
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
        master_weights: bool = True,
        grad_norm_group: NormGroup = None,
    ) -> None:
        self._set_up(locals())
        for group in self.param_groups:
            for param in group["params"]:
                if param.device.type in ("cpu", "cuda") and (param.is_floating_point() or param.is_complex()):
                    self._conform(group, param)

    def _conformed(self, group: Group, param: Tensor, entry: Entry) -> Entry:
        # As in PyTorch, the sums start from the constructor's value and never from a group's.
        start = {"initial_accumulator_value": self.defaults["initial_accumulator_value"]}
        return super()._conformed(group | start, param, entry)

    def share_memory(self) -> None:
        """Move the sums to shared memory, for processes that train one model together."""
        for entry in self.state.values():
            for key in entry.keys() - {"step"}:
                entry[key].share_memory_()


class RMSprop(Optimizer, torch.optim.RMSprop):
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
        master_weights: bool = True,
        grad_norm_group: NormGroup = None,
    ) -> None:
        self._set_up(locals())


class Adadelta(Optimizer, torch.optim.Adadelta):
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
        master_weights: bool = True,
        grad_norm_group: NormGroup = None,
    ) -> None:
        self._set_up(locals())
