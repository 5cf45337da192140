"""Replacing a file atomically, so that a kill or a full disk preserves the previous version."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jhash.errors import InputError
from jhash.storage.locking import hold_lock_file
from jhash.storage.paths import PathLike, resolve_path
from jhash.storage.remote import RemotePath


def check_writable(path: PathLike) -> None:
    """Raises `InputError` unless the file or directory `path` can be written.

    Call it before long work, so that the result is not lost to a wrong path.
    """
    target = resolve_path(path).resolve()
    if isinstance(target, RemotePath):
        probe = target.with_name(f".jhash-{uuid.uuid4().hex[:12]}.partial")
        try:
            probe.write_if_version(b"", None)
            probe.unlink()
        except OSError as error:
            raise InputError(f"cannot write {target}: {error.__cause__}; check the URL") from error
        return
    directory = target if target.is_dir() else next(p for p in target.parents if p.exists())
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(
            f"cannot write in {directory}: {error.strerror}; choose another path"
        ) from error


@contextlib.contextmanager
def open_atomic_file(path: PathLike) -> Iterator[BinaryIO]:
    """Yields a seekable file that replaces `path`, local or remote, when the block completes."""
    target = resolve_path(path)
    if isinstance(target, RemotePath):
        with tempfile.TemporaryDirectory(prefix="jhash-") as directory:
            with open_atomic_file(Path(directory, target.name)) as file:
                yield file
            target.upload(Path(directory, target.name))
        return
    if target.exists() and not target.is_file():  # A rename would destroy a device or a pipe.
        with target.open("wb") as file:
            yield file
        return
    target = target.resolve()
    # The names are fixed, so the next write reuses and removes the files of a killed one.
    partial = target.with_name(f".{target.name}.partial")
    with hold_lock_file(target.with_name(f".{target.name}.lock")):
        try:
            partial.unlink(missing_ok=True)
            with partial.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            check_complete(partial, target.suffix)
            partial.replace(target)
            sync_path(target.parent)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Replaces `path` with `text` in UTF-8. Surrogates from non-UTF-8 file names are escaped."""
    with open_atomic_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def check_complete(file: Path, suffix: str) -> None:
    """Raises `OSError` for a truncated .npy file, since `np.save` ignores a failed last write."""
    if suffix == ".npy":
        import numpy as np

        try:
            np.lib.format.open_memmap(file, "r")
        except ValueError as error:
            raise OSError(f"the write of {file} is truncated; the disk may be full") from error


def sync_path(path: Path) -> None:
    """Flushes a file's data, or a directory's entries, to the disk."""
    is_directory = path.is_dir()
    # Windows and some network file systems cannot synchronise a directory.
    with contextlib.suppress(*[OSError] * is_directory):
        descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
