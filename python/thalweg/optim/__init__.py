"""Fused drop-in replacements for the optimizers of `torch.optim`, and a few that it lacks.

Any other name, such as `lr_scheduler` or `LBFGS`, is PyTorch's own, so `from thalweg import optim` can
replace `from torch import optim`.
"""

import sys
from typing import Any

import torch

from thalweg.optim import _base, _options
from thalweg.optim._adafactor import Adafactor
from thalweg.optim._adagrad import Adadelta, Adagrad, RMSprop
from thalweg.optim._adam import Adam, Adamax, AdamW, NAdam, RAdam
from thalweg.optim._ademamix import AdEMAMix
from thalweg.optim._checkpoint import for_stock as for_stock
from thalweg.optim._custom import Custom
from thalweg.optim._foreign import torchao_files_allowed as torchao_files_allowed
from thalweg.optim._in_backward import step_in_backward as step_in_backward
from thalweg.optim._lion import Lion
from thalweg.optim._muon import Muon
from thalweg.optim._muon_groups import muon_groups
from thalweg.optim._nag import NAG
from thalweg.optim._nor_muon import NorMuon
from thalweg.optim._presets import (
    Adam8bit,
    AdamW8bit,
    AdEMAMix8bit,
    Lion8bit,
    PagedAdam8bit,
    PagedAdamW8bit,
    PagedAdEMAMix8bit,
    PagedLion8bit,
)
from thalweg.optim._prodigy import Prodigy
from thalweg.optim._schedule_free import AdamWScheduleFree
from thalweg.optim._sgd import SGD

__all__ = [
    "NAG",
    "SGD",
    "AdEMAMix",
    "AdEMAMix8bit",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adam8bit",
    "AdamW",
    "AdamW8bit",
    "AdamWScheduleFree",
    "Adamax",
    "Custom",
    "Lion",
    "Lion8bit",
    "Muon",
    "NAdam",
    "NorMuon",
    "PagedAdEMAMix8bit",
    "PagedAdam8bit",
    "PagedAdamW8bit",
    "PagedLion8bit",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "muon_groups",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # Pickles then name the public module.

for _public in (_base.Optimizer, *(globals()[_name] for _name in __all__)):
    if isinstance(_public, type) and issubclass(_public, _base.Optimizer):
        _options.add_shared_arguments(_public, _public._fixed_options)

for _name in ("lr_scheduler", "swa_utils"):
    sys.modules[f"{__name__}.{_name}"] = getattr(torch.optim, _name)  # For `from thalweg.optim.NAME import`.


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(torch.optim, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.optim, name)
