"""From a path or a `Dataset` to the view, ids and details of the items to index."""

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from jhash.data import Dataset, Reader, load_dataset
from jhash.data.collection import HEADER_NAMES, read_collection
from jhash.data.column_roles import ColumnOptions
from jhash.data.readers.text_table import read_table
from jhash.data.sources import ReadOptions, open_source
from jhash.errors import InputError
from jhash.indexing.columns import NumberColumn, TextColumn
from jhash.indexing.ids import NO_ROW, validate_ids
from jhash.indexing.item_table import ItemTable
from jhash.indexing.new_items import add_batch_axis
from jhash.storage.paths import PathLike, get_local_path, resolve_path

_TABLE_SUFFIXES = (".csv", ".tsv")
_COLLECTION_SUFFIXES = (*_TABLE_SUFFIXES, ".txt", ".list")
_STANDARD_DETAILS = ("caption", "path")


def build_dataset(items: Any, view: str | None) -> Dataset:
    """Returns an array of features, or a sequence of texts or image paths, as a data set."""
    is_sequence = isinstance(items, np.ndarray | list | tuple) and len(items)
    if not (is_sequence and isinstance(items[0], str | os.PathLike)):
        return Dataset({view or "image": add_batch_axis(items)[0]})
    if view == "text":
        return Dataset({}, captions=np.array(items))
    if view != "image":
        raise InputError(f"view is {view!r}; for strings, pass view='text' or view='image'")
    paths = np.array([str(resolve_path(path).resolve()) for path in items])
    return Dataset({}, ids=np.array(list(map(_make_printable, items))), paths=paths)


def read_raw_items(
    path: PathLike,
    id_column: str | None = None,
    detail_columns: Sequence[str] = (),
    indexed_details: Iterable[str] = (),
) -> Dataset:
    """Returns the images or texts at `path`, without labels, as `read_collection` finds them.

    The details are `detail_columns`, and those of `indexed_details` that are columns of `path`.
    """
    names = [name for name in indexed_details if name not in _STANDARD_DETAILS]
    if names and resolve_path(path).suffix.lower() in _TABLE_SUFFIXES:
        table = read_table(get_local_path(path), [*HEADER_NAMES, *names])
        detail_columns = _merge_names(detail_columns, [name for name in names if name in table])
    collection = read_collection(
        path, id_column=id_column, detail_columns=detail_columns, with_labels=False
    )
    # A table's own ids are text. Its row numbers would collide with, or replace, another table's.
    has_row_numbers = collection.ids is not None and collection.ids.dtype.kind == "i"
    return dataclasses.replace(collection, ids=None) if has_row_numbers else collection


def extend_detail_columns(
    path: PathLike,
    detail_columns: Sequence[str],
    indexed_details: Iterable[str],
    readers: Sequence[Reader] = (),
) -> list[str]:
    """Returns `detail_columns`, and those of `indexed_details` that the data file `path` has."""
    if not (names := list(indexed_details)):
        return list(detail_columns)
    source, _ = open_source(path, ReadOptions(readers, ColumnOptions(detail_columns=names)))
    found = [name for name, values in source.details.items() if values.size in values.shape]
    return _merge_names(detail_columns, found)


def read_items(
    path: PathLike,
    can_embed: bool,
    readers: Sequence[Reader],
    id_column: str | None,
    detail_columns: Sequence[str],
    indexed_details: Iterable[str],
) -> Dataset:
    """Returns the items at `path`: images or texts if `can_embed` and it has any, or features."""

    def read_features() -> Dataset:
        names = extend_detail_columns(path, detail_columns, indexed_details, readers)
        return load_dataset(path, id_column=id_column, detail_columns=names, readers=readers)

    resolved = resolve_path(path)
    has_reader = any(resolved.suffix.lower() in reader.suffixes for reader in readers)
    if can_embed and resolved.is_dir():
        try:
            return read_raw_items(path, id_column, detail_columns)
        except InputError as collection_error:
            try:
                return read_features()
            except InputError as dataset_error:
                raise InputError(f"{collection_error} (as features: {dataset_error})") from None
    if can_embed and resolved.suffix.lower() in _COLLECTION_SUFFIXES and not has_reader:
        return read_raw_items(path, id_column, detail_columns, indexed_details)
    return read_features()


def choose_view(data: Dataset, model_views: Iterable[str] | None, view: str | None) -> str:
    """Returns `view`, or else the first view that both `data` and the model have."""
    sources = data.views or {"image": data.paths, "text": data.captions}
    data_views = [name for name, rows in sources.items() if rows is not None]
    if model_views is None:
        model_views = sorted(data_views, key=lambda name: name != "image")
    for name in model_views:
        if name in data_views and view in (None, name):
            return name
    raise InputError(
        f"view is {view!r}; the model has the views {', '.join(model_views) or 'none'} and the "
        f"data has {', '.join(data_views) or 'none'}; index a view that both have"
    )


def collect_details(data: Dataset) -> dict[str, np.ndarray]:
    """Returns the captions, paths and detail columns of `data`, by their names in an index."""
    standard = dict(zip(_STANDARD_DETAILS, (data.captions, data.paths), strict=True))
    details = {name: column for name, column in standard.items() if column is not None}
    if shared_names := details.keys() & data.details.keys():
        raise InputError(f"the detail column {shared_names.pop()!r} has a reserved name; rename it")
    return details | data.details


def match_detail_types(table: ItemTable, details: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Converts the `details` whose type was inferred from too few rows to their type in `table`.

    A file's text column is read as integers if it has only digits, and a numeric column as text if
    all its cells are empty.
    """
    converted = dict(details)
    for name, values in details.items():
        column = table.details.get(name)
        if isinstance(column, TextColumn) and values.dtype.kind == "i":
            converted[name] = values.astype(str)
        elif isinstance(column, NumberColumn) and values.dtype.kind == "U" and not any(values):
            converted[name] = np.full(len(values), np.nan)
    return converted


def check_ids(data: Dataset, is_upsert: bool) -> None:
    """Raises `InputError` if the ids of `data` do not identify its items."""
    if data.ids is None:
        return
    # `embed` numbers the rows of a text table that has no ids. A table's own ids are text.
    is_embedded_table = data.encoders and data.captions is not None and data.paths is None
    if is_upsert and is_embedded_table and np.array_equal(data.ids, np.arange(len(data))):
        raise InputError(
            "the ids are row numbers, so an upsert would replace unrelated items; embed the table "
            "with an id column"
        )
    # The readers return a null as an empty string.
    if data.ids.dtype.kind == "U" and (is_empty := data.ids == "").any():
        raise InputError(
            f"row {is_empty.argmax()} has no id; fill it in, or name another --id_column"
        )


def resolve_path_ids(table: ItemTable, data: Dataset) -> np.ndarray | None:
    """Returns `data.ids`, in which a relative path that another file has taken is made absolute."""
    stored_paths = table.details.get("path")
    if data.ids is None or data.paths is None or data.ids.dtype.kind in "iu":
        return data.ids
    if not isinstance(table.ids, TextColumn) or not isinstance(stored_paths, TextColumn):
        return data.ids
    ids, paths = validate_ids(data.ids).copy(), data.paths.astype(object)
    absolute_ids = np.array(list(map(_make_absolute_id, ids, paths)), object)
    rows = table.find_rows(ids)
    is_taken = rows != NO_ROW
    taken_paths = stored_paths.read_rows(rows[is_taken])
    is_taken[is_taken] = (taken_paths != paths[is_taken]) & (taken_paths != "")
    # A file that was indexed under its absolute path keeps that id once the relative one is free.
    return np.where(is_taken | (table.find_rows(absolute_ids) != NO_ROW), absolute_ids, ids)


def _merge_names(names: Sequence[str], indexed_names: Sequence[str]) -> list[str]:
    """Returns the union. Columns match in any letter case, and `indexed_names` sets the case."""
    return list({name.casefold(): name for name in (*names, *indexed_names)}.values())


def _make_absolute_id(item_id: str, path: str) -> str:
    """Returns `path` as an id if `item_id` is the end of it, and otherwise `item_id`."""
    printable_path = _make_printable(path)
    # The second row of one image has the id "a.jpg#2".
    for name in item_id, re.sub(r"#\d+$", "", item_id):
        variants = name, name.replace("\\", "/").removeprefix("./")
        if printable_path.endswith(tuple(f"/{variant}" for variant in variants)):
            return printable_path + item_id[len(name) :]
    return item_id


def _make_printable(path: str | os.PathLike[str]) -> str:
    """Returns `path` with forward slashes, and with escapes for bytes that are not UTF-8."""
    return os.fsencode(PurePath(path).as_posix()).decode(errors="backslashreplace")
