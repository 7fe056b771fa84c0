"""The layout of a Hugging Face folder, as transformers, diffusers, peft and sentence-transformers read it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from thalweg.checkpoints.formats.checkpoint import CheckpointError, Part

MAX_JSON_BYTES = 500_000_000

_STEMS = {"model": "model", "pytorch_model": "model"} | {
    s: s for s in ("diffusion_pytorch_model", "adapter_model")
}
_VARIANT = r"(?:\.(?P<{}>\w+))?"
_WEIGHTS = re.compile(
    rf"(?P<stem>{'|'.join(_STEMS)}){_VARIANT.format('variant')}(?P<shard>-\d+-of-\d+)?"
    rf"\.(?P<suffix>safetensors|bin)(?P<index>\.index{_VARIANT.format('late')}\.json)?"
)
_COMPANION = re.compile(r".*\.(json|txt|jinja|py|model|spm|tiktoken|vocab|bpe|codes)|LICEN[CS]E.*|NOTICE.*")
_ABOUT_ONE_RUN = re.compile(r"trainer_state\.json|.*_results\.json|.*\.index\..*json")


def read_json(path: Path) -> Any:
    """None if there is no such file."""
    if not path.is_file():
        return None
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path}: a JSON file may have up to {MAX_JSON_BYTES:,} bytes")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: is not valid JSON ({error})") from error


def config_of(part: Part | None) -> dict[str, Any]:
    config = None if part is None else read_json(part.file.with_name(part.config_name))
    return config if isinstance(config, dict) else {}


def is_index(file: Path) -> bool:
    return re.search(r"\.index(\.\w+)?\.json$", file.name) is not None


def holds_weights(name: str) -> bool:
    """Whether a file of this name is a model's weights, a shard of them or their index."""
    return _WEIGHTS.fullmatch(name) is not None


def part_at(file: Path, place: Path = Path()) -> Part | None:
    """What a file is, if a library would load a folder's weights from it."""
    found = _WEIGHTS.fullmatch(file.name)
    if found is None or found["shard"]:
        return None
    return Part(place, _STEMS[found["stem"]], found["variant"] or found["late"], file)


def _preference(part: Part) -> tuple[bool, bool]:
    """Safetensors come first. Beside a whole file, diffusers takes the shards, and transformers does not."""
    return ".safetensors" not in part.file.name, is_index(part.file) != (
        part.stem == "diffusion_pytorch_model"
    )


def places_in(folder: Path) -> Iterator[Path]:
    """The subfolders that belong to the model. Others may be a trainer's earlier checkpoints."""
    yield Path()
    modules, pipeline = read_json(folder / "modules.json"), read_json(folder / "model_index.json")
    names = [one.get("path") for one in modules if isinstance(one, dict)] if isinstance(modules, list) else []
    names += list(pipeline) if isinstance(pipeline, dict) else []
    names += [
        file.parent.name
        for file in sorted(folder.glob("*/adapter_config.json"))
        if not re.search(r"checkpoint|^(epoch|step)", file.parent.name)
    ]
    for name in dict.fromkeys(name for name in names if isinstance(name, str) and name):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise CheckpointError(f"{folder}: puts a part of its model outside itself, in {name!r}")
        if (folder / name).is_dir():
            yield Path(name)
            yield from (
                inner.relative_to(folder) for inner in sorted((folder / name).iterdir()) if inner.is_dir()
            )


def parts_of(folder: Path) -> list[Part]:
    parts: dict[Part, Part] = {}
    for place in dict.fromkeys(places_in(folder)):
        found = filter(None, (part_at(file, place) for file in sorted((folder / place).iterdir())))
        for part in sorted(found, key=_preference):
            parts.setdefault(part, part)
    if not parts:
        raise CheckpointError(
            f"{folder}: is a folder with no model.safetensors, pytorch_model.bin or index of shards; "
            "name the checkpoint files themselves"
        )
    return list(parts)


def only_part(folder: Path) -> Part:
    """The plain weights, or else the one variant."""
    parts = parts_of(folder)
    plain = [
        part
        for part in parts
        if part.variant is None or Part(part.place, part.stem, None, part.file) not in parts
    ]
    if len(plain) > 1:
        raise CheckpointError(
            f"{folder}: holds several sets of weights ({', '.join(map(str, plain[:4]))}); name one of those, "
            "or average whole folders into a folder"
        )
    return plain[0]


def shard_names(part: Part, count: int) -> list[str]:
    stem = part.stem if part.variant is None else f"{part.stem}.{part.variant}"
    numbers = [""] if count == 1 else [f"-{number:05}-of-{count:05}" for number in range(1, count + 1)]
    return [f"{stem}{number}.safetensors" for number in numbers]


def write_index(folder: Path, part: Part, shards: Mapping[str, Sequence[str]], total_size: int) -> None:
    """Write the index of shards, given the names of the tensors in each."""
    name = ".".join(filter(None, [part.stem, "safetensors.index", part.variant, "json"]))
    weight_map = {tensor: file for file, tensors in shards.items() for tensor in tensors}
    contents = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / name).write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n")


def companions(folder: Path) -> tuple[list[Path], list[str]]:
    """The configuration, tokenizer and code that go with the weights, and the names of what does not.

    The first are relative paths. A subfolder counts if it is one of the model's, or holds nothing else.
    """
    places = list(dict.fromkeys(places_in(folder)))
    wanted, others = [], []
    for place in places:
        for path in sorted((folder / place).iterdir()):
            relative = path.relative_to(folder)
            if path.name.startswith(".") or holds_weights(path.name) or relative in places:
                continue
            files = sorted(path.iterdir()) if path.is_dir() else [path]
            if all(_is_companion(file) for file in files):
                wanted += [file.relative_to(folder) for file in files]
            else:
                others.append(str(relative))
    return wanted, others


def _is_companion(path: Path) -> bool:
    return not path.is_dir() and bool(_COMPANION.fullmatch(path.name) and not _ABOUT_ONE_RUN.match(path.name))
