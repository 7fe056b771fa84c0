"""Makes a model's state dict from an average's own tensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from thalweg import _compat
from thalweg._engine import shards
from thalweg._engine.tensors import is_dense, is_sharded, local
from thalweg._model import modules


def is_plain_to_export(model: nn.Module) -> bool:
    """Whether its state dict is just its tensors, so that the average need not be swapped in."""
    return not any(modules.acts_on_mode(one) or _compat.shapes_its_state_dict(one) for one in model.modules())


def still_shown(pairs: Iterable[tuple[Tensor, Tensor | None]]) -> list[tuple[Tensor, Tensor]]:
    """The tensors that hold just their average's rounding. A layer may have changed others."""
    return [
        (tensor, average)
        for tensor, average in pairs
        if average is not None
        and local(tensor).shape == average.shape
        and torch.equal(local(tensor), average.to(tensor.device, tensor.dtype))
    ]


def exported(
    model: nn.Module, values: Iterable[tuple[Tensor, Tensor]], dtype: torch.dtype | None, *, on_cpu: bool
) -> dict[str, Any]:
    """`values` pairs some of the model's tensors with the local shards to take for them."""
    replaced = {id(tensor): shard for tensor, shard in values}

    def copy_of(tensor: Tensor) -> Tensor:
        shard = replaced[id(tensor)] if id(tensor) in replaced else local(tensor).detach()
        if not (dtype or on_cpu or is_sharded(tensor)) and shard.dtype is tensor.dtype:
            return shard.clone()
        device = "cpu" if on_cpu and not is_sharded(tensor) else tensor.device
        return shards.with_shard(
            tensor, shard.to(device, dtype if dtype and is_dense(shard) else tensor.dtype, copy=True)
        )

    return modules.copied_state_dict(model, copy_of)
