"""Which optimizers' steps an average samples."""

import copy

import pytest
import torch
from torch import nn

from thalweg import EMA, SWA, optim

ONE = torch.ones(1, 1)


def train(model, optimizer, steps, then=lambda: None):
    for _ in range(steps):
        model.weight.grad = -torch.ones_like(model.weight)
        optimizer.step()
        then()


def zero():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


either = pytest.mark.parametrize("make", [optim.SGD, torch.optim.SGD], ids=["ours", "stock"])


@either
def test_update_after_a_step_that_was_sampled_adds_nothing(make):
    model = zero()
    optimizer = make(model.parameters(), lr=1)
    average = SWA(model, optimizer)
    average.update()
    train(model, optimizer, 4, then=average.update)
    assert (average.samples, average.state_dict()["weights"]["weight"].item()) == (5, 2)


@either
def test_an_average_of_a_copy_is_refused(make):
    model = zero()
    optimizer = make(model.parameters(), lr=1)
    _average = EMA(copy.deepcopy(model), optimizer)
    with pytest.raises(ValueError, match="shares no parameter"):
        train(model, optimizer, 1)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()


@either
@pytest.mark.parametrize(
    "successor", [optim.SGD, torch.optim.SGD, lambda p, lr: Wrapper(optim.SGD(p, lr=lr))]
)
def test_another_optimizer_is_refused_until_it_is_followed(make, successor):
    model, other = zero(), zero()
    first, second = make(model.parameters(), lr=1), successor(list(model.parameters()), lr=1)
    average = SWA(model, first)
    train(model, first, 2)
    train(model, Wrapper(first), 1)
    train(other, make(other.parameters(), lr=1), 2)
    with pytest.raises(RuntimeError, match=r"follow\(optimizer\).*ignore\(optimizer\)"):
        train(model, second, 1)
    average.follow(second)
    train(model, second, 2)
    assert (average.samples, average.state_dict()["weights"]["weight"].item()) == (5, 3)
    average.detach()
    train(model, first, 1)
    train(model, make(model.parameters(), lr=1), 1)
    assert average.samples == 5


@either
@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Wrapper])
def test_an_ignored_optimizer_adds_no_samples(make, wrap):
    model = nn.Linear(1, 1)
    main, other = make([model.weight], lr=1), wrap(make([model.bias], lr=1))
    average = SWA(model, main)
    with pytest.raises(ZeroDivisionError):
        main.step(lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="ignore"):
        other.step()
    average.ignore(other)
    train(model, main, 10, then=other.step)
    assert average.samples == 10


@either
def test_a_wrappers_steps_count_once_however_it_takes_them(make):
    model = zero()
    wrapper = Wrapper(make(model.parameters(), lr=1))
    average = SWA(model, wrapper)
    train(model, wrapper, 2)
    train(model, wrapper.inner, 3)
    assert (average.samples, average.state_dict()["weights"]["weight"].item()) == (5, 3)


@either
@pytest.mark.parametrize("options", [{"start": 75}, {"every": 10}])
def test_update_cannot_overrule_the_steps_that_are_chosen(make, options):
    model = zero()
    optimizer = make(model.parameters(), lr=1)
    average = SWA(model, optimizer, **options)
    with pytest.raises(RuntimeError, match="with no optimizer"):
        train(model, optimizer, 100, then=average.update)
    assert average.samples == 0


def test_an_average_that_is_dropped_refuses_nothing():
    model = zero()
    SWA(model, first := optim.SGD(model.parameters(), lr=1))
    for optimizer in (first, optim.SGD(model.parameters(), lr=1)):
        train(model, optimizer, 1)
    assert model.weight == 2


@either
def test_an_average_follows_opacus(make):
    opacus = pytest.importorskip("opacus")
    model = opacus.GradSampleModule(zero())
    optimizer = opacus.optimizers.DPOptimizer(
        make(model.parameters(), lr=1), noise_multiplier=0, max_grad_norm=9, expected_batch_size=1
    )
    average = SWA(model, optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        (-model(ONE.clone().requires_grad_())).sum().backward()
        optimizer.step()
    assert average.state_dict()["weights"]["_module.weight"].item() == pytest.approx(2)


@pytest.mark.parametrize("declared", [False, True])
def test_packed_codes_are_left_alone(declared):
    model = zero()
    codes = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    model.base = nn.Parameter(codes.clone().view(torch.bfloat16), requires_grad=False)
    if declared:
        model.base.quant_state = object()
    optimizer = optim.SGD([model.weight], lr=1)
    average = EMA(model, optimizer, 0.5, params=model.parameters())
    train(model, optimizer, 3)
    with average.applied():
        assert torch.equal(model.base.view(torch.int16), codes)
    assert torch.equal(model.base.view(torch.int16), codes)
    assert ("base" in average.state_dict()["weights"]) != declared
