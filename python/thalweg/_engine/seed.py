"""The seed of an optimizer's rounding noise.

It comes from the weights at the first step. So replicas agree on it whatever their random seeds, while an
optimizer that is made again, or one for each parameter, gets other noise.
"""

import zlib
from typing import Any

import torch
from torch import Tensor

from thalweg import _core
from thalweg._compat import is_under_fsdp1
from thalweg._engine.collectives import all_reduce, is_distributed
from thalweg._engine.shards import groups_over
from thalweg._engine.state import Group
from thalweg._engine.tensors import has_gradient, is_dense, local

SEEDED = _core.FORMAT + 1
"""A group's `thalweg_format` pairs this with the seed, since distributed checkpoints take no new key."""


def seed_of(group: Group) -> int | None:
    found = group.get("thalweg_format")
    return found[1] if isinstance(found, tuple) and len(found) == 2 and found[0] == SEEDED else None


def choose_seed(groups: list[Group], *, needs_gradient: bool, grad_bits: int) -> None:
    """Seed the groups that round stochastically. With `needs_gradient`, not if all the gradients are zeros.

    The weights' bits are summed modulo 2**16, which does not depend on their layout, device or sharding.
    """
    noisy = [
        group
        for group in groups
        if 8 in (grad_bits, group["state_bits"]) or not group.get("master_weights", True)
    ]
    sums: dict[tuple[Any, ...], list[Tensor]] = {}
    for param in (param for group in noisy for param in group["params"]):
        # FSDP1's flat shards differ between ranks, and it saves one rank's groups.
        if (
            param.requires_grad
            and is_dense(local(param))
            and not is_under_fsdp1(param)
            and (ranks := groups_over(param)) is not None
        ):
            sums.setdefault((param.device, *ranks), []).append(_sums_of(param, needs_gradient))
    total, gradients = 0, 0
    for (_, *ranks), own in sums.items():
        all_reduce(both := torch.stack(own).sum(0), ranks)
        total, gradients = total + int(both[0]), gradients + int(both[1])
    if sums and (gradients or not needs_gradient):
        seed = zlib.crc32(str(total % 2**16).encode()) + _repeats(noisy, total)
        for group in noisy:
            group["thalweg_format"] = SEEDED, seed % 2**32


def _repeats(groups: list[Group], total: int) -> int:
    """If the last optimizer moved no weight, its noise never would. Ranks might count differently."""
    first = next(param for group in groups for param in group["params"])
    before, count = vars(first).get(
        "thalweg_seeded", (None, 0)
    )  # A weak reference would stop `swap_tensors`.
    is_alone = not is_distributed() or torch.distributed.get_world_size() == 1
    repeats: int = count + 1 if before == total and is_alone else 0
    vars(first)["thalweg_seeded"] = total, repeats
    return repeats


def sum_of_bits(param: Tensor) -> Tensor:
    """That of a local shard. It wraps, since a wider sum would copy the shard."""
    shard = local(param).detach()
    bits = shard.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[shard.itemsize])
    return bits.sum(dtype=bits.dtype).short()


def _sums_of(param: Tensor, needs_gradient: bool) -> Tensor:
    """The sum of a local shard's bits, and 1 if it has a gradient that is not all zeros."""
    sums = local(param).new_zeros(2, dtype=torch.int64)
    sums[0] = sum_of_bits(param)
    sums[1] = needs_gradient and has_gradient(param)
    return sums
