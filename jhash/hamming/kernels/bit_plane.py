"""Block minima from bit planes, for short codes on a CPU without a vector popcount.

A plane holds one bit of every code, and one word of a plane covers a block of 32 codes. XOR and
popcount then become bitwise logic on whole planes, 256 codes in each AVX2 instruction.

Only half of the planes are read. With S the sum of the planes where the query has a 1, the distance
is |q| + |x| - 2 S; with S summed over its 0s, it is |q| - |x| + 2 S. The shorter sum is used.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt, UInt32

from jhash.hamming import bit_ops
from jhash.hamming.kernels.interface import BLOCK_SIZE, BlockMask
from jhash.runtime import devices

_MAX_BITS = 384  # From 512 bits on, XLA does not compile the adders to one vectorised loop.
_MIN_CAPACITY = 2**14
_PLANE_PADDING = 16  # With a power-of-two stride, planes would share cache sets.
_ALL_ONES = 0xFFFFFFFF


@dataclasses.dataclass(frozen=True)
class BitPlaneKernel:
    """Counts differing bits with carry-save adders, and takes minima digit by digit."""

    def supports_segment(self, platform: str, bit_count: int, capacity: int) -> bool:
        is_faster = platform == "cpu" and not devices.has_vector_popcount()
        return is_faster and bit_count <= _MAX_BITS and capacity >= _MIN_CAPACITY

    def build_tiles(
        self, words: UInt32[Array, "capacity words"], bit_count: int
    ) -> UInt32[Array, "tiles planes_by_lanes"]:
        """A tile has the codes' planes, the digits of their counts of 0s, and a plane of 0s."""

        def build_tile(tile: UInt32[Array, "lanes 32 words"]) -> Array:
            by_word = tile.transpose(2, 1, 0)
            zero_counts = bit_count - jax.lax.population_count(by_word).sum(0, dtype=jnp.uint32)
            code_planes = _transpose_bits(by_word)[:bit_count]
            count_planes = _transpose_bits(zero_counts[None])[: bit_count.bit_length() + 1]
            planes = jnp.concatenate([code_planes, count_planes])
            return jnp.pad(planes, ((0, 0), (0, _PLANE_PADDING))).ravel()

        shape = (-1, _get_lane_count(bit_count), BLOCK_SIZE, words.shape[1])
        return jax.lax.map(build_tile, words.reshape(shape))

    def compute_block_minima(
        self,
        queries: UInt32[Array, "q words"],
        tiles: UInt32[Array, "tiles planes_by_lanes"],
        row_count: Int[Array, ""],
        bit_count: int,
        row_mask: BlockMask,
    ) -> UInt[Array, "q blocks"]:
        lanes = _get_lane_count(bit_count)
        stride = lanes + _PLANE_PADDING
        count_digits, sum_digits = bit_count.bit_length(), (3 * bit_count // 2).bit_length()
        bit = jnp.arange(bit_count, dtype=jnp.uint32)
        query_bits = queries[:, bit // 32] >> bit % 32 & 1
        one_counts = query_bits.sum(1, dtype=jnp.uint32)
        use_ones = 2 * one_counts <= bit_count
        # Each query's planes, padded with the plane of 0s.
        selected = jnp.where(query_bits == use_ones[:, None], bit, bit_count + count_digits)
        plane_offsets = jnp.sort(selected, axis=1, stable=False)[:, : bit_count // 2] * stride
        # The adders give T = 2 S + bit_count - |x|. The distance grows with T or its complement.
        complement_masks = jnp.where(use_ones, jnp.uint32(_ALL_ONES), 0)
        biases = jnp.where(
            use_ones, one_counts + bit_count - (2**sum_digits - 1), one_counts - bit_count
        )
        dtype = bit_ops.get_distance_dtype(queries.shape[1])

        count_offsets = (bit_count + jnp.arange(count_digits, dtype=jnp.uint32)) * stride
        offsets = jnp.concatenate([jnp.tile(count_offsets, (len(queries), 1)), plane_offsets], 1)
        flat_tiles = tiles.ravel()

        def scan_tile(tile_index: Array, minima: Array) -> Array:
            allowed = jnp.uint32(_ALL_ONES)
            if row_mask is not None:
                allowed = row_mask.reshape(-1, lanes)[tile_index]

            def scan_query(query: tuple[Array, Array, Array]) -> Array:
                starts, complement_mask, bias = query
                planes = [jax.lax.dynamic_slice(flat_tiles, (start,), (lanes,)) for start in starts]
                counts, doubled = planes[:count_digits], [(1, one) for one in planes[count_digits:]]
                total = bit_ops.add_bitwise([*doubled, *enumerate(counts)])[:sum_digits]
                digits = [digit ^ complement_mask for digit in total]
                return (_compute_bit_plane_minimum(digits, allowed) + bias).astype(dtype)

            # A scalar tile index would be a fusion operand once for each plane, and XLA splits a
            # fusion of more than 96 operands, which makes it about 50 times slower.
            starts = offsets + jnp.uint32(tile_index) * tiles.shape[1]
            result = jax.lax.map(scan_query, (starts, complement_masks, biases))
            return jax.lax.dynamic_update_slice_in_dim(minima, result, tile_index * lanes, axis=1)

        minima = jnp.zeros((len(queries), len(tiles) * lanes), dtype)
        return jax.lax.fori_loop(0, -(-row_count // (BLOCK_SIZE * lanes)), scan_tile, minima)


def _get_lane_count(bit_count: int) -> int:
    """Returns the blocks in a tile, which stays in cache while a batch of queries reads it."""
    return 512 if bit_count <= 128 else 256


def _transpose_bits(by_word: UInt32[Array, "words 32 lanes"]) -> UInt32[Array, "planes lanes"]:
    bit = jnp.arange(32, dtype=jnp.uint32)[:, None]
    shifted = ((by_word[:, member, None] >> bit & 1) << member for member in range(BLOCK_SIZE))
    return functools.reduce(jnp.bitwise_or, shifted).reshape(-1, by_word.shape[2])


def _compute_bit_plane_minimum(
    digits: list[UInt32[Array, " lanes"]], candidates: UInt32[Array, "*lanes"]
) -> UInt32[Array, " lanes"]:
    """Returns the minimum of each lane's `candidates`. `digits[0]` is the least significant."""
    minimum = jnp.uint32(0)
    for exponent in reversed(range(len(digits))):
        smaller = candidates & ~digits[exponent]
        candidates = jnp.where(smaller == 0, candidates, smaller)
        minimum += jnp.where(smaller == 0, jnp.uint32(1 << exponent), 0)
    return minimum
