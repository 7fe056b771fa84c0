"""What concerns CUDA alone. The other tests run there too, through the `device` fixture."""

import math

import pytest
import torch
from torch import nn

import stand_in
import thalweg
from forms import assert_identical, every_form, for_forms, parameter, snapshot, step
from thalweg import optim

pytestmark = pytest.mark.usefixtures("gpu")
on_a_real_gpu = pytest.mark.not_on_the_stand_in("it needs real streams")
on_the_stand_in = pytest.mark.skipif(torch.cuda.is_available(), reason="only the stand-in counts")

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


@on_a_real_gpu
@storages
def test_a_warm_step_neither_waits_nor_allocates(dtype, bits):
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


@on_a_real_gpu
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


@on_the_stand_in
def test_scratch_memory_and_the_stream_are_pytorchs():
    model = nn.ParameterList([parameter(torch.randn(70, 200), "cuda")])
    optimizer = optim.AdamW(model)
    stand_in.driver().stand_in_counts()
    step(optimizer, 1.0)
    counts = stand_in.driver().stand_in_counts()
    assert (counts.passes, counts.allocations, counts.waits, counts.last_stream) == (1, 0, 0, stand_in.STREAM)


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
