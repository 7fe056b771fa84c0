"""A user's rule in flat pieces. test_peers.py has what it shares with the other rules."""

import copy
import time
from typing import ClassVar

import pytest
import torch

from forms import assert_identical, parameter, snapshot, step
from peers import LAMB, FlatAdamW, assert_on_path, params_of, train
from thalweg import optim
from thalweg.optim import _elementwise


class WholeAdamW(FlatAdamW):
    elementwise = False


@pytest.fixture
def small_pieces(monkeypatch):
    for name in ("_ON_GPU", "_EAGER", "_COMPILED"):
        monkeypatch.setattr(_elementwise, name, 3000)
    monkeypatch.setattr(_elementwise, "_BEST_WHOLE", range(4000, 4500))


def assorted(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    starts = [
        torch.randn(shape) for shape in ((70, 130), (9,), (33, 128), (), (0, 4), (2, 3500), (7001,), (5, 7))
    ]
    starts += [
        torch.randn(130, 70).T,
        torch.randn(40, 16, 3, 3).contiguous(memory_format=torch.channels_last),
    ]
    return [parameter(start, device, dtype) for start in (*starts, torch.randn(6, 5).T)]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"maximize": True}),
        (torch.float64, {"state_bits": 8}),
        (torch.bfloat16, {"state_bits": 8, "max_grad_norm": 1.0}),
        (torch.bfloat16, {"state_bits": 8, "master_weights": False, "offload": "state"}),
    ],
)
def test_pieces_give_the_bits_of_whole_tensors(dtype, options, device, small_pieces):
    runs = [kind(assorted(device, dtype), **options) for kind in (FlatAdamW, WholeAdamW)]
    for optimizer in runs:
        train(optimizer, 4, absent=lambda number, index: (number, index) in ((0, 1), (2, 3)))
        optimizer.state_dict()  # It waits for the GPU.
    assert_identical(*map(snapshot, runs))
    assert_identical(*([param.grad for param in params_of(one)] for one in runs))


def test_a_long_8_bit_vector_is_cut_between_its_blocks(monkeypatch):
    monkeypatch.setattr(_elementwise, "_BEST_WHOLE", range(0))
    runs = [kind([parameter(torch.ones(2**20 + 77))], state_bits=8) for kind in (FlatAdamW, WholeAdamW)]
    for optimizer in runs:
        train(optimizer, 2)
    assert "exp_avg_sq_scales" in snapshot(runs[0])[0]
    assert_identical(*map(snapshot, runs))


def test_small_tensors_share_a_piece_and_large_ones_are_cut(small_pieces):
    shapes = []

    class Spy(optim.Custom):
        elementwise = True

        def update(self, weight, grad, state, group):
            shapes.append(tuple(weight.shape))
            return grad

    optimizer = Spy([parameter(torch.ones(shape)) for shape in [(10, 10)] * 5 + [(70, 100)]])
    train(optimizer, 1)
    shapes.clear()
    train(optimizer, 1)
    assert shapes == [(500,), (3000,), (3000,), (1000,)]


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda w, g, s: g / g.norm(), "on other elements"),
        (lambda w, g, s: g - g.mean(-1, keepdim=True), "on other elements"),
        (lambda w, g, s: g / g.abs().max().clamp(min=1e3), "on other elements"),
        (lambda w, g, s: g * w.norm().clamp(max=1), "on other elements"),
        (lambda w, g, s: g * s["start"].norm(), "on other elements"),
        (lambda w, g, s: g / g.std() if s["step"] > 100 else g, "on other elements"),
        (lambda w, g, s: g + 1e-4 * w * (w.ndim > 1), "on the tensor's shape"),
        (lambda w, g, s: torch.where(g.isfinite().all(), g, 0), "on other elements"),
        (lambda w, g, s: g / g.std() if s["step"] % 3 == 0 else g, "on other elements"),
        (lambda w, g, s: g + w * (w.numel() > 10_000), "on the tensor's shape"),
        (lambda w, g, s: g + w * (w.ndim > 0), "on the tensor's shape"),
        (lambda w, g, s: g + time.perf_counter() % 1, "outside `state`"),
        (lambda w, g, s: g / g.numel(), "on the tensor's shape"),
        (lambda w, g, s: g.sum(), "must return a floating-point tensor"),
        (lambda w, g, s: w.mul_(0.9), "wrote to the weight"),
        (lambda w, g, s: s.setdefault("new", g), "left the state"),
    ],
)
def test_a_false_declaration_is_refused_and_changes_nothing(update, message):
    class Rule(optim.Custom):
        elementwise = True

        def init_state(self, weight, group):
            return {"start": weight}

        def update(self, weight, grad, state, group):
            return update(weight, grad, state)

    with pytest.raises(ValueError, match=message):
        step(Rule([weights := parameter([1.0, 2.0])]), [1.0, 1.0])
    assert weights.tolist() == [1, 2]


def test_the_manuals_lamb_is_refused():
    with pytest.raises(ValueError, match="on other elements"):
        train(type("Flat", (LAMB,), {"elementwise": True})(assorted()), 1)
    with pytest.raises(ValueError, match="needs LAMB to set elementwise = True"):
        LAMB(assorted(), compile=True)


def test_noise_is_allowed_and_a_norm_that_is_switched_on_later_is_not():
    class Langevin(optim.Custom):
        default_options: ClassVar = {"normalize": False}
        elementwise = True

        def update(self, weight, grad, state, group):
            return (grad / grad.norm() if group["normalize"] else grad) + torch.randn_like(grad)

    optimizer = Langevin([weights := parameter(torch.zeros(50))], lr=1)
    torch.manual_seed(1)
    step(optimizer, torch.zeros(50))
    torch.manual_seed(1)
    assert_identical(-weights, torch.randn(50))
    optimizer.param_groups[0]["normalize"] = True
    with pytest.raises(ValueError, match="on other elements"):
        optimizer.step()


def test_a_schedule_may_end_and_a_later_mistake_is_named():
    class Rule(optim.Custom):
        elementwise = True

        def update(self, weight, grad, state, group):
            return [grad, grad, grad.sum()][int(state["step"]) - 1]

    train(optimizer := Rule(assorted()), 2)
    with pytest.raises(ValueError, match="must return a tensor of the weight's shape"):
        train(optimizer, 1)


def test_it_compiles_once_whatever_the_shapes(small_pieces):
    graphs = []

    def backend(graph, inputs, **options):
        graphs.append(graph)
        return graph.forward

    with torch.compiler.set_stance(force_backend=backend):
        compiled, plain = copy.deepcopy(FlatAdamW(assorted(), compile=True)), WholeAdamW(assorted())
        for optimizer in (compiled, plain):
            for number in range(3):
                optimizer.param_groups[0]["lr"] *= 0.9
                train(optimizer, 1, first=number)
    assert len(graphs) == 1
    assert_on_path(
        *([p for p in run if p.numel()] for run in (params_of(compiled), params_of(plain), assorted())), 1e-4
    )
