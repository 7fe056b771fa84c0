"""Reading checkpoint files, and averaging them. Only the names in `__all__` are for users."""

from thalweg.checkpoints._average import average_checkpoints
from thalweg.checkpoints._average import write_average as write_average
from thalweg.checkpoints._greedy import Score as Score
from thalweg.checkpoints._match import match_checkpoints
from thalweg.checkpoints._output import is_torch_file as is_torch_file
from thalweg.checkpoints._recipe import Recipe as Recipe
from thalweg.checkpoints._recipe import make_recipe as make_recipe
from thalweg.checkpoints._recipe import oldest_first as oldest_first
from thalweg.checkpoints._recipe import runs_in as runs_in
from thalweg.checkpoints._report import AverageSummary
from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError, Entry
from thalweg.checkpoints.formats.names import natural_order, plain_names
from thalweg.checkpoints.formats.open import open_checkpoint
from thalweg.checkpoints.formats.state_dict import wrap_state_dict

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
