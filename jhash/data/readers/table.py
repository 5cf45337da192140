"""Tables of named columns, as the Parquet, Arrow, JSONL and CSV readers return them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jhash import limits
from jhash.data.lazy_arrays import Shards
from jhash.data.readers import list_columns, number_cells
from jhash.data.readers.interface import ArrayLoader, translate_read_errors
from jhash.errors import InputError

_SAMPLE_CELLS = 200


@dataclasses.dataclass(frozen=True)
class Column:
    """A column's type, a function that reads it, and for lists one that opens it as `[n, d]`."""

    type: pa.DataType
    read: Callable[[], pa.ChunkedArray]
    open_vectors: Callable[[], Any] | None = None


class Table(Mapping[str, ArrayLoader]):
    """Columns by name, each read on first use.

    Attributes:
        name: the file's name, for error messages.
        has_header: False if the columns are named column1, column2 and so on.
        is_text: True if the format has no types, so that a string column may hold numbers.
        locate_row: gives a row's location in the file, for error messages.
    """

    def __init__(
        self,
        name: str,
        columns: Mapping[str, Column],
        row_count: int,
        has_header: bool = True,
        is_text: bool = False,
        locate_row: Callable[[int], str] | None = None,
    ) -> None:
        if not columns:
            raise InputError(f"{name} has no columns; give one row for each item")
        self.name, self.columns, self.row_count = name, columns, row_count
        self.has_header, self.is_text = has_header, is_text
        self.locate_row = locate_row or (lambda row: f"{name}, row {row}")
        self.read_column = functools.cache(self._read_column)
        self.get_kind = functools.cache(self._get_kind)
        self.read_numbers = functools.cache(self._read_numbers)

    def __getitem__(self, name: str) -> ArrayLoader:
        if name not in self.columns:
            raise KeyError(name)
        return functools.partial(self._read_values, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)

    def read_cells(self, name: str) -> list[str]:
        """Returns a column as text, with "" for null and | between the entries of a list."""
        return [_format_cell(value) for value in self.read_column(name).to_pylist()]

    def read_text(self, name: str) -> np.ndarray:
        """Returns `read_cells` as an array, in which each string has the size of the longest."""
        cells = self.read_cells(name)
        array_bytes = 4 * len(cells) * max(map(len, cells), default=0)
        limits.check_memory(
            f"column {name} of {self.name}", array_bytes, "shorten its longest cell"
        )
        return np.array(cells, str)

    def read_vectors(self, name: str) -> Any:
        """Returns a column of lists, or of their text, as `[n, d]`. A null is a row of NaN."""
        if open_vectors := self.columns[name].open_vectors:
            with translate_read_errors(self.name):
                return open_vectors()
        column = self.read_column(name)
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column = number_cells.parse_vector_cells(column, self.locate_row)
        return list_columns.convert_to_matrix(column.chunks, self.locate_row)

    def _read_column(self, name: str) -> pa.ChunkedArray:
        with translate_read_errors(self.name):
            column = self.columns[name].read()
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column

    def _get_kind(self, name: str) -> str:
        """Returns "number", "vector", "text" or "empty"."""
        data_type = self.columns[name].type
        if list_columns.is_vector_type(data_type):
            return "vector"
        if list_columns.is_number_type(data_type):
            return "number"
        column = self.read_column(name).drop_null()
        if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
            return "text" if len(column) else "empty"
        sample = number_cells.drop_missing_cells(column)[:_SAMPLE_CELLS].to_pylist()
        return number_cells.classify_cells(sample)

    def _read_numbers(self, name: str) -> np.ndarray:
        column = self.read_column(name)
        if list_columns.is_number_type(column.type):
            return list_columns.convert_to_numpy(column)
        if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
            raise InputError(f"column {name} of {self.name} holds {column.type}, not numbers")
        return number_cells.parse_number_cells(
            column,
            lambda row: f"{self.locate_row(row)}, column {name}",
            lambda: self._has_decimal_commas,
        )

    @functools.cached_property
    def _has_decimal_commas(self) -> bool:
        columns = (self.read_column(name) for name in self if self.get_kind(name) == "number")
        return any(map(number_cells.has_decimal_comma, columns))

    def _read_values(self, name: str) -> Any:
        if self.get_kind(name) == "vector":
            return self.read_vectors(name)
        return self.read_numbers(name) if self.get_kind(name) == "number" else self.read_text(name)


def build_table(name: str, data: pa.Table, **options: Any) -> Table:
    """Returns `data`, which is in memory, as a Table. A struct's fields become "struct.field"."""
    data = flatten_structs(data)
    check_distinct_names(name, data.column_names)
    columns = {
        field.name: Column(field.type, functools.partial(data.column, index))
        for index, field in enumerate(data.schema)
    }
    return Table(name, columns, data.num_rows, **options)


def build_streamed_table(
    name: str,
    schema: pa.Schema,
    group_sizes: Sequence[int],
    read_group: Callable[[str, int], Iterator[pa.Array]],
) -> Table:
    """Returns a Table whose columns stay on disk.

    Args:
        group_sizes: the number of rows in each independently readable group.
        read_group: yields the batches of one column (by flattened name) in one group.
    """

    def read_column(field: pa.Field) -> pa.ChunkedArray:
        groups = (read_group(field.name, group) for group in range(len(group_sizes)))
        chunks = [chunk for group in groups for chunk in group]
        return pa.chunked_array(chunks, None if chunks else field.type)

    def open_vectors(field: pa.Field) -> list_columns.StreamedLists:
        open_group = functools.partial(read_group, field.name)
        return list_columns.StreamedLists(f"{name}:{field.name}", group_sizes, open_group)

    schema = flatten_structs(pa.Table.from_batches([], schema)).schema
    check_distinct_names(name, schema.names)
    columns = {
        field.name: Column(
            field.type,
            functools.partial(read_column, field),
            functools.partial(open_vectors, field)
            if list_columns.is_vector_type(field.type)
            else None,
        )
        for field in schema
    }
    return Table(name, columns, sum(group_sizes))


def flatten_structs(data: pa.Table) -> pa.Table:
    """Returns `data` with a column for each field of its struct columns."""
    while any(map(pa.types.is_struct, data.schema.types)):
        data = data.flatten()
    return data


def check_distinct_names(source: str, names: Sequence[str]) -> None:
    """Raises `InputError` if two columns have one name."""
    if len(set(names)) < len(names):
        duplicate = next(name for name in names if names.count(name) > 1)
        raise InputError(f"{source} has two columns named {duplicate}; rename one")


def concatenate_tables(name: str, tables: Sequence[Table]) -> Table:
    """Returns the rows of all `tables`, whose columns are matched by name."""
    tables = [table for table in tables if table.row_count] or tables[:1]
    first = tables[0]
    for table in tables:
        if differences := sorted(table.keys() ^ first.keys()):
            raise InputError(
                f"only one of {first.name} and {table.name} has the column {differences[0]}; "
                "give shards with the same columns"
            )
    by_name = {table.name: table for table in tables}

    def read_column(column_name: str) -> pa.ChunkedArray:
        parts = [table.read_column(column_name) for table in tables]
        if len({list_columns.is_number_type(part.type) for part in parts}) > 1:
            parts = [part.cast(pa.large_string()) for part in parts]
        parts = [pa.table([part], [column_name]) for part in parts]
        return pa.concat_tables(parts, promote_options="permissive").column(0)

    def open_vectors(column_name: str) -> Shards:
        return Shards(list(by_name), lambda shard: by_name[shard].read_vectors(column_name))

    columns = {
        key: Column(
            column.type,
            functools.partial(read_column, key),
            functools.partial(open_vectors, key) if column.open_vectors else None,
        )
        for key, column in first.columns.items()
    }
    starts = np.cumsum([0, *(table.row_count for table in tables)])

    def locate_row(row: int) -> str:
        index = int(np.searchsorted(starts, row, side="right")) - 1
        return tables[index].locate_row(row - starts[index])

    return Table(name, columns, int(starts[-1]), first.has_header, first.is_text, locate_row)


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return "|".join(map(_format_cell, value))
    if isinstance(value, bytes):  # Binary ids, such as digests.
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)
