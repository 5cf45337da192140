"""Dense similarities within a batch: cosines, their fusion, and graph convolution."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from jhash.ops.precision import precise
from jhash.ops.rows import unit_length


@precise
def cosine(rows: Float[Array, "n d"], others: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """Returns the cosine of each of `rows` with each of `others`; 0 if either is zero."""
    return unit_length(rows) @ unit_length(others).T


@precise
def fuse_similarities(
    first: Float[Array, "m m"],
    second: Float[Array, "m m"],
    first_weight: ScalarLike,
    second_order: ScalarLike,
) -> tuple[Float[Array, "m m"], Float[Array, "m m"]]:
    """Returns M and `(1 - second_order) M + second_order M M' / m`.

    M is `first_weight first + (1 - first_weight) second`. The second-order term `M M'` is high
    for items with similar neighbourhoods.
    """
    mean = first_weight * first + (1 - first_weight) * second
    return mean, (1 - second_order) * mean + second_order * mean @ mean.T / len(mean)


@precise
def graph_convolution(
    adjacency: Float[Array, "m m"], features: Float[Array, "m d"], weights: Float[Array, "d h"]
) -> Float[Array, "m h"]:
    """Returns `relu(D^-1/2 adjacency D^-1/2 features weights)` (Kipf and Welling, 2017).

    D is the degree matrix of `adjacency`. No self-loops are added.
    """
    degrees = adjacency.sum(1)
    scale = jax.lax.rsqrt(jnp.where(degrees > 0, degrees, 1))
    return jax.nn.relu(scale[:, None] * adjacency * scale @ (features @ weights))
