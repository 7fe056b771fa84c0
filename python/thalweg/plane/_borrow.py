"""Puts other weights into a user's model, and its own back afterwards."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from thalweg._engine import modules
from thalweg._engine.sums import Combiner
from thalweg.plane._anchors import Anchors
from thalweg.plane._weights import named_tensors


class Borrowed:
    def __init__(self, model: nn.Module, anchors: Anchors) -> None:
        self._targets = _targets(model, anchors)
        self._combiner = Combiner()
        distinct = {id(self._targets[name]): name for name in sorted(anchors.moving) if name in self._targets}
        self._moving = [
            (self._targets[name], [state[name].to(self._targets[name].device) for state in anchors.states])
            for name in distinct.values()
        ]
        self._fixed = {
            name: anchors.states[0][name]
            for name, tensor in self._targets.items()
            if id(tensor) not in distinct
        }
        self._holds_fixed = False

    def move_to(self, coefficients: Sequence[float]) -> None:
        if not self._holds_fixed:
            self.load(self._fixed)
            self._holds_fixed = True
        for target, inputs in self._moving:
            self._combiner.combine(inputs, coefficients, target)

    def load(self, state: Mapping[str, Tensor]) -> None:
        self._holds_fixed = False
        for name in state.keys() & self._targets.keys():
            modules.assign(self._targets[name], state[name])


@contextlib.contextmanager
def borrowing(model: nn.Module, anchors: Anchors) -> Iterator[Borrowed]:
    """Inside, the model is in evaluation mode and has no gradients."""
    borrowed = Borrowed(model, anchors)
    with contextlib.ExitStack() as undo, torch.no_grad():
        for param in model.parameters():
            undo.callback(setattr, param, "grad", param.grad)
        undo.enter_context(modules.restoring(model, model.parameters(), via_cpu=True))
        for layer in model.modules():
            if type(layer) is nn.SyncBatchNorm:  # Other ranks are at other points, or are not here at all.
                vars(layer)["forward"] = super(nn.SyncBatchNorm, layer).forward
                undo.callback(delattr, layer, "forward")
        model.eval().zero_grad()
        yield borrowed


def _targets(model: nn.Module, anchors: Anchors) -> dict[str, Tensor]:
    """The model's tensor for each name of the anchors. They may lack its buffers and frozen parameters."""
    tensors, first, label = named_tensors(model), anchors.states[0], anchors.labels[0]
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    for name, tensor in first.items():
        if name not in tensors:
            raise ValueError(f"the model has no tensor {name!r}, which {label} has")
        if tensors[name].shape != tensor.shape:
            shapes = f"{list(tensors[name].shape)} in the model, but {list(tensor.shape)} in {label}"
            raise ValueError(f"tensor {name!r} has shape {shapes}")
        if id(tensors[name]) not in own or tensors[name].is_meta:
            raise ValueError(f"the model's {name!r} is a copy or is on the meta device, so it cannot be set")
    targets = {name: tensors[name] for name in first}
    covered = {id(tensor) for tensor in targets.values()}
    for name, tensor in tensors.items():
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad and id(tensor) not in covered:
            raise ValueError(f"{label} lacks the model's parameter {name!r}; to keep the model's, freeze it")
    return targets
