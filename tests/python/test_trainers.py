"""Hugging Face's Trainer, accelerate, Lightning and torch.compile, each run for real.

Each trains with mixed precision, gradient accumulation, a scheduler, clipping, 8-bit state and an average.
"""

import pytest
import torch
from torch import nn

import thalweg
from forms import assert_identical
from peers import for_peers
from thalweg import optim

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

OPTIONS = {"lr": 0.01, "max_grad_norm": 0.5, "state_bits": 8}
STEPS = 6


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, inputs, labels):
        return {"loss": (self.layers(inputs).float().squeeze(1) - labels).square().mean()}


def examples(count=48):
    rows = torch.randn(count, 64, generator=torch.Generator().manual_seed(1))
    return [{"inputs": row, "labels": row[:4].sum()} for row in rows]


def outcome(model, optimizer, ema):
    assert ema.samples == STEPS
    assert any("exp_avg_codes" in entry for entry in optimizer.state.values())
    return model.state_dict(), optimizer.state_dict()["state"], ema.state_dict()["weights"]


def test_hugging_face_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    from examples.trainers import SaveAverage

    def run(folder, resume=None):
        model = Regression()
        optimizer = optim.AdamW(model.parameters(), **OPTIONS)
        ema = thalweg.EMA(model, optimizer, decay=0.9)
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            use_cpu=True,
            bf16=True,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=STEPS,
            warmup_steps=2,
            max_grad_norm=0,
            save_steps=3,
            report_to=[],
            disable_tqdm=True,
        )
        transformers.Trainer(
            model,
            arguments,
            train_dataset=examples(),
            optimizers=(optimizer, None),
            callbacks=[SaveAverage(ema, resume)],
        ).train(resume_from_checkpoint=resume)
        return outcome(model, optimizer, ema)

    straight = run("straight")
    assert_identical(run("resumed", str(tmp_path / "straight/checkpoint-3")), straight)


@for_peers()
def test_other_rules_resume_under_the_trainer(peer, tmp_path):
    transformers = pytest.importorskip("transformers")

    def run(folder, resume=None):
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=70, **sizes)).bfloat16()
        params = optim.muon_groups(model) if peer.name == "muon" else model.parameters()
        optimizer = peer.ours(params, **peer.options, max_grad_norm=0.5, state_bits=8)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(70, (12, 8))]
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            use_cpu=True,
            per_device_train_batch_size=2,
            max_steps=STEPS,
            warmup_steps=2,
            max_grad_norm=0,
            eval_strategy="steps",
            eval_steps=3,
            save_steps=3,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, eval_dataset=rows, optimizers=(optimizer, None)
        )
        trainer.train(resume_from_checkpoint=resume)
        return model.state_dict(), optimizer.state_dict()["state"]

    straight = run("straight")
    assert_identical(run("resumed", str(tmp_path / "straight/checkpoint-3")), straight)


@pytest.fixture
def accelerator_state():
    """accelerate keeps its settings in singletons."""
    state = pytest.importorskip("accelerate").state
    state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


@pytest.mark.usefixtures("accelerator_state")
def test_accelerate(tmp_path):
    import accelerate

    def run(first, last):
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
        model = Regression()
        optimizer = optim.AdamW(model.parameters(), **OPTIONS)
        scheduler = thalweg.SawtoothLR(optimizer, 0.01, 0.001, cycle=4)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        ema = thalweg.EMA(model, optimizer, decay=0.9)
        accelerator.register_for_checkpointing(ema)
        if first:
            accelerator.load_state(tmp_path)
        for batch in torch.utils.data.DataLoader(examples()[4 * first : 4 * last], batch_size=2):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        return model, optimizer, ema

    straight = outcome(*run(0, STEPS))
    run(0, 3)
    assert_identical(outcome(*run(3, STEPS)), straight)


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")
    from examples.trainers import KeepAverage

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regression()

        def training_step(self, batch, _index):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            optimizer = optim.AdamW(self.parameters(), **OPTIONS)
            scheduler = thalweg.SawtoothLR(optimizer, 0.01, 0.001, cycle=4)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def run(epochs, resume=None):
        module, callback = Module(), KeepAverage(decay=0.9)
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision="bf16-mixed",
            accumulate_grad_batches=2,
            max_epochs=epochs,
            callbacks=[callback],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, torch.utils.data.DataLoader(examples(12), batch_size=2), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module, trainer.optimizers[0], callback.average

    straight = outcome(*run(2))
    run(1)
    assert_identical(outcome(*run(2, tmp_path / "1.ckpt")), straight)


@pytest.mark.not_on_the_stand_in("Dynamo does not compile under a dispatch mode")
def test_a_compiled_training_step(device):
    def run(compile_step):
        model = Regression().to(device)
        optimizer = optim.AdamW(model.parameters(), **OPTIONS)
        scheduler = thalweg.SawtoothLR(optimizer, 0.01, 0.001, cycle=4)
        ema = thalweg.EMA(model, optimizer, decay=0.9)

        @compile_step
        def train_step(inputs, labels):
            optimizer.zero_grad()
            model(inputs, labels)["loss"].backward()
            optimizer.step()

        for batch in torch.utils.data.DataLoader(examples(), batch_size=48 // STEPS):
            train_step(batch["inputs"].to(device), batch["labels"].to(device))
            scheduler.step()
        return outcome(model, optimizer, ema)

    compilations = []

    def backend(graph, inputs):
        compilations.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    assert_identical(run(torch.compile(backend=backend)), run(lambda function: function))
    assert len(compilations) == 1  # A changing rate causes no more.
