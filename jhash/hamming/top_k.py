"""Selecting the k smallest values of each row, with ties going to the lower index.

Each function takes tracers or concrete arrays. Concrete ones go to NumPy's vectorised partition,
which reads the CPU's buffers in place and is faster there than `lax.top_k` unless k is small.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Real, UInt, UInt32

from jhash.runtime import devices
from jhash.runtime.pytree import get_array_namespace

_GROUP_SIZE = 16
# Up to this length, a 16-bit value and its index fit in one 32-bit key.
_MAX_KEYED_LENGTH = 2**16
_KEYS_IN_CACHE = 2**18
# Up to this k, `lax.top_k` has a dedicated GPU kernel. Beyond it, it sorts whole rows.
_MAX_NATIVE_K = 16


def select_top_k(values: UInt[Any, "q m"], k: int) -> tuple[Int[Any, "q k"], Int[Any, "q k"]]:
    """Returns each row's k smallest values and their indices, ordered by value and then index."""
    if isinstance(values, jax.core.Tracer):
        if not _prefers_counting(k):
            negated, indices = jax.lax.top_k(-values.astype(jnp.float32), k)
            return (-negated).astype(jnp.int32), indices
        indices = select_top_k_indices(values, k)
        selected = jnp.take_along_axis(values, indices, axis=1, mode="promise_in_bounds")
        if k > _MAX_KEYED_LENGTH:
            return jax.lax.sort((selected.astype(jnp.int32), indices))  # type: ignore[return-value]
        keys = selected.astype(jnp.uint32) << 16 | jnp.arange(k, dtype=jnp.uint32)
        keys = jnp.sort(keys, axis=1, stable=False)
        order = (keys & 0xFFFF).astype(jnp.int32)
        return (keys >> 16).astype(jnp.int32), jnp.take_along_axis(indices, order, axis=1)
    values = np.asarray(values)
    if len(values) == 1 or values.shape[1] > _MAX_KEYED_LENGTH:
        result = np.empty((2, len(values), k), np.int32)
        for row_index, row in enumerate(values):
            order_in_row = select_in_row(row, k)
            result[0, row_index], result[1, row_index] = row[order_in_row], order_in_row
        return result[0], result[1]
    smallest, shift = _partition_keys(values, k)
    smallest.sort(axis=1)
    return (smallest >> shift).view(np.int32), (smallest & (1 << shift) - 1).view(np.int32)


def select_top_k_indices(values: UInt[Any, "q m"], k: int) -> Int[Any, "q k"]:
    """Returns the indices that `select_top_k` returns, in ascending order.

    The k smallest values lie in the k groups with the smallest minima, ties included, because a
    group is a range of consecutive indices. So long rows are first reduced to those groups.
    """
    if values.shape[1] >= 4 * _GROUP_SIZE * k and values.shape[1] % _GROUP_SIZE == 0:
        groups = select_top_k_indices(_compute_group_minima(values), k)
        members = select_top_k_indices(_gather_groups(values, groups), k)
        return expand_indices(groups, members, _GROUP_SIZE)
    if isinstance(values, jax.core.Tracer) and _prefers_counting(k):
        return _select_by_counting(values, k)
    indices = select_top_k(values, k)[1]
    return get_array_namespace(indices).sort(indices, axis=1, stable=False)


def expand_indices(
    groups: Int[Any, "q g"], members: Int[Any, "q k"], group_size: int
) -> Int[Any, "q k"]:
    """Converts indices among the members of `groups` to indices among all values."""
    # `group_size` is a power of two, and NumPy's remainder is slow.
    selected = get_array_namespace(members).take_along_axis(groups, members // group_size, axis=1)
    return selected * group_size + (members & group_size - 1)


def select_in_row(row: UInt[np.ndarray, " m"], k: int) -> Int[np.ndarray, " k"]:
    """Returns `np.argsort(row, kind="stable")[:k]`, sorting only the values below a bound."""
    column_count = max(4 * k, 256)
    if len(row) < 2 * column_count:
        return row.argsort(kind="stable")[:k]
    # The k-th smallest minimum of disjoint subsets is at least the k-th smallest value.
    minima = np.minimum.reduce(row[: len(row) - len(row) % column_count].reshape(-1, column_count))
    minima.sort(kind="stable")
    candidates = (row <= minima[k - 1]).nonzero()[0]
    return candidates[row[candidates].argsort(kind="stable")[:k]]


def merge_top_k(
    results: Sequence[tuple[Real[np.ndarray, "q _"], Int[np.ndarray, "q _"]]], k: int
) -> tuple[Real[np.ndarray, "q k"], Int[np.ndarray, "q k"]]:
    """Returns the k smallest of several sorted (values, rows) results, given in order of rows."""
    if len(results) == 1:
        return results[0][0][:, :k], results[0][1][:, :k]
    values, rows = (np.concatenate(parts, axis=1) for parts in zip(*results, strict=True))
    k = min(k, values.shape[1])
    if values.dtype.kind == "f" or values.size < 2**10:
        order = values.argsort(axis=1, kind="stable")[:, :k]
    else:
        order = select_top_k(values.astype(np.uint16), k)[1]
    query_indices = np.arange(len(order))[:, None]
    return values[query_indices, order], rows[query_indices, order]


def _prefers_counting(k: int) -> bool:
    return k > _MAX_NATIVE_K and devices.get_device_kind() != "cpu"


def _select_by_counting(values: UInt[Array, "q m"], k: int) -> Int[Array, "q k"]:
    """`select_top_k_indices` with no sort: finds the k-th value, then compacts bit masks."""
    maximum = jnp.iinfo(values.dtype).max
    values = jnp.pad(values, ((0, 0), (0, -values.shape[1] % 32)), constant_values=maximum)
    # Radix search for the k-th smallest value, from its most significant digit.
    threshold = jnp.zeros((len(values), 1), jnp.int32)
    for shift in reversed(range(0, maximum.bit_length(), 2)):
        counts = [(values < threshold + (digit << shift)).sum(1) for digit in (1, 2, 3)]
        threshold += sum((count < k).astype(jnp.int32) for count in counts)[:, None] << shift  # type: ignore[index]
    below, tied = _pack_bits(values < threshold), _pack_bits(values == threshold)
    # The values below the threshold are selected, and the first ties fill the remaining slots.
    tie_slots = k - _count_ones(below).sum(1, keepdims=True)
    word_slots = tie_slots - (_count_ones(tied).cumsum(1) - _count_ones(tied))
    first_excluded = jnp.uint32(1) << _find_set_bit(tied, word_slots).astype(jnp.uint32)
    selected = below | jnp.where(word_slots >= _count_ones(tied), tied, tied & (first_excluded - 1))
    ends, ranks = _count_ones(selected).cumsum(1), jnp.arange(k, dtype=jnp.int32)

    def compact_row(row: UInt32[Array, " words"], row_ends: Int[Array, " words"]) -> Array:
        index = jnp.searchsorted(row_ends, ranks, side="right", method="scan_unrolled")
        word = row[index]
        return 32 * index + _find_set_bit(word, ranks - row_ends[index] + _count_ones(word))

    return jax.vmap(compact_row)(selected, ends).astype(jnp.int32)


def _pack_bits(bits: Bool[Array, "q m"]) -> UInt32[Array, "q words"]:
    shifted = bits.reshape(len(bits), -1, 32).astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32)
    return shifted.sum(2, dtype=jnp.uint32)


def _count_ones(words: UInt32[Array, "*shape"]) -> Int[Array, "*shape"]:
    return jax.lax.population_count(words).astype(jnp.int32)


def _find_set_bit(words: UInt32[Array, "*shape"], rank: Int[Array, "*shape"]) -> Array:
    """Returns the offset of the 1 bit that has `rank` 1 bits below it, or 0 for a negative rank."""
    offset = jnp.zeros_like(words)
    for step in (16, 8, 4, 2, 1):
        low_bits = words & ((jnp.uint32(1) << (offset + step)) - 1)
        offset += jnp.where(_count_ones(low_bits) <= rank, jnp.uint32(step), 0)
    return offset.astype(jnp.int32)


def _partition_keys(values: UInt[np.ndarray, "q m"], k: int) -> tuple[np.ndarray, int]:
    """Returns each row's k smallest keys `value << shift | index`, unordered, and `shift`."""
    shift = (values.shape[1] - 1).bit_length()
    indices = np.arange(values.shape[1], dtype=np.uint32)
    smallest = np.empty((len(values), k), np.uint32)
    row_count = max(_KEYS_IN_CACHE // values.shape[1], 1)
    for start in range(0, len(values), row_count):
        keys = values[start : start + row_count].astype(np.uint32)
        keys <<= shift
        keys |= indices
        if k < values.shape[1]:
            keys.partition(k - 1, axis=1)
        smallest[start : start + row_count] = keys[:, :k]
    return smallest, shift


@jax.jit
def _compute_group_minima(values: UInt[Array, "q m"]) -> UInt[Array, "q groups"]:
    groups = values.reshape(len(values), -1, _GROUP_SIZE)
    # On a CPU, XLA vectorises this reduction for 8-bit integers and floats, but not for 16 bits.
    groups = groups if values.dtype == jnp.uint8 else groups.astype(jnp.float32)
    return groups.min(2).astype(values.dtype)


@jax.jit
def _gather_groups(values: UInt[Array, "q m"], groups: Int[Array, "q k"]) -> UInt[Array, "q _"]:
    gathered = jax.vmap(lambda row, indices: row.reshape(-1, _GROUP_SIZE)[indices])(values, groups)
    return gathered.reshape(len(values), -1)
