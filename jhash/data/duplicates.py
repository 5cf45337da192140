"""Detection of rows that are copies of each other, which must not straddle a split."""

import collections
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from jhash.data.lazy_arrays import iterate_blocks
from jhash.errors import InputError, JhashWarning

_PROBE_ROW_COUNT = 4096
_MIN_DISTINCT_VALUES = 4
# Repeated features mean several captions for an image only within these bounds. Fewer repeats are
# incidental duplicates, and more are discrete features.
_MIN_ROWS_PER_IMAGE, _MAX_ROWS_PER_IMAGE, _MIN_IMAGE_COUNT = 1.2, 20, 10


def compute_row_hashes(arrays: Iterable[Any]) -> Int[np.ndarray, " rows"]:
    """Returns a 64-bit hash of each row across `arrays`. It is valid within one process."""
    hashes: Any = 0
    for array in arrays:
        rows = (row for block in iterate_blocks(array) for row in block.reshape(len(block), -1))
        hashes = hashes * 31 + np.fromiter((hash(row.tobytes()) for row in rows), np.int64)
    return hashes


def find_image_groups(
    paths: np.ndarray | None, views: Mapping[str, Any]
) -> Int[np.ndarray, " rows"] | None:
    """Returns a group index for each row, or None if no rows share an image.

    Rows share an image if their paths are equal. Without paths, they do if the image view of a
    multi-view data set repeats systematically.
    """
    if paths is not None:
        groups = _assign_groups(compute_row_hashes([paths]), paths == "")
        return groups if 1 < groups.max() + 1 < len(groups) else None
    if "image" not in views or len(views) < 2:
        return None
    image = views["image"]
    probe = np.asarray(image[:_PROBE_ROW_COUNT])
    _, first_rows, sizes = np.unique(compute_row_hashes([probe]), True, return_counts=True)
    # Tag vectors and other discrete features are often equal for different images.
    value_counts = [len(np.unique(row)) for row in probe[first_rows[sizes > 1][:64]]]
    if not value_counts or np.median(value_counts) < _MIN_DISTINCT_VALUES:
        return None
    hashes = compute_row_hashes([image])
    _, inverse, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    # A frequent value, such as all zeros or all NaN, is a placeholder for a missing image.
    is_placeholder = sizes[inverse] > _MAX_ROWS_PER_IMAGE
    image_count = np.count_nonzero(sizes <= _MAX_ROWS_PER_IMAGE)
    if (
        image_count < _MIN_IMAGE_COUNT
        or (~is_placeholder).sum() < _MIN_ROWS_PER_IMAGE * image_count
    ):
        return None
    return _assign_groups(hashes, is_placeholder)


def check_queries_are_new(
    hashes: np.ndarray, split: Mapping[str, np.ndarray], names: np.ndarray | None
) -> None:
    """Raises `InputError` if the queries were copied from another part of `split`.

    Args:
        hashes: the hash of each row.
        names: each row's path or id, if `hashes` covers it. Then one copy is an error. Distinct
            items can have equal features, so without names a minority of copies gives a warning.
    """
    query = split["query"]
    for part in sorted(split.keys() - {"query"}, reverse=True):
        part_hashes = hashes[split[part]]
        copies = query[np.isin(hashes[query], part_hashes)]
        if not copies.size:
            continue
        message = f"{len(copies)} of the {len(query)} queries are also {part} items"
        copy_fraction = len(copies) / len(query)
        repeat_fraction = 1 - len(np.unique(part_hashes)) / len(part_hashes)
        if names is not None:
            raise InputError(f"{message}, such as {names[copies[0]]}; remove them from {part}")
        if copy_fraction > max(0.5, 4 * repeat_fraction):
            raise InputError(f"{message}, with equal features; remove them from {part}")
        if copy_fraction > max(0.01, 4 * repeat_fraction):
            warnings.warn(f"{message}, with equal features", JhashWarning, stacklevel=2)


def merge_train_into_database(
    hashes: np.ndarray, split: dict[str, np.ndarray]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the rows to keep and their split, without training rows that copy database rows.

    Otherwise a new split could put one copy of an item in the queries and another in training.
    """
    keep = np.ones(len(hashes), bool)
    if "train" in split and "database" in split:
        database_rows = collections.defaultdict(list)
        for row in split["database"][::-1]:
            database_rows[hashes[row]].append(row)
        train = split["train"].copy()
        for index, row in enumerate(split["train"]):
            if matches := database_rows.get(hashes[row]):
                train[index] = matches.pop()
        if (train != split["train"]).all():
            keep[split["train"]] = False
            split = split | {"train": train}
    new_indices = np.cumsum(keep) - 1
    return np.flatnonzero(keep), {part: new_indices[rows] for part, rows in split.items()}


def _assign_groups(hashes: np.ndarray, is_singleton: np.ndarray) -> np.ndarray:
    """Numbers the groups in order of first occurrence, which is independent of the hash seed."""
    _, first_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    representatives = np.where(is_singleton, np.arange(len(hashes)), first_rows[inverse])
    return np.unique(representatives, return_inverse=True)[1]
