"""8-bit gradients and offload, under loops that know nothing of them."""

import copy
import io
import math
from unittest import mock

import pytest
import torch
from torch import nn

import thalweg
from forms import FORMS, assert_identical, parameter
from peers import PEERS
from thalweg import optim

RULES = {one.name: one for one in (*FORMS, *PEERS)}


def network(device="cpu", dtype=torch.float32):
    """Its rows are whole blocks, ragged, and filters. Its biases stay dense."""
    torch.manual_seed(0)
    layers = nn.Linear(128, 100), nn.Linear(100, 72), nn.Unflatten(1, (8, 3, 3)), nn.Conv2d(8, 64, 3)
    return nn.Sequential(*layers).to(device, dtype).to(memory_format=torch.channels_last)


def backward(model, number, scale=1.0):
    batch = torch.randn(4, 128, generator=torch.Generator().manual_seed(number)).to(model[0].weight)
    (model(batch).float().square().mean() * scale).backward()


def train(model, optimizer, steps, *, first=0, set_to_none=True):
    for number in range(first, first + steps):

        def closure(number=number):
            optimizer.zero_grad(set_to_none)
            for micro in range(2):
                backward(model, 2 * number + micro)

        optimizer.step(closure)
    return everything(model, optimizer)


def everything(model, optimizer):
    states = optimizer.state_dict()["state"].values()
    return [
        {key: one.to("cpu", copy=True) for key, one in each.items()} for each in (model.state_dict(), *states)
    ]


def add(param, grad):
    param.backward(grad.to(param))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(40, 256), (50, 100), (64, 131)])
@pytest.mark.usefixtures("instruction_set")
def test_sums_are_unbiased(dtype, shape):
    weights = parameter(torch.zeros(shape), dtype=dtype)
    optimizer, grad = optim.SGD([weights], grad_bits=8), torch.randn(shape).to(dtype)
    for _ in range(64):  # With the same noise each time, most would stall or run away.
        add(weights, grad)
    assert weights.grad.store.tensors[0].dtype == torch.int8
    ratio = weights.grad.double() / (64 * grad.double())
    assert ratio.nanmean().item() == pytest.approx(1, abs=0.01)
    assert ratio[ratio.isfinite()].std() < 0.25
    del optimizer


@pytest.mark.parametrize("name", [name for name in RULES if "muon" not in name])
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 32), (torch.bfloat16, 8)])
def test_the_step_reads_the_blocks_as_their_dense_values(name, dtype, bits):
    models = network(dtype=dtype), network(dtype=dtype)
    optimizers = [
        RULES[name].make(
            one.parameters(), max_grad_norm=0.1, state_bits=8 if bits == 8 else 32, grad_bits=grad_bits
        )
        for one, grad_bits in zip(models, (8, 32), strict=True)
    ]
    for number in range(2):
        models[0].zero_grad()
        backward(models[0], number)
        for ours, plain in zip(*(one.parameters() for one in models), strict=True):
            plain.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step(lambda: None)
    torch.testing.assert_close(*(one.grad_norm for one in optimizers))
    torch.testing.assert_close(*(one.state_dict() for one in models), rtol=0, atol=1e-6 if bits == 32 else 0)


@pytest.mark.parametrize("name", ["adamw", "descent", "adafactor", "prodigy"])
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 32), (torch.bfloat16, 8)])
@pytest.mark.usefixtures("gpu")
def test_a_gpu_gives_the_cpus_results(name, dtype, bits):
    results = []
    for device in ("cpu", "cuda"):
        params = list(network(device, dtype).parameters())
        optimizer = RULES[name].make(params, max_grad_norm=math.inf, state_bits=bits, grad_bits=8)
        for _ in range(2):
            optimizer.zero_grad()
            for param in params * 2:
                add(param, torch.randn(param.shape))
            optimizer.step()
        results.append(
            [
                [one.detach().cpu() for one in each]
                for each in ([p.grad for p in params], params, [optimizer.grad_norm])
            ]
        )
    assert_identical(results[0][0], results[1][0])
    torch.testing.assert_close(results[0][1:], results[1][1:])


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("micro", [0, 1])
def test_an_inf_or_a_nan_skips_the_step(bad, micro, device):
    weights = parameter(torch.ones(64, 100), device)
    optimizer, grads = optim.AdamW([weights], grad_bits=8, max_grad_norm=1.0), torch.randn(3, 64, 100)
    grads[micro, 63, 99] = bad
    for grad in grads:
        add(weights, grad)
    torch.testing.assert_close(weights.grad[63, 99].item(), bad, equal_nan=True)
    optimizer.step()
    assert (optimizer.skipped_steps, weights.eq(1).all()) == (1, True)


@pytest.mark.parametrize("foreach", [None, False])
def test_clipping_and_a_scaler_see_it(foreach):
    model = network()[:2]
    optimizer, scaler = optim.SGD(model.parameters(), lr=1, grad_bits=8), torch.amp.GradScaler("cpu")
    plain = network()[:2]
    backward(plain, 0)
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    for factor in (math.inf, 1):
        model.zero_grad()
        backward(model, 0, scaler.scale(torch.tensor(factor)))
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=foreach)
        scaler.step(optimizer)
        scaler.update()
    assert norm.item() == pytest.approx(nn.utils.clip_grad_norm_(plain.parameters(), 0.01).item(), rel=0.01)
    moved = start - nn.utils.parameters_to_vector(model.parameters())
    assert (moved - nn.utils.parameters_to_vector(p.grad for p in plain.parameters())).norm() < 0.001
    assert scaler.get_scale() == 2**15


def test_it_reads_and_writes_as_a_tensor():
    weights = parameter(torch.zeros(64, 64))
    optimizer = optim.SGD([weights], lr=1, grad_bits=8)
    add(weights, torch.full((64, 64), 4))
    grad = weights.grad
    grad[0] = 0
    grad.data.clamp_(max=2)
    grad.view(-1)[64:128].neg_()
    grad.t().chunk(2)[1].mul_(4)
    grad.data = grad.data / 2
    expected = (
        torch.ones(64, 64) * torch.tensor([0, -1, *[1] * 62])[:, None] * torch.tensor([1] * 32 + [4] * 32)
    )
    torch.save(grad, file := io.BytesIO())
    file.seek(0)
    for values in (grad.tolist(), grad.numpy(), torch.load(file).tolist(), copy.deepcopy(grad).tolist()):
        assert torch.equal(torch.tensor(values), expected)
    optimizer.step()
    assert torch.equal(weights, -expected)
    del optimizer
    weights.grad = None
    add(weights, expected)
    assert type(weights.grad) is torch.Tensor


def test_a_model_with_gradients_can_be_cast_and_shared():
    model = network()
    optimizer = optim.SGD(model.parameters(), grad_bits=8)
    backward(model, 0)
    grad = model.share_memory()[0].weight.grad
    with torch.inference_mode():
        assert f"{grad.detach().view(-1)[0]:.3e}" == f"{grad.tolist()[0][0]:.3e}"
    with pytest.raises(BufferError, match="use a clone"):
        torch.from_dlpack(grad)
    assert torch.equal(model.double()[0].weight.grad, grad.double())
    backward(model, 1)
    assert model[0].weight.grad.store.outline.dtype == torch.float64
    del optimizer


def _synced_by_hand():
    weights = parameter(torch.zeros(64, 64))
    optimizer = optim.SGD([weights], lr=1, grad_bits=8)
    add(weights, torch.full((64, 64), 1 + 6 * torch.distributed.get_rank()))
    torch.distributed.all_reduce(weights.grad, async_op=True).wait()
    optimizer.step()
    assert weights.eq(-8).all()


def test_a_collective_reaches_it(ranks):
    ranks.run(2, _synced_by_hand)


@pytest.mark.parametrize("name", ["adamw", "descent"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_resume_is_exact(name, set_to_none):
    model, twin = network(), network()
    optimizer, resumed = (RULES[name].make(one.parameters(), grad_bits=8) for one in (model, twin))
    train(model, optimizer, 2, set_to_none=set_to_none)
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    assert_identical(
        *(train(*pair, 2, first=2, set_to_none=set_to_none) for pair in ((model, optimizer), (twin, resumed)))
    )


def test_what_it_cannot_serve_is_refused():
    model = network()
    with pytest.raises(ValueError, match="Muon cannot take grad_bits=8"):
        optim.Muon(optim.muon_groups(model), grad_bits=8)
    with pytest.raises(RuntimeError, match="with grad_bits=8"):
        thalweg.step_in_backward(model, optim.AdamW(model.parameters(), grad_bits=8))
    for options, message in (({"grad_bits": 4}, "32 or 8"), ({"offload": True}, "'state' or 'all'")):
        with pytest.raises(ValueError, match=message):
            optim.AdamW(model.parameters(), **options)
        with pytest.raises(ValueError, match="of the whole optimizer"):
            optim.AdamW([{"params": model.parameters(), **options}])


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("adamw", torch.bfloat16, {"state_bits": 8, "grad_bits": 8}),
        ("adamw", torch.float16, {}),
        ("look-ahead", torch.float32, {}),
        ("adagrad", torch.float32, {}),
        *((name, torch.bfloat16, {}) for name in ("adafactor", "prodigy", "schedule-free-warm", "muon")),
        ("lamb", torch.float32, {}),
        ("lamb", torch.bfloat16, {"state_bits": 8}),
    ],
)
@pytest.mark.usefixtures("gpu")
def test_offload_changes_no_bit_and_checkpoints_cross_over(name, dtype, options):
    results, saved = [], None
    for offloads in ((None, None), ("all", None), (None, "state")):
        model = network("cuda", dtype)
        for first, offload in enumerate(offloads):
            params = [model[0].weight, model[1].weight]
            optimizer = RULES[name].make(params, max_grad_norm=1.0, offload=offload, **options)
            if first:
                optimizer.load_state_dict(saved)
            train(model, optimizer, 2, first=2 * first)
            large = [
                one for state in optimizer.state.values() for one in state.values() if one.numel() > 1000
            ]
            assert all(one.is_pinned() if offload else one.is_cuda for one in large)
            saved = copy.deepcopy(optimizer.state_dict())
        if hasattr(optimizer, "eval"):
            optimizer.eval()
        results.append(everything(model, optimizer))
    assert_identical(results[1:], results[:1] * 2)


@pytest.mark.parametrize(
    ("options", "most"),
    [({"grad_bits": 8}, 5.13), ({"offload": "state"}, 4.1), ({"offload": "all", "grad_bits": 8}, 2.1)],
)
@pytest.mark.usefixtures("gpu")
def test_bytes_on_the_gpu(options, most):
    start, count, largest, scratch = torch.cuda.memory_allocated(), 8 << 15, 2 << 15, 1 << 15
    params = [parameter(torch.randn(128, 256), "cuda", torch.bfloat16) for _ in range(8)]
    optimizer = optim.AdamW(params, state_bits=8, master_weights=False, max_grad_norm=1.0, **options)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        for param in params * 2:
            param.backward(torch.ones((), dtype=torch.bfloat16, device="cuda").expand_as(param))
        optimizer.step()
        optimizer.zero_grad()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())) if "offload" in options else None
    assert torch.cuda.max_memory_allocated() - start <= most * count + largest + scratch


@pytest.mark.usefixtures("gpu")
def test_running_out_of_pinned_memory_changes_nothing():
    model = network("cuda")
    optimizer = optim.AdamW(model.parameters(), offload="state")
    before = train(model, optimizer, 1)
    saved = copy.deepcopy(optimizer.state_dict())
    with (
        mock.patch("thalweg._core.pinned_bytes", side_effect=RuntimeError("out of memory")),
        pytest.raises(torch.OutOfMemoryError, match="could not be pinned"),
    ):
        optimizer.load_state_dict(saved)
    assert_identical(everything(model, optimizer), before)


def test_offload_does_nothing_on_the_cpu():
    results = []
    for offload in (None, "all"):
        model = network()
        results.append(train(model, optim.AdamW(model.parameters(), offload=offload), 2))
        assert type(model[0].weight.grad) is torch.Tensor
    assert_identical(*results)
