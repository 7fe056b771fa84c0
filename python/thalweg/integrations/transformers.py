"""Weight averaging and fused gradient clipping under Hugging Face's `Trainer` and its subclasses."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from thalweg._compat import is_under_fsdp1
from thalweg._engine.tensors import is_sharded, working_dtype
from thalweg._model.modules import saved_buffers
from thalweg.averaging import Average
from thalweg.integrations._model import AsLeft, evaluating
from thalweg.integrations._step import check_in_backward, clip_in_step, ours
from thalweg.optim import AdamWScheduleFree

__all__ = ["attach"]

# One level up, the Trainer would resume an adapter's folder as a second adapter.
_MODEL = "average/model"

# A callback can neither wrap an evaluation nor see where a run resumes from, so these are overridden.
_PRIVATE = (
    "_clip_grad_norm",
    "_get_grad_norm",
    "_get_output_dir",
    "_load_best_model",
    "_load_optimizer_and_scheduler",
    "_save_checkpoint",
)


def attach(trainer: transformers.Trainer, *averages: Average, start_on_resume: bool = False) -> None:
    """Make a `Trainer` evaluate, save and resume a weight average, and clip inside Thalweg's step.

    `evaluate`, `predict`, `save_model` and `push_to_hub` then use the average. Each checkpoint keeps the live
    weights as before, and gains the average's state in `average/` and the averaged model in `average/model/`.

    With a Thalweg optimizer, `TrainingArguments.max_grad_norm` is applied inside the fused step, and the
    logged `grad_norm` comes from there. With `AdamWScheduleFree`, the optimizer's own average is used.

    Args:
        trainer: Any `Trainer`, before `train()`.
        *averages: An `EMA` or `SWA` of the trainer's model, or none. It follows the trainer's optimizer. If
            there are more, the first is evaluated, and the others are saved in `average-2/` and so on.
        start_on_resume: Start afresh if the checkpoint to resume from has no average. By default that
            is an error.

    Example:
        >>> import transformers
        >>> from thalweg.integrations.transformers import attach
        >>> model = torch.nn.Linear(4, 2)
        >>> trainer = transformers.Trainer(model, transformers.TrainingArguments("run"))
        >>> attach(trainer, thalweg.EMA(model, decay=0.999))
    """
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"trainer is a {type(trainer).__name__}; it must be a transformers.Trainer")
    if isinstance(trainer, _Attached):
        raise ValueError("this trainer is attached already; give all of its averages in one call")
    if lacking := [name for name in _PRIVATE if not hasattr(trainer, name)]:
        raise RuntimeError(
            f"the Trainer of transformers {transformers.__version__} has no {lacking[0]}; "
            "Thalweg is tested with 5.27"
        )
    if trainer.is_deepspeed_enabled:
        raise ValueError("DeepSpeed steps its own copy of the weights, which Thalweg cannot clip or average")
    for average in averages:
        if not isinstance(average, Average):
            raise TypeError(
                f"an average is a {type(average).__name__}; it must be a thalweg.EMA or thalweg.SWA"
            )
        if trainer.model_init is not None:
            raise ValueError("with model_init each run has a new model, which the average would not follow")
    attached: Any = trainer
    attached.__class__ = type(type(trainer).__name__, (_Attached, type(trainer)), {})
    attached._thalweg = _Run(trainer, averages, start_on_resume)
    trainer.add_callback(attached._thalweg)


class _Run(transformers.TrainerCallback):
    def __init__(self, trainer: Any, averages: tuple[Average, ...], start_on_resume: bool) -> None:
        self._trainer, self._start_on_resume = trainer, start_on_resume
        self.averages = averages
        self.saves_live_weights = self.holds_best = False
        self._left: AsLeft | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, self._left, self.holds_best = self._trainer, None, False
        if self.averages and self.schedule_free() is not None:
            raise ValueError(
                "AdamWScheduleFree keeps an average of its own: call attach(trainer) with no other"
            )
        if self.averages and any(map(is_under_fsdp1, trainer.model.parameters())):
            raise ValueError("the Trainer's FSDP1 wraps the model after the average is made: use FSDP2")
        if (optimizer := ours(trainer.optimizer)) is not None:
            settings = {
                "the Trainer's gradient clipping: pass max_grad_norm=0": args.max_grad_norm > 0,
                "gradient accumulation: pass gradient_accumulation_steps=1": args.gradient_accumulation_steps
                > 1,
                "fp16=True, whose GradScaler must see every gradient: pass bf16=True": args.fp16,
            }
            check_in_backward(optimizer, settings)
            clip_in_step(optimizer, max(args.max_grad_norm, 0), measure=True)
        for average in self.averages:
            average._follow(trainer.optimizer)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._left = AsLeft(self._trainer.model)

    def _wants_average(self) -> bool:
        if self.holds_best:
            return False
        if self._left is None or self._left.holds_for(self._trainer.model):
            return True
        warnings.warn(
            "the model has changed since training ended, so it is used as it is, and not the average",
            stacklevel=2,
        )
        return False

    def schedule_free(self) -> AdamWScheduleFree | None:
        optimizer = ours(self._trainer.optimizer)
        return optimizer if isinstance(optimizer, AdamWScheduleFree) else None

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside, the model holds the average, once there is one."""
        with contextlib.ExitStack() as undo:
            for average in self.averages[:1]:
                if average.samples and not average._is_applied and self._wants_average():
                    undo.enter_context(evaluating(average))
            if (optimizer := self.schedule_free()) is not None and optimizer.param_groups[0]["train_mode"]:
                undo.callback(optimizer.train)
                optimizer.eval()
            yield

    def _folders(self, checkpoint: str | Path) -> Iterator[tuple[Average, Path]]:
        for number, average in enumerate(self.averages, start=1):
            yield average, Path(checkpoint, "average" if number == 1 else f"average-{number}")

    def save(self, checkpoint: Path) -> None:
        args = self._trainer.args
        if self.averages or self.schedule_free() is not None:
            self._trainer.save_model(str(checkpoint / _MODEL), _internal_call=True)
        for average, folder in self._folders(checkpoint):
            if _is_sharded(average) or args.should_save:
                with _quietly():
                    save(average.state_dict(), checkpoint_id=folder, no_dist=not _is_sharded(average))

    def load(self, checkpoint: str) -> None:
        for average, folder in self._folders(checkpoint):
            if (folder / ".metadata").is_file():
                state = _room_for(average, folder)
                with _quietly():
                    load(state, checkpoint_id=folder, no_dist=not _is_sharded(average))
                average.load_state_dict(state)
            elif self._start_on_resume:
                average._sampling.counts.zero_()
            else:
                raise ValueError(
                    f"{folder} holds no average to resume. "
                    "To start one now, pass start_on_resume=True to attach()"
                )


def _is_sharded(average: Average) -> bool:
    return any(map(is_sharded, average._tracked.refresh().values()))


def _quietly() -> contextlib.AbstractContextManager[object]:
    """PyTorch warns of each distributed checkpoint that one process writes."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def _room_for(average: Average, folder: Path) -> dict[str, Any]:
    """A state dict with just the keys that were saved, whatever is frozen now."""
    stored = FileSystemReader(folder).read_metadata().state_dict_metadata
    tracked, state = average._tracked, average.state_dict()
    state["weights"] = {
        name: state["weights"][name]
        if name in state["weights"]
        else tensor.detach().to(working_dtype(tensor.dtype), copy=True)
        for name, tensor in tracked.tensors.items()
        if f"weights.{name}" in stored
    }
    state["counts"], state["sigma_rel"] = state["counts"].clone(), None
    buffers = saved_buffers(average._model).items()
    state["statistics"] = {
        "samples": 0,
        "buffers": {name: one.clone() for name, one in buffers if f"statistics.buffers.{name}" in stored},
    }
    for key, probe in (("sigma_rel", "sigma_rel"), ("statistics", "statistics.samples")):
        if probe not in stored:
            del state[key]
    return state


class _Attached(transformers.Trainer):
    """Goes before the trainer's own class."""

    _thalweg: _Run

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._thalweg.averaged():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._thalweg.averaged():
            return super().predict(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with contextlib.nullcontext() if self._thalweg.saves_live_weights else self._thalweg.averaged():
            super().save_model(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "grad_norm" in logs and (optimizer := ours(self.optimizer)) is not None:
            overflowed = self.accelerator.optimizer_step_was_skipped
            logs["grad_norm"] = math.inf if overflowed else float(optimizer.grad_norm)
        super().log(logs, *args, **kwargs)

    def _clip_grad_norm(self, model: Any) -> Any:
        own: Any = super()
        return own._clip_grad_norm(model) if ours(self.optimizer) is None else None

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        """The step has yet to measure it, so `log` fills it in."""
        own: Any = super()
        return own._get_grad_norm(*args, **kwargs) if ours(self.optimizer) is None else math.nan

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # The average goes first, so that it is there before older checkpoints are deleted.
        self._thalweg.save(Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}"))
        self._thalweg.saves_live_weights = True
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self._thalweg.saves_live_weights = False

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        ours(self.optimizer)
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self._thalweg.load(checkpoint)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        assert best is not None
        if (optimizer := self._thalweg.schedule_free()) is not None:
            optimizer.eval()  # Weights that are loaded now become its average.
        if Path(best, _MODEL).is_dir():
            self.state.best_model_checkpoint = str(Path(best, _MODEL))
        try:
            super()._load_best_model()
        finally:
            self.state.best_model_checkpoint = best
        self._thalweg.holds_best = True
