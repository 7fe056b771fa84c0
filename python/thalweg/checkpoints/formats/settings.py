"""Checks that the same row means the same thing in each of several folders."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError
from thalweg.checkpoints.formats.folder import config_of, read_json

_HARMLESS = re.compile(
    r"_.*|.*(_version|drop(out)?(_\w+)?|dtype|_token_ids?|_path|_implementation|_loss\w*|_coef|_prob|_penalty)|.*drop_path.*"
    r"|architectures|auto_map(ping)?|use_cache|gradient_checkpointing|initializer_.*|init_.*|problem_type|num_labels"
    r"|label2id|finetuning_task|task_.*|summary_.*|output_.*|return_dict.*|torchscript|use_bfloat16|pruned_heads"
    r"|(max|min)_(length|new_tokens|position_embeddings)|num_beam.*|do_sample|temperature|top_[kp]|early_stopping"
    r"|no_repeat_.*|.*suppress_tokens|forced_.*|mask_(time|feature)_.*|apply_spec_augment|sample_size|pretraining_tp"
    r"|inference_mode|revision|target_modules|modules_to_save|tokenizer_class|prefix|chunk_size_feed_forward"
)
LORA_SCALE = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
_WHOLE_FILES = "spiece.model", "tokenizer.model", "sentencepiece.bpe.model"


def check_settings(checkpoints: Sequence[Checkpoint], *, but_scale: bool = False) -> None:
    """Settings are compared where both sides state them. `but_scale` lets LoRA's ranks and alphas differ."""
    distinct: list[tuple[str, dict[str, Any]]] = []
    for checkpoint in (one for one in checkpoints if one.folder is not None):
        config = {k: v for k, v in config_of(checkpoint.part).items() if not (but_scale and k in LORA_SCALE)}
        for label, earlier in distinct:
            for difference in _differences(earlier, config):
                _refuse(label, checkpoint.label, difference)
        distinct += [(checkpoint.label, config)] if all(config != earlier for _, earlier in distinct) else []


def check_vocabularies(folders: Sequence[Path]) -> None:
    """Also those in subfolders of the same name, as in a diffusers pipeline."""
    if len(folders) < 2:
        return
    for place in ["", *(path.name for path in sorted(folders[0].glob("tokenizer*/")))]:
        known: dict[Any, tuple[Any, Path]] = {}
        for index, folder in enumerate(folder / place for folder in folders):
            if index > 0 and _same_files(folders[index - 1] / place, folder):
                continue
            for row, token in _vocabulary(folder).items():
                other, source = known.setdefault(row, (token, folder))
                if other != token:
                    what = (
                        f"token {row} is {other!r} and {token!r}"
                        if isinstance(row, int)
                        else f"their {row} differ"
                    )
                    _refuse(str(source), str(folder), what)


def _same_files(one: Path, other: Path) -> bool:
    files = one / "tokenizer.json", other / "tokenizer.json"
    return all(file.is_file() for file in files) and files[0].read_bytes() == files[1].read_bytes()


def _refuse(one: str, other: str, difference: str) -> None:
    raise CheckpointError(
        f"{one} and {other} are not of one model: {difference}. "
        "If that does not matter, name their weight files and not the folders"
    )


def _differences(one: Mapping[str, Any], other: Mapping[str, Any], within: str = "") -> Iterator[str]:
    for key in (key for key in one if key in other and one[key] != other[key]):
        a, b = one[key], other[key]
        if _HARMLESS.fullmatch(key) or (key == "id2label" and not (_are_named(a) and _are_named(b))):
            continue
        if isinstance(a, dict) and isinstance(b, dict) and key not in LORA_SCALE:
            yield from _differences(a, b, f"{within}{key}.")
        else:
            yield f"{within}{key} is {a!r:.60} and {b!r:.60}"


def _are_named(labels: object) -> bool:
    return isinstance(labels, dict) and not all(
        re.fullmatch(r"LABEL_\d+", str(label)) for label in labels.values()
    )


def _vocabulary(folder: Path) -> dict[Any, Any]:
    """Each row's token. Where they cannot be read, the bytes of the files that hold them."""
    try:
        if tokenizer := read_json(folder / "tokenizer.json"):
            vocabulary = tokenizer["model"]["vocab"]
            rows = (
                _by_row(vocabulary)
                if isinstance(vocabulary, dict)
                else {i: pair[0] for i, pair in enumerate(vocabulary)}
            )
            return rows | {token["id"]: token["content"] for token in tokenizer.get("added_tokens", ())}
        rows = _by_row(read_json(folder / "vocab.json") or {})
        if not rows and (folder / "vocab.txt").is_file():
            rows = dict(
                enumerate((folder / "vocab.txt").read_text("utf-8-sig").removesuffix("\n").split("\n"))
            )
        whole = {
            name: (folder / name).read_bytes()
            for name in _WHOLE_FILES
            if not rows and (folder / name).is_file()
        }
        return rows | whole | _by_row(read_json(folder / "added_tokens.json") or {})
    except (KeyError, TypeError, AttributeError, UnicodeError) as error:
        raise CheckpointError(f"{folder}: its tokenizer's files are damaged ({error!r})") from error


def _by_row(tokens: Mapping[str, Any]) -> dict[Any, Any]:
    return {row: token for token, row in tokens.items() if isinstance(row, int)}
