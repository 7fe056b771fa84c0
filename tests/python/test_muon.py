import math
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from forms import assert_identical, parameter, snapshot, step
from peers import PlainNorMuon, assert_on_path, by_singular_values, params_of, train
from thalweg import optim


@pytest.mark.parametrize(
    ("shape", "options", "matrices", "scale"),
    [
        ((20, 50), {}, (1, 20, 50), 1),
        ((45, 20), {}, (1, 45, 20), 1.5),
        ((45, 20), {"transposed": True}, (1, 45, 20), 1),
        ((20, 45), {"transposed": True}, (1, 20, 45), 1.5),
        ((20, 45), {"adjust_lr_fn": "spectral_unclamped"}, (1, 20, 45), 2 / 3),
        ((20, 100), {"adjust_lr_fn": "match_rms_adamw"}, (1, 20, 100), 2),
        ((72, 2, 3, 3), {}, (1, 72, 18), 2),
        ((6, 4, 5), {"stacked": False}, (1, 6, 20), 1),
        ((3, 2, 16, 4), {"stacked": True}, (6, 16, 4), 2),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_a_step_is_the_orthogonalised_gradient(shape, options, matrices, scale, dtype, tolerance):
    start, grad = torch.randn(2, *shape)
    weights = parameter(start)
    step(optim.Muon([weights], lr=0.1, ns_dtype=dtype, **options), grad)
    direction = torch.stack([by_singular_values(one) for one in grad.double().view(matrices)]).view(shape)
    assert_on_path([weights], [0.99 * start - 0.1 * scale * direction], [0.99 * start], tolerance)


@pytest.mark.parametrize("shape", [(20, 30), (20, 50), (50, 20)])
def test_each_step_of_the_iteration_may_have_its_own_coefficients(shape):
    triples = [(8.287, -23.596, 17.3), (4.107, -2.948, 0.545), (3.949, -2.909, 0.552), (1.875, -1.25, 0.375)]
    weights, grad = parameter(torch.zeros(shape, dtype=torch.float64)), torch.randn(shape).double()
    optimizer = optim.Muon([weights], lr=1, ns_coefficients=triples, ns_steps=4)
    step(optimizer, grad)
    torch.testing.assert_close(
        weights, -math.sqrt(max(1, shape[0] / shape[1])) * by_singular_values(grad, triples)
    )
    with pytest.raises(ValueError, match="PyTorch has no ns_coefficients for each step"):
        optimizer.stock_state_dict()


@pytest.mark.parametrize("kind", [optim.Muon, optim.NorMuon])
@pytest.mark.parametrize(("split", "sizes"), [(3, [16] * 3), ((4, 1, 1), [32, 8, 8])])
@pytest.mark.parametrize(
    ("shape", "options", "dim"),
    [
        ((48, 12), {}, 0),
        ((12, 48), {"transposed": True}, 1),
        ((48, 3, 2, 2), {}, 0),
        ((2, 48, 12), {"stacked": True}, 1),
        ((2, 12, 48), {"stacked": True, "transposed": True}, 2),
    ],
)
def test_a_split_matrix_moves_as_its_parts_would(kind, split, sizes, shape, options, dim):
    start, *grads = torch.randn(4, *shape, dtype=torch.float64)
    fused, parts = parameter(start), [parameter(part.contiguous()) for part in start.split(sizes, dim)]
    together, apart = kind([fused], lr=0.1, split=split, **options), kind(parts, lr=0.1, **options)
    for grad in grads:
        step(together, grad)
        step(apart, *grad.split(sizes, dim))
    torch.testing.assert_close(fused, torch.cat(parts, dim), rtol=1e-6, atol=1e-6)


def test_normuon_finds_the_neurons_in_any_layout():
    start, *grads = torch.randn(4, 2, 18, 12, dtype=torch.float64)
    layouts = [
        (lambda stack: stack[0], {}),
        (lambda stack: stack[0].T, {"transposed": True}),
        (lambda stack: stack[0].view(18, 3, 2, 2), {}),
        (lambda stack: stack, {"stacked": True}),
        (lambda stack: stack.mT, {"stacked": True, "transposed": True}),
    ]
    expected = list(map(parameter, start))
    reference = PlainNorMuon(expected)
    for grad in grads:
        expected[0].grad, expected[1].grad = grad
        reference.step()
    for view, options in layouts:
        optimizer = optim.NorMuon([weights := parameter(view(start).contiguous())], **options)
        for grad in grads:
            step(optimizer, view(grad))
        torch.testing.assert_close(weights, view(torch.stack(expected)))


def test_groups_take_a_split_which_outlasts_a_checkpoint_without_one():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 2))
    groups = optim.muon_groups(model, split={"*.in_proj_*": 3})
    assert "Muon, split 3: 192 parameters\n  0.self_attn.in_proj_weight" in repr(groups)
    saved = (optimizer := optim.Muon(groups)).state_dict()
    assert [group.pop("split", None) for group in saved["param_groups"]] == [None, None, None, 3]
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[-1]["split"] == 3
    with pytest.raises(ValueError, match="matches none of Muon's"):
        optim.muon_groups(model, split={"1.weight": 2})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_flat", [False, True])
def test_a_distributed_checkpoint_of_8_bit_momentum_still_loads(is_flat, tmp_path):
    stored = torch.load(Path(__file__).parents[1] / "fixtures/more-rules-2.pt", weights_only=True)["muon"]
    model, old = nn.ParameterDict({"w": parameter(stored["weights"])}), stored["state_dict"]["state"][0]
    direct, through = optim.Muon([parameter(stored["weights"])]), optim.Muon(model.parameters(), state_bits=8)
    direct.load_state_dict(stored["state_dict"])
    dcp.save({f"state.w.{key}": value for key, value in old.items()}, checkpoint_id=tmp_path)
    options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
    live = get_optimizer_state_dict(model, through, options=options)
    dcp.load({key: value for key, value in live.items() if key.startswith("state")}, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, through, live, options=options)
    assert_identical(through.state_dict()["state"], direct.state_dict()["state"])


def test_adamw_groups_share_the_clip_and_the_scheduler(device):
    starts = [torch.randn(30, 20), torch.randn(70, 64), torch.randn(30)]
    ours, theirs = ([parameter(start, where) for start in starts] for where in (device, "cpu"))
    groups = [{"params": ours[:1]}, {"params": ours[1:], "use_muon": False, "lr": 1e-3}]
    optimizer = optim.Muon(groups, lr=0.02, max_grad_norm=1e-4)
    stock = torch.optim.Muon(theirs[:1], lr=0.02), torch.optim.AdamW(theirs[1:], 1e-3, (0.9, 0.95), 1e-7, 0.1)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(one, 0.8) for one in (optimizer, *stock)]
    for number in range(5):
        train(optimizer, 1, first=number)
        for mine, other in zip(ours, theirs, strict=True):
            other.grad = mine.grad.to("cpu", copy=True)
        nn.utils.clip_grad_norm_(theirs, 1e-4)
        for one in (*stock, *schedules):
            one.step()
    assert_on_path(ours[:1], theirs[:1], starts[:1], 0.03)
    assert_on_path(ours[1:], theirs[1:], starts[1:], 1e-3)
    before = snapshot(optimizer)
    train(optimizer, 1, before=lambda params: params[2].grad.fill_(math.inf))
    assert_identical(snapshot(optimizer), before)
    with pytest.raises(ValueError, match="PyTorch has no use_muon=False"):
        optimizer.stock_state_dict()


def test_what_the_engine_cannot_address_goes_to_pytorch():
    class Odd(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(func, types, args, kwargs)

    starts = [torch.randn(8, 6), torch.randn(8)]
    runs = [start.clone().as_subclass(Odd) for start in starts], list(map(parameter, starts))
    for params in runs:
        train(optim.Muon([{"params": params[:1]}, {"params": params[1:], "use_muon": False}]), 3)
    assert_on_path(*runs, starts, 0.05)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5,), {}, "use_muon=False"),
        ((2, 3, 4), {}, "stacked=True"),
        ((2, 2), {"ns_steps": 100}, "ns_steps is 100"),
        ((2, 2), {"ns_coefficients": [(1, 2, 3)] * 4}, "three for each of ns_steps=5"),
        ((8, 2), {"split": 3}, "8 outputs cannot be cut as split=3"),
        ((8, 2), {"split": (8, 0)}, "it must be a number of parts"),
        ((2, 2), {"adjust_lr_fn": "rms"}, "adjust_lr_fn is 'rms'"),
        ((2, 2), {"weight_decay": -1}, "weight_decay is -1"),
    ],
)
def test_bad_input_is_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        optim.Muon([parameter(torch.ones(shape))], **options)


def kinds_in(model, **options):
    names = {param: name for name, param in model.named_parameters()}
    optimizer = optim.Muon(optim.muon_groups(model, **options), lr=0.02)
    assert len(params_of(optimizer)) == sum(param.requires_grad for param in names)
    train(optimizer, 1)

    def kind(group):
        if not group["use_muon"]:
            return "table" if group["weight_decay"] else "vector"
        return "transposed" if group["transposed"] else "stack" if group["stacked"] else "matrix"

    return {names[param]: kind(group) for group in optimizer.param_groups for param in group["params"]}


def named(kinds, kind):
    return {".".join(name.split(".")[-2:]).removesuffix(".weight") for name in kinds if kinds[name] == kind}


def test_groups_of_transformers_models():
    transformers = pytest.importorskip("transformers")
    gpt2 = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=50, n_positions=8, bos_token_id=0, eos_token_id=0
    )
    kinds = kinds_in(transformers.GPT2LMHeadModel(gpt2))
    assert (named(kinds, "table"), named(kinds, "transposed")) == (
        {"wte", "wpe"},
        {"c_attn", "c_proj", "c_fc"},
    )
    assert named(kinds_in(transformers.GPT2ForSequenceClassification(gpt2)), "table") == {
        "wte",
        "wpe",
        "score",
    }

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    mixtral = transformers.MixtralConfig(**sizes, num_key_value_heads=2, vocab_size=50, num_local_experts=3)
    kinds = kinds_in(transformers.MixtralForCausalLM(mixtral))
    assert named(kinds, "table") == {"embed_tokens", "gate", "lm_head"}
    assert named(kinds, "stack") == {"experts.gate_up_proj", "experts.down_proj"}


def test_what_is_not_known_to_be_a_hidden_map_goes_to_adamw():
    transformers, peft, diffusers = map(pytest.importorskip, ("transformers", "peft", "diffusers"))
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    kinds = kinds_in(transformers.MambaForCausalLM(transformers.MambaConfig(**sizes)))
    assert {"mixer.A_log", "conv1d"} <= named(kinds, "table") | named(kinds, "vector")

    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))
    kinds = kinds_in(peft.get_peft_model(llama, peft.LoraConfig(trainable_token_indices=[1, 2])))
    assert {kind for name, kind in kinds.items() if "lora_" in name} == {"matrix"}
    assert {kind for name, kind in kinds.items() if "trainable_tokens" in name} == {"table"}

    sides = {"attention_head_dim": 4, "num_attention_heads": 2, "cross_attention_dim": 8, "sample_size": 4}
    kinds = kinds_in(diffusers.PixArtTransformer2DModel(num_layers=1, **sides))
    assert {
        kind for name, kind in kinds.items() if name.endswith(("scale_shift_table", "proj_out.weight"))
    } == {"table"}

    oss = transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes, **heads, num_local_experts=2))
    experts = next(group for group in optim.muon_groups(oss) if group.get("stacked"))
    assert (experts["transposed"], len(experts["params"])) == (True, 2)


def test_the_split_can_be_printed_and_changed():
    block = nn.ModuleDict(
        {"router": nn.Linear(8, 4), "experts": nn.ParameterDict({"w": torch.ones(4, 8, 8)})}
    )
    model = nn.Sequential(nn.Linear(8, 8), block, nn.Linear(8, 2))
    assert named(kinds_in(model), "table") == {"experts.w", "2"}
    kinds = kinds_in(model, include="*.experts.*", exclude=["*.router.*"])
    assert (named(kinds, "stack"), named(kinds, "table")) == ({"experts.w"}, {"router", "2"})
    assert "AdamW: 272 parameters\n  1.experts.w" in str(optim.muon_groups(model))
    with pytest.raises(ValueError, match="no parameter's name matches 'gate'"):
        optim.muon_groups(model, exclude="gate")


def test_groups_of_a_vision_transformer():
    timm = pytest.importorskip("timm")
    model = timm.models.VisionTransformer(img_size=16, patch_size=4, embed_dim=12, depth=1, num_heads=2)
    kinds = kinds_in(model)
    assert (named(kinds, "table"), named(kinds, "matrix")) == (
        {"pos_embed", "head"},
        {"proj", "qkv", "fc1", "fc2"},
    )
    assert kinds["cls_token"] == "vector"


def test_groups_of_a_plain_model():
    model = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3)),
        nn.LayerNorm((6, 5)),
        nn.Linear(5, 5),
        nn.Linear(5, 5),
        nn.Linear(5, 3),
    )
    model[2].requires_grad_(False)
    kinds = kinds_in(model)
    assert (named(kinds, "matrix"), named(kinds, "table")) == ({"weight.original1", "3"}, {"4"})
    assert named(kinds_in(model, head=model[3]), "table") == {"3"}
