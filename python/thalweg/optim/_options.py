"""The options that all optimizers share: their types, defaults and help."""

import inspect
from typing import Any, Literal, TypedDict

from torch import Tensor

from thalweg._engine.norm import NormGroup

Betas = tuple[float | Tensor, float | Tensor]


class Shared(TypedDict, total=False):
    """A constructor lists one of these itself only where PyTorch takes it by position."""

    foreach: bool | None
    maximize: bool
    capturable: bool
    differentiable: bool
    fused: bool | None
    cautious_weight_decay: bool
    max_grad_norm: float | None
    state_bits: int
    master_weights: bool
    grad_bits: int
    offload: Literal["state", "all"] | None
    grad_norm_group: NormGroup


OWN_DEFAULTS = {
    "cautious_weight_decay": False,
    "max_grad_norm": None,
    "state_bits": 32,
    "master_weights": True,
}
DEFAULTS: dict[str, Any] = {
    "foreach": None,
    "maximize": False,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    **OWN_DEFAULTS,
    "grad_bits": 32,
    "offload": None,
    "grad_norm_group": None,
}

_PARAMS = """\
    params: The parameters to optimize, or named parameters, or dicts that define parameter groups.
"""
_OPTIONS = """\
    max_grad_norm: Clip gradients by their global norm, in place of `clip_grad_norm_`, and skip a step whose
        norm is inf or NaN. `.grad` is not changed. `math.inf` measures and skips without clipping.
    state_bits: 32, or 8 to store the optimizer state of large tensors as 8-bit integers (block-wise
        quantization). Can be set per parameter group.
    master_weights: Keep float32 master weights for bf16 and fp16 parameters, in 2 extra bytes each, or 1
        (with less precision) under `state_bits=8`. False uses stochastic rounding instead. Can be set per
        parameter group.
    grad_bits: 8 keeps the gradients of large tensors as 8-bit integers, from the moment that they arrive.
        Gradient accumulation and clipping work as usual. The default, 32, leaves them as they are.
    offload: "state" keeps a GPU model's optimizer state and master weights in pinned CPU memory, and "all"
        its gradients too. The results are the same.
    grad_norm_group: The process group that the parameters are split over, under ZeRO, FSDP1 or pipeline
        parallelism, or "local" for this rank's norm alone. DDP and FSDP2 need neither.
    maximize: Maximize the objective instead of minimizing it.
    fused: With True, the step does a `GradScaler`'s unscaling and skips on overflow by itself, with no GPU
        synchronization. The same fused kernel runs either way.
    foreach, capturable: Accepted for compatibility with PyTorch. They do not change the fused step.
"""
_CAUTIOUS = """\
    cautious_weight_decay: Decay only the weights that this step does not move away from 0 (Chen et al. 2025).
        It needs decoupled weight decay. Can be set per parameter group.
"""
_DIFFERENTIABLE = """\
    differentiable: Let autograd differentiate through the step. This falls back to PyTorch's own step, so it
        needs an optimizer and options that PyTorch has.
"""


def switched_on(group: dict[str, Any]) -> dict[str, Any]:
    """Those of our own options that differ from their defaults."""
    return {key: group[key] for key, default in OWN_DEFAULTS.items() if group.get(key, default) != default}


def add_shared_arguments(optimizer: Any, fixed: dict[str, Any]) -> None:
    """Spell out a constructor's `**shared`, and complete `Args:`, which `Example:` must follow."""
    signature = inspect.signature(optimizer.__init__)
    if "shared" in signature.parameters:
        own = [one for one in signature.parameters.values() if one.name != "shared"]
        names = (name for name in DEFAULTS if name not in signature.parameters and name not in fixed)
        own += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=DEFAULTS[name]) for name in names
        ]
        signature = optimizer.__init__.__signature__ = signature.replace(parameters=own)
    if optimizer.__doc__ is None:  # python -OO
        return
    optional = {"cautious_weight_decay": _CAUTIOUS, "differentiable": _DIFFERENTIABLE}
    shared = _OPTIONS + "".join(text for name, text in optional.items() if name in signature.parameters)
    text = inspect.cleandoc(optimizer.__doc__).replace("\nArgs:\n", f"\nArgs:\n{_PARAMS}", 1)
    optimizer.__doc__ = text.replace("\n\nExample:\n", f"\n{shared}\nExample:\n", 1)
