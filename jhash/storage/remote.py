"""Objects in S3 and Google Cloud Storage buckets. The only module that uses fsspec."""

import contextlib
import dataclasses
import posixpath
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from jhash.errors import InputError, require_extra

_DRIVERS = {"s3": "s3fs", "gs": "gcsfs"}
_CONCURRENT_TRANSFER_COUNT = 16


@dataclasses.dataclass(frozen=True, order=True)
class RemotePath:
    """A bucket URL with the part of `pathlib.Path`'s interface that jhash uses.

    It has no `__fspath__`, so code that would create a local directory named `s3:` raises
    `TypeError`. It calls no fsspec method that expands glob characters.

    Attributes:
        scheme: "s3" or "gs".
        key: The bucket name, a slash and the object name.
    """

    scheme: str
    key: str

    def __post_init__(self) -> None:
        require_extra("cloud", "fsspec", _DRIVERS[self.scheme])
        key = posixpath.normpath(self.key.lstrip("/"))
        if key.partition("/")[0] in (".", ".."):
            raise InputError(f"the URL {self} has no bucket; write {self.scheme}://bucket/name")
        object.__setattr__(self, "key", key)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __truediv__(self, name: str | Path) -> "RemotePath":
        return RemotePath(self.scheme, f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.scheme, posixpath.dirname(self.key) or self.key)

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.with_name(self.stem + suffix)

    def resolve(self) -> "RemotePath":
        return self

    def exists(self) -> bool:
        return bool(self._get_info())

    def is_file(self) -> bool:
        return self._get_info().get("type") == "file"

    def is_dir(self) -> bool:
        return self._get_info().get("type") == "directory"

    def iterdir(self) -> Iterator["RemotePath"]:
        with self._connect() as filesystem:
            children = {RemotePath(self.scheme, key) for key in filesystem.ls(self.key, False)}
        return iter(sorted(children - {self}))

    def read_bytes(self) -> bytes:
        with self._connect() as filesystem:
            return filesystem.cat_file(self.key)

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def unlink(self, missing_ok: bool = False) -> None:
        ignored = [FileNotFoundError] if missing_ok else []
        with contextlib.suppress(*ignored), self._connect() as filesystem:
            filesystem.rm_file(self.key)

    def get_version(self) -> str | None:
        """Returns the object's generation (GCS) or ETag (S3), or None if it does not exist."""
        return _get_version(self._get_info())

    def write_if_version(self, data: bytes, version: str | None) -> None:
        """Writes `data` if `get_version()` is still `version`. The server makes the comparison."""
        condition = "IfMatch" if self.scheme == "s3" else "if_generation_match"
        options = {"mode": "create"} if version is None else {condition: version}
        with self._connect() as filesystem:
            filesystem.pipe_file(self.key, data, **options)

    def upload(self, source: Path) -> None:
        """Copies the local file `source`, or each file under that directory, to this path."""
        if source.is_dir():
            files = [file for file in source.rglob("*") if file.is_file()]
            with ThreadPoolExecutor(_CONCURRENT_TRANSFER_COUNT) as pool:
                list(pool.map(lambda f: (self / f.relative_to(source).as_posix()).upload(f), files))
            return
        with self._connect() as filesystem:
            filesystem.put_file(str(source), self.key)

    def download(self) -> Path:
        """Updates the cached copy of this object or prefix, and returns its local path."""
        info = self._get_info()
        if not info:
            raise InputError(f"{self} does not exist; check the URL")
        objects = {self: info} if info["type"] == "file" else self._list_objects()
        with ThreadPoolExecutor(_CONCURRENT_TRANSFER_COUNT) as pool:
            cached = set(pool.map(RemotePath._download_object, objects, objects.values()))
        local_path = self.get_cache_path()
        if info["type"] != "file":
            local_path.mkdir(parents=True, exist_ok=True)
            for file in set(local_path.rglob("*")) - cached:
                if file.is_file():
                    file.unlink(missing_ok=True)
        return local_path

    def remove_tree(self) -> None:
        """Deletes each object under this prefix."""
        for path in self._list_objects():
            path.unlink(missing_ok=True)

    def get_cache_path(self, section: str = "objects") -> Path:
        """Returns the path of the cached copy. The cache mirrors the bucket's hierarchy."""
        import platformdirs

        root = platformdirs.user_cache_path("jhash") / "buckets"
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        return root / section / self.scheme / self.key

    def _download_object(self, info: dict[str, Any]) -> Path:
        target, version_file = self.get_cache_path(), self.get_cache_path("versions")
        version = str(_get_version(info))
        with contextlib.suppress(FileNotFoundError):
            if version_file.read_text() == version and target.stat().st_size == info["size"]:
                return target
        partial = self.get_cache_path("partial").with_name(uuid.uuid4().hex)
        for path in target, version_file, partial:
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self._connect() as filesystem:
                filesystem.get_file(self.key, str(partial))
            version_file.unlink(missing_ok=True)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        version_file.write_text(version)
        return target

    def _list_objects(self) -> dict["RemotePath", dict[str, Any]]:
        with self._connect() as filesystem:
            listing = filesystem.find(self.key, detail=True)
        objects = {RemotePath(self.scheme, k): v for k, v in listing.items() if k[-1] != "/"}
        # An object name may contain "..", which must not lead outside the prefix.
        return {path: info for path, info in objects.items() if path.key.startswith(f"{self.key}/")}

    def _get_info(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError), self._connect() as filesystem:
            return filesystem.info(self.key)
        return {}

    @contextlib.contextmanager
    def _connect(self) -> Iterator[Any]:
        """Yields the fsspec file system, and converts its errors to `OSError` with the URL."""
        import fsspec

        try:
            # A cached listing would hide another process's writes.
            yield fsspec.filesystem(self.scheme, use_listings_cache=False)
        except Exception as error:  # Credential and connection errors have no common base class.
            error_type = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise error_type(f"cannot access {self}: {type(error).__name__}: {error}") from error


def _get_version(info: dict[str, Any]) -> str | None:
    return info.get("generation") or info.get("ETag")
