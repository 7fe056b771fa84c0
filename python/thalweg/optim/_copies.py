"""Copies loaded state late, so that resuming never holds it twice.

The optimizer shares the caller's tensors until any optimizer next steps or saves. By then the caller has
usually dropped the checkpoint, so each tensor is freed as soon as it has been copied.
"""

import functools
import weakref

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from thalweg import _core
from thalweg._compat import not_compiled
from thalweg._engine.pinned import wait_for_gpus
from thalweg._engine.tensors import is_capturing

_TRIM_BYTES = 16 << 20
_shared: weakref.WeakKeyDictionary[torch.optim.Optimizer, list[tuple[Tensor, str, int]]] = (
    weakref.WeakKeyDictionary()
)


def copy_later(optimizer: torch.optim.Optimizer, places: list[tuple[Tensor, str]]) -> None:
    """Take the parameter and the key of each tensor of state that is still the caller's."""
    _settle_before_every_step()
    _shared.setdefault(optimizer, []).extend(
        (param, key, id(optimizer.state[param][key])) for param, key in places
    )


@not_compiled
def settle() -> None:
    while _shared:
        (optimizer, places), freed = _shared.popitem(), 0
        with torch.inference_mode(mode=False):
            for param, key, identity in places:
                state = optimizer.state.get(param, {})
                # A captured copy would be made again on every replay.
                if id(state.get(key)) == identity and not is_capturing(param):
                    if param.is_cuda and not state[key].is_cuda:
                        wait_for_gpus()
                    state[key] = state[key].detach().clone()
                    if (freed := freed + state[key].nbytes) > _TRIM_BYTES:
                        _core.trim_heap()
                        freed = 0


@functools.cache
def _settle_before_every_step() -> None:
    """The tensors may be the live state of any other optimizer."""
    register_optimizer_step_pre_hook(lambda *_: settle())
