"""Deciding which columns of a table are its features, labels and ids."""

import collections
import dataclasses
import fnmatch
import functools
import re
from collections.abc import Collection, Sequence

import numpy as np

from jhash.data.named_arrays import is_counter
from jhash.data.readers import column_names, list_columns
from jhash.data.readers.column_names import get_column_view, normalize_column_name
from jhash.data.readers.table import Table
from jhash.errors import InputError

# With fewer rows, a column's values are no evidence of its role.
_MIN_EVIDENCE_ROWS = 5


@dataclasses.dataclass(frozen=True)
class ColumnOptions:
    """The user's choice of columns. `reserved` are those named as labels or as views."""

    id_column: str | None = None
    detail_columns: Sequence[str] = ()
    feature_columns: Sequence[str] = ()
    reserved: Collection[str] = ()


class ColumnRoles:
    """The role of each column of `table`, by the conventions in docs/data.md.

    Each role is computed on first use, so that no column is read without need.
    """

    def __init__(self, table: Table, options: ColumnOptions) -> None:
        self.table, self.options = table, options
        self.names = {name: normalize_column_name(name) for name in table}
        explicit = (options.id_column, *options.detail_columns, *options.reserved)
        self._explicit = {self.find_column(name) for name in explicit if name}

    def find_column(self, name: str) -> str | None:
        """Returns the column called `name`, in any letter case."""
        if name in self.table:
            return name
        return next((column for column in self.table if column.casefold() == name.casefold()), None)

    @functools.cached_property
    def label_column(self) -> str | None:
        """The column whose header means labels, or else the last text column if no header."""
        *others, last = self.table
        if not self.table.has_header:
            return last if others and self.table.get_kind(last) == "text" else None
        id_column = self.options.id_column and self.find_column(self.options.id_column)
        columns = [c for c in self.table if self.is_label_like(c) and c != id_column]
        columns = [column for column in columns if column not in self._selected_columns]
        # "label_name" or "category_id" is secondary to "label".
        primary = [column for column in columns if self.names[column] in column_names.LABEL_WORDS]
        if len(primary) > 1:
            primary = [column for column in primary if column not in self._explicit] or primary[:1]
        if len(primary) > 1:
            raise InputError(
                f"{self.table.name} has several label columns ({', '.join(primary)}); "
                "name one with --labels"
            )
        return next(iter(primary or columns), None)

    @functools.cached_property
    def label_matrix_columns(self) -> list[str]:
        """The 0/1 columns with names such as label_sky and label_sea, if there are several."""
        columns = [column for column in self._free_columns if self._has_label_prefix(column)]
        return columns if len(columns) > 1 and all(map(self.is_binary, columns)) else []

    @property
    def has_labels(self) -> bool:
        """Whether the header names labels, and they are not all empty."""
        if self.label_column is None:
            return bool(self.label_matrix_columns)
        return self.table.get_kind(self.label_column) != "empty"

    @functools.cached_property
    def id_column(self) -> str | None:
        """The column of item ids."""
        if self.options.id_column and (column := self.find_column(self.options.id_column)):
            return column
        if len(self.table) == 1:
            return None
        first = next(iter(self.table))
        # Next to typed vectors, an unnamed first column is more often the document than its id.
        if self.id_columns or first not in self._free_columns or self._has_typed_vectors:
            return next(iter(self.id_columns), None)
        is_id = self.table.get_kind(first) == "text" or self._is_row_number(first)
        return first if is_id else None

    @functools.cached_property
    def id_columns(self) -> list[str]:
        """The columns whose headers mean ids, in order of preference."""
        return [
            column
            for pattern in column_names.ID_NAMES
            for column, name in self.names.items()
            if pattern.fullmatch(name)
            and not (self.is_label_like(column) or column in self._selected_columns)
            and self._can_hold_ids(column)
            and not (column in self._explicit and self._has_repeats(column))
        ]

    @functools.cached_property
    def view_columns(self) -> dict[str, str]:
        """The vector columns by view, if the name of each says which view it is."""
        views = {get_column_view(column): column for column in self._vector_columns}
        is_complete = None not in views and len(views) == len(self._vector_columns)
        return {view: column for view, column in views.items() if view and is_complete}

    @functools.cached_property
    def number_columns(self) -> list[str]:
        """The numeric columns that are not ids, row numbers or metadata."""
        if len(self.table) == 1:
            return [c for c in self._free_columns if self.table.get_kind(c) == "number"]
        ids = {*self.id_columns, self.id_column}
        columns = [column for column in self._free_columns if column not in ids]
        numbers = {column for column in columns if self.table.get_kind(column) == "number"}
        # A member of a numbered series is a feature even if its cells are invalid.
        series = _find_numbered_series(columns)
        if self.table.has_header:
            numbers.update(*(members for members in series if numbers.intersection(members)))
        else:
            numbers.update(c for c in columns[:-1] if self.table.get_kind(c) == "empty")
        members = {column for members in series for column in members}
        return [c for c in columns if c in numbers and (c in members or not self._is_metadata(c))]

    @property
    def has_features(self) -> bool:
        """Whether any column could be a feature."""
        return bool(self._selected_columns or self._vector_columns or self.number_columns)

    @property
    def has_reserved_vectors(self) -> bool:
        """Whether the user has named a vector column."""
        columns = filter(None, map(self.find_column, self.options.reserved))
        return any(self.table.get_kind(column) == "vector" for column in columns)

    def choose_feature_columns(self) -> list[str]:
        """Returns one vector column, or the numeric columns. Raises `InputError` if ambiguous."""
        name = self.table.name
        if self._selected_columns:
            return self._selected_columns
        if len(self._vector_columns) > 1:
            raise InputError(
                f"{name} has several vector columns ({', '.join(self._vector_columns)}); "
                f"name one as {name}:COLUMN, or with --image or --text"
            )
        if self._vector_columns:
            return self._vector_columns
        if patterns := self.options.feature_columns:
            raise InputError(f"feature_columns={','.join(patterns)} matches no column of {name}")
        columns = [c for c in self.number_columns if c not in self.label_matrix_columns]
        # Vectors in an unknown notation must not be replaced by a few metadata columns.
        pattern = column_names.VECTOR_WORD if len(columns) < 4 else column_names.VECTOR_NAME
        other_columns = {*self.number_columns, self.id_column}
        for column in self._free_columns:
            if column not in other_columns and pattern.fullmatch(self.names[column]):
                raise self._make_vector_error(column)
        if not columns:
            raise InputError(f"{name} has no numeric features; embed images and texts first")
        if outliers := self._find_outlier_columns(columns):
            raise InputError(
                f"{name}: the numeric columns {', '.join(outliers[:5])} may not be features like "
                f"the other {len(columns) - len(outliers)}; exclude them with --detail_columns, "
                "--id_column or --labels, or keep them with --feature_columns='*'"
            )
        return columns

    def choose_single_column(self, role: str) -> str:
        """Returns the only column that is not ids or metadata, or raises `InputError`."""
        columns = list(self.table)
        if len(columns) > 1:
            ids = {*self.id_columns}
            # A first column with repeated values may be the labels, and not ids.
            if self.id_column and not self._has_repeats(self.id_column):
                ids.add(self.id_column)
            columns = [c for c in self._free_columns if c not in ids and not self._is_metadata(c)]
            columns = [column for column in columns if self.table.get_kind(column) != "empty"]
        if len(columns) != 1:
            raise InputError(
                f"{self.table.name} has no column named label, and its columns are "
                f"{', '.join(list(self.table)[:20])}; name the {role} as {self.table.name}:COLUMN"
            )
        return columns[0]

    def is_typed(self, column: str) -> bool:
        """Returns True if `column` holds numbers or lists of them, rather than their text."""
        data_type = self.table.columns[column].type
        return list_columns.is_number_type(data_type) or list_columns.is_vector_type(data_type)

    def is_label_like(self, column: str) -> bool:
        """Returns True if the name of `column`, or its index if no header, means labels."""
        if not self.table.has_header:
            return column == self.label_column
        return column_names.is_label_name(self.names[column], self.names.values())

    def is_binary(self, column: str) -> bool:
        """Returns True if `column` holds only 0, 1 and -1."""
        values = self._try_read_numbers(column)
        return values is not None and bool(np.isin(values, (-1, 0, 1)).all())

    @functools.cached_property
    def _selected_columns(self) -> list[str]:
        """The columns that match `feature_columns`, in its order."""
        matches = {
            pattern: [column]
            if (column := self.find_column(pattern))
            else [c for c in fnmatch.filter(self.table, pattern) if self._is_selectable(c)]
            for pattern in self.options.feature_columns
        }
        if any(matches.values()) and (missing := [p for p, found in matches.items() if not found]):
            raise InputError(
                f"feature_columns has {missing[0]!r}, but {self.table.name} has no such column"
            )
        return list(dict.fromkeys(column for columns in matches.values() for column in columns))

    @functools.cached_property
    def _free_columns(self) -> list[str]:
        """The columns that are not labels and have no role by the user's choice."""
        return [c for c in self.table if c not in self._explicit and not self.is_label_like(c)]

    @functools.cached_property
    def _has_typed_vectors(self) -> bool:
        types = (self.table.columns[column].type for column in self._free_columns)
        return any(map(list_columns.is_vector_type, types))

    @functools.cached_property
    def _vector_columns(self) -> list[str]:
        """The list columns with names such as "embedding", or else of floats, or else all."""
        columns = [c for c in self._free_columns if self.is_typed(c) or not self._has_typed_vectors]
        columns = [column for column in columns if self.table.get_kind(column) == "vector"]
        floats = [c for c in columns if "int" not in str(self.table.columns[c].type).split(":")[-1]]
        named = [
            column
            for column in columns
            if column_names.VECTOR_NAME.fullmatch(self.names[column])
            or (get_column_view(column) and (column in floats or column.startswith("view_")))
        ]
        return named or floats or columns

    def _make_vector_error(self, column: str) -> InputError:
        cells = self.table.read_cells(column)
        row = next((row for row, cell in enumerate(cells) if cell), 0)
        return InputError(
            f"{self.table.locate_row(row)}: column {column} holds {cells[row][:40]!r}, which is "
            "not a vector; write vectors as [0.1, 0.2], or select others with --feature_columns"
        )

    def _find_outlier_columns(self, columns: list[str]) -> list[str]:
        """Returns the columns outside a numbered series, or integers at the edge of reals."""
        if 0 < len(outliers := [*filter(self._has_label_prefix, columns)]) < len(columns):
            return outliers
        members = {column for series in _find_numbered_series(columns) for column in series}
        if self.table.has_header and 2 * len(members) >= len(columns):
            return [column for column in columns if column not in members]
        if self.table.row_count < 2 * _MIN_EVIDENCE_ROWS:
            return []
        integers = [column for column in columns if self._is_integer(column)]
        edges = columns[:2] + columns[-2:]
        if len(columns) - len(integers) < 3 * len(integers) or not set(integers) <= set(edges):
            return []
        return [column for column in integers if np.ptp(self.table.read_numbers(column) * 1)]

    def _has_label_prefix(self, column: str) -> bool:
        return column_names.LABEL_PREFIX.match(self.names[column]) is not None

    def _is_selectable(self, column: str) -> bool:
        """Returns False for the ids, labels and text that a wildcard also matches."""
        name = self.names[column]
        is_id = column_names.is_id_name(name) and self._can_hold_ids(column)
        is_reserved = column in self._explicit or is_id or column_names.is_label_name(name, "x")
        return not is_reserved and self.table.get_kind(column) in ("number", "vector")

    def _can_hold_ids(self, column: str) -> bool:
        """Returns False for a feature or a tag that has a name such as "key" or "image"."""
        if (kind := self.table.get_kind(column)) != "number":
            return kind == "text"
        values = self._try_read_numbers(column)
        if values is None or re.search("id$|^unnamed|^$", self.names[column]):
            return True
        is_row_number = column_names.ROW_NUMBER_NAME.fullmatch(self.names[column])
        return self._is_integer(column) and bool(is_row_number or not self._has_repeats(column))

    def _has_repeats(self, column: str) -> bool:
        return len(set(self.table.read_cells(column))) < self.table.row_count

    def _try_read_numbers(self, column: str) -> np.ndarray | None:
        try:
            is_number = self.table.get_kind(column) == "number"
            return self.table.read_numbers(column) if is_number else None
        except InputError:
            return None

    def _is_integer(self, column: str) -> bool:
        """Returns True unless `column` has a number with a fractional part."""
        if (values := self._try_read_numbers(column)) is None or values.dtype.kind != "f":
            return True
        return not any((np.abs(part - part.round()) > 0).any() for part in (values[:64], values))

    def _is_row_number(self, column: str) -> bool:
        if self.table.row_count < _MIN_EVIDENCE_ROWS:
            return False
        return (values := self._try_read_numbers(column)) is not None and is_counter(values)

    def _is_metadata(self, column: str) -> bool:
        name = self.names[column]
        if name.endswith("timestamp") or self._is_row_number(column):
            return True
        if column_names.PARTITION_NAME.fullmatch(name):
            return self._is_integer(column)
        is_named = column_names.METADATA_NAME.fullmatch(name) is not None
        return is_named and self._is_integer(column) and not self.is_binary(column)


def _find_numbered_series(columns: Sequence[str]) -> list[list[str]]:
    """Returns each set of two or more names that differ only in a number, such as f0 and f1."""
    series = collections.defaultdict(list)
    for column in columns:
        if not column.startswith("Unnamed: "):
            series[re.sub(r"\d+", "0", column)].append(column)
    return [members for members in series.values() if len(members) > 1]
