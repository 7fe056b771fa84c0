"""Callbacks that keep an average in the checkpoints of Hugging Face's Trainer and of Lightning."""

from pathlib import Path
from typing import Any

import lightning
import torch
import transformers

import thalweg
from thalweg.averaging import Average


class SaveAverage(transformers.TrainerCallback):
    """Saves an average in each checkpoint's folder. To resume, name the folder that `train` is given."""

    def __init__(self, average: Average, resume_from: str | None = None) -> None:
        self.average = average
        if resume_from is not None:
            average.load_state_dict(torch.load(Path(resume_from, "average.pt"), weights_only=True))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save:
            torch.save(
                self.average.state_dict(), Path(args.output_dir, f"checkpoint-{state.global_step}/average.pt")
            )


class KeepAverage(lightning.Callback):
    """Keeps an EMA of the module, as `average`, and stores it in Lightning's checkpoints."""

    average: thalweg.EMA

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self._saved: dict[str, Any] | None = None

    def on_train_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self.average = thalweg.EMA(pl_module, trainer.optimizers[0], self._decay)
        if self._saved is not None:
            self.average.load_state_dict(self._saved)
            self._saved = None

    def state_dict(self) -> dict[str, Any]:
        return self.average.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict  # Lightning calls this before there is an optimizer to follow.
