"""Checks that the same row means the same token in each of several folders."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from thalweg.checkpoints.formats.checkpoint import CheckpointError
from thalweg.checkpoints.formats.folder import read_json

_WHOLE_FILES = "spiece.model", "tokenizer.model", "sentencepiece.bpe.model"


def vocabulary_differences(folders: Sequence[Path]) -> Iterator[tuple[Path, Path, str]]:
    """Also those in subfolders of the same name, as in a diffusers pipeline."""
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
                    yield source, folder, what


def _same_files(one: Path, other: Path) -> bool:
    files = one / "tokenizer.json", other / "tokenizer.json"
    return all(file.is_file() for file in files) and files[0].read_bytes() == files[1].read_bytes()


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
