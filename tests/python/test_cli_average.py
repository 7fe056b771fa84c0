"""What `thalweg average` prints, and how it ends."""

import io
import resource
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from thalweg._progress import progress_bar
from thalweg.checkpoints.formats.safetensors import Writer
from thalweg.cli import app

INPUTS = ["step-2.pt", "step-10.pt", "step-9.pt"]
OUT = "out.safetensors"


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in zip(INPUTS, (2.0, 10.0, 9.0), strict=True):
        torch.save({"w": torch.full((10_000,), value)}, name)


def run(*arguments):
    return CliRunner().invoke(app, ["average", *arguments, "-o", OUT], catch_exceptions=False)


def nothing_written():
    return {path.name for path in Path().iterdir()} == set(INPUTS)


@pytest.mark.parametrize(
    ("options", "lines", "value"),
    [
        ("--last 2", ["0.5  step-9.pt", "0.5  step-10.pt"], 9.5),
        ("--ema 0.5", ["0.25  step-2.pt", "0.25  step-9.pt", "0.5  step-10.pt"], 7.75),
        (
            "--weights -1,2,1",
            [
                *("-0.5  step-2.pt", "1  step-10.pt", "0.5  step-9.pt"),
                "The weights were normalised: divided by their sum, 2.",
            ],
            13.5,
        ),
        (
            "--weights -1,2,1 --no-normalize",
            [
                *("-1  step-2.pt", "2  step-10.pt", "1  step-9.pt"),
                "The weights are used as given, not normalised: they sum to 2.",
            ],
            27,
        ),
    ],
)
def test_order_is_printed_with_the_coefficients(options, lines, value):
    result = run(*INPUTS, *options.split())
    assert (result.exit_code, result.stderr) == (0, "")
    assert [line.strip() for line in result.stdout.splitlines()] == [
        *lines,
        f"Wrote {OUT}: 1 tensor averaged.",
    ]
    assert load_file(OUT)["w"].unique().tolist() == [value]


def test_batch_norm_notice_and_quiet():
    torch.save(torch.nn.BatchNorm1d(2).state_dict(), "a.pt")
    torch.save(torch.nn.BatchNorm1d(2).state_dict() | {"running_var": torch.zeros(2)}, "b.pt")
    assert "statistics need recomputing" in run("a.pt", "b.pt").stdout
    assert "statistics need recomputing" not in run("a.pt", "--force").stdout
    assert run("a.pt", "--force", "--quiet").output == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["[/bold]\x1b[2J\n.pt"], r"[/bold]\x1b[2J\n.pt: No such file or directory"),
        (["--weights", "1,,2"], "--weights takes numbers with commas between, as in 2,1,1; got '1,,2'"),
        (["--last", "5"], "last must be from 1 to 3, the number of checkpoints; got 5"),
    ],
)
def test_errors_are_one_line(arguments, message):
    result = run(*INPUTS, *arguments)
    assert (result.exit_code, result.stderr) == (1, f"error: {message}\n")
    assert nothing_written()


def test_existing_output_needs_force():
    Path(OUT).write_text("precious")
    assert run(*INPUTS).stderr == f"error: {OUT}: already exists; --force replaces it\n"
    assert Path(OUT).read_text() == "precious"
    assert run(*INPUTS, "--force").exit_code == 0
    assert load_file(OUT)["w"][0] == 7


def test_running_out_of_space():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        result = run(*INPUTS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result.exit_code, result.stderr) == (1, f"error: {OUT}: File too large\n")
    assert nothing_written()


@pytest.mark.parametrize(
    ("number", "default"), [(signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, signal.SIG_DFL)]
)
def test_signal_while_writing(monkeypatch, number, default):
    monkeypatch.setattr(
        Writer, "write", lambda *_: signal.pthread_kill(threading.main_thread().ident, number)
    )
    before = signal.signal(number, default)
    try:
        assert run(*INPUTS).exit_code == 128 + number
        assert signal.getsignal(number) == default
    finally:
        signal.signal(number, before)
    assert nothing_written()


@pytest.mark.parametrize(("terminal", "show"), [(True, True), (True, False), (False, True)])
def test_progress_only_on_a_terminal(monkeypatch, terminal, show):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("[/b]", 4, show=show) as advance:
        advance(2)
    text = stream.getvalue()
    assert ("[/b]" in text and "50%" in text) if terminal and show else text == ""
