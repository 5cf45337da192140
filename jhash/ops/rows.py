"""Scaling and sampling the rows of a matrix."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def unit_length(rows: Float[Array, "... d"]) -> Float[Array, "... d"]:
    """Returns `rows` scaled to unit norm. A zero row stays zero, with a finite derivative."""
    squared_norms = jnp.sum(rows * rows, axis=-1, keepdims=True)
    return rows * jax.lax.rsqrt(jnp.where(squared_norms > 0, squared_norms, 1))


def sample_rows(key: Array, rows: int, count: int) -> Int[Array, " sample"]:
    """Returns `min(count, rows)` distinct, ascending indices below `rows`.

    The sample is stratified: one index from each of `count` equal ranges. That needs no
    permutation, and keeps the class proportions of data that is sorted by class.
    """
    if count >= rows:
        return jnp.arange(rows)
    edges = np.arange(count + 1, dtype=np.int64) * rows // count
    widths = np.diff(edges)
    offsets = (jax.random.uniform(key, (count,)) * widths).astype(int)
    return jnp.minimum(offsets, widths - 1) + edges[:-1]
