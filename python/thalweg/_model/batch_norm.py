"""Recomputes batch-norm statistics, which an average of weights does not have."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from thalweg import _compat
from thalweg._compat import BatchNorm
from thalweg._engine.collectives import all_reduce, groups_of
from thalweg._engine.tensors import mark_written
from thalweg._interrupts import Undo, completely
from thalweg._model import modules
from thalweg._model.swap import swapping
from thalweg._model.wrappers import unwrapped

Forward = Callable[[Any, Any], object]


def batch_norm_layers(model: nn.Module) -> list[BatchNorm]:
    """The layers that keep running statistics."""
    return [
        module for module in model.modules() if isinstance(module, BatchNorm) and module.track_running_stats
    ]


def update_bn(
    loader: Iterable[Any],
    model: nn.Module,
    device: torch.device | str | int | None = None,
    *,
    forward: Forward | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> None:
    """Recompute a model's batch-norm statistics in one pass over training data, weighting batches by size.

    A layer that is in evaluation mode while the model trains, or that the model's own `train()` keeps so, is
    frozen and stays as it is. Nothing else in the model changes, and after an error nothing does. Inside an
    average's `applied()`, the average keeps the statistics, for `model_state_dict()`.

    Args:
        loader: Batches, each a tensor, or a tuple or list that starts with one.
        model: Under DDP or FSDP every rank must call this, and all get the statistics of all the batches.
        device: Where to move each batch. By default, the model's.
        forward: Runs any other kind of batch, as in `lambda model, batch: model(**batch)`.
        process_group: The ranks to share statistics with, if the model does not show them.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.BatchNorm1d(2))
        >>> swa = thalweg.SWA(model)
        >>> swa.update()
        >>> with swa.applied():
        ...     thalweg.update_bn([torch.randn(32, 4)], model)
    """
    if not batch_norm_layers(model):
        return
    groups = _groups_of(model) if process_group is None else [process_group]
    model = unwrapped(model)
    frozen = frozen_layers(model)
    recalibration = Recalibration(
        model, [layer for layer in batch_norm_layers(model) if layer not in frozen], forward, device
    )
    with swapping(model, model.parameters()) as swap:
        swap.switch_autograd_off()
        recalibration.attach(swap.undo)
        swap.to_training()
        recalibration.gather(loader)
    recalibration.settle(groups)

    def write() -> None:
        written = recalibration.write()
        for listener in list(_listeners):
            listener(written)

    completely(write)


_listeners: set[Callable[[list[Tensor]], None]] = set()


def report_to(listener: Callable[[list[Tensor]], None], undo: Undo) -> None:
    """Until `undo`, `update_bn` tells the listener which buffers it has set."""
    undo.append(functools.partial(_listeners.discard, listener))
    _listeners.add(listener)


def frozen_layers(model: nn.Module) -> list[BatchNorm]:
    """Those that evaluate while the model trains. A new wrapper around a model that evaluates is not that."""
    trains = any(module.training and _compat.own_parameters(module) for module in model.modules())
    return [layer for layer in batch_norm_layers(model) if trains and not layer.training]


class Recalibration:
    """Recomputes some layers' statistics, as often as is needed, in a model whose weights are swapped."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[BatchNorm],
        forward: Forward | None,
        device: torch.device | str | int | None = None,
    ) -> None:
        self._model = model
        self._frozen = [layer for layer in batch_norm_layers(model) if layer not in layers]
        self._tallies = [_Tally(layer) for layer in layers]
        self._counted: list[_Tally] = []
        self._forward = forward
        self._is_tame = forward is None and modules.is_stock(model)
        self._device = (
            next(itertools.chain(model.parameters(), model.buffers())).device if device is None else device
        )

    def attach(self, undo: Undo) -> None:
        for tally in self._tallies:
            undo += [functools.partial(setattr, tally.layer, "momentum", tally.layer.momentum), tally.stop]
            tally.layer.momentum = 1.0  # The running statistics then are the last batch's own.

    def gather(self, loader: Iterable[Any]) -> None:
        """Run the batches. The model must be in training mode, and anything in it may change."""
        for layer in self._frozen:
            layer.eval()
        for tally in self._tallies:
            tally.start()
        try:
            for batch in loader if any(tally.is_open for tally in self._tallies) else ():
                self._forward(self._model, batch) if self._forward else self._model(
                    _input_of(batch).to(self._device)
                )
        finally:
            self._counted = [tally for tally in self._tallies if tally.is_open]
            for tally in self._counted:
                tally.stop()

    def settle(self, groups: "Sequence[dist.ProcessGroup]" = ()) -> None:
        for tally in self._counted:
            tally.add_up()
            if groups:
                tally.add_other_ranks(groups)
        if self._counted and not any(tally.batches for tally in self._counted):
            raise ValueError(
                "no batch reached a batch-norm layer: the loader is empty, or is an iterator that is used up"
            )

    def wrote_only_results(self) -> bool:
        """Whether `gather` is known to have changed nothing that `write` will not set."""
        return self._is_tame and all(tally.batches for tally in self._counted)

    def cleared(self) -> set[int]:
        """The ids of the tensors that `gather` will clear."""
        layers = (tally.layer for tally in self._tallies if tally.layer.training)
        return {id(buffer) for layer in layers for buffer in (layer.running_mean, layer.running_var)}

    def results(self) -> set[int]:
        """The ids of the tensors that `write` will set."""
        layers = (tally.layer for tally in self._counted if tally.batches)
        return {id(buffer) for layer in layers for buffer in (layer.running_mean, layer.running_var)}

    def write(self) -> list[Tensor]:
        """Return the buffers that were set. A layer that no batch reached keeps what it had."""
        with _compat.inference_mode(True):
            written = [tensor for tally in self._counted if tally.batches for tensor in tally.write()]
            mark_written(*written)
        return written


def _groups_of(model: nn.Module) -> "list[dist.ProcessGroup]":
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return [module.process_group]
    if sharded := modules.sharded_modules(model):
        if not hasattr(type(sharded[0]), "reshard"):
            return [sharded[0].process_group]
        modules.reshard(model)
        mesh = next(param.device_mesh for param in model.parameters() if hasattr(param, "device_mesh"))
        return groups_of(mesh)
    return []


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

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self._sums = layer.running_mean.new_zeros((2, layer.num_features), dtype=torch.float64)
        self._waiting: list[Tensor] = []
        self._shares: tuple[list[int], Tensor] = [], self._sums.new_zeros(0)
        self._sizes: list[int] = []
        self._examples = self.batches = 0
        self.is_open = False
        self._forward: Any = None
        self._replaced: dict[str, Any] = {}

    def start(self) -> None:
        self._examples = self.batches = 0
        self._waiting, self._sizes = [], []
        if self.layer.training:  # A model's own train() may keep it frozen.
            # A forward hook would do, but it sends each call of the layer down PyTorch's slow path.
            own, self._forward = vars(self.layer), self.layer.forward
            self._replaced = {"forward": own["forward"]} if "forward" in own else {}
            self.is_open = True
            own["forward"] = self._listen
            self._sums.zero_()
            self.layer.running_mean.zero_()  # A momentum of 1 would not clear a NaN.
            self.layer.running_var.zero_()

    def stop(self) -> None:
        if self.is_open:
            vars(self.layer).pop("forward", None)
            vars(self.layer).update(self._replaced)
            self.is_open = False

    def _listen(self, *args: Any, **kwargs: Any) -> Any:
        output = self._forward(*args, **kwargs)
        if size := output.shape[0]:
            buffers = _compat.own_buffers(self.layer)
            self._waiting.append(torch.cat((buffers["running_mean"], buffers["running_var"])))
            self._sizes.append(size)
            self._examples += size
            self.batches += 1
            if len(self._sizes) == 64:
                self.add_up()
        return output

    def add_up(self) -> None:
        """On a small model, adding each batch by itself would take a fifth as long as the batch."""
        if self._sizes:
            rows = torch.stack(self._waiting).double()
            if self._sizes != self._shares[0]:
                self._shares = self._sizes, torch.tensor(self._sizes, device="cpu").to(rows)
            self._sums.view(-1).addmv_(rows.T, self._shares[1])
            self._waiting, self._sizes = [], []

    def add_other_ranks(self, groups: "Sequence[dist.ProcessGroup]") -> None:
        both = torch.cat([self._sums.flatten(), self._sums.new_tensor([self._examples, self.batches])])
        all_reduce(both, groups)
        self._sums.copy_(both[:-2].view(2, -1))
        self._examples, self.batches = (int(count) for count in both[-2:])

    def write(self) -> tuple[Tensor, ...]:
        layer, (mean, variance) = self.layer, torch.unbind(self._sums / self._examples)
        return (
            layer.running_mean.copy_(mean),
            layer.running_var.copy_(variance),
            layer.num_batches_tracked.fill_(self.batches),
        )
