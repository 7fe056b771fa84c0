"""`attach(trainer, optimizer=...)` under the Trainer and TRL, beside their own optimizers."""

import copy

import pytest
import torch

from thalweg import optim

transformers = pytest.importorskip("transformers")
trl = pytest.importorskip("trl")

from thalweg.integrations.transformers import attach  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS = ["<pad>", "<end>", *"abcdefgh"]
ROWS = {
    "SFT": {"text": ["a b c d", "e f g h"] * 2},
    "DPO": {"prompt": ["a b ", "c d "] * 2, "chosen": ["e f", "g"] * 2, "rejected": ["h", "a a"] * 2},
    "GRPO": {"prompt": ["a b", "c d"] * 2},
}


def make(method, folder, *, with_peft=False, optimizer=None, **settings):
    import datasets
    import peft
    import tokenizers

    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>"
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=10, bos_token_id=None, eos_token_id=1, **sizes)
    )
    settings = {
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "weight_decay": 0.5,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-5,
        "max_grad_norm": 0.1,
        "bf16": False,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "disable_tqdm": True,
        "logging_steps": 1,
        "save_strategy": "no",
    } | settings
    more = {"ref_model": copy.deepcopy(model)} if method == "DPO" and not with_peft else {}
    if method == "GRPO":
        settings |= {"num_generations": 2, "max_completion_length": 4}
        more["reward_funcs"] = lambda completions, **_: [float(sum(map(ord, text))) for text in completions]
    return getattr(trl, f"{method}Trainer")(
        model,
        args=getattr(trl, f"{method}Config")(str(folder), **settings),
        train_dataset=datasets.Dataset.from_dict(ROWS[method]),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig() if with_peft else None,
        optimizers=(optimizer and optimizer(model.parameters()), None),
        **more,
    )


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("SFT", {"with_peft": True}),
        ("DPO", {"with_peft": True}),
        ("GRPO", {}),
        ("SFT", {"optim": "sgd", "optim_args": "momentum=0.9, nesterov=True"}),
        ("SFT", {"optim": "adafactor"}),
        ("SFT", {"optim": "paged_adamw_32bit"}),
    ],
)
def test_auto_gives_the_stock_run(method, settings, tmp_path):
    states = []
    for is_ours in (False, True):
        trainer = make(method, tmp_path, **settings)
        start = copy.deepcopy(trainer.model.state_dict())
        if is_ours:
            attach(trainer, optimizer="auto")
        trainer.train()
        states.append(trainer.model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=2e-5)
    assert max((start[name] - states[1][name]).abs().max() for name in start) > 1e-3
    assert trainer.state.log_history[0]["skipped_steps"] == 0


@pytest.mark.parametrize("name", ["adamw_8bit", "adamw_torch_8bit"])
def test_an_8_bit_run_of_another_library_resumes(name, tmp_path):
    theirs = make("SFT", tmp_path, optim=name, save_strategy="steps", save_steps=2)
    with torch.compiler.set_stance("force_eager"):
        theirs.train()
    ours = make("SFT", tmp_path, optim=name)
    attach(ours, optimizer="auto")
    ours.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert isinstance(ours.optimizer.optimizer, optim.AdamW8bit)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=1e-3)


def test_muon_gets_its_groups_and_the_runs_rate(tmp_path):
    trainer = make("SFT", tmp_path)
    attach(trainer, optimizer=optim.Muon, state_bits=8, exclude="*.q_proj.*")
    trainer.train()
    groups = [
        (one["use_muon"], len(one["params"]), one["initial_lr"], one["weight_decay"])
        for one in trainer.optimizer.param_groups
    ]
    assert groups == [(True, 6, 0.01, 0.5), (False, 3, 0.01, 0.5), (False, 3, 0.01, 0)]


def test_what_would_train_otherwise_or_not_at_all_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no optimizer for optim='lomo'"):
        attach(make("SFT", tmp_path, optim="lomo"), optimizer="auto")
    trainer = make("SFT", tmp_path, with_peft=True, optimizer=optim.AdamW)
    with pytest.raises(ValueError, match="given an optimizer already"):
        attach(trainer, optimizer="auto")
    attach(trainer)
    with pytest.raises(ValueError, match="none of the model's trainable parameters"):
        trainer.train()
