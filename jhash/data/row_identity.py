"""Identifies rows by content: fingerprints, duplicate rows, and rows that lack a view."""

import hashlib
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, UInt64

from jhash.data.dataset import Dataset, Indices
from jhash.data.lazy_arrays import Rows, release_pages

Fingerprints = UInt64[np.ndarray, " rows"]
_BLOCK_VALUES = 2**20
# Features that more rows than this have in common are a placeholder, such as a blank image.
_MAX_ROWS_PER_ITEM = 100
# Distinct items often have equal sparse features, such as the same two tags.
_MIN_NONZERO_COUNT = 16


class _ViewScan(NamedTuple):
    fingerprints: Fingerprints
    is_missing: Bool[np.ndarray, " rows"]
    is_identifying: Bool[np.ndarray, " rows"]


# A view is read once, however many splits a sweep makes of it.
_SCANS: weakref.WeakKeyDictionary[Dataset, dict[str, _ViewScan]] = weakref.WeakKeyDictionary()


def get_identity_view(views: Sequence[str]) -> str:
    """Returns the view whose features identify an item: "image", or else the first of `views`."""
    return "image" if "image" in views else views[0]


def compute_fingerprints(dataset: Dataset, view: str) -> Fingerprints:
    """Returns a 64-bit hash of the float32 features of each row. Saved models store these."""
    return _scan_view(dataset, view).fingerprints


def find_identifying_rows(dataset: Dataset, view: str) -> Bool[np.ndarray, " rows"]:
    """Returns a mask of the rows whose features are not missing, sparse or a placeholder."""
    return _scan_view(dataset, view).is_identifying


def select_rows_with_view(dataset: Dataset, view: str, rows: Indices) -> Indices:
    """Returns those of `rows` that have features in `view`. A missing row is all NaN."""
    if len(dataset.views) == 1:  # With one view, a NaN row is an error that encoding reports.
        return rows
    return rows[~_scan_view(dataset, view).is_missing[rows]]


def find_duplicate_groups(dataset: Dataset) -> Indices:
    """Returns, for each row, the first row that has equal features in the identity view."""
    rows = np.arange(len(dataset))
    if not dataset.views:
        return rows
    scan = _scan_view(dataset, get_identity_view(list(dataset.views)))
    _, first_rows, inverse = np.unique(scan.fingerprints, return_index=True, return_inverse=True)
    return np.where(scan.is_identifying, first_rows[inverse], rows)


def read_row_blocks(
    features: Any, rows: Indices
) -> Iterator[tuple[slice, Float32[np.ndarray, "block width"]]]:
    """Yields consecutive spans of `rows`, each with a flattened float32 copy of its features."""
    width = math.prod(features.shape[1:])
    block_rows = max(_BLOCK_VALUES // width, 1)
    for start in range(0, len(rows), block_rows):
        span = slice(start, start + block_rows)
        with np.errstate(over="ignore"):
            block = np.asarray(Rows(features, rows[span]), np.float32).reshape(-1, width)
        yield span, np.ascontiguousarray(block + 0)  # Adding zero turns -0.0 into 0.0.
        release_pages(features)


def _scan_view(dataset: Dataset, view: str) -> _ViewScan:
    scans = _SCANS.setdefault(dataset, {})
    if view not in scans:
        scans[view] = _scan_features(dataset.views[view])
    return scans[view]


def _scan_features(features: Any) -> _ViewScan:
    row_count, width = features.shape[0], math.prod(features.shape[1:])
    # A multilinear hash of the float32 words. SHAKE makes the multipliers independent of NumPy.
    multipliers = np.frombuffer(hashlib.shake_128(b"jhash rows").digest(8 * width), "<u8") | 1
    fingerprints = np.empty(row_count, np.uint64)
    is_missing, is_sparse = np.empty((2, row_count), bool)
    for span, block in read_row_blocks(features, np.arange(row_count)):
        words = block.view(np.uint32)
        # Small integers have zero low bits as floats, which would leave the hash's low bits zero.
        fingerprints[span] = np.einsum("nd,d->n", words ^ (words >> 16), multipliers)
        is_missing[span] = np.isnan(block[:, 0]).any() and np.isnan(block).all(axis=1)
        is_sparse[span] = np.count_nonzero(block, axis=1) < min(_MIN_NONZERO_COUNT, width / 2)
    _, inverse, counts = np.unique(fingerprints, return_inverse=True, return_counts=True)
    is_common = counts[inverse] > min(_MAX_ROWS_PER_ITEM, max(row_count // 4, 1))
    return _ViewScan(fingerprints, is_missing, ~(is_missing | is_common | is_sparse))
