"""Recomputes batch-norm statistics, which an average of weights does not have."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from thalweg._engine import modules, shards

Forward = Callable[[Any, Any], object]


def batch_norm_layers(model: nn.Module) -> list[_NormBase]:
    """The layers that keep running statistics."""
    return [
        module for module in model.modules() if isinstance(module, _NormBase) and module.track_running_stats
    ]


def update_bn(
    loader: Iterable[Any],
    model: nn.Module,
    device: torch.device | str | int | None = None,
    *,
    forward: Forward | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> None:
    """Set the model's batch-norm statistics from one pass over training data, weighting batches by size.

    A batch is a tensor, or a tuple or list that starts with one; it is moved to `device`, by default the
    model's. For any other batch, pass `forward(model, batch)`. Under DDP or FSDP2, or with a
    `process_group`, every rank must call this, and all get the statistics of all the batches.

    Nothing else in the model changes, and after an error nothing does.
    """
    layers = batch_norm_layers(model)
    if not layers:
        return
    if process_group is None:
        process_group = _group_of(model)
    model = modules.unwrapped(model)
    if device is None:
        device = next(model.parameters(), next(model.buffers())).device

    with modules.restoring(model), contextlib.ExitStack() as undo, torch.no_grad():
        model.train()
        layers = [layer for layer in layers if layer.training]  # A model's own train() may keep some frozen.
        if not layers:
            return
        tallies = [_Tally(layer) for layer in layers]
        for layer, tally in zip(layers, tallies, strict=True):
            undo.callback(setattr, layer, "momentum", layer.momentum)
            undo.enter_context(layer.register_forward_hook(tally.add_batch))
            layer.momentum = 1.0  # The running statistics then are the last batch's own.
            layer.reset_running_stats()
        for batch in loader:
            forward(model, batch) if forward else model(_input_of(batch).to(device))

    for tally in tallies if process_group is not None else ():
        tally.add_other_ranks(process_group)
    if not any(tally.batches for tally in tallies):
        raise ValueError(
            "no batch reached a batch-norm layer: the loader is empty, or is an iterator that is used up"
        )
    for tally in tallies:
        tally.write()


def _group_of(model: nn.Module) -> "dist.ProcessGroup | None":
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module.process_group
    if modules.sharded_modules(model):
        modules.reshard(model)
        mesh = next(param.device_mesh for param in model.parameters() if hasattr(param, "device_mesh"))
        return shards.group_of(mesh)
    return None


def _input_of(batch: Any) -> Tensor:
    first = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if not isinstance(first, Tensor):
        raise TypeError(
            f"a batch is a {type(batch).__name__} that does not start with a tensor: "
            "say how to run it, as in forward=lambda model, batch: model(**batch)"
        )
    return first


class _Tally:
    """One layer's sums over batches, in float64 whatever its own dtype."""

    def __init__(self, layer: _NormBase) -> None:
        assert layer.running_mean is not None
        self._layer = layer
        self._sums = layer.running_mean.new_zeros((2, layer.num_features), dtype=torch.float64)
        self._examples = 0
        self.batches = 0

    def add_batch(self, layer: Any, _inputs: object, output: Tensor) -> None:
        self._sums[0].add_(layer.running_mean, alpha=len(output))
        self._sums[1].add_(layer.running_var, alpha=len(output))
        self._examples += len(output)
        self.batches += len(output) > 0

    def add_other_ranks(self, group: "dist.ProcessGroup | None") -> None:
        both = torch.cat([self._sums.flatten(), self._sums.new_tensor([self._examples, self.batches])])
        dist.all_reduce(both, group=group)
        self._sums = both[:-2].view(2, -1)
        self._examples, self.batches = (int(count) for count in both[-2:])

    def write(self) -> None:
        """A layer that no batch reached keeps what it had."""
        layer: Any = self._layer
        if self.batches:
            modules.assign(layer.running_mean, self._sums[0] / self._examples)
            modules.assign(layer.running_var, self._sums[1] / self._examples)
            layer.num_batches_tracked.fill_(self.batches)
