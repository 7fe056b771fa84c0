"""Muon, with AdamW for what is not a hidden matrix. docs/rules.md has the equations."""

import functools
import math
from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._compat import cpu_multiplies_bf16
from thalweg._core import Format
from thalweg._engine.state import Group, ParamState, with_room_for_8_bits
from thalweg._engine.tensors import working_dtype
from thalweg.optim._matrix_rule import MatrixOptimizer, MatrixRule, matrix_shape, part_sizes
from thalweg.optim._options import Shared

Coefficients = Sequence[float] | Sequence[Sequence[float]]
_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")
_DTYPES = (None, "bfloat16", "float32")


class MuonRule(MatrixRule):
    def first_state(self, group: Group, param: Tensor) -> dict[str, Tensor]:
        matrix_shape(group, param.shape)
        return {"momentum_buffer": torch.zeros_like(param, dtype=working_dtype(param.dtype))}

    def dtype(self, group: Group, param: Tensor) -> torch.dtype:
        if group["ns_dtype"]:
            return torch.bfloat16 if group["ns_dtype"] == "bfloat16" else torch.float32
        return torch.float64 if param.dtype == torch.float64 else fast_dtype(param.device)

    def accumulate(self, group: Group, grad: Tensor, state: dict[str, Tensor]) -> Tensor:
        mean = state["momentum_buffer"] = state["momentum_buffer"].lerp(grad, 1 - group["momentum"])
        return grad.lerp(mean, group["momentum"]) if group["nesterov"] else mean

    def transform(self, group: Group, matrices: Tensor) -> Tensor:
        return orthogonalise(matrices, _coefficients(group), group["eps"])

    def scale(self, group: Group, outputs: int, inputs: int) -> float:
        if group["adjust_lr_fn"] == "match_rms_adamw":
            return 0.2 * math.sqrt(max(outputs, inputs))
        ratio = outputs / inputs
        return math.sqrt(ratio if group["adjust_lr_fn"] == "spectral_unclamped" else max(1, ratio))

    def check(self, group: Group) -> None:
        super().check(group)
        _check_options(group)

    def check_before_step(self, group: Group) -> None:
        _check_options(group)
        for param in group["params"] if group.get("split") is not None else ():
            part_sizes(group, param.shape)

    def differences(self, group: Group) -> list[str]:
        options = [f"{key}={group[key]!r}" for key in ("transposed", "split", "maximize") if group.get(key)]
        return options + ["ns_coefficients for each step"] * _has_triples(group)

    def converted(self, group: Group, param: Tensor, old: ParamState) -> ParamState:
        return with_room_for_8_bits(param, super().converted(group, param, old))

    def as_stock(self, param: Tensor, live: ParamState, dtype: torch.dtype | None = None) -> ParamState:
        return {"momentum_buffer": super().as_stock(param, live, dtype)["momentum_buffer"]}


class Muon(MatrixOptimizer, torch.optim.Muon):
    """Muon, which updates each weight matrix by its orthogonalized momentum (Jordan et al. 2024).

    It takes the arguments and checkpoints of `torch.optim.Muon`. To train a whole model, pass
    `muon_groups(model)`, which gives embeddings, the output head and vectors to a built-in AdamW.

    Args:
        lr: The learning rate, as a float or a tensor.
        weight_decay: Decoupled weight decay: each step multiplies the weights by `1 - lr * weight_decay`.
        momentum: The momentum factor.
        nesterov: Use Nesterov momentum.
        ns_coefficients: The coefficients (a, b, c) of the Newton-Schulz iteration, which orthogonalizes.
            It may be a list with one triple for each of `ns_steps`, as in Polar Express.
        eps: Guards the division by the momentum's norm against 0. In an AdamW group, it is AdamW's `eps`.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: How the learning rate is scaled for a matrix with A outputs and B inputs. None or
            "original" is `sqrt(max(1, A / B))`, "match_rms_adamw" is `0.2 * sqrt(max(A, B))`, and
            "spectral_unclamped" is `sqrt(A / B)`.
        ns_dtype: "bfloat16" or "float32", for the iteration. By default bf16 wherever it is fast.
        use_muon: A group with False uses AdamW, with its own `lr`, `betas`, `eps` and `weight_decay`.
        stacked: True treats a tensor of over two dimensions as a stack of matrices, such as experts. False
            treats it as a convolution filter, flattened to (out, rest). A 3-D tensor needs one or the other;
            with more dimensions the default is a filter.
        transposed: The matrices are stored as (in, out), as in GPT-2's `Conv1D`.
        split: Orthogonalize the parts of a fused matrix separately. Give the number of equal parts of its
            outputs, such as 3 for QKV, or their relative sizes, such as (32, 8, 8). Usually set per group.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(16, 2))
        >>> opt = thalweg.optim.Muon(thalweg.optim.muon_groups(model), lr=0.02)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    _rule = MuonRule(stock=torch.optim.Muon, eight_bit={"momentum_buffer": Format.bfloat16})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: str | None = None,
        use_muon: bool = True,
        stacked: bool | None = None,
        transposed: bool = False,
        split: int | Sequence[int] | None = None,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())


def _has_triples(group: Group) -> bool:
    return any(isinstance(one, Sequence) or getattr(one, "ndim", 0) for one in group["ns_coefficients"])


def _coefficients(group: Group) -> Sequence[Sequence[float]]:
    """Those of each step."""
    given = group["ns_coefficients"]
    return [list(map(float, one)) for one in given] if _has_triples(group) else [given] * group["ns_steps"]


def _check_options(group: Group) -> None:
    """Those that the engine does not read."""
    steps, coefficients = group["ns_steps"], group["ns_coefficients"]
    triples = coefficients if _has_triples(group) else [coefficients]
    checks = {
        "momentum": (
            getattr(group["momentum"], "is_cuda", False) or 0 <= group["momentum"] <= 1,
            "in [0, 1]",
        ),
        "muon_beta2": (0 <= group.get("muon_beta2", 0) < 1, "in [0, 1)"),
        "eps": (group["eps"] >= 0, "in [0, inf)"),
        "ns_steps": (isinstance(steps, int) and 0 <= steps < 100, "a whole number from 0 to 99"),
        "ns_coefficients": (
            (triples is not coefficients or len(triples) == steps)
            and all(
                hasattr(one, "__len__") and len(one) == 3 and all(map(math.isfinite, one)) for one in triples
            ),
            f"three numbers, or three for each of ns_steps={steps}",
        ),
        "adjust_lr_fn": (group["adjust_lr_fn"] in _ADJUSTMENTS, f"one of {_ADJUSTMENTS}"),
        "ns_dtype": (group["ns_dtype"] in _DTYPES, f"one of {_DTYPES}"),
    }
    for key, (fits, wanted) in checks.items():
        if not fits:
            raise ValueError(f"Muon: {key} is {group[key]!r}; it must be {wanted}")


@functools.cache
def fast_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the processor has instructions for it. Elsewhere it is 20 times as slow as float32."""
    is_fast = (
        torch.cuda.get_device_capability(device) >= (8, 0) if device.type == "cuda" else cpu_multiplies_bf16()
    )
    return torch.bfloat16 if is_fast else torch.float32


def orthogonalise(x: Tensor, coefficients: Sequence[Sequence[float]], eps: float) -> Tensor:
    """Take a stack of matrices, which is overwritten. The Gram matrix is that of the shorter side.

    A step is X = (a + P)X, where P is a polynomial of the Gram matrix. If one side is twice the other or
    more, it is cheaper to work out the next P from this one, and apply both steps to X at once. In bf16 that
    is about as accurate as single steps, and three at once are not.
    """
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=eps))
    tall = x.shape[1] > x.shape[2]
    in_pairs = max(x.shape[1:]) >= 2 * min(x.shape[1:])
    steps = iter(coefficients)
    for a, b, c in steps:
        gram = torch.bmm(x.mT, x) if tall else torch.bmm(x, x.mT)
        constant, polynomial = a, torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        if in_pairs and (following := next(steps, None)) is not None:
            next_a, next_b, next_c = following
            half = torch.baddbmm(gram, gram, polynomial, beta=a)
            gram = torch.baddbmm(half, polynomial, half, beta=a)
            second = torch.baddbmm(gram, gram, gram, beta=next_b, alpha=next_c)
            constant = a * next_a
            polynomial = torch.baddbmm(polynomial, second, polynomial, beta=next_a).add_(second, alpha=a)
        x = torch.baddbmm(x, *((x, polynomial) if tall else (polynomial, x)), beta=constant)
    return x
