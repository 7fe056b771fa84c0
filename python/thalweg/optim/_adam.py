"""Adam and its variants. docs/rules.md has the equations."""

from typing import ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._engine.state import Group
from thalweg.optim._base import Optimizer
from thalweg.optim._options import Betas, Shared
from thalweg.optim._rule import Rule

_AS_IN_PYTORCH = {"bias_correction": True, "eps_inside_root": False}


class Adam(Optimizer, torch.optim.Adam):
    """The Adam optimizer (Kingma and Ba 2015).

    A fused drop-in replacement for `torch.optim.Adam`.

    Args:
        lr: The learning rate, as a float or a tensor.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Added to the denominator for numerical stability.
        weight_decay: The L2 penalty, or decoupled weight decay with `decoupled_weight_decay=True`.
        decoupled_weight_decay: Decay the weights directly, as AdamW does, instead of adding to the gradient.
        amsgrad: Use AMSGrad (Reddi et al. 2018), which divides by the largest second moment so far.
        bias_correction: False turns off the bias correction of both moments. Not in PyTorch.
        eps_inside_root: Divide by `sqrt(v + eps)` instead of `sqrt(v) + eps`. Not in PyTorch.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.Adam(model.parameters(), lr=1e-3)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    _rule = Rule("Adam", torch.optim.Adam, _AS_IN_PYTORCH)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        eps_inside_root: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())


class AdamW(Adam, torch.optim.AdamW):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019).

    A fused drop-in replacement for `torch.optim.AdamW`. It adds gradient clipping, float32 master weights
    for bf16 and fp16 models, and 8-bit optimizer state.

    Args:
        lr: The learning rate, as a float or a tensor.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Added to the denominator for numerical stability.
        weight_decay: Decoupled weight decay: each step multiplies the weights by `1 - lr * weight_decay`.
        amsgrad: Use AMSGrad (Reddi et al. 2018), which divides by the largest second moment so far.
        bias_correction: False turns off the bias correction of both moments. Not in PyTorch.
        eps_inside_root: Divide by `sqrt(v + eps)` instead of `sqrt(v) + eps`. Not in PyTorch.

    Example:
        >>> model = torch.nn.Linear(256, 256).bfloat16()
        >>> opt = thalweg.optim.AdamW(model.parameters(), lr=3e-4, max_grad_norm=1.0, state_bits=8)
        >>> model(torch.randn(8, 256).bfloat16()).square().mean().backward()
        >>> opt.step()
    """

    _rule = Rule("Adam", torch.optim.AdamW, _AS_IN_PYTORCH)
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
        bias_correction: bool = True,
        eps_inside_root: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())


class Adamax(Optimizer, torch.optim.Adamax):
    """Adamax, the variant of Adam that uses the infinity norm (Kingma and Ba 2015).

    A fused drop-in replacement for `torch.optim.Adamax`.

    Args:
        lr: The learning rate, as a float or a tensor.
        betas: The decay rates of the gradient's moving average and of its running maximum.
        eps: Added to the gradient's magnitude for numerical stability. The paper has 0.
        weight_decay: The L2 penalty, which is added to the gradient.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.Adamax(model.parameters(), lr=2e-3)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    _rule = Rule("Adamax", torch.optim.Adamax)

    def __init__(  # type: ignore[misc]  # PyTorch takes some shared options by position.
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())


class _NAdamRule(Rule):
    def differences(self, group: Group) -> list[str]:
        return ["momentum_decay=None"] if group["momentum_decay"] is None else []


class NAdam(Optimizer, torch.optim.NAdam):
    """Adam with Nesterov momentum (Dozat 2016).

    A fused drop-in replacement for `torch.optim.NAdam`.

    Args:
        lr: The learning rate, as a float or a tensor.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Added to the denominator for numerical stability.
        weight_decay: The L2 penalty, or decoupled weight decay with `decoupled_weight_decay=True`.
        decoupled_weight_decay: Decay the weights directly, as AdamW does, instead of adding to the gradient.
        momentum_decay: How fast the momentum warms up towards `betas[0]`. None, which PyTorch lacks, keeps it
            constant at `betas[0]`.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.NAdam(model.parameters(), lr=2e-3)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    _rule = _NAdamRule("NAdam", torch.optim.NAdam)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float | None = 4e-3,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())


class RAdam(Optimizer, torch.optim.RAdam):
    """Rectified Adam, which damps Adam's first steps in place of a warm-up (Liu et al. 2020).

    A fused drop-in replacement for `torch.optim.RAdam`.

    Args:
        lr: The learning rate, as a float or a tensor.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Added to the denominator for numerical stability.
        weight_decay: The L2 penalty, or decoupled weight decay with `decoupled_weight_decay=True`.
        decoupled_weight_decay: Decay the weights directly, as AdamW does, instead of adding to the gradient.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.RAdam(model.parameters(), lr=1e-3)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    _rule = Rule("RAdam", torch.optim.RAdam)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())
