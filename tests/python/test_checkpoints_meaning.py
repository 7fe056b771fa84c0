"""Files as people really have them: rewritten, repeated, quantised, and with much else beside the weights."""

import collections
import enum
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import thalweg
from forms import assert_identical
from thalweg.checkpoints import CheckpointError, average_checkpoints, open_checkpoint


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def averaged(inputs, **options):
    return load_file(average_checkpoints(inputs, "out.safetensors", force=True, **options).output)


def read(path, key=None):
    checkpoint = open_checkpoint(path, key)
    return {name: checkpoint.read(name) for name in checkpoint.entries}


class Phase(enum.Enum):
    train = 1


class History(list):
    pass


Pair = collections.namedtuple("Pair", "x y")
BESIDE = [
    collections.deque([1.0, 2.0], maxlen=5),
    History([torch.ones(2)]),
    {Phase.train: 0.5, (1, 2): {3}},
    torch.eye(3).to_sparse(),
    Pair(1, frozenset("ab")),
    collections.defaultdict(list, a=[1]),
    collections.Counter("aab"),
    torch.device("cpu"),
    torch.Generator().get_state(),
    Path("x"),
    range(3),
    3j,
    b"\xff",
]
VIEWS = [
    lambda t: t,
    lambda t: t.T,
    lambda t: t[1:],
    lambda t: t[:, ::2],
    lambda t: t[:0],
    lambda t: t[1, 1],
    lambda t: t[:1].expand(3, -1),
    lambda t: t.conj(),
    lambda t: t.conj().imag if t.is_complex() else t,
    lambda t: torch.nn.Parameter(t, requires_grad=False),
]
DTYPES = [
    torch.float64,
    torch.float32,
    torch.bfloat16,
    torch.complex64,
    torch.int64,
    torch.bool,
    torch.uint16,
    torch.float8_e5m2,
]


def rezip(path, rng, compression):
    with zipfile.ZipFile(path) as archive:
        records = [(name.partition("/")[2], archive.read(name)) for name in archive.namelist()]
    rng.shuffle(records)
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.mkdir("other")
        for name, data in records:
            archive.writestr(f"other/{name}", data)


@given(
    tensors=st.lists(
        st.tuples(st.sampled_from(DTYPES), st.lists(st.sampled_from(VIEWS), min_size=1, max_size=3)),
        min_size=1,
        max_size=4,
    ),
    beside=st.lists(st.sampled_from(BESIDE), max_size=5),
    protocol=st.sampled_from([2, 3, 4, 5]),
    compression=st.sampled_from([None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]),
    rng=st.randoms(use_true_random=True),
)
def test_a_file_reads_as_torch_load_reads_it(tensors, beside, protocol, compression, rng):
    state = {"first.weight": torch.randn(3)}
    for number, (dtype, views) in enumerate(tensors):
        whole = (9 * torch.rand(4, 5, dtype=torch.complex64 if dtype.is_complex else None)).to(dtype)
        state |= {f"layer{number}.{i}": view(whole) for i, view in enumerate(views)}
    torch.save(
        {"model": state} | {f"other{i}": value for i, value in enumerate(beside)},
        "a.pt",
        pickle_protocol=protocol,
    )
    if compression is not None:
        rezip("a.pt", rng, compression)
    found, expected = read("a.pt"), torch.load("a.pt", weights_only=False)["model"]
    assert {name: (t.dtype, t.tolist()) for name, t in found.items()} == {
        name: (t.dtype, t.resolve_conj().resolve_neg().tolist()) for name, t in expected.items()
    }


def test_a_file_from_a_machine_of_the_other_byte_order():
    weights = torch.randn(5)
    torch.save({"w": torch.from_numpy(weights.numpy().byteswap())}, "a.pt")
    with zipfile.ZipFile("a.pt") as old, zipfile.ZipFile("b.pt", "w") as new:
        for name in old.namelist():
            new.writestr(
                name,
                {"little": "big", "big": "little"}[sys.byteorder]
                if name.endswith("byteorder")
                else old.read(name),
            )
    assert_identical(read("b.pt"), {"w": weights})


def test_a_view_past_its_record_is_refused():
    torch.save({"w": torch.ones(100)}, "a.pt")
    with zipfile.ZipFile("a.pt") as old, zipfile.ZipFile("b.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: 40 if "/data/" in name else None])
    with pytest.raises(CheckpointError, match="damaged"):
        open_checkpoint("b.pt")


def test_a_tensor_beside_the_weights_is_listed():
    torch.save({"model": {"a.weight": torch.ones(2)}, "centres": torch.ones(3)}, "a.pt")
    assert average_checkpoints(["a.pt"], "out.safetensors").left_out == ("centres",)


def test_the_state_of_our_own_average_stands_for_its_weights():
    model = torch.nn.Linear(2, 2)
    average = thalweg.EMA(model)
    average.update()
    torch.save({"model": torch.nn.Linear(2, 2).state_dict(), "ema": average.state_dict()}, "a.pt")
    torch.save(average.state_dict(), "b.pt")
    for found in (read("a.pt", "ema"), read("a.pt", "ema/weights"), read("b.pt")):
        assert_identical(found, dict(model.state_dict()))


@pytest.mark.parametrize("repeat", [os.link, shutil.copy, lambda old, new: torch.save(torch.load(old), new)])
def test_last_and_best_count_once(repeat):
    for epoch in (1, 2, 3):
        torch.save({"w": torch.full((40,), 3.0 * epoch)}, f"epoch-{epoch}.pt")
    repeat("epoch-3.pt", "last.pt")
    repeat("epoch-2.pt", "best.pt")
    inputs = sorted(Path().glob("*.pt"))
    assert averaged(inputs)["w"][0] == 6
    summary = average_checkpoints(inputs, "two.safetensors", last=2)
    assert load_file(summary.output)["w"][0] == 7.5
    assert [(a.stem, b.stem) for a, b in summary.repeats] == [("best", "epoch-2"), ("last", "epoch-3")]


@pytest.mark.parametrize(
    ("older", "newer", "is_clear"),
    [
        ("loss0_31-ep7", "loss0_21-ep9", False),
        ("m0_31-ep7", "m0_21-ep9", False),
        ("acc91-ep7", "acc88-ep9", False),
        ("epoch1-step900", "epoch2-step100", True),
        ("ep7-loss0_31", "ep9-loss0_21", True),
        ("ckpt_7_0.31", "ckpt_9_0.21", True),
        ("run-2024-01-31", "run-2024-02-01", True),
    ],
)
def test_the_newest_is_told_by_a_count_and_never_by_a_metric(older, newer, is_clear):
    for value, name in enumerate((older, newer)):
        torch.save({"w": torch.tensor([1.0 * value])}, f"{name}.pt")
    if is_clear:
        assert averaged([f"{newer}.pt", f"{older}.pt"], last=1)["w"] == 1
    else:
        with pytest.raises(ValueError, match="do not show"):
            averaged([f"{older}.pt", f"{newer}.pt"], last=1)


def test_force_spares_what_an_input_links_to():
    for name in ("out", "input"):
        Path(name).mkdir()
    save_file({"w": torch.ones(1)}, "out/model.safetensors")
    Path("input/model.safetensors").symlink_to("../out/model.safetensors")
    for output in ("out", "out/model.safetensors"):
        with pytest.raises(ValueError, match="would replace the input"):
            average_checkpoints(["input"], output, force=True)


@pytest.mark.parametrize("name", ["fc.weight._data", "fc.packed"])
def test_codes_that_differ_are_refused(name):
    for seed in (0, 1):
        scale = {f"{name.rpartition('.')[0]}._scale": torch.ones(4)}
        save_file({name: torch.randint(-99, 99, (4, 4), dtype=torch.int8)} | scale, f"{seed}.safetensors")
    with pytest.raises(CheckpointError, match="quantised"):
        averaged(["0.safetensors", "1.safetensors"])
    with pytest.raises(CheckpointError, match="quantised"):
        thalweg.Line("0.safetensors", "1.safetensors")


@pytest.mark.parametrize("scales", [{}, {"base.weight.absmax": torch.ones(4)}])
def test_a_packed_base_in_all_inputs_is_copied(scales):
    codes = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    for seed in range(3):
        save_file(
            {"base.weight": codes.view(torch.bfloat16), "w": torch.randn(3)} | scales, f"{seed}.safetensors"
        )
    inputs = [f"{seed}.safetensors" for seed in range(3)]
    assert torch.equal(averaged(inputs)["base.weight"].view(torch.int16), codes)
    assert torch.equal(thalweg.Plane(*inputs).point(0.1, 0.1)["base.weight"].view(torch.int16), codes)


@pytest.mark.parametrize("count", [2, 6])
def test_unequal_weights_on_16_bit_neighbours_are_unbiased(count):
    start = torch.randn(600_000).bfloat16()
    end = (start.view(torch.int16) + 1).view(torch.bfloat16)
    save_file({"w": start}, "a.safetensors")
    save_file({"w": end}, "b.safetensors")
    inputs, weights = ["a.safetensors", "b.safetensors"] * (count // 2), [3, 1] * (count // 2)
    mixed = averaged(inputs, weights=weights)["w"]
    assert ((mixed == start) | (mixed == end)).all()
    assert (mixed == end).float().mean() == pytest.approx(0.25, abs=0.005)
    assert torch.equal(averaged(inputs, weights=weights)["w"], mixed)
    assert torch.equal(averaged(inputs[:2])["w"], ((start.double() + end.double()) / 2).bfloat16())
    assert torch.equal(
        averaged(inputs[:2], weights=[3, 1], dtype="float32")["w"], 0.75 * start.float() + 0.25 * end.float()
    )


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_of_weights_is_listed_and_checksums_may_be_off(kind):
    torch.serialization.set_crc32_options(False)
    try:
        for number in (1.0, 3.0):
            weight = torch.full((2,), number)
            torch.save(
                {"model": {"weight": weight}, "ema": {"shadow_params": kind([weight + 1])}}, f"{number:g}.pt"
            )
    finally:
        torch.serialization.set_crc32_options(True)
    assert average_checkpoints(["1.pt", "3.pt"], "out.pt").copied == ("ema/shadow_params",)
    assert torch.load("out.pt")["model"]["weight"].tolist() == [2, 2]
    assert average_checkpoints(["1.pt", "3.pt"], "out.safetensors").left_out == ("ema/shadow_params",)
