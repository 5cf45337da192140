"""A filter on the rows that a search may return."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, UInt32

from jhash.errors import InputError
from jhash.runtime import batching


class RowMask:
    """The allowed rows. It caches its device copies, so reuse it across searches.

    Attributes:
        is_allowed: True for each row that a search may return.
        allowed_count: The number of those rows.
    """

    def __init__(self, is_allowed: Bool[np.ndarray, " n"]) -> None:
        self.is_allowed = is_allowed
        self.allowed_count = int(np.count_nonzero(is_allowed))
        self._block_masks: dict[tuple[range, int, Any], Array] = {}

    def get_block_mask(self, rows: range, capacity: int, device: Any) -> UInt32[Array, " blocks"]:
        """Returns one bit for each of `rows` on `device`, padded with 0s to `capacity` bits."""
        key = rows, capacity, device
        if key not in self._block_masks:
            packed = np.packbits(self.is_allowed[rows.start : rows.stop], bitorder="little")
            words = batching.pad_rows(packed, capacity // 8).view("<u4")
            self._block_masks[key] = jax.device_put(words, device)
        return self._block_masks[key]


def pack_row_mask(is_allowed: Bool[Any, " n"] | RowMask) -> RowMask:
    """Returns a `RowMask` of a boolean vector, which must not change afterwards."""
    if isinstance(is_allowed, RowMask):
        return is_allowed
    is_allowed = np.asarray(is_allowed)
    if is_allowed.dtype != bool or is_allowed.ndim != 1:
        raise InputError(
            f"row_mask is {is_allowed.dtype} of shape {is_allowed.shape}; pass a boolean vector"
        )
    return RowMask(is_allowed)
