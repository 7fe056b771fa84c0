"""Reads the optimizer state of bitsandbytes and torchao. Neither is imported."""

import contextlib
import sys
from typing import Any

import torch
from torch import Tensor

from thalweg._compat import BITSANDBYTES_STATE, TORCHAO_STATE
from thalweg._engine import shards
from thalweg._engine.state import Group, ParamState
from thalweg._engine.tensors import local

_BLOCK = 256
_NAMES = {
    "Adam": (["exp_avg"], ["exp_avg_sq"]),
    "AdEMAMix": (["exp_avg", "exp_avg_slow"], ["exp_avg_sq"]),
    "Lion": (["exp_avg"], []),
    "RMSprop": (["square_avg"], []),
}
"""By our rule, what bitsandbytes' `state1` and `state2` hold."""


def is_of_bitsandbytes(state: ParamState) -> bool:
    return "state1" in state or BITSANDBYTES_STATE in state


def bitsandbytes_group(rule: str | None, saved: Group) -> Group:
    """Its groups have the options of all its rules."""
    if rule in ("Lion", "RMSprop") and (saved.get("eps") == 0) != (
        rule == "Lion"
    ):  # Their states look alike.
        raise ValueError(f"the state is from bitsandbytes, and not from its {rule}")
    group = dict(saved)
    for key in ("alpha", "t_alpha", "t_beta3") if rule != "AdEMAMix" else ():
        group.pop(key, None)
    if rule == "RMSprop":
        return group | {"alpha": group.pop("betas")[0]}
    return group | ({"decoupled_weight_decay": True} if rule == "Adam" else {})


def as_ours(rule: str | None, state: ParamState) -> ParamState:
    """Return one parameter's state as plain tensors, under PyTorch's keys."""
    if not is_of_bitsandbytes(state):
        return {key: _plain(value) for key, value in state.items()}
    flat = state | state.get(BITSANDBYTES_STATE, {})
    if rule not in _NAMES or ("state2" in flat) != bool(_NAMES[rule][1]):
        raise ValueError(
            f"its state is from bitsandbytes, and not from one that {rule or 'this rule'} can continue"
        )
    result = {"step": flat["step"]}
    for number, names in enumerate(_NAMES[rule], 1):
        values, scales = flat.get(f"state{number}"), flat.get(f"absmax{number}")
        for index, name in enumerate(names):
            own = values if len(names) == 1 else values[index]
            if own.dtype == torch.uint8:
                if scales is None:
                    raise ValueError(
                        "its state is from bitsandbytes with block_wise=False, which cannot be read"
                    )
                own = _dequantized(own, scales if len(names) == 1 else scales[index], flat[f"qmap{number}"])
            result[name] = own
    return result


def _plain(value: Any) -> Any:
    if not isinstance(value, Tensor) or not type(shard := local(value)).__name__.startswith("OptimState"):
        return value
    parts = vars(shard)
    if type(shard).__name__ != "OptimState8bit":
        return shards.with_shard(value, shard.dequantize())
    dense = _dequantized(parts["codes"], parts["scale"], parts["qmap"], shard.numel() // len(parts["scale"]))
    return shards.placed_like(value, dense, value.shape)


def _dequantized(codes: Tensor, scales: Tensor, levels: Tensor, block: int | None = None) -> Tensor:
    """Each code picks a level, which its block's scale multiplies. Before release 0.44, blocks had 2,048."""
    count = codes.numel()
    if (block := block or next((n for n in (_BLOCK, 2048) if -(count // -n) == len(scales)), None)) is None:
        raise ValueError(f"its 8-bit state has {len(scales)} scales for {count} elements")
    values = levels.to(codes.device).float()[codes.flatten().int()]
    return values.mul_(scales.float().repeat_interleave(block)[:count]).view(codes.shape)


class OptimState8bit(Tensor):
    """Stands for torchao's class of this name, in a file that is loaded without torchao."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            "this is torchao's 8-bit state, which only a Thalweg optimizer can load without torchao"
        )


def torchao_files_allowed() -> contextlib.AbstractContextManager[object]:
    """Inside, `torch.load` reads its 8-bit state with `weights_only=True`."""
    is_imported = TORCHAO_STATE.rpartition(".")[0] in sys.modules
    return torch.serialization.safe_globals([] if is_imported else [(OptimState8bit, TORCHAO_STATE)])
