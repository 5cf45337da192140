"""Saved directories (models, indexes and checkpoints), and their atomic replacement.

A saved directory holds `jhash.json`, which gives its kind and format version and names the
subdirectory with its contents. That name is the revision. A save fills a new subdirectory,
replaces `jhash.json` in one atomic step, and then deletes all other revisions.
"""

import contextlib
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jhash.errors import InputError
from jhash.storage import atomic_write
from jhash.storage.locking import LOCK_NAME, lock_directory
from jhash.storage.manifest import (
    CONTENTS_PATTERN,
    MANIFEST,
    Manifest,
    read_manifest,
    serialize_manifest,
    verify_checksums,
)
from jhash.storage.paths import AnyPath, PathLike, get_local_path, resolve_path
from jhash.storage.remote import RemotePath

ANY_REVISION = "any"
_TEMPORARY_FILE_PATTERN = re.compile(r"\.jhash\.json\.(lock|([0-9a-f]{12}\.)?partial)")


class ConcurrentWriteError(InputError):
    """Another writer saved the directory first. Its version is intact."""


def get_revision(path: PathLike, kind: str) -> str | None:
    """Returns the revision of the `kind` saved at `path`, or None if there is no manifest."""
    directory = resolve_path(path)
    return read_manifest(directory, kind)["contents"] if (directory / MANIFEST).exists() else None


def check_replaceable(path: PathLike, kind: str) -> None:
    """Raises `InputError` unless `path` is absent, empty, a saved `kind` or a killed first save."""
    directory = resolve_path(path)
    if not directory.exists():
        return
    if directory.is_dir() and all(
        entry.name == LOCK_NAME or _is_written_by_save(entry) for entry in directory.iterdir()
    ):
        return
    try:
        read_manifest(directory, kind)
    except InputError:
        raise InputError(
            f"{directory} exists and is not a jhash {kind}; choose another path, or move it"
        ) from None


@contextlib.contextmanager
def write_directory(
    path: PathLike,
    kind: str,
    version: int,
    metadata: dict[str, Any],
    expected_revision: str | None = ANY_REVISION,
) -> Iterator[Path]:
    """Yields an empty local directory, which becomes the contents of `path` if the block completes.

    The name of the yielded directory is the new revision.

    Args:
        path: A local directory or a bucket URL.
        kind: "model", "index" or "checkpoint".
        version: The format version.
        metadata: JSON fields for the manifest, read when the block completes.
        expected_revision: The revision to replace, or None to require that there is none.

    Raises:
        ConcurrentWriteError: If `path` has another revision, or a concurrent save to the same
            bucket URL commits first.
    """
    directory = resolve_path(path).resolve()
    check_replaceable(path, kind)
    revision = f"contents-{uuid.uuid4().hex[:12]}"
    with lock_directory(directory), contextlib.ExitStack() as stack:
        if isinstance(directory, RemotePath):
            manifest_version = (directory / MANIFEST).get_version()
            contents = Path(stack.enter_context(tempfile.TemporaryDirectory()), revision)
        else:
            contents = directory / revision
        previous_revision = get_revision(directory, kind)
        if expected_revision not in (ANY_REVISION, previous_revision):
            raise _make_conflict_error(directory, kind)
        if isinstance(directory, Path):  # Leftovers may occupy the space that this save needs.
            _remove_entries(_list_written_entries(directory), keep=previous_revision)
        try:
            contents.mkdir()
            yield contents
            for entry in contents.rglob("*"):
                atomic_write.check_complete(entry, entry.suffix)
            fields = {"kind": kind, "version": version, "contents": revision, **metadata}
            manifest = serialize_manifest(fields, contents)
            if isinstance(directory, RemotePath):
                _commit_remote(directory, kind, contents, manifest, manifest_version)
            else:
                for entry in (*contents.rglob("*"), contents, directory, directory.parent):
                    atomic_write.sync_path(entry)
                atomic_write.write_text(directory / MANIFEST, manifest)
        finally:
            # The manifest decides, because an interrupt can arrive just after the commit.
            if isinstance(directory, Path):
                _remove_entries(_list_written_entries(directory), get_revision(directory, kind))


def read_directory[T](
    path: PathLike,
    kind: str,
    max_version: int,
    read_contents: Callable[[Path, Manifest], T],
) -> T:
    """Verifies the checksums of a saved `kind`, and returns `read_contents(contents, manifest)`.

    `contents` is a local directory whose name is the revision. If a concurrent save deletes it,
    `read_contents` is called again with the new one. It must open or memory-map each file that it
    needs before it returns. Its exceptions, except `InputError`, are reported as corruption.
    """
    directory = resolve_path(path)
    manifest = read_manifest(directory, kind)
    may_be_cached = isinstance(directory, RemotePath)
    while True:
        if manifest["version"] > max_version:
            raise InputError(
                f"{directory} has {kind} format {manifest['version']}, and this jhash reads up to "
                f"{max_version}; upgrade jhash"
            )
        contents = None
        try:
            contents = _fetch_contents(directory, manifest["contents"])
            verify_checksums(manifest, contents)
            return read_contents(contents, manifest)
        except Exception as error:  # The libraries that read arrays raise many types.
            failed_manifest, manifest = manifest, read_manifest(directory, kind)
            if manifest["contents"] != failed_manifest["contents"]:
                continue
            if isinstance(error, InputError | MemoryError | PermissionError):
                raise
            if may_be_cached:  # The cached copy may be corrupt, or evicted by another reader.
                may_be_cached = False
                _remove_entries([contents] if contents else [])
                continue
            if contents is None:
                raise
            cause = str(error).strip().partition("\n")[0][:100]
            raise InputError(
                f"the {kind} {directory} is corrupt or incomplete ({cause}); restore or rebuild it"
            ) from error


def remove_directory(path: PathLike, kind: str) -> None:
    """Deletes the `kind` saved at `path` and no other file, then `path` itself if it is empty."""
    directory = resolve_path(path)
    if not directory.is_dir():
        return
    with lock_directory(directory):
        try:
            get_revision(directory, kind)
        except InputError:  # The manifest belongs to another kind, or to another program.
            return
        (directory / MANIFEST).unlink(missing_ok=True)
        _remove_entries(_list_written_entries(directory))
    if isinstance(directory, Path) and directory.resolve() != Path.cwd():
        with contextlib.suppress(OSError):
            directory.rmdir()


def _commit_remote(
    directory: RemotePath, kind: str, contents: Path, manifest: str, manifest_version: str | None
) -> None:
    """Uploads `contents`, then writes `manifest` if the stored one still has `manifest_version`."""
    target = directory / MANIFEST
    (directory / contents.name).upload(contents)
    # Each revision listed here comes from a save that began before this commit. If this commit
    # succeeds, that save's conditional write fails, so its revision is safe to delete.
    entries = _list_written_entries(directory)
    try:
        # This comparison serves S3-compatible servers that ignore the condition.
        is_committed = target.get_version() == manifest_version
        if is_committed:
            target.write_if_version(manifest.encode(), manifest_version)
    except OSError:
        if target.get_version() == manifest_version:
            raise
        # The client may have repeated a write whose response was lost.
        is_committed = get_revision(directory, kind) == contents.name
    if not is_committed:
        _remove_entries([directory / contents.name])
        raise _make_conflict_error(directory, kind)
    _remove_entries(entries, keep=contents.name)


def _fetch_contents(directory: AnyPath, revision: str) -> Path:
    contents = get_local_path(directory / revision).resolve()
    if isinstance(directory, RemotePath):
        _remove_entries(_list_written_entries(contents.parent), keep=revision)
    return contents


def _is_written_by_save(entry: AnyPath) -> bool:
    return any(p.fullmatch(entry.name) for p in (CONTENTS_PATTERN, _TEMPORARY_FILE_PATTERN))


def _list_written_entries(directory: AnyPath) -> list[AnyPath]:
    return [entry for entry in directory.iterdir() if _is_written_by_save(entry)]


def _remove_entries(entries: Iterable[AnyPath], keep: str | None = None) -> None:
    """Deletes `entries` except the one named `keep`. The next save retries a failed deletion."""
    for entry in entries:
        if entry.name != keep:
            with contextlib.suppress(OSError):
                if isinstance(entry, RemotePath):
                    entry.remove_tree()
                elif entry.is_dir():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()


def _make_conflict_error(directory: AnyPath, kind: str) -> ConcurrentWriteError:
    return ConcurrentWriteError(
        f"another writer has saved the {kind} {directory} in the meantime, so nothing was "
        "overwritten; load it again and repeat the change, or save to another path"
    )
