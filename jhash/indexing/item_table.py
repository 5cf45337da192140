"""The items of an index as an immutable table: every change returns a new table.

A change costs time for the changed rows only. Added rows go into spare capacity, and removed rows
stay in the columns as tombstones until `compact_rows` drops them. Successive tables share their
buffers, so one writer changes the newest table while any number of threads read older ones.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, UInt8

from jhash.errors import InputError
from jhash.indexing import ids as id_ops
from jhash.indexing.columns import ArrayColumn, DetailColumn, Rows, append_details
from jhash.indexing.ids import NO_ROW, IdColumn, IdMap, Ids
from jhash.indexing.new_items import NewItems

_MAX_TOMBSTONE_FRACTION = 0.25


@dataclasses.dataclass(frozen=True)
class Tombstones:
    """A set of removed rows, stored as a sparse set (Briggs and Torczon, 1993).

    A row is a member if `rows[slots[row]] == row`. A later set only appends to `rows` and writes
    the slots of its new members, so earlier sets that share these arrays do not change.
    """

    rows: ArrayColumn = dataclasses.field(default_factory=lambda: ArrayColumn(np.zeros(0, int)))
    slots: Int[np.ndarray, " capacity"] = dataclasses.field(
        default_factory=lambda: np.zeros(0, int)
    )

    def add_rows(self, rows: Rows, row_count: int) -> "Tombstones":
        """Returns the union with `rows`, which are distinct non-members below `row_count`."""
        slots = self.slots
        if len(slots) < row_count:
            slots = np.zeros(2 * row_count, np.int64)  # Unwritten pages use no memory.
            slots[self.rows.values] = np.arange(len(self.rows))
        slots[rows] = len(self.rows) + np.arange(len(rows))
        return Tombstones(self.rows.append_rows(rows), slots)

    def contains_rows(self, rows: Rows) -> Bool[np.ndarray, " rows"]:
        if not len(self.rows):
            return np.zeros(len(rows), bool)
        return self.rows.values.take(self.slots.take(rows, mode="clip"), mode="clip") == rows


@dataclasses.dataclass(eq=False)
class ItemTable:
    """Columns with one row for each item, in the order added.

    Attributes:
        ids: The ids that the user gave, or None if the sequence numbers serve as ids.
        sequence_numbers: Each row's rank among all items ever added. None while that is its index.
        id_map: Built at the first lookup, and then passed on to each later table.
    """

    codes: ArrayColumn
    ids: IdColumn | None = None
    sequence_numbers: ArrayColumn | None = None
    details: Mapping[str, DetailColumn] = dataclasses.field(default_factory=dict)
    vectors: ArrayColumn | None = None
    next_sequence_number: int = 0
    tombstones: Tombstones = dataclasses.field(default_factory=Tombstones)
    id_map: IdMap | None = None

    @property
    def row_count(self) -> int:
        """The number of rows, including tombstones."""
        return len(self.codes)

    @property
    def item_count(self) -> int:
        return len(self.codes) - len(self.tombstones.rows)

    @property
    def needs_compaction(self) -> bool:
        return len(self.tombstones.rows) > _MAX_TOMBSTONE_FRACTION * self.row_count

    @functools.cached_property
    def live_codes(self) -> UInt8[np.ndarray, "n bytes"]:
        """The codes without the tombstones, read-only."""
        if not len(self.tombstones.rows):
            return self.codes.values
        return self.codes.select_rows(self.find_live_rows()).values

    def build_live_mask(self) -> Bool[np.ndarray, " rows"]:
        mask = np.ones(self.row_count, bool)
        mask[self.tombstones.rows.values] = False
        return mask

    def find_live_rows(self) -> Rows:
        return np.flatnonzero(self.build_live_mask())

    def read_sequence_numbers(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.sequence_numbers is None else self.sequence_numbers.values[rows]

    def read_ids(self, rows: np.ndarray) -> np.ndarray:
        return self.read_sequence_numbers(rows) if self.ids is None else self.ids.read_rows(rows)

    def read_details(self, rows: Rows) -> dict[str, np.ndarray]:
        return {name: column.read_rows(rows) for name, column in self.details.items()}

    def find_rows(self, ids: Ids, name: str = "ids") -> Rows:
        """Returns the row of each of `ids`, or `NO_ROW` if there is no such item."""
        column = self._get_id_column()
        id_ops.check_id_type(ids, self.codes if column is None else column, name)
        if not len(ids) or not self.row_count:
            return np.full(len(ids), NO_ROW, np.int64)
        if column is None:
            rows = np.where((ids >= 0) & (ids < self.row_count), ids.astype(np.int64), NO_ROW)
        else:
            if self.id_map is None:
                self.id_map = IdMap(column, self.find_live_rows())
            rows = self.id_map.find_rows(column, ids)
        rows[self.tombstones.contains_rows(rows)] = NO_ROW
        return rows

    def require_rows(self, given_ids: Any) -> Rows:
        """Returns the row of each id, or raises `InputError` if one is absent."""
        ids = id_ops.validate_ids(given_ids)
        rows = self.find_rows(ids)
        if len(absent := ids[rows == NO_ROW]):
            raise InputError(f"the id {absent[:1].item()!r} is not in the index")
        return rows

    def add_items(self, items: NewItems) -> "ItemTable":
        """Returns the table with `items` appended. Their ids must be new."""
        if (items.ids is None) != (self.ids is None):
            raise InputError(
                f"ids is None, but the index has explicit ids; pass {len(items.codes)} of them"
                if items.ids is None
                else "ids is given, but the index numbers its items itself; pass ids=None"
            )
        if items.ids is not None and len(taken := items.ids[self.find_rows(items.ids) != NO_ROW]):
            raise InputError(
                f"the id {taken[:1].item()!r} would be in the index twice; give the item another "
                "id, or replace it with upsert_items (--upsert)"
            )
        return self._append_items(items)

    def upsert_items(self, items: NewItems) -> "ItemTable":
        """Returns the table with `items` appended, and without earlier items of the same ids."""
        if items.ids is None:
            raise InputError("ids is None, but an upsert needs the items' ids (--id_column)")
        rows = self.require_rows(items.ids) if self.ids is None else self.find_rows(items.ids)
        is_replaced = rows != NO_ROW
        details = dict(items.details)
        for name in self.details.keys() - details.keys():
            details[name] = np.full(len(rows), None, object)
            details[name][is_replaced] = self.details[name].read_rows(rows[is_replaced])
        table = self._append_items(dataclasses.replace(items, details=details))
        return table.remove_rows(rows[is_replaced])

    def remove_rows(self, rows: Rows) -> "ItemTable":
        """Returns the table with tombstones at `rows`, which must be live."""
        if not len(rows):
            return self
        tombstones = self.tombstones.add_rows(np.unique(rows), self.row_count)
        return dataclasses.replace(self, tombstones=tombstones)

    def compact_rows(self) -> "ItemTable":
        """Returns an equal table without tombstones."""
        if not len(self.tombstones.rows):
            return self
        rows = self.find_live_rows()
        return ItemTable(
            codes=self.codes.select_rows(rows),
            ids=None if self.ids is None else self.ids.select_rows(rows),
            sequence_numbers=ArrayColumn(self.read_sequence_numbers(rows)),
            details={name: column.select_rows(rows) for name, column in self.details.items()},
            vectors=None if self.vectors is None else self.vectors.select_rows(rows),
            next_sequence_number=self.next_sequence_number,
        )

    def _get_id_column(self) -> IdColumn | None:
        return self.sequence_numbers if self.ids is None else self.ids

    def _append_items(self, items: NewItems) -> "ItemTable":
        if not len(items.codes):
            return self
        if items.ids is not None:
            id_ops.check_distinct_ids(items.ids)
        table = dataclasses.replace(
            self,
            details=self._append_details(items),
            vectors=self._append_vectors(items.vectors),
            codes=self.codes.append_rows(items.codes),
            id_map=None,
        )
        if self.ids is None and items.ids is not None:
            # The sequence numbers are the ids, so a replacement keeps the number that it had.
            numbers = items.ids.astype(np.int64)
            if table.sequence_numbers is None:
                table.sequence_numbers = ArrayColumn(np.arange(self.row_count))
        else:
            table.next_sequence_number += len(items.codes)
            numbers = np.arange(self.next_sequence_number, table.next_sequence_number)
        if table.sequence_numbers is not None:
            table.sequence_numbers = table.sequence_numbers.append_rows(numbers)
        if self.ids is not None and items.ids is not None:
            table.ids = id_ops.append_ids(self.ids, items.ids)
        # After an interrupted change the map is ahead of this table, and must be built again.
        id_map = self.id_map
        if id_map and id_map.row_count == self.row_count and table.row_count <= id_map.capacity:
            id_map.append_ids(numbers if items.ids is None else items.ids)
            table.id_map = id_map
        return table

    def _append_details(self, items: NewItems) -> dict[str, DetailColumn]:
        columns = {}
        for name in {**self.details, **items.details}:
            values = items.details.get(name)
            values = np.full(len(items.codes), np.nan) if values is None else values
            column = append_details(name, self.details.get(name), self.row_count, values)
            if column is not None:
                columns[name] = column
        return columns

    def _append_vectors(self, vectors: np.ndarray | None) -> ArrayColumn | None:
        if self.vectors is None and vectors is None:
            return None
        if vectors is None:
            raise InputError("vectors is None, but the index stores them; pass one for each code")
        if self.vectors is None and self.row_count:
            raise InputError("vectors is given, but the index's other items have none; omit it")
        column = ArrayColumn(vectors[:0]) if self.vectors is None else self.vectors
        if vectors.shape[1] != column.values.shape[1]:
            raise InputError(
                f"vectors has shape {vectors.shape}, but the stored vectors have "
                f"{column.values.shape[1]} dimensions"
            )
        return column.append_rows(vectors)
