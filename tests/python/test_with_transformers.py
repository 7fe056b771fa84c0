"""`thalweg.integrations.transformers`, on real Trainers."""

import contextlib
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

import thalweg
from forms import assert_identical
from thalweg import optim
from thalweg.checkpoints import average_checkpoints

transformers = pytest.importorskip("transformers")
from thalweg.integrations.transformers import attach  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
ROWS = [
    {"input_ids": row, "labels": row}
    for row in torch.randint(70, (24, 8), generator=torch.Generator().manual_seed(0))
]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def llama(adapter=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=70, tie_word_embeddings=True, **sizes)
    )
    if not adapter:
        return model
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.1))


def loaded(folder, adapter=False):
    if adapter:
        return pytest.importorskip("peft").PeftModel.from_pretrained(llama(), folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def trainer_of(model, optimizer=None, folder="run", kind=transformers.Trainer, **options):
    usual = {"max_steps": 6, "save_steps": 3, "eval_steps": 3, "eval_strategy": "steps", "logging_steps": 1}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "per_device_train_batch_size": 2}
    arguments = transformers.Seq2SeqTrainingArguments(folder, **usual | quiet | options)
    return kind(model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:4], optimizers=(optimizer, None))


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def loss_of(model):
    rows = torch.stack([row["input_ids"] for row in ROWS[:4]])
    return model.eval()(rows, labels=rows).loss.item()


@pytest.mark.parametrize("adapter", [False, True], ids=["full", "peft"])
@pytest.mark.parametrize("is_ours", [True, False], ids=["ours", "the trainer's own"])
def test_the_average_is_evaluated_saved_and_resumed(adapter, is_ours):
    def run(resume):
        model = llama(adapter)
        optimizer = optim.AdamW(model.parameters(), 0.01, state_bits=8) if is_ours else None
        trainer = trainer_of(
            model, optimizer, learning_rate=0.01, gradient_accumulation_steps=2, warmup_steps=2
        )
        attach(trainer, ema := thalweg.EMA(model, decay=0.9, warmup=False))
        trainer.train(resume_from_checkpoint=resume)
        return (
            trainer,
            ema,
            (model.state_dict(), trainer.optimizer.state_dict()["state"], ema.model_state_dict()),
        )

    trainer, ema, straight = run(None)
    trainer.save_model("final")
    assert ema.samples == 6
    assert loss_of(loaded("run/checkpoint-3/average/model", adapter)) == pytest.approx(
        logged(trainer, "eval_loss")[0]
    )
    assert_identical(loaded("final", adapter).state_dict(), ema.model_state_dict())
    assert_identical(straight[0], straight[2])
    average = loss_of(loaded("final", adapter))
    assert trainer.evaluate({"a": ROWS[:4]})["eval_a_loss"] == pytest.approx(average)
    assert trainer.predict(ROWS[:4]).metrics["test_loss"] == pytest.approx(average)
    assert abs(average - loss_of(loaded("run/checkpoint-6", adapter))) > 1e-4
    shutil.rmtree("run/checkpoint-6")
    assert_identical(run(True)[2], straight)


@pytest.mark.parametrize(("theirs", "own"), [(0.3, None), (0, 0.3), (1, 0.3), (0.3, 1), (0, None)])
def test_clipping_and_the_logged_norm_come_from_our_step(theirs, own, monkeypatch):
    stock = trainer_of(
        model := llama(),
        torch.optim.SGD(model.parameters(), 0.5),
        max_grad_norm=min(filter(None, (theirs, own)), default=0),
    )
    stock.train()
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", None)
    trainer = trainer_of(
        model := llama(),
        optim.SGD(model.parameters(), 0.5, max_grad_norm=own),
        max_grad_norm=theirs,
        kind=transformers.Seq2SeqTrainer,
    )
    attach(trainer)
    trainer.train()
    assert min(logged(stock, "grad_norm")) > 0.3
    assert logged(trainer, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=1e-3)
    torch.testing.assert_close(model.state_dict(), stock.model.state_dict(), atol=1e-4, rtol=0)


def test_stepping_in_backward_matches_or_is_refused():
    def run(in_backward, **options):
        trainer = trainer_of(model := llama(), optimizer := optim.AdamW(model.parameters()), **options)
        if in_backward:
            thalweg.step_in_backward(model, optimizer)
        attach(trainer, ema := thalweg.EMA(model))
        trainer.train()
        return ema.model_state_dict(), logged(trainer, "grad_norm")

    (weights, norms), (expected, expected_norms) = run(True, max_grad_norm=0), run(False, max_grad_norm=0)
    assert_identical(weights, expected)
    assert norms == pytest.approx(expected_norms)
    with pytest.raises(RuntimeError, match=r"pass max_grad_norm=0; or with .*gradient_accumulation_steps=1"):
        run(True, gradient_accumulation_steps=2)
    trainer = trainer_of(model := llama(), optimizer := optim.AdamW(model.parameters()), max_grad_norm=0)
    thalweg.step_in_backward(model, optimizer)
    with pytest.raises(RuntimeError, match=r"attach\(trainer\)"):
        trainer.train()


@pytest.mark.parametrize("schedule_free", [False, True])
def test_the_best_model_is_the_best_average(schedule_free):
    model = llama()
    optimizer = (optim.AdamWScheduleFree if schedule_free else optim.AdamW)(model.parameters(), 0.01)
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trainer_of(model, optimizer, max_steps=7, save_total_limit=1, **best)
    attach(trainer, *([] if schedule_free else [thalweg.EMA(model, optimizer)]))
    trainer.train()
    trainer.save_model("final")
    assert trainer.state.best_global_step == 3
    assert loss_of(loaded("final")) == pytest.approx(trainer.state.best_metric)


class Interrupts(transformers.TrainerCallback):
    def on_step_end(self, args, state, *_, **__):
        if state.global_step == 4:
            raise KeyboardInterrupt


@pytest.mark.parametrize("interrupted", [False, True])
def test_after_training_the_model_holds_the_average_and_a_save_saves_the_model(interrupted):
    attach(trainer := trainer_of(model := llama(), learning_rate=0.01), ema := thalweg.EMA(model))
    if interrupted:
        trainer.add_callback(Interrupts)
    with contextlib.suppress(KeyboardInterrupt):
        trainer.train()
    assert ema.samples == (4 if interrupted else 6)
    assert_identical(model.state_dict(), ema.model_state_dict())
    model.lm_head.weight.data[33] = 7
    trainer.save_model("final")
    assert_identical(loaded("final").state_dict(), model.state_dict())
    model.load_state_dict(llama().state_dict())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss_of(llama()))


def test_each_train_starts_a_new_average_but_for_one_that_was_given():
    model = llama()
    (ema := thalweg.SWA(model)).start_from(model.state_dict(), samples=10)
    results = []
    for _ in range(3):
        model.load_state_dict(llama().state_dict())
        attach(trainer := trainer_of(model, max_steps=2, learning_rate=0.01, eval_strategy="no"), ema)
        trainer.train()
        results.append((ema.samples, ema.model_state_dict()))
    assert [samples for samples, _ in results] == [12, 2, 2]
    assert_identical(*results[1:])


def test_an_optimizer_that_a_callback_puts_in_clips_and_is_followed():
    class Replaces(transformers.TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            if state.global_step == 2:
                trainer.optimizer = optim.SGD(model.parameters())

    attach(trainer := trainer_of(model := llama(), max_steps=4, max_grad_norm=0.3), ema := thalweg.EMA(model))
    trainer.add_callback(Replaces)
    trainer.train()
    assert (ema.samples, trainer.optimizer.param_groups[0]["max_grad_norm"]) == (4, 0.3)


def test_schedule_free_ends_with_its_average_and_takes_no_other():
    trainer = trainer_of(model := llama(), optimizer := optim.AdamWScheduleFree(model.parameters()))
    attach(trainer)
    trainer.train()
    assert not optimizer.param_groups[0]["train_mode"]
    assert_identical(loaded("run/checkpoint-6/average/model").state_dict(), model.state_dict())
    pytest.importorskip("schedulefree")
    attach(trainer := trainer_of(model := llama(), optim="schedule_free_adamw"), thalweg.EMA(model))
    with pytest.raises(ValueError, match="keeps an average of its own"):
        trainer.train()


def test_a_checkpoint_with_no_average_is_refused_unless_asked_for():
    trainer_of(llama(), max_steps=3).train()

    def resume(**options):
        attach(trainer := trainer_of(model := llama(), folder="later"), ema := thalweg.EMA(model), **options)
        trainer.train("run/checkpoint-3")
        return ema.samples

    with pytest.raises(ValueError, match="holds no average to resume"):
        resume()
    assert resume(start_on_resume=True) == 3
    weights = {name: param.detach() for name, param in llama().named_parameters()}
    options = {"thalweg_format": 1, "decay": 0.9, "start": 0, "every": 1, "schedule_position": -1}
    counts = torch.full((2,), 3, dtype=torch.float64)  # As the callback of release 0.1.0 saved it.
    dcp.save(options | {"counts": counts, "weights": weights}, checkpoint_id="run/checkpoint-3/average")
    assert resume() == 6


@pytest.mark.parametrize("adapter", [False, True], ids=["full", "peft"])
def test_snapshots_of_two_averages_give_a_third(adapter):
    trainer = trainer_of(
        model := llama(adapter), max_steps=8, save_steps=1, eval_strategy="no", learning_rate=0.01
    )
    attach(trainer, *(averages := [thalweg.EMA(model, sigma_rel=width) for width in (0.05, 0.2, 0.1)]))
    trainer.train()
    snapshots = [f"run/checkpoint-{step}/{name}" for step in range(1, 9) for name in ("average", "average-2")]
    average_checkpoints(snapshots, "out.pt", sigma_rel=0.1)
    torch.testing.assert_close(torch.load("out.pt"), averages[2].state_dict()["weights"], atol=3e-4, rtol=0)


def test_importing_thalweg_imports_no_trainer():
    code = (
        "import sys, thalweg, thalweg.integrations; print({'transformers', 'lightning'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
