"""Where an average goes: one safetensors file, or a folder laid out like one of the inputs."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from thalweg._whole_file import check_target, whole_file
from thalweg.checkpoints import _folder
from thalweg.checkpoints._checkpoint import Checkpoint
from thalweg.checkpoints._combine import Column, Write
from thalweg.checkpoints._names import CHECKPOINT_SUFFIXES
from thalweg.checkpoints._safetensors import Writer


def check_output(path: Path, inputs: Sequence[Path], *, force: bool) -> None:
    """Refuse what can be refused before anything is read."""
    if path.suffix != ".safetensors" and path.suffix in CHECKPOINT_SUFFIXES:
        raise ValueError(f"{path}: the output is in the safetensors format; end its name with .safetensors")
    target = path.resolve()
    for given in inputs:
        source = given.resolve()
        overwritten = path.exists() and _folder.holds_weights(path.name) and path.parent.resolve() == source
        if source.is_relative_to(target) or given.parent.resolve().is_relative_to(target) or overwritten:
            raise ValueError(f"{path}: writing here would replace the input {given}; choose another output")
    check_target(path, force=force, folder=path.suffix != ".safetensors")


class Output:
    """A file if the name ends with `.safetensors`. Otherwise a folder like the last one among the inputs."""

    def __init__(self, path: Path, checkpoints: Sequence[Checkpoint]) -> None:
        self._path = path
        self.template: Checkpoint | None = None
        self.left_out: list[str] = []
        self._companions: list[Path] = []
        if path.suffix == ".safetensors":
            return
        self.template = next((c for c in reversed(checkpoints) if c.folder is not None), None)
        if self.template is None or self.template.folder is None:
            raise ValueError(
                f"{path}: an output folder takes its configuration from an input folder, and there is none; "
                "for one file, end the name with .safetensors"
            )
        self._companions, self.left_out = _folder.companions(self.template.folder)
        self._check_nothing_lost()

    def _check_nothing_lost(self) -> None:
        """`force` replaces a model. It does not empty a folder that has other uses."""
        for parent, folders, files in os.walk(self._path):
            links = [name for name in folders if Path(parent, name).is_symlink()]
            for name in files + links:
                file = Path(parent, name).relative_to(self._path)
                if not _folder.holds_weights(str(file)) and file not in self._companions:
                    raise ValueError(
                        f"{self._path}: replacing this folder would lose {file}; "
                        "move that away, or choose another output"
                    )

    @contextlib.contextmanager
    def open(self, columns: Sequence[Column], metadata: Mapping[str, str], *, force: bool) -> Iterator[Write]:
        """Yield the function that takes the values. The output appears when the block ends normally."""
        writers: dict[str, Writer] = {}

        def write(name: str, start: int, values: Tensor) -> None:
            writers[name].write(name, start, values)

        with whole_file(self._path, force=force, folder=self.template is not None) as draft:
            for file, own in self._lay_out(draft, columns).items():
                writer = Writer(file, {column.name: (column.dtype, column.shape) for column in own}, metadata)
                writers |= {column.name: writer for column in own}
            yield write

    def _lay_out(self, draft: Path, columns: Sequence[Column]) -> Mapping[Path, Sequence[Column]]:
        """Write all but the weights, and say which file gets which. Shards are split as the template's."""
        if self.template is None or self.template.folder is None:
            return {draft: columns}
        _folder.copy_files(self._companions, self.template.folder, draft)
        groups: dict[str, list[Column]] = {}
        for column in columns:
            groups.setdefault(self.template.entries[column.name].source, []).append(column)
        names = _folder.shard_names(self.template.folder, len(groups))
        shards = {name: groups[source] for name, source in zip(names, sorted(groups), strict=True)}
        if len(shards) > 1:
            contents = {name: [column.name for column in own] for name, own in shards.items()}
            _folder.write_index(draft, contents, sum(column.nbytes for column in columns))
        return {draft / name: own for name, own in shards.items()}
