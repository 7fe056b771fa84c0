"""What code written for torch.optim relies on."""

import ast
import copy
import graphlib
import importlib
import math
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import thalweg
from forms import assert_identical, every_form, for_forms, parameter, snapshot, step
from thalweg import optim


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "AdamW"])
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_a_scheduler_that_rewrites_rate_and_momentum(name, tensor_lr, device):
    results = []
    for module in (optim, torch.optim):
        torch.manual_seed(0)
        weights = parameter(torch.randn(20), device)
        optimizer = getattr(module, name)(
            [weights], lr=torch.tensor(0.1) if tensor_lr else 0.1, foreach=False
        )
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
        for _ in range(11):
            step(optimizer, torch.randn(20))
            scheduler.step()
        results.append(weights)
    torch.testing.assert_close(*results)


def test_momentum_switched_on_later_starts_as_in_pytorch():
    results = []
    for make in (optim.SGD, torch.optim.SGD):
        weights = parameter([0.0])
        optimizer = make([weights], lr=1, dampening=0.5)
        for momentum in (0, 0, 0.9, 0.9, 0, 0.9):
            optimizer.param_groups[0]["momentum"] = momentum
            step(optimizer, 1.0)
        results.append(weights)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("sparse", [False, True])
def test_hooks_fire_once_and_the_closures_loss_comes_back(sparse):
    table = nn.Embedding(4, 2, sparse=sparse)
    torch.optim.SGD(table.parameters())  # This wraps the stock class's step in its hooks.
    optimizer = optim.SGD(table.parameters())
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        table(torch.tensor([1])).sum().backward()
        return 7.0

    with torch.no_grad(), register_optimizer_step_post_hook(lambda *_: calls.append("all")):
        assert optimizer.step(closure) == 7
    assert calls == ["before", "after", "all"]


@every_form
@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        pytest.param(
            lambda x: pickle.loads(pickle.dumps(x)),
            marks=pytest.mark.real_gpu("a pickle holds the true device"),
        ),
    ],
    ids=["copy", "pickle"],
)
def test_a_copy_goes_on_alike_and_alone(form, clone, device):
    original = form.make(
        [parameter(torch.randn(64, 64), device, torch.bfloat16)], max_grad_norm=1.0, state_bits=8
    )
    step(original, torch.randn(64, 64))
    step(original, math.nan)
    twin, before, grad = clone(original), snapshot(original), torch.randn(64, 64)
    step(twin, grad)
    assert_identical(snapshot(original), before)
    step(original, grad)
    assert_identical((snapshot(twin), twin.skipped_steps), (snapshot(original), original.skipped_steps))


def test_parameters_may_be_swapped_and_groups_added():
    old, new, added = parameter([0.0]), parameter([0.0]), parameter([0.0])
    optimizer = optim.SGD([old], lr=1)
    optimizer.param_groups[0]["params"] = [new]
    optimizer.add_param_group({"params": added, "lr": 2})
    step(optimizer, 1.0, 1.0)
    assert [old.item(), new.item(), added.item()] == [0, -1, -2]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("SGD", {"lr": -1}, r"lr is -1; it must be in \[0, inf\)"),
        ("SGD", {"lr": math.nan}, "lr is nan"),
        ("SGD", {"lr": "1e-3"}, "lr is '1e-3'; it must be a number"),
        ("SGD", {"lr": torch.ones(2)}, "lr is tensor"),
        ("SGD", {"nesterov": True}, "Nesterov"),
        ("SGD", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "Nesterov"),
        ("NAG", {"form": "other"}, "form is 'other'; it must be one of 'look-ahead' 'difference'"),
        ("Adam", {"betas": (0.9, 1.0)}, r"betas\[1\] is 1; it must be in \[0, 1\)"),
        ("Adam", {"betas": 0.9}, "betas is 0.9; it must be a pair"),
        ("Adam", {"amsgrad": "False"}, "amsgrad is 'False'"),
        ("Adam", {"max_grad_norm": 0}, "max_grad_norm is 0"),
        ("Adam", {"max_grad_norm": True}, "max_grad_norm is True"),
        ("Adam", {"state_bits": 16}, "state_bits is 16; it must be 32 or 8"),
        ("Adam", {"grad_norm_group": 3}, "grad_norm_group is 3"),
        ("Adadelta", {"rho": 1.5}, r"rho is 1.5; it must be in \[0, 1\]"),
        ("NAdam", {"momentum_decay": -1}, "momentum_decay is -1"),
    ],
)
def test_a_bad_option_is_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(optim, name)([parameter([1.0])], **options)


@pytest.mark.parametrize(("key", "value"), [("lr", math.nan), ("max_grad_norm", 2.0), ("state_bits", 4)])
def test_a_bad_option_in_a_later_group_stops_the_whole_step(key, value):
    optimizer = optim.Adam([{"params": [parameter([1.0])]} for _ in range(2)])
    step(optimizer, 1.0, 1.0)
    before = snapshot(optimizer)
    optimizer.param_groups[1][key] = value
    with pytest.raises(ValueError, match=key):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@for_forms(lambda form: form.name in ("descent", "momentum", "dampened", "adagrad", "adagrad-decayed"))
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_and_dense_gradients_by_turns(form, device):
    results = []
    for make in (form.make, form.make_stock):
        table, bias = parameter(torch.ones(6, 3), device), parameter(torch.ones(3), device)
        optimizer = make([table, bias], lr=0.1)
        for sparse in (False, True, True, False):
            optimizer.zero_grad()
            rows = torch.tensor([1, 1, 4], device=device)
            (nn.functional.embedding(rows, table, sparse=sparse) * bias).square().sum().backward()
            optimizer.step()
        results.append([table, bias])
    torch.testing.assert_close(*results)


def test_what_pytorch_must_step_refuses_what_it_cannot_honour():
    dense, table = parameter([1.0]), parameter(torch.ones(3, 2))
    dense.grad, table.grad = torch.ones(1), torch.ones(3, 2).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optim.Adam([dense, table]).step()
    for options in ({"max_grad_norm": 1.0}, {"state_bits": 8}, {"eps_inside_root": True}):
        with pytest.raises(ValueError, match=f"parameter 1 of group 0.*sparse.*{next(iter(options))}"):
            optim.Adagrad([dense, table], **options).step()
    assert dense.item() == 1


def test_differentiable():
    results = []
    for make in (optim.Adam, torch.optim.Adam):
        grad = torch.tensor([0.5, -2.0], requires_grad=True)
        weights = torch.ones(2, requires_grad=True).clone()
        weights.grad = grad
        make([weights], lr=0.1, eps=0.1, differentiable=True).step()
        results.append(torch.autograd.grad(weights.sum(), grad)[0])
    assert results[0].all()
    assert_identical(*results)


class Tagged(nn.Parameter):
    pass


class Logged(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.calls += getattr(function, "__name__", "") == "add_"
        return super().__torch_function__(function, types, args, kwargs)


def test_subclasses_that_change_operations_go_to_pytorch():
    tagged, logged, meta = (
        Tagged(torch.zeros(2)),
        torch.zeros(2).as_subclass(Logged),
        parameter([0.0], "meta"),
    )
    step(optim.SGD([tagged], lr=1, max_grad_norm=9.0), 1.0)
    step(optim.SGD([logged, meta], lr=1), 1.0, 1.0)
    assert (tagged.tolist(), logged.tolist(), Logged.calls) == ([-1, -1], [-1, -1], 1)


def test_threads_that_share_an_optimizer_take_turns():
    weights = parameter(torch.zeros(100_000))
    weights.grad = torch.ones_like(weights)
    optimizer = optim.SGD([weights], lr=1)
    threads = [threading.Thread(target=lambda: [optimizer.step() for _ in range(50)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (weights == -150).all()


def test_other_names_are_pytorchs():
    assert optim.lr_scheduler is lr_scheduler is importlib.import_module("thalweg.optim.lr_scheduler")
    assert isinstance(optim.Adam([parameter([1.0])]), optim.Optimizer)
    assert not hasattr(optim, "Nothing")


def test_info_and_the_instruction_set_override(monkeypatch):
    def info(name):
        monkeypatch.setenv("THALWEG_ISA", name)
        return subprocess.run([sys.executable, "-m", "thalweg", "info"], capture_output=True, text=True)

    printed = info("baseline").stdout
    assert "instruction set  baseline" in printed
    assert torch.cuda.is_available() or "CUDA driver      none: " in printed
    assert 'THALWEG_ISA is "mmx"' in " ".join(info("mmx").stderr.split())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_there_is_one_openmp_runtime():
    script = "import thalweg; print(len({l.split()[-1] for l in open('/proc/self/maps') if 'libgomp' in l}))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "1"


@pytest.mark.parametrize("name", [name for name in optim.__all__ if hasattr(torch.optim, name)])
def test_each_class_is_its_stock_class(name):
    optimizer = getattr(optim, name)([parameter([[1.0]])])
    for other in ("SGD", "Adam", "AdamW", name):
        assert isinstance(optimizer, getattr(torch.optim, other)) == issubclass(
            getattr(torch.optim, name), getattr(torch.optim, other)
        )


@for_forms(lambda form: form.in_pytorch)
@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_a_decay_that_runs_past_zero_steps_and_loads_as_in_pytorch(form):
    results = []
    for make in (form.make, form.make_stock):
        weights = parameter([1.0], dtype=torch.float64)
        optimizer = make([weights], weight_decay=0.1)
        for lr in (1e-6, 0, -1e-6, -2e-6):
            optimizer.param_groups[0]["lr"] = lr
            optimizer.load_state_dict(optimizer.state_dict())
            step(optimizer, 1.0)
        results.append(weights - 1)
    torch.testing.assert_close(*results, rtol=1e-6, atol=0)


FORKS = """
import os, signal, sys, torch

def train():
    import thalweg

    params = [torch.nn.Parameter(torch.zeros(128, 128)) for _ in range(4)]
    for param in params:
        param.grad = torch.ones(128, 128)
    thalweg.optim.SGD(params, lr=1, max_grad_norm=1e9).step()
    return params[3][127, 127].item() == -1

torch.set_num_threads(2)
assert train() if sys.argv[1] == "before" else torch.ones(1 << 20).exp().sum() > 0
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if train() else 1)
assert os.wait()[1] == 0
"""


@pytest.mark.parametrize("imported", ["before", "after"])
def test_a_forked_child_steps_after_its_parent_has_used_threads(imported):
    subprocess.run([sys.executable, "-c", FORKS, imported], check=True)


def test_there_are_no_import_cycles():
    root = Path(thalweg.__file__).parent
    trees = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_text()
        )
        for path in root.rglob("*.py")
    }
    imports = {
        name: {
            f"{node.module}.{alias.name}"
            if f"{node.module}.{alias.name}" in {*trees, "thalweg._core"}
            else node.module
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for name, tree in trees.items()
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())  # This raises at a circle.
    assert order.index("thalweg._engine.step") < order.index("thalweg.averaging")


def test_a_transposed_matrix_steps_on_a_thread_with_a_small_stack():
    start, grad = torch.randn(2, 256, 640).mT
    params = parameter(start), parameter(start.contiguous())
    for param in params:
        param.grad = torch.empty_like(param).copy_(grad)
    turned, plain = (optim.AdamW([param], state_bits=8) for param in params)
    turned.step()
    before = threading.stack_size(160 << 10)
    try:
        (thread := threading.Thread(target=turned.step)).start()
    finally:
        threading.stack_size(before)
    thread.join()
    plain.step()
    plain.step()
    assert not params[0].is_contiguous()
    assert torch.equal(*params)
