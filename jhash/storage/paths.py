"""Resolving a user's path, which is local or a `gs://` or `s3://` URL."""

import os
import re
from pathlib import Path

from jhash.errors import InputError
from jhash.storage.remote import RemotePath

PathLike = str | os.PathLike[str] | RemotePath
AnyPath = Path | RemotePath

# `Path("s3://bucket/key")` collapses the two slashes, so one slash also marks a bucket URL.
_BUCKET_URL = re.compile(r"(gs|gcs|s3):/+(.*)", re.IGNORECASE | re.DOTALL)
_OTHER_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def resolve_path(path: PathLike) -> AnyPath:
    """Returns a `RemotePath` for a bucket URL, and otherwise a `Path` with `~` expanded.

    Raises:
        InputError: For an empty path, another URL scheme, or a URL without the `cloud` extra.
    """
    if isinstance(path, RemotePath):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"the path is {path!r:.60}; pass a local path or a gs:// or s3:// URL")
    text = os.fspath(path)
    if match := _BUCKET_URL.fullmatch(text):
        return RemotePath(match[1].lower().replace("gcs", "gs"), match[2])
    if _OTHER_URL.match(text):
        raise InputError(f"the URL {text} is unsupported; pass a local path, gs:// or s3://")
    # Unlike Path.expanduser, this accepts names such as "~$report.csv" that name no user.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def get_local_path(path: PathLike) -> Path:
    """Returns a local file or directory to read `path` from.

    A local path is only resolved. A remote object, or each object under a remote prefix, is
    downloaded to the user's cache directory unless the cached copy is current.
    """
    resolved = resolve_path(path)
    return resolved.download() if isinstance(resolved, RemotePath) else resolved
