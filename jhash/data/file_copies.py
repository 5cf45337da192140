"""Detection of query images that are byte-identical copies of training or database images."""

import functools
import hashlib
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jhash.errors import InputError, JhashWarning

_PREFIX_BYTES = 4096


def check_query_files(
    paths: Sequence[str], split: Mapping[str, np.ndarray], ids: np.ndarray, max_copy_fraction: float
) -> None:
    """Raises `InputError` if more than `max_copy_fraction` of the queries copy another part's file.

    Fewer copies give a warning. Missing and empty files are ignored, because `embed` skips them.
    """
    query_rows = split["query"].tolist()
    other_rows = {row for part in split.keys() - {"query"} for row in split[part].tolist()}
    if "database" not in split:  # The database is then every row that is not a query.
        other_rows = set(range(len(paths))) - set(query_rows)
    copies = _find_copies(paths, query_rows, sorted(other_rows))
    if not copies:
        return
    query_row, original_row = next(iter(copies.items()))
    message = (
        f"{len(copies)} of the {len(query_rows)} queries are copies of training or database "
        f"images, such as {ids[query_row]} of {ids[original_row]}"
    )
    if len(copies) > max_copy_fraction * len(query_rows):
        raise InputError(f"{message}; remove one image of each pair")
    warnings.warn(message, JhashWarning, stacklevel=2)


def _find_copies(
    paths: Sequence[str], query_rows: Sequence[int], other_rows: Sequence[int]
) -> dict[int, int]:
    """Maps each of `query_rows` whose file equals that of one of `other_rows` to that row."""
    # Each key is slower to compute than the previous one, and is computed for fewer files.
    for compute_key in _get_size, _hash_prefix, _hash_file:
        compute_keys = functools.partial(_compute_keys, compute_key, paths)
        query_keys, other_keys = compute_keys(query_rows), compute_keys(other_rows)
        shared_keys = set(query_keys.values()) & set(other_keys.values())
        query_rows = [row for row, key in query_keys.items() if key in shared_keys]
        other_rows = [row for row, key in other_keys.items() if key in shared_keys]
    row_by_key = {other_keys[row]: row for row in other_rows}
    return {row: row_by_key[query_keys[row]] for row in query_rows}


def _compute_keys(
    compute_key: Callable[[Path], Hashable], paths: Sequence[str], rows: Sequence[int]
) -> dict[int, Hashable]:
    keys = {}
    for row in rows:
        try:
            if key := compute_key(Path(paths[row])):
                keys[row] = key
        except OSError:
            continue
    return keys


def _get_size(path: Path) -> int:
    return path.stat().st_size


def _hash_prefix(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.sha256(file.read(_PREFIX_BYTES)).digest()


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
