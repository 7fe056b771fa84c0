"""Warm-up, the power profile, buffers, frozen parameters, and moving averages in and out."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim.swa_utils import AveragedModel

import thalweg
from forms import assert_identical, step
from test_averaging import either_optimizer, model_of, sample, value_of
from test_state_dicts import through_a_file
from thalweg import EMA, SWA, optim

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.filterwarnings("error:the (frozen|average)", "ignore:torch.distributed is")


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


def train(model, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4).to(next(model.parameters()))).square().mean().backward()
        optimizer.step()


def test_the_default_warms_up_as_diffusers_does(device):
    EMAModel = pytest.importorskip("diffusers.training_utils").EMAModel

    model = model_of(torch.randn(5), device=device)
    optimizer = optim.SGD(model, lr=1)
    ours, theirs = EMA(model, optimizer, 0.7), EMAModel(model.parameters(), decay=0.7)
    for _ in range(30):
        step(optimizer, torch.randn(5))
        theirs.step(model.parameters())
        torch.testing.assert_close(value_of(ours), theirs.shadow_params[0])


@pytest.mark.parametrize("every", [1, 3])
def test_the_power_profile_weighs_steps_by_a_power_of_time(every, device):
    model = model_of(0.0, device=device, dtype=torch.float64)
    ema, values = EMA(model, sigma_rel=0.1, every=every), torch.randn(30, dtype=torch.float64)
    for value in values.tolist():
        sample(ema, model, value)
    power = np.roots([1, 7, 16 - 0.1**-2, 12 - 0.1**-2]).real.max()
    shares = (torch.arange(0, 31, every).double() / 30).pow(power + 1).diff()
    assert value_of(ema).item() == pytest.approx((shares @ values[every - 1 :: every]).item(), abs=1e-12)
    with pytest.raises(ValueError, match="set by sigma_rel"):
        ema.decay = 0.5


@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize(("version", "expected"), [(1, 6), (2, 10), (3, 10)])
def test_a_stored_ema_goes_on_as_it_was(version, expected, distributed, tmp_path):
    """Each has two samples and stands at 4, with a decay of 0.75, beside a frozen parameter."""
    model = model_of([0.0], [7.0])
    model[1].requires_grad_(False)
    ema, saved = EMA(model), torch.load(FIXTURES / f"average-ema-{version}.pt", weights_only=True)
    if distributed:
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(saved := ema.state_dict(), checkpoint_id=tmp_path)
    ema.load_state_dict(saved)
    sample(ema, model, 12)
    assert ema.state_dict()["weights"] == {"0": expected}


@pytest.mark.parametrize("options", [{}, {"warmup": False}, {"sigma_rel": 0.1}])
def test_any_ema_resumes_with_its_own_options(options):
    model = model_of(0.0)
    first, second = EMA(model, **options), EMA(model, decay=0.5)
    for value in range(5):
        sample(first, model, value)
    second.load_state_dict(through_a_file(first.state_dict()))
    sample(first, model, 9)
    sample(second, model, 9)
    assert_identical(second.state_dict(), first.state_dict())


@either_optimizer
def test_buffers_reproduce_timms_ema(module, device):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_efficientnet", num_classes=3).to(device)
    if device.type == "cuda":
        model = model.blocks[0]
    optimizer = module.SGD(model.parameters(), lr=0.01)
    theirs = timm.utils.ModelEmaV3(model, decay=0.8)
    ours = EMA(model, optimizer, decay=0.8, warmup=False, buffers=True)
    ours.update()  # timm starts from a copy.
    for _ in range(4):
        optimizer.zero_grad()
        model(
            torch.randn(4, 24 if device.type == "cuda" else 3, 32, 32, device=device)
        ).square().mean().backward()
        optimizer.step()
        theirs.update(model)
    torch.testing.assert_close(ours.model_state_dict(), theirs.module.state_dict())


def test_only_buffers_that_can_be_mixed_are_averaged():
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)))
    model.register_buffer("mask", torch.full((3, 3), -math.inf).triu(1))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model.register_buffer("centre", torch.zeros(1).expand(3))
    swa = SWA(model, buffers=True)
    for value in (1.0, 3.0):
        model.centre = torch.full((1,), value).expand(3)
        swa.update()
    names = {"0.bias", "0.parametrizations.weight.original", "centre"}
    assert swa.state_dict()["weights"].keys() == names
    assert swa.model_state_dict()["centre"].tolist() == [2, 2, 2]


def test_an_adapters_average_holds_the_adapter_alone():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    base = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    )
    model = peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True))
    optimizer = optim.AdamW(model.parameters())
    ema = EMA(model, optimizer)
    model(rows := torch.randint(50, (2, 5)), labels=rows).loss.backward()
    optimizer.step()
    assert sum(one.numel() for one in ema._sampling.accumulators) == model.get_nb_trainable_parameters()[0]
    assert_identical(ema.model_state_dict(), model.state_dict())


@pytest.mark.parametrize("way", ["ours", "in backward", "stock", "by hand"])
@pytest.mark.parametrize("resume_at", [None, 2, 5, 7])
def test_freezing_and_unfreezing_give_the_average_of_all_the_weights(way, resume_at):
    model = network()
    optimizer = (optim if way in ("ours", "in backward") else torch.optim).SGD(model.parameters(), lr=0.1)
    if way == "in backward":
        thalweg.step_in_backward(model, optimizer)

    def make(**options):
        return SWA(model, None if way == "by hand" else optimizer, **options)

    model[0].requires_grad_(False)
    lean, full = make(), make(params=model.parameters())
    for number in range(9):
        model[0].requires_grad_(number in (3, 4, 5))
        if number == resume_at:
            saved, lean = through_a_file(lean.state_dict()), make()
            lean.load_state_dict(saved)
        train(model, optimizer)
        for average in (lean, full) if way == "by hand" else ():
            average.update()
        assert ("0.weight" in lean.state_dict()["weights"]) == (number >= 3)
    assert_identical(lean.model_state_dict(), full.model_state_dict())


def test_a_distributed_checkpoint_cannot_drop_what_is_frozen_now(tmp_path):
    model = model_of([1.0], [2.0])
    swa = SWA(model)
    swa.update()
    dcp.save(swa.state_dict(), checkpoint_id=tmp_path)
    model[1].requires_grad_(False)
    later = SWA(model)
    dcp.load(state := later.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=r"such as '1'.*not yet frozen"):
        later.load_state_dict(state)


def test_frozen_parameters_that_are_moved_by_hand_are_averaged():
    model = model_of([0.0], [0.0], [0.0])
    model[1:].requires_grad_(False)
    swa, teacher = SWA(model), model_of([0.0]).requires_grad_(False)
    of_teacher = SWA(teacher)
    for value in (1, 2, 6):
        model[1].data.fill_(value)
        model.load_state_dict(model.state_dict())  # This changes nothing.
        swa.update()
        sample(of_teacher, teacher, value)
    assert swa.state_dict()["weights"] == {"0": 0, "1": 3}
    assert value_of(of_teacher) == 3
    model[2].add_(1)
    with pytest.raises(RuntimeError, match=r"frozen parameter '2' has changed.*params="):
        swa.update()
    assert swa.samples == 3


@pytest.mark.parametrize("through_data", [False, True])
def test_a_few_rows_of_a_frozen_parameter_cannot_change_unseen(through_data):
    model = model_of([0.0], torch.ones(3000, 64))
    model[1].requires_grad_(False)
    swa = SWA(model)

    def train():
        for number in range(9):
            if number == 4:
                (model[1].data if through_data else model[1])[1001:1004] = 7
            swa.update()
        return swa.model_state_dict()

    with pytest.raises(RuntimeError, match="frozen parameter '1' has changed"):
        train()


def test_merging_into_a_frozen_base_inside_applied_is_reported():
    model = model_of([2.0], [5.0])
    model[1].requires_grad_(False)
    (swa := SWA(model)).update()
    model[0].data += 1
    with pytest.raises(RuntimeError, match="'1' was changed inside applied"), swa.applied():
        model[1].data += model[0].data
    assert (model[0], swa.is_applied) == (3, False)


@either_optimizer
def test_a_parameter_may_be_resized_until_the_first_sample(module):
    model = model_of([0.0])
    optimizer = module.SGD(model, lr=1)
    swa = SWA(model, optimizer, start=1)
    step(optimizer, 1.0)
    model[0].data, model[0].grad = torch.zeros(3), None
    step(optimizer, 1.0)
    assert value_of(swa).tolist() == [-1] * 3
    model[0].data, model[0].grad = torch.zeros(4), None
    with pytest.raises(RuntimeError, match=r"shape has changed.*reset"):
        step(optimizer, 1.0)
    swa.reset()
    for _ in range(2):
        step(optimizer, 1.0)
    assert (swa.samples, len(value_of(swa))) == (1, 4)


@pytest.mark.parametrize("make", [EMA, SWA])
def test_batch_norm_has_statistics_of_its_own_by_default(make):
    model = network()
    model.register_buffer("threshold", torch.zeros(()))
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    default, every = make(model, optimizer), make(model, optimizer, buffers=True)
    for _ in range(4):
        model.threshold += 1
        train(model, optimizer)
    assert_identical(default.model_state_dict(), every.model_state_dict() | {"threshold": torch.tensor(4.0)})
    assert not torch.equal(default.model_state_dict()["1.running_mean"], model[1].running_mean)


@pytest.mark.parametrize("buffers", [False, None, True])
def test_a_saved_average_goes_on_with_the_buffers_that_it_had(buffers):
    model = network()
    model.register_buffer("threshold", torch.zeros(()))
    first, second = SWA(model, buffers=buffers), SWA(model)
    for average in (first, second):
        average.update()
    second.load_state_dict(through_a_file(first.state_dict()))
    model(torch.randn(8, 4))
    for average in (first, second):
        average.update()
    assert_identical(second.state_dict(), first.state_dict())


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["plain", "compiled"])
def test_the_export_is_a_copy_with_the_last_statistics(wrap):
    model = network()
    model[2].requires_grad_(False)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    swa, batches = SWA(wrapped := wrap(model), optimizer), [torch.randn(16, 4) + 3]
    train(model, optimizer, 3)
    before = copy.deepcopy(model.state_dict())
    with swa.applied():
        thalweg.update_bn(batches, model)
        expected = copy.deepcopy(wrapped.state_dict())
    thalweg.update_bn([torch.randn(16, 4)], network())
    exported, resumed = swa.model_state_dict(), SWA(wrapped)
    resumed.load_state_dict(through_a_file(swa.state_dict()))
    assert_identical([exported, resumed.model_state_dict()], [expected, expected])
    assert_identical(model.state_dict(), before)
    assert {one.data_ptr() for one in exported.values()}.isdisjoint(
        one.data_ptr() for one in model.parameters()
    )
    with swa.applied():
        assert_identical(wrapped.state_dict(), expected)
    train(model, optimizer)
    with pytest.warns(UserWarning, match="1 samples since update_bn"):
        wrapped.load_state_dict(swa.model_state_dict())
    assert_identical(model[1].running_mean, next(v for k, v in expected.items() if "running_mean" in k))


@pytest.mark.parametrize("tool", ["pytorch", "timm", "diffusers"])
def test_an_average_goes_on_from_another_tools(tool):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if tool == "pytorch":
        theirs, ours, count = AveragedModel(model), SWA(model), None
        update, result = (lambda: theirs.update_parameters(model)), theirs.module.parameters
    elif tool == "timm":
        theirs = pytest.importorskip("timm").utils.ModelEmaV3(model, decay=0.8)
        ours, count = EMA(model, decay=0.8, warmup=False, buffers=True), 5
        update, result = (lambda: theirs.update(model)), theirs.module.parameters
    else:
        theirs = pytest.importorskip("diffusers.training_utils").EMAModel(model.parameters(), decay=0.999)
        ours, count = EMA(model), None
        update, result = (lambda: theirs.step(model.parameters())), lambda: theirs.shadow_params
    for number in range(9):
        if number == 5:
            ours.start_from(through_a_file(theirs.state_dict()), count)
        train(model, optimizer)
        update()
        ours.update()
    with ours.applied():
        torch.testing.assert_close(list(model.parameters()), list(result()))
    assert ours.samples == 9


def test_another_tools_statistics_last_until_training_goes_on():
    model = network()
    theirs, ours = AveragedModel(model), SWA(model, buffers=False)
    theirs.update_parameters(model)
    torch.optim.swa_utils.update_bn([torch.randn(8, 4) + 3], theirs)
    ours.start_from(theirs)
    assert_identical(ours.model_state_dict()["1.running_mean"], theirs.module[1].running_mean)
    ours.update()
    assert_identical(ours.model_state_dict()["1.running_mean"], model[1].running_mean)


@pytest.mark.parametrize(
    ("weights", "samples", "message"),
    [
        ({"0": torch.ones(1)}, None, "pass the number of updates"),
        ({"1": torch.ones(1)}, 3, "lack the model's parameter '0'"),
        ({"0": torch.ones(2)}, 3, r"not a tensor of shape \(1,\)"),
        ([torch.ones(1)] * 2, 3, "2 averaged tensors, but the model has 1"),
    ],
)
def test_foreign_weights_that_do_not_fit_change_nothing(weights, samples, message):
    swa = SWA(model_of([3.0]))
    swa.update()
    with pytest.raises(ValueError, match=message):
        swa.start_from(weights, samples)
    assert (swa.samples, value_of(swa)) == (1, 3)
