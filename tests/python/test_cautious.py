"""`cautious_weight_decay`, beside the same rule with no decay and a mask that is applied by hand."""

import pytest
import torch

from forms import parameter, step
from peers import FlatAdamW
from thalweg import optim

RULES = {
    "AdamW": {},
    "Adam": {"decoupled_weight_decay": True, "amsgrad": True},
    "NAdam": {"decoupled_weight_decay": True},
    "RAdam": {"decoupled_weight_decay": True},
    "Lion": {"maximize": True},
    "AdEMAMix": {},
    "Adafactor": {"scale_parameter": False},
    "SGD": {},
    "Muon": {},
    "NorMuon": {},
}


def assert_masked(name, device, dtype, tolerance):
    start = torch.randn(40, 33, dtype=dtype)
    ours, plain = parameter(start, device), parameter(start, device)
    cautious = getattr(optim, name)(
        [ours], lr=0.05, weight_decay=0.5, cautious_weight_decay=True, **RULES[name]
    )
    undecayed = getattr(optim, name)([plain], lr=0.05, weight_decay=0, **RULES[name])
    for grad in torch.randn(8, *start.shape, dtype=dtype):
        before = ours.detach().clone()
        plain.detach().copy_(before)
        step(cautious, grad)
        step(undecayed, grad)
        expected = plain - 0.025 * before * ((before - plain) * before >= 0)
        torch.testing.assert_close(ours, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", RULES)
def test_only_weights_that_move_towards_0_decay(name, instruction_set):
    assert_masked(name, "cpu", torch.float64, 1e-12)


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_in_float32_on_any_device(name, device):
    assert_masked(name, device, torch.float32, 1e-6)


def test_prodigy_spares_what_it_moves_away_from_0():
    runs = [parameter([1.0, -1.0], dtype=torch.float64) for _ in range(3)]
    for weights, options in zip(
        runs, [{"cautious_weight_decay": True}, {}, {"weight_decay": 0}], strict=True
    ):
        step(optim.Prodigy([weights], d0=0.01, **{"weight_decay": 0.5} | options), [1.0, 1.0])
    assert runs[0].tolist() == pytest.approx([runs[1][0].item(), runs[2][1].item()], abs=1e-15)
    assert not torch.allclose(runs[1], runs[2])


@pytest.mark.parametrize(
    ("name", "options"),
    [("Adam", {}), ("SGD", {"momentum": 0.9}), ("RMSprop", {}), ("AdamWScheduleFree", {})],
)
def test_it_needs_decoupled_decay(name, options):
    with pytest.raises(ValueError, match="cautious_weight_decay"):
        getattr(optim, name)([parameter([1.0])], cautious_weight_decay=True, **options)


def test_a_users_rule_does_its_own_decay():
    with pytest.raises(TypeError, match="has no option 'cautious_weight_decay'"):
        FlatAdamW([parameter([1.0])], cautious_weight_decay=True)


def test_it_is_saved_and_kept_and_not_passed_to_pytorch():
    cautious, plain = (optim.AdamW([parameter([1.0])], cautious_weight_decay=on) for on in (True, False))
    assert "cautious_weight_decay" not in plain.state_dict()["param_groups"][0]
    cautious.load_state_dict(plain.state_dict())
    plain.load_state_dict(cautious.state_dict())
    for export in (plain.stock_state_dict, lambda: optim.for_stock(plain.state_dict())):
        with pytest.raises(ValueError, match="PyTorch has no cautious_weight_decay=True"):
            export()
