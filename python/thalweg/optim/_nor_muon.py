"""NorMuon, which evens out Muon's update over the neurons. docs/rules.md has the equations."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._engine import shards
from thalweg._engine.state import Group
from thalweg._engine.tensors import is_sharded, local, working_dtype
from thalweg.optim._matrix_rule import matrix_shape, part_sizes
from thalweg.optim._muon import Coefficients, Muon, MuonRule
from thalweg.optim._options import Shared

_EPS = 1e-8


class _NorMuonRule(MuonRule):
    """Every rank holds the variances of all neurons."""

    def first_state(self, group: Group, param: Tensor) -> dict[str, Tensor]:
        first, inputs = super().first_state(group, param), _input_dims(group, param.ndim)
        shape = [1 if dim in inputs else size for dim, size in enumerate(param.shape)]
        variance = torch.zeros(shape, dtype=working_dtype(param.dtype), device=param.device)
        return first | {"variance_neuron": variance}

    def rescale(self, group: Group, updates: Tensor, states: list[dict[str, Tensor]]) -> None:
        shape, old = updates.shape[1:], torch.stack([state["variance_neuron"] for state in states])
        dims, sizes = [dim + 1 for dim in _input_dims(group, len(shape))], part_sizes(group, shape)
        sums: Any = updates.to(old.dtype).square().sum(dims, keepdim=True)
        means = (sums.full_tensor() if is_sharded(sums) else sums) / matrix_shape(group, shape)[
            not group["transposed"]
        ]
        variances = old.lerp(means, 1 - group["muon_beta2"])
        for state, variance in zip(states, variances, strict=True):
            state["variance_neuron"] = variance

        factors = variances.sqrt().add_(_EPS).reciprocal_().contiguous()
        for part, before in zip(
            *(one.reshape(-1, sum(sizes)).split(sizes, 1) for one in (factors, means)), strict=True
        ):
            after = (before * part.square()).sum(1, keepdim=True).clamp_(min=_EPS**2)
            part.mul_((before.sum(1, keepdim=True) / after).sqrt_())
        local(updates).mul_(local(shards.cut_like(updates, factors.expand(updates.shape))))

    def differences(self, group: Group) -> list[str]:
        return ["NorMuon"]


def _input_dims(group: Group, rank: int) -> Sequence[int]:
    if group["stacked"]:
        return [rank - 2 if group["transposed"] else rank - 1]
    return [0] if group["transposed"] else range(1, rank)


class NorMuon(Muon):
    """Muon, with each neuron's update divided by its running root mean square (Li et al. 2025).

    Its formula and defaults are those of `dion.NorMuon`. To train a whole model, pass `muon_groups(model)`.

    Args:
        lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn: As for `Muon`.
        muon_beta2: The decay rate of each neuron's mean square.
        ns_dtype, use_muon, stacked, transposed, split: As for `Muon`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(16, 2))
        >>> opt = thalweg.optim.NorMuon(thalweg.optim.muon_groups(model), lr=0.01)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    _rule = _NorMuonRule(stock=torch.optim.Muon, eight_bit=Muon._rule.eight_bit)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        nesterov: bool = False,
        ns_coefficients: Coefficients = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "spectral_unclamped",
        *,
        muon_beta2: float = 0.95,
        ns_dtype: str | None = None,
        use_muon: bool = True,
        stacked: bool | None = None,
        transposed: bool = False,
        split: int | Sequence[int] | None = None,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())
