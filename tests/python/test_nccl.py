"""Collectives and FSDP2 on the GPU. One rank shows what NCCL refuses."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import thalweg
from forms import assert_identical, parameter, step
from thalweg import optim
from warm_steps import no_waits


@pytest.fixture(autouse=True)
def _nccl(gpu):
    dist.init_process_group(
        "nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0)
    )
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("make", [optim.AdamW, optim.Prodigy])
@pytest.mark.parametrize("where", ["cuda", "cpu"], ids=["on-the-gpu", "offloaded"])
def test_a_rank_joins_the_norm_with_or_without_gradients(make, where):
    optimizer = make([parameter([0.0, 0.0], where)], max_grad_norm=1.0, grad_norm_group=dist.group.WORLD)
    norms = []
    for grad in (None, [3.0, 4.0], None):
        step(optimizer, grad)
        norms.append(optimizer.grad_norm.item())
    assert norms == [0, 5, 0]
    if where == "cuda":
        with no_waits():
            optimizer.step()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 8)).cuda()


def sharded(model, shape=(1,), **options):
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def train(model, optimizer):
    for number in range(3):
        model(torch.full((4, 128), number + 1.0, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return on_cpu(model.state_dict())


def on_cpu(tensors):
    return [getattr(one, "_local_tensor", one).cpu() for one in tensors.values()]


@pytest.mark.parametrize("make", [optim.AdamW, optim.Adafactor, optim.Prodigy])
@pytest.mark.parametrize("shape", [(1,), (1, 1)], ids=["fsdp2", "hsdp"])
def test_fsdp2_gives_the_unsharded_result(make, shape):
    results = []
    for model in (network(), sharded(network(), shape)):
        optimizer = make(model.parameters(), max_grad_norm=0.1, state_bits=8)
        ema = thalweg.EMA(model, optimizer)
        results.append((train(model, optimizer), on_cpu(ema.state_dict()["weights"]), optimizer.grad_norm))
    torch.testing.assert_close(*results)


def test_an_offloaded_average_of_shards_stays_on_the_host():
    model = sharded(network())
    optimizer = optim.AdamW(model.parameters())
    near, far = thalweg.EMA(model, optimizer), thalweg.EMA(model, optimizer, device="cpu")
    train(model, optimizer)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    state = far.state_dict()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert all(one.to_local().is_pinned() for one in state["weights"].values())
    assert_identical(on_cpu(state["weights"]), on_cpu(near.state_dict()["weights"]))
    restored = thalweg.EMA(model)
    restored.load_state_dict(copy.deepcopy(state))
    assert_identical(on_cpu(restored.state_dict()["weights"]), on_cpu(state["weights"]))


@pytest.mark.parametrize("options", [{"max_grad_norm": 0.1}, {}], ids=["clipped", "in-backward"])
def test_fsdp2_may_offload_parameters_and_gradients(options):
    results = []
    for model in (network(), sharded(network(), offload_policy=CPUOffloadPolicy())):
        optimizer = optim.AdamW(model.parameters(), state_bits=8, **options)
        if not options:
            thalweg.step_in_backward(model, optimizer, bucket_bytes=0)
        results.append((train(model, optimizer), optimizer.grad_norm.item()))
    torch.testing.assert_close(*results)
