"""Weight averaging during training."""

from thalweg._model.batch_norm import update_bn
from thalweg.averaging._average import Average
from thalweg.averaging._kinds import EMA, SWA
from thalweg.averaging._sawtooth import SawtoothLR

__all__ = ["EMA", "SWA", "Average", "SawtoothLR", "update_bn"]
