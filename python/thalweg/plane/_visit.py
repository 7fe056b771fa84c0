"""Moves a user's model from point to point of a sweep."""

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from thalweg import _compat
from thalweg._engine.tensors import mark_written, realign
from thalweg._interrupts import Undo
from thalweg._model import modules
from thalweg._model.batch_norm import Forward, Recalibration, batch_norm_layers
from thalweg._model.roles import Role
from thalweg._model.swap import Copies, WeightSwap
from thalweg.checkpoints.formats.names import is_dropped_on_loading, rename_like
from thalweg.checkpoints.formats.settings import LORA_SCALE
from thalweg.plane._anchors import Anchors
from thalweg.plane._weights import named_tensors


def layers_to_recalibrate(model: nn.Module, anchors: Anchors, recompute: bool | None) -> list[Any]:
    """By default, all batch-norm layers but the frozen ones.

    Those have the same statistics in every anchor.
    """
    layers = batch_norm_layers(model)
    if recompute is not None or not layers:
        return layers if recompute else []
    targets = _targets(model, anchors)
    same = {id(targets[name]) for name in targets.keys() & anchors.roles.keys() - anchors.varying}
    return [layer for layer in layers if not {id(layer.running_mean), id(layer.running_var)} <= same]


class Visitor:
    def __init__(
        self, model: nn.Module, anchors: Anchors, swap: WeightSwap, recalibration: Recalibration | None
    ) -> None:
        self._anchors, self._swap, self._recalibration = anchors, swap, recalibration
        self._targets = _targets(model, anchors)
        distinct = {
            id(target): name
            for name, target in sorted(self._targets.items())
            if name in anchors.varying
            and (
                anchors.moves_buffers
                or isinstance(target, nn.Parameter)
                or anchors.roles[name] is not Role.weight
            )
        }
        self._varying = [
            (
                name,
                [state[name].to(self._targets[name].device) for state in anchors.states],
                self._targets[name],
            )
            for name in distinct.values()
        ]
        self._written = [target for *_, target in self._varying]
        for target in self._written:
            realign(target)
        swap.to_training()
        self._load(anchors.states[0])
        fixed = [param for param in model.parameters() if id(param) not in distinct]
        self._frozen = Copies(fixed, via_cpu=True)
        self._restless = Copies(buffer for buffer in model.buffers() if id(buffer) not in distinct)
        self._checks_left = 5
        self._is_off_the_plane = self._moves_frozen = False

    def visit(
        self, stop: Mapping[str, Tensor] | Sequence[float], batches: Iterable[Any], reseed: Callable[[], None]
    ) -> None:
        """Put in some weights, or the point with these coefficients. It ends in evaluation mode."""
        self._swap.to_training()
        self._write(stop, but=() if self._recalibration is None else self._recalibration.cleared())
        reseed()
        if self._recalibration is not None:
            self._recalibration.gather(batches)
            self._recalibration.settle()
            if not self._recalibration.wrote_only_results():
                self._write(stop, but=self._recalibration.results())
            self._recalibration.write()
        self._swap.modes.switch(training=False)

    def _write(self, stop: Mapping[str, Tensor] | Sequence[float], but: Container[int] = ()) -> None:
        self._swap.buffers.put_back()
        self._restless.put_back()
        # A frozen base is large, so it is put back only if the first passes moved it, or other weights
        # replaced it.
        if self._checks_left > 0 and not self._is_off_the_plane:
            self._checks_left -= 1
            self._moves_frozen = self._moves_frozen or bool(self._frozen.changed())
        if self._moves_frozen or self._is_off_the_plane or self._frozen.were_written():
            self._frozen.put_back()
        self._is_off_the_plane = isinstance(stop, Mapping)
        if isinstance(stop, Mapping):
            self._load(stop)
            return
        with _compat.inference_mode(True):
            for name, inputs, target in self._varying:
                if id(target) not in but:
                    self._anchors.mix(name, inputs, stop, target)
        mark_written(*self._written)

    def _load(self, state: Mapping[str, Tensor]) -> None:
        for name in state.keys() & self._targets.keys():
            modules.assign(self._targets[name], state[name])


def visitor(
    model: nn.Module, anchors: Anchors, layers: Sequence[Any], forward: Forward | None, undo: Undo
) -> Visitor:
    """Until `undo`, the model has no gradients. The batch-norm `layers` are recomputed at every point."""
    targets = _targets(model, anchors)
    anchors.check_buffers(
        [name for name in anchors.vector if not isinstance(targets.get(name), nn.Parameter | None)]
    )
    swap = WeightSwap(model, model.parameters(), undo, via_cpu=True)
    swap.switch_autograd_off()
    undo += [functools.partial(setattr, param, "grad", param.grad) for param in model.parameters()]
    model.zero_grad()
    for layer in model.modules():
        if type(layer) is nn.SyncBatchNorm:  # Other ranks are at other points, or are not here at all.
            undo.append(functools.partial(vars(layer).pop, "forward", None))
            vars(layer)["forward"] = super(nn.SyncBatchNorm, layer).forward
    recalibration = Recalibration(model, layers, forward) if layers else None
    if recalibration is not None:
        recalibration.attach(undo)
    return Visitor(model, anchors, swap, recalibration)


def _as_saved(model: Any, tensors: dict[str, Tensor], saved: dict[str, Any], label: str) -> dict[str, Tensor]:
    """Check that a peft model's active adapter has the saved one's scale, and name it as the default."""
    active = getattr(model, "active_adapter", None)
    if not isinstance(active, str):
        return tensors
    for key in LORA_SCALE:
        if ((live := getattr(model.peft_config[active], key, None)) or None) != (saved.get(key) or None):
            raise ValueError(f"{key} is {live!r} in the model's adapter, but {saved.get(key)!r} in {label}")
    swap = {active: "default", "default": active}
    return {
        ".".join(swap.get(part, part) if i > 2 else part for i, part in enumerate(name.split("."))): tensor
        for name, tensor in tensors.items()
    }


def _targets(model: nn.Module, anchors: Anchors) -> dict[str, Tensor]:
    """The model's tensor for each name of the anchors. They may lack its buffers and frozen parameters."""
    return targets_of(model, anchors.states[0], anchors.labels[0], anchors.adapter_config)


def targets_of(
    model: nn.Module, first: Mapping[str, Tensor], label: str, adapter: dict[str, Any]
) -> dict[str, Tensor]:
    tensors = named_tensors(model)
    if adapter:
        tensors = _as_saved(model, tensors, adapter, label)
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    targets = {}
    for name, in_model in rename_like(first, tensors).items():
        if in_model not in tensors:
            if is_dropped_on_loading(name):
                continue
            raise ValueError(f"the model has no tensor {name!r}, which {label} has")
        target = targets[name] = tensors[in_model]
        if target.shape != first[name].shape:
            shapes = f"{list(target.shape)} in the model, but {list(first[name].shape)} in {label}"
            raise ValueError(f"tensor {name!r} has shape {shapes}")
        if id(target) not in own or target.is_meta:
            raise ValueError(f"the model's {name!r} is a copy or is on the meta device, so it cannot be set")
    covered = {id(tensor) for tensor in targets.values()}
    for name, tensor in tensors.items():
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad and id(tensor) not in covered:
            raise ValueError(f"{label} lacks the model's parameter {name!r}; to keep the model's, freeze it")
    return targets
