"""Rules that need whole tensors or sums over all of them, on several ranks beside one process."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import thalweg
from forms import assert_identical, parameter
from peers import PEERS, assert_on_path, for_peers
from test_distributed import give_gradients, network, sharded, train, whole
from thalweg import optim

BY_NAME = {peer.name: peer for peer in PEERS}


def make(name, model, **options):
    if "muon" in name:
        return BY_NAME[name].ours(optim.muon_groups(model), lr=0.02, ns_dtype="float32", **options)
    return BY_NAME[name].make(model.parameters(), **options)


def weights_of(model):
    return list(whole(dict(model.named_parameters())).values())


def _fsdp_training(name):
    models = sharded(network()), network()
    for model in models:
        train(model, make(name, model, max_grad_norm=0.5), 5, split=model is models[0])
    assert_on_path(*map(weights_of, (*models, network())), 2e-3)


@for_peers()
def test_under_fsdp2(ranks, peer):
    ranks.run(2, _fsdp_training, peer.name)


def _on_meshes(name, mesh_shape, cases):
    mesh = init_device_mesh("cpu", mesh_shape)
    starts = [torch.randn(shape) / 10 for shape, _ in cases]
    spread = [
        nn.Parameter(distribute_tensor(start.clone(), mesh, cut))
        for start, (_, cut) in zip(starts, cases, strict=True)
    ]
    runs = spread, list(map(parameter, starts))
    for params in runs:
        optimizer = BY_NAME[name].make(
            params, **({"stacked": True, "ns_dtype": "float32"} if "muon" in name else {})
        )
        for seed in (0, 0, 1, 0):
            give_gradients(params, seed)
            optimizer.step()
    assert_on_path(whole(dict(enumerate(spread))).values(), runs[1], starts, 2e-3)


@for_peers()
def test_on_any_placement(ranks, peer):
    rows, columns = [Shard(0)], [Shard(1)]
    cases = [((601, 20), rows)] * 3 + [((35, 51), columns), ((1, 9), rows), ((8, 6), [Replicate()])]
    ranks.run(2, _on_meshes, peer.name, (2,), cases + [((3, 7, 10), [Shard(dim)]) for dim in range(3)])
    cases = [((35, 51), cut) for cut in ([Replicate(), Shard(0)], [Shard(0), Shard(1)], [Shard(0), Shard(0)])]
    ranks.run(4, _on_meshes, peer.name, (2, 2), cases)


def _checkpoint(name, folder, saves):
    model = sharded(network(torch.bfloat16))
    optimizer = make(name, model, state_bits=8)

    def go_on(seeds):
        for seed in seeds:
            give_gradients(model.parameters(), seed)
            optimizer.step()

    go_on((0, 0, 1) if saves else ())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if saves:
        dcp.save(state, checkpoint_id=folder)
    else:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    go_on((0, 2))
    return [weight.float().tolist() for weight in weights_of(model)]


@for_peers()
@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_resumes_and_reshards(ranks, peer, tmp_path):
    expected, *_ = ranks.run(2, _checkpoint, peer.name, tmp_path, True)
    assert ranks.run(2, _checkpoint, peer.name, tmp_path, False)[0] == expected
    resharded = ranks.run(4, _checkpoint, peer.name, tmp_path, False)[0]
    torch.testing.assert_close(
        *([torch.tensor(one) for one in run] for run in (resharded, expected)), rtol=2**-7, atol=1e-5
    )


def _in_backward(name):
    results = []
    for early in (False, True):
        model = sharded(network())
        optimizer = make(name, model)
        if early:
            thalweg.step_in_backward(model, optimizer, bucket_bytes=0)
        train(model, optimizer, 3, split=True)
        results.append(weights_of(model))
    assert_identical(*results)


@for_peers(lambda peer: peer.name in ("adafactor", "schedule-free-warm", "muon", "lamb", "elementwise"))
def test_in_backward_under_fsdp2(ranks, peer):
    ranks.run(2, _in_backward, peer.name)


def _evaluating():
    results = []
    for pauses in (False, True):
        model = sharded(network())
        optimizer = optim.AdamWScheduleFree(model.parameters(), lr=0.1)
        train(model, optimizer, 3, split=True)
        if pauses:
            optimizer.eval()
            with torch.no_grad():
                model(torch.ones(1, 150))  # The root keeps what it has gathered.
            optimizer.train()
        train(model, optimizer, 2, split=True, first=3)
        results.append(weights_of(model))
    assert_identical(*results)


def test_schedule_free_evaluates_under_fsdp2(ranks):
    ranks.run(2, _evaluating)


def _prodigy_under_zero():
    model, alone = network(), network()
    unsaid = ZeroRedundancyOptimizer(model.parameters(), optim.Prodigy)
    give_gradients(model.parameters(), 0)
    with pytest.raises(RuntimeError, match=r"Prodigy: .* pass grad_norm_group"):
        unsaid.step()
    optimizers = (
        ZeroRedundancyOptimizer(model.parameters(), optim.Prodigy, grad_norm_group=dist.group.WORLD, d0=1e-4),
        optim.Prodigy(alone.parameters(), d0=1e-4),
    )
    for own, optimizer in zip((model, alone), optimizers, strict=True):
        for _ in range(6):
            give_gradients(own.parameters(), 0)
            optimizer.step()
    assert math.isclose(*(optimizer.param_groups[0]["d"] for optimizer in optimizers), rel_tol=1e-4)
    assert_on_path(*map(weights_of, (model, alone, network())), 1e-3)


def test_prodigy_under_zero(ranks):
    ranks.run(2, _prodigy_under_zero)


def _in_backward_with_uneven_shards():
    results = []
    for early in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(3)))
        for layer in (*model, model):
            fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
        optimizer = optim.Adafactor(model.parameters())
        if early:
            thalweg.step_in_backward(model, optimizer, bucket_bytes=60)  # One shard has 60, and one 40.
        model(torch.ones(5)).sum().backward()
        optimizer.step()
        results.append(weights_of(model))
    assert_identical(*results)


def test_ranks_agree_on_the_buckets(ranks):
    ranks.run(2, _in_backward_with_uneven_shards)


def _with_8_bit_gradients():
    results = []
    for bits in (8, 32):
        model = sharded(network())
        optimizer = optim.SGD(model.parameters(), lr=0.1, grad_bits=bits)
        for number in range(3):
            for micro in range(3):
                model(
                    torch.randn(4, 150, generator=torch.Generator().manual_seed(3 * number + micro))
                ).square().mean().backward()
            assert (type(model[0].weight.grad.to_local()) is torch.Tensor) == (bits == 32)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        results.append(weights_of(model))
    assert_on_path(*results, weights_of(network()), 0.1)

    model = nn.parallel.DistributedDataParallel(network())
    optimizer = optim.SGD(model.parameters(), grad_bits=8)
    with pytest.raises(RuntimeError, match="save nothing under DDP"):
        model(torch.randn(4, 150)).sum().backward()


def test_8_bit_gradients_under_fsdp2_and_not_under_ddp(ranks):
    ranks.run(2, _with_8_bit_gradients)


def _recorded(name):
    results = []
    for model in (sharded(network()), network()):
        optimizer = make(name, model)
        with optimizer.record(model) as stats:
            train(model, optimizer, 1, split=not results)
        results.append([stats.grad_norms, stats.update_norms, stats.weight_norms])
    torch.testing.assert_close(*results, rtol=1e-3, atol=0)


@for_peers(lambda peer: peer.name in ("adafactor", "muon"))
def test_a_record_covers_all_shards(ranks, peer):
    ranks.run(2, _recorded, peer.name)
