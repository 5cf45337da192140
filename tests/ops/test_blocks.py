import jax
import numpy as np
import pytest

from jhash import ops


@pytest.mark.parametrize("row_count", [1, 2048, 2049, 9001])
def test_blockwise_sum_and_map_match_unblocked_results(row_count):
    rows = np.random.default_rng(0).integers(-3, 4, (row_count, 3)).astype(np.float32)
    gram = jax.jit(lambda rows: ops.sum_over_blocks(lambda block: block.T @ block, rows))(rows)
    shifted = jax.jit(lambda rows: ops.map_over_blocks(lambda block: block[:, :2] + 1, rows))(rows)
    np.testing.assert_array_equal(gram, rows.T @ rows)
    np.testing.assert_array_equal(shifted, rows[:, :2] + 1)
