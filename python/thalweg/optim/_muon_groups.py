"""Sorts a model's parameters between Muon and AdamW."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from thalweg._compat import Convolution
from thalweg._model.wrappers import unwrapped

_TABLE = re.compile("emb|token|pos|bias|wte|wpe")
"""The names of bare parameters that have several dimensions, and are not linear maps."""


def muon_groups(
    model: nn.Module, *, adamw_lr: float | None = 3e-4, head: nn.Module | Iterable[nn.Module] | None = None
) -> list[dict[str, Any]]:
    """Split a model's parameters into groups for `Muon`.

    Hidden weight matrices and convolution filters use Muon. Embeddings, the output head and vectors, such as
    biases, use its built-in AdamW. Vectors get no weight decay. Frozen parameters are left out.

    Args:
        model: The model to train. Under FSDP2, call `fully_shard` on it first.
        adamw_lr: The learning rate of the AdamW groups. With None it is the optimizer's, which suits
            `adjust_lr_fn="match_rms_adamw"`.
        head: The output layer or layers. By default, what `get_output_embeddings()` or `get_classifier()`
            returns, or else the last linear layer or convolution.

    Returns:
        A list of parameter groups, to pass to `Muon` as `params`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(16, 2))
        >>> groups = thalweg.optim.muon_groups(model)
        >>> [group["use_muon"] for group in groups]  # The hidden matrix, the head, and the biases.
        [True, False, False]
        >>> opt = thalweg.optim.Muon(groups, lr=0.02)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    model = unwrapped(model)
    heads = _heads(model) if head is None else [head] if isinstance(head, nn.Module) else list(head)
    kinds = {id(param): "table" for layer in heads for param in layer.parameters() if param.ndim > 1}
    for path, module in model.named_modules():
        for name, param in module.named_parameters(recurse=False):
            kind = _kind(_owner(model, path, module), name, param)
            if (
                kind == "table" or id(param) not in kinds
            ):  # A tied weight is an embedding if any of its uses is.
                kinds[id(param)] = kind

    adamw = {"use_muon": False, "eps": 1e-8} | ({} if adamw_lr is None else {"lr": adamw_lr})
    options: dict[str, dict[str, Any]] = {
        "matrix": {"use_muon": True, "stacked": False},
        "transposed": {"use_muon": True, "transposed": True},
        "stack": {"use_muon": True, "stacked": True},
        "table": adamw,
        "vector": adamw | {"weight_decay": 0.0},
    }
    trained = [param for param in model.parameters() if param.requires_grad]
    groups = [{"params": [p for p in trained if kinds[id(p)] == kind]} | own for kind, own in options.items()]
    return [group for group in groups if group["params"]]


def _owner(model: nn.Module, path: str, module: nn.Module) -> nn.Module:
    """The layer that uses a parameter, which a parametrization holds two levels down."""
    layer, found, _ = f".{path}".rpartition(".parametrizations.")
    return model.get_submodule(layer[1:]) if found else module


def _heads(model: nn.Module) -> list[nn.Module]:
    for getter in ("get_output_embeddings", "get_classifier"):
        if isinstance(found := getattr(model, getter, lambda: None)(), nn.Module):
            return [found]
    layers: list[nn.Module] = [one for one in model.modules() if isinstance(one, nn.Linear | Convolution)]
    return layers[-1:]


def _kind(layer: nn.Module, name: str, param: Tensor) -> str:
    if sum(length > 1 for length in param.shape) < 2 or "Norm" in type(layer).__name__:
        return "vector"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) or _TABLE.search(name):
        return "table"
    if isinstance(layer, nn.Linear | Convolution):
        return "matrix" if len(param) > 1 else "table"
    if type(layer).__name__ == "Conv1D":
        return "transposed"
    return "matrix" if param.ndim == 2 else "stack" if len(param) > 1 else "table"
