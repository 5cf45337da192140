"""Principal directions, and the rotation that minimises the quantisation error."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash.ops.bits import sign
from jhash.ops.precision import precise
from jhash.ops.procrustes import polar


def leading_eigenvectors(
    symmetric: Float[Array, "d d"], count: int
) -> tuple[Float[Array, " k"], Float[Array, "d k"]]:
    """Returns the `min(count, d)` largest eigenvalues of `symmetric`, descending, and vectors."""
    values, vectors = jnp.linalg.eigh(symmetric)
    vectors = vectors[:, ::-1][:, :count]
    # Canonical signs: the solver's depend on rounding and on the device, and would alter the codes.
    probe = jnp.cos(jnp.arange(len(vectors), dtype=vectors.dtype))[:, None]
    return values[::-1][:count], vectors * sign(jnp.sum(probe * vectors, axis=0))


@precise
def reduce_dimension(key: Array, rows: Float[Array, "n d"], count: int) -> Float[Array, "n k"]:
    """Projects `rows` onto about their `count` leading directions, in time linear in d."""
    if min(rows.shape) <= count:
        return rows

    def run_subspace_iteration(_: Array, basis: Array) -> Array:
        return jnp.linalg.qr(rows.T @ (rows @ basis)).Q

    initial = jax.random.normal(key, (rows.shape[1], count))
    return rows @ jax.lax.fori_loop(0, 3, run_subspace_iteration, initial)


@precise
def quantization_step(
    embedding: Float[Array, "n k"], rotation: Float[Array, "k bits"]
) -> tuple[Float[Array, "k bits"], Float[Array, ""]]:
    """Runs one ITQ iteration from `rotation`, with `B = sign(embedding @ rotation)`.

    Returns the R that minimises `|B - embedding R|^2`, and that minimum.
    """
    agreement = embedding.T @ sign(embedding @ rotation)
    rotation = polar(agreement)
    constant = len(embedding) * rotation.shape[1] + jnp.sum(embedding**2)
    return rotation, constant - 2 * jnp.sum(agreement * rotation)
