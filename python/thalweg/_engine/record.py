"""Each parameter's norms on a step."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from thalweg._engine.collectives import all_reduce
from thalweg._engine.shards import groups_over
from thalweg._engine.tensors import local


class Record:
    """What `opt.record()` gives: the norms of the last step inside its block.

    Each attribute maps a parameter's name to a float. Where names are not known, the key is its index, as in
    the optimizer's state dict. A parameter that had no gradient is left out.

    Attributes:
        grad_norms: Before clipping, and without a `GradScaler`'s scale.
        update_norms: How far the master weights moved, weight decay included. 0 on a skipped step.
        weight_norms: After the step.
    """

    def __init__(self) -> None:
        self._params: list[Tensor] = []
        self._keys: list[str | int] = []
        self._stepped: set[int] = set()
        self._tables: dict[int, Tensor] = {}
        self._own: dict[tuple[int, int], Tensor] = {}
        """By a parameter's id and a column, the norms that the engine cannot know."""
        self._grad_scale: Tensor | None = None
        self._norms: dict[torch.device, Tensor] | None = None

    grad_norms = property(lambda self: self._columns[0])
    update_norms = property(lambda self: self._columns[1])
    weight_norms = property(lambda self: self._columns[2])

    @functools.cached_property
    def _columns(self) -> list[dict[str | int, float]]:
        if self._norms is None:
            raise RuntimeError("the norms are known once the block of opt.record() has ended")
        rows = {device: table.tolist() for device, table in self._norms.items()}
        stepped = [
            (key, rows[one.device][place])
            for place, (key, one) in enumerate(zip(self._keys, self._params, strict=True))
            if id(one) in self._stepped
        ]
        return [{key: row[column] for key, row in stepped} for column in range(3)]


class Recorder(Record):
    """The side of it that a step sees."""

    def start(
        self, params: list[Tensor], names: Mapping[int, str], grad_scale: Tensor | None
    ) -> dict[int, Tensor]:
        """Return the room for `Parameter::squares`, by a GPU's index or -1."""
        self._params, self._stepped, self._own, self._grad_scale = params, set(), {}, grad_scale
        self._keys = [names.get(id(param), place) for place, param in enumerate(params)]
        self._devices = {param.device for param in params}
        self._tables = {
            _index(one): torch.zeros(
                len(params), 3, dtype=torch.float64, device=one if one.type == "cuda" else "cpu"
            )
            for one in self._devices
        }
        return self._tables

    def note(self, stepped: list[Tensor]) -> None:
        self._stepped.update(map(id, stepped))

    def note_gradients(self, params: list[Tensor], *, is_skipped: bool = False) -> None:
        """For tensor code, which gives the engine updates in their place, or nothing if it is skipped."""
        self._own |= {(id(param), 2): _norm(param) for param in params if is_skipped}
        self._own |= {(id(param), 0): _norm(param.grad) for param in params}
        self.note(params)

    def around(self, params: list[Tensor], step_them: Callable[[], None]) -> None:
        """For those that PyTorch steps."""
        self.note_gradients(params)
        before = [param.detach().clone() for param in params]
        step_them()
        for param, old in zip(params, before, strict=True):
            self._own |= {(id(param), 1): _norm(param.detach() - old), (id(param), 2): _norm(param)}

    def finish(self) -> None:
        """Add up the shards. Every rank that holds one must call it."""
        shared: dict[tuple[Any, ...], list[int]] = {}
        for place, param in enumerate(self._params):
            for column in range(3) if self._own else ():
                if (norm := self._own.get((id(param), column))) is not None:
                    self._tables[_index(param.device)][place, column] = norm.cpu().double() ** 2
            if groups := groups_over(param):
                shared.setdefault((_index(param.device), *groups), []).append(place)
        for (index, *groups), places in shared.items():
            all_reduce(rows := self._tables[index][places], groups)
            self._tables[index][places] = rows
        for table in self._tables.values():
            table.sqrt_()[:, 0] /= 1 if self._grad_scale is None else self._grad_scale.to(table.device)
        self._norms = (
            {device: self._tables[_index(device)] for device in self._devices} if self._tables else {}
        )


def _index(device: torch.device) -> int:
    return device.index if device.type == "cuda" else -1


def _norm(tensor: Any) -> Tensor:
    shard = local(tensor).detach()
    shard = shard.coalesce().values() if shard.is_sparse else shard
    return torch.linalg.vector_norm(shard.to(torch.promote_types(shard.dtype, torch.float32)))  # type: ignore[no-any-return]
