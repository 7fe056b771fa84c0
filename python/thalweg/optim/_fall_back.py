"""Lets PyTorch's own arithmetic step what the engine cannot address."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from thalweg._engine.state import Group, ParamState
from thalweg._engine.step import Step
from thalweg.optim._options import switched_on


def stock_step(
    step: Step,
    kind: type[torch.optim.Optimizer] | None,
    group: Group,
    params: list[Tensor],
    differences: list[str],
    as_stock: Callable[[Tensor, ParamState], ParamState],
) -> Callable[[], None]:
    """Return a call that steps these with a stock class's step, and fires no hook."""
    lacking = differences + [f"{key}={value!r}" for key, value in switched_on(group).items()]
    if step.found_inf is not None:
        lacking.append("fused=True under GradScaler")
    if lacking or kind is None:
        raise ValueError(
            f"{step.describe(params[0])} must be stepped by PyTorch, because {_reason(group, params[0])}, "
            f"and PyTorch cannot honour {', '.join(lacking)}"
        )
    own = group | {"params": params, "fused": None}
    if any(param.is_conj() or param.is_neg() for param in params):
        own["foreach"] = False  # The default on a GPU, which cannot write to such a view.
    stock = object.__new__(kind)
    vars(stock).update(defaults=step.defaults, param_groups=[own], state=step.state)

    def take() -> None:
        for param in filter(step.state.get, params):
            step.state[param] = as_stock(param, step.state[param])
        with torch.set_grad_enabled(group["differentiable"]):
            inspect.unwrap(kind.step)(stock)

    return take


def _reason(group: Group, param: Tensor) -> str:
    assert param.grad is not None
    if group["differentiable"]:
        return "differentiable=True"
    if param.grad.layout != torch.strided:
        return "its gradient is sparse"
    return (
        f"the engine cannot address a {type(param).__name__} of {param.dtype} on {param.device} like this one"
    )
