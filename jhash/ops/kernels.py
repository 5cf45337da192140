"""Distances and Gaussian features over anchors."""

import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from jhash.ops.precision import precise
from jhash.ops.rows import sample_rows


@precise
def squared_distances(
    rows: Float[Array, "n d"], others: Float[Array, "m d"]
) -> Float[Array, "n m"]:
    """Returns the squared Euclidean distance from each of `rows` to each of `others`.

    Centre the inputs first: a large common offset causes catastrophic cancellation.
    """
    squared_norms = jnp.sum(rows * rows, axis=1)[:, None] + jnp.sum(others * others, axis=1)
    return jnp.maximum(squared_norms - 2 * rows @ others.T, 0)


def rbf_features(
    rows: Float[Array, "n d"], anchors: Float[Array, "m d"], width: ScalarLike
) -> Float[Array, "n m"]:
    """Returns `exp(-|row - anchor|^2 / width)` for each of `rows` and each of `anchors`."""
    return jnp.exp(-squared_distances(rows, anchors) / width)


@precise
def rbf_anchors(
    key: Array, rows: Float[Array, "n d"], count: int
) -> tuple[Float[Array, "m d"], Float[Array, ""]]:
    """Returns at most `count` random `rows`, and the mean squared distance from `rows` to them."""
    anchors = rows[sample_rows(key, len(rows), count)]
    centroid = rows.mean(0)
    total_variance = jnp.sum((rows - centroid) ** 2) / len(rows)
    return anchors, total_variance + jnp.sum((anchors - centroid) ** 2) / len(anchors)
