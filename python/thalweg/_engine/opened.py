"""Hands a parameter's gradient and state to tensor code as plain numbers, and stores the state again."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from thalweg import _core
from thalweg._engine import shards
from thalweg._engine.state import Entry
from thalweg._engine.tensors import is_sharded, local, working_dtype


@dataclasses.dataclass
class Opener:
    """It serves one step."""

    engine: _core.Engine
    narrow: Mapping[str, _core.Format]
    """The states that may be 8-bit."""
    factor: Tensor | None
    skip: Tensor | None
    """Only a GPU's, which the host does not know."""

    def gradient(self, param: Tensor, *, negated: bool, copy: bool) -> Tensor:
        """The local shard, unscaled and clipped, in the working dtype."""
        given = shards.shard_of(param.grad, param).detach()
        grad = given.to(working_dtype(param.dtype), copy=copy or negated or self.factor is not None)
        if self.factor is not None:
            grad.mul_(self.factor.to(grad.device))
        return grad.neg_() if negated else grad

    @contextlib.contextmanager
    def state(self, param: Tensor, entry: Entry, place: int, first: int) -> Iterator[dict[str, Tensor]]:
        """The state with this step's count. `place` and `first` fix the rounding, as in `Parameter`."""
        skip = None if self.skip is None else self.skip.to(param.device)
        count = entry["step"] + 1
        opened = {}
        for key, value in entry.items():
            if (name := key.removesuffix("_codes")) != key:
                plain = torch.empty(local(value).shape, dtype=working_dtype(param.dtype), device=param.device)
                self.engine.decode(self.narrow[name], value, entry[f"{name}_scales"], plain)
                opened[name] = shards.placed_like(param, plain, param.shape)
            elif key not in ("step", "remainder") and not key.endswith("_scales"):
                opened[key] = value if skip is None else value.clone()
        given = opened | {"step": count.clone()}
        yield given

        if given.keys() != {*opened, "step"}:
            raise ValueError(
                f"update() left the state {sorted(given)}, but init_state() made {sorted(opened)}"
            )
        for name, old in opened.items():
            new = given[name]
            if not isinstance(new, Tensor) or new.shape != old.shape or is_sharded(new) != is_sharded(old):
                raise ValueError(
                    f"update() must leave '{name}' a tensor of shape {tuple(old.shape)}, placed as it was"
                )
            shard = shards.shard_of(new, old)
            if name not in entry:
                self.engine.encode(
                    shard.to(old.dtype).contiguous(),
                    self.narrow[name],
                    entry[f"{name}_codes"],
                    entry[f"{name}_scales"],
                    step=count,
                    skip=skip,
                    place=place,
                    first=first,
                    state=list(self.narrow).index(name),
                )
            elif new is not entry[name]:
                stored = local(entry[name])
                stored.copy_(shard if skip is None else torch.where(skip != 0, stored, shard))
