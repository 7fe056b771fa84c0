"""accelerate, torch.compile and a bare Trainer, each run for real. The integrations have their own files."""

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


@for_peers()
def test_other_rules_resume_under_the_trainer(peer, tmp_path):
    transformers = pytest.importorskip("transformers")

    def run(folder, resume=None):
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=70, **sizes)).bfloat16()
        params = optim.muon_groups(model) if "muon" in peer.name else model.parameters()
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


@pytest.mark.real_gpu("Dynamo does not compile under a dispatch mode")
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
