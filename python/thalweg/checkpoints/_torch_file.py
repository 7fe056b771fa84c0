"""Files written by `torch.save`. No code in them runs."""

import pickle
from pathlib import Path

import torch

from thalweg.checkpoints._checkpoint import Checkpoint, CheckpointError
from thalweg.checkpoints._state_dict import read_state


def read_torch_file(path: Path, key: str | None, *, zipped: bool) -> Checkpoint:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{path}: cannot be read without running code from it") from error
    except Exception as error:
        raise CheckpointError(f"{path}: is cut short or damaged") from error
    return read_state(state, str(path), key)
