"""The integrations on two ranks."""

import pytest

from processes import run_program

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
import torch, lightning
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

for is_sharded in (False, True):
    folder = "fsdp2" if is_sharded else "ddp"
    straight = run(ModelCheckpoint(folder, "{epoch}", save_top_k=-1))
    assert_identical(run(resume=f"{folder}/epoch=0.ckpt"), straight)
    if torch.distributed.get_rank() == 0:
        is_sharded = False
        average_checkpoints([f"{folder}/epoch=1.ckpt"], f"{folder}.ckpt")
        loaded = Sharded.load_from_checkpoint(f"{folder}.ckpt")
        assert_identical(dict(loaded.state_dict()), straight["average"]["weights"])
    torch.distributed.barrier()
"""


@pytest.mark.parametrize(
    ("library", "script"),
    [("transformers", HUGGING_FACE), ("lightning", LIGHTNING)],
    ids=["transformers", "lightning"],
)
def test_an_average_is_saved_and_resumed(library, script, tmp_path):
    pytest.importorskip(library)
    run_program(script, tmp_path, ranks=2)
