import functools

import jax
import numpy as np
import pytest

from jhash.hamming.kernels import KERNELS
from jhash.hamming.searcher import create_searcher

KERNEL = KERNELS["mosaic_gpu"]
pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("word_count", [1, 5, 32])
def test_kernel_lowers_for_cuda(word_count):
    def describe_words(*shape):
        return jax.ShapeDtypeStruct(shape, np.uint32)

    function = functools.partial(
        KERNEL.compute_block_minima, row_count=9, bit_count=32 * word_count
    )
    exported = jax.export.export(
        jax.jit(function),
        platforms=["cuda"],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")],
    )(
        describe_words(100, word_count),
        describe_words(1, 32, word_count, 2048),
        row_mask=describe_words(2048),
    )
    assert "mosaic_gpu" in exported.mlir_module()
    assert exported.out_avals[0].shape == (100, 2048)


@pytest.mark.skipif(not KERNEL.supports_segment("gpu", 64, 2**20), reason="needs a Hopper GPU")
@pytest.mark.parametrize("byte_count", [2, 8, 13, 28, 48, 128])
def test_kernel_matches_stable_argsort(byte_count):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 256, (50_003, byte_count), dtype=np.uint8)
    queries, searcher = np.r_[~codes[:20], codes[-20:]], create_searcher(codes, KERNEL)
    distances = np.bitwise_count(queries[:, None] ^ codes).sum(2)
    for k, mask in (10, None), (100, rng.random(len(codes)) < 0.05):
        keys = distances if mask is None else np.where(mask, distances, 9999)
        expected = np.argsort(keys, axis=1, kind="stable")[:, :k]
        np.testing.assert_array_equal(searcher.search_top_k(queries, k, mask).rows, expected)
