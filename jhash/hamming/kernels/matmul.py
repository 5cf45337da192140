"""Block minima by a product of -1/+1 matrices, for long codes on an accelerator."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt, UInt32

from jhash.hamming import bit_ops
from jhash.hamming.kernels.interface import (
    BLOCK_SIZE,
    BlockMask,
    replace_masked_rows,
    unpack_signs,
)

# From this length on, the throughput of the matrix units repays unpacking the bits.
_MIN_BITS = 256
_TILE_BLOCKS = 2**12  # Bounds the memory of the unpacked codes and of the product.


@dataclasses.dataclass(frozen=True)
class MatmulKernel:
    """Unpacks one tile of codes at a time to int8, and multiplies it with the queries."""

    def supports_segment(self, platform: str, bit_count: int, capacity: int) -> bool:
        return platform != "cpu" and bit_count >= _MIN_BITS

    def build_tiles(
        self, words: UInt32[Array, "capacity words"], bit_count: int
    ) -> UInt32[Array, "tiles 32 blocks words"]:
        tile_blocks = math.gcd(len(words) // BLOCK_SIZE, _TILE_BLOCKS)
        return words.reshape(-1, tile_blocks, BLOCK_SIZE, words.shape[1]).swapaxes(1, 2)

    def compute_block_minima(
        self,
        queries: UInt32[Array, "q words"],
        tiles: UInt32[Array, "tiles 32 blocks words"],
        row_count: Int[Array, ""],
        bit_count: int,
        row_mask: BlockMask,
    ) -> UInt[Array, "q blocks"]:
        query_signs = unpack_signs(queries)
        dtype = bit_ops.get_distance_dtype(queries.shape[1])

        def scan_tile(tile: tuple[Array, BlockMask]) -> UInt[Array, "q tile_blocks"]:
            signs = unpack_signs(replace_masked_rows(*tile))
            products = jnp.einsum("qd,mbd->qmb", query_signs, signs, preferred_element_type="int32")
            return ((query_signs.shape[1] - products.max(1)) // 2).astype(dtype)

        tile_masks = None if row_mask is None else row_mask.reshape(len(tiles), -1)
        return jax.lax.map(scan_tile, (tiles, tile_masks)).swapaxes(0, 1).reshape(len(queries), -1)
