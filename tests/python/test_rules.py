"""Every form against known values, a float64 reference and PyTorch."""

import copy
import inspect

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import thalweg
from forms import FORMS, assert_identical, every_form, for_forms, parameter, snapshot, step
from peers import PEERS, assert_on_path, params_of
from reference import Reference
from thalweg import _core


def descend(optimizer, weights, gradient):
    def closure():
        weights.grad = gradient(weights.detach())

    optimizer.step(closure)


@for_forms(lambda form: form.known)
def test_known_values(form, device):
    theta = parameter(1.0, device, torch.float64)
    optimizer = form.make([theta], lr=0.1)
    path = []
    for _ in range(20):
        descend(optimizer, theta, lambda x: 2 * x)
        path.append(theta.item())
    assert [path[0], path[2], path[19]] == pytest.approx(form.known, abs=1e-9)


@every_form
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-4)])
@pytest.mark.parametrize(
    "extras", [{}, {"weight_decay": 0.1, "maximize": True}], ids=["plain", "decay-maximize"]
)
def test_weights_and_state_follow_the_reference(form, dtype, tolerance, extras, device, instruction_set):
    weights = parameter(torch.randn(1100), device, dtype)
    optimizer = form.make([weights], lr=0.01, **extras)
    reference = Reference(form.rule, optimizer.defaults, weights.tolist())
    slope = -0.3 if extras else 0.3
    for number in range(1, 61):
        optimizer.param_groups[0]["lr"] = reference.options.lr = 0.01 / number**0.3
        noise = torch.randn(1100).to(device, dtype)
        descend(optimizer, weights, lambda x, noise=noise: slope * x + noise)
        reference.step(lambda x, noise=noise: slope * x + noise.cpu().numpy())
    actual = {"weights": weights, **optimizer.state[weights]}
    expected = {"weights": reference.weights, **reference.state}
    if form.name == "descent":
        del expected["step"]  # It keeps no state, as in PyTorch.
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        scale = np.abs(value).mean()
        np.testing.assert_allclose(actual[key].tolist(), value, tolerance, tolerance * scale, err_msg=key)


@for_forms(lambda form: form.in_pytorch)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_same_weights_and_state_as_pytorch(form, dtype, device):
    start = torch.randn(7, 33, dtype=dtype)
    ours = form.make([parameter(start, device)], lr=0.01, weight_decay=0.1)
    theirs = form.make_stock([parameter(start, device)], lr=0.01, weight_decay=0.1)
    for _ in range(10):
        grad = torch.randn_like(start)
        step(ours, grad)
        step(theirs, grad)
    (actual,), (expected,) = snapshot(ours), snapshot(theirs)
    if form.rule == "SGD":
        assert actual.pop("step", None) == (10 if form.options else None)
    torch.testing.assert_close(actual, expected, check_dtype=False, check_device=False, rtol=1e-5, atol=1e-5)


STOCK_NAMES = [name for name in thalweg.optim.__all__ if hasattr(torch.optim, name)]


@pytest.mark.parametrize("name", STOCK_NAMES)
def test_signature_extends_pytorchs(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (thalweg.optim, torch.optim))

    def positional(parameters):
        return [key for key, value in parameters.items() if value.kind is value.POSITIONAL_OR_KEYWORD]

    assert positional(ours) == positional(theirs)
    assert {key: ours[key].default for key in theirs} == {key: value.default for key, value in theirs.items()}


def test_every_class_is_in_the_table():
    tabled = {form.rule for form in FORMS} | {peer.ours.__name__ for peer in PEERS}
    rules = {name for name in thalweg.optim.__all__ if not name.endswith("8bit")}  # Those are presets.
    assert tabled - {"LAMB", "FlatAdamW"} == rules - {"Custom", "muon_groups"}


@pytest.mark.parametrize("name", STOCK_NAMES)
def test_pytorchs_own_inputs(name, device):
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():  # The import would lock the flags for good.
        from torch.testing._internal.common_optimizers import optim_db

    (info,) = (info for info in optim_db if info.optim_cls.__name__ == name)
    inputs = info.optim_inputs_func(device=device.type, dtype=torch.float32)
    assert inputs
    for case in inputs:
        starts = [torch.randn(shape) for shape in ((5, 9), (9,), ())]
        if name == "Muon":  # It takes only matrices, and PyTorch iterates in bf16.
            starts = starts[:1]
        ours = getattr(thalweg.optim, name)(
            [parameter(s, device) for s in starts], **copy.deepcopy(case.kwargs)
        )
        path = {} if name == "Muon" else {"foreach": False}
        theirs = info.optim_cls([parameter(s, device) for s in starts], **(path | case.kwargs))
        for _ in range(8):
            grads = [torch.randn_like(start) for start in starts]
            step(ours, *grads)
            step(theirs, *grads)
        if name == "Muon":
            assert_on_path(params_of(ours), params_of(theirs), starts, 0.05)
            continue
        torch.testing.assert_close(
            ours.param_groups[0]["params"],
            theirs.param_groups[0]["params"],
            rtol=1e-4,
            atol=1e-5,
            msg=case.desc,
        )


@given(lr=st.floats(1e-3, 0.1), momentum=st.floats(0.05, 0.95), decay=st.sampled_from([0, 0.1]))
def test_the_three_nesterov_forms_are_one_method(lr, momentum, decay):
    options = {"lr": lr, "momentum": momentum, "weight_decay": decay}
    ahead, one, difference = (parameter([1.0, -0.5, 0.3], dtype=torch.float64) for _ in range(3))
    optimizers = {
        ahead: thalweg.optim.NAG([ahead], **options),
        one: thalweg.optim.SGD([one], nesterov=True, **options),
        difference: thalweg.optim.NAG([difference], form="difference", **options),
    }
    for _ in range(15):
        for weights, optimizer in optimizers.items():
            descend(optimizer, weights, lambda x: x**3 + x.flip(0).sin())
        shifted = ahead - lr * momentum * optimizers[ahead].state[ahead]["momentum_buffer"]
        torch.testing.assert_close([one, difference], [shifted, shifted], rtol=0, atol=1e-12)


def test_look_ahead_needs_a_closure_and_survives_one_that_throws(device):
    weights = parameter(torch.randn(50), device)
    optimizer = thalweg.optim.NAG([weights], lr=0.1)
    step(optimizer, torch.randn(50))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"step\(closure\)"):
        optimizer.step()

    def closure():
        assert not torch.equal(weights, before[0]["weight"])
        raise KeyError

    with pytest.raises(KeyError):
        optimizer.step(closure)
    assert_identical(snapshot(optimizer), before)


@every_form
@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float32, 32), (torch.bfloat16, 32), (torch.bfloat16, 8), (torch.float16, 8)]
)
def test_threads_and_instruction_sets_change_no_bit(form, dtype, bits):
    grads = torch.randn(3, 301, 501)

    def run(instruction_set, threads):
        _core.set_instruction_set(instruction_set)
        torch.set_num_threads(threads)
        optimizer = form.make([parameter(grads[0], dtype=dtype)], max_grad_norm=50.0, state_bits=bits)
        for grad in grads:
            step(optimizer, grad)
        return snapshot(optimizer), optimizer.grad_norm

    before = _core.instruction_set(), torch.get_num_threads()
    try:
        expected = run("baseline", 1)
        for name in _core.instruction_sets():
            assert_identical(run(name, 3), expected)
    finally:
        _core.set_instruction_set(before[0])
        torch.set_num_threads(before[1])


@for_forms(lambda form: "eps" in inspect.signature(getattr(thalweg.optim, form.rule)).parameters)
def test_a_zero_denominator_is_no_step(form, device):
    weights = parameter(torch.ones(40), device)
    step(form.make([weights], eps=0, weight_decay=0), 0.0)
    assert weights.tolist() == [1] * 40


@every_form
@pytest.mark.parametrize("bits", [32, 8])
def test_a_nan_gradient_spoils_its_own_element_alone(form, bits, device):
    weights = parameter(torch.ones(64, 128), device)
    optimizer = form.make([weights], state_bits=bits)
    grad = torch.ones(64, 128)
    grad[0, 3] = torch.nan
    for _ in range(3):
        step(optimizer, grad)
    assert weights.isnan().nonzero().tolist() == [[0, 3]]
    moved = (1 - weights.detach()).nan_to_num()
    assert moved[0].sum().item() == pytest.approx(moved[1].sum().item(), rel=0.05)


@every_form
def test_an_infinite_weight_stays_infinite(form, device):
    weights = parameter([-torch.inf, 1.0], device)
    optimizer = form.make([weights])
    for _ in range(2):
        step(optimizer, [0.0, 1.0])
    assert weights[0] == -torch.inf
