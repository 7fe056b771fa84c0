"""Checkpoint files as people save them, and as they get damaged."""

import argparse
import collections
import json
import pathlib
import random
import re
import shutil
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file, save_model
from torch import nn

from thalweg.checkpoints import (
    CheckpointError,
    match_checkpoints,
    natural_order,
    open_checkpoint,
    plain_names,
    wrap_state_dict,
)

INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def assert_holds(checkpoint, state):
    found = {name: checkpoint.read(name) for name in checkpoint.entries}
    torch.testing.assert_close(found, dict(state), rtol=0, atol=0)


def refused(path, message, **options):
    with pytest.raises(CheckpointError, match=message) as caught:
        open_checkpoint(path, **options)
    assert str(caught.value).startswith(str(path))
    assert "\n" not in str(caught.value)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def optimizer_state():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


class Config(dict):
    pass


WRAPPINGS = {
    "bare": lambda s: s,
    "DDP": lambda s: prefixed("module.", s),
    "AveragedModel": lambda s: {"n_averaged": torch.tensor(3), **prefixed("module.", s)},
    "compiled DDP": lambda s: prefixed("_orig_mod.module.", s),
    "DDP of compiled": lambda s: {"state_dict": prefixed("module._orig_mod.", s)},
    "compiled layers": lambda s: {name.replace(".", "._orig_mod."): tensor for name, tensor in s.items()},
    "parameters": lambda s: {name: nn.Parameter(t, t.is_floating_point()) for name, t in s.items()},
    "epoch among the weights": lambda s: {**s, "epoch": 3, "0._extra_state": {"scale": torch.ones(2)}},
    "beside an optimizer": lambda s: {"model": s, "opt": optimizer_state(), "epoch": 3, "ema": None},
    "beside metrics": lambda s: {"net": s, "losses": torch.ones(9), "best": {"top1": torch.tensor(0.5)}},
    "beside random states": lambda s: {"model_state_dict": s, "rng": {"cpu": torch.get_rng_state()}},
    "two deep": lambda s: {"state": {"model": s, "optimizers": {"Adam": optimizer_state()}}},
    "in a dict subclass": lambda s: Config(model=Config(s)),
    "beside objects": lambda s: {
        "model": s,
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs")),
        "accuracy": np.float64(0.9),
        "numpy": np.random.get_state(),
        "python": random.getstate(),
        "history": collections.defaultdict(list, loss=[1.0]),
        "loss": nn.CrossEntropyLoss(),
    },
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_weights_are_found(wrapping):
    state = network().state_dict()
    saved = WRAPPINGS[wrapping](state)
    torch.save(saved, "a.pt")
    assert_holds(open_checkpoint("a.pt"), state)
    assert_holds(wrap_state_dict(saved), state)
    assert "thalweg" not in repr(torch.serialization.get_safe_globals())


def test_format_is_told_by_contents():
    state = network().state_dict()
    save_file(prefixed("module.", state), "a.bin")
    torch.save(state, "a.safetensors")
    assert_holds(open_checkpoint("a.safetensors"), state)
    torch.save({"model": state}, "old.pth", _use_new_zipfile_serialization=False)
    assert_holds(open_checkpoint("a.bin"), state)
    refused("old.pth", "before 1.6.*save it again")


@pytest.mark.filterwarnings("ignore")
def test_lightning_checkpoint():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, data, args):
            super().__init__()
            self.save_hyperparameters()
            self.net = network()

        def training_step(self, batch):
            loss = self.net(batch).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]

    module = Module(pathlib.Path("data"), argparse.Namespace(width=4))
    saver = lightning.pytorch.callbacks.ModelCheckpoint(".", monitor="loss")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[saver], **quiet).fit(
        module, torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4)
    )
    assert_holds(open_checkpoint(saver.best_model_path), module.state_dict())


@pytest.mark.parametrize("name", ["ema", "optimized_model", "callbacks/EMA"])
def test_two_candidates_need_a_key(name):
    model, other = network().state_dict(), network().state_dict()
    outer, _, inner = name.partition("/")
    torch.save({"model": model, outer: {inner: other} if inner else other}, "a.pt")
    refused("a.pt", f"'model', '{name}'; choose with --key")
    refused("a.pt", f"no weights under 'typo'.*'model', '{name}'", key="typo")
    assert_holds(open_checkpoint("a.pt", key=name), other)
    assert_holds(open_checkpoint("a.pt", key="model"), model)


def test_weights_at_the_top_can_be_chosen():
    model = network().state_dict()
    torch.save({**model, "ema": network().state_dict()}, "a.pt")
    refused("a.pt", r"'\.', 'ema'")
    assert_holds(open_checkpoint("a.pt", key="."), model)


def test_dict_that_holds_itself():
    state = network().state_dict()
    saved = {"model": state}
    saved |= dict.fromkeys(range(1000), saved)
    assert_holds(wrap_state_dict(saved), state)


def test_names():
    assert list(plain_names(["module.w", "head.w", "my_orig_mod.w"]).values()) == [
        "module.w",
        "head.w",
        "my_orig_mod.w",
    ]
    with pytest.raises(CheckpointError, match="both stand for 'w'"):
        plain_names(["w", "_orig_mod.w"])
    assert natural_order(["s-10.pt", "./s-9.pt", "s-2.pt"]) == ["s-2.pt", "./s-9.pt", "s-10.pt"]


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_no_code_runs():
    state = network().state_dict()
    pathlib.Path("marker").touch()
    saved = {"model": state, "hook": Call(shutil.copyfile, "marker", "ran")}
    torch.save(saved, "a.pt")
    assert_holds(open_checkpoint("a.pt"), state)
    assert not pathlib.Path("ran").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (network, "whole pickled model"),
        (lambda: {"model": network(), "ema": network().state_dict()}, "whole pickled model"),
        (lambda: torch.ones(3), "holds a Tensor, not a state dict"),
        (lambda: {"epoch": 3}, "holds no weights"),
        (optimizer_state, "holds no weights"),
        (lambda: {"w": torch.eye(2).to_sparse()}, "'w' is sparse"),
        (lambda: {"w": torch.ones(2, device="meta")}, "'w' is on the meta device"),
        (lambda: {"a.w": torch.ones(2), "b.w": np.ones(2)}, "'b.w' is not a plain tensor"),
    ],
)
def test_what_is_not_weights_is_refused(make, message):
    torch.save(make(), "a.pt")
    refused("a.pt", message)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>404</title>", "neither a safetensors file"),
        (b"\xff" * 8 + b"{}", "damaged"),
    ],
)
def test_other_files_are_refused(contents, message):
    pathlib.Path("a.safetensors").write_bytes(contents)
    refused("a.safetensors", message)


def test_other_paths_are_refused():
    refused("absent.pt", "No such file")
    pathlib.Path("run").mkdir()
    refused("run", "folder with no model.safetensors")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("notes/a.txt", "text")
    refused("a.zip", "archive that torch.save did not write")


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_file_cut_short_anywhere(save):
    path, state = pathlib.Path("a"), network().state_dict()
    save(state, path)
    whole = path.read_bytes()
    for length in [*range(12, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        refused(path, "damaged")


def test_file_replaced_after_opening():
    save_file({"w": torch.zeros(4)}, "last.safetensors")
    checkpoint = open_checkpoint("last.safetensors")
    save_file({"w": torch.ones(4)}, "next.safetensors")
    pathlib.Path("next.safetensors").replace("last.safetensors")
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        checkpoint.read("w")


def sharded(weight_map):
    folder = pathlib.Path("m")
    folder.mkdir()
    state = {"a": torch.ones(2), "b": torch.zeros(3), "c": torch.tensor(7)}
    save_file({"a": state["a"]}, folder / "1.safetensors")
    save_file({"b": state["b"], "c": state["c"]}, folder / "2.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return state


def test_shards_behind_links():
    state = sharded({"a": "1.safetensors", "b": "2.safetensors"})
    pathlib.Path("m/1.safetensors").rename("blob")
    pathlib.Path("m/1.safetensors").symlink_to("../blob")
    assert_holds(open_checkpoint("m"), state)
    assert_holds(open_checkpoint(f"m/{INDEX}"), state)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "3.safetensors"}, r"3\.safetensors: this shard, with tensor 'a', is missing"),
        ({"a": "2.safetensors"}, r"2\.safetensors: lacks tensor 'a'"),
        ({"a": "../m/1.safetensors"}, "tensor 'a' outside its folder"),
        ({"a": None}, "no 'weight_map'"),
        ([], "no 'weight_map'"),
        ({}, "holds no weights"),
    ],
)
def test_bad_index(weight_map, message):
    sharded(weight_map)
    refused("m", message)


def test_index_with_an_absolute_path_or_bad_json(tmp_path):
    sharded({"a": str(tmp_path / "m/1.safetensors")})
    refused("m", "tensor 'a' outside its folder")
    pathlib.Path("m", INDEX).write_text('{"weight_map": {')
    refused("m", "not valid JSON")


@given(st.lists(st.integers(0, 4), max_size=4), st.randoms(), st.sampled_from([torch.bfloat16, torch.int64]))
def test_any_range_of_any_layout(tmp_path_factory, shape, rng, dtype):
    base = (torch.randn([2 * size for size in shape]) * 100).to(dtype)
    tensor = base[(slice(None, None, 2),) * len(shape)].permute(rng.sample(range(len(shape)), len(shape)))
    folder = tmp_path_factory.mktemp("range")
    torch.save({"w": tensor}, folder / "a.pt")
    save_file({"pad": torch.ones(3), "w": tensor.contiguous()}, folder / "a.safetensors")
    start = rng.randint(0, tensor.numel())
    stop = rng.randint(start, tensor.numel())
    buffer = torch.empty(256, dtype=torch.float64)
    for name in ("a.pt", "a.safetensors"):
        checkpoint = open_checkpoint(folder / name)
        values = checkpoint.read_range("w", start, stop, buffer)
        assert torch.equal(values, tensor.flatten()[start:stop])
        assert start == stop or values.data_ptr() == buffer.data_ptr()
        assert torch.equal(checkpoint.read("w"), tensor)
        with pytest.raises(IndexError):
            checkpoint.read_range("w", 0, tensor.numel() + 1)


def test_state_dict_on_a_device(device):
    state = network().state_dict()
    assert_holds(wrap_state_dict({name: tensor.to(device) for name, tensor in state.items()}), state)


def test_ties():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    torch.save(model.state_dict(), "both.pt")
    save_model(model, "noted.safetensors")
    save_file({"1.weight": model[1].weight}, "dropped.safetensors")
    for checkpoint in match_checkpoints([open_checkpoint(p) for p in ("dropped.safetensors", "both.pt")]):
        assert_holds(checkpoint, model.state_dict())
    for path in ("both.pt", "noted.safetensors"):
        assert open_checkpoint(path).ties == [("0.weight", "1.weight")]


def test_views_of_one_buffer_are_not_tied():
    flat = torch.randn(8)
    square = flat[:4].view(2, 2)
    state = {"a": flat[:4], "b": flat[4:], "c": square, "d": square.T, "e": flat[:0], "f": flat[:0]}
    torch.save(state, "a.pt")
    assert open_checkpoint("a.pt").ties == []
    assert_holds(open_checkpoint("a.pt"), state)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"w": torch.ones(2)}, "two: lacks tensor 'b', which one has"),
        (
            {"w": torch.ones(2), "b": torch.ones(1), "x": torch.ones(1)},
            "one: lacks tensor 'x', which two has",
        ),
        ({"w": torch.ones(2, 1), "b": torch.ones(1)}, "two: tensor 'w' has shape [2, 1], but [2] in one"),
        ({"w": torch.ones(2).char(), "b": torch.ones(1)}, "two: tensor 'w' is torch.int8, but torch.float32"),
    ],
)
def test_mismatch(other, message):
    first = wrap_state_dict({"w": torch.ones(2), "b": torch.ones(1)}, "one")
    with pytest.raises(CheckpointError, match=re.escape(message)):
        match_checkpoints([first, wrap_state_dict(other, "two")])
