"""`jhash.json`, which describes a saved directory, and the checksums that it holds."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from jhash.errors import InputError
from jhash.storage.locking import LOCK_NAME
from jhash.storage.paths import AnyPath

MANIFEST = "jhash.json"
CONTENTS_PATTERN = re.compile(r"contents-[0-9a-f]{12}")
_CHECKSUM_BLOCK_BYTES = 2**20

type Manifest = dict[str, Any]


def read_manifest(directory: AnyPath, kind: str) -> Manifest:
    """Returns the manifest of `directory`, or raises `InputError` unless it holds a `kind`."""
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        stored_kind, version, contents = (manifest[key] for key in ("kind", "version", "contents"))
        is_valid = isinstance(version, int) and CONTENTS_PATTERN.fullmatch(contents)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
        is_valid = False
    if not is_valid:
        if not directory.exists() or _holds_only_lock(directory):
            raise InputError(f"there is no {kind} at {directory}; check the path")
        raise InputError(f"{directory} is not a jhash {kind}: it has no readable {MANIFEST}")
    if stored_kind != kind:
        raise InputError(f"{directory} is a jhash {stored_kind}; expected a jhash {kind}")
    return manifest


def serialize_manifest(fields: Manifest, contents: Path) -> str:
    """Returns `fields` as JSON, with checksums of the files under `contents` and of the JSON."""
    files = sorted(file for file in contents.rglob("*") if file.is_file())
    checksums = {file.relative_to(contents).as_posix(): _compute_crc32(file) for file in files}
    manifest = json.loads(json.dumps({**fields, "checksums": checksums}))
    return json.dumps({**manifest, "manifest_checksum": _compute_json_crc32(manifest)}, indent=1)


def verify_checksums(manifest: Manifest, contents: Path) -> None:
    """Raises `ValueError` if a checksum differs. Manifests of the first release have none."""
    fields = dict(manifest)
    expected = fields.pop("manifest_checksum", None)
    if expected is not None and expected != _compute_json_crc32(fields):
        raise ValueError(f"checksum mismatch in {MANIFEST}")
    for name, checksum in manifest.get("checksums", {}).items():
        if not (contents / name).is_file() or ".." in Path(name).parts or Path(name).is_absolute():
            raise ValueError(f"{name} is missing")
        if _compute_crc32(contents / name) != checksum:
            raise ValueError(f"checksum mismatch in {name}")


def _holds_only_lock(directory: AnyPath) -> bool:
    """Returns True if `directory` exists only because `lock_directory` has created it."""
    return directory.is_dir() and [entry.name for entry in directory.iterdir()] == [LOCK_NAME]


def _compute_json_crc32(fields: Manifest) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _compute_crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(_CHECKSUM_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
