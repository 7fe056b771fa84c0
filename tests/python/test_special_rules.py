"""What is particular to Adafactor, Schedule-Free, Prodigy and a user's rule."""

import contextlib
import copy
import io
import math
import signal
import time
from typing import ClassVar

import pytest
import torch
from torch import nn

import thalweg
from forms import assert_identical, parameter, snapshot, step
from peers import LAMB, PEERS, assert_on_path, params_of, train
from thalweg import optim
from warm_steps import no_waits

BY_NAME = {peer.name: peer for peer in PEERS}
FREE = BY_NAME["schedule-free-warm"]


def test_adafactor_keeps_rows_and_columns_alone():
    train(optimizer := optim.Adafactor([parameter(torch.randn(3, 40, 50)), parameter(torch.randn(9))]), 1)
    assert [
        {key: tuple(value.shape) for key, value in entry.items()} for entry in optimizer.state.values()
    ] == [
        {"step": (), "row_var": (3, 40, 1), "col_var": (3, 1, 50)},
        {"step": (), "variance": (9,)},
    ]


@pytest.mark.parametrize("name", ["adafactor", "absolute"])
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_adafactor_on_an_embeddings_sparse_rows_at_any_scale(name, scale, device):
    peer, start = BY_NAME[name], torch.randn(600, 80)
    ours, theirs = (
        peer.make([parameter(start, device)]),
        peer.make_theirs(
            [parameter(start, dtype=torch.float64)], eps=(2**-23 if name == "adafactor" else 1e-30, 1e-3)
        ),
    )
    for _ in range(4):
        grad = torch.randn(600, 80) * (torch.rand(600, 1) < 0.1) * scale
        step(ours, grad)
        step(theirs, grad)
    assert_on_path(params_of(ours), params_of(theirs), [start], 1e-3)


@pytest.mark.parametrize(
    "options", [{"relative_step": True}, {"relative_step": False}, {"warmup_init": True}]
)
def test_transformers_other_adafactors_are_refused(options):
    with pytest.raises(ValueError, match="only the one with scale_parameter=False"):
        optim.Adafactor([parameter([1.0])], **options)


def test_schedule_free_evaluates_the_packages_average(device):
    ours, theirs = FREE.make(FREE.params(device)), FREE.make_theirs(FREE.params())
    for optimizer in (ours, theirs):
        train(optimizer, 8)
        optimizer.eval()
    assert_on_path(params_of(ours), params_of(theirs), FREE.params(), 1e-4)
    with pytest.raises(RuntimeError, match=r"call optimizer.train\(\)"):
        ours.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("through_a_file", [False, True])
def test_eval_and_train_leave_the_run_as_it_was(dtype, through_a_file):
    paused, plain = (FREE.make(FREE.params(dtype=dtype), state_bits=8) for _ in range(2))
    train(plain, 8)
    for first in (0, 4):
        train(paused, 4, first=first)
        paused.eval()
        paused.eval()
        if through_a_file:
            torch.save(paused.state_dict(), file := io.BytesIO())
            paused = FREE.make(copy.deepcopy(params_of(paused)))
            paused.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        paused.train()
    assert_identical(snapshot(paused), snapshot(plain))


def test_weights_loaded_during_eval_become_the_average():
    train(optimizer := FREE.make(FREE.params()), 4)
    optimizer.eval()
    weights = params_of(optimizer)[0]
    nn.init.constant_(weights, 3)
    optimizer.train()
    optimizer.eval()
    torch.testing.assert_close(weights.detach(), torch.full_like(weights, 3))


def test_schedule_free_needs_no_train_call_to_start_and_survives_a_skipped_first_step():
    weights = parameter([1.0])
    optimizer = optim.AdamWScheduleFree([weights], lr=0.5, max_grad_norm=math.inf)
    step(optimizer, math.nan)
    optimizer.eval()
    assert weights == 1
    step(optimizer, 1.0)
    assert weights.item() == pytest.approx(0.5)
    assert [optimizer.param_groups[0][key] for key in ("k", "scheduled_lr", "train_mode")] == [1, 0.5, True]


@pytest.mark.parametrize("options", [{}, {"state_bits": 8}, {"state_bits": 8, "master_weights": False}])
def test_prodigy_finds_its_step_size_in_bf16(options):
    def final_d(dtype, **more):
        torch.manual_seed(0)
        model = nn.Linear(128, 64).bfloat16().to(dtype)
        optimizer = optim.Prodigy(model.parameters(), **more)
        target = torch.randn(64, 128)
        for _ in range(100):
            step(optimizer, model.weight.detach().float() - target + torch.randn(64, 128), torch.ones(64))
        return optimizer.param_groups[0]["d"]

    expected = final_d(torch.float32)
    assert expected > 1e-2
    assert final_d(torch.bfloat16, **options) == pytest.approx(expected, rel=0.3)


def test_prodigys_groups_share_d_and_a_rate_of_0_freezes_one():
    params = BY_NAME["prodigy"].params()
    optimizer = optim.Prodigy([{"params": params[:1]}, {"params": params[1:2], "lr": 0}], weight_decay=0.1)
    train(optimizer, 10)
    optimizer.add_param_group({"params": params[2:]})
    assert len({group["d"] for group in optimizer.param_groups}) == 1
    assert optimizer.param_groups[0]["d"] > 1e-5
    assert_identical(params[1], BY_NAME["prodigy"].params()[1])


def test_prodigy_does_not_count_a_step_with_no_gradient(device):
    weights = parameter([1.0, 2.0], device)
    optimizer = optim.Prodigy([weights], weight_decay=0.5, d0=0.1)
    step(optimizer, 0.0)
    assert (optimizer.param_groups[0]["k"], optimizer.state[weights]["step"], weights.tolist()) == (
        0,
        0,
        [1, 2],
    )


def test_prodigy_never_waits_for_the_gpu(gpu):
    optimizer = optim.Prodigy(BY_NAME["prodigy"].params("cuda"), max_grad_norm=1.0)
    train(optimizer, 2)
    first = float(optimizer.param_groups[0]["d"])
    with no_waits():
        for _ in range(4):
            optimizer.step()
    assert optimizer.param_groups[0]["d"].is_cuda
    assert optimizer.param_groups[0]["d"] > first
    assert type(optimizer.state_dict()["param_groups"][0]["d"]) is float


def test_prodigy_says_why_it_cannot_step_in_backward():
    model = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="with Prodigy, whose step size needs every gradient"):
        thalweg.step_in_backward(model, optim.Prodigy(model.parameters()))


class Momentum(optim.Custom):
    """It assigns its state, and overwrites its gradient."""

    default_options: ClassVar = {"momentum": 0.5}
    eight_bit: ClassVar = {"momentum_buffer": "signed"}

    def init_state(self, weight, group):
        return {
            "momentum_buffer": torch.zeros_like(weight),
            "calls": torch.zeros(2, dtype=torch.int64, device=weight.device),
        }

    def update(self, weight, grad, state, group):
        state["momentum_buffer"] = grad.add_(state["momentum_buffer"] * group["momentum"])
        state["calls"] += 1
        return grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bits", [32, 8])
def test_a_users_rule_gets_the_bits_of_the_same_rule_in_cpp(dtype, bits, device):
    options = {"lr": 0.25, "momentum": 0.5, "state_bits": bits, "maximize": True, "max_grad_norm": math.inf}
    ours, built_in = (make(FREE.params(device, dtype), **options) for make in (Momentum, optim.SGD))
    for optimizer in (ours, built_in):
        train(optimizer, 3)
    actual = snapshot(ours)
    assert [entry.pop("calls").tolist() for entry in actual] == [[3, 3]] * len(actual)
    assert_identical(actual, snapshot(built_in))
    assert_identical(*([param.grad for param in params_of(one)] for one in (ours, built_in)))


def test_a_users_rule_follows_a_change_of_state_bits():
    optimizer = LAMB(FREE.params()[:1])
    for bits, key in ((32, "exp_avg"), (8, "exp_avg_codes"), (32, "exp_avg")):
        optimizer.param_groups[0]["state_bits"] = bits
        train(optimizer, 1)
        assert key in snapshot(optimizer)[0]
    assert snapshot(optimizer)[0]["step"] == 3


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda weight, grad, state: None, "must return a floating-point tensor"),
        (lambda weight, grad, state: grad[:1], r"of shape \(2,\)"),
        (lambda weight, grad, state: weight.sub_(grad), "wrote to the weight"),
        (lambda weight, grad, state: state.setdefault("new", grad), "init_state"),
    ],
)
def test_a_users_mistakes_are_named(update, message):
    class Wrong(optim.Custom):
        def update(self, weight, grad, state, group):
            return update(weight, grad, state)

    with pytest.raises(ValueError, match=f"parameter 0 of group 0: .*{message}"):
        step(Wrong([parameter([1.0, 2.0])]), 1.0)
    with pytest.raises(TypeError, match="no option 'momentun'"):
        Momentum([parameter([1.0])], momentun=0.9)


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("order", [1, -1])
def test_a_users_rule_may_pass_tensors_from_state_to_state(bits, order, device):
    class Delayed(optim.Custom):
        eight_bit: ClassVar = {"oldest": "signed"}

        def init_state(self, weight, group):
            return {name: torch.zeros_like(weight) for name in ("last", "older", "oldest")[::order]}

        def update(self, weight, grad, state, group):
            direction = state["older"]
            state["oldest"], state["older"], state["last"] = direction, state["last"], grad
            return direction

    weights = parameter(torch.zeros(64, 64), device)
    optimizer = Delayed([weights], lr=1, state_bits=bits)
    for grad in (1.0, 10.0, 100.0):
        step(optimizer, grad)
    state = optimizer.stock_state_dict()["state"][0]
    found = [
        one.unique().item()
        for one in (weights.detach().cpu(), *(state[k].cpu() for k in ("oldest", "older", "last")))
    ]
    assert found == [-1, 1, 10, 100]


def test_a_direction_in_a_reused_buffer_is_refused():
    class Thrifty(optim.Custom):
        def update(self, weight, grad, state, group):
            return buffer.copy_(grad)

    buffer, params = torch.zeros(1), [parameter([0.0]), parameter([0.0])]
    with pytest.raises(ValueError, match="must not reuse"):
        step(Thrifty(params), 1.0, 2.0)
    assert not any(params)


@pytest.mark.parametrize("make", [optim.AdamWScheduleFree, optim.Prodigy])
def test_ctrl_c_leaves_the_groups_count_with_the_states(make):
    weights = parameter(torch.ones(1 << 18))
    step(optimizer := make([weights], lr=1e-3), 1.0)
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for attempt in range(30):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 * (1 + attempt))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    optimizer.step()
                time.sleep(0.01)  # The signal may still be on its way, unless a finalizer has dropped it.
            saved = optimizer.state_dict()
            assert saved["param_groups"][0]["k"] == saved["state"][0]["step"]
    finally:
        signal.signal(signal.SIGALRM, handler)
