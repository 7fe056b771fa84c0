"""Other weights go into a model, and come out again, whatever the model does with them."""

import copy
import math
import pickle
import random
import signal
import time

import pytest
import torch
from torch import nn

import thalweg
from forms import assert_identical
from thalweg import EMA, SWA, Line, Plane, optim

ONE = torch.ones(1, 1)


class Cached(nn.Module):
    """Keeps a table while it evaluates. Its `train` returns None."""

    def __init__(self, value=0.0):
        super().__init__()
        self.w, self.table = nn.Parameter(torch.tensor([value])), None

    def train(self, mode=True):
        super().train(mode)
        self.table = None if mode else self.table

    def forward(self, x):
        if self.table is None and not self.training:
            self.table = self.w.detach().clone()
        return x * (self.w if self.training else self.table)


class Folding(nn.Module):
    """Adds its correction to its frozen base while it evaluates, as loralib's layers do."""

    def __init__(self, value=0.0):
        super().__init__()
        self.base = nn.Parameter(torch.tensor([0.1]), requires_grad=False)
        self.w, self.folded = nn.Parameter(torch.tensor([value])), False

    def train(self, mode=True):
        if self.folded == mode:
            self.base.data += -self.w.data if mode else self.w.data
            self.folded = not mode
        return super().train(mode)

    def forward(self, x):
        return x * (self.base if self.folded else self.base + self.w) - 0.1


def averaged(model, weight, values, **options):
    average = SWA(model, **options)
    for value in values:
        weight.data.fill_(value)
        average.update()
    return average


@pytest.mark.parametrize("layer", [Cached, Folding])
@pytest.mark.parametrize("evaluating", ["before", "inside", "only the layer"])
@pytest.mark.parametrize("some", [False, True])
def test_what_a_layer_derives_follows_the_average(layer, evaluating, some):
    model = nn.Sequential(layer())
    average = averaged(model, model[0].w, [1.3, 4.7], params=[model[0].w] if some else None)
    if evaluating != "inside":
        (model if evaluating == "before" else model[0]).eval()
    assert model(ONE).item() == pytest.approx(4.7)
    before = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    with average.applied():
        if evaluating == "inside":
            model.eval()
        assert model(ONE).item() == pytest.approx(3)
    assert_identical((model.state_dict(), [module.training for module in model.modules()]), before)
    assert model(ONE).item() == pytest.approx(4.7)
    model.train()
    with average.applied():
        assert model(ONE).item() == pytest.approx(3)


@pytest.mark.parametrize("layer", [Cached, Folding])
def test_what_a_layer_derives_follows_a_line(layer):
    model, end = layer(9.0), layer(4.0)
    end.eval()
    model.eval()
    before = model(ONE), copy.deepcopy(model.state_dict())
    profile = Line(layer(0.0), end).evaluate(model, lambda m: m(ONE), 3)
    assert profile.values["loss"] == pytest.approx([0, 2, 4], abs=1e-5)
    assert_identical((model(ONE), model.state_dict()), before)


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.zeros(2), requires_grad=False)

    def forward(self, x):
        self.codes.data += self.training
        return x + self.codes


def with_codebook():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), Codebook(), nn.BatchNorm1d(2))


def test_update_bn_changes_only_the_statistics_of_layers_that_train():
    model = with_codebook()
    model[3].eval()
    before = copy.deepcopy(model.state_dict())
    thalweg.update_bn([torch.randn(8, 2)] * 3, model)
    changed = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert changed == {"1.running_mean", "1.running_var", "1.num_batches_tracked"}


def test_update_bn_reaches_into_a_new_wrapper_around_a_model_that_evaluates():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval())
    model[0][0].unused = nn.LazyLinear(1).eval()
    thalweg.update_bn([torch.randn(8, 2)] * 3, model)
    assert model[0][1].num_batches_tracked == 3


def test_a_sweep_measures_no_weight_that_its_own_passes_moved():
    line = Line(with_codebook(), with_codebook())
    profile = line.evaluate(with_codebook(), lambda m: m[2].codes.sum(), 9, bn_loader=[torch.randn(8, 2)])
    assert not profile.values["loss"].any()


@pytest.mark.parametrize("writer", ["in place", "hook"])
def test_stock_layers_that_write_do_not_reach_the_next_point(writer):
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.LeakyReLU(0.5, writer == "in place"), nn.Linear(2, 2), nn.BatchNorm1d(2))

    def halve(layer, _):
        layer.weight.data /= 2

    model, end = network(), network()
    end[1].bias.data += 1
    if writer == "hook":
        model[1].register_forward_pre_hook(halve)
    profile = Line(network(), end).evaluate(
        model,
        lambda m: {"weight": m[1].weight.sum(), "variance": m[2].running_var.sum()},
        9,
        bn_loader=[torch.randn(8, 2)],
    )
    assert profile.values["weight"] == pytest.approx(end[1].weight.sum().item())
    assert profile.values["variance"] == pytest.approx(profile.values["variance"][0], rel=1e-4)


@pytest.mark.parametrize("job", ["applied", "sweep", "update_bn"])
def test_an_interruption_at_any_moment_leaves_the_model_whole(job):
    def network():
        return nn.Sequential(
            *(kind(2, 2) if kind is nn.Linear else kind(2) for kind in [nn.Linear, nn.BatchNorm1d] * 6)
        )

    model, batches = network(), [torch.randn(4, 2)]
    average, line = averaged(model, model[0].weight, [1, 2]), Line(network(), network())

    def apply():
        with average.applied():
            model.eval()

    run = {
        "applied": apply,
        "sweep": lambda: line.evaluate(model, lambda m: 0, 2, bn_loader=batches, progress=False),
        "update_bn": lambda: thalweg.update_bn(batches, model),
    }[job]

    def state():
        return copy.deepcopy(model.state_dict()), [
            (m.training, getattr(m, "momentum", 0), len(m._forward_hooks)) for m in model.modules()
        ]

    def run_until_interrupted(delay):
        """Python drops an interruption that lands in a finalizer, so the loop must end by itself."""
        signal.setitimer(signal.ITIMER_REAL, delay)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            run()
        time.sleep(0.01)  # The signal may still be on its way.

    run()
    start = time.perf_counter()
    run()
    seconds, before, moments = time.perf_counter() - start, state(), random.Random(0)
    handler, interruptions = signal.signal(signal.SIGALRM, signal.default_int_handler), 0
    try:
        for _ in range(100):
            try:
                run_until_interrupted(1e-5 + moments.random() * seconds)
            except KeyboardInterrupt:
                interruptions += 1
            assert_identical(state(), before)
            assert torch.is_grad_enabled()
            assert not average.is_applied
    finally:
        signal.signal(signal.SIGALRM, handler)
    assert interruptions > 50


def test_a_state_dict_from_inside_applied_stays_the_average(device):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1)).to(
        device
    )
    model[1].weight = model[0].weight
    with averaged(model, model[0].weight, [1, 5]).applied():
        model[2].running_mean.fill_(7)
        state, part, twin = model.state_dict(), model[1].state_dict(), copy.deepcopy(model)
        pickled = pickle.dumps(model)
    assert [state["0.weight"].item(), part["weight"].item(), state["2.running_mean"].item()] == [3, 3, 7]
    assert b"thalweg" not in pickled
    assert state["0.weight"] is state["1.weight"]
    for one in (model, twin):
        assert one.state_dict()["0.weight"].data_ptr() == one[0].weight.data_ptr()


# What each tensor is.


def spectral(wrap, sign, seed):
    torch.manual_seed(0)
    model = wrap(nn.Linear(8, 8))
    for _ in range(30):
        model(torch.ones(8))
    torch.manual_seed(seed)
    for name, tensor in model.state_dict().items():
        tensor.copy_(
            sign * tensor if name.endswith(("_u", "_v")) else tensor + 1e-3 * torch.randn_like(tensor)
        )
    return model.eval()


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norms_vectors_are_not_mixed(wrap, tmp_path):
    models, x = [spectral(wrap, 1, 1), spectral(wrap, -1, 2)], torch.ones(8)
    expected, paths = models[0](x).detach(), [tmp_path / "a.pt", tmp_path / "b.pt"]
    for model, path in zip(models, paths, strict=True):
        torch.save(model.state_dict(), path)
    for line in (Line(*paths), Line(*models)):
        assert line.evaluate(models[0], lambda m: (m(x) - expected).norm(), 3).values["loss"].max() < 0.05
    soup = thalweg.checkpoints.average_checkpoints(paths, tmp_path / "soup.safetensors").output
    checkpoint = thalweg.checkpoints.open_checkpoint(soup)
    models[1].load_state_dict({name: checkpoint.read(name) for name in checkpoint.entries}, strict=False)
    assert (models[1](x) - expected).norm() < 0.05


def test_every_anchor_scores_as_its_own_checkpoint():
    def anchor(k):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).eval())
        model[1].running_mean.fill_(3)
        model.register_buffer("running_mean", torch.tensor([4.0 * k]))
        model.register_buffer("order", torch.tensor([k]))
        model.register_buffer("mask", torch.tensor([0, -math.inf]))
        return model

    def measure(model):
        return model(torch.ones(1, 2)).sum() + model.running_mean + 100 * model.order + model.mask.exp().sum()

    anchors = [anchor(k) for k in range(3)]
    own = [measure(model.eval()).item() for model in anchors]
    for given in (anchors, [model.state_dict() for model in anchors]):
        for loader in ({}, {"bn_loader": [torch.randn(8, 2)]}):
            assert (
                Line(*given[:2]).evaluate(anchor(5), measure, 3, **loader).values["loss"][[0, 2]].tolist()
                == own[:2]
            )
            markers = Plane(*given).evaluate(anchor(5), measure, 2, **loader).markers
            assert [marker.plane_values["loss"] for marker in markers] == pytest.approx(own, abs=1e-4)


def nudged(weights, seed):
    """Half of them, by one step of bfloat16."""
    draws = torch.rand(len(weights), generator=torch.Generator().manual_seed(seed))
    return (weights.view(torch.int16) + (draws < 0.5)).to(torch.int16).view(torch.bfloat16)


def test_a_line_between_16_bit_neighbours_goes_where_it_says(device):
    start = torch.randn(20_000).bfloat16()
    end = nudged(start, 1)
    line, model = Line({"0": start}, {"0": end}), nn.ParameterList([start.clone()]).to(device)

    def position(model):
        return float((model[0].cpu() != start).sum() / (end != start).sum())

    positions = line.evaluate(model, position, 5).values["loss"]
    assert positions == pytest.approx([0, 0.25, 0.5, 0.75, 1], abs=0.02)
    assert (positions[0], positions[1], positions[4]) == (0, position([line.point(0.25)["0"]]), 1)


def test_a_right_triangle_of_16_bit_neighbours_is_a_plane():
    start = torch.randn(20_000).bfloat16()
    moved = nudged(start, 1)
    corners = [
        start,
        torch.cat([moved[:10_000], start[10_000:]]),
        torch.cat([start[:10_000], moved[10_000:]]),
    ]
    assert Plane(*({"w": corner} for corner in corners)).anchors[2].x == 0


def test_maximize_gives_the_dip_and_is_checked_at_once(tmp_path):
    line, calls = Line(Cached(0.0), Cached(2.0)), []

    def measure(model):
        calls.append(1)
        return {"accuracy": (model.w - 1).abs()}

    line.evaluate(Cached(), measure, 3, maximize=["accuracy"]).save(tmp_path / "line.json")
    assert thalweg.plane.Profile.load(tmp_path / "line.json").barrier == {"accuracy": 1}
    with pytest.raises(ValueError, match="no metric 'acuracy'"):
        line.evaluate(Cached(), measure, 3, maximize="acuracy")
    assert len(calls) == 3 + 1


def test_an_edited_measure_is_noticed_although_its_first_value_is_the_same(tmp_path):
    line = Line(Cached(0.0), Cached(2.0))
    line.evaluate(Cached(), lambda m: m.w, 5, resume=tmp_path / "progress")
    with pytest.raises(ValueError, match="now measures"):
        line.evaluate(Cached(), lambda m: 2 * m.w, 5, resume=tmp_path / "progress")


@pytest.mark.parametrize("use", ["AdamW", "Muon", "average", "in backward", "line"])
def test_weights_may_lie_at_any_byte_as_from_pretrained_leaves_them(use):
    def run(offset):
        torch.manual_seed(0)
        model, other = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        file = bytearray(offset) + model.weight.detach().numpy().tobytes()
        model.weight = nn.Parameter(torch.frombuffer(file, dtype=torch.float32, offset=offset).view(8, 8))
        if use == "line":
            return Line(model, other).evaluate(model, lambda m: m.weight.sum(), 3).values
        optimizer = getattr(torch.optim if use == "average" else optim, use if use == "Muon" else "AdamW")(
            model.parameters()
        )
        if use == "in backward":
            thalweg.step_in_backward(model, optimizer)
        average = EMA(model, optimizer)
        model.weight.square().sum().backward()
        optimizer.step()
        return average.model_state_dict()

    assert_identical(run(3), run(0))
