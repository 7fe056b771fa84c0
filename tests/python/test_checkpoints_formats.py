"""Distributed checkpoints as inputs, `torch.save` files as outputs, and post-hoc EMAs."""

import argparse
import collections
import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from typer.testing import CliRunner

import thalweg
from forms import assert_identical
from thalweg.checkpoints import CheckpointError, average_checkpoints, open_checkpoint
from thalweg.checkpoints.formats import pickle_tree
from thalweg.cli import app

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mean(states):
    return {
        name: torch.stack([one[name].double() for one in states]).mean(0).to(value.dtype)
        if value.is_floating_point()
        else value
        for name, value in states[-1].items()
    }


def network():
    model = nn.Sequential(
        nn.Conv2d(3, 7, 3), nn.BatchNorm2d(7), nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 1)
    )
    model[3].weight = model[2].weight
    return model


def save_under_fsdp(folder):
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    optimizer, states = thalweg.optim.AdamW(model.parameters(), lr=0.1), []
    for number in range(2):
        model(torch.randn(4, 3, 7, 7, generator=torch.Generator().manual_seed(number))).sum().backward()
        optimizer.step()
        weights, state = get_state_dict(model, optimizer)
        dcp.save(
            {"app": {"model": weights, "optim": state}, "step": number}, checkpoint_id=f"{folder}/{number}"
        )
        states.append({k: getattr(v, "full_tensor", v.clone)() for k, v in weights.items()})
    return through_numpy(states)


def through_numpy(states):
    return [{name: value.numpy() for name, value in state.items()} for state in states]


def test_fsdp_checkpoints_average_with_each_other_and_with_files(ranks, tmp_path):
    states = [
        {k: torch.from_numpy(v) for k, v in one.items()} for one in ranks.run(3, save_under_fsdp, tmp_path)[0]
    ]
    torch.save(states[1], "whole.pt")
    for inputs in (["0", "1"], ["0", "whole.pt"]):
        average_checkpoints(inputs, "out.pt", force=True)
        assert_identical(dict(sorted(torch.load("out.pt").items())), dict(sorted(mean(states).items())))
        network().load_state_dict(torch.load("out.pt"))


def cut_tensors():
    whole = torch.arange(5 * 7 * 6).view(5, 7, 6)
    return {
        "a": whole.float(),
        "b": whole.bfloat16(),
        "c": whole.double().permute(2, 0, 1),
        "d": whole[:1] > 9,
    }


def save_cut(folder, form, together):
    mesh = init_device_mesh("cpu", (2, 2))
    places = [Shard(0), Shard(2)], [Replicate(), Shard(1)], [Shard(2), Shard(1)], [Shard(0), Shard(0)]
    state = {
        k: distribute_tensor(v, mesh, at) for (k, v), at in zip(cut_tensors().items(), places, strict=True)
    }
    writer = dcp.FileSystemWriter(folder, serialization_format=dcp.filesystem.SerializationFormat(form))
    dcp.save(state, storage_writer=writer, use_collectives=together)


def save_slices(folder):
    state = {"w": distribute_tensor(torch.ones(8, 8), init_device_mesh("cpu", (4,)), [Shard(0)])}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))


def test_ranks_slices_are_not_taken_for_checkpoints(ranks, tmp_path):
    ranks.run(4, save_slices, tmp_path / "slices")
    with pytest.raises(CheckpointError, match="one rank's slices"):
        average_checkpoints(Path("slices").rglob("*.safetensors"), "out.pt")


@pytest.mark.parametrize(
    ("form", "together"), [("torch_save", True), ("torch_save", False), ("safetensors", True)]
)
def test_any_range_of_any_sharding_is_read(form, together, ranks, tmp_path):
    ranks.run(4, save_cut, tmp_path / "cut", form, together)
    checkpoint, wholes = open_checkpoint("cut"), cut_tensors()

    @given(st.sampled_from(list(wholes)), st.integers(0, 210), st.integers(0, 210))
    def check(name, one, other):
        start, stop = sorted(min(end, wholes[name].numel()) for end in (one, other))
        assert_identical(checkpoint.read_range(name, start, stop), wholes[name].flatten()[start:stop])

    check()
    assert_identical({name: checkpoint.read(name) for name in wholes}, wholes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("run/.metadata").unlink(), "its save did not finish"),
        (lambda: Path("run/.metadata").write_bytes(Path("run/.metadata").read_bytes()[:200]), "cut short"),
        (lambda: Path("run/__0_0.distcp").unlink(), r"this shard, with '.*', is missing"),
        (
            lambda: Path("run/__0_0.distcp").write_bytes(Path("run/__0_0.distcp").read_bytes()[:-99]),
            "cut short",
        ),
    ],
)
def test_a_damaged_distributed_checkpoint_is_refused(damage, message):
    dcp.save(network().state_dict(), checkpoint_id="run")
    shutil.copytree("run", "good")
    damage()
    with pytest.raises(CheckpointError, match=message):
        average_checkpoints(["good", "run"], "out.pt", weights=[1, 2])
    assert sorted(path.name for path in Path().iterdir()) == ["good", "run"]


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_a_torch_file_comes_out_as_it_went_in(protocol, prefix):
    states, files = [], []
    for number in range(3):
        model = network().to(memory_format=torch.channels_last)
        model.register_buffer("empty", torch.zeros(0, 2))
        model.register_buffer("codes", torch.ones(3).to(torch.float8_e4m3fn))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(4, 3, 7, 7)).sum().backward()
        optimizer.step()
        states.append(model.state_dict())
        weights = model.state_dict(prefix=prefix)
        extras = [argparse.Namespace(lr=number), Point(1, {2}), np.float32(3), b"\xff", Path("a"), 2**70]
        files.append({"a/b": {7: weights}, "optimizer": optimizer.state_dict(), "extras": extras})
        files[-1]["loop"] = {"self": files[-1]["extras"]}
        torch.save(files[-1], f"{number}.pth", pickle_protocol=protocol)
    average_checkpoints(["0.pth", "1.pth", "2.pth"], "out.pth")
    assert zipfile.ZipFile("out.pth").testzip() is None
    loaded = torch.load("out.pth", weights_only=False, mmap=True)
    weights, expected = loaded["a/b"][7], mean(states)
    assert list(weights) == list(files[-1]["a/b"][7])
    assert weights._metadata == files[-1]["a/b"][7]._metadata
    for name, value in expected.items():
        assert weights[prefix + name].dtype == value.dtype
        assert weights[prefix + name].float().tolist() == value.float().tolist()
        assert weights[prefix + name].data_ptr() % 64 == 0
    assert weights[f"{prefix}2.weight"].data_ptr() == weights[f"{prefix}3.weight"].data_ptr()
    assert_identical(loaded["optimizer"], files[-1]["optimizer"])
    assert loaded["extras"] == files[-1]["extras"]
    assert loaded["loop"]["self"] is loaded["extras"]
    record = json.loads(open_checkpoint("out.pth").metadata["thalweg.average"])
    assert record["inputs"][0] == {"path": "0.pth", "key": "a/b/7", "coefficient": 1 / 3}


def test_a_torch_file_takes_other_dtypes_exclusions_and_inputs():
    flat = torch.arange(3_000_000.0)
    torch.save({"model": {"a": flat[:-5], "b": flat[-5:]}, "view": flat[:2]}, "first.pt")
    save_file({"a": flat[:-5] + 2, "b": flat[-5:].clone()}, "second.safetensors")
    average_checkpoints(["first.pt", "second.safetensors"], "out.pt", dtype="float64", exclude=["b"])
    assert_identical(torch.load("out.pt"), {"model": {"a": flat[:-5].double() + 1}, "view": flat[:2]})
    average_checkpoints(["second.safetensors"], "bare.bin")
    assert_identical(torch.load("bare.bin"), load_file("second.safetensors"))


def test_every_copy_of_the_model_is_averaged_and_the_rest_is_the_newest_files():
    for step in (5, 10, 15):
        sets = {
            "state_dict": {"w": torch.ones(2) * step},
            "state_dict_ema": {"module.w": torch.ones(2) * -step},
        }
        torch.save(sets | {"critic": {"v": torch.ones(2) * step}, "step": step}, f"step-{step}.pt")
    summary = average_checkpoints(sorted(Path().glob("*.pt")), "out.pt", key="state_dict")
    found = {
        key: next(iter(one.values()))[0] if key != "step" else one
        for key, one in torch.load("out.pt").items()
    }
    assert found == {"state_dict": 10, "state_dict_ema": -10, "critic": 15, "step": 15}
    assert (summary.averaged, summary.copied) == (("w", "state_dict_ema/w"), ("critic",))
    assert summary.template == Path("step-15.pt")


def test_pytorchs_averaged_model_keeps_its_count():
    model = torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2))
    model.n_averaged += 4
    torch.save(model.state_dict(), "in.pt")
    average_checkpoints(["in.pt"], "out.pt")
    assert_identical(torch.load("out.pt"), model.state_dict())


plain_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.builds(collections.OrderedDict, st.dictionaries(st.text(), inner))
        | st.builds(collections.deque, st.lists(inner))
        | st.builds(argparse.Namespace, value=inner)
        | st.builds(Point, inner, st.frozensets(st.integers()))
    ),
    max_leaves=12,
)


@given(plain_data, st.integers(2, 5))
def test_a_pickle_survives_as_a_tree(value, protocol):
    tree, found = pickle_tree.load_tree(pickle.dumps(value, protocol))
    assert pickle.loads(pickle_tree.dump_tree(tree, found)[0]) == value


def walk(save, steps=1000, every=50):
    model = nn.ParameterList([torch.zeros(500)])
    averages = {width: thalweg.EMA(model, sigma_rel=width) for width in (0.05, 0.1, 0.15)}
    for number in range(1, steps + 1):
        model[0].data += torch.randn(500)
        for width, average in averages.items():
            average.update()
            if number % every == 0 and width < 0.15:
                save(average.state_dict(), f"ema-{width}-{number}.pt")
    return model, {width: average.state_dict()["weights"]["0"] for width, average in averages.items()}


@pytest.mark.parametrize(
    "save", [torch.save, lambda state, path: dcp.save({"ema": state}, checkpoint_id=path)]
)
def test_an_emas_length_is_chosen_after_training(save):
    model, direct = walk(save)
    inputs = [*Path().glob("ema-*"), "ema-0.1-1000.pt"]
    result = CliRunner().invoke(app, ["average", *map(str, inputs), "--sigma-rel", "0.15", "-o", "out.pt"])
    assert "Counted once" in result.output
    assert "fit the profile of sigma_rel=0.15 to within 0." in result.output
    found = open_checkpoint("out.pt").read("0")
    assert (found - direct[0.15]).norm() < 0.004 * (direct[0.1] - direct[0.15]).norm()
    if save is torch.save:
        ema = thalweg.EMA(model)
        ema.load_state_dict(torch.load("out.pt"))
        assert_identical(ema.model_state_dict(), {"0": found})
        assert open_checkpoint("out.pt").snapshot[:2] == (1000, 0.15)


def test_snapshots_that_cannot_serve_are_named():
    model, _ = walk(torch.save, 2, 1)
    torch.save(model.state_dict(), "model.pt")
    shutil.copy("ema-0.1-2.pt", "other-run.pt")
    walk(torch.save, 2, 1)
    torch.save(torch.load("ema-0.05-2.pt") | {"start": 1}, "late.pt")
    for inputs, options, message in [
        (["ema-0.1-2.pt", "model.pt"], {}, r"model\.pt: is not the state_dict"),
        (["ema-0.1-2.pt", "other-run.pt"], {}, "its run is .* must be of one run"),
        (["ema-0.1-2.pt", "late.pt"], {}, "its start is"),
        (["ema-0.1-2.pt"], {"last": 1}, "takes no weights, ema or last"),
    ]:
        with pytest.raises(ValueError, match=message):
            average_checkpoints(inputs, "out.pt", sigma_rel=0.15, **options)
    with pytest.warns(UserWarning, match="miss the profile"):
        assert average_checkpoints(["ema-0.05-2.pt"], "out.pt", sigma_rel=0.2).profile_error > 1
