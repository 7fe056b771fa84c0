"""Muon, with AdamW for what is not a hidden matrix. docs/rules.md has the equations."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg import _core
from thalweg._engine.norm import NormGroup
from thalweg._engine.opened import Opener
from thalweg._engine.state import Entry
from thalweg._engine.step import Group
from thalweg._engine.tensors import is_sharded, local, working_dtype
from thalweg.optim import _newton_schulz
from thalweg.optim._handover import hand_over
from thalweg.optim._tensor_rule import Member, TensorRule, cut

ADAMW_BETAS = (0.9, 0.95)
_ADAMW = {
    "thalweg_rule": "Adam",
    "decoupled_weight_decay": True,
    "amsgrad": False,
    "bias_correction": True,
    "eps_inside_root": False,
}
_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")
_DTYPES = (None, "bfloat16", "float32")
_BATCH = {"cpu": 1 << 20, "cuda": 1 << 24}
"""Elements. On the CPU a batch should stay in the cache, and on a GPU fill it."""


class Muon(TensorRule, torch.optim.Muon):
    """Muon, which updates each weight matrix by its orthogonalized momentum (Jordan et al. 2024).

    It takes the arguments and checkpoints of `torch.optim.Muon`. To train a whole model, pass
    `muon_groups(model)`, which gives embeddings, the output head and vectors to a built-in AdamW.

    Args:
        lr: The learning rate, as a float or a tensor.
        weight_decay: Decoupled weight decay: each step multiplies the weights by `1 - lr * weight_decay`.
        momentum: The momentum factor.
        nesterov: Use Nesterov momentum.
        ns_coefficients: The coefficients (a, b, c) of the Newton-Schulz iteration, which orthogonalizes.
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

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(16, 2))
        >>> opt = thalweg.optim.Muon(thalweg.optim.muon_groups(model), lr=0.02)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    _stock = torch.optim.Muon

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: str | None = None,
        use_muon: bool = True,
        stacked: bool | None = None,
        transposed: bool = False,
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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if not group["use_muon"]:
            group.setdefault(
                "betas", ADAMW_BETAS
            )  # As a default, it would make schedulers cycle the wrong option.
        try:
            for param in group["params"] if group["use_muon"] else ():
                with self._blaming(param):
                    _matrices(group, param.shape)
        except ValueError:
            self.param_groups.pop()
            raise

    def _check_own_options(self, group: Group) -> None:
        steps, coefficients = group["ns_steps"], group["ns_coefficients"]
        checks = {
            "momentum": (0 <= group["momentum"] <= 1, "in [0, 1]"),
            "eps": (group["eps"] >= 0, "in [0, inf)"),
            "ns_steps": (isinstance(steps, int) and 0 <= steps < 100, "a whole number from 0 to 99"),
            "ns_coefficients": (
                len(coefficients) == 3 and all(map(math.isfinite, coefficients)),
                "three numbers",
            ),
            "adjust_lr_fn": (group["adjust_lr_fn"] in _ADJUSTMENTS, f"one of {_ADJUSTMENTS}"),
            "ns_dtype": (group["ns_dtype"] in _DTYPES, f"one of {_DTYPES}"),
        }
        for key, (fits, wanted) in checks.items():
            if not fits:
                raise ValueError(f"Muon: {key} is {group[key]!r}; it must be {wanted}")

    def _is_tensor_code(self, group: Group) -> bool:
        return bool(group["use_muon"])

    def _decay(self, group: Group) -> Any:
        return group["weight_decay"]

    def _engine_group(self, group: Group) -> Group:
        if group["use_muon"]:
            return super()._engine_group(group)
        return {"betas": ADAMW_BETAS} | group | _ADAMW | {"thalweg_group": group}

    def _narrow(self) -> dict[str, _core.Format]:
        return {"momentum_buffer": _core.Format.signed8}

    def _first_state(self, group: Group, param: Tensor) -> dict[str, Tensor]:
        _matrices(group, param.shape)
        return {"momentum_buffer": torch.zeros_like(param, dtype=working_dtype(param.dtype))}

    def _batches_in(self, group: Group, members: list[Member]) -> Iterator[list[Member]]:
        alike: dict[Any, list[Member]] = {}
        for member in members:
            param: Any = member.param
            place = (param.device_mesh, param.placements) if is_sharded(param) else None
            alike.setdefault((param.shape, param.dtype, param.device, place), []).append(member)
        for (shape, _, device, place), own in alike.items():
            on_each_rank = max(_BATCH["cuda" if device.type == "cuda" else "cpu"], shape.numel())
            yield from cut(own, on_each_rank * (1 if place is None else place[0].size()))

    def _batched_together(self) -> list[list[Tensor]]:
        return [[member.param for member in batch.members] for batch in self._batches()]

    def _directions(self, group: Group, members: list[Member], opener: Opener) -> tuple[list[Tensor], float]:
        first: Any = members[0].param
        dtype = (
            getattr(torch, group["ns_dtype"])
            if group["ns_dtype"]
            else _newton_schulz.fast_dtype(first.device)
        )
        dtype = torch.float64 if first.dtype == torch.float64 and not group["ns_dtype"] else dtype
        stack = torch.empty((len(members), *local(first).shape), dtype=dtype, device=first.device)
        for member, out in zip(members, stack, strict=True):
            grad = opener.gradient(member.param, negated=group["maximize"], copy=False)
            with self._opened(member, opener) as state:
                mean = local(state["momentum_buffer"]).lerp_(grad, 1 - group["momentum"])
                out.copy_(grad.lerp(mean, group["momentum"]) if group["nesterov"] else mean)
        rows, columns = _matrices(group, first.shape)
        if not first.numel():
            return list(stack), 1

        def whole(tensors: Tensor) -> Tensor:
            options = group["ns_coefficients"], group["ns_steps"], group["eps"]
            return _newton_schulz.orthogonalise(tensors.reshape(-1, rows, columns), *options).view(
                tensors.shape
            )

        is_cut = is_sharded(first) and _cuts_matrices(group, first)
        stack = _newton_schulz.on_one_rank_each(stack, first, whole) if is_cut else whole(stack)
        return list(stack), _adjustment(group, *((columns, rows) if group["transposed"] else (rows, columns)))

    def _own_formula(self, group: Group) -> list[str]:
        stock = {"use_muon": True, "transposed": False, "maximize": False}
        own = [f"{key}={group[key]!r}" for key, value in stock.items() if group[key] != value]
        return [] if group.get("thalweg_rule") == "Adam" else own

    def _as_stock(self, param: Tensor, entry: Entry, dtype: torch.dtype | None = None) -> Entry:
        stock = super()._as_stock(param, entry, dtype)
        return {"momentum_buffer": stock["momentum_buffer"]} if "momentum_buffer" in stock else stock

    def _hand_over(self, pairs: list[tuple[Group, Tensor]]) -> None:
        self._handed_over.update(id(param) for _, param in pairs)
        hand_over(
            self, [(group["thalweg_group"], p) for group, p in pairs if group["use_muon"]], torch.optim.Muon
        )
        hand_over(self, [(group, p) for group, p in pairs if not group["use_muon"]], torch.optim.AdamW)


def _matrices(group: Group, shape: torch.Size) -> tuple[int, int]:
    """The shape of each matrix in a tensor."""
    if len(shape) < 2:
        raise ValueError(
            f"Muon is for matrices, and its shape is {tuple(shape)}: put it in a group with "
            "use_muon=False, as thalweg.optim.muon_groups(model) does"
        )
    if len(shape) == 3 and group["stacked"] is None:
        raise ValueError(
            f"its shape, {tuple(shape)}, could be a 1-D filter or a stack of matrices: give its group "
            "stacked=False or stacked=True, as thalweg.optim.muon_groups(model) does"
        )
    return (shape[-2], shape[-1]) if group["stacked"] else (shape[0], shape[1:].numel())


def _cuts_matrices(group: Group, param: Any) -> bool:
    dims = [placement.dim % param.ndim for placement in param.placements if hasattr(placement, "dim")]
    return any(not group["stacked"] or dim >= param.ndim - 2 for dim in dims)


def _adjustment(group: Group, outputs: int, inputs: int) -> float:
    if group["adjust_lr_fn"] == "match_rms_adamw":
        return 0.2 * math.sqrt(max(outputs, inputs))
    return math.sqrt(
        outputs / inputs if group["adjust_lr_fn"] == "spectral_unclamped" else max(1, outputs / inputs)
    )
