"""Item ids, all strings or all 64-bit integers: their validation, and the map from id to row."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped, UInt64

from jhash.errors import InputError
from jhash.indexing.columns import ArrayColumn, Rows, TextColumn

Ids = Shaped[np.ndarray, " n"]
IdColumn = ArrayColumn | TextColumn

NO_ROW = -1
_FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio.
_INSERT_BATCH_SIZE = 2**16


def validate_ids(given: Any, name: str = "ids") -> Ids:
    """Returns one id, or a collection of ids, as int64, uint64 or an object array of strings."""
    if hasattr(given, "__array__"):
        ids = np.asarray(given).ravel()
    elif isinstance(given, Iterable) and not isinstance(given, str | bytes):
        # NumPy would convert a list of large integers to floats, and of mixed types to text.
        ids = np.array(list(given), object).ravel()
    else:
        ids = np.array([given], object)
    if not len(ids):
        return np.zeros(0, np.int64)
    if ids.dtype.kind in "UT":
        return ids.astype(object)
    types = set(map(type, ids)) if ids.dtype == object else {ids.dtype.type}
    if all(issubclass(kind, str) for kind in types):
        return ids
    if types & {bool, np.bool}:
        raise InputError(f"{name} holds booleans; to select items by a mask, pass index.ids[mask]")
    if not all(issubclass(kind, numbers.Integral) for kind in types) or ids.dtype.kind == "m":
        found = " and ".join(sorted(kind.__name__ for kind in types))
        raise InputError(f"{name} has values of type {found}; pass all strings or all integers")
    return ids.astype(_choose_integer_dtype(name, int(ids.min()), int(ids.max())), copy=False)


def check_id_type(ids: Ids, column: IdColumn, name: str = "ids") -> None:
    """Raises `InputError` if one of `ids` and `column` holds strings and the other integers."""
    if len(ids) and len(column) and (ids.dtype == object) != isinstance(column, TextColumn):
        raise InputError(
            f"{name} has the value {ids[:1].item()!r}, but the index's ids are "
            f"{'integers' if ids.dtype == object else 'strings'}; pass ids of that type"
        )


def check_distinct_ids(ids: Ids) -> None:
    """Raises `InputError` if an id occurs twice in `ids`."""
    hashes = _hash_ids(ids)
    sorted_hashes = np.sort(hashes)
    repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    if not len(repeated_hashes):
        return
    seen = set()
    for item_id in ids[np.isin(hashes, repeated_hashes)].tolist():
        if item_id in seen:
            raise InputError(
                f"ids holds {item_id!r} twice; give each item its own id (--id_column)"
            )
        seen.add(item_id)


def append_ids(column: IdColumn, ids: Ids) -> IdColumn:
    """Returns `column` followed by `ids`. The first ids of an empty column decide its type."""
    if not len(column):
        column = TextColumn.create_blank() if ids.dtype == object else ArrayColumn(ids[:0])
    if isinstance(column, ArrayColumn) and column.values.dtype != ids.dtype:
        # One of the two is uint64, so the other must have no negative value.
        signed, unsigned = (ids, column.values) if ids.dtype.kind == "i" else (column.values, ids)
        if signed.min() < 0:
            _choose_integer_dtype("ids", int(signed.min()), int(unsigned.max()))
            ids = ids.astype(np.int64)
        else:
            ids = ids.astype(np.uint64)
    return column.append_rows(ids)


class IdMap:
    """A hash table from id to row, with separate chaining in two arrays: 8 to 20 bytes a row.

    Rows are only ever inserted, at the head of their chain, so the table serves every snapshot
    from the one that built it onwards, and needs no lock while one writer inserts.

    Attributes:
        capacity: The number of rows that the table can hold.
        row_count: The rows below this are inserted, or were removed before the table was built.
    """

    def __init__(self, column: IdColumn, live_rows: Rows) -> None:
        bucket_bits = max(len(column) * 5 // 4, 1024).bit_length()
        self.capacity, self.row_count = 2**bucket_bits, len(column)
        self._shift = np.uint64(64 - bucket_bits)
        dtype = np.int32 if self.capacity <= 2**31 else np.int64
        self._heads = np.full(self.capacity, NO_ROW, dtype)
        self._next_rows = np.empty(self.capacity, dtype)
        for start in range(0, len(live_rows), _INSERT_BATCH_SIZE):
            rows = live_rows[start : start + _INSERT_BATCH_SIZE]
            self._link_rows(column.read_rows(rows), rows)
            column.release_pages()

    def append_ids(self, ids: Ids) -> None:
        """Inserts `ids`, which are distinct, as the next rows."""
        self.row_count += len(ids)
        self._link_rows(ids, np.arange(self.row_count - len(ids), self.row_count))

    def find_rows(self, column: IdColumn, ids: Ids) -> Int[np.ndarray, " n"]:
        """Returns the last row of `column` that holds each id, or `NO_ROW`."""
        found_rows = np.full(len(ids), NO_ROW, np.int64)
        pending, rows = np.arange(len(ids)), self._heads[self._compute_buckets(ids)]
        while len(remaining := np.flatnonzero(rows != NO_ROW)):
            pending, rows = pending[remaining], rows[remaining]
            is_match = rows < len(column)  # Later rows belong to later snapshots.
            is_match[is_match] = column.read_rows(rows[is_match]) == ids[pending[is_match]]
            found_rows[pending[is_match]] = rows[is_match]
            rows = np.where(is_match, NO_ROW, self._next_rows[rows])
        return found_rows

    def _compute_buckets(self, ids: Ids) -> Int[np.ndarray, " n"]:
        return (_hash_ids(ids) >> self._shift).view(np.int64)

    def _link_rows(self, ids: Ids, rows: Rows) -> None:
        buckets = self._compute_buckets(ids)
        while len(rows):
            self._next_rows[rows] = self._heads[buckets]
            self._heads[buckets] = rows
            # Of several rows with one bucket, one becomes the head and the others are retried.
            is_overwritten = self._heads[buckets] != rows
            buckets, rows = buckets[is_overwritten], rows[is_overwritten]


def _hash_ids(ids: Ids) -> UInt64[np.ndarray, " n"]:
    if ids.dtype == object:
        return np.fromiter(map(hash, ids), np.int64, len(ids)).view(np.uint64)
    hashes = ids.view(np.uint64) * _FIBONACCI_MULTIPLIER
    # The second round keeps ids with a common stride from sharing a few buckets.
    return (hashes ^ (hashes >> np.uint64(32))) * _FIBONACCI_MULTIPLIER


def _choose_integer_dtype(name: str, min_id: int, max_id: int) -> type[np.integer]:
    dtype = np.int64 if max_id < 2**63 else np.uint64
    if min_id < np.iinfo(dtype).min or max_id > np.iinfo(dtype).max:
        raise InputError(f"{name} ranges from {min_id} to {max_id}, which 64 bits cannot hold")
    return dtype
