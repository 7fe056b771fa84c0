"""Stepping in backward gives the bits of an ordinary step, or refuses."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import thalweg
from forms import assert_identical, for_forms, snapshot
from peers import for_peers
from thalweg import optim, step_in_backward


class Network(nn.Module):
    """Its head is tied to its embedding, one layer is sometimes left out, and one always is."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(70, 64)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(3))
        self.unused, self.reentrant = nn.Linear(2, 2), reentrant
        self.check = "default" if reentrant else "none"  # The mock's devices would fail it.

    def forward(self, number):
        x = self.embedding(torch.arange(number, number + 9, device=self.embedding.weight.device))
        for layer in self.layers[: 3 - number % 2]:
            x = (
                layer(x)
                if self.reentrant is None
                else checkpoint(layer, x, use_reentrant=self.reentrant, determinism_check=self.check)
            )
        return (x @ self.embedding.weight.T).float().square().mean()


def run(model, make, *, in_backward, bucket_bytes=9000, set_to_none=True, closure=False):
    model = copy.deepcopy(model)
    optimizer = make(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    averages = thalweg.EMA(model, optimizer, 0.5), thalweg.SWA(model, optimizer, start=1, every=2)
    if in_backward:
        step_in_backward(model, optimizer, bucket_bytes=bucket_bytes)
    norms = []
    for number in range(4):
        optimizer.zero_grad(set_to_none)
        if closure:
            optimizer.step(lambda number=number: model(number).backward())
        else:
            model(number).backward()
            optimizer.step()
        schedule.step()
        grads = [param.grad.double() for param in model.parameters() if param.grad is not None]
        assert not (in_backward and grads)
        norms.append(float(optimizer.grad_norm if in_backward else nn.utils.get_total_norm(grads)))
    return (
        snapshot(optimizer),
        [(one.state_dict()["weights"], one.state_dict()["counts"]) for one in averages],
    ), norms


def assert_same(model, make, **options):
    (actual, norms), (expected, true_norms) = (
        run(model, make, in_backward=on, **options) for on in (True, False)
    )
    assert_identical(actual, expected)
    assert norms == pytest.approx(true_norms, rel=1e-12)


@for_peers(lambda peer: peer.name in ("adafactor", "absolute-momentum", "schedule-free-warm", "muon", "lamb"))
@pytest.mark.parametrize(("dtype", "options"), [(torch.float32, {}), (torch.bfloat16, {"state_bits": 8})])
def test_rules_with_sums_or_tensor_code(peer, dtype, options, device):
    def make(params):
        params = list(params)
        groups = [{"params": [p for p in params if p.ndim == rank]} for rank in (2, 1)]
        groups[1] |= {"use_muon": False} if peer.name == "muon" else {}
        return peer.make(groups, **options)

    assert_same(Network().to(device, dtype), make)


@for_forms(lambda form: not form.looks_ahead)
@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {}), (torch.bfloat16, {"state_bits": 8, "master_weights": False})]
)
def test_every_rule_gives_the_bits_of_an_ordinary_step(form, dtype, options):
    assert_same(Network().to(dtype), lambda params: form.make(params, **options))


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    "loop", [{"bucket_bytes": 0}, {"bucket_bytes": None}, {"set_to_none": False}, {"closure": True}]
)
def test_any_loop_and_activation_checkpointing(reentrant, loop, device):
    assert_same(
        Network(reentrant).to(device, torch.bfloat16),
        lambda params: optim.AdamW(params, state_bits=8),
        **loop,
    )


def test_few_gradients_are_alive_at_once():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(20)))
    optimizer, alive = optim.AdamW(model.parameters()), []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(
                sum(p.grad.nbytes for p in model.parameters() if type(p.grad) is torch.Tensor)
            )
        )
    step_in_backward(model, optimizer, bucket_bytes=20_000)
    model(torch.ones(64)).sum().backward()
    assert max(alive) <= 20_000 + 64 * 65 * 4


def installed(**options):
    model = Network()
    optimizer = optim.AdamW(model.parameters(), **options)
    return model, optimizer, step_in_backward(model, optimizer, bucket_bytes=0)


def test_what_needs_every_gradient_is_refused_before_any_step():
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        installed(max_grad_norm=1.0)
    model = Network()
    with pytest.raises(RuntimeError, match="look-ahead"):
        step_in_backward(model, optim.NAG(model.parameters()))
    with pytest.raises(TypeError, match=r"thalweg\.optim"):
        step_in_backward(model, torch.optim.SGD(model.parameters()))
    model.twin = nn.Parameter(model.unused.weight.data[1])
    with pytest.raises(RuntimeError, match="share memory"):
        step_in_backward(model, optim.SGD(model.parameters()))


@pytest.mark.parametrize("fused", [None, True])
def test_its_own_grad_scaler_is_refused_and_another_is_not(fused):
    model, optimizer, _ = installed(fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    model(0).backward()
    optimizer.step()
    scaler.scale(model(0)).backward()
    with pytest.raises(RuntimeError, match="A GradScaler must see every gradient"):
        scaler.step(optimizer)


def test_a_second_backward_is_refused_and_the_first_can_be_ended():
    (model, optimizer, _), (twin, twins_optimizer, _) = installed(), installed()
    for one in (model, twin):
        one(0).backward()
    with pytest.raises(RuntimeError, match="second backward"):
        model.layers[0][0].weight.sum().backward()
    for one in (optimizer, twins_optimizer):
        one.step()
    assert_identical(snapshot(optimizer), snapshot(twins_optimizer))


def test_a_weight_in_two_reentrant_checkpoints_is_named():
    model = Network(reentrant=True)
    model.layers[1] = model.layers[0]
    optimizer = optim.SGD(model.parameters())
    step_in_backward(model, optimizer)
    with pytest.raises(RuntimeError, match=r"'layers\.0\.0\..*use_reentrant=False"):
        model(0).backward()


def decay(weight):
    with torch.no_grad():
        weight.mul_(0.999)


MEDDLING = {
    "clip": (lambda layer, _: nn.utils.clip_grad_norm_(layer.parameters(), 1e9), "clip_grad_norm_"),
    "clamp": (lambda layer, _: layer.weight.grad.data.clamp_(-1, 1), r"'layers\.1\.0\.weight'"),
    "log": (lambda layer, _: layer.bias.grad.norm(), r"opt\.grad_norm.*attach"),
    "drop": (
        lambda layer, _: setattr(layer.bias, "grad", None),
        r"'layers\.1\.0\.bias' is replaced or cleared",
    ),
    "replace": (lambda layer, _: setattr(layer.bias, "grad", torch.ones(64)), "is replaced or cleared"),
    "mask": (lambda layer, _: setattr(layer.bias.grad, "data", torch.ones(64)), r"'layers\.1\.0\.bias'"),
    "zero": (
        lambda layer, _: layer.zero_grad(set_to_none=False),
        r"zero_grad\(\) on the optimizer|cannot be read",
    ),
    "move": (
        lambda layer, _: setattr(layer.bias, "data", layer.bias.detach().clone()),
        "weights of .* are changed",
    ),
    "discard": (lambda _, optimizer: optimizer.zero_grad(), "gradients are discarded"),
    "decay": (lambda layer, _: decay(layer.weight), r"weights of 'layers\.1\.0\.weight' are changed"),
    "decay .data": (lambda layer, _: decay(layer.weight.data), "weights of .* are changed"),
    "negate a row": (lambda layer, _: layer.weight.data[7].neg_(), "weights of .* are changed"),
    "lr": (lambda _, optimizer: optimizer.param_groups[0].update(lr=0.5), "lr is changed"),
    "group": (
        lambda _, opt: opt.add_param_group({"params": nn.Parameter(torch.ones(1))}),
        "groups are changed",
    ),
}


@pytest.mark.parametrize("name", MEDDLING)
@pytest.mark.parametrize("bucket_bytes", [0, None])
def test_a_change_between_backward_and_step_is_refused(name, bucket_bytes):
    model, (meddle, cause) = Network(), MEDDLING[name]
    optimizer = optim.AdamW(model.parameters())
    step_in_backward(model, optimizer, bucket_bytes=bucket_bytes)
    model(0).backward()
    with pytest.raises(RuntimeError, match=cause):
        meddle(model.layers[1][0], optimizer), optimizer.step()
    model.zero_grad()
    model(1).backward()
    optimizer.step()
    assert optimizer.state[model.embedding.weight]["step"] == 2


def test_parameters_in_one_buffer_are_not_taken_for_written():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    for layer, view in zip(model, torch.ones(3, 2, 2), strict=True):
        layer.weight = nn.Parameter(view)
    optimizer = optim.SGD(model.parameters(), lr=1)
    step_in_backward(model, optimizer, bucket_bytes=0)
    sum(model.parameters()).sum().backward()
    optimizer.step()
    assert not any(param.any() for param in model.parameters())


def test_a_backward_pass_in_evaluation_mode_moves_nothing_until_a_step():
    (model, optimizer, _), twin = installed(), Network()
    before = snapshot(optimizer)
    with pytest.warns(match=r"model\.train\(\)"):
        model.eval()(0).backward()
    assert_identical(snapshot(optimizer), before)
    optimizer.step()
    twin(0).backward()
    (ordinary := optim.AdamW(twin.parameters())).step()
    assert_identical(snapshot(optimizer), snapshot(ordinary))


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("clears", ["the optimizer", "the model"])
@pytest.mark.parametrize("bucket_bytes", [0, None])
def test_training_goes_on_after_a_backward_pass_that_failed(clears, bucket_bytes, recwarn):
    model = Network()
    optimizer = optim.AdamW(model.parameters())
    average = thalweg.SWA(model, optimizer)
    step_in_backward(model, optimizer, bucket_bytes=bucket_bytes)
    with (
        model.layers[1].register_full_backward_pre_hook(run_out_of_memory),
        pytest.raises(torch.OutOfMemoryError),
    ):
        model(0).backward()
    (optimizer if clears == "the optimizer" else model).zero_grad()
    model(0).backward()
    optimizer.step()
    said = [str(one.message) for one in recwarn if "cut short" in str(one.message)]
    assert ["stepped 2 of the 9 parameters" in text for text in said] == [True] * (bucket_bytes == 0)
    counts = [optimizer.state[layer[0].bias]["step"] for layer in model.layers]
    assert counts == [1, 1, 2 if bucket_bytes == 0 else 1]
    assert average.samples == 1
    assert_identical(average.state_dict()["weights"], dict(model.state_dict()))


def test_a_loaded_rate_and_an_unfrozen_layer_take_effect():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False))
    optimizer = optim.SGD(model.parameters(), lr=1)
    step_in_backward(model, optimizer, bucket_bytes=0)
    optimizer.load_state_dict(optim.SGD(model.parameters(), lr=2).state_dict())
    model.requires_grad_()
    before = [param.item() for param in model.parameters()]
    for _ in range(2):
        sum(model.parameters()).sum().backward()
        waiting = sum(type(param.grad) is torch.Tensor for param in model.parameters())
        optimizer.step()
    assert [param.item() for param in model.parameters()] == pytest.approx([value - 4 for value in before])
    assert waiting == 0


def test_it_ends_with_remove_or_with_its_optimizer():
    model, optimizer, handle = installed()
    handle.remove()
    model(0).backward()
    assert model.embedding.weight.grad is not None
    assert not optimizer.state

    step_in_backward(model, optimizer)
    newer = optim.SGD(model.parameters(), lr=0)
    step_in_backward(model, newer)
    model(0).backward()
    assert not optimizer.state
    with pytest.raises(RuntimeError, match="two optimizers that share a parameter"):
        optimizer.step()

    dropped = weakref.ref(newer)
    del newer
    gc.collect()
    assert dropped() is None


def test_a_step_that_remove_has_finished_counts_once():
    model = Network()
    optimizer = optim.AdamWScheduleFree(model.parameters())
    with step_in_backward(model, optimizer):
        model(0).backward()
    optimizer.step()
    assert optimizer.param_groups[0]["k"] == 1
    model(0).backward()
    optimizer.step()
    assert optimizer.param_groups[0]["k"] == 2


@pytest.mark.parametrize("how", ["frozen", "cleared"])
def test_zeros_are_kept_only_while_they_are_asked_for(how):
    model, optimizer, _ = installed(weight_decay=1)
    last = model.layers[2][0].weight
    optimizer.zero_grad(set_to_none=False)
    model(0).backward()
    optimizer.step()
    (
        optimizer.zero_grad(set_to_none=False),
        last.requires_grad_(False),
    ) if how == "frozen" else model.zero_grad()
    before = last.detach().clone()
    model(1).backward()
    optimizer.step()
    assert_identical(last.detach(), before)


def test_a_lazy_layer_is_hooked_once_it_has_weights():
    model = nn.LazyLinear(2)
    optimizer = optim.SGD(model.parameters())
    step_in_backward(model, optimizer)
    for is_freed in (False, True):
        model(torch.ones(3)).sum().backward()
        assert (type(model.weight.grad) is not torch.Tensor) == is_freed
        optimizer.step()


def test_a_norm_that_lacks_sparse_gradients_is_nan():
    model = nn.Embedding(6, 4, sparse=True)
    optimizer = optim.SGD(model.parameters())
    step_in_backward(model, optimizer)
    model(torch.tensor([0])).sum().backward()
    optimizer.step()
    assert optimizer.grad_norm.isnan()
