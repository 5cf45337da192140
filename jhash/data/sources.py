"""Lookup of arrays by key in a file, a table, a directory or a set of shards."""

import dataclasses
import functools
import glob
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jhash.data import directories
from jhash.data.column_roles import ColumnOptions
from jhash.data.lazy_arrays import LazyArray, convert_to_native_dtype
from jhash.data.named_arrays import NamedArray
from jhash.data.readers import Reader, open_file
from jhash.data.readers.interface import ArrayLoader, translate_read_errors
from jhash.data.readers.table import Table
from jhash.data.table_roles import TableRoles
from jhash.errors import InputError
from jhash.storage.paths import PathLike, get_local_path, resolve_path

ID_KEYS = ("ids", "FAll")


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The user's readers and choice of columns, which apply to every file of a data set."""

    readers: Sequence[Reader] = ()
    columns: ColumnOptions = dataclasses.field(default_factory=ColumnOptions)


class Source:
    """The arrays at `path`, by key. "X/2" is the second entry of the MATLAB cell array X.

    Attributes:
        roles: the interpretation of the columns, if the source is a table.
        files: the file of each key, if the source is a directory.
    """

    def __init__(
        self,
        path: Path,
        loaders: Mapping[str, ArrayLoader],
        options: ReadOptions,
        files: Mapping[str, Path] | None = None,
    ) -> None:
        self.path, self.options, self.files = path, options, files or {}
        self.loaders = {key: functools.cache(load) for key, load in loaders.items()}
        self.roles = TableRoles(loaders, options.columns) if isinstance(loaders, Table) else None
        self._nested_sources: dict[str, Source] = {}

    def find_key(self, names: Iterable[str]) -> str | None:
        """Returns the key that matches the first possible of `names`, in any letter case."""
        keys = {key.casefold(): key for key in self.loaders}
        matches = (name if name in self.loaders else keys.get(name.casefold()) for name in names)
        return next(filter(None, matches), None)

    def has_key(self, key: str) -> bool:
        """Returns True if `key`, or the struct or cell array that it is in, exists."""
        parts = key.split("/")
        return self.find_key("/".join(parts[: i + 1]) for i in range(len(parts))) is not None

    def read_value(self, key: str) -> Any:
        """Returns an array, a dict for a struct or cell array, or the Source of a nested file."""
        if found := self.find_key([key]):
            with translate_read_errors(self.files.get(found, self.path)):
                value = self.loaders[found]()
            if isinstance(value, directories.NestedFile) and found not in self._nested_sources:
                self._nested_sources[found] = Source(value.path, value.loaders, self.options)
            return self._nested_sources.get(found, value)
        outer, _, inner = key.rpartition("/")
        entries = self.read_value(outer) if outer and self.has_key(outer) else None
        if isinstance(entries, Source):
            return entries.read_value(inner)
        if not isinstance(entries, dict):
            raise self.make_error(f"has no key {key!r}")
        if inner not in entries:
            raise InputError(
                f"{outer} in {self.path} has no {inner!r}; {_list_keys(outer, entries)}"
            )
        if isinstance(entries[inner], InputError):
            raise entries[inner]
        return entries[inner]

    def read_named(
        self, key: str | None = None, role: str = "values", default_keys: Iterable[str] = ()
    ) -> NamedArray:
        """Returns the array at `key`, with the ids and details of its items.

        Args:
            key: by default, the only key, or else the first of `default_keys` that exists.
            role: how to read a table: "features", "labels", "classes" or "values".
        """
        if self.roles:
            return self._read_table(self.roles, key, role)
        if not key:
            key = (
                next(iter(self.loaders)) if len(self.loaders) == 1 else self.find_key(default_keys)
            )
        if key is None:
            raise self.make_error("does not hold exactly one array", f"name one as {self.path}:KEY")
        value = self.read_value(key)
        if isinstance(value, Source):
            array = value.read_named(None, role, default_keys)
        elif isinstance(value, dict):
            raise InputError(f"{key} in {self.path} holds several arrays; {_list_keys(key, value)}")
        else:
            value = value if isinstance(value, np.ndarray | LazyArray) else np.asarray(value)
            path = self.files.get(self.find_key([key]) or key, self.path)
            origin = f"{path}:{key}" if len(self.loaders) > 1 else str(path)
            is_matlab = path.suffix.lower() == ".mat"
            array = NamedArray(convert_to_native_dtype(value), origin, is_matlab=is_matlab)
        return self._attach_item_keys(array) if role in ("features", "labels") else array

    def read_array(self, key: str | None = None, default_keys: Iterable[str] = ()) -> Any:
        """Returns the values of `read_named`."""
        return self.read_named(key, default_keys=default_keys).values

    @functools.cached_property
    def item_ids(self) -> np.ndarray | None:
        """The id of each item, if the source has a column or key of ids."""
        if self.roles:
            return self.roles.item_ids
        key = self.find_key([*filter(None, [self.options.columns.id_column]), *ID_KEYS])
        return None if key is None else np.ravel(self.read_array(key))

    @functools.cached_property
    def details(self) -> dict[str, np.ndarray]:
        """The requested detail columns or keys that the source has."""
        if self.roles:
            return self.roles.details
        keys = {name: self.find_key([name]) for name in self.options.columns.detail_columns}
        return {name: np.asarray(self.read_array(key)) for name, key in keys.items() if key}

    def make_error(self, problem: str, advice: str = "name one of them") -> InputError:
        """Returns an error that lists the keys."""
        keys = list(self.loaders)
        listing = ", ".join(keys[:40]) + ", ..." * (len(keys) > 40) or "none"
        return InputError(f"{self.path} {problem} (its keys: {listing}); {advice}")

    def _read_table(self, roles: TableRoles, key: str | None, role: str) -> NamedArray:
        column = roles.find_column(key) if key else None
        if key and not column:
            # The roles are also keys.
            role = {"features": "features", "labels": "labels", "ids": "ids"}.get(key, "")
            if role == "ids" and roles.item_ids is not None:
                return NamedArray(roles.item_ids, str(self.path))
            if role in ("", "ids"):
                raise self.make_error(f"has no column {key!r}")
        if role == "classes" and not column:
            return roles.read_class_rows()
        read = {"features": roles.read_features, "labels": roles.read_labels}
        return read.get(role, roles.read_values)(column)

    def _attach_item_keys(self, array: NamedArray) -> NamedArray:
        sizes = array.values.shape[:1] + array.values.shape[-1:]
        if array.item_ids is None and self.item_ids is not None and len(self.item_ids) in sizes:
            array = array.replace(item_ids=self.item_ids)
        details = {name: np.ravel(v) for name, v in self.details.items() if v.size in sizes}
        return array.replace(details=details | dict(array.details))


def open_source(name: PathLike, options: ReadOptions | None = None) -> tuple[Source, str | None]:
    """Returns the source and key of a file, a directory, a glob of shards, or "file:key"."""
    options = options or ReadOptions()
    if not (paths := _find_files(name)):
        location, _, key = str(name).rpartition(":")
        if len(location) > 1 and not key.startswith("//") and (paths := _find_files(location)):
            return _open_paths(location, paths, options), key
        raise InputError(f"{name} does not exist; check the path")
    return _open_paths(name, paths, options), None


def path_exists(name: PathLike) -> bool:
    """Returns True if `name` is a local or remote file or directory."""
    try:
        return resolve_path(name).exists()
    except OSError:  # The name is too long for a path.
        return False


def _find_files(name: PathLike) -> list[Path]:
    if path_exists(name):
        return [get_local_path(name)]
    if not re.search(r"[*?\[]", str(name)):
        return []
    pattern = resolve_path(name)
    if isinstance(pattern, Path):
        matches = glob.glob(str(pattern), recursive=True)  # noqa: PTH207  (Allows absolute patterns.)
        return directories.sort_by_number(Path(match) for match in matches if Path(match).is_file())
    if not pattern.parent.exists():
        return []
    objects = (path for path in pattern.parent.iterdir() if Path(path.name).match(pattern.name))
    return directories.sort_by_number(map(get_local_path, objects))


def _open_paths(name: PathLike, paths: list[Path], options: ReadOptions) -> Source:
    if len(paths) > 1:
        loaders = directories.open_shards(str(name), paths, options.readers)
        return Source(paths[0].with_name(Path(str(name)).name), loaders, options)
    if not paths[0].is_dir():
        return Source(paths[0], open_file(paths[0], options.readers), options)
    loaders, files = directories.open_directory(paths[0], options.readers)
    return Source(paths[0], loaders, options, files)


def _list_keys(key: str, entries: Mapping[str, Any]) -> str:
    return "name one of " + ", ".join(f"{key}/{name}" for name in list(entries)[:20])
