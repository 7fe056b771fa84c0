"""What becomes of a step in pieces that an error has stopped, as when memory runs out."""

import warnings
import weakref

from thalweg._compat import version_of
from thalweg._engine.step import Step


class CutShort:
    """The next `step()` finishes it if the gradients are the same, and takes a new one if they are new."""

    def __init__(self, step: Step) -> None:
        self.step = step
        params = (param for group in step.groups for param in group["params"])
        self._gradients = [(p, weakref.ref(p.grad), version_of(p.grad)) for p in params if p.grad is not None]

    def can_be_finished(self) -> bool:
        kept = [
            (grad, version)
            for param, old, version in self._gradients
            if (grad := old()) is not None and grad is param.grad
        ]
        now = sum(param.grad is not None for group in self.step.groups for param in group["params"])
        if kept and not sum(version_of(grad) == old for grad, old in kept) == len(self._gradients) == now:
            raise RuntimeError(
                "the last step was cut short, and some of its gradients have changed since: call "
                "zero_grad() on the optimizer to go on without the rest of it"
            )
        return bool(kept)

    def abandon(self, *, quietly: bool = False) -> None:
        abandon(self.step, "step()", quietly=quietly)


def abandon(step: Step, where: str, *, quietly: bool) -> None:
    count, is_torn = len(step.stepped()), step.is_torn
    step.stepper.unfinished = None
    step.abandon()
    if (count or is_torn) and not quietly:
        warnings.warn(
            f"the last {where} was cut short after it had stepped {count} of the {len(step.places)} "
            "parameters. Training goes on, and the others miss that step",
            stacklevel=2,
        )


def warn_of_saving(step: Step) -> None:
    """It is no error, since this may be the last chance to save."""
    if count := len(step.stepped()):
        warnings.warn(
            f"this state is from the middle of a step, which {count} of the {len(step.places)} parameters "
            "have taken. A run that resumes from it cannot finish that step: to do so, call step() before "
            "you save",
            stacklevel=3,
        )
