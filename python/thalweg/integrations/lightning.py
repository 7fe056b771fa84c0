"""Weight averaging and fused gradient clipping under Lightning's `Trainer`."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from thalweg._compat import checkpoint_connector
from thalweg._engine import shards
from thalweg._engine.tensors import is_sharded, local
from thalweg._model import modules
from thalweg._model.roles import same_bits
from thalweg.averaging import EMA, Average
from thalweg.integrations._run import Run
from thalweg.integrations._step import check_in_backward, clip_in_step, learn_names, ours, steps_in_backward

__all__ = ["Averaging", "FusedClipping"]

_PACKAGES = "lightning.pytorch", "pytorch_lightning"
"""One library under two names, each of which takes only callbacks of its own class."""

if TYPE_CHECKING:
    from lightning import Callback, LightningModule, Trainer
else:
    _found = [name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0])] or _PACKAGES
    Callback = type("Callback", tuple(importlib.import_module(name).Callback for name in _found), {})
    LightningModule = Trainer = Any


def _uses(trainer: Trainer, *strategies: str) -> bool:
    return any(kind.__name__ in strategies for kind in type(trainer.strategy).__mro__)


def _load_each(optimizers: list[Any], checkpoint: dict[str, Any]) -> None:
    """Lightning's own would then move all state to the GPU, offloaded or not."""
    for optimizer, state in zip(optimizers, checkpoint["optimizer_states"], strict=False):
        optimizer.load_state_dict(state)


class FusedClipping(Callback):
    """Applies the trainer's `gradient_clip_val` inside a Thalweg optimizer's step, and logs `grad_norm`.

    It takes no arguments. Clipping by value, a module's own `configure_gradient_clipping` and other
    optimizers are left to Lightning. It also refuses settings that `step_in_backward` cannot honour, and
    keeps offloaded state on the host when a run resumes.

    Example:
        >>> import lightning
        >>> from thalweg.integrations.lightning import FusedClipping
        >>> trainer = lightning.Trainer(gradient_clip_val=1.0, callbacks=[FusedClipping()])
    """

    _limit: float | None = None
    """The trainer's, while it is switched off there."""
    _optimizer: Any = None
    """Ours, if it has the trainer's settings."""
    _logged_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        for optimizer in filter(None, map(ours, trainer.optimizers)):
            settings = {
                "Lightning's gradient clipping: leave out gradient_clip_val": self._limit
                or trainer.gradient_clip_val,
                "gradient accumulation: pass accumulate_grad_batches=1": trainer.accumulate_grad_batches > 1,
                "16-mixed precision, whose GradScaler must see every gradient: use bf16": getattr(
                    trainer.precision_plugin, "scaler", None
                ),
                "DDP: use FSDP2": _uses(trainer, "DDPStrategy"),
            }
            check_in_backward(optimizer, settings)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own = [ours(optimizer) for optimizer in trainer.optimizers]
        if (
            own
            and all(own)
            and not _uses(trainer, "DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy")
        ):
            vars(trainer.strategy)["load_optimizer_state_dict"] = functools.partial(_load_each, own)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        """Lightning clips right after this."""
        is_automatic = pl_module.automatic_optimization and not _uses(trainer, "DeepSpeedStrategy")
        if (optimizer := ours(optimizer) if is_automatic else None) is self._optimizer:
            return
        self._stand_down(trainer)
        if optimizer is not None:
            is_lightnings = type(pl_module).configure_gradient_clipping.__module__.startswith(_PACKAGES)
            if trainer.gradient_clip_algorithm != "value" and is_lightnings:
                self._limit, trainer.gradient_clip_val = trainer.gradient_clip_val, None
            clip_in_step(optimizer, self._limit, measure=False)
            learn_names(optimizer, pl_module)
            self._optimizer = optimizer

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if (optimizer := self._optimizer) is None or trainer.global_step <= self._logged_step:
            return
        self._logged_step = trainer.global_step
        if optimizer.defaults["max_grad_norm"] is not None or steps_in_backward(optimizer):
            pl_module.log("grad_norm", optimizer.grad_norm.float(), on_step=True, on_epoch=False)
            pl_module.log("skipped_steps", optimizer.skipped_steps.float(), on_step=True, on_epoch=False)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        vars(trainer.strategy).pop("load_optimizer_state_dict", None)
        self._stand_down(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)

    def _stand_down(self, trainer: Trainer) -> None:
        if self._limit is not None:
            trainer.gradient_clip_val = self._limit
        self._limit = self._optimizer = None


class Averaging(FusedClipping):
    """Keeps a weight average, which Lightning then validates, saves and resumes. It includes `FusedClipping`.

    A checkpoint's `state_dict` is the average, so `load_from_checkpoint` gives the averaged model. The live
    weights are kept beside it, and `fit(ckpt_path=...)` goes on from them. Once `fit` has ended, however it
    ends, the module holds the average, and this callback's `average` attribute is the `EMA` or `SWA`.

    Args:
        kind: `thalweg.EMA` or `thalweg.SWA`, or a function like them of the module and its optimizer.
        buffers: Average all floating-point buffers. None averages only batch norm's statistics.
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
        buffers: bool | None = True,
        start_on_resume: bool = False,
        **options: Any,
    ) -> None:
        self.average: Average | None = None
        self._make = functools.partial(kind, buffers=buffers, **options)
        self._start_on_resume = start_on_resume
        self._saved: dict[str, Any] = {}
        """The state after a fit, or from a checkpoint until training starts."""
        self._run: Run | None = None
        self._sampled_step = 0
        self._validating = contextlib.ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if _uses(trainer, "DeepSpeedStrategy", "FSDPStrategy"):
            raise ValueError(
                f"Averaging cannot follow a {type(trainer.strategy).__name__}'s flattened weights: "
                "use DDP, or FSDP2 through ModelParallelStrategy"
            )
        others = [callback for callback in vars(trainer)["callbacks"] if callback is not self]
        if any(isinstance(callback, FusedClipping) for callback in others):
            raise ValueError("a trainer takes one Averaging callback, which includes FusedClipping")
        # So that what others do when training ends, such as pruning or an export, is done to the average.
        vars(trainer)["callbacks"] = [self, *others]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        callbacks = checkpoint.get("callbacks", {})
        # The second name is that of release 0.1.0's example.
        self._saved = callbacks.get(self.state_key) or callbacks.get("KeepAverage") or {}
        for average in self._run.averages if self._run is not None else ():  # A finder is undoing its trial.
            self._restore(average)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        resumes = trainer.ckpt_path is not None and trainer.global_step > 0
        stored = self._saved.get("average") if resumes else None
        # A stored average goes on with the buffers that it had.
        average = self._make(pl_module, trainer.optimizers[0], **({"buffers": None} if stored else {}))
        run = Run([average])
        run.follow(trainer.optimizers)
        if resumes:
            run.resume(self._restore, trainer.ckpt_path, start_on_resume=self._start_on_resume)
        self.average, self._run, self._saved, self._sampled_step = average, run, {}, trainer.global_step
        # With weights_only=True Lightning calls no callback, and such a file must hold the average too.
        connector = checkpoint_connector(trainer)
        connector.dump_checkpoint = functools.partial(self._dump, type(connector).dump_checkpoint, connector)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        super().on_train_batch_start(trainer, pl_module)
        if self._run is not None:
            self._run.follow(trainer.optimizers)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        super().on_train_batch_end(trainer, pl_module)
        if (
            self.average is not None
            and len(trainer.optimizers) > 1
            and trainer.global_step != self._sampled_step
        ):
            self.average.update()
        self._sampled_step = trainer.global_step

    def _dump(self, dump: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        average = None if self._run is None else self._run.shown()
        with contextlib.nullcontext() if average is None else average.applied():
            return dump(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """The average's state and the live weights. Lightning saves from one rank, so shards are gathered."""
        saved = self._saved
        if self._run is not None and self.average is not None:
            saved = {"average": self.average.state_dict(), "live": self.average.live_weights()}
        if not saved:
            return {}
        return {
            "average": saved["average"] | {"weights": _whole(saved["average"]["weights"])},
            "live": _whole(saved.get("live", {})),
        }

    def _restore(self, average: Average) -> bool:
        """The live weights replace the average. Any others were put in the checkpoint since, and stay."""
        if "average" not in self._saved:
            return False
        tensors, state = modules.named_tensors(average.model), self._saved["average"]
        weights, live = _cut(state["weights"], tensors), _cut(self._saved.get("live", {}), tensors)
        average.load_state_dict(state | {"weights": weights})
        for name, value in live.items():
            own, is_statistic = (
                local(tensors[name]).detach(),
                name in state.get("statistics", {}).get("buffers", {}),
            )
            if is_statistic or same_bits(own, local(weights[name]).to(own)):
                modules.assign(tensors[name], local(value))
        return True

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._validating.enter_context(self._run.evaluating())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validating.close()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        vars(checkpoint_connector(trainer)).pop("dump_checkpoint", None)
        run, self._run = self._run, None
        if run is not None and self.average is not None:
            live = self.average.live_weights().items()
            copies = {
                name: one.clone() if is_sharded(one) else one.to("cpu", copy=True) for name, one in live
            }
            self._saved = {"average": self.average.state_dict(), "live": copies}
            run.end()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._validating.close()
        self.on_train_end(trainer, pl_module)


def _whole(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: one.full_tensor().cpu() if is_sharded(one) else one for name, one in tensors.items()}  # type: ignore[attr-defined]


def _cut(saved: dict[str, Tensor], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: shards.cut_like(tensors.get(name, one), one) for name, one in saved.items()}
