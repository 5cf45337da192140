"""Block minima by one popcount for each word: the kernel that works on every platform."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt, UInt32

from jhash.hamming import bit_ops
from jhash.hamming.kernels.interface import BLOCK_SIZE, BlockMask
from jhash.runtime import devices

# The blocks in a tile that stays in a CPU's cache. On an accelerator, all blocks are one tile.
CPU_LANES = 128
# With that many lanes, this many words fill a CPU's L1 cache.
_WORDS_PER_PASS = 64


@dataclasses.dataclass(frozen=True)
class PopcountKernel:
    """Stores one block in each vector lane, so that a block's minimum is an elementwise one."""

    def supports_segment(self, platform: str, bit_count: int, capacity: int) -> bool:
        return True

    def build_tiles(
        self, words: UInt32[Array, "capacity words"], bit_count: int
    ) -> UInt32[Array, "tiles 32 words lanes"]:
        lanes = len(words) // BLOCK_SIZE
        if devices.get_device_kind() == "cpu":
            lanes = min(lanes, CPU_LANES)
        return words.reshape(-1, lanes, BLOCK_SIZE, words.shape[1]).transpose(0, 2, 3, 1)

    def compute_block_minima(
        self,
        queries: UInt32[Array, "q words"],
        tiles: UInt32[Array, "tiles 32 words lanes"],
        row_count: Int[Array, ""],
        bit_count: int,
        row_mask: BlockMask,
    ) -> UInt[Array, "q blocks"]:
        _, _, word_count, lanes = tiles.shape
        dtype = bit_ops.get_distance_dtype(word_count)
        query_words = [word[:, None] for word in queries.T]
        if lanes > CPU_LANES:
            items = [tiles[0, :, word, None] for word in range(word_count)]
            distances = bit_ops.compute_distances(query_words, items)
            if row_mask is not None:
                is_allowed = bit_ops.unpack_word_bits(row_mask).T[:, None]
                distances = jnp.where(is_allowed, distances, bit_count)
            return distances.min(0).astype(dtype)

        # XLA's CPU backend vectorises a short chain of minima, but not a reduction.
        pass_size = min(2 ** max(_WORDS_PER_PASS // word_count, 1).bit_length() // 2, BLOCK_SIZE)

        def scan_tile(tile_index: Array, minima: Array) -> Array:
            def scan_members(pass_index: Array, minimum: Array) -> Array:
                first = pass_index * pass_size
                start = [jnp.int32(index) for index in (tile_index, first, 0, 0)]
                members = jax.lax.dynamic_slice(tiles, start, (1, pass_size, word_count, lanes))[0]
                if row_mask is not None:
                    mask = row_mask.reshape(-1, lanes)[tile_index] >> jnp.uint32(first)
                for member in range(pass_size):
                    items = [members[member, word, None] for word in range(word_count)]
                    updated = jnp.minimum(minimum, bit_ops.compute_distances(query_words, items))
                    if row_mask is not None:
                        updated = jnp.where(mask[None] & jnp.uint32(1 << member), updated, minimum)
                    minimum = updated
                return minimum

            minimum = jnp.full((len(queries), lanes), bit_count, jnp.uint32)
            minimum = jax.lax.fori_loop(0, BLOCK_SIZE // pass_size, scan_members, minimum)
            return jax.lax.dynamic_update_slice_in_dim(
                minima, minimum.astype(dtype), tile_index * lanes, axis=1
            )

        minima = jnp.zeros((len(queries), len(tiles) * lanes), dtype)
        return jax.lax.fori_loop(0, -(-row_count // (BLOCK_SIZE * lanes)), scan_tile, minima)
