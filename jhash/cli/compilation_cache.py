"""JAX's persistent compilation cache, for launchers: private, bounded and self-repairing."""

import atexit
import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

import platformdirs

MAX_CACHE_BYTES = 500_000_000
_DIRECTORY_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_ENTRY_SUFFIX = "-cache"
_READ_ERROR = r"Error reading persistent compilation cache entry for '(.*?)'"


def enable_compilation_cache() -> None:
    """Configures the cache through the environment, so it must run before JAX is imported."""
    if _DIRECTORY_VARIABLE not in os.environ and (directory := _make_private_directory()):
        os.environ[_DIRECTORY_VARIABLE] = str(directory)
        atexit.register(_evict_if_modified, directory, directory.stat().st_mtime_ns)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if os.environ.get(_DIRECTORY_VARIABLE):
        _delete_entries_on_read_error(Path(os.environ[_DIRECTORY_VARIABLE]))


def evict_entries(directory: Path, max_bytes: int) -> None:
    """Deletes the least recently used entries until the others occupy at most `max_bytes`.

    JAX's own limit would lock the cache for each read, and scan all entries for each write.
    """
    entries = {path: path.stat() for path in directory.glob(f"*{_ENTRY_SUFFIX}")}
    excess = sum(status.st_size for status in entries.values()) - max_bytes
    for path in sorted(entries, key=lambda p: max(entries[p].st_atime, entries[p].st_mtime)):
        if excess <= 0:
            return
        path.unlink(missing_ok=True)
        excess -= entries[path].st_size


def _make_private_directory() -> Path | None:
    """Returns the default directory, unless another user could write code for us to run there."""
    directory = platformdirs.user_cache_path("jhash") / "compiled"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:  # With a read-only home directory, launchers run without the cache.
        return None
    status = directory.stat()
    is_shared = os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077)
    return None if is_shared else directory


def _evict_if_modified(directory: Path, initial_mtime_ns: int) -> None:
    with contextlib.suppress(OSError):  # Another process may be evicting entries too.
        if directory.stat().st_mtime_ns != initial_mtime_ns:
            evict_entries(directory, MAX_CACHE_BYTES)


def _delete_entries_on_read_error(directory: Path) -> None:
    """Replaces JAX's warning about a corrupt entry by the deletion of that program's entries.

    JAX writes entries non-atomically and never overwrites one. It warns before it compiles, so
    the same run stores a valid entry.
    """
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if match := re.match(_READ_ERROR, str(message)):
            entry_name = re.compile(f"{re.escape(match[1])}-[0-9a-f]+{_ENTRY_SUFFIX}")
            with contextlib.suppress(OSError):
                for path in directory.iterdir():
                    if entry_name.fullmatch(path.name):
                        path.unlink(missing_ok=True)
                return
        show_warning(message, *args, **kwargs)

    warnings.filterwarnings("always", _READ_ERROR)
    warnings.showwarning = handle_warning
