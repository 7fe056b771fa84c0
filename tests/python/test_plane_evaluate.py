"""Measuring a model over a plane or along a line."""

import copy
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples import my_eval, plane_demo
from thalweg import Line, Plane
from thalweg.plane import _repeatable

DATA = torch.randn(24, 4, generator=torch.Generator().manual_seed(1))
FIXTURES = Path(__file__).parents[1] / "fixtures"


class Vector(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(values, dtype=torch.float64))


def flat_plane():
    return Plane(Vector(0, 0, 0), Vector(3, 0, 0), Vector(5, 4, 0))


def squared_norm(model):
    return model.w.square().sum()


def network(dropout=0.0):
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(dropout), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 1))
    model[2].running_mean.normal_(std=0.1)  # Or it would count as frozen.
    return model


def loss(model):
    return model(DATA.to(model[0].weight.device)).square().mean()


class Failing:
    def __init__(self, after=None):
        self.after, self.calls = after, 0

    def __call__(self, model):
        if self.calls == self.after:
            raise KeyboardInterrupt
        self.calls += 1
        return squared_norm(model)


def test_rows_follow_y_and_points_are_measured_at_their_true_weights(device):
    model = Vector(1, 1, 5).to(device)
    surface = flat_plane().evaluate(
        model, lambda m: {"loss": squared_norm(m), "y": m.w[1].item()}, grid=(4, 3), points={"live": model}
    )
    assert surface.x[[0, -1]] == pytest.approx([-1, 6])
    assert surface.y == pytest.approx([-0.8, 2, 4.8])
    assert surface.values["loss"] == pytest.approx(surface.x**2 + surface.y[:, None] ** 2)
    assert surface.values["y"][2][0] == pytest.approx(4.8)
    assert [marker.values["loss"] for marker in surface.markers] == [0, 9, 41, 27]
    live = surface.markers[3]
    assert (live.x, live.y, live.distance, live.plane_values["loss"]) == pytest.approx((1, 1, 5, 2))


def test_the_window_holds_every_trajectory():
    def training(model):
        for _ in range(2):
            model.w.data += 10
            yield model

    runs = {"a": training(Vector(0, 0, 0)), "b": [Vector(-20, -5, 0)]}
    surface = flat_plane().evaluate(Vector(0, 0, 0), squared_norm, 2, trajectories=runs)
    found = [(m.label, m.trajectory, m.x, m.distance) for m in surface.markers[3:]]
    assert found == [("a 1", "a", 10, 10), ("a 2", "a", 20, 20), ("b 1", "b", -20, 0)]
    assert [*surface.x, *surface.y] == pytest.approx([-28, 28, -10, 25])


def test_batch_norm_is_recomputed_as_pytorch_does(device):
    model, plane, batches = network().to(device), Plane(network(), network(), network()), DATA.split(8)
    surface = plane.evaluate(model, loss, 3, bn_loader=iter([*batches, None]), bn_batches=3)
    for (row, column), value in np.ndenumerate(surface.values["loss"]):
        model.load_state_dict(plane.point(surface.x[column], surface.y[row]))
        torch.optim.swa_utils.update_bn(batches, model, device)
        assert value == pytest.approx(loss(model.eval()).item(), rel=1e-4)


def test_batch_norm_that_was_frozen_from_the_start_stays_so():
    anchors = [network() for _ in range(3)]
    for anchor in anchors:
        anchor[2].reset_running_stats()
    surface = Plane(*anchors).evaluate(network(), loss, 2, bn_loader=[DATA])
    assert [one.values["loss"] for one in surface.markers] == [loss(one.eval()).item() for one in anchors]


def test_a_buffer_that_has_bent_a_fitted_plane_is_named():
    model = Vector(0, 0, 0)
    model.register_buffer("queue", torch.zeros(50))
    run = [{"w": torch.tensor([i, i * i / 20, 0]).double(), "queue": torch.randn(50)} for i in range(6)]
    with pytest.raises(ValueError, match=r"in the model's buffers.*exclude=\['queue'\]"):
        Plane.fit(run).evaluate(model, squared_norm, 2)
    assert Plane.fit(run, exclude=["queue"]).evaluate(model, squared_norm, 2).markers[1].values["loss"] > 1


def test_rounding_noise_is_no_second_axis():
    start, way, bend = torch.randn(3, 4000)
    with pytest.raises(ValueError, match="lie on a line"):
        Plane.fit([{"w": (start + i * way / 10).bfloat16()} for i in range(3)])
    assert Plane.fit([{"w": (start + i * way / 10 + i % 2 * bend / 50).bfloat16()} for i in range(3)])


def test_batch_norm_needs_a_choice():
    anchors = [network() for _ in range(3)]
    for anchor in anchors:
        anchor(DATA)
    plane, model = Plane(*anchors), network()
    with pytest.raises(ValueError, match=r"bn_loader=.*recompute_bn=False"):
        plane.evaluate(model, loss)
    with pytest.raises(ValueError, match="the loader is empty"):
        plane.evaluate(model, loss, bn_loader=[])
    surface = plane.evaluate(model, loss, 2, recompute_bn=False)
    assert surface.markers[1].values["loss"] == loss(anchors[1].eval()).item()
    model.load_state_dict(plane.point(surface.x[1], surface.y[1]))
    assert surface.values["loss"][1][1] == loss(model.eval()).item()


def test_batches_survive_a_forward_pass_that_spoils_them():
    plane, model = Plane(network(), network(), network()), network()
    expected = plane.evaluate(model, loss, 2, bn_loader=[2 * DATA])
    found = plane.evaluate(
        model, loss, 2, bn_loader=[{"x": DATA}], bn_forward=lambda m, batch: m(batch.pop("x").mul_(2))
    )
    assert np.array_equal(found.values["loss"], expected.values["loss"])


def test_an_endless_loader_is_refused(monkeypatch):
    monkeypatch.setattr(_repeatable, "MAX_HELD_BATCHES", 50)
    with pytest.raises(ValueError, match="bn_batches"):
        Line(network(), network()).evaluate(network(), loss, bn_loader=iter(lambda: [DATA], None))


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_randomness_repeats_and_everything_is_restored(generator):
    plane, model = Plane(*(network(0.5) for _ in range(3))), network(0.5)
    loader = DataLoader(TensorDataset(DATA), 8, shuffle=True, generator=generator)
    loss(model).backward()
    model[4].eval()

    def measure(model):
        with torch.enable_grad():
            (value := loss(model.train())).backward()
        model.zero_grad(set_to_none=False)
        return {"loss": value, "noise": torch.rand(()) + random.random() + np.random.rand()}

    def state():
        generators = [each.get_state() for each in (torch.default_generator, generator) if each]
        tensors = [*model.state_dict().values(), *(param.grad for param in model.parameters()), *generators]
        modes = [module.training for module in model.modules()]
        return [t.tolist() for t in tensors], modes, random.getstate(), str(np.random.get_state())

    before = state()
    first = plane.evaluate(model, measure, 3, bn_loader=loader)
    assert state() == before
    list(loader)
    second = plane.evaluate(model, measure, 3, bn_loader=loader)
    assert np.array_equal(first.values["loss"], second.values["loss"])
    assert np.ptp(first.values["noise"]) == 0


def test_a_partial_state_dict_needs_the_rest_frozen():
    model = nn.Linear(2, 1)
    model.register_buffer("ids", torch.arange(3).expand(2, 3))
    plane = Plane(*({"weight": torch.tensor([w]), "ids": model.ids} for w in ([0.0, 0], [1.0, 0], [0.0, 1])))
    with pytest.raises(ValueError, match="lacks the model's parameter 'bias'"):
        plane.evaluate(model, lambda m: 0)
    model.bias.requires_grad_(False)
    surface = plane.evaluate(model, lambda m: m(torch.ones(2)), 2, margin=0)
    assert surface.values["loss"] - model.bias.item() == pytest.approx(np.array([[0, 1], [1, 2]]), abs=1e-6)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"grid": 1}, "grid is 1"),
        ({"grid": 10**12}, "grid is 1000000000000"),
        ({"margin": float("nan")}, "margin is nan"),
        ({"model": Vector(1, 2)}, r"shape \[2\] in the model"),
        ({"model": nn.Linear(1, 1)}, "no tensor 'w'"),
        ({"measure": lambda m: m.w}, "must return a number"),
        ({"measure": lambda m: {}}, "no metrics"),
        ({"measure": lambda m: {str(m.w[0].item()): 1}}, "at another"),
        ({"points": [Vector(1, 2, 3)]}, "dicts by label"),
        ({"trajectories": {"run": "a.pt"}}, "list of weights"),
        ({"bn_batches": 0}, "bn_batches is 0"),
    ],
)
def test_bad_arguments(arguments, error):
    with pytest.raises((ValueError, TypeError), match=error):
        flat_plane().evaluate(**{"model": Vector(0, 0, 0), "measure": squared_norm} | arguments)


def test_resuming_repeats_only_a_few_points(tmp_path):
    model, path, rest = Vector(7, 8, 9), tmp_path / "progress", Failing()
    with pytest.raises(KeyboardInterrupt):
        flat_plane().evaluate(model, Failing(after=12), 4, resume=path)
    assert model.w.tolist() == [7, 8, 9]
    path.write_bytes(path.read_bytes()[:-3])
    surface = flat_plane().evaluate(model, rest, 4, resume=path)
    assert rest.calls == 3 + (6 + 16 - 11)
    assert surface.values["loss"] == pytest.approx(surface.x**2 + surface.y[:, None] ** 2)
    again = flat_plane().evaluate(model, Failing(after=4), 4, resume=path)
    assert np.array_equal(again.values["loss"], surface.values["loss"])


def test_version_one_of_the_progress_file_resumes(tmp_path):
    path, rest = shutil.copy(FIXTURES / "surface-v1.progress", tmp_path), Failing()
    surface = flat_plane().evaluate(Vector(0, 0, 0), rest, 2, margin=0, resume=path)
    assert rest.calls == 3 + 2
    assert surface.values["loss"] == pytest.approx(np.array([[0, 25], [16, 41]]))


def test_another_evaluation_is_not_resumed(tmp_path):
    anchors, path = [network() for _ in range(3)], tmp_path / "progress"
    arguments = {"model": network(), "measure": loss, "grid": 2, "bn_loader": [DATA], "resume": path}
    Plane(*anchors).evaluate(**arguments)
    before = path.read_bytes()
    for change, error in [
        ({"grid": 3}, "other grid settings"),
        ({"points": {"p": anchors[0]}}, "other points"),
        ({"bn_loader": [DATA[1:]]}, "other batch-norm batches"),
        ({"seed": 1}, "other seeds"),
        ({"measure": lambda m: 2 * loss(m)}, "now measures"),
    ]:
        with pytest.raises(ValueError, match=error):
            Plane(*anchors).evaluate(**arguments | change)
    mirrored = copy.deepcopy(anchors)  # The same triangle, elsewhere.
    for anchor in mirrored:
        anchor[0].bias.data.neg_()
    with pytest.raises(ValueError, match="other anchors"):
        Plane(*mirrored).evaluate(**arguments)
    assert path.read_bytes() == before
    for text, error in [(b"my notes", "not the progress"), (before + b"[1]\n", "line 12 is damaged")]:
        path.write_bytes(text)
        with pytest.raises(ValueError, match=error):
            Plane(*anchors).evaluate(**arguments)
        assert path.read_bytes() == text


def test_a_line_has_its_barrier():
    line = Line(Vector(-1, 0), Vector(1, 0))
    profile = line.evaluate(
        Vector(0, 0), lambda m: {"wells": (m.w[0] ** 2 - 1) ** 2 + m.w[0], "bowl": squared_norm(m)}, 5
    )
    assert profile.values["bowl"].tolist() == [1, 0.25, 0, 0.25, 1]
    assert profile.barrier == {"wells": 1, "bowl": 0}
    assert (line.length, line.point(0.75)["w"].tolist()) == (2, [0.5, 0])
    with pytest.raises(ValueError, match="same weights"):
        Line(Vector(1), Vector(1))


def test_the_demos_average_beats_its_snapshots():
    model, snapshots, average = plane_demo.train()
    surface = Plane(*snapshots).evaluate(
        model, my_eval.measure, 2, bn_loader=my_eval.bn_loader(), points={"average": average}
    )
    *losses, at_average = (marker.values["training loss"] for marker in surface.markers)
    assert at_average < 0.9 * min(losses)
    assert surface.markers[3].distance < 1e-4
