"""Sparse coding and dictionary updates for dictionary learning."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from jhash.ops.precision import precise


@precise
def lasso(
    rows: Float[Array, "n d"],
    dictionary: Float[Array, "atoms d"],
    share: ScalarLike,
    start: Float[Array, "n atoms"],
    iterations: int,
) -> Float[Array, "n atoms"]:
    """Returns coefficients s that decrease `|row - s dictionary|^2 / 2 + penalty |s|_1`.

    Runs `iterations` of FISTA (Beck and Teboulle, 2009) from `start`, for each of `rows`. A row's
    penalty is `share` times the smallest penalty at which its s is zero.
    """
    fixed = jax.lax.stop_gradient(dictionary)
    step_size = 1 / jnp.linalg.eigvalsh(fixed.T @ fixed)[-1]
    threshold = step_size * share * jnp.abs(rows @ dictionary.T).max(axis=1, keepdims=True)

    def run_iteration(iteration: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        previous, extrapolated = carry
        descended = extrapolated + (step_size * (rows - extrapolated @ dictionary)) @ dictionary.T
        thresholded = descended - jnp.clip(descended, -threshold, threshold)
        return thresholded, thresholded + iteration / (iteration + 3) * (thresholded - previous)

    return jax.lax.fori_loop(0, iterations, run_iteration, (start, start))[0]


@precise
def bounded_least_squares(
    codes: Float[Array, "n atoms"], targets: Float[Array, "n d"], start: Float[Array, "atoms d"]
) -> Float[Array, "atoms d"]:
    """Returns D that decreases `|targets - codes D|^2` from `start`, with row norms of at most 1.

    Runs one sweep of block coordinate descent (Mairal, Bach, Ponce and Sapiro, ICML 2009).
    """
    gram, correlation = codes.T @ codes, codes.T @ targets
    # An unused atom has zero gradient and is left unchanged.
    usage = jnp.where(jnp.diag(gram) > 0, jnp.diag(gram), 1)

    def update_atom(atom: Array, dictionary: Array) -> Array:
        unconstrained = usage[atom] * dictionary[atom] + correlation[atom] - gram[atom] @ dictionary
        norm = jnp.sqrt(jnp.sum(unconstrained**2) + jnp.finfo(unconstrained.dtype).tiny)
        return dictionary.at[atom].set(unconstrained / jnp.maximum(norm, usage[atom]))

    return jax.lax.fori_loop(0, len(gram), update_atom, start)
