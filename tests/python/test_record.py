"""Seeing what the optimizer did."""

import math

import pytest
import torch
from torch import nn

import thalweg
from forms import FORMS, assert_identical, parameter, snapshot, step
from peers import PEERS
from thalweg import optim

RULES = {one.name: one for one in (*FORMS, *PEERS)}


def norms(tensors):
    return {name: pytest.approx(one.double().norm().item(), rel=1e-5) for name, one in tensors.items()}


@pytest.mark.parametrize("name", ["adamw", "adafactor", "lamb", "muon"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.bfloat16, {"state_bits": 8}), (torch.float16, {"master_weights": False})],
)
def test_norms_are_those_of_the_master_weights(name, dtype, options, device):
    starts, grads = ([torch.randn(shape).to(dtype) for shape in ((130, 100), (3, 5))] for _ in range(2))
    models = [
        nn.ParameterList([*(parameter(one, device) for one in starts), parameter(torch.ones(2, 2), device)])
        for _ in range(2)
    ]
    optimizer, twin = (RULES[name].make(one.parameters(), max_grad_norm=1.0, **options) for one in models)
    for _ in range(2):
        before = optimizer.master_state_dict(models[0])
        with optimizer.record(models[0]) as stats:
            step(optimizer, *grads, None)
        step(twin, *grads, None)
    after = {key: value for key, value in optimizer.master_state_dict(models[0]).items() if key != "2"}
    assert stats.grad_norms == norms(dict(zip("01", grads, strict=True)))
    assert stats.update_norms == norms({key: after[key] - before[key] for key in after})
    assert stats.weight_norms == norms(after)
    assert_identical(snapshot(optimizer), snapshot(twin))


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_a_skipped_step_is_recorded_and_named_once(name, device, recwarn):
    model = nn.Linear(2, 1).to(device)
    optimizer = RULES[name].make(model.named_parameters(), max_grad_norm=1.0)
    for _ in range(3):
        with optimizer.record() as stats:
            step(optimizer, [[3, 4]], [math.inf])
    assert (stats.grad_norms, stats.update_norms) == (
        {"weight": 5, "bias": math.inf},
        {"weight": 0, "bias": 0},
    )
    assert stats.weight_norms == norms(dict(model.named_parameters()))
    assert [str(one.message)[:70] for one in recwarn] == [
        "a step was skipped, because the gradient of parameter 1 ('bias') of gr"
    ]


def test_in_backward_and_with_sparse_gradients():
    model = nn.Sequential(nn.Embedding(3, 4, sparse=True), nn.Linear(4, 1))
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    thalweg.step_in_backward(model, optimizer, bucket_bytes=0)
    loss = model(torch.tensor([0, 0])).sum()
    grads = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    expected = {name: grad.to_dense() for name, grad in zip(model.state_dict(), grads, strict=True)}
    with optimizer.record() as stats:
        loss.backward()
        optimizer.step()
    assert stats.grad_norms == norms(expected)
    assert stats.update_norms == norms({name: grad / 2 for name, grad in expected.items()})


def test_the_profiler_shows_spans():
    optimizer = optim.Muon([parameter(torch.ones(2, 2))])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(optimizer, torch.ones(2, 2))
    assert {"thalweg.prepare", "thalweg.rule", "thalweg.update"} <= {event.name for event in profile.events()}
