"""16-bit weights and 8-bit state."""

import functools

import pytest
import torch

from examples.fashion_precision import bytes_per_parameter
from forms import assert_identical, every_form, for_forms, parameter, snapshot, step
from thalweg import optim

thousands_of_steps = pytest.mark.real_gpu(
    "the mock is slow, and other tests show that it gives the CPU's bits"
)

both_widths = pytest.mark.parametrize("bits", [32, 8])


def repeat(optimizer, steps, grad):
    step(optimizer, grad)
    for _ in range(steps - 1):
        optimizer.step()


@both_widths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@thousands_of_steps
def test_small_updates_are_not_dropped(dtype, bits, device):
    weights = parameter(torch.ones(64, 64), device, dtype)
    repeat(optim.Adam([weights], lr=1e-4, state_bits=bits), 1000, 1.0)
    assert weights.float().mean().item() == pytest.approx(0.9, abs=0.002)


@both_widths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@thousands_of_steps
def test_weight_decay_is_not_dropped(dtype, bits, device):
    weights = parameter(torch.ones(64, 64), device, dtype)
    repeat(optim.AdamW([weights], lr=1e-3, weight_decay=0.1, state_bits=bits), 1000, 0.0)
    assert (weights.float() - 0.905).abs().max() < 0.003


@every_form
@both_widths
def test_float16_with_no_gradient_stays_finite(form, bits, device):
    weights = parameter(torch.ones(64, 64), device, torch.float16)
    optimizer = form.make([weights], weight_decay=0, state_bits=bits)
    step(optimizer, 0.0)
    assert (weights == 1).all()
    assert all(value.isfinite().all() for value in optimizer.state[weights].values())


@for_forms(lambda form: not form.looks_ahead)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("wide_grads", [False, True])
def test_16_bit_weights_follow_the_float32_path_exactly(form, dtype, wide_grads, device):
    start = (torch.rand(300) + 1).to(dtype)
    narrow, wide = parameter(start, device), parameter(start.float(), device)
    narrow.grad_dtype = None
    optimizers = [form.make([p], lr=1e-3, weight_decay=0.1, max_grad_norm=9.0) for p in (narrow, wide)]
    for _ in range(30):
        narrow.grad = torch.randn(300).to(device, torch.float32 if wide_grads else dtype)
        wide.grad = narrow.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    (ours,), (expected,) = map(snapshot, optimizers)
    spacing = torch.finfo(dtype).eps * 2 ** expected["weight"].log2().floor().double()
    assert_identical(
        ours.pop("weight") + ours.pop("remainder") / 65536 * spacing, expected.pop("weight").double()
    )
    assert_identical(ours, {"step": torch.tensor(30.0, dtype=torch.float64, device=device)} | expected)


@both_widths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [0.0, -0.0, 1.0, -3.5, torch.inf])
def test_training_goes_on_from_overwritten_weights(dtype, bits, value, device):
    weights = parameter(torch.randn(64, 64), device, dtype)
    optimizer = optim.SGD([weights], lr=0.01, state_bits=bits)
    step(optimizer, torch.randn(64, 64))
    weights.data.fill_(value)
    step(optimizer, 0.0)
    assert (weights == value).all()


def spread(generator, number):
    return torch.logspace(0, -3, 128) * (torch.randn(32, 128, generator=generator) + 0.3)


def falling(generator, number):
    grad = torch.randn(32, 128, generator=generator) + 0.3
    grad[:, ::2] *= 0.05 if number >= 300 else 1
    return grad


def tiny(generator, number):
    return 5e-7 * (torch.randn(32, 128, generator=generator) + 0.3)


def steady(generator, number):
    return torch.logspace(0, -2, 4096).view(32, 128) * (1 if number < 1000 else 0.3)


@functools.cache
def gradients(case):
    generator = torch.Generator().manual_seed(0)
    return [case(generator, number) for number in range(3000)]


@for_forms(
    lambda form: not form.known or form.name in ("momentum", "difference", "adagrad", "adadelta", "amsgrad")
)
@thousands_of_steps
def test_8_bit_state_keeps_to_the_float32_path(form, device):
    cases = [spread, falling, tiny, steady]
    options = {"eps": 1e-8} if "eps" in form.options else {}
    params = [parameter(torch.zeros(32 * len(cases), 128), device) for _ in range(2)]
    optimizer = form.make(
        [{"params": [params[0]], "state_bits": 8}, {"params": [params[1]]}], weight_decay=0, **options
    )
    last, longest = torch.zeros(2, 2, len(cases), 32, 128, device=device)
    for grads in zip(*map(gradients, cases), strict=True):
        params[0].grad = params[1].grad = torch.cat(grads).to(device)
        optimizer.step()
        now = torch.stack([param.detach() for param in params]).view_as(last)
        torch.maximum(longest, last.sub_(now).abs_(), out=longest)
        last = now
    for case, narrow, wide, steps in zip(cases, *last, longest.amax(dim=2).unbind(1), strict=True):
        # Column by column, or elements with small gradients could be lost unseen beside their neighbours.
        assert ((narrow - wide).norm(dim=0) < 0.12 * wide.norm(dim=0)).all(), case
        assert (steps[0] < 3 * steps[1]).all(), case


def column(size):
    return lambda grad, number: grad[:, 5].mul_(size)


def spike(grad, number):
    grad[:, 5] *= 1e8 if number == 50 else 1


@for_forms(
    lambda form: (
        not form.known or form.name in ("momentum", "difference", "adagrad", "rmsprop", "adadelta", "amsgrad")
    )
)
@pytest.mark.parametrize("spoil", [column(1e6), column(1e8), spike], ids=["1e6", "1e8", "spike"])
@thousands_of_steps
def test_an_outlier_leaves_its_neighbours_on_their_path(form, spoil, device):
    options = {"eps": 1e-8} if "eps" in form.options else {}
    params = [parameter(torch.zeros(32, 128), device) for _ in range(2)]
    optimizer = form.make(
        [{"params": [params[0]], "state_bits": 8}, {"params": [params[1]]}], weight_decay=0, **options
    )
    path = torch.zeros(601, 2, 32, 128, device=device)
    for number in range(1, len(path)):
        grad = 1e-3 * (torch.randn(32, 128) + 0.3)
        spoil(grad, number)
        step(optimizer, grad, grad)
        torch.stack([param.detach() for param in params], out=path[number])
    narrow, wide = path[-1]
    assert ((narrow - wide).norm(dim=0) < 0.25 * wide.norm(dim=0)).all()
    longest = path.diff(dim=0).abs().amax(dim=(0, 2))
    assert (longest[0] < 3 * longest[1]).all()


@pytest.mark.parametrize(
    "shape", [(8, 64, 3, 3), (5, 200, 3, 3), (40, 37, 2, 2), (9, 48, 5, 5), (16, 16, 7, 7)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.usefixtures("instruction_set")
def test_channels_last_filters_step_as_contiguous_ones_do(shape, dtype, device):
    start, *grads = torch.randn(3, *shape)
    results = []
    for layout in (torch.contiguous_format, torch.channels_last):
        optimizer = optim.Adam([parameter(start.to(memory_format=layout), device, dtype)], state_bits=8)
        for grad in grads:
            step(optimizer, grad)
        results.append(snapshot(optimizer))
    assert "exp_avg_codes" in results[1][0]
    assert_identical(*results)


@thousands_of_steps
def test_a_second_moment_follows_its_gradient_down_beside_one_that_stays(device):
    weights = parameter(torch.zeros(32, 128), device)
    optimizer = optim.Adam([weights], state_bits=8)
    repeat(optimizer, 1000, 1.0)
    repeat(optimizer, 5000, torch.tensor([0.05, 1.0]).repeat(64))
    moment = optimizer.stock_state_dict()["state"][0]["exp_avg_sq"]
    fallen = 0.05**2 + (1 - 0.999**1000 - 0.05**2) * 0.999**5000
    assert [moment[:, 0::2].mean().item(), moment[:, 1::2].mean().item()] == pytest.approx(
        [fallen, 1], rel=0.05
    )


def test_rounding_depends_on_the_tensor_and_not_on_the_global_seed(device):
    start, *grads = torch.randn(6, 64, 64)

    def run(seed):
        torch.manual_seed(seed)
        optimizer = optim.Adam([parameter(start, device, torch.bfloat16) for _ in range(2)], state_bits=8)
        for grad in grads:
            step(optimizer, grad, grad)
        return optimizer

    assert_identical(snapshot(run(1)), snapshot(run(2)))
    exact = sum(0.1 * 0.9**age * grad.bfloat16().float() for age, grad in enumerate(reversed(grads)))
    errors = [
        (entry["exp_avg"].cpu() - exact).flatten()
        for entry in run(1).stock_state_dict(torch.float32)["state"].values()
    ]
    assert abs(torch.stack(errors).corrcoef()[0, 1]) < 0.1


@pytest.mark.parametrize(
    ("shape", "bits", "most"),
    [
        ((64, 256), 32, 14.001),
        *(((64, row), 8, 7.127) for row in (64, 129, 256, 257, 1000)),
        ((64, 8, 3, 3), 8, 7.125),
        ((2**20,), 8, 7.125),
    ],
)
def test_bytes_held_for_each_bfloat16_parameter(shape, bits, most):
    weights = parameter(torch.ones(shape), dtype=torch.bfloat16)
    optimizer = optim.AdamW([weights], state_bits=bits)
    step(optimizer, 1.0)
    assert bytes_per_parameter(optimizer) <= most


@pytest.mark.parametrize("shape", [(63, 64), (1024, 8), (8192,)])
def test_small_tensors_short_rows_and_vectors_keep_float32_state(shape):
    weights = parameter(torch.ones(shape))
    optimizer = optim.AdamW([weights], state_bits=8)
    step(optimizer, 1.0)
    assert optimizer.state[weights]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("SGD", {}, (6, 5)),
        ("Lion", {}, (10, 6.03)),
        ("RMSprop", {}, (10, 6.03)),
        ("RMSprop", {"momentum": 0.9}, (14, 7.06)),
        ("Adagrad", {}, (10, 7)),
        ("Adamax", {}, (14, 8.03)),
        ("Adadelta", {}, (14, 9)),
        ("Adam", {"amsgrad": True}, (18, 10.03)),
        ("RMSprop", {"centered": True}, (14, 13)),
        ("NAG", {}, (10, 9)),
        ("Muon", {}, (10, 7.03)),
        ("AdEMAMix", {}, (18, 9.06)),
        ("AdamWScheduleFree", {}, (14, 10.03)),
        ("Prodigy", {}, (22, 15.06)),
    ],
)
def test_the_bytes_that_the_docs_give(name, options, expected):
    held = []
    for bits in (32, 8):
        optimizer = getattr(optim, name)(
            [parameter(torch.ones(64, 256).bfloat16())], state_bits=bits, **options
        )
        step(optimizer, 1.0)
        held.append(bytes_per_parameter(optimizer))
    assert held == pytest.approx(expected, abs=0.005)
