"""How every subcommand ends when it cannot finish: one line on stderr, and no traceback."""

import contextlib
import functools
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import ParamSpec

import typer

P = ParamSpec("P")


def printable(text: object) -> str:
    """Escape line breaks and control codes, which a file's or a tensor's name may hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def one_line_errors(command: Callable[P, None]) -> Callable[P, None]:
    """Report a command's `ValueError` or `OSError` and exit with 1. Anything else keeps its traceback."""

    @functools.wraps(command)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            with _unwinding_on(signal.SIGTERM, signal.SIGHUP):
                command(*args, **kwargs)
        except BrokenPipeError:
            raise  # Typer ends quietly when the reader of a pipe has had enough.
        except (ValueError, OSError, MemoryError) as error:
            print(f"error: {printable(_describe(error))}", file=sys.stderr)
            raise typer.Exit(1) from error
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            raise typer.Exit(128 + signal.SIGINT) from None

    return guarded


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OSError) and error.filename is not None:
        advice = "; --force replaces it" if isinstance(error, FileExistsError) else ""
        return f"{error.filename}: {error.strerror}{advice}"
    return str(error)


@contextlib.contextmanager
def _unwinding_on(*numbers: signal.Signals) -> Iterator[None]:
    """Turn these signals into an exception, so that partial files are removed. `nohup` keeps its say."""

    def stop(number: int, _: FrameType | None) -> None:
        raise SystemExit(128 + number)

    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
