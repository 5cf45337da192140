"""One immutable state of an index: its items, their searcher, and the masks of recent filters."""

from typing import Any

import numpy as np

from jhash.hamming.kernels.interface import SearchKernel
from jhash.hamming.row_mask import RowMask, pack_row_mask
from jhash.hamming.searcher import Searcher, create_searcher
from jhash.indexing.filters import (
    AllowedIds,
    Condition,
    ConditionCache,
    Mask,
    Where,
    insert_bounded,
    parse_where,
)
from jhash.indexing.item_table import ItemTable

_MAX_CACHED_MASKS = 16


class Snapshot:
    """What a search reads. Its results are row indices into `table`, whatever writers do meanwhile.

    Threads share a snapshot without a lock. Each cache is replaced in one assignment, so a race
    only repeats a computation.
    """

    def __init__(
        self,
        table: ItemTable,
        kernel: SearchKernel | None = None,
        searcher: Searcher | None = None,
        conditions: ConditionCache | None = None,
    ) -> None:
        self.table, self._kernel = table, kernel
        self.searcher = (
            create_searcher(table.codes.values, kernel) if searcher is None else searcher
        )
        self._conditions = conditions or ConditionCache()
        self._has_tombstones = table.item_count < table.row_count
        self._row_masks: dict[Any, RowMask] = {}
        self._recent_allowed_ids: AllowedIds | None = None

    def replace_table(self, table: ItemTable) -> "Snapshot":
        """Returns the snapshot of `table`, which extends this one's by rows or tombstones."""
        if table is self.table:
            return self
        if table.needs_compaction:
            return Snapshot(table.compact_rows(), self._kernel)
        searcher = self.searcher
        if table.row_count > self.table.row_count:
            searcher = searcher.update_codes(table.codes.values, self.table.row_count)
        return Snapshot(table, self._kernel, searcher, self._conditions)

    def get_row_mask(self, where: Where | None, allowed_ids: Any) -> RowMask | None:
        """Returns the packed mask of the live rows that pass both filters, or None for all rows."""
        if where is None and allowed_ids is None and not self._has_tombstones:
            return None
        key = parse_where(where), self._intern_allowed_ids(allowed_ids)
        if (row_mask := self._row_masks.get(key)) is None:
            row_mask = pack_row_mask(self._evaluate_filters(*key))
            self._row_masks = insert_bounded(self._row_masks, key, row_mask, _MAX_CACHED_MASKS)
        return row_mask

    def find_matching_rows(self, where: Where | None, allowed_ids: Any) -> np.ndarray:
        """Returns the indices of the live rows that pass both filters."""
        mask = self._evaluate_filters(parse_where(where), self._intern_allowed_ids(allowed_ids))
        return np.flatnonzero(mask)

    def _intern_allowed_ids(self, given: Any) -> AllowedIds | None:
        if given is None:
            return None
        allowed_ids = self._recent_allowed_ids
        if allowed_ids is None or not allowed_ids.equals_argument(given):
            allowed_ids = self._recent_allowed_ids = AllowedIds(given)
            # The masks of earlier ids cannot be found again, and their keys may be large.
            self._row_masks = {key: mask for key, mask in self._row_masks.items() if not key[1]}
        return allowed_ids

    def _evaluate_filters(
        self, conditions: tuple[Condition, ...], allowed_ids: AllowedIds | None
    ) -> Mask:
        table = self.table
        mask = table.build_live_mask() if allowed_ids is None else allowed_ids.build_mask(table)
        for condition in conditions if table.item_count else ():
            mask &= self._conditions.evaluate_condition(table, condition)
        return mask
