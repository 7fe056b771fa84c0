"""`thalweg project`, `thalweg plane` and `thalweg plot`."""

import json
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from examples import my_eval
from thalweg import Surface
from thalweg.cli import app

ANCHORS = ["a.pt", "b.pt", "c.pt"]
WITH_NORM = """
def with_norm():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3, affine=False))
    model.w = torch.nn.Parameter(torch.zeros(3))
    return model
"""
SCRIPT = """
import pathlib, torch

def build_model():
    return torch.nn.ParameterDict({"w": torch.zeros(3)})

def measure(model):
    with open("calls", "a") as calls:
        calls.write(".")
    if pathlib.Path("calls").stat().st_size == 10:
        raise KeyboardInterrupt
    return model["w"].square().sum()
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    points = {"a": (0, 0, 0), "b": (3, 0, 0), "c": (5, 4, 0), "above": (1, 1, 5)}
    for name, values in (points | {f"step-{i}": (i, 1, 2) for i in range(30)}).items():
        torch.save({"w": torch.tensor(values, dtype=torch.float32)}, f"{name}.pt")
    Path("eval.py").write_text(SCRIPT)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_project_prints_and_draws():
    steps = sorted(Path().glob("step-*"))
    rows = json.loads(
        run("project", *ANCHORS, "above.pt", *steps, "--json", "-o", "p.json", "-o", "p.png").stdout
    )
    assert rows[3] == {"path": "above.pt", "x": 1, "y": 1, "distance": 5}
    assert [(row["x"], row["y"], row["distance"]) for row in rows[4:]] == [(i, 1, 2) for i in range(30)]
    assert [m.trajectory for m in Surface.load("p.json").markers] == [None] * 4 + ["step-*.pt"] * 30
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    assert run("project", *ANCHORS).stdout.splitlines()[3].split() == ["5", "4", "0", "c.pt"]


def test_plane_resumes_and_plot_redraws():
    command = ["plane", *ANCHORS, "above.pt", "--eval", "eval.py", "--grid", 3, "-o", "s.json", "-o", "s.svg"]
    assert run(*command).exit_code == 130
    assert not Path("s.json").exists()
    assert "above: loss 27" in run(*command).stdout
    assert Path("calls").stat().st_size == 8 + 9 + 2 + 2
    assert not Path("s.json.progress").exists()
    assert Surface.load("s.json").values["loss"][1][1] == pytest.approx(10.25)
    assert run("plot", "s.json", "-o", "again.svg").exit_code == 0
    assert Path("again.svg").read_bytes() == Path("s.svg").read_bytes()
    assert "--force" in run(*command).output
    assert run("plot", "s.json", "-o", "s.svg", "--cap", "loss=12.5", "--force").exit_code == 0
    assert ">12.5<" in Path("s.svg").read_text()


def test_the_example_file_runs():
    for name in ANCHORS:
        torch.save(my_eval.build_model().state_dict(), name)
    assert run("plane", *ANCHORS, "--eval", my_eval.__file__, "--grid", 2, "-o", "s.json").exit_code == 0
    assert list(Surface.load("s.json").values) == ["training loss", "test error (%)"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("project a.pt b.pt", "three checkpoints"),
        ("project a.pt b.pt a.pt", "lie on a line"),
        ("project a.pt b.pt c.pt gone.pt", "gone.pt"),
        ("project a.pt b.pt c.pt -o a.pt --force", "must end in"),
        ("plane a.pt b.pt c.pt --eval eval.py -o nowhere/s.png", "does not exist"),
        ("plane a.pt b.pt c.pt --eval gone.py -o s.png", "gone.py"),
        ("plane a.pt b.pt c.pt --eval empty.py -o s.png", "must define build_model()"),
        ("plane a.pt b.pt c.pt --eval norm.py -o s.png", "--no-recompute-bn"),
        ("plane a.pt b.pt c.pt --eval other.py -o s.png", "the model has no tensor 'w'"),
        ("plot a.pt -o s.png", "not valid JSON"),
        ("plot s.json -o s.png --cap 3", "as in loss=2.5"),
    ],
)
def test_errors_take_one_line_and_write_nothing(arguments, error):
    Path("empty.py").touch()
    Path("norm.py").write_text(SCRIPT + "def build_model(): return with_norm()\n" + WITH_NORM)
    Path("other.py").write_text(SCRIPT + "def build_model(): return torch.nn.Linear(1, 1)")
    before = set(Path().iterdir())
    result = run(*arguments.split())
    assert (result.exit_code, len(result.output.splitlines())) == (1, 1)
    assert error in result.output
    assert set(Path().iterdir()) == before
