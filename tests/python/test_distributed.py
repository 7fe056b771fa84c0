"""Several ranks, compared with one unsharded process."""

import contextlib
import copy
import io
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import thalweg
from forms import FORMS, assert_identical, parameter
from thalweg import optim
from thalweg._engine.seed import seed_of


def network(dtype=torch.float32):
    """Its 67 rows shard unevenly, and its last layer's one row leaves some ranks an empty shard."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(150, 67), nn.Tanh(), nn.Linear(67, 1)).to(dtype)


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model


def whole(tensors):
    return {
        name: (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()
        for name, tensor in tensors.items()
    }


def everything(model, optimizer, average=None):
    result = {"weights": whole(dict(model.named_parameters()))}
    saved = optimizer.state_dict()
    result["formats"] = [group.get("thalweg_format", 0) for group in saved["param_groups"]]
    for number, name in enumerate(result["weights"]):
        state = {k: v for k, v in saved["state"].get(number, {}).items() if k != "noise_seed"}
        result[name] = {k: v.short() if v.dtype == torch.int32 else v for k, v in whole(state).items()}
    return result | ({} if average is None else {"average": whole(average.state_dict()["weights"])})


def train(model, optimizer, steps, *, split, first=0):
    """With `split`, each rank takes its share of every batch."""
    for number in range(first, first + steps):
        batch = torch.randn(12, 150, generator=torch.Generator().manual_seed(number))
        batch = batch.chunk(dist.get_world_size())[dist.get_rank()] if split else batch

        def closure(batch=batch):
            optimizer.zero_grad()
            (model(batch.to(next(model.parameters()).dtype)) - 1).square().mean().backward()

        optimizer.step(closure)


def give_gradients(params, seed):
    """The same gradients however the parameters are sharded, with a norm that is exact in any order."""
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        grad = (torch.randn(param.shape, generator=generator) * 8).round().to(param.dtype)
        is_sharded = isinstance(param, DTensor)
        param.grad = distribute_tensor(grad, param.device_mesh, param.placements) if is_sharded else grad


def _ddp(bits, bucket_view):
    model, alone = network(), network()
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=bucket_view)
    torch.manual_seed(dist.get_rank())
    ours, single = (
        optim.AdamW(m.parameters(), eps=1e-3, max_grad_norm=0.5, state_bits=bits) for m in (model, alone)
    )
    ema = thalweg.EMA(wrapped, ours)
    train(wrapped, ours, 4, split=True)
    train(alone, single, 4, split=False)
    torch.testing.assert_close(
        model.state_dict(), alone.state_dict(), rtol=0, atol=1e-6 if bits == 32 else 2e-4
    )
    return everything(model, ours, ema)


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("bucket_view", [False, True])
def test_ddp_replicas_stay_bit_equal(ranks, bits, bucket_view):
    assert_identical(*ranks.run(2, _ddp, bits, bucket_view))


def _fsdp_training():
    for form in FORMS:
        models = sharded(network(torch.float64)), network(torch.float64)
        optimizers = [form.make(model.parameters(), max_grad_norm=0.5) for model in models]
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, optimizer, 3, split=model is models[0])
        torch.testing.assert_close(
            *map(everything, models, optimizers), msg=lambda text, f=form: f"{f.name}: {text}"
        )
        torch.testing.assert_close(*(optimizer.grad_norm for optimizer in optimizers))
        assert all(isinstance(v, DTensor) for e in optimizers[0].state.values() for v in e.values() if v.ndim)


def test_every_form_under_fsdp2(ranks):
    ranks.run(2, _fsdp_training)


def _on_meshes(mesh_shape, all_placements, dtype, bits):
    mesh = init_device_mesh("cpu", mesh_shape)
    starts = [torch.randn(35, 512).to(dtype) for _ in range(len(all_placements) + 1)]
    spread = [
        nn.Parameter(distribute_tensor(s, mesh, p)) for s, p in zip(starts, all_placements, strict=False)
    ]
    models = nn.ParameterList([*spread, parameter(starts[-1])]), nn.ParameterList(map(parameter, starts))
    optimizers = [optim.AdamW(model, max_grad_norm=1.0, state_bits=bits) for model in models]
    averages = [thalweg.SWA(model, optimizer) for model, optimizer in zip(models, optimizers, strict=True)]
    for seed in range(4):
        for model in models:
            give_gradients(model, seed)
        if seed == 2:  # One rank's shard alone is bad.
            models[1][0].grad[0, 0] = math.nan
            models[0][0].grad.to_local()[0, 0] = math.nan if dist.get_rank() == 0 else 0
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective:
            for optimizer in optimizers:
                optimizer.step()
        assert collective.call_count == mesh.ndim or (seed, bits) == (
            0,
            8,
        )  # The first step also agrees on a seed.
        assert_identical(*(optimizer.grad_norm for optimizer in optimizers))
    assert [optimizer.skipped_steps for optimizer in optimizers] == [1, 1]
    return list(map(everything, models, optimizers, averages))


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 32), (torch.bfloat16, 32), (torch.bfloat16, 8)])
def test_row_shards_give_the_unsharded_bits(ranks, dtype, bits):
    for result in ranks.run(2, _on_meshes, (2,), [[Shard(0)], [Replicate()]], dtype, bits):
        assert_identical(*result)


@pytest.mark.parametrize("bits", [32, 8])
def test_a_two_dimensional_mesh(ranks, bits):
    placements = [[Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(1), Replicate()], [Replicate()] * 2]
    for spread, single in ranks.run(4, _on_meshes, (2, 2), placements, torch.float32, bits):
        if bits == 32:
            assert_identical(spread, single)
        else:  # Shards that cut rows draw other rounding noise.
            assert spread["0"].keys() == single["0"].keys()
            torch.testing.assert_close(spread["weights"], single["weights"], rtol=0, atol=3e-4)


def _two_meshes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    places = [(mesh["data"], [Shard(0)]), (mesh["tensor"], [Shard(1)]), (mesh, [Shard(0), Shard(1)])]
    params = [nn.Parameter(distribute_tensor(torch.zeros(5, 4), *place)) for place in places]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = optim.SGD(params, max_grad_norm=1.0)
    optimizer.step()
    return optimizer.grad_norm.item()


def test_parameters_on_different_meshes(ranks):
    assert ranks.run(4, _two_meshes) == [60**0.5] * 4


def _partial_gradient():
    mesh = init_device_mesh("cpu", (2,))
    params = [nn.Parameter(distribute_tensor(torch.zeros(3), mesh, [p])) for p in (Shard(0), Replicate())]
    for param in params:
        param.grad = DTensor.from_local(torch.full((3,), dist.get_rank() + 1.0), mesh, [Partial()])
    optimizer = optim.SGD(params, lr=1, max_grad_norm=math.inf)
    optimizer.step()
    return [param.full_tensor().tolist() for param in params], optimizer.grad_norm.item()


def test_a_partial_gradient_is_reduced_first(ranks):
    assert ranks.run(2, _partial_gradient) == [([[-3] * 3] * 2, 54**0.5)] * 2


def _zero(bits):
    model, alone = network(), network()
    options = {"lr": 0.01, "max_grad_norm": 0.5, "state_bits": bits}

    def make(**more):
        return ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, **options, **more)

    give_gradients(model.parameters(), 0)
    with pytest.raises(RuntimeError, match=r"only part of the model.*grad_norm_group"):
        make().step()
    assert_identical(model.state_dict(), alone.state_dict())

    zero, single = make(grad_norm_group=dist.group.WORLD), optim.AdamW(alone.parameters(), **options)
    averages, noise = (thalweg.SWA(model, zero), thalweg.SWA(alone, single)), [None]
    for seed in range(5):
        for one, optimizer in ((model, zero), (alone, single)):
            give_gradients(one.parameters(), seed)
            one[2].bias.grad *= math.nan if seed == 1 else 1
            with (
                mock.patch("zlib.crc32", return_value=noise[0])
                if optimizer is single
                else contextlib.nullcontext()
            ):
                optimizer.step()
            if optimizer is zero and seed == 0:  # The reference gets the seed of the rank with the matrix.
                noise = [seed_of(zero.optim.param_groups[0])]
                dist.broadcast_object_list(noise)
        if seed == 2:
            zero.consolidate_state_dict(0)
            saved = [io.BytesIO()]
            if dist.get_rank() == 0:
                torch.save(zero.state_dict(), saved[0])
                saved[0].seek(0)
            dist.broadcast_object_list(saved)
            zero.optim.state.clear()
            zero.load_state_dict(torch.load(saved[0], weights_only=True))
    assert_identical(zero.optim.grad_norm, single.grad_norm)
    assert [average.samples for average in averages] == [4, 4]
    assert_identical(model.state_dict(), alone.state_dict())
    assert_identical(*(average.state_dict()["weights"] for average in averages))


@pytest.mark.parametrize("bits", [32, 8])
def test_zero_needs_its_group_named_and_then_matches(ranks, bits):
    ranks.run(2, _zero, bits)


def _stages():
    """Two pipeline stages, each sharded over two ranks."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))
    size = 5 + 2 * mesh["stage"].get_local_rank()
    params = [
        nn.Parameter(distribute_tensor(torch.zeros(size), mesh["data"], [Shard(0)])),
        parameter([0.0, 0.0]),
    ]
    for param in params:
        param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match="only part of the model"):
        optim.SGD(params, max_grad_norm=1.0).step()
    with pytest.raises(ValueError, match="counted twice"):
        optim.SGD(params, max_grad_norm=1.0, grad_norm_group=dist.group.WORLD).step()
    norms = []
    for group in (mesh["stage"].get_group(), "local"):
        optimizer = copy.deepcopy(optim.SGD(params, max_grad_norm=1.0, grad_norm_group=group))
        optimizer.param_groups[0]["params"] = params
        optimizer.step()
        norms.append(optimizer.grad_norm.item())
    return norms


def test_pipeline_stages(ranks):
    assert ranks.run(4, _stages) == [[4, 7**0.5]] * 2 + [[4, 3]] * 2


def _checkpointed(folder, bits, *, save, shard=True):
    """Save after two steps or load there, and return the state then and after two more."""
    model = network(torch.bfloat16)
    model = sharded(model) if shard else model
    optimizer = optim.NAdam(model.parameters(), max_grad_norm=1.0, state_bits=bits)
    average = thalweg.EMA(model, optimizer, decay=0.5)

    def take_steps(*seeds):
        for seed in seeds:
            give_gradients(model.parameters(), seed)
            optimizer.step()

    take_steps(*([0, 1] if save else []))
    before = whole(model.state_dict())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    state["average"] = average.state_dict()
    assert_identical((whole(model.state_dict()), average.samples), (before, 2 * save))
    if save:
        dcp.save(state, checkpoint_id=folder)
    else:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        average.load_state_dict(state["average"])
    then = everything(model, optimizer, average)
    take_steps(2, 3)
    return then, everything(model, optimizer, average)


def _save(folder, bits):
    return _checkpointed(folder, bits, save=True)


def _load(folder, bits):
    return _checkpointed(folder, bits, save=False)


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_from_two_ranks_resumes_on_one_two_or_three(ranks, bits, tmp_path):
    expected = ranks.run(2, _save, tmp_path, bits)[0]
    assert ("exp_avg_codes" in expected[0]["0.weight"]) == (bits == 8)
    assert_identical(ranks.run(2, _load, tmp_path, bits)[1], expected)
    assert_identical(ranks.run(3, _load, tmp_path, bits)[2], expected)
    assert_identical(_checkpointed(tmp_path, bits, save=False, shard=False), expected)


@pytest.mark.parametrize(
    ("name", "dtype"), [("SGD", torch.float32), ("SGD", torch.bfloat16), ("AdamW", torch.bfloat16)]
)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_flattened_checkpoint_resumes(name, dtype, tmp_path):
    options, results = StateDictOptions(flatten_optimizer_state_dict=True), []
    for save in (True, False):
        model = network(dtype)
        optimizer = getattr(optim, name)(model.parameters(), max_grad_norm=1.0)
        for bad in (math.nan, 1) if save else ():
            give_gradients(model.parameters(), 0)
            model[0].bias.grad *= bad
            optimizer.step()
        state = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
        (dcp.save if save else dcp.load)(state, checkpoint_id=tmp_path)
        if not save:
            set_state_dict(
                model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"], options=options
            )
        give_gradients(model.parameters(), 1)
        optimizer.step()
        assert optimizer.skipped_steps == 1
        results.append(everything(model, optimizer))
    assert_identical(*results)


def _fsdp1(dtype, bits, use_orig_params):
    fsdp, results, saved = FullyShardedDataParallel, [], None
    for _ in range(2):
        torch.manual_seed(0)
        layers = nn.Linear(150, 15_001), nn.Tanh(), nn.Linear(15_001, 1)  # Only long shards go 8-bit.
        model = fsdp(
            nn.Sequential(*layers).to(dtype), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        # Offloading from the CPU makes no copy, and FSDP then overwrites one state with the next.
        config = FullOptimStateDictConfig(offload_to_cpu=False)
        fsdp.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, optim_state_dict_config=config)
        optimizer = optim.AdamW(model.parameters(), state_bits=bits)
        if saved is None:
            train(model, optimizer, 2, split=True)
            saved = copy.deepcopy(
                ([p.detach() for p in model.parameters()], fsdp.optim_state_dict(model, optimizer))
            )
            assert saved[1]["state"]["0.weight"]["exp_avg"].shape == (15_001, 150)
        else:
            for param, values in zip(model.parameters(), saved[0], strict=True):
                param.detach().copy_(values)
            optimizer.load_state_dict(fsdp.optim_state_dict_to_load(model, optimizer, saved[1]))
        train(model, optimizer, 2, split=True, first=2)
        assert any("exp_avg_codes" in entry for entry in optimizer.state.values()) == (bits == 8)
        results.append([param.detach().clone() for param in model.parameters()])
    assert_identical(*results)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 8), (torch.bfloat16, 32), (torch.bfloat16, 8)])
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_saves_and_resumes(ranks, dtype, bits, use_orig_params):
    ranks.run(2, _fsdp1, dtype, bits, use_orig_params)


def _in_backward():
    results = []
    for in_backward in (False, True):
        model = sharded(network(torch.bfloat16))
        options = {"max_grad_norm": None if in_backward else math.inf}
        optimizer = optim.AdamW(model.parameters(), state_bits=8, master_weights=False, **options)
        average = thalweg.EMA(model, optimizer, 0.5)
        if in_backward:
            thalweg.step_in_backward(model, optimizer, bucket_bytes=0)
        torch.manual_seed(dist.get_rank())
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 150).bfloat16()).square().mean().backward()
            assert sum(param.grad is not None for param in model.parameters()) == 4
            optimizer.step()
        results.append(
            (whole(model.state_dict()), whole(average.state_dict()["weights"]), optimizer.grad_norm.float())
        )
    assert_identical(*results)

    for change in (
        lambda params: nn.utils.clip_grad_norm_(params, 1.0),
        lambda params: torch._foreach_mul_([param.grad for param in params], 0.5),
    ):
        optimizer.zero_grad()
        model(torch.randn(4, 150).bfloat16()).square().mean().backward()
        with pytest.raises(RuntimeError, match="clip_grad_norm_"):
            change(list(model.parameters()))
    with pytest.raises(RuntimeError, match="second backward"):
        model(torch.randn(4, 150).bfloat16()).square().mean().backward()

    model = network()
    optimizer = optim.SGD(model.parameters())
    thalweg.step_in_backward(model, optimizer)
    wrapped = DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match="under DDP"):
        wrapped(torch.randn(4, 150)).sum().backward()
    with pytest.raises(RuntimeError, match="under DDP"):
        thalweg.step_in_backward(wrapped, optim.SGD(model.parameters()))

    model = network()
    optimizer = optim.SGD(model.parameters())
    thalweg.step_in_backward(model, optimizer)
    model(torch.randn(4, 150)).sum().backward()
    with pytest.raises(RuntimeError, match="all-reduce"):
        dist.all_reduce(model[0].weight.grad)


def test_stepping_in_backward_under_fsdp2_and_not_under_ddp(ranks):
    ranks.run(2, _in_backward)


def _applied_under_fsdp1(use_orig_params):
    def wrapped(module):
        return FullyShardedDataParallel(
            module, device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )

    model, alone = network(), network()
    model[0] = wrapped(model[0])
    inputs, outputs = torch.randn(4, 150), []
    for one in (wrapped(model), alone):
        optimizer = optim.SGD(one.parameters(), lr=0.01)
        average = thalweg.SWA(one, optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            outputs.append(one.train()(inputs))
            outputs[-1].square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                outputs.append(one.eval()(inputs))
                with average.applied():
                    outputs.append(one(inputs))
    torch.testing.assert_close(outputs[:9], outputs[9:])
    assert not torch.allclose(*outputs[-2:])


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_holds_the_average_only_inside_applied(ranks, use_orig_params):
    ranks.run(2, _applied_under_fsdp1, use_orig_params)


def _applied(wrap):
    def with_batch_norm():
        return network().insert(1, nn.BatchNorm1d(67))

    model, alone = with_batch_norm(), with_batch_norm()
    wrapped = sharded(model) if wrap == "fsdp" else DistributedDataParallel(model)
    batches = [torch.randn(size, 150) for size in (4, 6, 8, 12)]
    outputs = []
    for one, own_batches in ((wrapped, batches[dist.get_rank() :: 2]), (alone, batches)):
        optimizer = optim.SGD(one.parameters(), lr=0.01)
        average = thalweg.SWA(one, optimizer)
        for seed in range(3):
            give_gradients(optimizer.param_groups[0]["params"], seed)
            with torch.no_grad():
                one.eval()(batches[0])  # This leaves FSDP's root holding gathered copies.
            optimizer.step()
        before = whole(one.state_dict())
        with torch.no_grad():
            one(batches[0])
            with average.applied():
                thalweg.update_bn(own_batches, one)
                outputs.append(one(batches[0]))
            outputs.append(one(batches[0]))
        assert_identical(whole(one.state_dict()), before)
        assert isinstance(average.state_dict()["weights"]["0.weight"], DTensor) == (one is model)
    torch.testing.assert_close(outputs[:2], outputs[2:])
    assert not torch.allclose(*outputs[:2])


@pytest.mark.parametrize("wrap", ["fsdp", "ddp"])
def test_applied_and_update_bn_across_ranks(ranks, wrap):
    ranks.run(2, _applied, wrap)


def _another_ranks_file(folder):
    model = sharded(network())
    optimizer = optim.Adam(model.parameters())
    average = thalweg.SWA(model, optimizer)
    train(model, optimizer, 1, split=True)
    torch.save([optimizer.state_dict(), average.state_dict()], folder / str(dist.get_rank()))
    dist.barrier()
    own, other = (torch.load(folder / str(rank)) for rank in (dist.get_rank(), 1 - dist.get_rank()))
    for target, right, wrong in zip((optimizer, average), own, other, strict=True):
        target.load_state_dict(right)
        with pytest.raises(ValueError, match=r"torch\.distributed\.checkpoint"):
            target.load_state_dict(wrong)


def test_another_ranks_shard_is_refused(ranks, tmp_path):
    ranks.run(2, _another_ranks_file, tmp_path)
