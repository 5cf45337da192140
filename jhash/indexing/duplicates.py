"""Groups of near-duplicate codes: the connected components of the pairs within a radius.

Two codes within distance r agree on at least one of any r + 1 disjoint sets of bits (multi-index
hashing; Norouzi, Punjani and Fleet, 2012). So sorting by each set finds all pairs, in time close
to linear when the sets are long. Otherwise every code is searched against all codes.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int, UInt8, UInt64

from jhash.errors import check_count
from jhash.hamming.searcher import create_searcher
from jhash.indexing.columns import Rows

Pairs = Int[np.ndarray, "2 pairs"]
Words = UInt64[np.ndarray, "n words"]

# Checking a candidate pair in NumPy takes about as long as the searcher takes for this many pairs.
_CANDIDATE_COST = 100
_MAX_PENDING_PAIRS = 2**22
_MAX_SEARCHED_PAIRS = 2**28


def find_duplicate_rows(codes: UInt8[np.ndarray, "n bytes"], radius: int) -> list[Rows]:
    """Returns each component of two or more rows, ascending, and ordered by their first rows."""
    radius = check_count("radius", radius, minimum=0)
    if not len(codes):
        return []
    # Equal codes are merged first, because m of them would give m**2 pairs.
    records = np.ascontiguousarray(codes).view(f"V{codes.shape[1]}")[:, 0]
    _, first_rows, inverse = np.unique(records, return_index=True, return_inverse=True)
    labels = _label_components(len(first_rows), _iterate_pairs(codes[first_rows], radius))[inverse]
    rows = np.flatnonzero(np.bincount(labels)[labels] > 1)
    if not len(rows):
        return []
    rows = rows[np.argsort(labels[rows], kind="stable")]
    groups = np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1)
    return sorted(groups, key=lambda group: group[0])


def _label_components(node_count: int, pair_batches: Iterator[Pairs]) -> Int[np.ndarray, " nodes"]:
    labels, pending, pending_count = np.arange(node_count), [], 0
    for pairs in pair_batches:
        first, second = labels[pairs]
        pending.append(np.stack([first, second])[:, first != second])
        pending_count += pending[-1].shape[1]
        if pending_count > _MAX_PENDING_PAIRS:
            labels, pending, pending_count = _merge_labels(labels, pending), [], 0
    return _merge_labels(labels, pending) if pending_count else labels


def _merge_labels(labels: np.ndarray, label_pairs: list[Pairs]) -> np.ndarray:
    from scipy import sparse

    first, second = np.concatenate(label_pairs, axis=1)
    graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), (len(labels),) * 2)
    return sparse.csgraph.connected_components(graph, directed=False)[1][labels]


def _iterate_pairs(codes: UInt8[np.ndarray, "n bytes"], radius: int) -> Iterator[Pairs]:
    """Yields each pair of the distinct `codes` within `radius` at least once."""
    if not radius:
        return
    words = np.pad(codes, ((0, 0), (0, -codes.shape[1] % 8))).view(np.uint64)
    varying_bits = np.flatnonzero(np.unpackbits(np.bitwise_or.reduce(codes ^ codes[0])))
    if radius >= len(varying_bits):
        yield np.stack([np.zeros(len(codes), np.int64), np.arange(len(codes))])
        return
    bit_sets = [varying_bits[start :: radius + 1] for start in range(radius + 1)]
    candidate_count = 0
    for bits in bit_sets:
        counts = np.unique_counts(_hash_bits(words, bits)).counts
        candidate_count += int(counts @ (counts - 1)) // 2
        if candidate_count * _CANDIDATE_COST > len(codes) ** 2:
            yield from _search_all_pairs(codes, radius)
            return
    for bits in bit_sets:
        yield from _compare_equal_keys(words, _hash_bits(words, bits), radius)


def _hash_bits(words: Words, bits: Int[np.ndarray, " bits"]) -> UInt64[np.ndarray, " n"]:
    """Returns keys that are equal for the rows that agree on `bits`, and rarely for others."""
    masks = np.packbits(np.isin(np.arange(64 * words.shape[1]), bits)).view(np.uint64)
    keys = np.zeros(len(words), np.uint64)
    for column, mask in zip(words.T, masks, strict=True):
        keys = (keys ^ (keys >> np.uint64(29)) ^ (column & mask)) * np.uint64(0x9E3779B97F4A7C15)
    return keys


def _compare_equal_keys(words: Words, keys: np.ndarray, radius: int) -> Iterator[Pairs]:
    order = np.argsort(keys)
    keys, words = keys[order], words.take(order, axis=0)
    starts, offset = np.flatnonzero(keys[1:] == keys[:-1]), 1
    while len(starts):
        differences = words.take(starts, axis=0) ^ words.take(starts + offset, axis=0)
        near_starts = starts[np.bitwise_count(differences).sum(axis=1) <= radius]
        yield order[np.stack([near_starts, near_starts + offset])]
        offset += 1
        starts = starts[: np.searchsorted(starts, len(keys) - offset)]
        starts = starts[keys[starts + offset] == keys[starts]]


def _search_all_pairs(codes: UInt8[np.ndarray, "n bytes"], radius: int) -> Iterator[Pairs]:
    searcher, start, batch_size = create_searcher(codes), 0, 64
    while start < len(codes):
        _, rows, ends = searcher.search_radius(codes[start : start + batch_size], radius)
        query_rows = np.repeat(start + np.arange(len(ends)), np.diff(ends, prepend=0))
        yield np.stack([query_rows, rows])
        start += batch_size
        # The batch grows only while its hits are few, which bounds the memory.
        if 2 * len(rows) < _MAX_PENDING_PAIRS and batch_size * len(codes) < _MAX_SEARCHED_PAIRS:
            batch_size *= 2
