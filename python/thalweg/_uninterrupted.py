"""Context managers that Ctrl-C cannot leave half entered or half left."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Generic, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2
_RETRY_SECONDS = 0.01


class _Guard:
    """Stands before one signal's handler, and holds the signal back while a block is being entered or left.

    It tells that from the stack. A flag would leave a gap between the start of `__exit__` and its first line.
    """

    def __init__(self, number: int, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.number, self.handler = number, handler
        self.is_pending = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        caller = frame
        while caller is not None and caller.f_code not in _CRITICAL:
            caller = caller.f_back
        self.is_pending = caller is not None
        if self.is_pending:
            threading.Timer(_RETRY_SECONDS, self._retry).start()
        else:
            self.handler(number, frame)

    def is_installed(self) -> bool:
        return signal.getsignal(self.number) is self

    def _retry(self) -> None:
        if self.is_pending and self.is_installed():
            signal.pthread_kill(threading.main_thread().ident or 0, self.number)


class Uninterrupted(contextlib.ContextDecorator, Generic[T]):
    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[T]]) -> None:
        self._make = make
        self._entered: list[tuple[list[_Guard], contextlib.AbstractContextManager[T]]] = []

    def __enter__(self) -> T:
        guards = []
        try:
            for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
                # Inside another such block, its guards serve.
                if callable(handler := signal.getsignal(number)) and not isinstance(handler, _Guard):
                    guards.append(_Guard(number, handler))
                    signal.signal(number, guards[-1])
            manager = self._make()
            value = manager.__enter__()
        except BaseException:
            _stand_down(guards)
            raise
        self._entered.append((guards, manager))
        return value

    def __exit__(self, *error: Any) -> None:
        guards, manager = self._entered.pop()
        try:
            manager.__exit__(*error)
        finally:
            _stand_down(guards)


# Inside one of our blocks, an interruption of PyTorch's would leave autograd switched off.
_CRITICAL = {
    method.__code__
    for manager in (Uninterrupted, torch.no_grad, torch.inference_mode)
    for method in (manager.__enter__, manager.__exit__)
}


def _stand_down(guards: list[_Guard]) -> None:
    for guard in reversed(guards):
        if guard.is_installed():
            signal.signal(guard.number, guard.handler)
    for guard in guards:
        if guard.is_pending:
            guard.is_pending = False
            guard.handler(guard.number, None)


def uninterrupted(function: Callable[P, Iterator[T]]) -> Callable[P, Uninterrupted[T]]:
    """Like `contextlib.contextmanager`, but signals wait while the code before and after `yield` runs."""
    make = contextlib.contextmanager(function)

    @functools.wraps(function)
    def manager(*args: P.args, **kwargs: P.kwargs) -> Uninterrupted[T]:
        return Uninterrupted(functools.partial(make, *args, **kwargs))

    return manager
