"""The greedy soup, and state dicts as inputs."""

import math
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from thalweg.checkpoints import average_checkpoints
from thalweg.cli import app

VALUES = 9.0, 1.0, -2.0, 0.75


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_only_inputs_that_help_are_added():
    states = [{"weight": torch.tensor([[value]])} for value in (*VALUES, 50.0)]
    summary = average_checkpoints(
        states, "soup.pt", score=lambda state: -abs(w) if (w := state["weight"].item()) < 50 else math.nan
    )
    assert [path.name for path in summary.inputs] == ["<state dict 3>", "<state dict 4>"]
    assert (torch.load("soup.pt")["weight"].item(), summary.score) == (-0.625, -0.625)
    assert [score for _, score in summary.scores][:4] == [-0.75, -1, -2, -9]


def test_the_score_may_load_into_an_input_and_one_may_have_diverged():
    models = [torch.nn.Linear(1, 1, bias=False) for _ in range(4)]
    for model, value in zip(models, (10, math.nan, 30, 2), strict=True):
        model.weight.data.fill_(value)

    def score(state):
        model.load_state_dict(state)
        return -model.weight.item()

    average_checkpoints(models, "soup.pt", score=score)
    assert torch.load("soup.pt")["weight"].item() == 2
    with pytest.raises(ValueError, match="inputs 1 and 2 are the same tensors"):
        average_checkpoints([model.state_dict(), model.state_dict()], "mean.pt")


def test_a_generator_may_yield_one_model_as_it_trains():
    def run(model):
        for value in VALUES:
            model.weight.data.fill_(value)
            yield model

    average_checkpoints(run(torch.nn.Linear(1, 1)), "mean.pt", last=2)
    assert torch.load("mean.pt")["weight"].item() == -0.625


def test_the_command_takes_the_file_that_planes_do():
    for number, value in enumerate(VALUES):
        torch.save({"module.weight": torch.tensor([[value]])}, f"{number}.pt")
    Path("measure.py").write_text(
        "import torch\nbuild_model = lambda: torch.nn.Linear(1, 1, bias=False)\n"
        "measure = lambda model: {'loss': model.weight.abs().sum(), 'size': model.weight.sum()}"
    )
    command = [
        "average",
        *(f"{n}.pt" for n in range(4)),
        "-o",
        "soup.pt",
        "--force",
        "--greedy",
        "--eval",
        "measure.py",
    ]
    assert "choose one with --metric" in CliRunner().invoke(app, command).output
    assert (
        "9  0.pt, left out\n       0.625  the soup"
        in CliRunner().invoke(app, [*command, "--metric", "loss"]).output
    )
    CliRunner().invoke(app, [*command, "--metric", "size", "--maximize"])
    assert torch.load("soup.pt")["module.weight"].item() == 9
