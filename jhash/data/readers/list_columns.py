"""Conversion of Arrow list columns to `[n, d]` arrays, in memory or streamed from disk."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jhash.data.lazy_arrays import LazyArray
from jhash.data.readers.interface import translate_read_errors
from jhash.errors import InputError

RowLocator = Callable[[int], str]
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def is_number_type(data_type: pa.DataType) -> bool:
    """Returns True for integer, floating-point, decimal and boolean types."""
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(check(data_type) for check in checks)


def is_vector_type(data_type: pa.DataType) -> bool:
    """Returns True for lists and tensors of numbers."""
    data_type = getattr(data_type, "storage_type", data_type)
    return isinstance(data_type, _LIST_TYPES) and (
        is_number_type(data_type.value_type) or is_vector_type(data_type.value_type)
    )


def convert_to_numpy(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Returns Arrow numbers as a NumPy array, with NaN for null."""
    if pa.types.is_decimal(values.type) or (values.null_count and values.type == pa.bool_()):
        values = values.cast(pa.float64())
    return values.to_numpy(zero_copy_only=False)


def convert_to_matrix(
    chunks: Sequence[pa.Array], locate_row: RowLocator, width: int | None = None
) -> np.ndarray:
    """Returns the lists in `chunks` as `[n, width]`. A null or empty list is a row of NaN.

    Args:
        width: the length of every list; by default, that of the first.
    """
    chunks = [_unwrap_lists(chunk, locate_row) for chunk in chunks]
    lengths = np.concatenate([_get_lengths(chunk) for chunk in chunks] or [np.zeros(0, int)])
    is_present = lengths > 0
    if not (width := width or int(lengths[is_present][:1].sum())):
        raise InputError(f"{locate_row(0)}: the column has no vectors")
    if (invalid := np.flatnonzero(is_present & (lengths != width))).size:
        raise InputError(
            f"{locate_row(int(invalid[0]))}: {lengths[invalid[0]]} numbers, not {width}; "
            "give vectors of one length"
        )
    blocks = [convert_to_numpy(chunk.flatten()) for chunk in chunks]
    values = (blocks[0] if len(blocks) == 1 else np.concatenate(blocks)).reshape(-1, width)
    if is_present.all():
        return values
    matrix = np.full((len(lengths), width), np.nan, np.promote_types(values.dtype, np.float16))
    matrix[is_present] = values
    return matrix


class StreamedLists(LazyArray):
    """A list column that is decoded one batch at a time. Reads in row order decode it once.

    Args:
        group_sizes: the number of rows in each independently readable group.
        open_group: yields a group's batches, from its start.
    """

    def __init__(
        self, name: str, group_sizes: Sequence[int], open_group: Callable[[int], Iterator[pa.Array]]
    ) -> None:
        self.name, self.open_group = name, open_group
        self.starts = np.cumsum([0, *group_sizes])
        # The cursor of the last group read, by group. `dict.pop` gives it to one thread only.
        self._cursors: dict[int, _GroupCursor] = {}
        batches = (batch for group in range(len(group_sizes)) for batch in open_group(group))
        if (batch := next((b for b in batches if _get_lengths(b).any()), None)) is None:
            raise InputError(f"{name} has no vectors")
        sample = batch.slice(np.flatnonzero(_get_lengths(batch))[0], 1)
        row = convert_to_matrix([sample], lambda _: name)
        self.shape, self.dtype = (int(self.starts[-1]), row.shape[1]), row.dtype

    def _read(self, rows: np.ndarray) -> np.ndarray:
        if (np.diff(rows) <= 0).any():
            distinct_rows, inverse = np.unique(rows, return_inverse=True)
            return self._read(distinct_rows)[inverse]
        result = np.empty((len(rows), self.shape[1]), self.dtype)
        bounds = np.searchsorted(rows, self.starts)
        groups = np.flatnonzero(np.diff(bounds)).tolist()

        def read_group(group: int) -> None:
            span = slice(bounds[group], bounds[group + 1])
            cursor = self._cursors.pop(group, None)
            if cursor is None or cursor.start > rows[span.start]:
                cursor = _GroupCursor(self, group)
            cursor.read_rows(rows[span], result[span])
            if group == groups[-1]:
                self._cursors = {group: cursor}

        with translate_read_errors(self.name), ThreadPoolExecutor(pa.cpu_count()) as executor:
            list((executor.map if len(groups) > 1 else map)(read_group, groups))
        return result


class _GroupCursor:
    """A forward-only reader of one group of `column`. `start` is its batch's first row."""

    def __init__(self, column: StreamedLists, group: int) -> None:
        self.name, self.width = column.name, column.shape[1]
        self.batches, self.start = column.open_group(group), int(column.starts[group])
        self.batch: Any = ()

    def read_rows(self, rows: np.ndarray, output: np.ndarray) -> None:
        """Copies the increasing `rows` to `output`."""
        offset = 0
        while offset < len(rows):
            while rows[offset] >= self.start + len(self.batch):
                self.start, self.batch = self.start + len(self.batch), next(self.batches)
            if isinstance(self.batch, pa.Array):
                self.batch = convert_to_matrix([self.batch], self._locate_row, self.width)
            if self.batch.dtype.kind != output.dtype.kind:
                raise InputError(f"{self.name} has nulls, which need NaN; save it as floats")
            end = int(np.searchsorted(rows, self.start + len(self.batch)))
            indices = rows[offset:end] - self.start
            is_contiguous = indices[-1] - indices[0] == len(indices) - 1
            output[offset:end] = self.batch[
                slice(indices[0], indices[-1] + 1) if is_contiguous else indices
            ]
            offset = end

    def _locate_row(self, row: int) -> str:
        return f"{self.name}, row {self.start + row}"


def _get_lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(getattr(lists, "storage", lists)).fill_null(0).to_numpy()


def _unwrap_lists(lists: pa.Array, locate_row: RowLocator) -> pa.Array:
    """Returns plain lists from a tensor type, or from the nested form [[...]] of a batch of one."""
    lists = getattr(lists, "storage", lists)
    while is_vector_type(lists.type.value_type):
        lengths = _get_lengths(lists)
        if (lengths > 1).any():
            raise InputError(
                f"{locate_row(0)}: a cell holds {lengths.max()} vectors; pool them into one"
            )
        lists = lists.flatten().take(pa.array(np.cumsum(lengths) - 1, mask=lengths == 0))
    return lists
