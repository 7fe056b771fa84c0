"""Callbacks that keep an average in the checkpoints of Hugging Face's Trainer and of Lightning."""

from pathlib import Path
from typing import Any

import lightning
import transformers
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

import thalweg
from thalweg.averaging import Average


class SaveAverage(transformers.TrainerCallback):
    """Saves an average in each checkpoint's folder. To resume, name the folder that `train` is given."""

    def __init__(self, average: Average, resume_from: str | None = None) -> None:
        self.average = average
        if resume_from is not None:
            state = average.state_dict()
            load(state, checkpoint_id=Path(resume_from, "average"))
            average.load_state_dict(state)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}", "average")
        save(self.average.state_dict(), checkpoint_id=folder)  # Right for one rank, replicas and shards.


class KeepAverage(lightning.Callback):
    """Keeps an EMA of the module, as `average`, and stores it in Lightning's checkpoints."""

    def __init__(self, decay: float) -> None:
        self.average: thalweg.EMA | None = None
        self._decay = decay
        self._saved: dict[str, Any] = {}

    def on_train_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        saved = self.state_dict()["average"]  # From a checkpoint, or from an earlier fit.
        self.average, self._saved = thalweg.EMA(pl_module, trainer.optimizers[0], self._decay), {}
        if saved:
            self.average.load_state_dict(saved)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._saved if self.average is None else self.average.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Lightning calls this before there is an optimizer to follow.
        self.average, self._saved = None, state_dict["average"]
