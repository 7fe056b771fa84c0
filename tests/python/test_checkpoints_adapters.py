"""What may be a factor of an adapter, or its scale, is combined exactly or refused."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from thalweg.checkpoints import CheckpointError, average_checkpoints


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def averaged(states, **options):
    for number, state in enumerate(states):
        save_file(state, f"{number}.safetensors")
    average_checkpoints([f"{n}.safetensors" for n in range(len(states))], "out.safetensors", **options)
    return load_file("out.safetensors")


def adapter(down, up):
    """Of rank 1, in factors with room for 2, so that a mean of two fits."""
    return {down: torch.randn(1, 16).repeat(2, 1), up: torch.randn(12, 2)}


@pytest.mark.parametrize("down", ["qkv_lora1.down.weight", "q.lora_a.weight", "q.lora.down.weight"])
def test_known_factors_are_exact(down):
    up = down.replace("down", "up").replace("_a", "_b")
    states = [adapter(down, up) for _ in range(2)]
    result = averaged(states, rank=2)
    torch.testing.assert_close(result[up] @ result[down], sum(one[up] @ one[down] for one in states) / 2)


@pytest.mark.parametrize("weights", [[1, 1], [2]])
def test_kohyas_alpha_is_not_summed(weights):
    down, up, alpha = (f"lora_unet_q.{name}" for name in ("lora_down.weight", "lora_up.weight", "alpha"))
    states = [adapter(down, up) | {alpha: torch.tensor(4.0)} for _ in weights]
    result = averaged(states, rank=2, weights=weights, normalize=False)
    updates = [one[alpha] * one[up] @ one[down] for one in (result, *states)]
    torch.testing.assert_close(updates[0], weights[0] * sum(updates[1:]))


@pytest.mark.parametrize(
    "shapes",
    [
        {"q.u": (2, 16), "q.v": (12, 2)},
        {"q.left": (16, 2), "q.right": (2, 12), "head.weight": (3, 12), "head.bias": (3,)},
        {"q.lora_a": (16, 2), "q.lora_b": (2, 16)},
        {"q.lora_A": (16, 2), "q.lora_B": (2, 16)},
        {
            "lora_q.lora_down.weight": (2, 16),
            "lora_q.lora_mid.weight": (2, 2),
            "lora_q.lora_up.weight": (16, 2),
        },
        {f"{n}.{side}": shape for n in "qkv" for side, shape in (("a", (2, 16)), ("b", (16, 2)))}
        | {"head.bias": (2,)},
        {"q.lora_A.weight": (2, 16), "q.lora_B.weight": (12, 2), "q.scaling": ()},
        {"lora_q.lokr_w1": (4, 4), "lora_q.lokr_w2": (4, 4)},
    ],
)
def test_other_factors_are_refused_unless_asked_for(shapes):
    frozen = {"q.weight": torch.randn(12, 16), "k.weight": torch.randn(16, 16)}
    states = [frozen | {name: torch.randn(shape) for name, shape in shapes.items()} for _ in range(2)]
    with pytest.raises(CheckpointError, match=r"merge each adapter.*--elementwise"):
        averaged(states, rank=2 if "lora_q.lora_up.weight" in shapes else None)
    result = averaged(states, elementwise=True)
    torch.testing.assert_close(result, {name: (states[0][name] + states[1][name]) / 2 for name in result})


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(32, 4), nn.ReLU(), nn.Linear(4, 32)),
        lambda: nn.TransformerEncoderLayer(8, 2, 64, bias=False),
    ],
)
def test_a_models_own_bottleneck_is_no_adapter(make):
    states = [make().state_dict() for _ in range(2)]
    assert averaged(states).keys() == states[0].keys()
