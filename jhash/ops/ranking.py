"""A differentiable surrogate for mean average precision."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, ScalarLike

from jhash.ops.precision import precise


@precise
def ranking_loss(
    query_projections: Float[Array, "q bits"],
    projections: Float[Array, "n bits"],
    relevant: Bool[Array, "q n"],
    temperature: ScalarLike = 1.0,
) -> Float[Array, ""]:
    """Returns 1 - smooth mAP of ranking `projections` for `query_projections`, in O(q n bits).

    `relevant` marks the relevant pairs. Signs are relaxed by tanh. At each integer distance, a
    sigmoid of width `temperature` bits counts the nearer items, and an item's rank is
    interpolated between the two counts around its distance. Without ties, the loss tends to
    1 - mAP as the projections grow and the temperature falls.
    """
    bits = projections.shape[1]
    distances = (bits - jnp.tanh(query_projections) @ jnp.tanh(projections).T) / 2
    gaps = jnp.arange(bits + 1) - distances[..., None]
    nearer, interpolation_weights = (
        jax.nn.sigmoid(gaps / temperature),
        jax.nn.relu(1 - jnp.abs(gaps)),
    )
    # An item contributes sigmoid(0) = 0.5 to its own rank; adding 0.5 makes that 1.
    ranks = jnp.einsum("qnd,qd->qn", interpolation_weights, nearer.sum(1)) + 0.5
    hits = (
        jnp.einsum("qnd,qd->qn", interpolation_weights, (nearer * relevant[..., None]).sum(1)) + 0.5
    )
    return 1 - jnp.mean((relevant * hits / ranks).sum(1) / jnp.maximum(relevant.sum(1), 1))
