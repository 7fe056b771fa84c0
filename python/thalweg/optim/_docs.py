"""The help for the arguments that all optimizers share, written once."""

import inspect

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
    grad_norm_group: The process group that the parameters are split over, under ZeRO, FSDP1 or pipeline
        parallelism, or "local" for this rank's norm alone. DDP and FSDP2 need neither.
    maximize: Maximize the objective instead of minimizing it.
    fused: With True, the step does a `GradScaler`'s unscaling and skips on overflow by itself, with no GPU
        synchronization. The same fused kernel runs either way.
    foreach, capturable: Accepted for compatibility with PyTorch. They do not change the fused step.
"""
_DIFFERENTIABLE = """\
    differentiable: Let autograd differentiate through the step. This falls back to PyTorch's own step, so it
        needs an optimizer and options that PyTorch has.
"""


def add_shared_arguments(optimizer: type) -> None:
    """Complete the `Args:` section of a class's docstring, which `Example:` must follow."""
    if optimizer.__doc__ is None:  # python -OO
        return
    shared = _OPTIONS + (
        _DIFFERENTIABLE if "differentiable" in inspect.signature(optimizer).parameters else ""
    )
    text = inspect.cleandoc(optimizer.__doc__).replace("\nArgs:\n", f"\nArgs:\n{_PARAMS}", 1)
    optimizer.__doc__ = text.replace("\n\nExample:\n", f"\n{shared}\nExample:\n", 1)
