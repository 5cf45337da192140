"""The protocol of a search kernel, and the operations that several kernels share."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Int8, UInt, UInt32

from jhash.hamming import bit_ops

BLOCK_SIZE = 32

# Bit i of word j is 1 if row `32 j + i` may be returned. None allows all rows.
type BlockMask = UInt32[Array, " blocks"] | None


class SearchKernel(Protocol):
    """Computes each query's minimum Hamming distance in each block of 32 consecutive codes.

    A kernel is a static argument of compiled programs, so it must be hashable. Both array methods
    run inside `jit`, with `bit_count` static.
    """

    def supports_segment(self, platform: str, bit_count: int, capacity: int) -> bool:
        """Returns True if the kernel can search `capacity` codes of `bit_count` bits.

        `platform` is "cpu", "gpu" or "tpu". `capacity` is a multiple of 256.
        """

    def build_tiles(self, words: UInt32[Array, "capacity words"], bit_count: int) -> Any:
        """Returns the codes in the kernel's layout, as an array or a pytree of arrays."""

    def compute_block_minima(
        self,
        queries: UInt32[Array, "q words"],
        tiles: Any,
        row_count: Int[Array, ""],
        bit_count: int,
        row_mask: BlockMask,
    ) -> UInt[Array, "q blocks"]:
        """Returns the minimum distance over the rows of each block that `row_mask` allows.

        The caller ignores the value for a block with no allowed row. If `row_mask` is None, it
        also ignores blocks with a row at or after `row_count`, so a kernel need not mask padding.
        """


def replace_masked_rows(
    members: UInt32[Array, "32 blocks words"], row_mask: BlockMask
) -> UInt32[Array, "32 blocks words"]:
    """Overwrites each masked row with an allowed row of its block, which keeps the minimum exact.

    This costs one pass over the codes, where masking distances costs one for each query.
    """
    if row_mask is None:
        return members
    last_allowed = (31 - jax.lax.clz(row_mask | 1)).astype(jnp.int32)
    substitutes = members[last_allowed, jnp.arange(len(row_mask))]
    return jnp.where(bit_ops.unpack_word_bits(row_mask).T[..., None], members, substitutes)


def unpack_signs(words: UInt32[Array, "*rows words"]) -> Int8[Array, "*rows bits"]:
    """Returns each bit as -1 or +1. The product of two such rows is `bits - 2 * distance`."""
    # Multiplying spreads a nibble over four bytes, so that XLA computes and stores whole words.
    nibbles = words[..., None] >> jnp.arange(0, 32, 4, dtype=jnp.uint32) & 15
    signs = ~((nibbles * 0x00204081 & 0x01010101) * 0xFE)
    return jax.lax.bitcast_convert_type(signs, jnp.int8).reshape(*words.shape[:-1], -1)
