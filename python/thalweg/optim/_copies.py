"""Copies loaded state late, and only if it must, so that resuming never holds it twice.

The optimizer shares the caller's tensors until any optimizer next steps or saves. By then the caller has
usually dropped the checkpoint, and they are simply kept. The rest are copied one at a time.
"""

import functools
import weakref
from pathlib import Path

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from thalweg._engine.tensors import local, not_compiled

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
        optimizer, places = _shared.popitem()
        mapped = _mapped_files()
        for param, key, identity in places:
            entry = optimizer.state.get(param, {})
            # A captured copy would be made again on every replay.
            if id(entry.get(key)) == identity and not (
                param.is_cuda and torch.cuda.is_current_stream_capturing()
            ):
                with torch.inference_mode(mode=False):
                    entry[key] = entry[key].detach()  # This lets go of the caller's tensor.
                    if not _is_ours_alone(local(entry[key]), mapped):
                        entry[key] = entry[key].clone()


def _mapped_files() -> list[range]:
    """`torch.load(mmap=True)` leaves no mark on a tensor, and its file may well be saved over."""
    rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    return [range(*(int(end, 16) for end in row[0].split(b"-"))) for row in rows if row[4] != b"0"]


def _is_ours_alone(tensor: Tensor, mapped: list[range]) -> bool:
    if tensor.layout != torch.strided or type(tensor) is not Tensor or tensor.is_inference():
        return False
    storage = tensor.untyped_storage()
    if torch._C._storage_Use_Count(storage._cdata) > 2 or storage.nbytes() != tensor.nbytes:
        return False  # The two uses are this tensor and `storage`.
    address = storage.data_ptr()
    return tensor.is_contiguous() and (storage.resizable() or not any(address in file for file in mapped))


@functools.cache
def _settle_before_every_step() -> None:
    """The tensors may be the live state of any other optimizer."""
    register_optimizer_step_pre_hook(lambda *_: settle())
