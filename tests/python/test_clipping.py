"""`max_grad_norm`, skipped steps and GradScaler."""

import math

import pytest
import torch

from forms import assert_identical, every_form, for_forms, parameter, snapshot, step
from thalweg import optim


@for_forms(lambda form: form.in_pytorch)
def test_same_as_clipping_first(form, device):
    starts = [torch.randn(300), torch.randn(5, 5, dtype=torch.float64)]
    mine, other = ([parameter(start, device) for start in starts] for _ in range(2))
    ours = form.make([{"params": [param]} for param in mine], max_grad_norm=2.0, weight_decay=0.1)
    theirs = form.make_stock(other, weight_decay=0.1)
    for scale in (10, 0.01, 1):
        grads = [(torch.randn_like(start) * scale).to(device) for start in starts]
        step(ours, *grads)
        for param, grad in zip(other, grads, strict=True):
            param.grad = grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(other, 2.0)
        theirs.step()
        assert ours.grad_norm.shape == ()
        assert ours.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
        assert_identical([param.grad for param in mine], grads)
    torch.testing.assert_close(mine, other, rtol=1e-5, atol=1e-6)


@every_form
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 32), (torch.bfloat16, 8)])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_skipped_step_leaves_no_trace(form, dtype, bits, bad, device):
    start, *grads = torch.randn(3, 64, 64)
    skipping, clean = (
        form.make(
            [parameter(start, device, dtype), parameter([1.0], device)], max_grad_norm=1.0, state_bits=bits
        )
        for _ in range(2)
    )
    for grad in grads:
        step(skipping, grad, bad)
        assert not skipping.grad_norm.isfinite()
        step(skipping, grad, 1.0)
        step(clean, grad, 1.0)
    assert_identical(snapshot(skipping), snapshot(clean))
    assert (skipping.skipped_steps.item(), clean.skipped_steps.item()) == (2, 0)


@pytest.mark.parametrize(("value", "count"), [(1e20, 1), (3e38, 10_000)])
def test_the_norm_of_a_huge_gradient_does_not_overflow(value, count, device):
    weights = parameter(torch.zeros(count), device)
    optimizer = optim.SGD([weights], lr=1, max_grad_norm=1)
    step(optimizer, value)
    assert weights.norm().item() == pytest.approx(1, rel=1e-4)
    assert optimizer.grad_norm.item() == pytest.approx(value * count**0.5)


def test_an_infinite_bound_measures_and_no_bound_does_not(device):
    weights = parameter([0.0, 0.0], device)
    measuring, plain = optim.SGD([weights], lr=1, max_grad_norm=math.inf), optim.SGD([weights], lr=1)
    norms = []
    for grad in ([3.0, 4.0], [6.0, 8.0]):
        step(measuring, grad)
        norms.append(measuring.grad_norm)
    step(plain, [1.0, 1.0])
    assert (norms, weights.tolist()) == ([5, 10], [-10, -13])
    assert plain.grad_norm.isnan()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_in_the_norm_once():
    x = parameter([0.0])
    optimizer = optim.SGD([x, x], max_grad_norm=9.0)
    step(optimizer, 2.0, 2.0)
    assert optimizer.grad_norm == 2


@for_forms(lambda form: not form.looks_ahead)
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(form, fused, unscale_first, device):
    start, *grads = torch.randn(4, 50, device=device)
    weights = parameter(start, device)
    scaled = form.make([weights], fused=fused, max_grad_norm=3.0)
    plain = form.make([parameter(start, device)], max_grad_norm=3.0)
    assert scaled._step_supports_amp_scaling == bool(fused)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)
    for grad in (grads[0] * math.inf, *grads):
        scaled.zero_grad()
        scaler.scale((weights * grad).sum()).backward()
        if unscale_first:
            scaler.unscale_(scaled)
        scaler.step(scaled)
        scaler.update()
    for grad in grads:
        step(plain, grad)
    assert_identical((snapshot(scaled), scaled.grad_norm), (snapshot(plain), plain.grad_norm))
    assert scaler.get_scale() == 512
    assert scaled.skipped_steps == bool(fused)  # Otherwise the scaler never calls step().


def test_grad_scaler_with_no_gradients():
    optimizer = optim.Adam([parameter([1.0])], fused=True)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    assert optimizer.skipped_steps == 0


def test_a_step_that_raises_leaves_no_scale_behind():
    weights = parameter([0.0])
    optimizer = optim.SGD([weights], lr=1, fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    scaler.scale(weights.sum()).backward()
    optimizer.param_groups[0]["momentum"] = -1
    with pytest.raises(ValueError, match="momentum"):
        scaler.step(optimizer)
    optimizer.param_groups[0]["momentum"] = 0
    scaler.step(optimizer)
    assert weights.item() == -1


def test_a_gradient_that_stays_infinite_is_named_after_100_steps(device):
    params = [(name, parameter([1.0], device)) for name in ("good", "bad")]
    optimizer = optim.Adam(params, max_grad_norm=1.0)
    for grad in [math.inf] * 99 + [1.0] + [math.nan] * 99:
        step(optimizer, 1.0, grad)
    before = snapshot(optimizer)

    def go_on():
        for _ in range(2):  # A GPU's count is read with no wait, and so can be late.
            step(optimizer, 1.0, math.inf)
            optimizer.skipped_steps.item()

    with pytest.raises(RuntimeError, match=r"parameter 1 \('bad'\) of group 0: .*100 steps in a row"):
        go_on()
    assert_identical(snapshot(optimizer), before)
    if device.type == "cpu":
        step(optimizer, 1.0, 1.0)
        assert (optimizer.skipped_steps, optimizer.state[params[1][1]]["step"]) == (199, 2)
