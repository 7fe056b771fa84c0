"""Checkpoints: resuming, passing to and from PyTorch, and refusing what does not fit."""

import copy
import io
import math
from pathlib import Path

import pytest
import torch

from forms import FORMS, assert_identical, every_form, for_forms, parameter, snapshot, step
from thalweg import optim

STORAGES = [
    (torch.float32, 32),
    (torch.float32, 8),
    (torch.bfloat16, 32),
    (torch.bfloat16, 8),
    (torch.float16, 8),
]
SHAPE = (40, 150)
FIXTURES = Path(__file__).parents[1] / "fixtures"


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def weights_of(optimizer):
    return optimizer.param_groups[0]["params"][0]


def saved(optimizer):
    return weights_of(optimizer), optimizer.state_dict()["state"]


def trained(optimizer, steps, seed):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        step(optimizer, torch.randn(SHAPE, generator=generator) + 0.5)
    return optimizer


@every_form
@pytest.mark.parametrize(("dtype", "bits"), STORAGES)
def test_a_resumed_run_is_identical(form, dtype, bits, device):
    first = form.make(
        [parameter(torch.randn(SHAPE), device, dtype)], lr=0.02, max_grad_norm=50.0, state_bits=bits
    )
    step(trained(first, 3, seed=1), math.nan)
    second = form.make([parameter(weights_of(first), device)])
    second.load_state_dict(through_a_file(first.state_dict()))
    for steps in (0, 3):
        assert_identical(*(saved(trained(optimizer, steps, seed=2)) for optimizer in (second, first)))
    assert second.skipped_steps == 1


@pytest.mark.parametrize(
    ("form", "path"),
    [
        pytest.param(form, path, id=f"{path}-{form.name}")
        for form in FORMS
        for path in ("loop", "foreach", "fused")
        if form.in_pytorch and (path != "fused" or form.rule in ("SGD", "Adam", "AdamW"))
    ],
)
@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_a_run_passes_to_pytorch_and_back(form, path, device):
    options = {"fused": True} if path == "fused" else {"foreach": path == "foreach"}
    weights = parameter(torch.randn(SHAPE), device)
    straight = form.make_stock([parameter(weights, device)])
    current = trained(form.make([weights], **options), 2, seed=0)
    trained(straight, 2, seed=0)
    for seed, make in enumerate((form.make_stock, form.make), 1):
        following = make([weights])
        following.load_state_dict(through_a_file(current.state_dict()))
        current = trained(following, 2, seed)
        trained(straight, 2, seed)
    torch.testing.assert_close(weights, weights_of(straight), rtol=1e-5, atol=1e-5)


@for_forms(lambda form: form.in_pytorch)
@pytest.mark.parametrize(("dtype", "bits"), STORAGES[1:])
@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_pytorchs_state_goes_into_any_storage_and_comes_out_again(form, dtype, bits, device):
    stock = trained(form.make_stock([parameter(torch.randn(SHAPE), device)]), 5, seed=0)
    ours = form.make([parameter(weights_of(stock), device, dtype)], state_bits=bits, max_grad_norm=1.0)
    ours.load_state_dict(stock.state_dict())
    assert (ours.param_groups[0]["state_bits"], ours.param_groups[0]["max_grad_norm"]) == (bits, 1)
    again = form.make_stock([parameter(weights_of(stock), device)])
    again.load_state_dict(through_a_file(ours.stock_state_dict(torch.float32)))
    assert again.param_groups[0].keys() - stock.param_groups[0].keys() <= {"fused", "capturable"}
    for key, value in stock.state[weights_of(stock)].items():
        error = 1e-4 * value.abs().max().item()
        torch.testing.assert_close(
            again.state[weights_of(again)][key],
            value,
            rtol=0.125 * (bits == 8),
            atol=error,
            check_dtype=False,
            check_device=False,
        )
    moved, expected = (
        weights_of(o).detach().clone() - weights_of(trained(o, 1, seed=1)) for o in (again, stock)
    )
    assert (moved - expected).norm() < 0.06 * expected.norm()


def test_a_formula_that_pytorch_lacks_is_not_exported():
    with pytest.raises(ValueError, match="bias_correction=False"):
        optim.Adam([parameter([1.0])], bias_correction=False).stock_state_dict()


def test_state_bits_may_change_between_steps():
    weights = parameter(torch.randn(SHAPE), dtype=torch.bfloat16)
    optimizer = trained(optim.Adam([weights]), 2, seed=0)
    for bits, keys in ((8, {"exp_avg_codes", "exp_avg_scales"}), (32, {"exp_avg"})):
        optimizer.param_groups[0]["state_bits"] = bits
        state = trained(optimizer, 1, seed=0).state[weights]
        assert {key for key in state if key.startswith("exp_avg") and "sq" not in key} == keys
        assert state["remainder"].element_size() == (1 if bits == 8 else 2)


@pytest.mark.parametrize("count", [2**24, float(2**24), torch.tensor(2.0**24), torch.tensor([2**24])])
def test_counts_go_past_two_to_the_24(count, device):
    weights = parameter([1.0], device)
    optimizer = optim.Adam([weights])
    step(optimizer, 1.0)
    state = optimizer.state_dict()
    state["state"][0]["step"] = count
    optimizer.load_state_dict(state)
    step(optimizer, 1.0)
    step(optimizer, 1.0)
    assert optimizer.state[weights]["step"].item() == 2**24 + 2


@for_forms(lambda form: form.in_pytorch)
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 32), (torch.bfloat16, 8)])
def test_loaded_state_is_not_shared_with_its_source(form, dtype, bits):
    for make in (form.make, form.make_stock):
        first = trained(make([parameter(torch.randn(SHAPE), dtype=dtype)]), 1, seed=0)
        second, before = form.make([parameter(weights_of(first))], state_bits=bits), snapshot(first)
        second.load_state_dict(first.state_dict())
        trained(second, 1, seed=0)
        assert_identical(snapshot(first), before)


def test_plain_sgd_saves_no_state_as_in_pytorch():
    optimizer = trained(optim.SGD([parameter(torch.randn(SHAPE))]), 1, seed=0)
    optimizer.defaults["a wrapper's own"] = 1
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state_dict()["state"] == {}


def test_a_skipped_first_step_is_still_the_first_for_pytorch():
    weights = parameter([0.0])
    ours = optim.SGD([weights], lr=1, momentum=0.9, dampening=0.5, max_grad_norm=9.0)
    step(ours, math.nan)
    theirs = torch.optim.SGD([weights])
    theirs.load_state_dict(ours.state_dict())
    step(theirs, 1.0)
    assert weights.item() == -1


def test_adam_state_in_adamw_keeps_the_decay_decoupled():
    weights = parameter([1.0])
    optimizer = optim.AdamW([weights])
    optimizer.load_state_dict(torch.optim.Adam([weights], lr=0.1, weight_decay=0.5).state_dict())
    step(optimizer, 1.0)
    assert weights.item() == pytest.approx(0.85)


DAMAGE = {
    r"parameter 1 \('b'\) of group 0: its 'exp_avg_codes' has shape \(150, 40\)": lambda entry, group: (
        entry.update(exp_avg_codes=entry["exp_avg_codes"].T)
    ),
    r"its 'exp_avg' has shape \(3,\)": lambda entry, group: (
        entry.update(exp_avg=torch.zeros(3)),
        entry.pop("exp_avg_codes"),
    ),
    "both 'exp_avg' and 'exp_avg_codes'": lambda entry, group: entry.update(exp_avg=torch.zeros(SHAPE)),
    "its 'exp_avg_scales' has shape": lambda entry, group: entry.update(exp_avg_scales=torch.zeros(1, 1)),
    "something has cast them": lambda entry, group: entry.update(
        exp_avg_codes=entry["exp_avg_codes"].float()
    ),
    "its state has no 'exp_avg_sq'": lambda entry, group: entry.pop("exp_avg_sq_codes"),
    "its 'step' is tensor": lambda entry, group: entry.update(step=torch.tensor(-1.0, dtype=torch.float64)),
    "its 'remainder' has shape": lambda entry, group: entry.update(
        remainder=torch.zeros(2, dtype=torch.int8)
    ),
    "eps is -1": lambda entry, group: group.update(eps=-1),
    "format 3": lambda entry, group: group.update(thalweg_format=3),
    r"groups have \[3\] parameters": lambda entry, group: group["params"].append(2),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_state_that_does_not_fit_is_refused_and_changes_nothing(message):
    params = [(name, parameter(torch.randn(SHAPE), dtype=torch.bfloat16)) for name in "ab"]
    optimizer = optim.Adam(params, state_bits=8)
    step(optimizer, 1.0, 1.0)
    state = copy.deepcopy(optimizer.state_dict())
    step(optimizer, 2.0, 2.0)
    before = snapshot(optimizer)
    DAMAGE[message](state["state"][1], state["param_groups"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert_identical(snapshot(optimizer), before)


def test_state_written_directly_is_checked_too():
    optimizer = optim.Adam([parameter([1.0]), parameter([1.0, 2.0])])
    step(optimizer, 1.0, 1.0)
    optimizer.state[optimizer.param_groups[0]["params"][1]]["exp_avg"] = torch.zeros(1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"parameter 1 of group 0: its 'exp_avg' has shape \(1,\)"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_users_state_dict_hooks_see_the_whole_state():
    optimizer = trained(optim.Adam([parameter(torch.randn(SHAPE))]), 1, seed=0)
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append(len(state["state"][0])))
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(len(o.state[weights_of(o)])))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [3, 3]


@every_form
@pytest.mark.parametrize(("dtype", "bits"), STORAGES[::3])
def test_a_state_dict_has_the_live_keys(form, dtype, bits):
    optimizer = form.make(
        [{"params": [parameter(torch.randn(SHAPE), dtype=dtype)]}, {"params": []}], state_bits=bits
    )
    live = [set(group) for group in trained(optimizer, 1, seed=0).param_groups]
    state = optimizer.state_dict()
    assert [set(group) for group in state["param_groups"]] == live
    assert [set(entry) for entry in state["state"].values()] == [
        set(entry) for entry in optimizer.state.values()
    ]


@pytest.mark.parametrize(
    ("name", "key", "options"),
    [
        ("Adam", "exp_avg", {}),
        ("Adam", "exp_avg_sq", {}),
        ("Adamax", "exp_inf", {}),
        ("SGD", "momentum_buffer", {"momentum": 0.9}),
    ],
)
@pytest.mark.parametrize("saved_first", [False, True])
def test_state_assigned_under_pytorchs_key_replaces_the_codes(name, key, options, saved_first, device):
    moves = []
    for bits in (8, 32):
        weights = parameter(torch.zeros(SHAPE), device)
        optimizer = trained(getattr(optim, name)([weights], state_bits=bits, **options), 20, seed=0)
        optimizer.state[weights][key] = torch.zeros_like(weights)
        if saved_first:
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        before = weights.detach().clone()
        step(optimizer, 1.0)
        moves.append(weights - before)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert (moves[0] - moves[1]).norm() < 0.2 * moves[1].norm()


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("shape", [(30, 150), (60, 100)])
def test_a_parameter_may_be_pruned_or_reshaped_with_its_moments(bits, shape):
    old = parameter(torch.randn(SHAPE), dtype=torch.bfloat16)
    optimizer = trained(optim.Adam([old], lr=0.1, state_bits=bits), 1, seed=0)
    new = optimizer.param_groups[0]["params"][0] = parameter(torch.zeros(shape), dtype=torch.bfloat16)
    optimizer.state[new] = optimizer.state.pop(old) | {
        key: torch.zeros_like(new) for key in ("exp_avg", "exp_avg_sq")
    }
    optimizer.state[new]["step"] = 0
    step(optimizer, 1.0)
    assert (new == -0.1).all()


@for_forms(lambda form: form.in_pytorch)
@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.skipif(not hasattr(torch.optim, "preserve_state_dtype_on_load"), reason="an older PyTorch")
def test_pytorch_steps_bfloat16_weights_from_our_state_with_no_cast(form, bits):
    ours = trained(
        form.make([parameter(torch.randn(SHAPE), dtype=torch.bfloat16)], lr=0.1, state_bits=bits), 2, seed=0
    )
    stock = form.make_stock([parameter(weights_of(ours))])
    with torch.optim.preserve_state_dtype_on_load():
        stock.load_state_dict(ours.stock_state_dict())
    theirs, mine = (weights_of(trained(optimizer, 1, seed=1)).float() for optimizer in (stock, ours))
    assert (theirs - mine).norm() < 0.05 * mine.norm()


def test_a_users_own_integer_state_is_exported_as_it_is():
    weights = parameter(torch.randn(SHAPE), dtype=torch.bfloat16)
    optimizer = trained(optim.Adam([weights]), 1, seed=0)
    optimizer.state[weights]["seen"] = torch.tensor([1001])
    assert_identical(optimizer.stock_state_dict()["state"][0]["seen"], torch.tensor([1001]))


def fixture(version):
    """AdamW's state dict from after three steps with the same gradients, and a skipped one."""
    return torch.load(FIXTURES / f"optimizer-{version}.pt", weights_only=True)


def version_1_values(codes, scales):
    """As docs/storage.md gives them."""
    scales = scales.repeat_interleave(128, dim=1)[:, : codes.shape[1]]
    bits = scales.view(torch.int32)
    if codes.dtype == torch.uint8:
        return (bits - (bits & 3) + (codes.int() << 20 - (bits & 3))).view(torch.float32)
    y = (bits + ((codes.int() & 127) << 20)).view(torch.float32)
    return torch.minimum(y - scales, y / 2).copysign(codes)


def version_2_values(codes, scales):
    """Likewise."""
    bits = scales.abs().repeat_interleave(128, dim=1)[:, : codes.shape[1]].view(torch.int32)
    place = codes.int() & (255 if codes.dtype == torch.uint8 else 127)
    magnitude = ((bits >> 16) + (place << (bits & 7)) << 16).view(torch.float32)
    return magnitude.where(place > 0, 0).copysign(codes)


@pytest.mark.parametrize(("version", "values"), [(1, version_1_values), (2, version_2_values)])
def test_each_format_still_opens(version, values):
    file = fixture(version)
    params = [parameter(weights) for weights in file["weights"]]
    optimizer = optim.AdamW([{"params": [param]} for param in params])
    optimizer.load_state_dict(file["state_dict"])
    assert optimizer.skipped_steps == 1
    assert [(group["state_bits"], group["thalweg_format"]) for group in optimizer.param_groups] == [
        (8, 2),
        (32, 2),
    ]
    stored, plain = fixture(version)["state_dict"]["state"].values()
    assert_identical(optimizer.state[params[1]], plain)
    assert_identical(
        *([entry[key] for key in ("step", "remainder")] for entry in (optimizer.state[params[0]], stored))
    )
    decoded = optimizer.stock_state_dict(torch.float32)["state"]
    for key in ("exp_avg", "exp_avg_sq"):
        expected = values(stored[f"{key}_codes"], stored[f"{key}_scales"])
        torch.testing.assert_close(decoded[0][key], expected, rtol=0.07 * (version == 1), atol=0)
    for entry, grad in zip(decoded.values(), file["grads"], strict=True):
        torch.testing.assert_close(entry["exp_avg"], (1 - 0.9**3) * grad.float(), rtol=0.3, atol=1e-4)
        torch.testing.assert_close(
            entry["exp_avg_sq"], (1 - 0.999**3) * grad.float() ** 2, rtol=0.3, atol=1e-9
        )


@pytest.mark.parametrize("group_says", [1, 2])
def test_format_1_is_migrated_once_when_it_bypasses_loading(group_says):
    """As from a pickle, or under ZeRO, which also copies its groups over ours on each step."""
    results = []
    for directly in (False, True):
        file = fixture(1)
        params = [parameter(weights) for weights in file["weights"]]
        optimizer = optim.AdamW([{"params": [param]} for param in params])
        optimizer.load_state_dict(file["state_dict"])
        step(optimizer, *file["grads"])
        if not directly:
            optimizer.load_state_dict(file["state_dict"])
        else:
            optimizer.state.update(zip(params, file["state_dict"]["state"].values(), strict=True))
        for _ in range(2):
            optimizer.param_groups[0]["thalweg_format"] = group_says if directly else 2
            step(optimizer, *file["grads"])
        results.append(snapshot(optimizer))
    assert_identical(*results)


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_master_weights_wait_for_a_cast_that_comes_after_loading(bits, dtype):
    model, later = torch.nn.Linear(64, 64).bfloat16(), torch.nn.Linear(64, 64)
    first, second = (optim.AdamW(one.parameters(), state_bits=bits) for one in (model, later))
    step(first, 1.0, 1.0)
    later.load_state_dict(model.state_dict())
    second.load_state_dict(through_a_file(first.state_dict()))
    later.to(dtype)
    for optimizer in (first, second):
        step(optimizer, 0.5, 0.5)
    if dtype == torch.bfloat16:
        assert_identical(snapshot(second), snapshot(first))
    assert ("remainder" in second.state[later.weight]) == (dtype == torch.bfloat16)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("step", torch.tensor(-1.0).double(), "its 'step' is"),
        ("exp_avg", torch.zeros(4), "has shape"),
        ("exp_avg", torch.zeros(5, dtype=torch.int32), "does not suit"),
    ],
)
def test_the_last_of_many_alike_is_checked_too(key, value, message):
    optimizer = optim.AdamW([parameter(torch.ones(size)) for size in (4, 4, 5)])
    step(optimizer, 1.0, 2.0, 3.0)
    assert [state["exp_avg"][0].item() for state in optimizer.state.values()] == pytest.approx(
        [0.1, 0.2, 0.3]
    )
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][2][key] = value
    with pytest.raises(ValueError, match=f"parameter 2 .*{message}"):
        optimizer.load_state_dict(saved)
