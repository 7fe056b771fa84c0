"""Averages of files, against float64 sums, PyTorch's own averager and the libraries that load them."""

import json
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

from benchmarks import files
from thalweg._whole_file import whole_file
from thalweg.checkpoints import CheckpointError, average_checkpoints, open_checkpoint
from thalweg.checkpoints._combine import PIECE

OUT = "out.safetensors"
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(*states):
    """Write the states in both formats by turns."""
    paths = [f"step-{i}.{'pt' if i % 2 else 'safetensors'}" for i in range(len(states))]
    for state, path in zip(states, paths, strict=True):
        (torch.save if path.endswith("pt") else save_file)(state, path)
    return paths


def scalars(**values):
    for name, value in values.items():
        torch.save({"w": torch.tensor([float(value)])}, name)
    return list(values)


def averaged(paths, **options):
    average_checkpoints(paths, OUT, force=True, **options)
    return load_file(OUT)


def listing():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refused(error, message, paths, output=OUT, **options):
    before = listing()
    with pytest.raises(error, match=message):
        average_checkpoints(paths, output, **options)
    assert listing() == before


def record(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["thalweg.average"])


@given(
    st.lists(st.floats(-2, 2), min_size=1, max_size=10),
    st.sampled_from(FLOATS[1:]),
    st.lists(st.integers(0, 4), max_size=3),
)
def test_result_is_the_nearest_value_to_the_exact_sum(weights, dtype, shape):
    tensors = [torch.randn(shape).to(dtype) for _ in weights]
    result = averaged(saved(*({"w": t} for t in tensors)), weights=weights, normalize=False)["w"]
    assert (result.dtype, list(result.shape)) == (dtype, shape)
    neighbours = [torch.nextafter(result, torch.full_like(result, end)) for end in (-math.inf, math.inf)]
    for value, below, above, *terms in zip(
        *(t.flatten().tolist() for t in (result, *neighbours, *tensors)), strict=True
    ):
        exact = sum(Fraction(weight) * Fraction(term) for weight, term in zip(weights, terms, strict=True))
        error, *others = (abs(exact - Fraction(x)) for x in (value, below, above))
        if dtype.itemsize == 2 and len(set(weights)) > 1:  # Rounding is stochastic.
            assert below - 1e-13 < exact < above + 1e-13
        else:
            assert error <= min(others) + Fraction(1e-13)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.complex64])
def test_tensors_of_several_pieces(dtype):
    states = [
        {"w": torch.randn(3, PIECE - 7, dtype=dtype), "ids": torch.randint(99, (PIECE + 1,)).short()}
        for _ in range(6)
    ]
    states[1]["w"] = states[1]["w"].T.contiguous().T
    result = averaged(saved(*states))
    wide = torch.promote_types(dtype, torch.float64)
    exact = sum(state["w"].to(wide) * (1 / 6) for state in states)
    torch.testing.assert_close(result["w"], exact.to(dtype), rtol=2 * torch.finfo(dtype).eps, atol=1e-15)
    assert torch.equal(result["ids"], states[-1]["ids"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count", [3, 7])
def test_identical_files_give_the_same_bits(dtype, count):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[~values.isnan()]
    result = averaged(saved(*[{"w": values}] * count))["w"]
    assert torch.equal(result.view(torch.int16), values.view(torch.int16))


def test_integers_and_masks_are_the_last_files():
    states = [
        {
            "w": torch.ones(3).half(),
            "position_ids": torch.arange(77),
            "mask": torch.rand(5) < 0.5,
            "count": torch.tensor(2**53 + i),
            "empty": torch.empty(0, 3),
        }
        for i in range(3)
    ]
    summary = average_checkpoints(saved(*states), OUT)
    torch.testing.assert_close(load_file(OUT), states[-1], rtol=0, atol=0)
    assert set(summary.copied) == {"position_ids", "mask", "count"}
    assert not summary.stale_batch_norm


def test_mixed_dtypes_lose_nothing():
    paths = saved({"w": torch.tensor([2.0**20]).bfloat16()}, {"w": torch.tensor([1.0]).half()})
    assert average_checkpoints(paths, OUT).promoted == ("w",)
    assert load_file(OUT)["w"].tolist() == [2**19 + 0.5]


def test_ema_is_pytorchs():
    models = [nn.Linear(3, 2) for _ in range(6)]
    peer = torch.optim.swa_utils.AveragedModel(
        models[0], multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7)
    )
    for model in models:
        peer.update_parameters(model)
    result = averaged(saved(*(model.state_dict() for model in models)), ema=0.7)
    torch.testing.assert_close(result, dict(peer.module.state_dict()))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 7),
        ({"last": 2}, 9.5),
        ({"last": 1}, 10),
        ({"ema": 0.5}, 7.75),
        ({"ema": 0}, 10),
        ({"ema": 0.75, "last": 2}, 9.25),
        ({"ema": 0.5, "keep_order": True}, 7.5),
        ({"weights": [2, 1, 1]}, 5.75),
        ({"weights": [1, 3], "last": 2}, 9.75),
        ({"weights": [-1, 1, 0], "normalize": False}, 8),
    ],
)
def test_coefficients_and_order(options, expected):
    assert averaged(scalars(**{"step-2": 2, "step-10": 10, "step-9": 9}), **options)["w"].item() == expected


@pytest.mark.parametrize(
    "names", [["warmup", "final"], ["last", "step-1", "step-2"], ["loss=0.4-epoch=1", "loss=0.3-epoch=2"]]
)
def test_order_is_not_guessed(names):
    refused(ValueError, "--keep-order", scalars(**dict.fromkeys(names, 1)), ema=0.5)


def test_metric_after_the_epoch_is_harmless():
    paths = scalars(**{"v1.5-epoch=10-loss=0.3.ckpt": 10, "v1.5-epoch=9-loss=0.45.ckpt": 9})
    assert averaged(paths, last=1) == {"w": 10}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2]}, "need 3 weights"),
        ({"weights": [1, math.nan, 1]}, "finite"),
        ({"weights": [0.1, 0.2, -0.3]}, "positive sum"),
        ({"weights": [-1, -1, -1]}, "positive sum"),
        ({"weights": [1, 1, 1], "ema": 0.5}, "give one of them"),
        ({"normalize": False}, "only when weights"),
        ({"ema": 1}, "less than 1"),
        ({"ema": math.nan}, "less than 1"),
        ({"last": 0}, "from 1 to 3"),
        ({"last": 4}, "from 1 to 3"),
        ({"key": "ema"}, "chooses nothing"),
        ({"exclude": ["head.*"]}, "no tensor matches"),
        ({"exclude": ["*"]}, "every tensor"),
    ],
)
def test_bad_options(options, message):
    refused(ValueError, message, scalars(a=1, b=2, c=3), **options)


def test_one_file_is_not_counted_twice_by_accident():
    scalars(a=0, b=3)
    Path("last").symlink_to("b")
    assert averaged(["a", "b", "b"])["w"].item() == 1.5
    assert averaged(["a", "b", "last"])["w"].item() == 1.5
    assert averaged(["a", "b", "b"], weights=[1, 1, 1])["w"].item() == 2
    assert averaged(["b", "b", "b"])["w"].item() == 3


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("value", "message"), [(math.nan, "a NaN"), (-math.inf, "an infinity")])
@pytest.mark.parametrize(("which", "place"), [(0, 0), (1, PIECE // 2 + 3), (4, PIECE + 1)])
def test_non_finite_value_names_file_and_tensor(dtype, value, message, which, place):
    states = [{"a": torch.ones(2), "b": torch.ones(PIECE + 2, dtype=dtype)} for _ in range(5)]
    states[which]["b"][place] = value
    paths = saved(*states)
    refused(CheckpointError, f"^{paths[which]}: tensor 'b' holds {message}", paths)


def test_shared_infinities_are_kept_and_overflow_is_refused():
    paths = saved(*({"w": torch.tensor([-math.inf, x]).half()} for x in (2e4, 6e4)))
    assert averaged(paths, weights=[2, -1])["w"].tolist() == [-math.inf, -20000]
    refused(CheckpointError, "'w' overflows torch.float16", paths, weights=[-1, 2], force=True)


@pytest.mark.parametrize(
    ("name", "dtype"), [("q.weight", torch.int8), ("q.qweight", torch.int32), ("w", torch.float8_e4m3fn)]
)
def test_quantised_weights_must_be_frozen(name, dtype):
    codes = torch.arange(4).to(dtype)
    result = averaged(saved(*({name: codes, "head": torch.tensor(x)} for x in (1.0, 3.0))))
    assert (result[name].float().tolist(), result["head"].item()) == ([0, 1, 2, 3], 2)
    paths = saved({name: codes}, {name: torch.ones(4).to(dtype)})
    refused(CheckpointError, "quantised weights cannot be averaged", paths, force=True)


def test_excluding_what_does_not_fit():
    paths = saved(
        {"w": torch.ones(1), "head.w": torch.ones(2)}, {"w": torch.zeros(1), "head.w": torch.ones(3)}
    )
    refused(CheckpointError, r"step-1\.pt: tensor 'head\.w' has shape", paths)
    assert averaged(paths, exclude=["head.*"]) == {"w": 0.5}


def tied(value):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = nn.init.constant_(model[0].weight, value)
    return model


def test_tied_weights_load_as_the_inputs_did():
    save_model(tied(0), "a.safetensors")
    save_model(tied(1), "b.safetensors")
    torch.save(tied(3).state_dict(), "c.pt")
    model = tied(9)
    averaged(["a.safetensors", "b.safetensors"])
    load_model(model, OUT)
    assert model[1].weight.unique().tolist() == [0.5]
    assert open_checkpoint(OUT).ties == [("0.weight", "1.weight")]
    model.load_state_dict(averaged(["c.pt", "b.safetensors"]))
    assert model[1].weight.unique().tolist() == [2]


def test_output_records_its_making_as_version_1_did():
    fixture = Path(__file__).parents[1] / "fixtures/soup-v1.safetensors"
    save_file({"w": torch.tensor([1.0, 2.0])}, "a.safetensors")
    torch.save({"model": {"w": torch.tensor([5.0, 6.0])}}, "b.pt")
    result = averaged(["a.safetensors", "b.pt"], weights=[3, 1])
    assert result["w"].tolist() == open_checkpoint(fixture).read("w").tolist() == [2, 3]
    assert record(OUT) == record(fixture)
    assert record(OUT)["inputs"][1] == {"path": "b.pt", "key": "model", "coefficient": 0.25}


def test_metadata_is_kept_where_the_inputs_agree():
    for step in "12":
        save_file({"w": torch.ones(1)}, step, metadata={"alpha": "16", "step": step})
    averaged(["1", "2"])
    assert open_checkpoint(OUT).metadata.keys() == {"alpha", "format", "thalweg.average"}


def test_nothing_is_replaced_unasked_and_no_input_ever():
    paths = saved({"w": torch.ones(1)}, {"w": torch.zeros(1)})
    Path(OUT).write_text("precious")
    refused(FileExistsError, "already exists", paths)
    refused(ValueError, "would replace the input", paths, paths[0], force=True)
    refused(ValueError, "would replace the input", paths, paths[0], force=True, last=1)
    refused(ValueError, "would replace the input", paths, ".", force=True)
    refused(ValueError, "there is none", paths, "folder")
    refused(FileNotFoundError, "does not exist", paths, "absent/out.safetensors")
    assert averaged(paths) == {"w": 0.5}


@pytest.mark.parametrize("folder", [False, True])
def test_whole_file_keeps_the_old_after_an_interruption(folder):
    def write(text, *, force, then=lambda: None):
        with whole_file("out", force=force, folder=folder) as draft:
            (draft / "a" if folder else draft).write_text(text)
            then()

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(FileExistsError):
        write("slow", force=False, then=lambda: write("old", force=False))
    with pytest.raises(KeyboardInterrupt):
        write("new", force=True, then=interrupt)
    result = Path("out/a" if folder else "out")
    assert result.read_text() == "old"
    write("new", force=True)
    assert (result.read_text(), os.listdir()) == ("new", ["out"])  # noqa: PTH208


def test_threads_are_left_as_they_were():
    before = torch.get_num_threads(), threading.active_count()
    averaged(scalars(a=1, b=2))
    assert (torch.get_num_threads(), threading.active_count()) == before
    with ThreadPoolExecutor() as pool:
        assert pool.submit(torch.get_num_threads).result() == before[0]


def test_memory_does_not_follow_the_input(tmp_path):
    paths = files.write_inputs(tmp_path, count=5, tensors=1, megabytes=160, sparse=True)
    assert files.peak_megabytes(paths, tmp_path / OUT) < 128


@pytest.fixture
def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return lambda: transformers.GPT2LMHeadModel(config).eval()


def save_as_bin(model, folder, *, sharded):
    """As transformers did before safetensors: both names of a tied weight."""
    model.config.save_pretrained(folder)
    state = model.state_dict()
    if not sharded:
        torch.save(state, f"{folder}/pytorch_model.bin")
        return
    weight_map = {name: f"pytorch_model-0000{1 + ('.h.' in name)}-of-00002.bin" for name in state}
    for file in set(weight_map.values()):
        torch.save({name: state[name] for name in state if weight_map[name] == file}, f"{folder}/{file}")
    Path(folder, "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


LAYOUTS = {
    "whole": lambda model, path: model.save_pretrained(path),
    "shards": lambda model, path: model.save_pretrained(path, max_shard_size="4KB"),
    "small-shards": lambda model, path: model.save_pretrained(path, max_shard_size="2KB"),
    "bin": lambda model, path: save_as_bin(model, path, sharded=False),
    "bin-shards": lambda model, path: save_as_bin(model, path, sharded=True),
    "file": lambda model, path: torch.save({"model": model.state_dict()}, path),
}


@pytest.mark.parametrize(
    "layouts",
    ["shards whole", "whole small-shards shards", "shards bin", "whole bin-shards", "bin whole file"],
)
def test_from_pretrained_opens_the_folder(gpt2, layouts):
    models = {layout: gpt2() for layout in layouts.split()}
    for layout, model in models.items():
        LAYOUTS[layout](model, layout)
    average_checkpoints(list(models), "soup")

    expected = gpt2()
    for name, param in expected.named_parameters():
        param.data = torch.stack([model.get_parameter(name) for model in models.values()]).mean(0)
    soup, info = type(expected).from_pretrained("soup", output_loading_info=True)
    assert not any(info.values())
    assert soup.lm_head.weight is soup.transformer.wte.weight
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(soup(tokens).logits, expected(tokens).logits)
    assert Path("soup/model.safetensors.index.json").exists() == layouts.endswith("shards")


def test_folder_gets_the_tokenizer_and_no_training_state():
    for number in (1, 2):
        folder = Path(f"run/checkpoint-{number}")
        (folder / "1_Pooling").mkdir(parents=True)
        save_file({"w": torch.tensor([float(number)])}, folder / "adapter_model.safetensors")
        for name in ("adapter_config.json", "1_Pooling/config.json", "optimizer.pt", "trainer_state.json"):
            (folder / name).write_text(str(number))
        (folder / "merges.txt").symlink_to("../../blob")
    Path("blob").write_text("a b")
    paths = sorted(Path("run").iterdir())
    Path("soup").mkdir()
    assert average_checkpoints(paths, "soup").left_out == ("optimizer.pt", "trainer_state.json")
    written = {str(path.relative_to("soup")) for path in Path("soup").rglob("*.*") if not path.is_symlink()}
    assert written == {
        "adapter_model.safetensors",
        "adapter_config.json",
        "1_Pooling/config.json",
        "merges.txt",
    }
    assert Path("soup/adapter_config.json").read_text() == "2"

    refused(FileExistsError, "already exists", paths, "soup")
    refused(ValueError, "would replace the input", paths, "run", force=True)
    refused(ValueError, "would replace the input", paths, paths[0] / "adapter_model.safetensors", force=True)
    Path("soup/model-00001-of-00002.safetensors").touch()
    average_checkpoints(paths, "soup", last=1, force=True)
    assert [load_file(path) for path in Path("soup").glob("*.safetensors")] == [{"w": 2}]
    Path("soup/notes.md").touch()
    refused(ValueError, r"would lose notes\.md", paths, "soup", force=True)
