"""Reading checkpoint files, and averaging them."""

from thalweg.checkpoints._average import AverageSummary, average_checkpoints
from thalweg.checkpoints._checkpoint import Checkpoint, CheckpointError, Entry
from thalweg.checkpoints._match import match_checkpoints
from thalweg.checkpoints._names import natural_order, plain_names
from thalweg.checkpoints._open import open_checkpoint
from thalweg.checkpoints._state_dict import wrap_state_dict

__all__ = [
    "AverageSummary",
    "Checkpoint",
    "CheckpointError",
    "Entry",
    "average_checkpoints",
    "match_checkpoints",
    "natural_order",
    "open_checkpoint",
    "plain_names",
    "wrap_state_dict",
]
