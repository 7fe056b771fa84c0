"""Coming from bitsandbytes or torchao, and going to stock PyTorch."""

import argparse
import copy
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import thalweg
from forms import assert_identical, parameter, snapshot, step
from peers import assert_on_path
from thalweg import optim
from thalweg.cli import app

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPES = (70, 128), (30,)


def train(optimizer, steps, first=0):
    for number in range(first, first + steps):
        generator = torch.Generator().manual_seed(number)
        step(optimizer, *(1 + torch.randn(shape, generator=generator) for shape in SHAPES))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("AdamW8bit",) * 2,
        ("Adam8bit",) * 2,
        ("Lion8bit",) * 2,
        ("PagedAdamW8bit",) * 2,
        ("AdEMAMix8bit",) * 2,
        ("AdEMAMix",) * 2,
        ("Adam32bit", "Adam"),
        ("RMSprop8bit", "RMSprop"),
    ],
)
@pytest.mark.parametrize("is_nested", [True, False])
def test_a_run_of_bitsandbytes_goes_on(theirs, ours, is_nested):
    library = pytest.importorskip("bitsandbytes")
    params = [parameter(torch.randn(shape)) for shape in SHAPES]
    original = getattr(library.optim, theirs)(params, lr=0.01, weight_decay=0.3)
    train(original, 5)
    starts, twins = ([parameter(param) for param in params] for _ in range(2))
    saved = copy.deepcopy(original.state_dict() if is_nested else torch.optim.Optimizer.state_dict(original))
    before = copy.deepcopy(saved["state"])
    resumed = getattr(optim, ours)(twins)
    resumed.load_state_dict(saved)
    for optimizer in (original, resumed):
        train(optimizer, 3, first=5)
    assert_on_path(twins, params, starts, 0.15 if "Lion" in ours else 0.05)
    assert_identical(saved["state"], before)


@pytest.mark.parametrize(
    "name",
    [
        "AdamW8bit",
        "Adam8bit",
        "Lion8bit",
        "PagedAdamW8bit",
        "PagedAdam8bit",
        "PagedLion8bit",
        "PagedAdEMAMix8bit",
    ],
)
def test_presets_have_bitsandbytes_defaults(name):
    params = [parameter(torch.ones(64, 128), dtype=torch.bfloat16)]
    theirs, ours = (
        getattr(module, name)(params) for module in (pytest.importorskip("bitsandbytes").optim, optim)
    )
    assert all(ours.defaults[key] == theirs.defaults[key] for key in ("lr", "betas", "weight_decay"))
    step(ours, torch.ones(64, 128))
    assert (
        sum(one.nbytes for one in ours.state[params[0]].values())
        < (1.04 if "Lion" in name else 4.07 if "Mix" in name else 2.07) * 8192
    )
    with pytest.raises(ValueError, match="cannot honour min_8bit_size=16384"):
        getattr(optim, name)(params, min_8bit_size=16384)


def test_a_run_of_another_rule_is_refused():
    library, params = pytest.importorskip("bitsandbytes"), [parameter(torch.randn(shape)) for shape in SHAPES]
    for theirs, ours, message in (
        (library.optim.Lion8bit(params), optim.RMSprop, "not from its RMSprop"),
        (library.optim.RMSprop8bit(params), optim.Lion8bit, "not from its Lion"),
        (torch.optim.Adam(params, weight_decay=0.1), optim.Adam8bit, "adds its weight decay to the gradient"),
    ):
        train(theirs, 1)
        with pytest.raises(ValueError, match=message):
            ours(params).load_state_dict(theirs.state_dict())


def test_a_run_of_torchao_goes_on_without_it(tmp_path):
    pytest.importorskip("torchao")
    from torchao.optim import AdamW8bit

    params = [parameter(torch.randn(shape)) for shape in SHAPES]
    original = AdamW8bit(params, lr=0.01)
    with torch.compiler.set_stance("force_eager"):
        train(original, 5)
        starts, twins = ([parameter(param) for param in params] for _ in range(2))
        torch.save(original.state_dict(), tmp_path / "theirs.pt")
        resumed = optim.AdamW8bit(twins)
        resumed.load_state_dict(torch.load(tmp_path / "theirs.pt"))
        loaded = copy.deepcopy(resumed.state_dict()["state"])
        for optimizer in (original, resumed):
            train(optimizer, 3, first=5)
    assert_on_path(twins, params, starts, 0.05)

    program = f"""import sys, torch, thalweg
opt = thalweg.optim.AdamW8bit([torch.zeros(shape) for shape in {SHAPES}])
with thalweg.optim.torchao_files_allowed():
    opt.load_state_dict(torch.load("theirs.pt"))
torch.save(opt.state_dict()["state"], "ours.pt")
assert "torchao" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_identical(torch.load(tmp_path / "ours.pt"), loaded)


def test_the_command_converts_a_file_for_pytorch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    params = [parameter(torch.randn(shape), dtype=torch.bfloat16) for shape in SHAPES]
    train(optimizer := optim.AdamW(params, state_bits=8), 2)
    others = {"epoch": np.int64(3), "args": argparse.Namespace(lr=0.1)}
    torch.save({"optimizer_states": (optimizer.state_dict(),), **others}, "ours.pt")
    assert CliRunner().invoke(app, ["convert", "ours.pt", "-o", "stock.pt"]).exit_code == 0
    saved, expected = torch.load("stock.pt", weights_only=False), optimizer.stock_state_dict(torch.float32)
    assert (saved["epoch"], saved["optimizer_states"][0]["param_groups"]) == (3, expected["param_groups"])
    assert_identical(saved["optimizer_states"][0]["state"], expected["state"])

    torch.save(optim.AdamW(params, bias_correction=False).state_dict(), "odd.pt")
    for name, message in (("odd.pt", "no bias_correction=False"), ("stock.pt", "no state dict of a Thalweg")):
        assert message in CliRunner().invoke(app, ["convert", name, "-o", "refused.pt"]).output


@pytest.mark.parametrize("moved", ["the state", "the weights"])
@pytest.mark.usefixtures("gpu")
def test_what_a_framework_moves_between_steps(moved):
    """verl parks the state on the CPU, and block swapping parks the weights."""
    results = []
    for moves in (False, True):
        torch.manual_seed(0)
        params = [parameter(torch.randn(shape), "cuda", torch.bfloat16) for shape in SHAPES]
        optimizer = optim.AdamW8bit(params)
        for number in range(3):
            train(optimizer, 1, first=number)
            for device in ("cpu", "cuda") if moves else ():
                for param in params:
                    if moved == "the state":
                        optimizer.state[param] = {k: v.to(device) for k, v in optimizer.state[param].items()}
                    else:
                        param.data = param.data.to(device)
        results.append(snapshot(optimizer))
    assert_identical(*results)


def test_master_weights_are_exported():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).bfloat16()
    model[2].weight = model[0].weight
    wide = copy.deepcopy(model).float()
    optimizers = optim.SGD(model.parameters(), lr=2e-6), torch.optim.SGD(wide.parameters(), lr=2e-6)
    average = thalweg.SWA(model, optimizers[0], start=29)
    for _ in range(30):
        for optimizer in optimizers:
            step(optimizer, *[1] * 5)
    master = optimizers[0].master_state_dict(model)
    torch.testing.assert_close(master, wide.state_dict(), rtol=1e-6, atol=0)
    assert master["0.weight"] is master["2.weight"]
    assert_identical(average.model_state_dict(torch.float32), master)
    with average.applied():
        assert_identical(average.model_state_dict(torch.float32), master)
    torch.save(master, io.BytesIO())
