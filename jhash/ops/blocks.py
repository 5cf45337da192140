"""Blockwise maps and sums over rows, which bound the size of intermediate arrays."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_BLOCK_ROWS = 2048
# XLA all-gathers the rows unless the device count divides the block size.
_ROW_MULTIPLE = 96


def sum_over_blocks(function: Callable[..., Any], *arrays: Float[Array, "n ..."]) -> Any:
    """Returns the sum of `function(*blocks)` over row blocks of `arrays`.

    Blocks are padded with zero rows, which must contribute nothing to the result.
    """
    if len(arrays[0]) <= _BLOCK_ROWS:
        return function(*arrays)
    blocks = [_interleave_rows(array) for array in arrays]
    shapes = jax.eval_shape(function, *(block[0] for block in blocks))

    def add_block(total: Any, block: list[Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, function(*block)), None

    return jax.lax.scan(add_block, jax.tree.map(jnp.zeros_like, shapes), blocks)[0]


def map_over_blocks(
    function: Callable[[Array], Array], rows: Float[Array, "n ..."]
) -> Float[Array, "n ..."]:
    """Returns `function(rows)`, computed in blocks. `function` must map rows independently."""
    mapped = jax.lax.map(function, _interleave_rows(rows)).swapaxes(0, 1)
    return mapped.reshape(-1, *mapped.shape[2:])[: len(rows)]


def _interleave_rows(rows: Float[Array, "n ..."]) -> Float[Array, "blocks size ..."]:
    """Assigns row `i` to block `i % block_count`, so each block is sharded across all devices."""
    mean_size = len(rows) / math.ceil(len(rows) / _BLOCK_ROWS)
    size = math.ceil(mean_size / _ROW_MULTIPLE) * _ROW_MULTIPLE
    padded = jnp.pad(rows, [(0, -len(rows) % size)] + [(0, 0)] * (rows.ndim - 1))
    return padded.reshape(size, -1, *rows.shape[1:]).swapaxes(0, 1)
