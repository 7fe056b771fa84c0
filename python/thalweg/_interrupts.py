"""Changes that Ctrl-C cannot leave half made. Each is made of actions that are safe to repeat."""

import contextlib
from collections.abc import Callable, Generator
from typing import TypeVar

from thalweg import _core

T = TypeVar("T")
Undo = list[Callable[[], object]]


def completely(action: Callable[[], object]) -> None:
    """If the action is interrupted, run it again before the error goes on."""
    try:
        action()
    except BaseException:
        action()
        raise


def undone_after(start: Callable[[Undo], T]) -> contextlib.AbstractContextManager[T]:
    """A `with` block that calls `start`. However it ends, the actions that `start` lists are run, last first.

    List each action before you make the change that it undoes. An interrupted one is run again.
    """
    return _core.Block(_run(start))


def _run(start: Callable[[Undo], T]) -> Generator[T, None, None]:
    undo: Undo = []
    try:
        try:
            yield start(undo)
        finally:
            while undo:
                undo[-1]()
                undo.pop()
    finally:
        if undo:
            with contextlib.ExitStack() as rest:
                for action in undo:
                    rest.callback(action)
