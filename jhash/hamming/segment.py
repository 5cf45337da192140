"""A range of codes on one device, and exact search within it.

The codes form blocks of 32. A kernel gives each block's minimum distance to a query. The k nearest
codes lie in the k blocks with the smallest minima, so only the codes of those blocks are ranked.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt, UInt8, UInt32

from jhash.hamming import bit_ops, top_k
from jhash.hamming.kernels import KERNELS, popcount, select_kernel
from jhash.hamming.kernels.interface import BLOCK_SIZE, BlockMask, SearchKernel
from jhash.runtime import batching, devices
from jhash.runtime.pytree import Tree

_MIN_CAPACITY = 2**8
# Larger capacities, which only accelerators use, are multiples of this.
_CAPACITY_STEP = 2**20
# The distances that one batch of queries may hold. On a CPU, they fit the cache.
_BATCH_VALUES = {"cpu": 2**23, "accelerator": 2**29}
_MAX_BATCH_SIZE = {"cpu": 64, "accelerator": 1024}
# Up to this k, one compiled program is faster on a CPU than selecting in NumPy between stages.
_MAX_FUSED_K = 16
_RADIUS_BATCH_SIZE = 2**13


class Segment(Tree):
    """`row_count` codes, padded to one of a few capacities so that growth seldom recompiles."""

    blocks: UInt32[Array, "blocks words 32"]
    tiles: Any
    row_count: Int[Array, ""]
    bit_count: int
    kernel: SearchKernel = dataclasses.field(metadata={"static": True})

    @property
    def capacity(self) -> int:
        return self.blocks.shape[0] * BLOCK_SIZE


def build_segment(
    codes: UInt8[np.ndarray, "n bytes"], device: Any, kernel: SearchKernel | None = None
) -> Segment:
    """Copies `codes` to `device`, in the layout of `kernel` or of the default kernel."""
    max_capacity = len(codes) + -len(codes) % _CAPACITY_STEP
    capacity = batching.choose_batch_size(max(len(codes), _MIN_CAPACITY), max_capacity, 4)
    if len(codes) > _CAPACITY_STEP // 16 and 2 * len(codes) <= capacity:
        capacity //= 2  # In large segments, padding costs more than a compilation.
    bit_count = 8 * codes.shape[1]
    kernel = select_kernel(device.platform, bit_count, capacity, kernel)
    arrays = bit_ops.convert_to_words(codes, capacity), np.int32(len(codes))
    return _build_layouts(*jax.device_put(arrays, device), bit_count, kernel)


def build_traced_segment(codes: UInt8[Array, "n bytes"]) -> Segment:
    """Returns all `codes` as one segment, with the kernel that lowers to every platform."""
    capacity = len(codes) + -len(codes) % (popcount.CPU_LANES * BLOCK_SIZE)
    words = bit_ops.convert_to_words(codes, capacity)
    return _build_layouts(words, jnp.int32(len(codes)), 8 * codes.shape[1], KERNELS["popcount"])


def get_max_batch_size(capacity: int, k: int) -> int:
    """Returns the number of queries to search at once in segments of `capacity` rows."""
    kind = devices.get_device_kind()
    value_count = max(capacity // BLOCK_SIZE, min(capacity, k * BLOCK_SIZE), 1)
    batch_size = 2 ** max(_BATCH_VALUES[kind] // value_count, 1).bit_length() // 2
    return min(batch_size, _MAX_BATCH_SIZE[kind])


def search_top_k(
    segment: Segment, queries: UInt32[Any, "q words"], k: int, row_mask: BlockMask = None
) -> tuple[Int[Any, "q k"], Int[Any, "q k"]]:
    """Returns the distances and row indices of the k nearest codes, for k up to the capacity.

    Padding and masked rows come last, with a distance greater than the code length.
    """
    is_fused = k <= _MAX_FUSED_K or devices.get_device_kind() != "cpu"
    return (_search_fused if is_fused else _search_in_stages)(segment, queries, k, row_mask)


def search_radius(
    segment: Segment,
    queries: UInt32[np.ndarray, "q words"],
    query_count: int,
    radius: int,
    row_mask: BlockMask = None,
) -> Int[np.ndarray, "3 hits"]:
    """Returns the query index, distance and row index of each code within `radius`.

    Only the first `query_count` queries count. The hits are ordered by query and row.
    """
    radius = min(radius, segment.bit_count)
    minima = np.asarray(_compute_block_minima(segment, queries, row_mask))[:query_count]
    query_indices, blocks = np.divmod(np.flatnonzero(minima <= radius), minima.shape[1])
    size = batching.choose_batch_size(len(blocks), _RADIUS_BATCH_SIZE)
    hits = [np.zeros((3, 0), np.int64)]
    # The caller is in the thread pool already, so these batches run in sequence.
    for batch in batching.split_batches(range(len(blocks)), size) if len(blocks) else ():
        pairs = queries[batch.read_rows(query_indices)], batch.read_rows(blocks)[:, None]
        distances = np.asarray(_compute_block_distances(segment, *pairs, row_mask))
        distances = distances[: batch.row_count].ravel()
        within = np.flatnonzero(distances <= radius)
        pair, offset = batch.start + within // BLOCK_SIZE, within & BLOCK_SIZE - 1
        rows = blocks[pair] * BLOCK_SIZE + offset
        hits.append(np.stack([query_indices[pair], distances[within], rows]))
    return np.concatenate(hits, axis=1)


def _search_in_stages(
    segment: Segment, queries: UInt32[Any, "q words"], k: int, row_mask: BlockMask
) -> tuple[Int[Any, "q k"], Int[Any, "q k"]]:
    if 3 * k * BLOCK_SIZE > segment.capacity:  # Too few blocks could be skipped.
        distances = _compute_all_distances(segment, queries, row_mask)
        if not isinstance(distances, jax.core.Tracer):
            distances = np.asarray(distances)[:, : max(int(segment.row_count), k)]
        return top_k.select_top_k(distances, k)
    blocks = top_k.select_top_k_indices(_compute_block_minima(segment, queries, row_mask), k)
    distances = _compute_block_distances(segment, queries, blocks, row_mask)
    distances, members = top_k.select_top_k(distances, k)
    return distances, top_k.expand_indices(blocks, members, BLOCK_SIZE)


_search_fused = devices.jit_with_wide_vectors(_search_in_stages, static_argnums=2)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _build_layouts(
    words: UInt32[Array, "capacity words"], row_count: Array, bit_count: int, kernel: SearchKernel
) -> Segment:
    # With a word of all 32 members contiguous, a block is gathered by one copy for each word.
    blocks = words.reshape(-1, BLOCK_SIZE, words.shape[1]).swapaxes(1, 2)
    return Segment(blocks, kernel.build_tiles(words, bit_count), row_count, bit_count, kernel)


@devices.jit_with_wide_vectors
def _compute_block_minima(
    segment: Segment, queries: UInt32[Array, "q words"], row_mask: BlockMask
) -> UInt[Array, "q blocks"]:
    minima = segment.kernel.compute_block_minima(
        queries, segment.tiles, segment.row_count, segment.bit_count, row_mask
    )
    if row_mask is not None:
        return _mask_distances(minima, row_mask != 0, segment)
    # The last block may include padding, so its minimum is computed again over the valid rows.
    last = (segment.row_count - 1) // BLOCK_SIZE
    distances = _compute_block_distances(segment, queries, jnp.full((len(queries), 1), last), None)
    block = jnp.arange(minima.shape[1])
    minima = jnp.where(block == last, distances.min(1, keepdims=True), minima)
    return _mask_distances(minima, block <= last, segment)


@devices.jit_with_wide_vectors
def _compute_block_distances(
    segment: Segment,
    queries: UInt32[Array, "q words"],
    blocks: Int[Array, "q k"],
    row_mask: BlockMask,
) -> UInt[Array, "q members"]:
    # XLA vectorises one gather for each word, but not slices of a single gather.
    members = [
        segment.blocks.at[blocks, word].get(mode="promise_in_bounds")
        for word in range(queries.shape[1])
    ]
    distances = bit_ops.compute_distances(queries.T[..., None, None], members)
    return _mask_rows(distances, blocks, segment, row_mask)


@devices.jit_with_wide_vectors
def _compute_all_distances(
    segment: Segment, queries: UInt32[Array, "q words"], row_mask: BlockMask
) -> UInt[Array, "q capacity"]:
    members = [segment.blocks[None, :, word] for word in range(queries.shape[1])]
    distances = bit_ops.compute_distances(queries.T[..., None, None], members)
    return _mask_rows(distances, jnp.arange(len(segment.blocks)), segment, row_mask)


def _mask_rows(
    distances: UInt[Array, "q k 32"],
    blocks: Int[Array, "*q k"],
    segment: Segment,
    row_mask: BlockMask,
) -> UInt[Array, "q members"]:
    if row_mask is None:
        is_valid = blocks[..., None] * BLOCK_SIZE + jnp.arange(BLOCK_SIZE) < segment.row_count
    else:  # The mask excludes padding too.
        is_valid = bit_ops.unpack_word_bits(row_mask.at[blocks].get(mode="promise_in_bounds"))
    return _mask_distances(distances, is_valid, segment).reshape(len(distances), -1)


def _mask_distances(distances: Array, is_valid: Array, segment: Segment) -> Array:
    dtype = bit_ops.get_distance_dtype(segment.blocks.shape[1])
    return jnp.where(is_valid, distances.astype(dtype), jnp.iinfo(dtype).max)
