"""Sorts a model's parameters: Muon gets what is known to be a hidden linear map, and AdamW the rest."""

import collections
import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from thalweg._compat import Convolution
from thalweg._model.wrappers import unwrapped, without_wrappers

Split = int | tuple[int, ...] | None
_KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "matrix": ("Muon", {"use_muon": True, "stacked": False}),
    "transposed": ("Muon, stored (in, out)", {"use_muon": True, "stacked": False, "transposed": True}),
    "stack": ("Muon, stacks", {"use_muon": True, "stacked": True}),
    "transposed stack": (
        "Muon, stacks stored (in, out)",
        {"use_muon": True, "stacked": True, "transposed": True},
    ),
    "other": ("AdamW", {"use_muon": False, "eps": 1e-8}),
    "vector": ("AdamW, no weight decay", {"use_muon": False, "eps": 1e-8, "weight_decay": 0.0}),
}
_WEIGHT = re.compile(r"weight(_v|_orig)?|parametrizations\.weight\.original1?")
"""A layer's weight, also under weight norm, spectral norm or pruning."""
_HEAD = re.compile(r"(\w+_)?(heads?|classifier|logits)|conv_out|actor|critic|policy|output")
"""A module of such a name, at any depth, may hold an output layer that no library states."""
_OUTPUT_SIZES = "num_classes", "num_labels", "vocab_size"


class MuonGroups(list[dict[str, Any]]):
    """Parameter groups. Printed, they show which parameters each has, with layers' numbers as `*`."""

    def __init__(self, names: dict[tuple[str, Split], dict[str, Tensor]], adamw: dict[str, Any]) -> None:
        self._names = {}
        for (kind, split), own in names.items():
            title, options = _KINDS[kind]
            if split is not None:
                title, options = f"{title}, split {split}", options | {"split": split}
            if own:
                self._names[title] = own
                self.append({"params": list(own.values())} | options | ({} if options["use_muon"] else adamw))

    def __repr__(self) -> str:
        lines = []
        patterns = collections.Counter(one for own in self._names.values() for one in set(map(_pattern, own)))
        for title, own in self._names.items():
            lines.append(f"{title}: {sum(param.numel() for param in own.values()):,} parameters")
            lines += dict.fromkeys(
                f"  {_pattern(name) if patterns[_pattern(name)] == 1 else name}" for name in own
            )
        return "\n".join(lines)


def _pattern(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def muon_groups(
    model: nn.Module,
    *,
    adamw_lr: float | None = 3e-4,
    head: nn.Module | Iterable[nn.Module] | None = None,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    split: Mapping[str, int | Sequence[int]] | None = None,
) -> MuonGroups:
    """Split a model's parameters into groups for `Muon`. Print the result to see the split.

    The weights of hidden linear layers, convolutions, attention, RNNs and transformers' experts use Muon.
    All else uses its built-in AdamW, and vectors get no weight decay. Frozen parameters are left out.

    Args:
        model: The model to train. Under FSDP2, call `fully_shard` on it first.
        adamw_lr: The learning rate of the AdamW groups. With None it is the optimizer's, which suits
            `adjust_lr_fn="match_rms_adamw"`.
        head: The output layer or layers. By default, those that transformers, timm or diffusers show to be
            heads, or else the last linear layer or convolution.
        include: Shell-style patterns for the names of more parameters to give to Muon. Where its layer does
            not say otherwise, each is taken as (out, in), or as a stack of those. Vectors and biases stay
            with AdamW.
        exclude: Patterns for those to give to AdamW, even if they are included.
        split: Patterns for fused matrices, each with `Muon`'s `split`, such as `{"*.c_attn.weight": 3}`.

    Returns:
        A list of parameter groups, to pass to `Muon` as `params`.

    Raises:
        ValueError: A pattern matches no parameter, or one in `split` none of Muon's.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(16, 2, bias=False))
        >>> groups = thalweg.optim.muon_groups(model)
        >>> print(groups)
        Muon: 64 parameters
          0.weight
        AdamW: 32 parameters
          1.weight
        AdamW, no weight decay: 16 parameters
          0.bias
        >>> opt = thalweg.optim.Muon(groups, lr=0.02)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    model = unwrapped(model)
    uses = list(model.named_parameters(remove_duplicate=False))
    included, excluded = (_matching(patterns, uses) for patterns in (include, exclude))
    heads = _heads(model) if head is None else [head] if isinstance(head, nn.Module) else list(head)
    own = set(model.modules())
    for layer in (
        layer
        for layer in heads
        if not isinstance(layer, nn.Module) or (head is not None and layer not in own)
    ):
        raise ValueError(f"head must be one or more of the model's own modules; got {layer!r:.80}")
    in_heads = {id(param) for layer in heads for param in layer.parameters()}
    kinds: dict[int, str] = {}
    for name, param in uses:
        kind, is_hidden = _kind(*_owner(model, name), param), id(param) not in in_heads
        if id(param) in included and kind == "other" and "bias" not in name.rpartition(".")[2]:
            kind = "matrix" if param.ndim == 2 or isinstance(_owner(model, name)[0], Convolution) else "stack"
        if kind != "vector" and (id(param) in excluded or not (is_hidden or id(param) in included)):
            kind = "other"
        if kinds.setdefault(id(param), kind) != kind:  # The uses of a tied weight differ.
            kinds[id(param)] = "other"

    splits: dict[int, Split] = {}
    for pattern, parts in (split or {}).items():
        if not (fused := [key for key in _matching(pattern, uses) if _KINDS[kinds[key]][1]["use_muon"]]):
            raise ValueError(f"split has {pattern!r}, which matches none of Muon's matrices")
        splits |= dict.fromkeys(fused, tuple(parts) if isinstance(parts, Sequence) else parts)

    names: dict[tuple[str, Split], dict[str, Tensor]] = {(kind, None): {} for kind in _KINDS}
    for name, param in model.named_parameters():
        if param.requires_grad:
            names.setdefault((kinds[id(param)], splits.get(id(param))), {})[without_wrappers(name)] = param
    return MuonGroups(names, {} if adamw_lr is None else {"lr": adamw_lr})


def _matching(patterns: str | Iterable[str], uses: list[tuple[str, nn.Parameter]]) -> set[int]:
    ids: set[int] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f"include, exclude and split take patterns for names; got a {type(pattern).__name__}"
            )
        if not (
            found := {
                id(param) for name, param in uses if fnmatch.fnmatchcase(without_wrappers(name), pattern)
            }
        ):
            raise ValueError(
                f"no parameter's name matches {pattern!r}. They are like {without_wrappers(uses[-1][0])!r}"
            )
        ids |= found
    return ids


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The layer that uses a parameter, which a parametrization holds two levels down, and its name there."""
    path, found, rest = f".{name}".rpartition(".parametrizations.")
    path, own = (path[1:], f"parametrizations.{rest}") if found else name.rpartition(".")[::2]
    return model.get_submodule(path), own


def _is_of(layer: object, library: str, name: str) -> bool:
    return any(
        kind.__name__ == name and kind.__module__.startswith(f"{library}.") for kind in type(layer).__mro__
    )


def _kind(layer: Any, name: str, param: Tensor) -> str:
    shape, is_weight = tuple(param.shape), bool(_WEIGHT.fullmatch(name))
    if sum(length > 1 for length in shape) < 2 or (
        "Norm" in type(layer).__name__ and not isinstance(layer, nn.Linear | Convolution)
    ):
        return "vector"
    if is_weight and isinstance(layer, nn.Linear) and shape == (layer.out_features, layer.in_features):
        return "matrix"
    if is_weight and isinstance(layer, Convolution) and layer.groups == 1 and layer.out_channels > 1:
        sides = layer.out_channels, layer.in_channels
        if shape == (*(sides[::-1] if layer.transposed else sides), *layer.kernel_size) and shape[0] > 1:
            return "transposed" if layer.transposed else "matrix"
    if is_weight and _is_of(layer, "transformers", "Conv1D"):
        return "transposed"
    if isinstance(layer, nn.MultiheadAttention) and name.endswith("_proj_weight"):
        return "matrix"
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase) and re.match("weight_(ih|hh|hr)", name):
        return "matrix"
    # transformers' experts say how they are stored.
    if (
        isinstance(stored := getattr(layer, "is_transposed", None), bool)
        and len(shape) == 3
        and name.endswith("_proj")
    ):
        return "transposed stack" if stored else "stack"
    return "other"


def _heads(model: nn.Module) -> list[nn.Module]:
    """All that may be an output layer."""
    layers: list[Any] = [one for one in model.modules() if isinstance(one, nn.Linear | Convolution)]
    stated = [head for module in model.modules() for head in _stated_heads(module)]
    holders = [
        one
        for module in model.modules()
        for one in (vars(module), getattr(vars(module).get("config"), "__dict__", {}))
    ]
    sizes = {
        size for holder in holders for name in _OUTPUT_SIZES if isinstance(size := holder.get(name), int)
    }
    tables = [] if stated else [one for one in model.modules() if isinstance(one, nn.Embedding)]
    sizes |= {one.num_embeddings for one in tables} - {one.embedding_dim for one in tables}
    by_size = [
        one
        for one in layers
        if getattr(one, "out_features", None) in sizes or getattr(one, "out_channels", None) in sizes
    ]
    by_name = [
        one
        for name, one in model.named_modules()
        if _HEAD.fullmatch(name.rpartition(".")[2])
        and (isinstance(one, nn.Linear) or not name.endswith(("actor", "critic", "policy")))
        and (not _is_in_a_block(name) or name.endswith(".head"))
    ]
    return [*(stated or layers[-1:]), *by_size, *by_name]


def _is_in_a_block(name: str) -> bool:
    """Hand-written transformers often keep a list of attention `heads`, in each numbered block."""
    return any(map(str.isdigit, name.split(".")))


def _stated_heads(module: Any) -> Iterator[nn.Module]:
    for getter in ("get_output_embeddings", "get_classifier"):
        if callable(getattr(type(module), getter, None)):
            try:
                found = getattr(module, getter)()
            except (AttributeError, NotImplementedError):
                continue  # Some of transformers' models pass it to a part that has none.
            yield from (
                one
                for one in (found if isinstance(found, tuple | list) else [found])
                if isinstance(one, nn.Module)
            )
    if _is_of(module, "transformers", "PreTrainedModel") and (body := module.base_model) is not module:
        parts = (child for child in module.children() if child is not body)
        yield from (
            part
            for part in parts
            if not any(_is_of(one, "transformers", "PreTrainedModel") for one in part.modules())
        )
    if _is_of(module, "diffusers", "ModelMixin"):
        yield from _outside_blocks(module)


def _outside_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """diffusers names no heads, but keeps its hidden layers in lists of blocks."""
    if isinstance(module, nn.Linear | Convolution):
        yield module
    elif not isinstance(module, nn.ModuleList):
        for name, child in module.named_children():
            yield from () if name == "mid_block" else _outside_blocks(child)
