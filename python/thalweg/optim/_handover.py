"""Lets PyTorch's own arithmetic step what the engine cannot address."""

import inspect
from typing import Any

import torch
from torch import Tensor

from thalweg.optim._rule import WithRule


def hand_over(
    optimizer: WithRule, pairs: list[tuple[dict[str, Any], Tensor]], kind: type[torch.optim.Optimizer] | None
) -> None:
    """Step these (group, parameter) pairs with a stock class's step, and fire no hook."""
    groups: dict[int, dict[str, Any]] = {}
    for group, param in pairs:
        if id(group) not in groups:
            _check(optimizer, group, param, kind is not None)
            groups[id(group)] = {**group, "params": [], "fused": None}
        groups[id(group)]["params"].append(param)
        if param.is_conj() or param.is_neg():
            groups[id(group)]["foreach"] = False  # The default on a GPU, which cannot write to such a view.
    for _, param in pairs:
        if entry := optimizer.state.get(param):
            optimizer.state[param] = optimizer._as_stock(param, entry)

    assert kind is not None
    stock = object.__new__(kind)
    vars(stock).update(defaults=optimizer.defaults, param_groups=list(groups.values()), state=optimizer.state)
    with torch.set_grad_enabled(any(group["differentiable"] for group in groups.values())):
        inspect.unwrap(kind.step)(stock)


def _check(optimizer: WithRule, group: dict[str, Any], param: Tensor, has_stock: bool) -> None:
    options = optimizer._own_formula(group) if has_stock else [type(optimizer).__name__]
    options += [
        f"{key}={group[key]!r}"
        for key, off in (("max_grad_norm", None), ("state_bits", 32), ("master_weights", True))
        if group.get(key, off) != off
    ]
    if getattr(optimizer, "found_inf", None) is not None:
        options.append("fused=True under GradScaler")
    if options:
        raise ValueError(
            f"{optimizer._describe(param)} must be stepped by PyTorch, because {_reason(group, param)}, "
            f"and PyTorch cannot honour {', '.join(options)}"
        )


def _reason(group: dict[str, Any], param: Tensor) -> str:
    assert param.grad is not None
    if group["differentiable"]:
        return "differentiable=True"
    if param.grad.layout != torch.strided:
        return "its gradient is sparse"
    return (
        f"the engine cannot address a {type(param).__name__} of {param.dtype} on {param.device} like this one"
    )
