"""Where an average goes: one file, or a folder laid out like one of the inputs."""

import contextlib
import functools
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from thalweg._whole_file import check_target, whole_file
from thalweg.checkpoints._combine import Column, Section, combine_columns
from thalweg.checkpoints._torch_output import write_torch_file
from thalweg.checkpoints.formats import folder as hub_folder
from thalweg.checkpoints.formats.names import CHECKPOINT_SUFFIXES
from thalweg.checkpoints.formats.safetensors import Writer


def is_folder(path: Path) -> bool:
    return path.suffix not in CHECKPOINT_SUFFIXES


def is_torch_file(path: Path) -> bool:
    return not is_folder(path) and path.suffix != ".safetensors"


def check_output(path: Path, inputs: Sequence[Path], *, force: bool) -> None:
    """Refuse what can be refused before anything is read."""
    target = path.resolve()
    for given in inputs:
        folder = given.parent if hub_folder.is_index(given) else given
        files = (
            [file for file in folder.rglob("*") if file.is_symlink() or _is_read(file)]
            if path.exists() and folder.is_dir()
            else []
        )
        own = [file for file in files if not is_folder(path) or file.is_symlink() or file.parent == folder]
        needed = (stop for file in (given, *own) for stop in _stops(file))
        if given.parent.resolve().is_relative_to(target) or any(
            stop.is_relative_to(target) for stop in needed
        ):
            raise ValueError(f"{path}: writing here would replace the input {given}; choose another output")
    check_target(path, force=force, folder=is_folder(path))


def _is_read(file: Path) -> bool:
    return hub_folder.holds_weights(file.name) or file.name == "meta.pt" or file.suffix == ".distcp"


def _stops(path: Path) -> Iterator[Path]:
    """Each link that leads from a path to its contents, and the last file."""
    yield path.resolve()
    while path.is_symlink():
        path = path.parent.resolve() / path.name
        yield path
        path = path.parent / path.readlink()


class Output:
    """A file, or with a `template` a folder like that one."""

    def __init__(self, path: Path, template: Path | None) -> None:
        self._path, self._template = path, template
        self._companions, self.left_out = ([], []) if template is None else hub_folder.companions(template)
        if template is not None:
            self._check_nothing_lost()

    def _check_nothing_lost(self) -> None:
        """`force` replaces a model. It does not empty a folder that has other uses."""
        places = {Path(), *(file.parent for file in self._companions)}
        for parent, folders, files in os.walk(self._path):
            links = [name for name in folders if Path(parent, name).is_symlink()]
            for name in files + links:
                file = Path(parent, name).relative_to(self._path)
                if (
                    not (hub_folder.holds_weights(name) and file.parent in places)
                    and file not in self._companions
                ):
                    raise ValueError(
                        f"{self._path}: replacing this folder would lose {file}; "
                        "move that away, or choose another output"
                    )

    def write(
        self,
        sections: Sequence[Section],
        sigma_rel: float | None,
        advance: Callable[[float], None],
        *,
        force: bool,
    ) -> None:
        """The output appears whole, or not at all."""
        if is_torch_file(self._path):
            with whole_file(self._path, force=force) as draft:
                write_torch_file(draft, sections, sigma_rel, advance)
            return
        with self._open(sections, force=force) as writers:
            for section, own in zip(sections, writers, strict=True):
                combine_columns(section.columns, functools.partial(_write, own), advance)

    @contextlib.contextmanager
    def _open(self, sections: Sequence[Section], *, force: bool) -> Iterator[list[dict[str, Writer]]]:
        """Yield each section's writers, by tensor. The output appears when the block ends normally."""
        with whole_file(self._path, force=force, folder=self._template is not None) as draft:
            for file in self._companions if self._template is not None else ():
                (draft / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(
                    f"{self._template}/{file}", draft / file
                )  # A cached snapshot's may be read-only links.
            writers: list[dict[str, Writer]] = [{} for _ in sections]
            for section, own in zip(sections, writers, strict=True):
                for file, columns in self._lay_out(draft, section).items():
                    shapes = {column.name: (column.dtype, column.shape) for column in columns}
                    own |= dict.fromkeys(shapes, Writer(file, shapes, section.aliases | section.metadata))
            yield writers

    def _lay_out(self, draft: Path, section: Section) -> Mapping[Path, Sequence[Column]]:
        """Write all but the weights, and say which file gets which. Shards are split as the template's."""
        if self._template is None:
            return {draft: section.columns}
        part = section.template.part or hub_folder.only_part(self._template)
        folder = draft / part.place
        folder.mkdir(parents=True, exist_ok=True)
        if (config := hub_folder.config_of(part)) and (
            changed := _changed(config, section.settings)
        ) != config:
            (folder / part.config_name).write_text(json.dumps(changed, indent=2) + "\n")
        groups: dict[str, list[Column]] = {}
        for column in section.columns:
            groups.setdefault(section.template.entries[column.name].source, []).append(column)
        names = hub_folder.shard_names(part, len(groups))
        shards = {name: groups[source] for name, source in zip(names, sorted(groups), strict=True)}
        if len(shards) > 1:
            contents = {name: [column.name for column in own] for name, own in shards.items()}
            hub_folder.write_index(folder, part, contents, sum(column.nbytes for column in section.columns))
        return {folder / name: own for name, own in shards.items()}


def _write(writers: Mapping[str, Writer], name: str, start: int, values: Tensor) -> None:
    writers[name].write(name, start, values)


def _changed(config: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """transformers loads in the dtype that the configuration states, under either name, at any depth."""

    def with_dtype(level: dict[str, Any]) -> dict[str, Any]:
        return {
            key: with_dtype(value)
            if isinstance(value, dict)
            else settings["dtype"]
            if value and key in ("dtype", "torch_dtype")
            else value
            for key, value in level.items()
        }

    return (with_dtype(config) if "dtype" in settings else config) | {
        k: v for k, v in settings.items() if k != "dtype"
    }
