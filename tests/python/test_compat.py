"""What each private name of another library means to us, and that only `_compat.py` has any."""

import ast
import inspect
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.checkpoint import checkpoint

import thalweg
from thalweg import _compat

ROOT = Path(thalweg.__file__).parent
TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_a_package_uses_only_its_own_private_names():
    own = {}
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            is_set = isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store)
            if isinstance(node, ast.FunctionDef) or is_set:
                name = getattr(node, "attr", None) or getattr(node, "id", None) or node.name
                own.setdefault(path.parts[0], set()).add(name)
    found = []
    for path, tree in TREES.items():
        for node in ast.walk(tree) if path.name != "_compat.py" else ():
            if (
                isinstance(node, ast.Attribute)
                and is_private(node.attr)
                and node.attr not in own[path.parts[0]]
            ):
                found.append((str(path), node.attr))
            if isinstance(node, ast.ImportFrom):
                top, *rest = [*node.module.split("."), *(alias.name for alias in node.names)]
                if (
                    top == "thalweg"
                ):  # Its own folder, and the private modules that all of the package shares.
                    rest = [] if rest[0] == path.parts[0] or node.module == "thalweg" else rest[1:]
                found += [(str(path), name) for name in rest if is_private(name)]
    assert found == []


def test_a_version_counts_writes_but_not_those_through_data():
    tensor = torch.zeros(2)
    tensor[:1].add_(1)
    tensor.data.add_(1)
    assert _compat.version_of(tensor) == 1


@pytest.mark.parametrize("source", ["new", "view", "loaded", "shared", "numpy"])
def test_a_copy_on_write_is_a_copy(source, tmp_path):
    torch.save(torch.ones(4), tmp_path / "ones.pt")
    original = {
        "new": lambda: torch.ones(4),
        "view": lambda: torch.ones(8)[:4],
        "loaded": lambda: torch.load(tmp_path / "ones.pt"),
        "shared": lambda: torch.ones(4).share_memory_(),
        "numpy": lambda: torch.from_numpy(torch.ones(4).numpy()),
    }[source]()
    address = original.data_ptr()
    assert _compat.copy_on_write(original).add_(1).tolist() == [2] * 4
    assert (original.tolist(), original.data_ptr()) == ([1] * 4, address)


def test_inference_mode_views_and_trees():
    with _compat.inference_mode(True):
        assert torch.ones(1).is_inference()
    assert torch.is_grad_enabled()
    assert _compat.negated_view(torch.ones(1)).is_neg()
    doubled = _compat.tree_map_only(int, lambda number: 2 * number, {"a": [1, "b"]})
    assert _compat.tree_leaves(doubled) == [2, "b"]


def test_a_function_that_is_not_compiled_runs_outside_the_graph():
    seen = []
    note = _compat.not_compiled(lambda: seen.append(torch.compiler.is_compiling()))
    torch.compile(lambda x: (note(), x + 1), backend="eager")(torch.ones(1))
    assert seen == [False]


def test_a_tensor_without_memory_sees_every_operation():
    class Spy(torch.Tensor):
        __torch_function__ = _compat.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise LookupError(func.name())

    spy = _compat.without_memory(Spy, torch.ones(2, 3).half(), torch.device("cpu"))
    assert (spy.shape, spy.dtype) == ((2, 3), torch.float16)
    with pytest.raises(LookupError, match="aten::sum"):
        spy.sum()


def test_versions_and_what_an_operator_writes():
    base, other = torch.ones(2), torch.ones(2)
    assert (_compat.has_own_version(base), _compat.has_own_version(base[:1])) == (True, False)
    aten = torch.ops.aten
    assert _compat.written_by(aten.add.Tensor, (base, other), {}) == []
    (written,) = _compat.written_by(aten.add_.Tensor, (base, other), {})
    assert written is base
    (written,) = _compat.written_by(aten.add.out, (base, base), {"out": other})
    assert written is other


def test_a_span_is_made_only_for_a_profiler():
    assert _compat.span("one") is _compat.span("another")
    with torch.profiler.profile() as profile, _compat.span("seen"):
        pass
    assert "seen" in [event.name for event in profile.events()]


def test_only_the_outermost_backward_pass_calls_back():
    inner, outer, passes, ended = nn.Linear(1, 1), nn.Linear(1, 1), set(), []
    for name, layer in {"inner": inner, "outer": outer}.items():

        def hook(_, name=name):
            passes.add(_compat.current_backward_pass())
            _compat.after_backward(lambda: ended.append(name))

        layer.bias.register_post_accumulate_grad_hook(hook)
    checkpoint(inner, outer(torch.ones(1)), use_reentrant=True).backward()
    assert (len(passes), ended) == (2, ["outer"])


def test_bf16_products_need_the_processors_instructions():
    has_flags = bool(re.search("avx512_bf16|amx_bf16", Path("/proc/cpuinfo").read_text()))
    assert _compat.cpu_multiplies_bf16() <= has_flags


def test_optimizers_hooks_and_the_scalers_flag():
    assert _compat.takes_hooks(torch.optim.SGD([torch.ones(1)]))
    assert not _compat.takes_hooks(object.__new__(torch.optim.SGD))
    (flag,) = (name for name in vars(_compat.UnscalesIfFused) if is_private(name))
    assert flag in inspect.getsource(torch.amp.GradScaler.step)


def test_a_modules_own_members():
    model = nn.Sequential(layer := nn.BatchNorm1d(1, affine=False))
    layer.scale = nn.Parameter(torch.ones(1))
    layer.register_buffer("table", torch.ones(1), persistent=False)
    assert isinstance(layer, _compat.BatchNorm)
    assert isinstance(nn.ConvTranspose2d(1, 1, 1), _compat.Convolution)
    assert _compat.own_children(model) == {"0": layer}
    assert _compat.own_parameters(layer)["scale"] is layer.scale
    assert (
        _compat.own_buffers(layer).keys() - _compat.unsaved_buffers(layer) | {"scale"}
        == layer.state_dict().keys()
    )
    assert all(vars(model).keys() >= {name} for name in _compat.MODULE_FIELDS)
    assert _compat.own_children(torch.compile(model)) == {_compat.COMPILED_CHILD: model}
    assert _compat.own_children(checkpoint_wrapper(model)) == {_compat.CHECKPOINTED_CHILD: model}


def test_a_modules_hooks():
    layer = nn.Linear(1, 1)
    assert not _compat.shapes_its_state_dict(layer)
    _compat.set_state_dict_hooks(layer, hooks := {0: lambda module, state, *_: state.clear()})
    assert _compat.state_dict_hooks(layer) is hooks
    assert not layer.state_dict()
    assert _compat.shapes_its_state_dict(layer)
    shared = nn.modules.module
    registers = [layer.register_forward_hook, layer.register_forward_pre_hook]
    for register in [
        *registers,
        shared.register_module_forward_hook,
        shared.register_module_forward_pre_hook,
    ]:
        assert not _compat.has_forward_hooks([layer])
        with register(print):
            assert _compat.has_forward_hooks([layer])


def _fsdp():
    rank = torch.distributed.get_rank()
    layer = fully_shard(nn.Linear(4, 6), mesh=init_device_mesh("cpu", (2,)))
    assert layer in _compat.all_fsdp2_modules()
    assert _compat.local_shard(layer.weight).data_ptr() == layer.weight.to_local().data_ptr()
    assert _compat.spec_of(layer.weight).placements == layer.weight.placements
    assert tuple(_compat.shard_offsets(layer.weight)) == (3 * rank, 0)
    assert not _compat.is_under_fsdp1(layer.weight)
    for use_orig_params in (False, True):
        old = FullyShardedDataParallel(
            nn.Linear(4, 6), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        old(torch.ones(4))
        _compat.reshard_fsdp1(old)
        assert all(map(_compat.is_under_fsdp1, old.parameters()))
        assert sum(param.numel() for param in old.parameters()) <= 16


def test_shards_and_fsdp(ranks):
    ranks.run(2, _fsdp)


def test_the_picklers_are_those_in_python():
    assert pickle.NEWOBJ[0] in _compat.Unpickler.dispatch
    assert tuple in _compat.Pickler.dispatch


def test_the_trainers_call_what_we_wrap():
    transformers, lightning = map(pytest.importorskip, ("transformers", "lightning"))
    source = inspect.getsource(transformers.Trainer)
    assert [name for name in _compat.TRAINER_METHODS.values() if f"self.{name}(" not in source] == []
    assert _compat.WITHOUT_PUSH.keys() <= inspect.signature(transformers.Trainer.save_model).parameters.keys()
    assert _compat.checkpoint_connector(lightning.Trainer(logger=False)).dump_checkpoint
    assert ".dump_checkpoint(" in inspect.getsource(lightning.Trainer.save_checkpoint)
