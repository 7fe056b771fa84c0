"""Weight averaging and fused gradient clipping under Hugging Face's `Trainer` and its subclasses."""

import contextlib
import copy
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from thalweg._compat import TRAINER_METHODS, WITHOUT_PUSH, is_under_fsdp1
from thalweg._engine.tensors import is_sharded, working_dtype
from thalweg._model.modules import named_tensors
from thalweg._model.wrappers import real_optimizer
from thalweg.averaging import Average
from thalweg.integrations._optimizers import Builder
from thalweg.integrations._run import Run
from thalweg.integrations._step import check_in_backward, clip_in_step, learn_names, ours
from thalweg.optim import AdamWScheduleFree, torchao_files_allowed

__all__ = ["attach"]

# One level up, the Trainer would resume an adapter's folder as a second adapter.
_MODEL = "average/model"


def attach(
    trainer: transformers.Trainer,
    *averages: Average,
    optimizer: type[torch.optim.Optimizer] | Literal["auto"] | None = None,
    start_on_resume: bool = False,
    **options: Any,
) -> None:
    """Give a `Trainer` a Thalweg optimizer, and make it evaluate, save and resume a weight average.

    During training, `evaluate`, `predict`, `save_model` and `push_to_hub` use the average. Each checkpoint
    keeps the live weights, and gains the average's state in `average/` and the averaged model in
    `average/model/`. Once `train()` has ended, however it ends, the model holds the average.

    With a Thalweg optimizer, `TrainingArguments.max_grad_norm` is applied inside the fused step, and the
    logged `grad_norm` comes from there. With `AdamWScheduleFree`, the optimizer's own average is used.

    Args:
        trainer: Any `Trainer`, before `train()`.
        *averages: An `EMA` or `SWA` of the trainer's model, or none. It follows the trainer's optimizer. If
            there are more, the first is evaluated, and the others are saved in `average-2/` and so on.
        optimizer: "auto" takes ours for whatever `TrainingArguments.optim` names. Or give a class from
            `thalweg.optim`. It is built when the trainer would build its own, with the arguments' learning
            rate, betas, epsilon and weight decay. None leaves the trainer's optimizer as it is.
        start_on_resume: Start afresh if the checkpoint to resume from has no average. By default that
            is an error.
        **options: For that optimizer, such as `state_bits=8`. For `Muon`, also those of `muon_groups`.

    Example:
        >>> import transformers
        >>> from thalweg.integrations.transformers import attach
        >>> model = torch.nn.Linear(4, 2)
        >>> trainer = transformers.Trainer(model, transformers.TrainingArguments("run"))
        >>> attach(trainer, thalweg.EMA(model, decay=0.999), optimizer="auto")
    """
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"trainer is a {type(trainer).__name__}; it must be a transformers.Trainer")
    if any(isinstance(callback, _Attachment) for callback in trainer.callback_handler.callbacks):
        raise ValueError("this trainer is attached already; give all of its averages in one call")
    if lacking := [name for name in TRAINER_METHODS.values() if not hasattr(trainer, name)]:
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
    if optimizer is None and options:
        raise TypeError(
            f"{next(iter(options))} is an option of the optimizer: pass optimizer='auto' or a class too"
        )
    if optimizer is not None and (
        trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None
    ):
        raise ValueError(
            "this trainer has been given an optimizer already: leave out that one, or optimizer="
        )
    builder = None if optimizer is None else Builder(optimizer, options, trainer.args)
    trainer.add_callback(attachment := _Attachment(trainer, averages, builder, start_on_resume))
    trainer.callback_handler.callbacks.insert(0, _Ending(attachment.end))


class _Ending(transformers.TrainerCallback):
    """It comes first, so that other callbacks find the model as it will be saved."""

    def __init__(self, end: Callable[[], None]) -> None:
        self._end = end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._end()


class _Attachment(transformers.TrainerCallback):
    """Each `around_NAME` takes the place of a method of this one trainer, and is given the original."""

    def __init__(
        self, trainer: Any, averages: tuple[Average, ...], builder: Builder | None, start_on_resume: bool
    ) -> None:
        self._builder = builder
        self._trainer, self._averages, self._start_on_resume = trainer, averages, start_on_resume
        self._run: Run | None = None
        self._optimizer: Any = None
        """The one that has the trainer's settings."""
        self._saves_live_weights = self._holds_best = False
        for around in (name for name in vars(_Attachment) if name.startswith("around_")):
            name = TRAINER_METHODS.get(around.removeprefix("around_"), around.removeprefix("around_"))
            original = getattr(trainer, name)
            setattr(
                trainer, name, functools.wraps(original)(functools.partial(getattr(self, around), original))
            )

    def around_get_optimizer_cls_and_kwargs(
        self, choose: Callable[..., Any], args: Any, model: Any = None
    ) -> Any:
        """A subclass may answer with groups of its own, as sentence-transformers does, or with options."""
        if self._builder is None:
            return choose(args, model)
        stock = copy.copy(args)
        stock.optim = "adamw_torch"
        return self._builder.as_class(args, self._trainer.model), choose(stock, model)[1]

    def around_train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._run, self._optimizer, self._holds_best = Run(self._averages), None, False
        try:
            return train(*args, **kwargs)
        finally:
            self.end()

    def end(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.end(keeps_model=self._holds_best)
            if isinstance(optimizer := ours(self._trainer.optimizer), AdamWScheduleFree):
                optimizer.eval()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._averages and any(map(is_under_fsdp1, self._trainer.model.parameters())):
            raise ValueError("the Trainer's FSDP1 wraps the model after the average is made: use FSDP2")
        trainer = self._trainer
        if self._builder is not None and ours(trainer.optimizer) is None:
            raise RuntimeError(
                f"{type(trainer).__name__} has built a {type(real_optimizer(trainer.optimizer)).__name__} "
                "in a way of its own, so optimizer= had no effect: give it ours as optimizers=(opt, None)"
            )
        trainable = {id(param) for param in trainer.model.parameters() if param.requires_grad}
        if trainable and trainable.isdisjoint(
            id(one) for group in trainer.optimizer.param_groups for one in group["params"]
        ):
            raise ValueError(
                "the optimizer holds none of the model's trainable parameters, as when it is made before "
                "peft adds its adapters: leave it out, and call attach(trainer, optimizer='auto')"
            )
        self._meet_optimizer()
        if self._optimizer is not None:
            self._optimizer.zero_grad()  # FSDP2 has swapped in new parameters, whose gradients it must meet.

    def _meet_optimizer(self, *_: Any, **__: Any) -> None:
        trainer, args = self._trainer, self._trainer.args
        if self._run is not None:
            self._run.follow([trainer.optimizer])
        if (optimizer := ours(trainer.optimizer)) is not None and optimizer is not self._optimizer:
            settings = {
                "the Trainer's gradient clipping: pass max_grad_norm=0": args.max_grad_norm > 0,
                "gradient accumulation: pass gradient_accumulation_steps=1": args.gradient_accumulation_steps
                > 1,
                "fp16=True, whose GradScaler must see every gradient: pass bf16=True": args.fp16,
                "DDP: use FSDP2": isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel),
            }
            check_in_backward(optimizer, settings)
            learn_names(optimizer, trainer.model)
            clip_in_step(optimizer, max(args.max_grad_norm, 0), measure=True)
        self._optimizer = optimizer

    on_step_begin = on_pre_optimizer_step = _meet_optimizer

    def around_evaluate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if self._run is None or self._holds_best else self._averaged(self._run):
            return method(*args, **kwargs)

    around_predict = around_evaluate

    @contextlib.contextmanager
    def _averaged(self, run: Run) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(run.evaluating())
            optimizer = ours(self._trainer.optimizer)
            if isinstance(optimizer, AdamWScheduleFree) and optimizer.param_groups[0]["train_mode"]:
                undo.callback(optimizer.train)
                optimizer.eval()
            yield

    def around_save_model(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        (method if self._saves_live_weights else functools.partial(self.around_evaluate, method))(
            *args, **kwargs
        )

    def around_log(self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "grad_norm" in logs and self._optimizer is not None:
            overflowed = self._trainer.accelerator.optimizer_step_was_skipped
            logs["grad_norm"] = math.inf if overflowed else float(self._optimizer.grad_norm)
            logs["skipped_steps"] = int(self._optimizer.skipped_steps)
        log(logs, *args, **kwargs)

    def around_clip_grad_norm(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return clip(*args, **kwargs) if ours(self._trainer.optimizer) is None else None

    def around_get_grad_norm(self, measure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The step has yet to measure it, so `log` fills it in."""
        return measure(*args, **kwargs) if ours(self._trainer.optimizer) is None else math.nan

    def _folder(self, checkpoint: str | Path, average: Average) -> Path:
        number = self._averages.index(average) + 1
        return Path(checkpoint, "average" if number == 1 else f"average-{number}")

    def around_save_checkpoint(self, save_checkpoint: Callable[..., None], model: Any, trial: Any) -> None:
        """The average goes first, so that it is there before older checkpoints are deleted."""
        trainer = self._trainer
        output = getattr(trainer, TRAINER_METHODS["get_output_dir"])(trial)
        checkpoint = Path(output, f"checkpoint-{trainer.state.global_step}")
        if self._averages or isinstance(ours(trainer.optimizer), AdamWScheduleFree):
            trainer.save_model(str(checkpoint / _MODEL), **WITHOUT_PUSH)
        for average in (one for one in self._averages if _is_sharded(one) or trainer.args.should_save):
            with _quietly():
                save(
                    average.state_dict(),
                    checkpoint_id=self._folder(checkpoint, average),
                    no_dist=not _is_sharded(average),
                )
        self._saves_live_weights = True
        try:
            save_checkpoint(model, trial)
        finally:
            self._saves_live_weights = False

    def around_load_optimizer_and_scheduler(
        self, load_them: Callable[..., None], checkpoint: str | None
    ) -> None:
        with torchao_files_allowed() if ours(self._trainer.optimizer) else contextlib.nullcontext():
            load_them(checkpoint)
        if checkpoint is not None and self._run is not None:
            self._run.resume(
                lambda average: _load(average, self._folder(checkpoint, average)),
                checkpoint,
                start_on_resume=self._start_on_resume,
            )

    def around_load_best_model(self, load_best_model: Callable[[], None]) -> None:
        state = self._trainer.state
        best = state.best_model_checkpoint
        if isinstance(optimizer := ours(self._trainer.optimizer), AdamWScheduleFree):
            optimizer.eval()  # Weights that are loaded now become its average.
        if Path(best, _MODEL).is_dir():
            state.best_model_checkpoint = str(Path(best, _MODEL))
        try:
            load_best_model()
        finally:
            state.best_model_checkpoint = best
        self._holds_best = True


def _is_sharded(average: Average) -> bool:
    return any(map(is_sharded, average.model.parameters()))


def _quietly() -> contextlib.AbstractContextManager[object]:
    """PyTorch warns of each distributed checkpoint that one process writes."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def _load(average: Average, folder: Path) -> bool:
    """Make room for just the keys that were saved, whatever is frozen now, and load into that."""
    if not (folder / ".metadata").is_file():
        return False
    stored = FileSystemReader(folder).read_metadata().state_dict_metadata
    state, tensors = average.state_dict(), named_tensors(average.model)

    def room(prefix: str, live: dict[str, Tensor]) -> dict[str, Tensor]:
        wanted = ((name, one.detach()) for name, one in tensors.items() if f"{prefix}.{name}" in stored)
        return {
            name: live[name]
            if name in live
            else one.to(working_dtype(one.dtype) if prefix == "weights" else None, copy=True)
            for name, one in wanted
        }

    state |= {
        "weights": room("weights", state["weights"]),
        "counts": state["counts"].clone(),
        "sigma_rel": None,
    }
    state["statistics"] = {"samples": 0, "buffers": room("statistics.buffers", {})}
    for key, probe in (("sigma_rel", "sigma_rel"), ("statistics", "statistics.samples")):
        if probe not in stored:
            del state[key]
    with _quietly():
        load(state, checkpoint_id=folder, no_dist=not _is_sharded(average))
    average.load_state_dict(state)
    return True
