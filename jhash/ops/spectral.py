"""Dense Laplacians, and extension of spectral directions to longer codes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash.ops.precision import precise


def laplacian(affinity: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Returns `diag(affinity 1) - affinity` for a symmetric `affinity`."""
    return jnp.diag(affinity.sum(1)) - affinity


@precise
def extend_directions(
    key: Array, directions: Float[Array, "d k"], strengths: Float[Array, " k"], bits: int
) -> Float[Array, "d bits"]:
    """Returns `directions` and `bits - k` random combinations of them, weighted by `strengths`."""
    mixtures = strengths[:, None] * jax.random.normal(key, (len(strengths), bits - len(strengths)))
    return jnp.concatenate([directions, directions @ mixtures], axis=1)
