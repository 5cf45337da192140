"""Exclusive locks between the processes and threads that write one local path."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jhash.errors import InputError
from jhash.storage.paths import PathLike, resolve_path
from jhash.storage.remote import RemotePath

LOCK_NAME = ".jhash.lock"


@contextlib.contextmanager
def lock_directory(path: PathLike) -> Iterator[None]:
    """Holds the write lock of the directory `path`, waiting for its current holder.

    The lock is re-entrant in one thread, and the operating system releases it if the process dies.
    Readers need no lock. A bucket has none: its conditional write detects a concurrent save.
    """
    directory = resolve_path(path).resolve()
    if isinstance(directory, RemotePath):
        yield
        return
    if directory.is_file():
        raise InputError(f"{path} is a file; pass the path of a directory")
    missing = [entry for entry in (directory, *directory.parents) if not entry.exists()]
    try:
        with hold_lock_file(directory / LOCK_NAME):
            yield
    finally:
        with contextlib.suppress(OSError):  # Only directories that stayed empty are removed.
            for entry in missing:
                entry.rmdir()


@contextlib.contextmanager
def hold_lock_file(path: Path) -> Iterator[None]:
    """Locks the file `path`, creating it and its parent directories, and deletes it afterwards."""
    import filelock  # Its import is a cost that processes which only read need not pay.

    with filelock.FileLock(path, is_singleton=True) as lock:
        try:
            yield
        finally:
            # A waiter that acquires the unlinked file detects that, and opens the path again.
            if lock.lock_counter == 1:
                with contextlib.suppress(OSError):
                    path.unlink()
