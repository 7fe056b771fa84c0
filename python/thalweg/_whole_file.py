"""Writing a file or a folder so that it appears whole or not at all."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def check_target(target: str | os.PathLike[str], *, force: bool, folder: bool = False) -> None:
    """Raise the `OSError` that `whole_file` would, so that a long job can fail before it starts."""
    path = Path(target)
    if not path.resolve().parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "the folder to write in does not exist", str(path))
    if not path.exists():
        return
    if folder and not path.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "is a file, and the output is a folder", str(path))
    if not folder and not path.is_file():
        raise IsADirectoryError(errno.EISDIR, "is a folder or a device, and the output is a file", str(path))
    if not force and not (folder and not any(path.iterdir())):
        raise FileExistsError(errno.EEXIST, "already exists", str(path))


@contextlib.contextmanager
def whole_file(target: str | os.PathLike[str], *, force: bool, folder: bool = False) -> Iterator[Path]:
    """Yield a path with the target's name to write to. It becomes the target if the block ends normally.

    With `folder` the path is an empty folder. Without `force` an existing target, other than an empty folder,
    raises `FileExistsError`. A target that is a symbolic link is itself replaced: what it points to may be
    shared, as in Hugging Face's cache.
    """
    check_target(target, force=force, folder=folder)
    path = Path(os.path.abspath(target))  # noqa: PTH100  `resolve` would follow a link.
    scratch = None
    try:
        scratch = Path(tempfile.mkdtemp(prefix=".thalweg-", suffix=".partial", dir=path.parent))
        draft = scratch / path.name
        if folder:
            draft.mkdir()
        yield draft
        check_target(target, force=force, folder=folder)
        _put_in_place(draft, path)
    except OSError as error:
        ours = ".thalweg-" in str(error.filename) + str(error.filename2)
        if error.errno is None or not (ours or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(target)) from error
    finally:
        if scratch is not None:
            shutil.rmtree(scratch, ignore_errors=True)


def _put_in_place(draft: Path, path: Path) -> None:
    if not os.path.lexists(path):
        draft.rename(path)
        return
    _flush(draft)  # The old contents go only once the new ones would survive a power cut.
    if not draft.is_dir():
        draft.replace(path)
        return
    old = draft.with_name("old" if draft.name != "old" else "older")
    try:
        path.rename(old)
        draft.rename(path)
    finally:
        if not os.path.lexists(path):
            old.rename(path)


def _flush(draft: Path) -> None:
    for path in draft.rglob("*") if draft.is_dir() else [draft]:
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
