"""The keys of a directory of data files, and the concatenation of shards."""

import collections
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jhash.data.lazy_arrays import Shards, convert_to_native_dtype
from jhash.data.readers import Reader, find_reader, open_file
from jhash.data.readers.interface import DEFAULT_KEY, ArrayLoader, translate_read_errors
from jhash.data.readers.table import Table, concatenate_tables
from jhash.errors import InputError

# The layout keys of the files in which public data sets are distributed.
_FILE_NAME_KEYS = {
    r"(.*-)?train-images[-.]idx3-ubyte(\.gz)?": "I_tr",
    r"(.*-)?train-labels[-.]idx1-ubyte(\.gz)?": "L_tr",
    r"(.*-)?(t10k|test)-images[-.]idx3-ubyte(\.gz)?": "I_te",
    r"(.*-)?(t10k|test)-labels[-.]idx1-ubyte(\.gz)?": "L_te",
    r".*base\.[fb]vecs": "I_db",
    r".*query\.[fb]vecs": "I_te",
    r".*groundtruth\.ivecs": "neighbours",
    r"batches\.meta\.txt|fine_label_names\.txt": "class_names",
}
# Numbered files of these formats are more often separate data sets than shards.
_DATASET_SUFFIXES = (".mat", ".npz", ".h5", ".hdf5")
_CIFAR_PARTS = {"tr": r"data_batch_\d\.bin|train\.bin", "te": r"test_batch\.bin|test\.bin"}
# A shard's number, with the shard count or the hash that writers such as Spark append.
_SHARD_NUMBER = re.compile(r"[-_.]?(\d+(-of-\d+|-[0-9a-f]{8}[-0-9a-f]*)*|(?<![a-z])[0-9a-f]{32})")


class NestedFile(NamedTuple):
    """The opened contents of a file, or of a set of shards, inside a directory."""

    path: Path
    loaders: Mapping[str, ArrayLoader]


def sort_by_number(paths: Iterable[Path]) -> list[Path]:
    """Returns `paths` sorted with digits compared as numbers, so that part-2 precedes part-10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def open_shards(
    name: str, paths: Sequence[Path], readers: Sequence[Reader]
) -> Mapping[str, ArrayLoader]:
    """Returns the keys or columns of the files `paths`, each concatenated across the files."""
    shards = {str(path): open_file(path, readers) for path in paths}
    tables = [shard for shard in shards.values() if isinstance(shard, Table)]
    if len(tables) == len(shards):
        return concatenate_tables(name, tables)

    def read_shard(key: str, path: str) -> Any:
        if key not in shards[path]:
            raise InputError(f"{path} has no key {key}, unlike {paths[0]}; give shards of one kind")
        with translate_read_errors(path):
            value = shards[path][key]()
        if isinstance(value, dict):
            raise InputError(f"{key} in {path} holds several arrays, so it cannot be a shard")
        return convert_to_native_dtype(value)

    def open_key(key: str) -> Shards:
        return Shards(list(shards), functools.partial(read_shard, key))

    return {key: functools.partial(open_key, key) for key in shards[str(paths[0])]}


def open_directory(
    directory: Path, readers: Sequence[Reader]
) -> tuple[Mapping[str, ArrayLoader], dict[str, Path]]:
    """Returns a loader for each key of `directory`, and the file of each key.

    A file is a key under its stem, and numbered shards are also one key under their common stem.
    A file of one named array is a key under that name too. The keys of a file with several arrays
    are included if it is the only such file. A directory of shards alone has the shards' keys.
    """
    entries = sort_by_number(path for path in directory.iterdir() if path.name[0] not in "._")
    paths = [path for path in entries if path.is_file() and find_reader(path.name, readers)]
    groups = collections.defaultdict(list)
    for path in paths:
        if not re.match("readme|licen[cs]e|(dataset_info|state).json", path.name, re.IGNORECASE):
            groups[_SHARD_NUMBER.sub("", path.name)].append(path)
    subdirectories = [path for path in entries if path.is_dir() and _has_shards(path)]
    if len(groups) == 1 and not subdirectories:
        ((stem, group),) = groups.items()
        if stem != group[0].name and group[0].suffix not in _DATASET_SUFFIXES:
            return open_shards(str(directory), group, readers), {}

    load: ArrayLoader
    loaders: dict[str, ArrayLoader] = {}
    files: dict[str, Path] = {}
    containers: dict[Path, Mapping[str, ArrayLoader]] = {}

    def add_key(key: str, path: Path, load: ArrayLoader) -> None:
        if files.setdefault(key, path).name.removesuffix(".gz") != path.name.removesuffix(".gz"):
            load = functools.partial(_reject_ambiguous_key, directory, key)
        loaders[key] = load

    for path in (path for group in groups.values() for path in group):
        if not _has_keys(path, readers):
            load = functools.partial(_open_nested, path, [path], readers)
            add_key(_get_stem(path.name), path, load)
            for pattern, key in _FILE_NAME_KEYS.items():
                if re.fullmatch(pattern, path.name):
                    add_key(key, path, load)
        elif len(contents := open_file(path, readers)) == 1:
            ((key, load),) = contents.items()
            add_key(path.stem, path, load)
            if key != DEFAULT_KEY or path.suffix != ".npz":  # A sparse matrix has no name.
                add_key(key, path, load)
        else:
            containers[path] = contents
    for name, group in groups.items():
        if name != group[0].name and _get_stem(name) not in loaders and group[0] not in containers:
            load = functools.partial(_open_nested, directory / name, group, readers)
            add_key(_get_stem(name) or "shards", directory / name, load)
    for path in subdirectories:
        add_key(path.name, path, functools.partial(_open_subdirectory, path, readers))
    for part, pattern in _CIFAR_PARTS.items():
        if batches := [path for path in paths if re.fullmatch(pattern, path.name)]:
            for key, inner_key in (f"I_{part}", "image"), (f"L_{part}", "labels"):
                add_key(key, batches[0], functools.partial(_read_batches, batches, inner_key))
    if len(containers) > 1 and not loaders:
        names = ", ".join(path.name for path in containers)
        raise InputError(
            f"{directory} holds several data files; name one of {names}, or give shards as a glob"
        )
    if len(containers) == 1:
        ((path, contents),) = containers.items()
        return dict(contents) | loaders, dict.fromkeys(contents, path) | files
    return loaders, files


def _has_keys(path: Path, readers: Sequence[Reader]) -> bool:
    """Returns True if the format of `path` stores arrays under the user's names."""
    return getattr(find_reader(path.name, readers), "has_keys", False)


def _has_shards(directory: Path) -> bool:
    return any(any(directory.glob(f"*.{suffix}")) for suffix in ("npy", "parquet", "arrow"))


def _get_stem(name: str) -> str:
    return re.sub(r"(\.snappy)?(\.\w+)?$", "", name.removesuffix(".gz"), count=1)


def _open_nested(path: Path, paths: Sequence[Path], readers: Sequence[Reader]) -> NestedFile:
    if len(paths) == 1:
        return NestedFile(paths[0], open_file(paths[0], readers))
    return NestedFile(path, open_shards(str(path), paths, readers))


def _open_subdirectory(path: Path, readers: Sequence[Reader]) -> NestedFile:
    return NestedFile(path, open_directory(path, readers)[0])


def _read_batches(paths: Sequence[Path], key: str) -> np.ndarray:
    return np.concatenate([open_file(path)[key]() for path in paths])


def _reject_ambiguous_key(directory: Path, key: str) -> None:
    raise InputError(f"several files in {directory} hold {key}; name the file to use")
