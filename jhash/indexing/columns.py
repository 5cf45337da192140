"""Immutable columns of text and numbers, to which appending costs time for the new rows only.

Appending writes into the spare capacity of a buffer that the new column shares with the old one.
The old column never reads past its own length, so only the newest column may be appended to.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jhash.data import lazy_arrays
from jhash.errors import InputError

Rows = Int[np.ndarray, " rows"]

# Below this many strings, Python is faster than Arrow, whose import can then be skipped.
_MIN_ARROW_STRINGS = 512
# A file name that is not UTF-8 holds lone surrogates, which this handler stores without loss.
_ENCODING = "utf-8", "surrogatepass"
_MAX_EXACT_FLOAT = 2**53


class ArrayColumn:
    """The first `row_count` rows of `buffer`, exposed read-only as `values`."""

    def __init__(self, buffer: np.ndarray, row_count: int | None = None) -> None:
        self._buffer = buffer
        self.values = np.asarray(buffer)[:row_count]
        self.values.flags.writeable = False

    def __len__(self) -> int:
        return len(self.values)

    def append_rows(self, rows: np.ndarray) -> "ArrayColumn":
        """Returns a column that ends with a copy of `rows`, and has their dtype."""
        buffer, start, stop = self._buffer, len(self), len(self) + len(rows)
        if stop > len(buffer) or buffer.dtype != rows.dtype or not buffer.flags.writeable:
            # Geometric growth makes appending amortised O(1). Unwritten pages use no memory.
            buffer = np.empty((stop * 3 // 2, *rows.shape[1:]), rows.dtype)
            buffer[:start] = self.values
        buffer[start:stop] = rows
        return ArrayColumn(buffer, stop)

    def read_rows(self, rows: Rows) -> np.ndarray:
        return self.values[rows]

    def select_rows(self, rows: Rows) -> "ArrayColumn":
        return ArrayColumn(self.values.take(rows, axis=0))

    def release_pages(self) -> None:
        """Drops the pages of a memory-mapped column from the process's resident memory."""
        lazy_arrays.release_pages(self._buffer)


class TextColumn:
    """Strings in Arrow's layout: string i is the UTF-8 in `data[offsets[i] : offsets[i + 1]]`."""

    def __init__(self, offsets: ArrayColumn, data: ArrayColumn) -> None:
        self.offsets, self.data = offsets, data

    @classmethod
    def create_blank(cls, row_count: int = 0) -> "TextColumn":
        offsets = np.zeros(row_count + 1, np.int64)
        return cls(ArrayColumn(offsets), ArrayColumn(np.zeros(0, np.uint8)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def append_rows(self, strings: Shaped[np.ndarray, " rows"]) -> "TextColumn":
        text = "".join(strings)
        data = text.encode(*_ENCODING)
        parts = strings if len(data) == len(text) else map(encode_text, strings)
        ends = len(self.data) + np.fromiter(map(len, parts), np.int64, len(strings)).cumsum()
        new_data = np.frombuffer(data, np.uint8)
        return TextColumn(self.offsets.append_rows(ends), self.data.append_rows(new_data))

    def read_rows(self, rows: Int[np.ndarray, "*shape"]) -> Shaped[np.ndarray, "*shape"]:
        """Returns an object array of Python strings."""
        flat_rows = rows.ravel()
        if len(flat_rows) >= _MIN_ARROW_STRINGS:
            import pyarrow as pa

            try:
                strings = self.arrow_array.take(flat_rows).cast(pa.large_string())
                return strings.to_numpy(zero_copy_only=False).reshape(rows.shape)
            except pa.ArrowInvalid:  # Arrow's strings cannot hold lone surrogates.
                pass
        offsets, data = self.offsets.values, self.data.values.data
        spans = zip(offsets[flat_rows].tolist(), offsets[1:][flat_rows].tolist(), strict=True)
        decoded = [data[start:stop].tobytes().decode(*_ENCODING) for start, stop in spans]
        return np.array(decoded, object).reshape(rows.shape)

    def select_rows(self, rows: Rows) -> "TextColumn":
        if not len(rows):
            return TextColumn.create_blank()
        _, offset_buffer, data_buffer = self.arrow_array.take(rows).buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(rows) + 1)
        data = np.frombuffer(data_buffer, np.uint8, offsets[-1])
        return TextColumn(ArrayColumn(offsets), ArrayColumn(data))

    def release_pages(self) -> None:
        self.offsets.release_pages()
        self.data.release_pages()

    @functools.cached_property
    def arrow_array(self) -> Any:
        """The column as an Arrow binary array that shares its memory."""
        import pyarrow as pa

        buffers = [None, pa.py_buffer(self.offsets.values), pa.py_buffer(self.data.values)]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)


class NumberColumn:
    """Integers, floats or booleans, each of which may be missing."""

    def __init__(self, numbers: ArrayColumn, is_present: ArrayColumn) -> None:
        self.numbers, self.is_present = numbers, is_present

    @classmethod
    def create_blank(cls, row_count: int, dtype: np.dtype) -> "NumberColumn":
        return cls(ArrayColumn(np.zeros(row_count, dtype)), ArrayColumn(np.zeros(row_count, bool)))

    def __len__(self) -> int:
        return len(self.numbers)

    def append_rows(
        self, numbers: Shaped[np.ndarray, " rows"], is_present: Bool[np.ndarray, " rows"]
    ) -> "NumberColumn":
        return NumberColumn(
            self.numbers.append_rows(numbers), self.is_present.append_rows(is_present)
        )

    def read_rows(self, rows: Rows) -> np.ndarray:
        """Returns the numbers or, if one is missing, an object array with None for each such."""
        numbers, is_present = self.numbers.values[rows], self.is_present.values[rows]
        if not is_present.all():
            numbers = numbers.astype(object)
            numbers[~is_present] = None
        return numbers

    def select_rows(self, rows: Rows) -> "NumberColumn":
        return NumberColumn(self.numbers.select_rows(rows), self.is_present.select_rows(rows))


DetailColumn = TextColumn | NumberColumn


def encode_text(text: str) -> bytes:
    """Returns the bytes that a `TextColumn` stores for `text`."""
    return text.encode(*_ENCODING)


def append_details(
    name: str, column: DetailColumn | None, row_count: int, values: Shaped[np.ndarray, " rows"]
) -> DetailColumn | None:
    """Returns `column`, the detail `name` of `row_count` items, followed by `values`.

    None and NaN are missing values, which a text column stores as "". `column` and the result are
    None while all values are missing, because the detail's type is then unknown.
    """
    present_values, is_present = _convert_details(name, values)
    if column is None and not is_present.any():
        return None
    is_text = present_values.dtype == object if is_present.any() else isinstance(column, TextColumn)
    if column is None and is_text:
        column = TextColumn.create_blank(row_count)
    elif column is None:
        column = NumberColumn.create_blank(row_count, present_values.dtype)
    if is_text != isinstance(column, TextColumn):
        raise InputError(
            f"details[{name!r}] has the value {present_values[:1].item()!r}, but the index holds "
            f"{'numbers' if is_text else 'text'} under that name; pass values of one type"
        )
    if isinstance(column, TextColumn):
        strings = np.full(len(values), "", object)
        strings[is_present] = present_values
        return column.append_rows(strings)
    numbers = np.zeros(len(values), _promote_dtype(name, column.numbers.values, present_values))
    numbers[is_present] = present_values
    return column.append_rows(numbers, is_present)


def _convert_details(name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values that are present, as strings or one numeric dtype, and their mask."""
    if values.dtype.kind in "UT":
        return values.astype(object), np.ones(len(values), bool)
    if values.dtype.kind in "iu":
        if values.max(initial=0) > np.iinfo(np.int64).max:
            raise InputError(f"details[{name!r}] has {values.max()}, beyond int64; pass it as text")
        return values.astype(np.int64, copy=False), np.ones(len(values), bool)
    if values.dtype.kind in "bf":
        is_present = values == values
        return values[is_present], is_present
    types = set(map(type, values))
    if types <= {str, np.str_}:
        return values, np.ones(len(values), bool)
    is_nullable = (float, np.floating)
    is_present = np.array(
        [not (item is None or (isinstance(item, is_nullable) and item != item)) for item in values]
    )
    return _convert_objects(name, values[is_present].tolist(), values.dtype), is_present


def _convert_objects(name: str, items: Sequence[Any], dtype: np.dtype) -> np.ndarray:
    types = set(map(type, items))
    if dtype.kind == "O" and all(issubclass(kind, str | os.PathLike) for kind in types):
        return np.array(list(map(os.fspath, items)), object)
    number_types = (int, float, np.integer, np.floating, np.bool)
    if dtype.kind == "O" and all(issubclass(kind, number_types) for kind in types):
        numbers = np.array(items)
        # NumPy converts a mixture of floats and large integers to floats, which rounds them.
        if numbers.dtype.kind in "bif" and numbers.tolist() == items:
            return _convert_details(name, numbers)[0]
    found = " and ".join(sorted(kind.__name__ for kind in types)) if dtype.kind == "O" else dtype
    raise InputError(
        f"details[{name!r}] has values of type {found}; pass all strings, or all numbers that fit "
        "int64 or float64"
    )


def _promote_dtype(name: str, stored: np.ndarray, new: np.ndarray) -> np.dtype:
    """Returns the dtype that holds both arrays exactly."""
    if not len(new) or stored.dtype == new.dtype:
        return stored.dtype
    dtype = np.result_type(stored, new)
    for array in stored, new:
        is_rounded = array.dtype.kind == "i" and (abs(array) > _MAX_EXACT_FLOAT).any()
        if array.dtype == bool or is_rounded:
            raise InputError(
                f"details[{name!r}] is {new.dtype}, and the index holds {stored.dtype} under that "
                "name; pass values of one type"
            )
    return dtype
