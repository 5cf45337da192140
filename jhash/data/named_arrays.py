"""Arrays that keep the names of their rows and columns, and matching them by those names."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jhash.data.field_validation import convert_to_text
from jhash.data.labels import normalize_name
from jhash.data.lazy_arrays import select_rows
from jhash.data.readers.column_names import ROW_NUMBER_NAME, normalize_column_name
from jhash.errors import InputError


@dataclasses.dataclass(frozen=True)
class NamedArray:
    """An array as read from a file.

    Attributes:
        origin: the file and key, for error messages.
        item_ids: the id of each item.
        id_column: the table column that `item_ids` came from, or None if `values` is not a table.
        column_names: the header of a table's numeric columns.
        details: other per-item columns of the same file.
        is_matlab: whether the file is a .mat file, where ids count from 1.
        id_loaders: a function that reads each of a table's id columns, by normalized name.
    """

    values: Any
    origin: str
    item_ids: np.ndarray | None = None
    id_column: str | None = None
    column_names: np.ndarray | None = None
    details: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    is_matlab: bool = False
    id_loaders: Mapping[str, Callable[[], np.ndarray]] = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> "NamedArray":
        """Returns a copy with `changes` to its fields."""
        return dataclasses.replace(self, **changes)

    def transpose(self) -> "NamedArray":
        """Returns the array with its last axis first."""
        result = self.replace(values=np.moveaxis(np.asanyarray(self.values), -1, 0))
        if self.id_column is None and self.column_names is None:
            return result
        row_names = None if self.item_ids is None or is_counter(self.item_ids) else self.item_ids
        return result.replace(
            item_ids=self.column_names,
            id_column="",
            column_names=row_names,
            details={},
            id_loaders={},
        )

    def take_rows(self, rows: np.ndarray) -> "NamedArray":
        """Returns the items at `rows`."""
        return self.replace(
            values=select_rows(self.values, rows),
            item_ids=None if self.item_ids is None else self.item_ids[rows],
            details={name: values[rows] for name, values in self.details.items()},
            id_loaders={},
        )


def align_rows(arrays: Mapping[str, NamedArray]) -> dict[str, NamedArray]:
    """Returns `arrays` with their items in the order of the first one that has ids."""
    with_ids = {role: array for role, array in arrays.items() if array.item_ids is not None}
    result = dict(arrays)
    if len(with_ids) < 2:
        return result
    reference, *_ = with_ids.values()
    for role, array in with_ids.items():
        if (rows := _match_item_ids(reference, array)) is None:
            continue
        if without_ids := [other.origin for other in arrays.values() if other.item_ids is None]:
            raise InputError(
                f"{reference.origin} and {array.origin} list the items in different orders, and "
                f"{without_ids[0]} has no ids to match; sort all files by id"
            )
        result[role] = array.take_rows(rows)
    return result


def align_columns(parts: Mapping[str, NamedArray]) -> dict[str, NamedArray]:
    """Returns `parts` with their columns in the order of the first one that has a header."""
    result = dict(parts)
    with_header = {part: array for part, array in parts.items() if array.column_names is not None}
    for part, array in with_header.items():
        reference = next(iter(with_header.values()))
        expected, actual = np.asarray(reference.column_names), np.asarray(array.column_names)
        expected_keys, actual_keys = normalize_keys(expected, actual)
        if np.array_equal(expected_keys, actual_keys) or not set(expected_keys) & set(actual_keys):
            continue
        if differences := sorted(set(expected_keys) ^ set(actual_keys)):
            raise InputError(
                f"only one of {reference.origin} and {array.origin} has the column "
                f"{differences[0]}; give the same columns, or select them with --feature_columns"
            )
        columns = find_indices(actual_keys, expected_keys)
        result[part] = array.replace(values=array.values[:, columns], column_names=expected)
    return result


def normalize_keys(first: np.ndarray, second: np.ndarray) -> tuple[list[str], list[str]]:
    """Returns two lists of names, in the least normalized form that matches the most names."""
    keys = [convert_to_text(np.ravel(names)).tolist() for names in (first, second)]
    if set(keys[0]) != set(keys[1]):
        for normalize in (_fold_name, _get_file_stem):
            folded = [[*map(normalize, names)] for names in keys]
            is_lossless = all(len(set(a)) == len(set(b)) for a, b in zip(keys, folded, strict=True))
            if is_lossless and len({*folded[0]} & {*folded[1]}) > len({*keys[0]} & {*keys[1]}):
                keys = folded
    return keys[0], keys[1]


def find_indices(names: list[str], requested: list[str]) -> np.ndarray:
    """Returns the index in `names` of each of `requested`."""
    indices = {name: index for index, name in enumerate(names)}
    return np.array([indices[name] for name in requested], np.int64)


def is_counter(values: np.ndarray) -> bool:
    """Returns True if `values` are 0, 1, 2, ... or 1, 2, 3, ..., as numbers or as text."""
    first = convert_to_text(values[:1]).tolist()
    if first not in (["0"], ["1"]):
        return False
    return np.array_equal(
        values,
        (np.arange(len(values)) + int(first[0])).astype(
            str if values.dtype.kind == "U" else np.int64
        ),
    )


def _match_item_ids(reference: NamedArray, array: NamedArray) -> np.ndarray | None:
    """Returns the row of `array` for each item of `reference`, or None to match them by row."""
    if (reference.id_column or "").casefold() != (array.id_column or "").casefold():
        shared = (name for name in reference.id_loaders if name in array.id_loaders)
        if name := next((n for n in shared if not ROW_NUMBER_NAME.fullmatch(n)), None):
            reference, array = (
                each.replace(item_ids=each.id_loaders[name](), id_column=name)
                for each in (reference, array)
            )
    expected_ids, actual_ids = np.asarray(reference.item_ids), np.asarray(array.item_ids)
    if expected_ids is actual_ids or np.array_equal(expected_ids, actual_ids):
        return None
    expected, actual = normalize_keys(expected_ids, actual_ids)
    columns = [normalize_column_name(each.id_column or "") for each in (reference, array)]
    counters = [is_counter(expected_ids), is_counter(actual_ids)]
    if expected == actual or all(counters):
        return None
    has_row_numbers = any(
        is_in_order and each.id_column is not None and ROW_NUMBER_NAME.fullmatch(column)
        for is_in_order, column, each in zip(counters, columns, (reference, array), strict=True)
    )
    pair = f"{reference.origin} and {array.origin}"
    if set(expected) == set(actual):
        if has_row_numbers or len(set(actual)) < len(actual):
            raise InputError(
                f"{pair} list the items in different orders, by row numbers or repeated ids; "
                "sort all files by id, or name a column of distinct ids with --id_column"
            )
        return find_indices(actual, expected)
    is_disjoint = set(expected).isdisjoint(actual)
    if has_row_numbers or (is_disjoint and (any(counters) or columns[0] != columns[1])):
        return None
    raise InputError(
        f"only one of {pair} has the id {min(set(expected) ^ set(actual))!r}; give the same ids, "
        "or remove an id column to match the files by row"
    )


def _fold_name(name: str) -> str:
    name = normalize_name(name.casefold().replace("_", " ").replace("-", " "))
    return re.sub(r"^0+(?=\d)|(?<=\d)\.0+$", "", name)


def _get_file_stem(name: str) -> str:
    return _fold_name(re.sub(r"^.*[/\\]|\.[a-zA-Z]\w{1,3}$", "", name))
