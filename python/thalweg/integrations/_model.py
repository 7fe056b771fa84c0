"""Keeps a trainer's use of the average from undoing what the user does to the model."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from thalweg._engine.tensors import local
from thalweg._model import modules
from thalweg._model.modules import saved_buffers
from thalweg._model.roles import same_bits
from thalweg.averaging import Average
from thalweg.averaging._frozen import Frozen


class AsLeft:
    """Notices if a model's weights are loaded, edited or replaced after training."""

    def __init__(self, model: nn.Module) -> None:
        modules.reshard(model)
        self._params = [Frozen(param) for param in model.parameters()]
        self._has_changed = False

    def holds_for(self, model: nn.Module) -> bool:
        modules.reshard(model)
        self._has_changed = (
            self._has_changed
            or [id(one.param) for one in self._params] != list(map(id, model.parameters()))
            or any(one.has_moved(closely=True) for one in self._params)
        )
        return not self._has_changed


@contextlib.contextmanager
def evaluating(average: Average) -> Iterator[None]:
    """Like `applied()`, but a buffer that the user's code sets, such as a calibrated threshold, stays set."""
    model = average._model
    with average.applied():
        before = {
            name: one.clone() for name, one in saved_buffers(model).items() if one.layout == torch.strided
        }
        yield
        written = {
            name: one.clone()
            for name, one in saved_buffers(model).items()
            if name in before and name not in average._statistics.buffers
            if one.shape == before[name].shape and not same_bits(local(one), local(before[name]))
        }
    buffers, averaged = saved_buffers(model), average.state_dict()["weights"] if written else {}
    for name, value in written.items():
        for target in (buffers[name], *([averaged[name]] if name in averaged else [])):
            modules.assign(target, local(value))
