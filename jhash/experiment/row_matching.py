"""Finds a model's training rows and queries in a data set that was edited, reordered or extended.

A row signature is a JSON object that holds, for each view, exact fingerprints of those rows and
their SimHashes. A SimHash survives rounding, scaling and slight noise. Saved models store the
signature, so the hash functions are a stored format.
"""

import base64
import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from jhash.data import Dataset, Split, row_identity
from jhash.data.dataset import Indices
from jhash.data.row_identity import Fingerprints
from jhash.errors import InputError

RowSignature = dict[str, dict[str, Any]]
# A larger set is stored as its smallest values, which bounds the size of a model's manifest.
_MAX_FINGERPRINTS = 2**17
_MAX_SIMHASHES = 2**10
# SimHashes identify rows only if at most this fraction of a sample of distinct rows collide.
_MAX_COLLISION_FRACTION = 0.02
_COLLISION_SAMPLE_ROWS = 2**14
# Sparse rows can be equal by coincidence, so they count as training rows only in data that has
# this fraction of the training fingerprints.
_MIN_COPIED_FRACTION = 0.75
# Data has edited copies of the training rows if it has this fraction of the stored SimHashes that
# a sample of training rows of its size would have, and at least this count.
_MIN_EDITED_FRACTION = 0.25
_MIN_EDITED_COUNT = 3


class RowMatch(NamedTuple):
    """Masks of the rows that training may have read, and of the model's own queries."""

    is_trained: Bool[np.ndarray, " rows"]
    is_query: Bool[np.ndarray, " rows"]


def build_row_signature(data: Dataset, views: Sequence[str], split: Split) -> RowSignature:
    """Returns the signature of the training rows and queries of `split` in each of `views`."""
    signature = {}
    for view in views:
        fingerprints = row_identity.compute_fingerprints(data, view)
        train, query = (
            row_identity.select_rows_with_view(data, view, rows)
            for rows in (split.train, split.query)
        )
        train_fingerprints, offsets = np.unique(fingerprints[train], return_index=True)
        sample = np.sort(train[offsets[:_COLLISION_SAMPLE_ROWS]])
        sample = sample[row_identity.find_identifying_rows(data, view)[sample]]
        simhashes = np.unique(_compute_simhashes(data, view, sample))
        are_distinct = len(simhashes) >= (1 - _MAX_COLLISION_FRACTION) * len(sample)
        signature[view] = {
            "digest": _compute_split_digest(data, view, split),
            "is_truncated": len(train_fingerprints) > _MAX_FINGERPRINTS,
            "train": _serialize_hashes(train_fingerprints[:_MAX_FINGERPRINTS]),
            "query": _serialize_hashes(fingerprints[query[:_MAX_FINGERPRINTS]]),
        }
        if are_distinct and len(sample):
            query_simhashes = _compute_simhashes(data, view, query[:_MAX_FINGERPRINTS])
            signature[view]["train_simhash"] = _serialize_hashes(simhashes[:_MAX_SIMHASHES])
            signature[view]["query_simhash"] = _serialize_hashes(query_simhashes)
    return signature


def is_original_split(signature: RowSignature, data: Dataset, split: Split) -> bool:
    """Returns True if the features of `data`, and `split`, are those of `signature`."""
    views = [view for view in signature if view in data.views]
    return bool(views) and all(
        signature[view]["digest"] == _compute_split_digest(data, view, split) for view in views
    )


def check_view_names(signature: RowSignature, data: Dataset) -> None:
    """Raises `InputError` if a view of `data` holds the training features of another view."""
    stored = {view: _deserialize_hashes(signature[view]["train"]) for view in signature}
    for view in (view for view in signature if view in data.views):
        fingerprints = row_identity.compute_fingerprints(data, view)
        fingerprints = fingerprints[row_identity.find_identifying_rows(data, view)]
        counts = {name: np.isin(fingerprints, values).sum() for name, values in stored.items()}
        best_view = max(counts, key=counts.__getitem__)
        if counts[best_view] and not counts[view]:
            raise InputError(
                f"the data's {view} view holds the {best_view} features that the model was "
                f"trained on; load them as the {best_view} view"
            )


def match_rows(signature: RowSignature, data: Dataset) -> RowMatch:
    """Locates the rows of `signature` in `data`. A row that may be a training row counts as one."""
    is_trained, is_query = np.zeros((2, len(data)), bool)
    views = [view for view in signature if view in data.views]
    if not views:
        return RowMatch(is_trained, is_query)
    view = row_identity.get_identity_view(views)
    fingerprints = row_identity.compute_fingerprints(data, view)
    train_fingerprints = _deserialize_hashes(signature[view]["train"])
    is_trained = np.isin(fingerprints, train_fingerprints)
    is_query = np.isin(fingerprints, _deserialize_hashes(signature[view]["query"]))
    is_identifying = row_identity.find_identifying_rows(data, view)
    is_query &= is_identifying | ~is_trained
    found_count = np.isin(train_fingerprints, fingerprints).sum()
    if found_count < _MIN_COPIED_FRACTION * len(train_fingerprints):
        is_trained &= is_identifying
    if signature[view]["is_truncated"] and is_trained.any():
        is_trained |= fingerprints > train_fingerprints[-1]

    unmatched = np.flatnonzero(~(is_trained | is_query))
    # The cap keeps the threshold above the collisions that a signature may have.
    train_count = min(len(train_fingerprints), 2 * _COLLISION_SAMPLE_ROWS)
    size_ratio = min(len(unmatched) / max(train_count, 1), 1)
    for view in (view for view in views if "train_simhash" in signature[view]):
        simhashes = _compute_simhashes(data, view, unmatched)
        is_found = np.isin(_deserialize_hashes(signature[view]["train_simhash"]), simhashes)
        expected_count = size_ratio * len(is_found)
        if is_found.sum() >= max(_MIN_EDITED_FRACTION * expected_count, _MIN_EDITED_COUNT):
            # An edit changes some SimHashes, so only a known query is certainly not a training row.
            is_query[unmatched] = np.isin(
                simhashes, _deserialize_hashes(signature[view]["query_simhash"])
            )
            is_trained[unmatched] = True
            break
    return RowMatch(is_trained & ~is_query, is_query)


def _compute_simhashes(data: Dataset, view: str, rows: Indices) -> Fingerprints:
    """Returns the signs of 64 fixed random projections of each of `rows`."""
    features = data.views[view]
    width = math.prod(features.shape[1:])
    entries = np.frombuffer(hashlib.shake_128(b"jhash simhash").digest(64 * width), np.int8)
    directions = entries.reshape(width, 64) + np.float32(0.5)
    simhashes = np.empty(len(rows), np.uint64)
    for span, block in row_identity.read_row_blocks(features, rows):
        simhashes[span] = np.packbits(block @ directions > 0, axis=1).view("<u8")[:, 0]
    return simhashes


def _compute_split_digest(data: Dataset, view: str, split: Split) -> str:
    digest = hashlib.sha256()
    for values in row_identity.compute_fingerprints(data, view), split.train, split.query:
        digest.update(f"{len(values)}:".encode() + values.astype("<u8").tobytes())
    return digest.hexdigest()[:24]


def _serialize_hashes(values: Fingerprints) -> str:
    return base64.b64encode(values.astype("<u8").tobytes()).decode()


def _deserialize_hashes(text: str) -> Fingerprints:
    return np.frombuffer(base64.b64decode(text), "<u8")
