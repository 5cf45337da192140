"""Digests of the data and the source code that determine a sweep's results."""

import functools
import hashlib
import importlib.metadata
import math
import sys
from pathlib import Path

import numpy as np

from jhash.data import Dataset
from jhash.data.dataset import CLASS_FIELDS, SPLIT_FIELDS
from jhash.experiment.user_sources import (
    PACKAGE_DIRECTORY,
    find_user_files,
    is_user_file,
    read_user_sources,
)
from jhash.training.method import Method

_BLOCK_VALUES = 2**22
# These packages only present results, so a change to them keeps the records.
_PRESENTATION_PACKAGES = {"cli", "report"}


def compute_data_digest(data: Dataset) -> str:
    """Hashes the content of `data`, so that records survive a move of its file but not an edit."""
    names = ("labels", "unseen", "neighbours", *CLASS_FIELDS, *SPLIT_FIELDS, "image_groups")
    arrays = [*data.views.items(), *((name, getattr(data, name)) for name in names)]
    digest = hashlib.sha256(str(data.metric).encode())
    for name, array in arrays:
        if array is not None:
            digest.update(f"{name} {array.shape} {array.dtype}".encode())
            block_rows = max(_BLOCK_VALUES // math.prod(array.shape[1:]), 1)
            for start in range(0, array.shape[0], block_rows):
                digest.update(np.asarray(array[start : start + block_rows]).tobytes())
    return digest.hexdigest()[:24]


def compute_source_digests(method: Method) -> list[str]:
    """Hashes jhash's source, and the source of a user's method and networks with their imports."""
    classes = [type(method), *map(type, getattr(method, "networks", ()))]
    return [compute_library_digest(), *map(_compute_class_digest, classes)]


@functools.cache
def compute_library_digest() -> str:
    """Hashes the source of jhash, and the versions of the libraries that compute its results."""
    digest = hashlib.sha256(str(list(map(_get_version, ("jax", "flax", "optax")))).encode())
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        if path.relative_to(PACKAGE_DIRECTORY).parts[0] not in _PRESENTATION_PACKAGES:
            digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _compute_class_digest(cls: type) -> str:
    """Hashes the user's files that `cls` imports, transitively, and its libraries' versions."""
    # A class from a notebook has no file.
    files = (getattr(sys.modules.get(base.__module__), "__file__", None) for base in cls.__mro__)
    paths = [Path(file) for file in files if file and is_user_file(Path(file))]
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    paths += [path for name in packages if name.isidentifier() for path in find_user_files(name)]
    sources, imported = read_user_sources(paths)
    parts = sorted(hashlib.sha256(source).hexdigest() for source in sources.values())
    parts += [f"{name} {_get_version(name)}" for name in sorted(imported)]
    return hashlib.sha256(str(parts).encode()).hexdigest()


def _get_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
