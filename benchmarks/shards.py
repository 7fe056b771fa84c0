"""The step over FSDP2's shards, on two gloo ranks with one thread each."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import thalweg
from benchmarks.shapes import SHAPES, Shape
from benchmarks.steps import Bench
from benchmarks.tensors import Model
from benchmarks.timing import interleaved, print_table

RANKS = 2


def _sharded(shapes: Sequence[Shape]) -> list[nn.Parameter]:
    model = nn.Module()
    model.add_module("params", Model(shapes, "cpu").params)
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    params = list(model.parameters())
    _backward(params)
    return params


def _backward(params: Sequence[Tensor]) -> None:
    for param in params:
        param.grad = param.detach() * 0.1


def _step_row(bench: Bench, *, clip: bool) -> Sequence[object]:
    params, reference = _sharded(SHAPES["gpt2"]), _sharded(SHAPES["gpt2"])
    ours = thalweg.optim.AdamW(params, max_grad_norm=1.0 if clip else None)
    fused = torch.optim.AdamW(reference, fused=True)

    def theirs() -> None:
        if clip:
            nn.utils.clip_grad_norm_(reference, 1.0, foreach=True)
        fused.step()

    ours.step()
    theirs()
    shards = ([param.to_local() for param in side] for side in (params, reference))  # type: ignore[attr-defined]
    torch.testing.assert_close(*shards, rtol=1e-4, atol=1e-6)
    ms = interleaved(
        {"ours": ours.step, "theirs": theirs},
        rounds=bench.rounds,
        together=True,
        before=lambda name: _backward(params if name == "ours" else reference),
    )
    return ["clip + AdamW" if clip else "AdamW", ms["ours"], ms["theirs"], f"{ms['theirs'] / ms['ours']:.2f}"]


def _host_row(bench: Bench) -> Sequence[object]:
    count = 1000
    layouts: dict[str, Sequence[Tensor]] = {
        "plain": Model([(4,)] * count, "cpu").weights,
        "sharded": _sharded([(4 * RANKS,)] * count),
    }
    steps = {name: thalweg.optim.AdamW(params).step for name, params in layouts.items()}
    ms = interleaved(
        steps, rounds=5 * bench.rounds, together=True, before=lambda name: _backward(layouts[name])
    )
    return [time * 1e3 / count for time in (ms["plain"], ms["sharded"], ms["sharded"] - ms["plain"])]


def _on_rank(rank: int, bench: Bench, store: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), world_size=RANKS, rank=rank)
    rows, host = [_step_row(bench, clip=clip) for clip in (False, True)], _host_row(bench)
    if rank == 0:
        print_table(
            "`gpt2` under FSDP2 on 2 CPU ranks, ms", ["Work", "Thalweg", "PyTorch, fused", "Speed-up"], rows
        )
        print_table("Host cost of AdamW for each tensor, µs", ["Plain", "DTensor", "Added"], [host])
    dist.destroy_process_group()


def shards(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as folder:
        on_cpu = Bench("cpu", bench.shapes, bench.rules, bench.rounds)
        torch.multiprocessing.spawn(_on_rank, (on_cpu, Path(folder, "store")), RANKS)  # type: ignore[attr-defined,no-untyped-call]
