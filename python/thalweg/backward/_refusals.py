"""What cannot be done in backward with the result of an ordinary step."""

import gc
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._engine.tensors import is_under_fsdp1, local
from thalweg.optim._base import Optimizer


def refuse(cause: str) -> None:
    raise RuntimeError(f"step_in_backward cannot be used {cause}")


def check_options(optimizer: Optimizer) -> None:
    if (cause := optimizer._check_in_backward()) is not None:
        refuse(cause)
    for group in optimizer.param_groups:
        if group["max_grad_norm"] is not None:
            refuse("with max_grad_norm, which needs every gradient before it can step any parameter")
        if group.get("form") == "look-ahead":
            refuse("with look-ahead NAG, which puts the weights back after backward: use form='difference'")
        if group["differentiable"]:
            refuse("with differentiable=True")


def check_params(optimizer: Optimizer, params: list[Tensor]) -> None:
    if any(map(is_under_fsdp1, params)):
        refuse("under FSDP1, which reduces a gradient after it has arrived: use FSDP2")
    extents = []
    for param in params:
        shard = local(param)
        if shard.layout == torch.strided and shard.numel() and (start := shard.data_ptr()):
            last = sum(
                (length - 1) * stride for length, stride in zip(shard.shape, shard.stride(), strict=True)
            )
            extents.append((str(shard.device), start, start + (last + 1) * shard.itemsize, param))
    for (device, _, end, one), (next_device, start, _, other) in itertools.pairwise(
        sorted(extents, key=lambda e: e[:3])
    ):
        if device == next_device and start < end:
            refuse(
                f"with {optimizer._describe(one)} and {optimizer._describe(other)}, which share memory but "
                "not a gradient: tie them as one parameter"
            )


def check_surroundings(params: list[Tensor]) -> None:
    """Neither DDP nor a GradScaler leaves a mark on a parameter, so this looks among all objects, once."""
    ours = set(map(id, params))

    def find() -> str | None:
        for thing in gc.get_objects():
            kind: Any = type(thing)
            if issubclass(kind, nn.parallel.DistributedDataParallel) and not ours.isdisjoint(
                map(id, thing.parameters())
            ):
                return "under DDP, which averages a gradient after it has arrived: use FSDP2"
            if issubclass(kind, torch.amp.GradScaler) and getattr(thing, "_scale", None) is not None:
                return "with a GradScaler, which must see every gradient before a step: use bfloat16"
        return None

    if find() is not None:
        gc.collect()  # It may be garbage.
        if (cause := find()) is not None:
            refuse(cause)
