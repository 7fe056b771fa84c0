"""The names of tensors and of files."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import TypeVar

from thalweg._model.wrappers import PARALLEL_CHILD, without_wrappers
from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError

AnyPath = TypeVar("AnyPath", bound=str | os.PathLike[str])

CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
_PARALLEL = f"{PARALLEL_CHILD}."


def plain_names(names: Iterable[str], label: str = "the state dict") -> dict[str, str]:
    """Map each name to what it would be without DDP's `module.` and `torch.compile`'s `_orig_mod.`.

    `module.` goes only if every name starts with it, since a model may call one of its own parts that.

    Args:
        names: The keys of a state dict.
        label: What an error calls it.

    Example:
        >>> thalweg.checkpoints.plain_names(["module._orig_mod.weight"])
        {'module._orig_mod.weight': 'weight'}
    """
    plain = {name: without_wrappers(name) for name in names}
    while plain and all(name.startswith(_PARALLEL) for name in plain.values()):
        plain = {stored: name.removeprefix(_PARALLEL) for stored, name in plain.items()}
    first: dict[str, str] = {}
    for stored, name in plain.items():
        if first.setdefault(name, stored) != stored:
            raise CheckpointError(f"{label}: {first[name]!r} and {stored!r} both stand for {name!r}")
    return plain


def names_in_model(checkpoint: Checkpoint) -> dict[str, str]:
    """Map each stored name of the model's own tensors to its plain one."""
    names = list(checkpoint.entries)
    if len(names) > 1 and [name for name in names if not name.startswith(_PARALLEL)] == ["n_averaged"]:
        names.remove("n_averaged")  # PyTorch's `AveragedModel` is one more wrapper, and this is its count.
    return plain_names(names, checkpoint.label)


def with_plain_names(checkpoint: Checkpoint) -> Checkpoint:
    plain = names_in_model(checkpoint)
    entries = {plain[name]: checkpoint.entries[name] for name in plain}
    implied = frozenset(plain[name] for name in plain if name in checkpoint.implied)
    return dataclasses.replace(checkpoint, entries=entries, implied=implied)


_DROPPED = re.compile(
    r"(.*\.)?(position_ids|token_type_ids|inv_freq|masked_bias|(attn|crossattention|attn\.attention)\.bias"
    r"|EncDecAttention\.relative_attention_bias\.weight)"
)


def is_dropped_on_loading(name: str) -> bool:
    """Constants that older releases of transformers saved, and that later ones ignore."""
    return _DROPPED.fullmatch(name) is not None


def _spelling(name: str) -> str:
    """Without a live adapter's name, which peft does not save, or layer norm's and weight norm's old ones."""
    name = re.sub(r"(\.(?:lora_[A-Za-z_]+|ia3_l|modules_to_save))\.default(?![^.])", r"\1", name)
    name = name.replace(".modules_to_save.", ".").replace("magnitude_vector.weight", "magnitude_vector")
    name = re.sub(r"weight_g$", "parametrizations.weight.original0", name)
    name = re.sub(r"weight_v$", "parametrizations.weight.original1", name)
    return re.sub(
        r"(?<=LayerNorm\.)(gamma|beta)$", lambda old: "weight" if old[0] == "gamma" else "bias", name
    )


def rename_like(names: Collection[str], wanted: Collection[str], *, prefixes: bool = True) -> dict[str, str]:
    """Map each name to the wanted one that stands for the same tensor, or else to itself.

    With `prefixes`, either side may have a first part that the other lacks, as `transformer.h.0` is a base's
    `h.0`.
    """
    if set(names) <= set(wanted):
        return {name: name for name in names}
    by_spelling = {_spelling(name): name for name in wanted} | {name: name for name in wanted}

    def attempt(add: str, remove: str) -> dict[str, str]:
        found = {name: by_spelling.get(add + _spelling(name).removeprefix(remove)) for name in names}
        return {name: new for name, new in found.items() if new is not None}

    best = {name: name for name in names if name in by_spelling and by_spelling[name] == name}
    if len(best) < len(names):
        best = attempt("", "") | best
    if prefixes and wanted and len(best) < len(names) / 2:
        commonest = [
            Counter(name.partition(".")[0] for name in side).most_common(1)[0][0] for side in (wanted, names)
        ]
        added, removed = attempt(f"{commonest[0]}.", ""), attempt("", f"{commonest[1]}.")
        best |= added if len(added) > len(removed) else removed
    is_clear = len({best.get(name, name) for name in names}) == len(names)
    return {name: best.get(name, name) if is_clear else name for name in names}


def natural_order(paths: Iterable[AnyPath]) -> list[AnyPath]:
    """Sort checkpoints by the step numbers in their names.

    Args:
        paths: Strings or paths.

    Example:
        >>> thalweg.checkpoints.natural_order(["step-10.pt", "step-9.pt"])
        ['step-9.pt', 'step-10.pt']
    """
    return sorted(paths, key=_natural_key)


def _natural_key(path: str | os.PathLike[str]) -> list[str | int]:
    text = os.path.abspath(path)  # noqa: PTH100  `resolve` would lose the name of a link.
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", text))]
