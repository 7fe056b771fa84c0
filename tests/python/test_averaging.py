"""SWA, EMA and the sawtooth."""

import copy
import gc
import math
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune
from torch.optim import lr_scheduler

import thalweg
from forms import assert_identical, every_form, parameter, step
from test_state_dicts import through_a_file
from thalweg import EMA, SWA, SawtoothLR, optim

either_optimizer = pytest.mark.parametrize("module", [optim, torch.optim], ids=["ours", "stock"])


def model_of(*values, device="cpu", dtype=torch.float32):
    return nn.ParameterList([parameter(value, device, dtype) for value in values])


def value_of(average):
    return average.state_dict()["weights"]["0"]


def sample(average, model, value):
    model[0].data.fill_(value)
    average.update()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("decay", [None, 0.9])
def test_in_the_pass_by_hook_and_by_hand_agree_with_the_definition(dtype, decay, device):
    def average(model, optimizer=None):
        options = {"start": 2, "every": 3}
        return (
            SWA(model, optimizer, **options)
            if decay is None
            else EMA(model, optimizer, decay, warmup=False, **options)
        )

    # The second parameter has no gradient on some steps, and the third has none at all.
    model = model_of(torch.randn(700), torch.randn(3, 5), torch.randn(4), device=device, dtype=dtype)
    ours, idle = optim.Adam(list(model)[:2], lr=0.1), torch.optim.SGD([model[2]])
    averages = [average(model, ours), average(model, idle), average(model)]
    averages[0].ignore(idle)
    averages[1].ignore(ours)
    history = []
    for number in range(1, 13):
        model[2].data += 1
        step(ours, torch.randn(700), None if number % 2 else torch.randn(3, 5))
        idle.step()
        averages[2].update()
        history.append([param.detach().double().clone() for param in model])
    shares = [1 / 3] * 3 if decay is None else [0.81, 0.09, 0.1]
    samples = [history[number - 1] for number in (5, 8, 11)]
    expected = [sum(share * taken[i] for share, taken in zip(shares, samples, strict=True)) for i in range(3)]
    first, *others = (list(average.state_dict()["weights"].values()) for average in averages)
    assert_identical(others, [first, first])
    torch.testing.assert_close(first, [tensor.to(dtype) for tensor in expected])
    assert [average.samples for average in averages] == [3] * 3


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=12), st.integers(0, 4), st.integers(1, 3))
def test_swa_is_the_mean_of_its_samples(values, start, every):
    model = model_of(0.0, dtype=torch.float64)
    swa = SWA(model, start=start, every=every)
    for value in values:
        sample(swa, model, value)
    taken = values[start + every - 1 :: every]
    assert (swa.samples, value_of(swa).item()) == (
        len(taken),
        pytest.approx(sum(taken) / max(len(taken), 1), abs=1e-12),
    )


def test_a_bfloat16_average_moves(device):
    model = model_of(1.0, device=device, dtype=torch.bfloat16)
    ema = EMA(model, decay=0.999, warmup=False)
    ema.update()
    for _ in range(1000):
        sample(ema, model, 2.0)
    assert value_of(ema).item() == pytest.approx(1.632, abs=1e-3)


@every_form
@pytest.mark.parametrize("bits", [32, 8])
def test_an_average_takes_the_full_precision_weight(form, bits, device):
    narrow, wide = (
        model_of(torch.ones(64, 64), device=device, dtype=t) for t in (torch.bfloat16, torch.float32)
    )
    averages = []
    for model in (narrow, wide):
        optimizer = form.make(model, lr=1e-4, state_bits=bits)
        averages.append(SWA(model, optimizer))
        step(optimizer, 1.0)
        step(optimizer, None)
        averages[-1].update()
    assert (narrow[0] == 1).all()
    assert (1 - value_of(averages[0])).mean().item() == pytest.approx(
        (1 - wide[0]).mean().item(), rel=0.02, abs=3e-7
    )


def test_tied_weights_are_averaged_once(device):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)).to(device)
    model[1].weight = nn.init.zeros_(model[0].weight)
    optimizer = optim.SGD(model.parameters(), lr=1)
    ema = EMA(model, optimizer, decay=0.5, warmup=False)
    ema.update()
    step(optimizer, -1.0)
    with ema.applied():
        assert model[1].weight.item() == 0.5


@either_optimizer
def test_a_step_that_the_scaler_skips_adds_no_sample(module, device):
    model = model_of([0.0], device=device)
    optimizer = module.SGD(model, lr=1, fused=True)
    swa, scaler = SWA(model, optimizer, every=2), torch.amp.GradScaler(device.type, init_scale=4.0)
    for grad in (1, math.inf, 1, 1, math.nan, 1):
        optimizer.zero_grad()
        scaler.scale(model[0].sum() * grad).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (swa.samples, value_of(swa).item()) == (2, -3)


@either_optimizer
def test_several_averages_follow_one_optimizer_until_detached_or_dropped(module):
    model = model_of([0.0])
    optimizer = module.SGD(model, lr=1)
    swa, ema = SWA(model, optimizer), EMA(model, optimizer, decay=0.25, warmup=False)
    for _ in range(20):
        EMA(model, optimizer)
    gc.collect()
    for _ in range(2):
        step(optimizer, -1.0)
    swa.detach()
    ema.decay = 0.5
    step(optimizer, -1.0)
    assert (value_of(swa).item(), value_of(ema).item()) == (1.5, 2.375)


def test_a_subclass_that_fires_hooks_twice_is_sampled_once():
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model = model_of([0.0])
    torch.optim.SGD(model)
    optimizer = Subclass(model)
    swa = SWA(model, optimizer)
    step(optimizer, 1.0)
    assert swa.samples == 1


@either_optimizer
@pytest.mark.parametrize(("grad", "samples"), [(0.0, 0), (1.0, 1)], ids=["checkpointers", "warm-ups"])
def test_a_first_step_at_rate_zero(module, grad, samples):
    model = model_of([1.0])
    optimizer = module.Adam(model, lr=0)
    swa = SWA(model, optimizer)
    step(optimizer, grad)
    assert swa.samples == samples


def test_state_resumes_with_its_phase(device):
    model = model_of(0.0, device=device)
    first, second = SWA(model, every=2), SWA(model)
    for value in (9, 1, 9, 2, 9):
        sample(first, model, value)
    second.load_state_dict(through_a_file(first.state_dict()))
    sample(second, model, 6)
    sample(second, model, 9)
    assert (value_of(second).item(), value_of(first).item()) == (3, 1.5)


def test_format_1_still_opens():
    model = model_of([0.0, 0.0])
    swa = SWA(model)
    swa.load_state_dict(torch.load(Path(__file__).parents[1] / "fixtures/average-1.pt", weights_only=True))
    sample(swa, model, 6)  # The file is from after five steps with every=2, and holds the mean of 1 and 2.
    assert (swa.samples, value_of(swa).tolist()) == (3, [3, 3])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: SWA(model_of([1.0, 2.0], [1.0])).state_dict(), r"'0' has shape \(2,\), not \(1,\)"),
        (lambda: SWA(model_of([1.0])).state_dict(), "only the model or the saved average, such as '1'"),
        (lambda: EMA(model_of([1.0], [1.0])).state_dict(), "other kind"),
        (lambda: model_of([1.0], [1.0]).state_dict(), "not the state of an average"),
    ],
)
def test_state_that_does_not_fit_is_refused(source, message):
    swa = SWA(model_of([3.0], [4.0]))
    swa.update()
    with pytest.raises(ValueError, match=message):
        swa.load_state_dict(source())
    assert (swa.samples, value_of(swa).item()) == (1, 3)


@either_optimizer
def test_a_deep_copy_follows_the_copied_optimizer(module):
    model = model_of([0.0])
    optimizer = module.SGD(model, lr=1)
    swa = SWA(model, optimizer)
    step(optimizer, -1.0)
    other_optimizer, other = copy.deepcopy((optimizer, swa))
    step(other_optimizer, -1.0)
    assert (value_of(swa).item(), value_of(other).item()) == (1, 1.5)


def test_the_model_may_move_after_the_average_is_made(device):
    model = model_of([1.0])
    swa = SWA(model, device="cpu")
    swa.update()
    model.to(device, torch.float64)
    sample(swa, model, 2)
    assert_identical(value_of(swa), torch.tensor([1.5], dtype=torch.float64))


class Awkward(nn.Module):
    """It cannot be deep-copied, and has buffers that must not be averaged."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
        self.net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.register_buffer("positions", torch.arange(77).expand(2, 77))
        self.register_buffer("mask", torch.rand(5) > 0.5)

    def forward(self, x):
        self.mask = ~self.mask
        return self.net(x)


@either_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_applied_swaps_the_average_in_and_restores_everything(module, dtype, device):
    model = Awkward().to(device, dtype)
    model.net[2].eval()
    optimizer = module.SGD(model.parameters(), lr=0.1)
    swa = SWA(model, optimizer)
    with pytest.raises(RuntimeError, match="no sample yet"), swa.applied():
        pass
    inputs = torch.randn(8, 3, device=device, dtype=dtype)
    for _ in range(3):
        model(inputs).square().sum().backward()
        optimizer.step()
    before = copy.deepcopy(model.state_dict())

    def use():
        with swa.applied():
            average = {name: value.to(dtype) for name, value in swa.state_dict()["weights"].items()}
            assert_identical(dict(model.state_dict()), before | average)
            assert not torch.equal(model.net[0].weight, before["net.0.weight"])
            with pytest.raises(RuntimeError, match=r"leave applied\(\) first"):
                optimizer.step()
            thalweg.update_bn([inputs], model)
            model.eval()(inputs)
            raise KeyError

    with pytest.raises(KeyError):
        use()
    assert_identical(model.state_dict(), before)
    assert [layer.training for layer in model.net] == [True, True, False]


def two_layers():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 1, bias=False))
    for param in model.parameters():
        nn.init.ones_(param)
    return model


def test_applied_reaches_autocast_and_a_layer_that_merges_to_evaluate():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            self.weight.data += 8 * ((not mode) - self.merged)
            self.merged = not mode
            return super().train(mode)

    model, one = Merging(1, 1, bias=False), torch.ones(1)
    swa = SWA(model)
    for value in (1, 3):
        nn.init.constant_(model.weight, value)
        swa.update()
    with torch.no_grad(), torch.autocast("cpu"):
        outputs = [model(one)]
        with swa.applied():
            outputs.append(model(one))
            model.eval()
        outputs.append(model(one))
    assert (outputs, model.eval()(one)) == ([3, 2, 3], 11)


def test_only_chosen_parameters_are_averaged():
    model = two_layers()
    swa = SWA(model, params=model[1].parameters())
    assert list(swa.state_dict()["weights"]) == ["1.weight"]
    with pytest.raises(ValueError, match="not a floating-point parameter of the model"):
        SWA(model, params=[parameter([1.0])])


def test_an_average_keeps_up_with_changes_to_the_model():
    model = two_layers()
    swa = SWA(model)
    model.append(nn.Linear(1, 1, bias=False))  # Before the first sample, anything may change.
    nn.init.ones_(model[2].weight)
    swa.update()
    prune.identity(model[0], "weight")
    model[1] = checkpoint_wrapper(model[1])
    model[2] = nn.Linear(1, 1, bias=False)
    for param in model.parameters():
        nn.init.constant_(param, 3)
    swa.update()
    means = {name: value.mean().item() for name, value in swa.state_dict()["weights"].items()}
    assert means == {"0.weight_orig": 2, "1.weight": 2, "2.weight": 2}
    for head in (nn.Linear(1, 5, bias=False), nn.Linear(1, 1)):
        model[2] = head
        with pytest.raises(RuntimeError, match=r"'2\.(weight|bias)' is new or has a new shape"):
            swa.update()
    assert swa.samples == 2


def rates(scheduler, optimizer, steps, bad=()):
    used = []
    for number in range(1, steps + 1):
        used.append(optimizer.param_groups[0]["lr"])
        optimizer.param_groups[0]["params"][0].data.fill_(number)
        step(optimizer, math.nan if number in bad else 0.0)
        scheduler.step()
    return used


def test_sawtooth_rates_and_resuming():
    optimizer = optim.SGD(model_of(0.0))
    first = SawtoothLR(optimizer, high=0.1, low=0.01, cycle=3)
    assert rates(first, optimizer, 4) == pytest.approx([0.07, 0.04, 0.01, 0.07])
    saved = through_a_file([optimizer.state_dict(), first.state_dict()])
    second = SawtoothLR(optimizer, high=1, low=1, cycle=9)
    optimizer.load_state_dict(saved[0])
    second.load_state_dict(saved[1])
    assert rates(second, optimizer, 3) == pytest.approx([0.04, 0.01, 0.07])


@pytest.mark.parametrize(("start", "bad", "taken"), [(0, [2], [3, 6, 9]), (4, [], [6, 9]), (0, [6], [3, 9])])
def test_samples_fall_on_low_points_despite_skips_and_a_late_start(start, bad, taken, device):
    model = model_of(0.0, device=device)
    optimizer = optim.SGD(model, max_grad_norm=1.0)
    schedule = SawtoothLR(optimizer, 0.1, 0.01, 3)
    swa = SWA(model, optimizer, at=schedule, start=start)
    rates(schedule, optimizer, 10, bad)
    assert (swa.samples, value_of(swa).item()) == (len(taken), sum(taken) / len(taken))


@either_optimizer
def test_a_sawtooth_between_other_schedulers(module):
    model = model_of(0.0)
    optimizer = module.SGD(model, lr=0.2)
    before, after = (lr_scheduler.LambdaLR(optimizer, lambda _: 1) for _ in range(2))
    sawtooth = SawtoothLR(optimizer, 0.1, 0.01, 3)
    swa = SWA(model, optimizer, at=sawtooth)
    used = rates(lr_scheduler.SequentialLR(optimizer, [before, sawtooth, after], [4, 10]), optimizer, 13)
    assert used == pytest.approx([0.2] * 4 + [0.07, 0.04, 0.01] * 2 + [0.2] * 3)
    assert (swa.samples, value_of(swa).item()) == (2, 8.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model, optimizer: EMA(model, optimizer, decay=1.5), "decay is 1.5"),
        (lambda model, optimizer: EMA(model, optimizer, decay=math.nan), "decay is nan"),
        (lambda model, optimizer: EMA(model, sigma_rel=0.3), "sigma_rel is 0.3"),
        (lambda model, optimizer: EMA(model, decay=0.9, sigma_rel=0.1), "give one of them"),
        (lambda model, optimizer: SWA(model, optimizer, every=0), "every is 0"),
        (lambda model, optimizer: SWA(model, optimizer, start=-1), "start is -1"),
        (lambda model, optimizer: SWA(model, 0.999), "optimizer is a float"),
        (lambda model, optimizer: SWA(list(model)), "model is a list"),
        (lambda model, optimizer: SWA(model, at=lr_scheduler.StepLR(optimizer, 1)), "at is a StepLR"),
        (lambda model, optimizer: SawtoothLR(optimizer, 0.01, 0.1, 3), "low is 0.1"),
        (lambda model, optimizer: SawtoothLR(optimizer, 0.1, 0.01, 0), "cycle is 0"),
        (lambda model, optimizer: SawtoothLR(optimizer, [0.1, 0.2], 0.01, 3), "high has 2 values"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    model = model_of(0.0)
    with pytest.raises((ValueError, TypeError), match=message):
        make(model, optim.SGD(model))
