"""Adafactor, in PyTorch's form and in transformers'. docs/rules.md has the equations."""

from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._engine.state import Group, ParamState
from thalweg.optim import _checkpoint
from thalweg.optim._base import Optimizer
from thalweg.optim._options import Shared
from thalweg.optim._rule import Rule

_OPTIONS = {"clip_threshold": "d", "decay_rate": "beta2_decay"}
_STATE = {
    "exp_avg_sq_row": ("row_var", -1),
    "exp_avg_sq_col": ("col_var", -2),
    "exp_avg_sq": ("variance", None),
}
"""By transformers' key: PyTorch's, and the dimension of length 1 that it has more."""


class _AdafactorRule(Rule):
    def converted(self, group: Group, param: Tensor, old: ParamState) -> ParamState:
        old.pop("RMS", None)
        for theirs, (ours, dim) in _STATE.items():
            if isinstance(value := old.pop(theirs, None), Tensor):
                old[ours] = value if dim is None or value.ndim == 0 else value.unsqueeze(dim)
        return super().converted(group, param, old)


class Adafactor(Optimizer, torch.optim.Adafactor):
    """Adafactor, which saves memory by factoring Adam's second moment (Shazeer and Stern 2018).

    A matrix's state is one number for each row and each column. By default this is a drop-in replacement for
    `torch.optim.Adafactor`. With `scale_parameter=False` it is the Adafactor of Hugging Face's `Trainer`.

    Args:
        lr: The learning rate. With `scale_parameter=True`, step t uses `min(lr, 1 / sqrt(t))`.
        beta2_decay: Step t enters the averages of squared gradients with the weight `t ** beta2_decay`.
        eps: Two small constants. The first keeps the denominator above 0: None means float32's epsilon
            (float64's for float64 weights), or 1e-30 with `scale_parameter=False`. The second is the smallest
            weight scale that `scale_parameter` uses.
        d: Updates are clipped to this root mean square, before the learning rate is applied.
        weight_decay: Decoupled weight decay: each step multiplies the weights by `1 - lr * weight_decay`.
        scale_parameter: Multiply the learning rate by the root mean square of each tensor's weights, as
            PyTorch does. False uses `lr` as it is.
        beta1: The momentum factor, or None for no momentum. Momentum costs a full-size state tensor.
        clip_threshold, decay_rate: The names in transformers for `d` and `beta2_decay`.
        relative_step, warmup_init: For compatibility with transformers. True raises ValueError, and so does
            `relative_step=False` without `scale_parameter=False`.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.Adafactor(model.parameters(), lr=1e-4, scale_parameter=False)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    _rule = _AdafactorRule("Adafactor", torch.optim.Adafactor, {"scale_parameter": True, "beta1": None})
    _fixed_options: ClassVar[dict[str, Any]] = {"differentiable": False}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        scale_parameter: bool = True,
        beta1: float | None = None,
        clip_threshold: float | None = None,
        decay_rate: float | None = None,
        relative_step: bool | None = None,
        warmup_init: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(_with_our_names(locals()))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and not {*_OPTIONS, "relative_step", "warmup_init"}.isdisjoint(
            param_group
        ):
            param_group = _with_our_names({"scale_parameter": self.defaults["scale_parameter"]} | param_group)
        super().add_param_group(param_group)

    def _loaded_group(self, saved: Group) -> Group:
        return _with_our_names(saved)

    def stock_state_dict(self, dtype: torch.dtype | None = None) -> dict[str, Any]:
        """Export the state for `torch.optim.Adafactor`, or for transformers' if `scale_parameter=False`.

        Args:
            dtype: The dtype of the exported state. By default each parameter's, or float32 for transformers.
        """
        if any(group["scale_parameter"] for group in self.param_groups):
            return super().stock_state_dict(dtype)
        saved = _checkpoint.decoded(self, self._rule_of, self._stepper.memory, dtype or torch.float32)
        for group in saved["param_groups"]:
            if group["maximize"]:
                raise ValueError("transformers has no maximize=True, so it could not continue this run")
            group |= {theirs: group.pop(ours) for theirs, ours in _OPTIONS.items()}
            eps = (1e-30 if group["eps"][0] is None else group["eps"][0], group["eps"][1])
            group |= {"eps": eps, "relative_step": False, "warmup_init": False}
        for state in saved["state"].values():
            state |= {"step": int(state["step"]), "RMS": 0}
            for theirs, (ours, dim) in _STATE.items():
                if ours in state:
                    state[theirs] = state.pop(ours) if dim is None else state.pop(ours).squeeze(dim)
        return saved


def _with_our_names(given: dict[str, Any]) -> dict[str, Any]:
    options = dict(given)
    relative, warms_up = options.pop("relative_step", None), options.pop("warmup_init", False)
    if relative or warms_up or (relative is not None and options.get("scale_parameter")):
        raise ValueError(
            "of transformers' forms of Adafactor, only the one with scale_parameter=False and "
            "relative_step=False is here. For relative steps, leave both out: that is PyTorch's form"
        )
    for theirs, ours in _OPTIONS.items():
        if (value := options.pop(theirs, None)) is not None:
            options[ours] = value
    return options
