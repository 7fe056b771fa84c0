"""Folders that transformers, peft, diffusers and sentence-transformers write, and what those then load."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import thalweg
from thalweg.checkpoints import CheckpointError, average_checkpoints

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 9,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "d"]
IDS = torch.tensor([[2, 5, 7, 3]])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bert(kind="BertModel", **settings):
    return getattr(transformers, kind)(transformers.BertConfig(intermediate_size=8, **SMALL, **settings))


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL)).eval()


def tokenizer(words=WORDS):
    return transformers.BertTokenizerFast(vocab={word: row for row, word in enumerate(words)})


def assert_mean(result, *models):
    states = [dict(model.named_parameters()) for model in models]
    for name, param in result.named_parameters():
        torch.testing.assert_close(
            param, torch.stack([state[name] for state in states]).mean(0).to(param.dtype)
        )


def rewrite(folder, rename, **more):
    """As an older release of transformers saved it."""
    file = f"{folder}/model.safetensors"
    save_file(
        {rename(name): tensor.clone() for name, tensor in load_file(file).items()} | more,
        file,
        {"format": "pt"},
    )


@pytest.mark.parametrize("order", [["base", "tuned"], ["tuned", "base"]])
def test_a_published_gpt2_and_its_fine_tune(order):
    base, tuned = gpt2(), gpt2()
    base.save_pretrained("base")
    tuned.save_pretrained("tuned")
    rewrite(
        "base", lambda name: name.removeprefix("transformer."), **{"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    )
    summary = average_checkpoints(order, "out")
    assert_mean(transformers.AutoModelForCausalLM.from_pretrained("out"), base, tuned)
    assert [name.endswith("h.0.attn.bias") for name in summary.left_out + summary.partial] == [True]
    ends = thalweg.Line(*order).evaluate(gpt2(), lambda model: model(IDS).logits.sum(), 2).values["loss"]
    assert sorted(ends) == pytest.approx(sorted(model(IDS).logits.sum().item() for model in (base, tuned)))


def test_a_published_bert_and_two_classifiers():
    base, tuned = bert("BertForPreTraining"), [bert("BertForSequenceClassification") for _ in range(2)]
    for model, name in zip([base, *tuned], ["base", "a", "b"], strict=True):
        model.save_pretrained(name)
    rewrite(
        "base",
        lambda name: name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ),
    )
    summary = average_checkpoints(["base", "a", "b"], "out")
    result = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    assert_mean(result.bert, base.bert, *(model.bert for model in tuned))
    assert_mean(result.classifier, *(model.classifier for model in tuned))
    assert {name.partition(".")[0] for name in summary.left_out} == {"cls"}
    assert summary.partial == ("classifier.bias", "classifier.weight")
    average_checkpoints(["base", "a"], "only base", weights=[1, 0])
    assert torch.equal(
        load_file("only base/model.safetensors")["classifier.weight"], tuned[0].classifier.weight
    )


def test_a_published_bert_keeps_one_of_its_two_heads():
    base, tuned = bert("BertForPreTraining"), bert("BertForMaskedLM")
    base.save_pretrained("base")
    tuned.save_pretrained("tuned")
    average_checkpoints(["base", "tuned"], "out")
    assert_mean(transformers.AutoModelForMaskedLM.from_pretrained("out"), base, tuned)


def test_a_missing_layer_is_not_taken_for_a_head():
    for name in "ab":
        bert().save_pretrained(name)
    rewrite("a", lambda name: name.replace("layer.0.output.dense", "layer.1.output.dense"))
    with pytest.raises(CheckpointError, match="lacks tensor"):
        average_checkpoints(["a", "b"], "out")


@pytest.mark.parametrize(
    ("settings", "words", "difference"),
    [
        ({"hidden_act": "relu"}, WORDS, "hidden_act is 'gelu' and 'relu'"),
        ({"id2label": {0: "good", 1: "bad"}}, WORDS, "id2label.0 is 'bad' and 'good'"),
        ({}, [*WORDS[:7], "d", "c"], "token 7 is 'c' and 'd'"),
        ({"hidden_dropout_prob": 0.3, "use_cache": False}, WORDS, None),
    ],
)
def test_rows_must_mean_the_same(settings, words, difference):
    bert(id2label={0: "bad", 1: "good"}).save_pretrained("a")
    bert(**settings).save_pretrained("b")
    tokenizer().save_pretrained("a")
    tokenizer(words).save_pretrained("b")
    if difference is None:
        assert average_checkpoints(["a", "b"], "out").averaged
        return
    bert(hidden_act=settings.get("hidden_act", "gelu")).save_pretrained("base")
    with pytest.raises(CheckpointError, match="not of one model"):
        average_checkpoints(["base", "a", "b"], "out")
    for action in (lambda: average_checkpoints(["a", "b"], "out"), lambda: thalweg.Line("a", "b")):
        with pytest.raises(CheckpointError, match=difference):
            action()
    assert average_checkpoints(["a/model.safetensors", "b/model.safetensors"], "out.safetensors").averaged


def edit(file, *dropped, **changes):
    config = json.loads(Path(file).read_text())
    Path(file).write_text(json.dumps({key: config[key] for key in config if key not in dropped} | changes))


@pytest.mark.parametrize("theta", [10_000, 500_000])
def test_settings_are_compared_as_transformers_loads_them(theta):
    for name in "ab":
        transformers.LlamaModel(transformers.LlamaConfig(intermediate_size=8, **SMALL)).save_pretrained(name)
    edit("a/config.json", "rope_parameters", "hidden_act", rope_theta=theta)
    if theta == 10_000:
        assert average_checkpoints(["a", "b"], "out").averaged
        edit("b/config.json", hidden_act="relu")
    with pytest.raises(
        CheckpointError, match="hidden_act is 'silu'" if theta == 10_000 else "rope_theta is 500000"
    ):
        average_checkpoints(["a", "b"], "refused")


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("Llama", {"is_causal": False}),
        ("Roberta", {"pad_token_id": 2}),
        ("Qwen3Moe", {"norm_topk_prob": True}),
    ],
)
def test_settings_that_look_harmless_and_are_not(kind, setting):
    for name in "ab":
        bert().save_pretrained(name)
        getattr(transformers, f"{kind}Config")().save_pretrained(name)
    edit("b/config.json", **setting)
    with pytest.raises(CheckpointError, match=next(iter(setting))):
        average_checkpoints(["a", "b"], "out")


def test_a_setting_that_no_library_can_fill_in_is_refused():
    for name in "ab":
        bert().save_pretrained(name)
        edit(f"{name}/config.json", model_type="own", **{"a": {"window": 4}, "b": {}}[name])
    with pytest.raises(CheckpointError, match="window is 4 and None, and transformers cannot load them"):
        average_checkpoints(["a", "b"], "out")


def test_what_loading_rewrites_or_adds_is_no_difference():
    sizes = {"conv_dim": [4], "conv_kernel": [2], "conv_stride": [2], "num_conv_pos_embedding_groups": 2}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes, **SMALL)).save_pretrained("b")
    transformers.Wav2Vec2Model(
        transformers.Wav2Vec2Config(**sizes, **SMALL, mask_time_prob=0.0)
    ).save_pretrained("a")
    rewrite("a", lambda name: name.replace("parametrizations.weight.original0", "weight_g"))
    assert average_checkpoints(["a", "b"], "out").partial == ("masked_spec_embed",)

    config = transformers.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=9, tie_word_embeddings=False)
    for name in "cd":
        transformers.T5ForConditionalGeneration(config).save_pretrained(name)
    edit("c/config.json", "scale_decoder_outputs", tie_word_embeddings=False)
    assert average_checkpoints(["c", "d"], "t5").averaged


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_a_tied_head_that_one_file_stores_as_a_copy(kind, order):
    models = [gpt2() if kind == "gpt2" else bert("BertForMaskedLM") for _ in range(2)]
    for model, name in zip(models, "ab", strict=True):
        model.save_pretrained(name)
    rewrite("a", str, **{name: tensor.clone() for name, tensor in models[0].state_dict().items()})
    average_checkpoints(list(order), "out")
    assert_mean(type(models[0]).from_pretrained("out"), *models)


def test_a_pipelines_scheduler_must_mean_the_same():
    diffusers = pytest.importorskip("diffusers")
    for name, kind in (("a", diffusers.DDPMScheduler), ("b", diffusers.DDIMScheduler)):
        diffusers.DDPMPipeline(unet(), kind()).save_pretrained(name)
    edit("a/scheduler/scheduler_config.json", "prediction_type")
    assert average_checkpoints(["a", "b"], "out").averaged
    edit("b/scheduler/scheduler_config.json", prediction_type="v_prediction")
    with pytest.raises(CheckpointError, match="prediction_type is 'epsilon' and 'v_prediction'"):
        average_checkpoints(["a", "b"], "refused")


def test_dtype_reaches_the_configuration():
    models = [gpt2().bfloat16() for _ in range(2)]
    for model, name in zip(models, "ab", strict=True):
        model.save_pretrained(name)
    average_checkpoints(["a", "b"], "out", dtype=torch.float32)
    result = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert result.dtype == torch.float32
    assert_mean(result, *(model.float() for model in models))


def unet():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=4, **blocks)


@pytest.mark.parametrize("make", [gpt2, unet])
@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_folder_saved_whole_and_again_in_shards(make, variant):
    make().save_pretrained("a", variant=variant)
    model = make()
    model.save_pretrained("a", variant=variant, max_shard_size="4KB")
    model.save_pretrained("b", variant=variant, max_shard_size="4KB")
    average_checkpoints(["a", "b"], "out", weights=[1, 1])
    result, *inputs = (type(model).from_pretrained(name, variant=variant) for name in ("out", "a", "b"))
    assert_mean(result, *inputs)


def test_a_diffusers_pipeline_with_a_variant():
    diffusers = pytest.importorskip("diffusers")
    for name in "ab":
        pipeline = diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler())
        pipeline.save_pretrained(name)
        diffusers.DDPMPipeline(unet().half(), pipeline.scheduler).save_pretrained(name, variant="fp16")
    average_checkpoints(["a", "b"], "out")
    average_checkpoints(["a", "b"], "out", force=True)
    for variant in (None, "fp16"):
        result, *inputs = (
            diffusers.DDPMPipeline.from_pretrained(name, variant=variant).unet for name in ("out", "a", "b")
        )
        assert_mean(result.half() if variant else result, *inputs)


def test_sentence_transformers_with_a_dense_layer():
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers import models as layers

    models = []
    for name in "ab":
        bert().save_pretrained("body")
        tokenizer().save_pretrained("body")
        models.append(
            library.SentenceTransformer(
                modules=[
                    layers.Transformer("body"),
                    layers.Pooling(8),
                    layers.Dense(8, 3),
                    layers.Normalize(),
                ],
                device="cpu",
            )
        )
        models[-1].save(name, create_model_card=False)
        models[-1] = copy.deepcopy(models[-1])
        bert().save_pretrained(f"{name}/checkpoint-5")
    assert "checkpoint-5" in average_checkpoints(["a", "b"], "out").left_out
    assert_mean(library.SentenceTransformer("out", device="cpu"), *models)
    with pytest.raises(CheckpointError, match="several sets of weights"):
        average_checkpoints(["a", "b"], "out.safetensors")
    edit("a/1_Pooling/config.json", "pooling_mode", pooling_mode_cls_token=True)
    with pytest.raises(CheckpointError, match="pooling_mode is"):
        average_checkpoints(["a", "b"], "refused")


def adapted(base, name, **settings):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        **{"r": 2, "target_modules": ["c_attn", "c_fc", "wpe"], "init_lora_weights": False} | settings
    )
    model = peft.get_peft_model(copy.deepcopy(base), config)
    model.save_pretrained(name, save_embedding_layers=False)
    return model


def merged(base, folder):
    return (
        pytest.importorskip("peft").PeftModel.from_pretrained(copy.deepcopy(base), folder).merge_and_unload()
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lora_alpha": 32},
        {"r": 3, "use_rslora": True},
        {"rank_pattern": {"c_fc": 5}, "alpha_pattern": {"c_attn": 1}},
    ],
)
def test_adapters_average_to_the_mean_of_their_updates(settings):
    base = gpt2()
    adapted(base, "a", lora_alpha=4, modules_to_save=["ln_f"])
    adapted(base, "b", modules_to_save=["ln_f"], **settings)
    assert average_checkpoints(["a", "b"], "out").truncation_error is None
    assert_mean(*(merged(base, name) for name in ("out", "a", "b")))


def test_rank_truncates_and_says_what_it_dropped():
    base = gpt2()
    for name, alpha in (("a", 4), ("b", 32)):
        adapted(base, name, lora_alpha=alpha, target_modules=["c_fc"])
    average_checkpoints(["a", "b"], "exact")
    error = average_checkpoints(["a", "b"], "out", rank=2).truncation_error
    exact, near = (
        merged(base, name).transformer.h[0].mlp.c_fc.weight - base.transformer.h[0].mlp.c_fc.weight
        for name in ("exact", "out")
    )
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2
    assert error == pytest.approx(float((exact - near).norm() / exact.norm()), rel=1e-4)
    assert error == pytest.approx(float(torch.linalg.svdvals(exact)[2:].norm() / exact.norm()), rel=1e-4)

    with pytest.raises(CheckpointError, match="--rank 2"):
        average_checkpoints(["a", "b"], "bare.safetensors")
    average_checkpoints(["a", "b"], "bare.safetensors", rank=2)
    Path("bare.safetensors").replace("b/adapter_model.safetensors")
    assert_mean(merged(base, "b"), merged(base, "out"))


def test_a_base_beside_an_adapter():
    models = []
    for name in "ab":
        base = gpt2()
        base.save_pretrained(name)
        models.append(adapted(base, name, target_modules=["c_fc"]).merge_and_unload())
    average_checkpoints(["a", "b"], "out")
    base.load_state_dict(load_file("out/model.safetensors"), strict=False)
    assert_mean(merged(base, "out"), *models)


def test_other_factored_adapters_are_refused():
    for name in "ab":
        adapted(gpt2(), name, use_dora=True, target_modules=["c_fc"])
    with pytest.raises(CheckpointError, match="merge each adapter"):
        average_checkpoints(["a", "b"], "out")


def test_saved_adapters_are_anchors_for_the_live_model():
    base = gpt2()
    models = [adapted(base, name, modules_to_save=["ln_f"]).eval() for name in "abc"]
    own = [model(IDS).logits.sum().item() for model in models]
    markers = (
        thalweg.Plane("a", "b", "c").evaluate(models[0], lambda model: model(IDS).logits.sum(), 2).markers
    )
    assert [marker.plane_values["loss"] for marker in markers] == pytest.approx(own, abs=1e-4)
    adapted(base, "d", lora_alpha=99, modules_to_save=["ln_f"])
    with pytest.raises(CheckpointError, match="lora_alpha"):
        thalweg.Line("a", "d")
    peft = pytest.importorskip("peft")
    named = peft.PeftModel.from_pretrained(copy.deepcopy(base), "c", adapter_name="mine")
    ends = thalweg.Line("a", "b").evaluate(named, lambda model: model(IDS).logits.sum(), 2).values["loss"]
    assert ends == pytest.approx(own[:2], abs=1e-4)
    with pytest.raises(ValueError, match="lora_alpha is 99 in the model"):
        thalweg.Line("a", "b").evaluate(peft.PeftModel.from_pretrained(base, "d"), lambda model: 0)
