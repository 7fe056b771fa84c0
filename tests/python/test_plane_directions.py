"""A run's PCA plane, and random directions about one model."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from torch import nn

import thalweg
from forms import assert_identical
from test_plane_cli import SCRIPT, run
from test_plot import texts
from thalweg import Plane, Surface
from thalweg.checkpoints import CheckpointError
from thalweg.plane import Profile, _rows


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))


def flat(state):
    return torch.cat([state[name].double().flatten() for name in sorted(state)]).numpy()


def random_walk(count, dtype=torch.float32, scale=1.0, size=900):
    steps = (scale * torch.randn(count, size + 12)).cumsum(0) + 1
    return [{"a": row[:size].to(dtype), "b": row[size:].view(3, 4).to(dtype)} for row in steps]


@given(
    st.integers(3, 40), st.sampled_from([torch.float32, torch.float64, torch.bfloat16]), st.integers(0, 99)
)
def test_the_plane_is_scikit_learns(count, dtype, seed):
    torch.manual_seed(seed)
    *states, other = random_walk(count + 1, dtype, size=60_000 if count > 30 else 50)
    plane, rows = Plane.fit(states), np.stack([flat(state) for state in [*states, other]])
    pca = PCA(2, svd_solver="full").fit(rows[:-1])
    found, expected = np.array([*plane.anchors, plane.project(other)]), pca.transform(rows)
    signs = np.sign((found[:, :2] * expected).sum(0))
    distances = np.linalg.norm(rows - pca.inverse_transform(expected), axis=1)
    np.testing.assert_allclose(found, np.column_stack([expected * signs, distances]), atol=1e-5)
    assert plane.explained_variance == pytest.approx(tuple(pca.explained_variance_ratio_))
    assert found[0, 0] < found[-2, 0]
    point = flat(plane.point(3, -2, torch.float64))
    np.testing.assert_allclose(point, pca.inverse_transform([[3, -2] * signs])[0], atol=1e-5)


def test_files_are_streamed_in_the_order_of_their_steps(monkeypatch):
    states = random_walk(12, size=200_000)
    for number, state in enumerate(states):
        torch.save(state | {"mask": torch.full((4,), -math.inf)}, f"step-{number}.pt")
    sizes, block = [], _rows.Rows._block
    monkeypatch.setattr(
        _rows.Rows, "_block", lambda *given: sizes.append(given[3] - given[2]) or block(*given)
    )
    plane = Plane.fit(sorted(Path().glob("*.pt")))
    assert plane.anchors == Plane.fit(states).anchors
    assert max(sizes) < 100_000
    assert plane.project("step-3.pt") == pytest.approx(plane.anchors[3])
    assert plane.point(1, 1)["mask"].isinf().all()


def test_a_glob_with_a_base_a_repeat_or_two_runs_is_put_in_order():
    names = ["base.pt", *(f"seed-{seed}/step-{step}.pt" for seed in (1, 2) for step in (4, 8, 12))]
    states = random_walk(len(names))
    for name, state in zip([*names, "last.pt"], [*states, states[-1]], strict=True):
        Path(name).parent.mkdir(exist_ok=True)
        torch.save(state, name)
    assert Plane.fit(sorted(Path().rglob("*.pt"))).anchors == Plane.fit(states).anchors
    rows = json.loads(run("project", "--pca", "--json", *sorted(names[1:])).stdout)
    assert [row["path"] for row in rows] == names[1:]

    by_loss = [f"loss={loss}.pt" for loss in (0.9, 0.5, 0.2)]
    for name, state in zip(by_loss, states, strict=False):
        torch.save(state, name)
    with pytest.raises(ValueError, match="keep_order"):
        Plane.fit(sorted(by_loss))
    assert Plane.fit(by_loss, keep_order=True).anchors == Plane.fit(states[:3]).anchors


def test_an_adapters_plane_leaves_the_frozen_base_out():
    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3, bias=False))
    adapters = [{"1.weight": torch.randn(3, 3)} for _ in range(3)] + [{"1.weight": model[1].weight}]
    plane = Plane.fit(adapters)
    assert plane.project(model) == pytest.approx(plane.anchors[-1])
    assert_identical(Plane.around(model).point(1, 1)["0.weight"], model[0].weight.detach())


def test_a_run_is_drawn_through_every_checkpoint_with_its_own_loss():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    inputs, optimizer, losses = torch.randn(64, 4), thalweg.optim.Adam(model.parameters(), 0.03), []

    def measure(model):
        return (model(inputs) - inputs[:, :1].square()).square().mean()

    def training():
        for _ in range(6):
            optimizer.zero_grad()
            measure(model.train()).backward()
            optimizer.step()
            thalweg.update_bn([inputs], model)
            losses.append(measure(model.eval()).item())
            yield model

    plane = Plane.fit(training())
    with pytest.raises(ValueError, match="bn_loader"):
        plane.evaluate(model, measure)
    surface = plane.evaluate(model, measure, 3, bn_loader=[inputs], points={"mean": plane.point(0, 0)})
    *path, mean = surface.markers
    assert [marker.values["loss"] for marker in path] == pytest.approx(losses)
    assert {marker.trajectory for marker in path} == {"run"}
    assert (mean.x, mean.y, mean.values) == (
        pytest.approx(0, abs=1e-6),
        pytest.approx(0, abs=1e-6),
        pytest.approx(mean.plane_values),
    )
    surface.save("surface.json")
    assert f"PC 1 ({plane.explained_variance[0]:.1%} of variance)" in texts(Surface.load("surface.json"))
    assert_identical(plane.point(*plane.anchors[-1][:2])["1.running_mean"], model[1].running_mean)


def test_points_among_nearby_bfloat16_checkpoints_are_unbiased():
    states = random_walk(8, torch.bfloat16, scale=0.002, size=50_000)
    plane = Plane.fit(states)
    for x in (plane.anchors[0].x, plane.anchors[-1].x / 3):
        assert plane.point(x, 0)["a"].dtype == torch.bfloat16
        assert plane.project(plane.point(x, 0)).x == pytest.approx(x, abs=0.02 * plane.anchors[-1].x)
    around = Plane.around({"w": states[0]["a"].view(50, -1)})
    assert around.project(around.point(0.001, 0)).x == pytest.approx(0.001, rel=0.05)


@pytest.mark.parametrize(
    ("checkpoints", "error", "message"),
    [
        (lambda: random_walk(2), ValueError, "3 to 1000 checkpoints; got 2"),
        (lambda: [{"w": torch.full((3,), float(i))} for i in range(5)], ValueError, "lie on a line"),
        (lambda: random_walk(1) * 3, ValueError, "lie on a line"),
        (
            lambda: [{"w": torch.tensor([i, v])} for i, v in enumerate([1.0, math.nan, 4.0])],
            CheckpointError,
            "checkpoint 2: tensor 'w' holds a NaN",
        ),
        (lambda: "run", TypeError, "a list of weights"),
    ],
)
def test_a_run_that_fixes_no_plane_is_refused(checkpoints, error, message):
    with pytest.raises(error, match=message):
        Plane.fit(checkpoints())


def test_directions_are_filter_normalised():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.LayerNorm(5), nn.Linear(5, 5), nn.Linear(5, 5))
    model[3].weight = model[2].weight
    model[0].weight.data *= torch.arange(8.0).view(-1, 1, 1, 1)
    plane, own = Plane.around(model, seed=3), model.state_dict()
    assert_identical(plane.point(0, 0), dict(own))
    along_x, along_y = plane.point(1, 0), plane.point(0, 1)
    for point in (along_x, along_y):
        for name, weight in own.items():
            moved = (point[name] - weight).view(len(weight), -1).norm(dim=1)
            torch.testing.assert_close(moved, weight.view(len(weight), -1).norm(dim=1) * (weight.ndim > 1))
    assert_identical(along_x["2.weight"], along_x["3.weight"])
    assert plane.project(plane.point(0.3, -2)) == pytest.approx((0.3, -2, 0), abs=1e-5)
    torch.save(own, "model.pt")
    assert_identical(Plane.around("model.pt", 3).point(1, 0), along_x)
    for other in (along_y, Plane.around(model).point(1, 0)):
        assert not torch.equal(other["0.weight"], along_x["0.weight"])


def test_around_a_model_buffers_stay_and_batch_norm_needs_data(device):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model.register_buffer("mask", torch.ones(3, 3).tril())
    model(torch.randn(8, 3))
    plane = Plane.around(model.state_dict())
    model.to(device)

    def measure(model):
        return {
            "mask": model.mask.sum(),
            "weight": model[0].weight.sum(),
            "mean": model[1].running_mean.sum(),
        }

    with pytest.raises(ValueError, match="bn_loader"):
        plane.evaluate(model, measure)
    surface = plane.evaluate(model, measure, (3, 2), ylim=(0, 0.5), recompute_bn=False)
    assert (surface.x.tolist(), surface.y.tolist()) == ([-1, 0, 1], [0, 0.5])
    assert np.ptp(surface.values["mask"]) == np.ptp(surface.values["mean"]) == 0
    assert surface.values["weight"][1][0] == pytest.approx(plane.point(-1, 0.5)["0.weight"].sum().item())
    assert "x (filter-normalised direction)" in texts(surface)


@pytest.mark.parametrize("limits", [(1, 1), (2, 1), (0, math.inf), (0, 1, 2), 3])
def test_bad_limits_are_named(limits):
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="xlim is"):
        Plane.around(model).evaluate(model, lambda _: 0, xlim=limits)


def test_all_of_it_from_the_shell():
    Path("eval.py").write_text(SCRIPT.replace("== 10", "< 0").replace("zeros(3)", "zeros(1, 3)"))
    for number in range(12):
        torch.save({"w": torch.tensor([[number, (number - 5) ** 2 / 9, 1]])}, f"step-{number}.pt")
    torch.save({"w": torch.tensor([[3.0, 1, 5]])}, "average.pt")
    files, script = sorted(Path().glob("*.pt")), ["--eval", "eval.py", "--grid", 3]

    rows = json.loads(run("project", "--pca", "--json", *files).stdout)
    assert [row["path"] for row in rows] == [*(f"step-{i}.pt" for i in range(12)), "average.pt"]
    assert [row["distance"] for row in rows] == pytest.approx([0] * 12 + [4])
    result = run(
        "plane", "--pca", *files, *script, "--xlim", -2, -1, "-o", "a.json", "-o", "a.png", "-o", "a.html"
    )
    assert "holds 100.0% of the run's variance" in result.output
    assert "step-11: loss 138" in result.output
    assert Surface.load("a.json").x.tolist() == [-2, -1.5, -1]

    assert run("plane", "--around", "average.pt", *script, "--seed", 2, "-o", "b.json").exit_code == 0
    expected = Plane.around("average.pt", 2).point(1, -1)["w"].square().sum().item()
    assert Surface.load("b.json").values["loss"][0][2] == pytest.approx(expected)

    result = run("line", "step-5.pt", "average.pt", *script, "-o", "c.json")
    assert result.output == "loss: from 26 to 35, barrier 0\n"
    assert Profile.load("c.json").values["loss"].tolist() == [26, 25.25, 35]
    assert not list(Path().glob("*.progress"))
