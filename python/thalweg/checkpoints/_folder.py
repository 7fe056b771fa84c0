"""The layout of a Hugging Face folder."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from thalweg.checkpoints._checkpoint import CheckpointError

INDEX_SUFFIX = ".index.json"

# In the order in which `from_pretrained` prefers them: transformers, diffusers, PEFT.
_WEIGHT_FILES = (
    "model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_COMPANION = re.compile(r".*\.(json|txt|jinja|py|model|spm|tiktoken|vocab|bpe|codes)|LICEN[CS]E.*|NOTICE.*")
_ABOUT_ONE_RUN = re.compile(r"trainer_state\.json|.*_results\.json|.*\.index\..*json")


def weights_file(folder: Path) -> Path:
    """The file that holds or lists the weights."""
    for name in _WEIGHT_FILES:
        for file in (folder / name, folder / (name + INDEX_SUFFIX)):
            if os.path.lexists(file):
                return file
    raise CheckpointError(
        f"{folder}: is a folder with no model.safetensors, pytorch_model.bin or index of shards; "
        "name the checkpoint files themselves"
    )


def holds_weights(name: str) -> bool:
    """Whether a file of this name is a model's weights, a shard of them or their index."""
    return re.sub(r"-\d+-of-\d+", "", name).removesuffix(INDEX_SUFFIX) in _WEIGHT_FILES


def shard_names(like: Path, count: int) -> list[str]:
    """The names under which the library that reads the folder `like` looks for safetensors files."""
    stems = [name.partition(".")[0] for name in _WEIGHT_FILES if any(like.glob(name + "*"))]
    stem = stems[0] if stems and stems[0] != "pytorch_model" else "model"
    if count == 1:
        return [f"{stem}.safetensors"]
    return [f"{stem}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def write_index(folder: Path, shards: Mapping[str, Sequence[str]], total_size: int) -> None:
    """Write the index of shards, given the names of the tensors in each."""
    name = re.sub(r"-\d+-of-\d+", "", next(iter(shards))) + INDEX_SUFFIX
    weight_map = {tensor: file for file, tensors in shards.items() for tensor in tensors}
    contents = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / name).write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n")


def companions(folder: Path) -> tuple[list[Path], list[str]]:
    """The configuration, tokenizer and code that go with the weights, and the names of what does not.

    The first are relative paths. A subfolder counts if it holds nothing else, as sentence-transformers' do.
    """
    wanted, others = [], []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or holds_weights(path.name):
            continue
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        if all(_is_companion(file) for file in files):
            wanted += [file.relative_to(folder) for file in files]
        else:
            others.append(path.name)
    return wanted, others


def _is_companion(path: Path) -> bool:
    return not path.is_dir() and bool(_COMPANION.fullmatch(path.name) and not _ABOUT_ONE_RUN.match(path.name))


def copy_files(files: Sequence[Path], source: Path, target: Path) -> None:
    """Copy contents alone: the files of a cached snapshot are links, and may be read-only."""
    for file in files:
        (target / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / file, target / file)
