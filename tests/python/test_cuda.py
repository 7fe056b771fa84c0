"""What concerns CUDA alone. The other tests run there too, through the `device` fixture."""

import copy
import math

import pytest
import torch
from torch import nn

import mock_gpu
import thalweg
from benchmarks.shapes import SHAPES
from forms import assert_identical, every_form, for_forms, parameter, snapshot, step
from thalweg import optim
from warm_steps import no_waits

pytestmark = pytest.mark.usefixtures("gpu")

storages = pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 32), (torch.bfloat16, 8)])


@every_form
@storages
def test_the_gpu_gives_the_cpus_result(form, dtype, bits):
    start, *grads = torch.randn(4, 70, 200)
    optimizers = [form.make([parameter(start, device, dtype)], state_bits=bits) for device in ("cpu", "cuda")]
    for grad in grads:
        for optimizer in optimizers:
            step(optimizer, grad)
    torch.testing.assert_close(*map(snapshot, optimizers), check_device=False, rtol=0, atol=0)


@storages
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "unaligned", "transposed"])
def test_every_layout_gives_the_cpus_bits(layout, dtype, bits):
    def laid_out(values, device):
        values = values.to(device, dtype, copy=True)
        return {
            "contiguous": values,
            "channels_last": values.contiguous(memory_format=torch.channels_last),
            "unaligned": torch.cat([values.new_zeros(1), values.flatten()])[1:].view_as(values),
            "transposed": values.transpose(0, 1).contiguous().transpose(0, 1),
        }[layout]

    start, grad = torch.randn(2, 40, 24, 3, 3)
    results = []
    for device in ("cpu", "cuda"):
        model = nn.ParameterList([nn.Parameter(laid_out(start, device))])
        optimizer = optim.AdamW(model, state_bits=bits, max_grad_norm=math.inf)
        ema = thalweg.EMA(model, optimizer)
        for _ in range(2):
            model[0].grad = laid_out(grad, device)
            optimizer.step()
        results.append((snapshot(optimizer), ema.state_dict()["weights"]))
    torch.testing.assert_close(*results, check_device=False, rtol=0, atol=0)


@pytest.mark.every_rule_on_the_mock
@for_forms(lambda form: not form.looks_ahead)
def test_a_step_reads_a_tensor_rate_on_the_gpu(form):
    rates = {"cpu": 0.25, "cuda": torch.tensor(0.25, device="cuda")}
    start, *grads = torch.randn(3, 200)
    optimizers = [form.make([parameter(start, device)], lr=lr) for device, lr in rates.items()]
    for grad in grads:
        for optimizer in optimizers:
            step(optimizer, grad)
    torch.testing.assert_close(*map(snapshot, optimizers), check_device=False, rtol=0, atol=0)


@for_forms(lambda form: not form.looks_ahead)
@storages
def test_a_replayed_graph_equals_eager_steps(form, dtype, bits):
    start, *grads = torch.randn(5, 70, 200, device="cuda")
    grads[2][0, 0] = math.inf
    results = []
    for captured in (False, True):
        model = nn.ParameterList([parameter(start, "cuda", dtype)])
        lr = torch.tensor(0.01, device="cuda")
        optimizer = form.make(model, lr=lr, max_grad_norm=1.0, state_bits=bits, capturable=True)
        ema = thalweg.EMA(model, optimizer, decay=0.9)
        step(optimizer, grads[0])
        model[0].grad = torch.empty_like(model[0])  # At another address than in the warm-up.
        take_step = optimizer.step
        if captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                optimizer.step()
            take_step = graph.replay
        for grad in grads[1:]:
            lr *= 0.5
            model[0].grad.copy_(grad)
            take_step()
        results.append((snapshot(optimizer), optimizer.skipped_steps, ema.state_dict()["weights"]))
    assert_identical(*results)


@pytest.mark.parametrize("between", ["a new group", "a load"])
def test_a_graph_keeps_to_the_live_scalars_and_rate(between):
    weights = parameter(torch.randn(8), "cuda")
    optimizer = optim.AdamWScheduleFree([weights], lr=torch.tensor(0.1, device="cuda"))
    step(optimizer, torch.ones(8))
    if between == "a load":
        saved = optimizer.state_dict()
        saved["param_groups"][0]["lr"] = torch.tensor(0.2)
        optimizer.load_state_dict(saved)
        assert optimizer.param_groups[0]["lr"].is_cuda
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    if between == "a new group":
        optimizer.add_param_group({"params": parameter(torch.ones(2), "cuda")})
    optimizer.step()
    graph.replay()
    assert optimizer.param_groups[0]["k"] == optimizer.state[weights]["step"] == 3


@pytest.mark.real_gpu("it needs real streams")
@storages
def test_a_warm_step_runs_on_the_current_stream_with_no_wait(dtype, bits):
    model = nn.ParameterList([parameter(torch.randn(70, 200), "cuda", dtype)])
    optimizer = optim.AdamW(model, max_grad_norm=1.0, state_bits=bits, fused=True)
    ema = thalweg.EMA(model, optimizer)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0], device="cuda")
    step(optimizer, 1.0)
    model[0].grad.fill_(1)  # Loading a kernel for the first time may wait.
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        model[0].grad.fill_(math.nan)
        optimizer.step()
        assert not stream.query()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    stream.synchronize()
    assert (optimizer.skipped_steps.item(), ema.samples) == (
        1,
        1,
    )  # So it ran on that stream, after the fill.


@pytest.mark.real_gpu("it needs the profiler")
def test_the_number_of_groups_does_not_change_the_launches():
    params = [parameter(torch.randn(100), "cuda") for _ in range(465)]
    counts = []
    for groups in (params, [{"params": [param], "lr": 1 / (i + 1)} for i, param in enumerate(params)]):
        optimizer = optim.AdamW(groups)
        step(optimizer, *[1.0] * 465)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            optimizer.step()
            torch.cuda.synchronize()
        counts.append(sum("thalweg" in event.name for event in profile.events()))
    assert 0 < counts[0] == counts[1] < 10


@pytest.mark.mock_gpu
def test_scratch_memory_and_the_stream_are_pytorchs():
    model = nn.ParameterList([parameter(torch.randn(70, 200), "cuda")])
    optimizer = optim.AdamW(model)
    mock_gpu.driver().mock_driver_counts()
    step(optimizer, 1.0)
    counts = mock_gpu.driver().mock_driver_counts()
    assert (counts.passes, counts.allocations, counts.waits, counts.last_stream) == (1, 0, 0, mock_gpu.STREAM)


def test_one_optimizer_over_every_device():
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    model = nn.ParameterList([parameter([0.0], device) for device in devices])
    optimizer = optim.SGD(model, lr=1, max_grad_norm=1.0)
    swa = thalweg.SWA(model, optimizer)
    step(optimizer, *[3.0] * len(devices))
    step(optimizer, *[3.0] * (len(devices) - 1), math.nan)
    expected = pytest.approx([-(len(devices) ** -0.5)] * len(devices))
    assert [param.item() for param in model] == expected
    assert [value.item() for value in swa.state_dict()["weights"].values()] == expected


@pytest.mark.parametrize("module", [optim, torch.optim])
@pytest.mark.parametrize("where", [None, "cpu"])
def test_a_grad_scaler_and_an_average_add_no_wait(module, where):
    model = nn.ParameterList([parameter(torch.ones(70, 200), "cuda")])
    optimizer = module.SGD(model, lr=1, fused=True)
    swa = thalweg.SWA(model, optimizer, device=where)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0], device="cuda")
    step(optimizer, 1.0)
    model[0].grad.fill_(1)
    with no_waits():
        optimizer.step()
        optimizer.found_inf.fill_(1)
        optimizer.step()
    assert (swa.samples, swa.state_dict()["weights"]["0"].unique().item()) == (2, 0.25)


def test_a_grad_scaler_that_finds_no_gradient_adds_no_wait():
    optimizer = optim.AdamW([parameter([1.0], "cuda")], fused=True)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(2.0, device="cuda"), 0
    step(optimizer, 1.0)
    optimizer.zero_grad()
    with no_waits():
        optimizer.step()
    assert optimizer.skipped_steps == 0


def test_a_copy_of_an_offloaded_average_is_complete_and_goes_on():
    model = nn.ParameterList([parameter(torch.zeros(shape), "cuda") for shape in ((70, 200), (0,), ())])
    optimizer = optim.SGD(model, lr=1)
    swa = thalweg.SWA(model, optimizer, device="cpu")
    step(optimizer, 1.0, 1.0, 1.0)
    twin_optimizer, twin = copy.deepcopy((optimizer, swa))
    step(twin_optimizer, 1.0, 1.0, 1.0)
    for average, expected in ((swa, -1), (twin, -1.5)):
        weights = list(average.state_dict()["weights"].values())
        assert all(one.is_pinned() and (one == expected).all() for one in weights)


@pytest.mark.mock_gpu
def test_an_offloaded_average_pins_no_more_than_its_size(gpu):
    model = nn.ParameterList(torch.empty(shape, device="cuda") for shape in SHAPES["gpt2"][1:14])
    mock_gpu.driver().mock_driver_counts()
    size = sum(
        one.nbytes for one in thalweg.EMA(model, device="cpu", params=model).state_dict()["weights"].values()
    )
    assert size == 4 * sum(param.numel() for param in model)
    assert size <= gpu.pinned_bytes + mock_gpu.driver().mock_driver_counts().pinned_bytes < 1.001 * size


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("offset", [0, 1])
def test_the_norm_has_float64s_digits_over_the_dtypes_whole_range(dtype, offset):
    info, size = torch.finfo(dtype), 3 * 8192 + 40
    spread = torch.randn(size) * torch.logspace(-3, 0, size)[torch.randperm(size)]
    weights = parameter(torch.zeros(size), "cuda", dtype)
    optimizer = optim.SGD([weights], lr=0, max_grad_norm=math.inf)
    for values in (spread, torch.full([size], 0.3), spread / 8 * info.max, spread * info.tiny, spread * 0):
        weights.grad = torch.zeros(size + offset, dtype=dtype, device="cuda")[offset:].copy_(values)
        optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx(
            weights.grad.double().norm().item(), rel=1e-13, abs=0
        )
    for bad in (math.inf, math.nan):
        weights.grad[77] = bad
        optimizer.step()
        assert_identical(optimizer.grad_norm.item(), bad)
