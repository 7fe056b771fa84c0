"""What Adafactor, Schedule-Free, Prodigy, Muon and a user's rule all promise."""

import copy
import io
import math
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import thalweg
from forms import assert_identical, parameter, snapshot
from peers import assert_on_path, for_peers, params_of, train
from test_storage import falling, gradients, spread, steady, tiny
from thalweg import _core, optim

every_peer = for_peers(lambda peer: True)
STORAGES = [
    (torch.float32, {}),
    (torch.bfloat16, {"state_bits": 8}),
    (torch.float16, {"master_weights": False}),
]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def bounded(peer, growth_rate):
    """Under gradients that ignore the weights, Prodigy's estimate would grow without end."""
    return {"growth_rate": growth_rate} if peer.name == "prodigy" else {}


def on_cpu(optimizer):
    return [{key: value.cpu() for key, value in entry.items()} for entry in snapshot(optimizer)]


@every_peer
def test_it_matches_its_package(peer, device):
    ours, theirs = peer.make(peer.params(device)), peer.make_theirs(peer.params())
    for optimizer in (ours, theirs):
        # timm counts by group.
        train(
            optimizer, 12, absent=lambda number, index: peer.name != "lamb" and index == 1 and number % 3 == 0
        )
    assert_on_path(params_of(ours), params_of(theirs), peer.params(), peer.tolerance)


@for_peers(lambda peer: not peer.name.startswith(("muon", "normuon", "absolute")))
def test_it_matches_its_package_closely_in_float64(peer, instruction_set):
    ours, theirs = (make(peer.params(dtype=torch.float64)) for make in (peer.make, peer.make_theirs))
    for optimizer in (ours, theirs):
        train(optimizer, 12)
    assert_on_path(params_of(ours), params_of(theirs), peer.params(), 1e-5 if peer.name == "lamb" else 1e-9)


@for_peers(lambda peer: peer.name not in ("lamb", "normuon"))
@pytest.mark.parametrize("bits", [32, 8])
def test_a_run_passes_from_the_package_and_back(peer, bits):
    whole, theirs = (peer.make_theirs(peer.params()) for _ in range(2))
    train(whole, 12)
    train(theirs, 4)
    ours = peer.make(params_of(theirs), state_bits=bits)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    train(ours, 4, first=4)
    theirs = peer.make_theirs(params_of(ours))
    theirs.load_state_dict(through_a_file(ours.stock_state_dict()))
    train(theirs, 4, first=8)
    assert_on_path(params_of(theirs), params_of(whole), peer.params(), peer.tolerance if bits == 32 else 0.06)


@for_peers()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_follow_the_float32_path(peer, dtype, device):
    narrow, wide = (nn.ParameterList(peer.params(device, own)) for own in (dtype, torch.float32))
    optimizers = [peer.make(model.parameters()) for model in (narrow, wide)]
    latest = thalweg.EMA(narrow, optimizers[0], decay=0)
    for optimizer in optimizers:
        train(optimizer, 6)
    masters = list(latest.state_dict()["weights"].values())
    torch.testing.assert_close(
        masters, [param.detach() for param in wide], rtol=0, atol=0 if dtype == torch.bfloat16 else 1e-7
    )


@for_peers()
@pytest.mark.parametrize("options", [{}, {"master_weights": False}])
def test_8_bit_state_keeps_to_the_float32_path(peer, options):
    narrow = peer.make(peer.params(dtype=torch.bfloat16)[:2], state_bits=8, **options, **bounded(peer, 1.01))
    wide = peer.make(peer.params()[:2], **bounded(peer, 1.01))
    for optimizer in (narrow, wide):
        train(optimizer, 200)
    assert any(key.endswith("_codes") for key in snapshot(narrow)[0]) == (peer.name != "adafactor")
    assert_on_path(params_of(narrow), params_of(wide), peer.params()[:2], 0.12)


@for_peers(lambda peer: peer.name in ("absolute-momentum", "schedule-free-warm", "prodigy"))
@pytest.mark.parametrize("case", [spread, falling, tiny, steady])
def test_8_bit_state_keeps_each_column_on_its_path(peer, case):
    narrow, wide = (parameter(torch.zeros(32, 128)) for _ in range(2))
    for weights, bits in ((narrow, 8), (wide, 32)):
        optimizer = peer.make([weights], state_bits=bits, weight_decay=0, **bounded(peer, 1.001))
        for weights.grad in gradients(case):
            optimizer.step()
    assert ((narrow - wide).norm(dim=0) < 0.12 * wide.norm(dim=0)).all()


@for_peers()
def test_it_clips_as_pytorch_does(peer, device):
    ours, plain = peer.make(peer.params(device), max_grad_norm=1e-3), peer.make(peer.params())
    norms = []
    train(ours, 5)
    train(plain, 5, before=lambda params: norms.append(nn.utils.clip_grad_norm_(params, 1e-3)))
    assert float(ours.grad_norm) == pytest.approx(float(norms[-1]))
    assert_on_path(params_of(ours), params_of(plain), peer.params(), peer.tolerance)


@for_peers()
@pytest.mark.parametrize(("dtype", "options"), STORAGES[:2])
def test_a_skipped_step_changes_nothing(peer, dtype, options, device):
    def run(spoiled):
        model = nn.ParameterList(peer.params(device, dtype))
        optimizer = peer.make(model.parameters(), max_grad_norm=100.0, **options)
        average = thalweg.SWA(model, optimizer, every=2)
        for number in range(3):
            if spoiled:
                train(optimizer, 1, before=lambda params: params[-1].grad.fill_(math.nan))
            train(optimizer, 1, first=number)
        assert optimizer.skipped_steps == 3 * spoiled
        group = optimizer.state_dict()["param_groups"][0]
        return on_cpu(optimizer), average.state_dict()["weights"], group.get("k", 0), group.get("d", 0)

    assert_identical(run(True), run(False))


@for_peers()
def test_a_grad_scalers_scale_and_skip_are_obeyed(peer, device):
    scaled, plain = (peer.make(peer.params(device), fused=True) for _ in range(2))
    train(plain, 2)
    for number, found in ((0, 0.0), (5, 1.0), (1, 0.0)):
        scaled.grad_scale, scaled.found_inf = (torch.tensor(value, device=device) for value in (8.0, found))
        train(scaled, 1, first=number, before=lambda params: [param.grad.mul_(8) for param in params])
    assert_identical(on_cpu(scaled), on_cpu(plain))


@for_peers()
def test_averages_take_the_stepped_weights(peer, device):
    model = nn.ParameterList([*peer.params(device), parameter([1.0, 2.0], device)])
    optimizer = peer.make(list(model)[:-1])
    average = thalweg.SWA(model, optimizer, start=1, every=2)
    samples = []
    for number in range(5):
        train(optimizer, 1, first=number, absent=lambda number, index: (number, index) == (2, 0))
        samples.append([param.detach().clone() for param in model])
    expected = [(third + fifth) / 2 for third, fifth in zip(samples[2], samples[4], strict=True)]
    torch.testing.assert_close(list(average.state_dict()["weights"].values()), expected)


@for_peers()
@pytest.mark.parametrize(("dtype", "options"), STORAGES)
@pytest.mark.parametrize("how", ["file", "deepcopy", "pickle"])
def test_it_resumes_bit_for_bit(peer, dtype, options, how):
    whole = peer.make(peer.params(dtype=dtype), **options)
    train(whole, 3)
    if how == "file":
        resumed = peer.make(copy.deepcopy(params_of(whole)))
        resumed.load_state_dict(through_a_file(whole.state_dict()))
    else:
        resumed = copy.deepcopy(whole) if how == "deepcopy" else pickle.loads(pickle.dumps(whole))
    for optimizer in (whole, resumed):
        train(optimizer, 3, first=3)
    assert_identical(snapshot(resumed), snapshot(whole))


@for_peers(
    lambda peer: peer.name in ("adafactor", "absolute-momentum", "schedule-free-warm", "prodigy", "muon")
)
def test_stored_state_still_opens(peer):
    """It is from after three steps, and Schedule-Free's from after `eval()` too."""
    file = torch.load(Path(__file__).parents[1] / "fixtures/more-rules-2.pt", weights_only=True)[peer.name]
    optimizer = peer.make([parameter(file["weights"])])
    optimizer.load_state_dict(file["state_dict"])
    if peer.name == "muon":  # Its 8-bit momentum has become bf16.
        ours, stored = (optim.for_stock(one)["state"] for one in (optimizer.state_dict(), file["state_dict"]))
        torch.testing.assert_close(ours, stored, rtol=2**-7, atol=0)
    else:
        assert_identical(optimizer.state_dict()["state"], file["state_dict"]["state"])
    getattr(optimizer, "train", bool)()
    train(optimizer, 2, first=3)
    assert_on_path(params_of(optimizer), [file["two_steps_on"]], [file["weights"]], max(peer.tolerance, 0.01))


@for_peers()
def test_state_of_another_shape_is_refused_and_changes_nothing(peer):
    optimizer, other = peer.make(peer.params()[:1]), peer.make(peer.params()[1:2])
    train(optimizer, 1)
    train(other, 2)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"parameter 0 of group 0: its '.*' has shape"):
        optimizer.load_state_dict(other.state_dict())
    assert_identical(snapshot(optimizer), before)


@for_peers()
@pytest.mark.parametrize(("dtype", "options"), STORAGES[:2])
def test_layouts_threads_and_instruction_sets_change_no_bit(peer, dtype, options, instruction_set):
    def run(params, threads):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            train(optimizer := peer.make(params, **options), 3)
        finally:
            torch.set_num_threads(before)
        return snapshot(optimizer)

    starts = [torch.randn(700, 300).to(dtype), torch.randn(32, 32, 3, 3).to(dtype)]
    in_cpp = peer.name not in ("muon", "normuon", "lamb")  # PyTorch's own sums do depend on those.
    turned = [starts[0].T.contiguous().T, starts[1].contiguous(memory_format=torch.channels_last)]
    actual = run(list(map(parameter, turned if in_cpp else starts)), 3 if in_cpp else 1)
    _core.set_instruction_set("baseline")
    assert_identical(actual, run(list(map(parameter, starts)), 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(91, 89, 3, 3), (49, 1, 3, 3), (271, 263, 1, 1)])
def test_adafactor_matches_pytorch_on_filters_that_span_chunks(shape, dtype, instruction_set):
    ours = parameter(torch.randn(shape, dtype=dtype))
    theirs = parameter(ours.detach().double())
    optimizer, stock = (
        optim.Adafactor([ours]),
        torch.optim.Adafactor([theirs], eps=(torch.finfo(dtype).eps, 1e-3)),
    )
    for _ in range(3):
        ours.grad = torch.randn_like(ours)
        theirs.grad = ours.grad.double()
        optimizer.step()
        stock.step()
    torch.testing.assert_close(ours.double(), theirs, rtol=1e-6, atol=1e-6)
    for key in ("row_var", "col_var"):
        torch.testing.assert_close(
            optimizer.state[ours][key].double(), stock.state[theirs][key], rtol=1e-6, atol=0
        )


@for_peers()
@pytest.mark.parametrize(("dtype", "options"), STORAGES)
def test_a_gpu_keeps_to_the_cpus_path(peer, dtype, options, gpu):
    # By default each device iterates in the dtype that is fast on it.
    alike = {"ns_dtype": "bfloat16"} if peer.name == "muon" else {}
    ours, theirs = (
        peer.make(peer.params(device, dtype)[:2], **options, **alike) for device in ("cuda", "cpu")
    )
    for optimizer in (ours, theirs):
        train(optimizer, 4)
    assert_on_path(
        params_of(ours), params_of(theirs), peer.params()[:2], max(peer.tolerance, 0.02 * len(options))
    )


@for_peers(lambda peer: peer.name in ("adafactor", "schedule-free-warm", "prodigy"))
def test_one_optimizer_may_span_the_cpu_and_a_gpu(peer, gpu):
    spread = [parameter(param, "cuda" if index % 2 else "cpu") for index, param in enumerate(peer.params())]
    alone = peer.params()
    for params in (spread, alone):
        train(peer.make(params, max_grad_norm=5.0), 5)
    assert_on_path(spread, alone, peer.params(), peer.tolerance)


@for_peers()
@pytest.mark.parametrize(("dtype", "options"), STORAGES[:2])
def test_a_captured_step_replays_between_eager_ones(peer, dtype, options, gpu):
    def run(captured):
        model = nn.ParameterList(peer.params("cuda", dtype)[:2])
        lr = torch.tensor(1.0 if peer.name == "prodigy" else 0.01, device="cuda")
        optimizer = peer.make(model.parameters(), lr=lr, max_grad_norm=5.0, **options)
        average = thalweg.SWA(model, optimizer, every=2)
        train(optimizer, 1)
        take_step = optimizer.step
        if captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                optimizer.step()
            take_step = graph.replay
        optimizer.step()
        for factor in (-1, 1, math.nan):
            lr *= 0.9
            model[0].grad *= factor
            take_step()
        saved = optimizer.state_dict()["param_groups"][0]
        return (
            on_cpu(optimizer),
            average.state_dict()["weights"],
            [saved.get(key, 0) for key in ("k", "d", "skipped_steps")],
        )

    assert_identical(run(True), run(False))


@for_peers()
def test_empty_and_zero_tensors_stay_finite(peer, device):
    params = [parameter(torch.zeros(shape), device) for shape in ((0, 5), (5, 0), (4, 3))]
    train(optimizer := peer.make(params), 2, before=lambda params: params[-1].grad.zero_())
    assert not params[-1].any()
    train(optimizer, 2)
    assert params[-1].isfinite().all()
    assert params[-1].any()


@for_peers(lambda peer: peer.name in ("adafactor", "prodigy", "muon", "lamb"))
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_what_cannot_be_served_is_refused_by_name(peer):
    weights = parameter(torch.ones(3, 3))
    with pytest.raises(ValueError, match=r"parameter . of group 0: it is listed twice"):
        train(peer.make([weights, weights]), 1)
    assert (weights == 1).all()
    with pytest.raises(ValueError, match=r"parameter 0 of group 0: .*complex"):
        train(peer.make([parameter(torch.ones(3, 3, dtype=torch.complex64))]), 1)
