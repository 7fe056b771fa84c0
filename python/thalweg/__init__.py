"""Fused optimizers, weight averaging and loss landscapes for PyTorch."""

import torch  # noqa: F401  Loaded before the extension, so that both use PyTorch's OpenMP runtime.

from thalweg import _core, checkpoints, optim, plot
from thalweg.averaging import EMA, SWA, SawtoothLR, update_bn
from thalweg.optim import step_in_backward
from thalweg.plane import Line, Plane, Surface

__version__ = _core.version()
__all__ = [
    "EMA",
    "SWA",
    "Line",
    "Plane",
    "SawtoothLR",
    "Surface",
    "checkpoints",
    "optim",
    "plot",
    "step_in_backward",
    "update_bn",
]
