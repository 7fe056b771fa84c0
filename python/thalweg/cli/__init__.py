"""The `thalweg` command. Each subcommand has a module of its own."""

from collections.abc import Callable

import typer

from thalweg.cli._errors import one_line_errors
from thalweg.cli.average import average
from thalweg.cli.convert import convert
from thalweg.cli.info import info
from thalweg.cli.line import line
from thalweg.cli.plane import plane
from thalweg.cli.plot import plot
from thalweg.cli.project import project

# Without rich's boxes a usage error is one line too, and brackets in help are text.
app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


@app.callback()
def _thalweg() -> None:
    """Average checkpoints, and draw loss landscapes."""


_COMMANDS: list[Callable[..., None]] = [average, project, plane, line, plot, convert, info]
for _command in _COMMANDS:
    app.command()(one_line_errors(_command))


def main() -> None:
    app()
