"""Tensors as they really come: any size, layout and overlap."""

import itertools
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from forms import assert_identical, every_form, for_forms, parameter, snapshot, step
from thalweg import optim

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.real_gpu("the C++ tests do this on the mock")
def test_every_size_at_every_misalignment(dtype, device, instruction_set):
    cases = list(itertools.product(range(1, 131), range(64 // dtype.itemsize)))
    memory = torch.zeros(len(cases), 192, dtype=dtype, device=device)
    ones, expected = torch.ones_like(memory), torch.zeros_like(memory)
    params = []
    for row, (size, offset) in enumerate(cases):
        params.append(nn.Parameter(memory[row, offset : offset + size]))
        params[-1].grad = ones[row, offset // 2 : offset // 2 + size]
        expected[row, offset : offset + size] = -0.5
    optim.SGD(params, lr=0.5).step()
    assert_identical(memory, expected)


@pytest.mark.parametrize("sizes", [(0, 3), (3, 0), (0,), (0, 0, 3, 0)])
def test_empty_tensors(sizes, device):
    params = [parameter(torch.zeros(size), device) for size in sizes]
    step(optim.Adam(params, lr=0.5, eps=0, max_grad_norm=9.0), *[1.0] * len(sizes))
    assert torch.cat(params).tolist() == pytest.approx([-0.5] * sum(sizes))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 32), (torch.bfloat16, 8)])
@pytest.mark.real_gpu("it takes hours there")
def test_more_than_two_billion_elements(dtype, bits, device):
    weights = nn.Parameter(torch.zeros(2**31 + 8, dtype=dtype, device=device))
    weights.grad = torch.ones_like(weights)
    optimizer = optim.SGD(
        [weights], lr=0.5, momentum=0.9 * (bits == 8), state_bits=bits, max_grad_norm=torch.inf
    )
    optimizer.step()
    assert weights.min() == weights.max() == -0.5
    assert optimizer.grad_norm.item() == pytest.approx((2**31 + 8) ** 0.5, rel=1e-12)


def laid_out(values, order, gap):
    """The same values with dimensions stored in this order and gaps between elements, and that storage."""
    stored = values.permute(order)
    storage = values.new_full((*stored.shape, gap), 7.0)
    storage[..., 0] = stored
    return storage[..., 0].permute([order.index(dim) for dim in range(len(order))]), storage


layouts = st.tuples(st.permutations(range(4)), st.integers(1, 2))


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 32), (torch.float64, 32), (torch.bfloat16, 8)])
@given(weight_layout=layouts, grad_layout=layouts)
def test_any_strides_give_the_logical_update(dtype, bits, weight_layout, grad_layout):
    start, grad = torch.randn(2, 31, 11, 3, 5).to(dtype)
    plain = optim.AdamW([parameter(start)], lr=0.1, state_bits=bits)
    view, storage = laid_out(start, *weight_layout)
    weights = nn.Parameter(view)
    weights.grad = laid_out(grad, *grad_layout)[0]
    strided = optim.AdamW([weights], lr=0.1, state_bits=bits)
    for _ in range(2):
        step(plain, grad)
        strided.step()
    assert_identical(snapshot(strided), snapshot(plain))
    assert (storage[..., 1:] == 7).all()


def test_the_layouts_that_users_meet(device):
    base = torch.zeros(20, device=device)
    conv = nn.Parameter(torch.zeros(4, 3, 5, 5, device=device).to(memory_format=torch.channels_last))
    params = [
        parameter(torch.zeros(6, 7), device),
        parameter(torch.zeros(6, 7), device),
        conv,
        nn.Parameter(base[::2]),
    ]
    grads = [torch.randn(7, 6).T, torch.randn(7).expand(6, 7), torch.randn(4, 3, 5, 5), torch.randn(10)]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.to(device)
    params[1].grad = grads[1][0].to(device).expand(6, 7)
    optim.SGD(params, lr=1, momentum=0.9).step()
    assert_identical([param.detach().cpu() for param in params], [-grad for grad in grads])
    assert not base[1::2].any()


def test_lazily_conjugated_and_negated_tensors(device):
    z = torch.randn(5, dtype=torch.complex64, device=device)
    params = [parameter(torch.zeros_like(z), device), parameter(torch.zeros(5), device)]
    params.append(nn.Parameter(torch.zeros_like(z).conj()))
    for param, grad in zip(params, [z.conj(), z.conj().imag, z], strict=True):
        param.grad = grad
    optim.SGD(params, lr=1).step()
    assert_identical([param.detach().resolve_conj() for param in params], [-z.conj(), z.imag, -z])


@pytest.mark.parametrize(("weight_dtype", "grad_dtype"), list(itertools.product(DTYPES, DTYPES)))
def test_a_gradient_of_another_dtype(weight_dtype, grad_dtype, device):
    weights = parameter(torch.zeros(70), device, weight_dtype)
    weights.grad_dtype = None
    weights.grad = torch.arange(70, dtype=grad_dtype, device=device)
    optim.SGD([weights], lr=0.5).step()
    assert weights.tolist() == [-i / 2 for i in range(70)]


def test_each_parameter_has_its_own_count(device):
    a, b = parameter([0.0], device), parameter([0.0], device)
    optimizer = optim.Adam([{"params": []}, {"params": [a, b]}], lr=0.1)
    for _ in range(2):
        step(optimizer, 1.0, None)
    assert b not in optimizer.state
    step(optimizer, 1.0, 1.0)
    assert [a.item(), b.item()] == pytest.approx([-0.3, -0.1])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@for_forms(lambda form: form.in_pytorch)
def test_a_parameter_listed_twice_is_stepped_twice(form, device):
    x, y = parameter(torch.zeros(70_000), device), parameter(torch.zeros(70_000), device)
    ours, theirs = form.make([x, x], lr=0.1), form.make_stock([y], lr=0.1)
    step(ours, 1.0, 1.0)
    step(theirs, 1.0)
    step(theirs, 1.0)
    torch.testing.assert_close(x, y)


def test_overlapping_views_are_stepped_in_turn(device):
    base = torch.zeros(300_000, device=device)
    step(optim.SGD([nn.Parameter(base[:200_000]), nn.Parameter(base[100_000:])], lr=0.1), 1.0, 1.0)
    assert_identical(base.cpu(), torch.tensor([-0.1, -0.2, -0.1]).repeat_interleave(100_000))


def test_a_weight_that_overlaps_itself_is_refused():
    weights = nn.Parameter(torch.zeros(1).expand(5))
    weights.grad = torch.ones(5)
    with pytest.raises(ValueError, match=r"parameter 0 of group 0.*several elements at one address"):
        optim.SGD([weights]).step()


def test_freed_storage_is_refused_before_anything_is_written():
    base = torch.ones(8)
    good, bad = parameter([1.0]), nn.Parameter(base[4:])
    good.grad, bad.grad = torch.ones(1), torch.ones(4)
    base.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"parameter 1 \('bad'\) of group 0.*no memory"):
        optim.SGD([("good", good), ("bad", bad)]).step()
    assert good.item() == 1


def test_backward_after_a_step_is_an_error(device):
    weights = parameter([1.0], device)
    loss = (weights * weights).sum()
    step(optim.SGD([weights]), 1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_centered_rmsprop_under_a_constant_gradient(device):
    weights = parameter(torch.zeros(500), device)
    weights.grad = torch.rand(500, device=device)
    optimizer = optim.RMSprop([weights], centered=True, alpha=0.9)
    for _ in range(400):
        optimizer.step()
    assert weights.isfinite().all()


@pytest.mark.parametrize(("make", "expected"), [(optim.AdamW, 0.85), (optim.Adam, 0.9)])
def test_the_two_kinds_of_weight_decay(make, expected, device):
    weights = parameter([1.0], device)
    step(make([weights], lr=0.1, weight_decay=0.5), 1.0)
    assert weights.item() == pytest.approx(expected)


def test_decayed_moments_are_flushed_and_no_threads_mode_changes():
    weights = parameter(torch.ones(200_000))
    optimizer = optim.Adam([weights], betas=(0.1, 0.1))
    step(optimizer, 1.0)
    for _ in range(40):
        step(optimizer, 0.0)
    assert not optimizer.state[weights]["exp_avg"].any()
    assert (
        (torch.full((200_000,), 1e-30) * 1e-10).view(torch.int32).all()
    )  # PyTorch runs on the same threads.


def test_tensors_may_be_moved_cast_and_replaced_between_steps(device):
    weights, twin = parameter(torch.ones(4, 6)), parameter(torch.ones(4, 6), dtype=torch.float64)
    optimizer, other = optim.Adagrad([weights], lr=0.1), optim.Adagrad([twin], lr=0.1)
    for change in (torch.clone, lambda w: w.T.contiguous().T, torch.Tensor.double, lambda w: w.to(device)):
        weights.grad = None
        weights.data = change(weights.data)
        optimizer.state = {weights: {key: value.clone() for key, value in optimizer.state[weights].items()}}
        grad = torch.randn(4, 6)
        step(optimizer, grad)
        step(other, grad)
    torch.testing.assert_close(weights.cpu(), twin, rtol=1e-6, atol=1e-6)


@every_form
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 32), (torch.bfloat16, 8)])
def test_a_step_allocates_its_state_and_nothing_else_of_tensor_size(form, dtype, bits):
    weights = parameter(torch.ones(256, 1024), dtype=dtype)
    weights.grad = torch.ones_like(weights)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        optimizer = form.make([weights], max_grad_norm=1.0, state_bits=bits)
        optimizer.step(lambda: None)
        if not form.looks_ahead:
            optimizer.step()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated <= sum(value.nbytes for value in optimizer.state[weights].values()) + 1024


def test_a_step_holds_no_gradient_afterwards():
    weights = parameter([1.0])
    optimizer = optim.Adam([weights])
    step(optimizer, 1.0)
    grad = weakref.ref(weights.grad)
    optimizer.zero_grad()
    assert grad() is None
