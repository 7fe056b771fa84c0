"""The plane's geometry, and what counts as its vector."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from thalweg import Line, Plane


def at(*values, dtype=torch.float32):
    return {"w": torch.tensor(values, dtype=dtype)}


def flat(state):
    return torch.cat([state[name].double().flatten() for name in sorted(state)]).numpy()


def reference(w1, w2, w3, w):
    """Gram-Schmidt on whole float64 vectors, as the SWA paper's authors do it."""
    u, v, d = w2 - w1, w3 - w1, w - w1
    u = u / np.linalg.norm(u)
    v = v - (v @ u) * u
    v = v / np.linalg.norm(v)
    return d @ u, d @ v, np.linalg.norm(d - (d @ u) * u - (d @ v) * v)


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


def parameters(model):
    return flat({name: param.detach() for name, param in model.named_parameters()})


@given(
    shapes=st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=4),
    dtypes=st.lists(
        st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]), min_size=4
    ),
    seed=st.integers(0, 999),
)
def test_projection_matches_gram_schmidt(shapes, dtypes, seed):
    torch.manual_seed(seed)
    states = [
        {str(i): torch.randn(s).to(dtype) for i, s in enumerate([[20], *shapes])} for dtype in dtypes[:4]
    ]
    plane = Plane(*states[:3])
    assert plane.project(states[3]) == pytest.approx(reference(*map(flat, states)), abs=1e-9)
    assert plane.project(plane.point(2, -3, torch.float64)) == pytest.approx((2, -3, 0), abs=1e-9)
    for state, position in zip(states, plane.anchors, strict=False):
        assert plane.project(state) == pytest.approx(position, abs=1e-9)


def test_large_files_far_from_the_origin_on_any_number_of_threads(tmp_path):
    states = [{"w": 100 + 0.01 * torch.randn(2_200_001)} for _ in range(4)]
    paths = [tmp_path / name for name in ("a.pt", "b.safetensors", "c.pt", "d.safetensors")]
    for state, path in zip(states, paths, strict=True):
        (torch.save if path.suffix == ".pt" else safetensors.torch.save_file)(state, path)
    threads, found = torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        found.append(Plane(*paths[:3]).project(paths[3]))
    assert found[0] == found[1] == pytest.approx(reference(*map(flat, states)), abs=1e-9)


def test_a_point_above_the_plane(device):
    anchors = [{"w": state["w"].to(device)} for state in (at(0, 0, 0), at(3, 0, 0), at(5, 4, 0))]
    plane = Plane(*anchors)
    assert plane.anchors == [(0, 0, 0), (3, 0, 0), (5, 4, 0)]
    assert plane.project(at(1, 1, 5)) == (1, 1, 5)
    torch.testing.assert_close(plane.point(1, 1), at(1, 1, 0))


def test_complex_weights_count_both_parts():
    plane = Plane(*(at(z, 0, dtype=torch.complex64) for z in (0, 2, 1j)))
    assert plane.project(at(3 + 4j, 1j, dtype=torch.complex64)) == (3, 4, 1)
    assert plane.point(3, 4)["w"].tolist() == [3 + 4j, 0]


@pytest.mark.parametrize("anchors", [[(0, 0), (1, 1), (2, 2)], [(1, 2), (1, 2), (3, 1)], [(1, 2)] * 3])
def test_anchors_on_a_line(anchors):
    with pytest.raises(ValueError, match="lie on a line"):
        Plane(*(at(*values) for values in anchors))


@given(
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]),
    gap=st.sampled_from([1, 1e-2, 1e-3, 1e-5]),
    size=st.sampled_from([2, 7, 5000]),
    order=st.permutations(range(3)),
    wide_ends=st.booleans(),
    seed=st.integers(0, 999),
)
def test_two_checkpoints_and_their_rounded_mean(dtype, gap, size, order, wide_ends, seed):
    torch.manual_seed(seed)
    a = torch.randn(size, dtype=torch.float64)
    a, b = (w if wide_ends else w.to(dtype) for w in (a, a + gap * torch.randn(size)))
    weights = [a, b, ((a.double() + b.double()) / 2).to(dtype)]
    sides = sorted(float((weights[i].double() - weights[i - 1].double()).norm()) for i in range(3))
    squared_area = (4 * (sides[0] * sides[1]) ** 2 - (sides[0] ** 2 + sides[1] ** 2 - sides[2] ** 2) ** 2) / 4
    assume(squared_area <= (0.099 * sides[2] ** 2) ** 2)  # Rounding may have moved it well off the line.
    with pytest.raises(ValueError, match="lie on a line"):
        Plane(*({"w": weights[i]} for i in order))


def test_rounding_does_not_hide_a_real_triangle():
    frozen = torch.randn(100_000).bfloat16()
    obtuse = [{"frozen": frozen} | at(*w, dtype=torch.bfloat16) for w in ((0, 0), (1, 0), (0.5, 0.125))]
    assert Plane(*obtuse).anchors[2] == (0.5, 0.125, 0)
    few_changes = [frozen.clone() for _ in range(3)]
    for i, weights in enumerate(few_changes):
        weights[i] += 0.125
    assert Plane(*({"w": w} for w in few_changes)).anchors[2].y == pytest.approx(0.153, abs=0.01)


def test_modules_state_dicts_and_files_agree_and_leave_out_statistics(tmp_path):
    models = [network() for _ in range(4)]
    for model in models:
        model(torch.randn(8, 4))
    torch.save({"model": {f"module.{k}": v for k, v in models[2].state_dict().items()}}, tmp_path / "c.pt")
    expected = pytest.approx(reference(*map(parameters, models)))
    assert Plane(*models[:3]).project(models[3]) == expected
    plane = Plane(models[0].state_dict(), models[1].state_dict(), tmp_path / "c.pt")
    assert plane.project(nn.DataParallel(models[3])) == expected
    models[3].load_state_dict(plane.point(*plane.anchors[1][:2]))
    assert torch.equal(models[3][1].running_var, models[1][1].running_var)
    assert plane.point(-1e6, 1e6)["1.running_var"].min() > 0


def test_buffers_and_excluded_tensors_are_outside_the_vector():
    models = [nn.Linear(3, 2) for _ in range(3)]
    length = np.linalg.norm(parameters(models[1]) - parameters(models[0]))
    for model in models:
        model.register_buffer("table", torch.randn(5))
    assert Plane(*models).anchors[1].x == pytest.approx(length)
    states = [model.state_dict() for model in models]
    assert Plane(*states, exclude="tab*").anchors[1].x == pytest.approx(length)
    with pytest.raises(ValueError, match="'tabel' matches no tensor"):
        Plane(*states, exclude=["tabel"])
    with pytest.raises(ValueError, match="all are excluded"):
        Plane(*states, exclude=["*"])


def test_tied_weights_count_once():
    a, b, c = (at(*w)["w"] for w in ((0, 0), (3, 0), (5, 4)))
    plane = Plane({"in": a, "out": a}, {"in": b, "out": b.clone()}, {"out": c})
    assert plane.anchors[2] == (5, 4, 0)
    assert plane.point(1, 1).keys() == {"in", "out"}
    with pytest.raises(ValueError, match="w2: 'in' and 'out' differ"):
        Plane({"in": a, "out": a}, {"in": b, "out": c}, {"out": c})


def test_training_on_does_not_move_the_plane():
    models = [network() for _ in range(3)]
    anchors = models[0], models[1].state_dict(), models[2]
    expected, plane = Plane(*anchors).point(1, 2), Plane(*anchors)
    for model in models:
        model(torch.randn(8, 4)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(plane.point(1, 2), expected, rtol=0, atol=0)


def test_an_overwritten_file_is_an_error(tmp_path):
    torch.save(at(0, 0), tmp_path / "last.pt")
    plane = Plane(tmp_path / "last.pt", at(1, 0), at(0, 1))
    torch.save(at(*range(99)), tmp_path / "last.pt")
    with pytest.raises(ValueError, match=r"last\.pt: has changed"):
        plane.point(0, 0)


@pytest.mark.parametrize(
    ("weights", "error"),
    [
        (at(1, float("nan")), "w2: tensor 'w' holds a NaN"),
        (at(1, 2, 3), "w2: tensor 'w' has shape"),
        ({"v": torch.ones(2)}, "w2: lacks tensor 'w'"),
        ([torch.ones(2)], "w2 is a list"),
    ],
)
def test_bad_weights_are_named(weights, error):
    with pytest.raises((ValueError, TypeError), match=error):
        Plane(at(0, 0), weights, at(0, 1))
    with pytest.raises((ValueError, TypeError), match=error):
        Line(at(0, 0), weights)


def test_importing_thalweg_loads_no_drawing_library():
    code = "import sys, thalweg.cli.plot; assert not {'matplotlib', 'plotly'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
