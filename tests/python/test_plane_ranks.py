"""A grid split between two gloo ranks. pytest runs this file again as each rank's script."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from processes import run_program, torchrun
from thalweg import Plane, Surface
from thalweg._engine import ranks as meetings
from thalweg.plane import _sweep

DATA = torch.randn(24, 4, generator=torch.Generator().manual_seed(1))


def build_model():
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.BatchNorm1d(6), nn.Linear(6, 1))
    model[2].running_mean.normal_()  # Statistics that all anchors share would count as frozen.
    return model


def measure(model):
    return model(DATA).square().mean()


def bn_loader():
    return torch.utils.data.DataLoader(DATA, 8, shuffle=True)


def test_ranks_share_a_grid(tmp_path):
    program = "import pathlib, test_plane_ranks; test_plane_ranks.on_each_rank(pathlib.Path())"
    assert run_program(program, tmp_path, ranks=2).count("passed") == 2


def test_the_command_splits_and_one_rank_writes(tmp_path):
    paths = [tmp_path / f"{name}.pt" for name in "abc"]
    for path in paths:
        torch.save(build_model().state_dict(), path)
    out = tmp_path / "out.json"
    printed = torchrun("-m", "thalweg", "plane", *paths, "--eval", __file__, "--grid", 3, "-o", out)
    assert printed.count("a: loss") == 1
    assert sorted(tmp_path.iterdir()) == [*paths, out]
    alone = Plane(*paths).evaluate(build_model(), measure, 3, bn_loader=bn_loader())
    assert Surface.load(out).values["loss"] == pytest.approx(alone.values["loss"], rel=1e-6)


def on_each_rank(folder):
    dist.init_process_group("gloo")
    rank, calls = dist.get_rank(), []
    torch.manual_seed(0)
    plane = Plane(build_model(), build_model(), build_model())
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(build_model())

    def evaluate(function=measure, **options):
        return plane.evaluate(model, function, 5, **{"bn_loader": bn_loader()} | options).values["loss"]

    def counted(model):
        calls.append(None)
        return measure(model)

    def failing(model):
        return 1 / 0 if rank == 1 and len(calls) == 8 else counted(model)

    def reducing(model):
        dist.all_reduce(value := measure(model))
        return value / 2

    alone = evaluate(split=False)
    assert np.array_equal(evaluate(counted), alone)
    assert len(calls) == (17 if rank == 0 else 16)  # Of 31 points.

    calls.clear()
    journal = folder / f"progress-{rank}"
    with pytest.raises(ZeroDivisionError if rank == 1 else RuntimeError, match="division by zero"):
        evaluate(failing, resume=journal)
    calls.clear()
    assert np.array_equal(evaluate(counted, resume=journal), alone)
    assert len(calls) - 10 in (1, 2, 3)  # The rest, and again the last, lowest and highest of those recorded.
    assert journal.exists() == (rank == 0)

    with pytest.raises(ValueError, match="different batch-norm batches"):
        evaluate(bn_loader=[DATA[rank::2]])
    with pytest.raises(ValueError, match="each needs all of the data"):
        evaluate(lambda model: model(DATA[rank::2]).square().mean())
    with pytest.raises(ValueError, match="must not reduce across ranks"):
        evaluate(reducing)

    synced = nn.SyncBatchNorm.convert_sync_batchnorm(build_model())
    assert np.array_equal(plane.evaluate(synced, measure, 5, bn_loader=bn_loader()).values["loss"], alone)
    assert "forward" not in vars(synced[2])

    if rank == 1:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(meetings, "WARN_AFTER_SECONDS", 0.05)
            patch.setattr(_sweep, "PATIENCE_SECONDS", 0.5)
            with pytest.warns(match=r"ranks \[0\]"), pytest.raises(TimeoutError, match="split=False"):
                evaluate()
    dist.barrier()
    assert np.array_equal(evaluate(), alone)
    print("passed")
