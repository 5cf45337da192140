import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jhash
from jhash.hamming.kernels import KERNELS, select_kernel

traced_query_counts = []


@dataclasses.dataclass(frozen=True)
class BroadcastKernel:
    """A complete kernel that imports nothing from jhash."""

    def supports_segment(self, platform, bit_count, capacity):
        return bit_count <= 64

    def build_tiles(self, words, bit_count):
        return words.reshape(-1, 32, words.shape[1])

    def compute_block_minima(self, queries, tiles, row_count, bit_count, row_mask):
        traced_query_counts.append(len(queries))
        distances = jax.lax.population_count(queries[:, None, None] ^ tiles).sum(3)
        if row_mask is not None:
            is_allowed = row_mask[:, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
            distances = jnp.where(is_allowed, distances, bit_count)
        return distances.min(2)


def test_index_searches_with_external_kernel():
    codes = np.random.default_rng(0).integers(0, 256, (3001, 5), dtype=np.uint8)
    index, reference = jhash.Index(codes, kernel=BroadcastKernel()), jhash.Index(codes)
    for options in {}, {"allowed_ids": np.arange(0, 3001, 7)}:
        actual, expected = (one.search(codes[:2], 10, **options) for one in (index, reference))
        np.testing.assert_array_equal(actual, expected)
    assert len(traced_query_counts) == 2


def test_select_kernel_uses_default_for_unsupported_segment():
    assert select_kernel("cpu", 1024, 2**20, BroadcastKernel()) == KERNELS["popcount"]
