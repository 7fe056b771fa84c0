"""The integrations on two ranks, under torchrun."""

import subprocess
import sys
from pathlib import Path

import pytest

HUGGING_FACE = """
import os, sys, torch, thalweg
from test_with_transformers import assert_identical, attach, llama, loaded, trainer_of

def run(folder, resume=None):
    model = llama()
    optimizer = thalweg.optim.AdamW(model.parameters(), 0.01)
    trainer = trainer_of(model, optimizer, folder, ddp_backend="gloo", max_grad_norm=0.3)
    attach(trainer, ema := thalweg.EMA(model))
    trainer.train(resume)
    trainer.save_model(f"{folder}/final")
    torch.distributed.barrier()
    assert_identical(loaded(f"{folder}/final").state_dict(), ema.model_state_dict())
    return model.state_dict(), ema.state_dict()

assert_identical(run("straight"), run("resumed", "straight/checkpoint-3"))
"""
LIGHTNING = """
import sys, torch, lightning
from torch.distributed.fsdp import fully_shard
from test_with_lightning import Averaging, ModelCheckpoint, Module, assert_identical, average_checkpoints, fit

class Sharded(Module):
    def configure_model(self):
        self.layers[1] = torch.nn.LayerNorm(64)
        if is_sharded:
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

def run(*callbacks, **options):
    kinds = lightning.pytorch.strategies
    strategy = kinds.ModelParallelStrategy(2, 1) if is_sharded else kinds.DDPStrategy()
    options |= {"strategy": strategy, "devices": 2, "gradient_clip_val": 0.1}
    fit(Sharded(), averaging := Averaging(), *callbacks, **options)
    return averaging.state_dict()

is_sharded = sys.argv[1] == "fsdp2"
straight = run(ModelCheckpoint(".", "{epoch}", save_top_k=-1))
assert_identical(run(resume="epoch=0.ckpt"), straight)
if torch.distributed.get_rank() == 0:
    is_sharded = False
    average_checkpoints(["epoch=1.ckpt"], "whole.ckpt")
    loaded = Sharded.load_from_checkpoint("whole.ckpt")
    assert_identical(dict(loaded.state_dict()), straight["average"]["weights"])
"""


@pytest.mark.parametrize(
    ("library", "script", "way"),
    [
        ("transformers", HUGGING_FACE, "ddp"),
        ("lightning", LIGHTNING, "ddp"),
        ("lightning", LIGHTNING, "fsdp2"),
    ],
    ids=["transformers-ddp", "lightning-ddp", "lightning-fsdp2"],
)
def test_an_average_is_saved_and_resumed(library, script, way, tmp_path, monkeypatch):
    pytest.importorskip(library)
    (tmp_path / "run.py").write_text(script)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    on_loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, *on_loopback, "run.py", way], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
