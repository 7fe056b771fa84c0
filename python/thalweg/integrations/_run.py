"""An average under any trainer: started or resumed, evaluated in place of the model, and left in it."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch

from thalweg._engine.tensors import local
from thalweg._model import modules
from thalweg._model.modules import saved_buffers
from thalweg._model.roles import same_bits
from thalweg._model.wrappers import real_optimizer
from thalweg.averaging import Average

_trained: weakref.WeakSet[Average] = weakref.WeakSet()


class Run:
    """One call of `train()` or `fit()`. The first average is the one that the model shows."""

    def __init__(self, averages: Sequence[Average]) -> None:
        """An average that a trainer has used before starts afresh. A new one keeps what it was given."""
        self.averages = averages
        self._followed: list[torch.optim.Optimizer] | None = None
        for average in averages:
            if average in _trained:
                average.reset()

    def resume(self, load: Callable[[Average], bool], source: object, *, start_on_resume: bool) -> None:
        """`load` returns False if the checkpoint lacks that average."""
        for average in self.averages:
            if load(average):
                continue
            if not start_on_resume:
                raise ValueError(
                    f"{source} holds no average to resume. To start one now, pass start_on_resume=True"
                )
            average.reset()

    def follow(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Call it before every step, since a callback may replace them. With several, `update()` samples."""
        if (inner := list(map(real_optimizer, optimizers))) == self._followed:
            return
        for average in self.averages:
            if name := next(
                (type(one).__name__ for one in inner if callable(getattr(one, "eval", None))), None
            ):
                raise ValueError(
                    f"{name} keeps an average of its own, which it puts in the model: use no other"
                )
            average.detach()
            if len(inner) == 1:
                average.follow(inner[0])
        _trained.update(self.averages)
        self._followed = inner

    def shown(self) -> Average | None:
        """The average that should now be swapped in, if any."""
        return next((one for one in self.averages[:1] if one.samples and not one.is_applied), None)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Like `applied()`, but a buffer that the user's code sets, such as a threshold, stays set."""
        if (average := self.shown()) is None:
            yield
            return
        with average.applied():
            buffers = saved_buffers(average.model).items()
            before = {name: one.clone() for name, one in buffers if one.layout == torch.strided}
            yield
            written = {
                name: one.clone()
                for name, one in saved_buffers(average.model).items()
                if name in before
                and one.shape == before[name].shape
                and not same_bits(local(one), local(before[name]))
            }
        state = average.state_dict() if written else {}
        for name in written.keys() - state.get("statistics", {}).get("buffers", {}).keys():
            modules.assign(saved_buffers(average.model)[name], local(written[name]))
            if name in state["weights"]:
                modules.assign(state["weights"][name], local(written[name]))

    def end(self, *, keeps_model: bool = False) -> None:
        """It needs no other rank, since those may be gone. A run that never took a step changes nothing."""
        for average in self.averages:
            average.detach()
        if self._followed is not None and not keeps_model and (shown := self.shown()) is not None:
            shown.copy_to_model()
