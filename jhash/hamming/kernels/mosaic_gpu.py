"""Block minima on the tensor cores of a Hopper GPU, written in Pallas.

Codes are unpacked to int8 signs, and their products with the queries are reduced to block maxima in
registers, so the [queries, codes] product is never written to memory.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Int8, UInt, UInt32

from jhash.hamming import bit_ops
from jhash.hamming.kernels.interface import (
    BLOCK_SIZE,
    BlockMask,
    replace_masked_rows,
    unpack_signs,
)
from jhash.hamming.kernels.popcount import PopcountKernel

_MAX_BITS = 1024  # A tile of queries and two tiles of codes must fit in shared memory.
_MIN_CAPACITY = 2**16
_MIN_QUERIES = 32  # For fewer, unpacking the codes takes longer than their popcounts.
_QUERY_TILE = 64  # The rows of one warpgroup's matrix instruction.


@dataclasses.dataclass(frozen=True)
class MosaicGpuKernel:
    """Keeps the codes packed in the popcount kernel's layout, and unpacks them for each batch."""

    def supports_segment(self, platform: str, bit_count: int, capacity: int) -> bool:
        if platform != "gpu" or bit_count > _MAX_BITS or capacity < _MIN_CAPACITY:
            return False
        return getattr(jax.local_devices()[0], "compute_capability", None) == "9.0"

    def build_tiles(
        self, words: UInt32[Array, "capacity words"], bit_count: int
    ) -> UInt32[Array, "1 32 words blocks"]:
        return words.reshape(1, -1, BLOCK_SIZE, words.shape[1]).transpose(0, 2, 3, 1)

    def compute_block_minima(
        self,
        queries: UInt32[Array, "q words"],
        tiles: UInt32[Array, "1 32 words blocks"],
        row_count: Int[Array, ""],
        bit_count: int,
        row_mask: BlockMask,
    ) -> UInt[Array, "q blocks"]:
        query_count, word_count = queries.shape
        if query_count < _MIN_QUERIES:
            popcount = PopcountKernel()
            return popcount.compute_block_minima(queries, tiles, row_count, bit_count, row_mask)
        # The instruction takes 64 bits or a multiple of 128. Padding bits agree in all codes.
        word_padding = 0, -word_count % (2 if word_count <= 2 else 4)
        members = replace_masked_rows(tiles[0].swapaxes(1, 2), row_mask)
        minima = _multiply_and_reduce(
            unpack_signs(jnp.pad(queries, ((0, -query_count % _QUERY_TILE), word_padding))),
            unpack_signs(jnp.pad(members, ((0, 0), (0, 0), word_padding))),
            bit_ops.get_distance_dtype(word_count),
        )
        return minima[:query_count]


def _multiply_and_reduce(
    queries: Int8[Array, "q bits"], members: Int8[Array, "32 blocks bits"], dtype: Any
) -> UInt[Array, "q blocks"]:
    """Each program takes a tile of queries and a tile of blocks, and loops over the 32 members."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    _, block_count, bit_count = members.shape
    block_tile, stage_count = (128, 4) if bit_count <= 64 else (64, 2)
    tile_count = block_count // block_tile

    def make_transforms(column_count: int, item_bytes: int) -> tuple[Any, Any]:
        swizzle = min(column_count * item_bytes, 128)
        tiling = plgpu.TilingTransform((8, swizzle // item_bytes))  # type: ignore[abstract]
        return tiling, plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]

    transforms = make_transforms(bit_count, 1)
    output_transforms = make_transforms(block_tile, jnp.dtype(dtype).itemsize)

    def run_program(queries_ref: Any, members_ref: Any, output_ref: Any, *scratch: Any) -> None:
        query_smem, output_smem, barrier = scratch
        query_rows = pl.ds(jax.lax.axis_index("query") * _QUERY_TILE, _QUERY_TILE)
        tile_index = jax.lax.axis_index("tile")
        plgpu.copy_gmem_to_smem(queries_ref.at[query_rows], query_smem, barrier)
        plgpu.barrier_wait(barrier)

        def update_maxima(_: Any, member_smem: Any, maxima: Array) -> Array:
            def compute_products(accumulator: Any) -> Array:
                plgpu.wgmma(accumulator, query_smem, member_smem.transpose((1, 0)))
                return accumulator[...]

            products = pl.run_scoped(
                compute_products, plgpu.ACC((_QUERY_TILE, block_tile), jnp.int32)
            )
            return jnp.maximum(maxima, products)

        member_spec = plgpu.BlockSpec(
            (block_tile, bit_count),
            lambda member: (member * tile_count + tile_index, 0),
            transforms=transforms,
        )
        initial = jnp.full((_QUERY_TILE, block_tile), -bit_count, jnp.int32)
        maxima = plgpu.emit_pipeline(
            update_maxima,
            grid=(BLOCK_SIZE,),
            in_specs=[member_spec],
            max_concurrent_steps=stage_count,
            init_carry=plgpu.layout_cast(initial, plgpu.Layout.WGMMA),
        )(members_ref)
        output_smem[...] = ((bit_count - maxima) >> 1).astype(dtype)
        plgpu.commit_smem()
        output_columns = pl.ds(tile_index * block_tile, block_tile)
        plgpu.copy_smem_to_gmem(output_smem, output_ref.at[query_rows, output_columns])
        plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        run_program,
        out_type=jax.ShapeDtypeStruct((len(queries), block_count), dtype),
        scratch_types=[
            plgpu.SMEM((_QUERY_TILE, bit_count), jnp.int8, transforms=transforms),
            plgpu.SMEM((_QUERY_TILE, block_tile), dtype, transforms=output_transforms),
            plgpu.Barrier(),
        ],
        grid=(tile_count, len(queries) // _QUERY_TILE),
        grid_names=("tile", "query"),
    )(queries, members.reshape(-1, bit_count))
