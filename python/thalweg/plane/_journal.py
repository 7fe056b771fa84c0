"""The file that lets an interrupted evaluation go on: a line that says whose it is, then one per point."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from thalweg._landscape import Metrics
from thalweg._whole_file import check_target, whole_file

_HEADER = {"format": "thalweg-progress", "version": 1}


def digest(tensors: Iterable[Tensor], text: object = "") -> str:
    total = hashlib.sha256(json.dumps(text).encode())
    for tensor in tensors:
        dense = tensor.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format)
        total.update(dense.view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


class Journal:
    def __init__(self, path: Path, identity: Mapping[str, str], count: int) -> None:
        """`identity` has a digest for each thing that must be the same, and `count` counts the points."""
        self._path = path
        self._header = json.dumps(_HEADER | {"identity": identity}) + "\n"
        self.results: dict[int, Metrics] = {}
        if not path.exists():
            check_target(path, force=False)
            return
        with path.open("r+b") as file:
            self._check(file.readline(10_000), identity)
            end = file.tell()
            for number, line in enumerate(file, start=2):
                if line.endswith(b"\n"):
                    self._read(line, number, count)
                    end += len(line)
            file.truncate(end)  # A line with no end was cut short by the interruption.

    def add(self, results: Mapping[int, Metrics]) -> None:
        lines = "".join(json.dumps(result) + "\n" for result in results.items())
        if self._path.exists():
            with self._path.open("a") as file:
                file.write(lines)
        else:  # Only now, so that a run which fails at once leaves nothing behind.
            with whole_file(self._path, force=False) as draft:
                draft.write_text(self._header + lines)

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self._path} cannot be resumed: {reason}. To start afresh, delete it")

    def _check(self, line: bytes, identity: Mapping[str, str]) -> None:
        try:
            header = json.loads(line)
            kind, version, found = header["format"], header["version"], dict(header["identity"])
        except (ValueError, KeyError, TypeError, RecursionError):
            kind = None
        if kind != _HEADER["format"]:
            raise ValueError(f"{self._path} is not the progress of an evaluation; choose another file")
        if version != _HEADER["version"]:
            raise self.refusal(f"its version is {version!r}, and this release reads version 1")
        for name, value in identity.items():
            if found.get(name) != value:
                raise self.refusal(f"it is from a different plane or line, with other {name}")

    def _read(self, line: bytes, number: int, count: int) -> None:
        try:
            index, values = json.loads(line)
            metrics = {name: float(value) for name, value in values.items()}
            sound = index in range(count) and metrics.keys() == self.results.get(0, metrics).keys()
        except (ValueError, TypeError, AttributeError, RecursionError):
            sound = False
        if not sound:
            raise self.refusal(f"line {number} is damaged")
        self.results[int(index)] = metrics
