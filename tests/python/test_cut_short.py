"""A step in tensor code that an error stops is finished or given up, and never taken twice."""

import pytest
import torch
from torch import nn

import thalweg
from forms import assert_identical, parameter, snapshot, step
from thalweg import optim


def muon(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 80), nn.Linear(80, 96), nn.Linear(96, 2)).bfloat16()
    optimizer = optim.Muon(optim.muon_groups(model), lr=0.02, max_grad_norm=0.1, **options)
    average = thalweg.SWA(model, optimizer)
    model(torch.randn(4, 64).bfloat16()).square().mean().backward()
    return model, optimizer, average


def run_out_of_memory_in_the_second_batch(optimizer, monkeypatch):
    bmm = torch.bmm

    def failing(x, y):
        if 96 in x.shape:
            raise torch.OutOfMemoryError
        return bmm(x, y)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "bmm", failing)
        with pytest.raises(torch.OutOfMemoryError):
            optimizer.step()


@pytest.mark.parametrize("bits", [32, 8])
def test_the_next_step_finishes_it(bits, monkeypatch):
    (_, optimizer, average), (_, twin, twins_average) = muon(state_bits=bits), muon(state_bits=bits)
    for _ in range(2):
        run_out_of_memory_in_the_second_batch(optimizer, monkeypatch)
    assert average.samples == 0
    optimizer.step()
    twin.step()
    assert_identical(snapshot(optimizer), snapshot(twin))
    assert_identical(
        *([one.state_dict()[key] for key in ("weights", "counts")] for one in (average, twins_average))
    )


@pytest.mark.parametrize("clears", ["the optimizer", "the model"])
def test_new_gradients_give_it_up(clears, monkeypatch):
    model, optimizer, average = muon()
    run_out_of_memory_in_the_second_batch(optimizer, monkeypatch)

    def train():
        (optimizer if clears == "the optimizer" else model).zero_grad()
        model(torch.randn(4, 64).bfloat16()).square().mean().backward()
        optimizer.step()

    with pytest.warns(match="stepped 1 of the 6 parameters"):
        train()
    assert [optimizer.state[layer.weight]["step"] for layer in model] == [2, 1, 1]
    assert average.samples == 1


def test_changed_gradients_are_refused(monkeypatch):
    model, optimizer, _ = muon()
    run_out_of_memory_in_the_second_batch(optimizer, monkeypatch)
    model[1].weight.grad.mul_(2)
    with pytest.raises(RuntimeError, match=r"cut short.*zero_grad"):
        optimizer.step()


def test_a_users_rule_that_has_changed_its_state_is_not_run_again():
    class Failing(optim.Custom):
        def init_state(self, weight, group):
            return {"sum": torch.zeros_like(weight)}

        def update(self, weight, grad, state, group):
            state["sum"] += grad
            return grad if grad else 1 / 0

    optimizer = Failing(params := [parameter([0.0]), parameter([0.0])], lr=1)
    with pytest.raises(ZeroDivisionError):
        step(optimizer, 1.0, 0.0)
    with pytest.raises(RuntimeError, match="cannot be finished"):
        optimizer.step()
    assert [param.item() for param in params] == [-1, 0]


def test_a_gradient_that_was_not_clipped_with_the_others_is_refused(monkeypatch):
    model, optimizer, _ = muon()
    model[2].bias.grad = None
    run_out_of_memory_in_the_second_batch(optimizer, monkeypatch)
    with pytest.warns(match="middle of a step, which 1 of the 6"):
        optimizer.state_dict()
    model[2].bias.grad = torch.full_like(model[2].bias, torch.nan)
    with pytest.raises(RuntimeError, match=r"cut short.*zero_grad"):
        optimizer.step()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_users_rule_may_reuse_its_buffers(mode):
    class Thrifty(optim.Custom):
        def init_state(self, weight, group):
            return {"sum": torch.zeros_like(weight)}

        def update(self, weight, grad, state, group):
            state["sum"] = torch.add(state["sum"], grad.mul_(1), out=scratch[0])
            return scratch[1].copy_(grad)

    params = [parameter(torch.zeros(2, 2)) for _ in range(2)]
    optimizer = Thrifty(params, lr=1)
    params[0].grad, params[1].grad = torch.ones(2, 2)[:1].expand(2, 2), torch.full((2, 2), 10.0)
    with mode():
        scratch = torch.empty(2, 2, 2)
        optimizer.step()
    assert [(one["weight"].mean(), one["sum"].mean()) for one in snapshot(optimizer)] == [(-1, 1), (-10, 10)]
