"""Reading a table's features, labels, ids and details."""

import functools
import math
from typing import Any

import numpy as np
import pyarrow as pa

from jhash.data import label_cells
from jhash.data.column_roles import ColumnRoles
from jhash.data.lazy_arrays import LazyArray, SequentialRows
from jhash.data.named_arrays import NamedArray, is_counter
from jhash.data.readers import interface, list_columns
from jhash.data.readers.column_names import normalize_column_name
from jhash.errors import InputError

_TRANSPOSE_BLOCK_VALUES = 2**17
_SUMMARY_ROW_NAMES = ("total", "grand_total", "sum", "mean", "average")


class TableRoles(ColumnRoles):
    """Reads the columns of each role as arrays."""

    def read_features(self, column: str | None = None) -> NamedArray:
        """Returns the vectors in `column`, or by default the table's features, as `[n, d]`."""
        columns = [column] if column else self.choose_feature_columns()
        if len(columns) > 1 or self.table.get_kind(columns[0]) != "vector":
            return self._read_matrix(columns)
        _, *others = self.table
        if (
            self.table.is_text
            and others
            and all(self.table.read_column(c)[-1].as_py() == "" for c in others)
        ):
            raise InputError(
                f"{self.table.locate_row(self.table.row_count - 1)}: the last row has one cell; "
                "remove it if it is a footer, or write NULL for a missing vector"
            )
        vectors = self.table.read_vectors(columns[0])
        if isinstance(vectors, LazyArray):
            is_large = math.prod(vectors.shape) * vectors.dtype.itemsize > interface.LARGE_BYTES
            vectors = SequentialRows(vectors) if is_large else vectors[:]
        return self._attach_names(vectors, columns[0])

    def read_labels(self, column: str | None = None) -> NamedArray:
        """Returns the labels in `column`, or by default in the column or 0/1 matrix of labels."""
        if not column and self.label_column and not self.table.has_header:
            self._check_single_label_column(self.label_column)
        if not (column := column or self.label_column):
            columns = self.label_matrix_columns or self.number_columns
            is_row = self.table.row_count == 1 and not self.table.has_header
            if len(columns) > 1 and (
                is_row or 2 * sum(map(self.is_binary, columns)) > len(columns)
            ):
                return self._read_matrix(columns)
            column = self.choose_single_column("labels")
        data = self.table.read_column(column)
        if list_columns.is_vector_type(data.type):
            lists = [entries or [] for entries in data.to_pylist()]
            return self._attach_names(label_cells.convert_label_lists(lists), column)
        if pa.types.is_integer(data.type) and not data.null_count:
            return self._attach_names(data.to_numpy(), column)
        cells = self.table.read_cells(column)
        source = f"{self.table.name}, column {column}"
        return self._attach_names(label_cells.parse_label_cells(cells, source), column)

    def read_class_rows(self) -> NamedArray:
        """Returns a table with one row for each class. Its `item_ids` are class names or ids."""
        texts = [column for column in self.table if self.table.get_kind(column) == "text"]
        preferred = [column for column in texts if self.is_label_like(column)]
        column = next(iter(preferred or texts), self.label_column or self.id_column)
        return self.read_features().replace(item_ids=self._read_ids(column) if column else None)

    def read_values(self, column: str | None = None) -> NamedArray:
        """Returns `column`, or by default the features, or else the only other column."""
        if not column and self.has_features:
            return self.read_features()
        column = column or self.label_column or self.choose_single_column("values")
        return self._attach_names(self.table[column](), column)

    @functools.cached_property
    def item_ids(self) -> np.ndarray | None:
        """The id of each row."""
        return None if self.id_column is None else self._read_ids(self.id_column)

    @functools.cached_property
    def details(self) -> dict[str, np.ndarray]:
        """Those of the requested detail columns that the table has."""
        columns = {name: self.find_column(name) for name in self.options.detail_columns}
        return {name: self._read_detail(column) for name, column in columns.items() if column}

    def _read_matrix(self, columns: list[str]) -> NamedArray:
        arrays = [self.table.read_numbers(column) for column in columns]
        dtype = np.float64 if self.table.is_text else np.result_type(*{a.dtype for a in arrays})
        matrix = np.empty((self.table.row_count, len(columns)), dtype)
        step = max(_TRANSPOSE_BLOCK_VALUES // len(columns), 256)
        for start in range(0, len(matrix), step):  # In blocks that fit in the cache.
            matrix[start : start + step] = np.array([a[start : start + step] for a in arrays]).T
        if self.item_ids is not None and len(matrix):
            self._check_row_names(self.item_ids)
        has_names = self.table.has_header and not is_counter(np.array(columns))
        array = self._attach_names(matrix, None)
        return array.replace(column_names=np.array(columns) if has_names else None)

    def _check_row_names(self, ids: np.ndarray) -> None:
        first, last = (normalize_column_name(str(ids[row])) for row in (0, -1))
        if last in _SUMMARY_ROW_NAMES and len(ids) > 1:
            raise InputError(f"{self.table.name} ends with a row of totals ({ids[-1]}); remove it")
        if "label" in (first, last):
            raise InputError(
                f"{self.table.name} has a row named label, so its items are columns; transpose it"
            )

    def _check_single_label_column(self, column: str) -> None:
        """Raises `InputError` if unquoted lists of labels were split into several columns."""
        names = set(self.table.read_cells(column)) - {""}
        for other in self.table:
            is_text = other != column and self.table.get_kind(other) == "text"
            if is_text and (shared := names.intersection(self.table.read_cells(other))):
                raise InputError(
                    f"{self.table.name} has the label {min(shared)[:40]!r} in several columns; "
                    "separate an item's classes with |, as in sky|sea, or add a header"
                )

    def _attach_names(self, values: Any, column: str | None) -> NamedArray:
        return NamedArray(
            values,
            self.table.name if column is None else f"{self.table.name}:{column}",
            self.item_ids,
            self.id_column,
            details=self.details,
            id_loaders={
                self.names[name]: functools.partial(self._read_ids, name)
                for name in self.id_columns
            },
        )

    def _read_ids(self, column: str) -> np.ndarray:
        data = self.table.read_column(column)
        if not list_columns.is_number_type(data.type) or data.null_count:
            return self.table.read_text(column)
        ids = self.table.read_numbers(column)
        if ids.dtype.kind == "f" and (np.abs(ids) > 2**53).any():
            raise InputError(f"{self.table.name}: column {column} is too large; save ids as text")
        return ids

    def _read_detail(self, column: str) -> np.ndarray:
        data = self.table.read_column(column)
        if pa.types.is_nested(data.type):
            raise InputError(
                f"detail_columns has {column!r}, which holds lists in {self.table.name}; a detail "
                "has one value for each item, so use one boolean column for each tag"
            )
        if list_columns.is_number_type(data.type):
            numbers = self.table.read_numbers(column)
            # Integers with nulls become floats, which would round values above 2**53.
            is_converted = pa.types.is_integer(data.type) and data.null_count
            if not (is_converted and (np.abs(numbers) >= 2**53).any()):
                return numbers
        cells = self.table.read_text(column)
        return label_cells.parse_detail_cells(cells.tolist()) if self.table.is_text else cells
