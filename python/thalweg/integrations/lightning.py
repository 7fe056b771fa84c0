"""Weight averaging and fused gradient clipping under Lightning's `Trainer`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import lightning
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from thalweg._engine import shards
from thalweg._engine.tensors import is_sharded, local
from thalweg._model import modules
from thalweg._model.modules import saved_buffers
from thalweg._model.roles import same_bits
from thalweg.averaging import EMA, Average
from thalweg.integrations._model import AsLeft, evaluating
from thalweg.integrations._step import check_in_backward, clip_in_step, ours, steps_in_backward
from thalweg.optim import AdamWScheduleFree
from thalweg.optim._base import Optimizer

__all__ = ["Averaging", "FusedClipping"]


class FusedClipping(lightning.Callback):
    """Applies the trainer's `gradient_clip_val` inside a Thalweg optimizer's step, and logs `grad_norm`.

    It takes no arguments. Clipping by value, a module's own `configure_gradient_clipping` and other
    optimizers are left to Lightning. It also refuses settings that `step_in_backward` cannot honour.

    Example:
        >>> import lightning
        >>> from thalweg.integrations.lightning import FusedClipping
        >>> trainer = lightning.Trainer(gradient_clip_val=1.0, callbacks=[FusedClipping()])
    """

    _limit: float | None = None
    """The trainer's, while it is switched off there."""
    _measuring: Optimizer | None = None
    _logged_step = 0

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        for optimizer in filter(None, map(ours, trainer.optimizers)):
            settings = {
                "Lightning's gradient clipping: leave out gradient_clip_val": trainer.gradient_clip_val,
                "gradient accumulation: pass accumulate_grad_batches=1": trainer.accumulate_grad_batches > 1,
                "16-mixed precision, whose GradScaler must see every gradient: use bf16": getattr(
                    trainer.precision_plugin, "scaler", None
                ),
            }
            check_in_backward(optimizer, settings)

    def on_train_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self._logged_step, self._measuring = trainer.global_step, None
        optimizer = ours(trainer.optimizers[0]) if pl_module.automatic_optimization else None
        if optimizer is None or isinstance(trainer.strategy, DeepSpeedStrategy):
            return
        if trainer.gradient_clip_algorithm != "value" and not is_overridden(
            "configure_gradient_clipping", pl_module
        ):
            self._limit, trainer.gradient_clip_val = trainer.gradient_clip_val, None
        clip_in_step(optimizer, self._limit, measure=False)
        if optimizer.defaults["max_grad_norm"] is not None or steps_in_backward(optimizer):
            self._measuring = optimizer

    def on_train_batch_end(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._measuring is not None and trainer.global_step > self._logged_step:
            self._logged_step = trainer.global_step
            pl_module.log("grad_norm", self._measuring.grad_norm.float(), on_step=True, on_epoch=False)

    def on_fit_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self._stand_down(trainer)

    def on_exception(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, exception: BaseException
    ) -> None:
        self._stand_down(trainer)

    def _stand_down(self, trainer: lightning.Trainer) -> None:
        if self._limit is not None:
            trainer.gradient_clip_val = self._limit
        self._limit = self._measuring = None


class Averaging(FusedClipping):
    """Keeps a weight average, which Lightning then validates, saves and resumes. It includes `FusedClipping`.

    A checkpoint's `state_dict` is the average, so `load_from_checkpoint` gives the averaged model. The live
    weights are kept beside it, and `fit(ckpt_path=...)` goes on from them. After `fit` the module holds the
    average, and this callback's `average` attribute is the `EMA` or `SWA`.

    Args:
        kind: `thalweg.EMA` or `thalweg.SWA`, or a function like them of the module and its optimizer.
        buffers: Also average floating-point buffers, such as batch norm's statistics.
        start_on_resume: Start afresh if the checkpoint to resume from has no average. By default that
            is an error.
        **options: For `kind`, such as `decay`.

    Example:
        >>> import lightning
        >>> from thalweg.integrations.lightning import Averaging
        >>> trainer = lightning.Trainer(gradient_clip_val=1.0, callbacks=[Averaging(decay=0.999)])
    """

    def __init__(
        self,
        kind: Callable[..., Average] = EMA,
        *,
        buffers: bool = True,
        start_on_resume: bool = False,
        **options: Any,
    ) -> None:
        self.average: Average | None = None
        self._make = functools.partial(kind, buffers=buffers, **options)
        self._start_on_resume = start_on_resume
        self._saved: dict[str, Any] = {}
        """The state between fits, or from a checkpoint until training starts."""
        self._is_fitting = self._samples_by_batch = False
        self._left: AsLeft | None = None
        self._sampled_step = 0
        self._validating = contextlib.ExitStack()

    def setup(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
            raise ValueError(
                f"Averaging cannot follow a {type(trainer.strategy).__name__}'s flattened weights: "
                "use DDP, or FSDP2 through ModelParallelStrategy"
            )
        others = [callback for callback in vars(trainer)["callbacks"] if callback is not self]
        if any(isinstance(callback, FusedClipping) for callback in others):
            raise ValueError("a trainer takes one Averaging callback, which includes FusedClipping")
        # So that what others do when training ends, such as pruning or an export, is done to the average.
        vars(trainer)["callbacks"] = [self, *others]
        if self._is_fitting:  # The last fit was interrupted.
            self._end(trainer, leave_average=self._left is not None and self._left.holds_for(pl_module))

    def on_load_checkpoint(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        callbacks = checkpoint.get("callbacks", {})
        # The second name is that of release 0.1.0's example.
        self._saved = callbacks.get(self.state_key) or callbacks.get("KeepAverage") or {}
        if self._is_fitting and self.average is not None and self._saved:  # A finder is undoing its trial.
            _restore(self.average, self._saved)

    def on_train_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if isinstance(ours(trainer.optimizers[0]), AdamWScheduleFree):
            raise ValueError(
                "AdamWScheduleFree keeps an average of its own: use FusedClipping, and call its eval()"
            )
        resumes = trainer.ckpt_path is not None and trainer.global_step > 0
        goes_on = resumes or (self._left is not None and self._left.holds_for(pl_module))
        stored = self._saved.get("average") if goes_on else None
        if resumes and not stored and not self._start_on_resume:
            raise ValueError(
                f"{trainer.ckpt_path} holds no average to resume. "
                "To start one now, pass start_on_resume=True to Averaging"
            )
        # A stored average goes on as it was, with or without buffers.
        options = (
            {"buffers": not saved_buffers(pl_module).keys().isdisjoint(stored["weights"])} if stored else {}
        )
        self._samples_by_batch, self._sampled_step = len(trainer.optimizers) > 1, trainer.global_step
        average = self._make(pl_module, None if self._samples_by_batch else trainer.optimizers[0], **options)
        if stored:
            _restore(average, self._saved)
        self.average, self._saved, self._is_fitting, self._left = average, {}, True, None
        # With weights_only=True Lightning calls no callback, and such a file must hold the average too.
        connector: Any = trainer._checkpoint_connector
        connector.dump_checkpoint = functools.partial(self._dump, type(connector).dump_checkpoint, connector)

    def on_train_batch_end(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, *_: Any, **__: Any
    ) -> None:
        super().on_train_batch_end(trainer, pl_module)
        if self._samples_by_batch and self.average is not None and trainer.global_step != self._sampled_step:
            self._sampled_step = trainer.global_step
            self.average.update()

    def _dump(self, dump: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        with contextlib.nullcontext() if (average := self._ready()) is None else average.applied():
            return dump(*args, **kwargs)

    def _ready(self) -> Average | None:
        """The average, if it should now be swapped in."""
        average = self.average
        is_ready = self._is_fitting and average is not None and average.samples and not average._is_applied
        return average if is_ready else None

    def state_dict(self) -> dict[str, Any]:
        if not self._is_fitting or self.average is None:
            return self._saved
        state = self.average.state_dict()
        return {
            "average": state | {"weights": _whole(state["weights"])},
            "live": _whole(self.average._displaced()),
        }

    def on_validation_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        if (average := self._ready()) is not None:
            self._validating.enter_context(evaluating(average))

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self._validating.close()

    def on_train_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self._end(trainer, leave_average=True)

    def on_exception(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, exception: BaseException
    ) -> None:
        """Other ranks may be gone, so the fit is ended only when the callback is next set up."""
        super().on_exception(trainer, pl_module, exception)
        self._validating.close()
        if self._is_fitting:
            self._left = AsLeft(pl_module)

    def _end(self, trainer: lightning.Trainer, *, leave_average: bool) -> None:
        vars(trainer._checkpoint_connector).pop("dump_checkpoint", None)
        if not self._is_fitting:
            return
        average, self._is_fitting, self._saved, self._left = self.average, False, {}, None
        assert average is not None
        average.detach()
        if leave_average:
            state = average.state_dict()
            live = _leave_in_model(average) if average.samples else {}
            self._saved = {"average": state | {"weights": _whole(state["weights"])}, "live": live}
            self._left = AsLeft(average._model)


def _leave_in_model(average: Average) -> dict[str, Tensor]:
    """Return what it displaces."""
    tensors = average._tracked.refresh() | saved_buffers(average._model)
    with average.applied():
        live = {name: one.cpu() for name, one in _whole(average._displaced()).items()}
        held = {name: local(tensors[name]).detach().clone() for name in live}
    for name, value in held.items():
        modules.assign(tensors[name], value)
    return live


def _whole(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Lightning saves callbacks from one rank, so shards are gathered."""
    return {name: one.full_tensor().cpu() if is_sharded(one) else one for name, one in tensors.items()}  # type: ignore[attr-defined]


def _cut(saved: dict[str, Tensor], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: shards.cut_like(tensors.get(name, one), one) for name, one in saved.items()}


def _restore(average: Average, saved: dict[str, Any]) -> None:
    """The live weights replace the average. Any others have been put in the checkpoint since, and stay."""
    tensors = average._tracked.refresh() | saved_buffers(average._model)
    weights, live = _cut(saved["average"]["weights"], tensors), _cut(saved.get("live", {}), tensors)
    average.load_state_dict(saved["average"] | {"weights": weights})
    for name, value in live.items():
        own = local(tensors[name]).detach()
        if name in average._statistics.buffers or same_bits(own, local(weights[name]).to(own)):
            modules.assign(tensors[name], local(value))
