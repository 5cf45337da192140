"""Ridge regression."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float, ScalarLike

from jhash.ops.precision import precise

# Multiples of the Gram matrix's mean eigenvalue: 1e-3 to 100 in half decades.
_RELATIVE_PENALTIES = tuple(10.0 ** np.arange(-3, 2.1, 0.5))
_LEAVE_ONE_OUT_ROWS = 4096


@precise
def ridge(
    features: Float[Array, "n d"], targets: Float[Array, "n t"], penalty: ScalarLike
) -> Float[Array, "d t"]:
    """Returns the W that minimises `|features W - targets|^2 + penalty |W|^2`."""
    return ridge_solve(ridge_factor(features.T @ features, penalty), features.T @ targets)


@precise
def ridge_factor(gram: Float[Array, "d d"], penalty: ScalarLike) -> Float[Array, "d d"]:
    """Returns the Cholesky factor of `gram + penalty I`, for reuse in `ridge_solve`.

    A penalty below the rounding error of `gram` is raised until it covers that error. Otherwise
    a singular `gram` could be slightly indefinite, and the factor NaN.
    """

    def factorize(matrix: Array, shift: ScalarLike) -> Array:
        return jnp.linalg.cholesky(matrix + shift * jnp.eye(len(matrix), dtype=matrix.dtype))

    fixed_gram, fixed_penalty = jax.lax.stop_gradient((jnp.asarray(gram), penalty))
    gram_norm = jnp.linalg.norm(fixed_gram)

    def is_floor_too_small(floor: Array) -> Array:
        # Testing half the penalty leaves a margin from singularity.
        failed = jnp.isnan(factorize(fixed_gram, jnp.maximum(fixed_penalty, floor) / 2)[-1, -1])
        return failed & (floor > 0) & (floor < gram_norm)

    floor = jax.lax.while_loop(
        is_floor_too_small, lambda old: 8 * old, 16 * jnp.finfo(gram_norm.dtype).eps * gram_norm
    )
    return factorize(gram, jnp.maximum(penalty, floor))


@precise
def ridge_solve(factor: Float[Array, "d d"], right: Float[Array, "d t"]) -> Float[Array, "d t"]:
    """Returns `(gram + penalty I)^-1 right`, given the `factor` from `ridge_factor`."""
    return cho_solve((factor, True), right)


@precise
def ridge_from_codes(
    codes: Float[Array, "n bits"], targets: Float[Array, "n t"], penalty: ScalarLike
) -> Float[Array, "bits t"]:
    """Returns `ridge(codes, targets, penalty)` for binary `codes`, which `grad` holds fixed.

    Supervised codes are often rank-deficient. The solution is restricted to their row space: in
    the null space, a Cholesky solve would divide rounding error by the small penalty.
    """
    codes = jax.lax.stop_gradient(codes)
    values, vectors = jnp.linalg.eigh(codes.T @ codes)
    in_range = values > 16 * jnp.finfo(values.dtype).eps * values[-1]
    gains = jnp.where(in_range, 1 / (jnp.where(in_range, values, 1) + penalty), 0)
    return (vectors * gains) @ (vectors.T @ (codes.T @ targets))


@precise
def leave_one_out_penalty(
    features: Float[Array, "n d"],
    targets: Float[Array, "n t"],
    gram: Float[Array, "d d"],
    shares: tuple[float, ...] = _RELATIVE_PENALTIES,
) -> Float[Array, ""]:
    """Returns the ridge penalty from `features` to `targets` with minimum leave-one-out error.

    `features` are centred, and `gram` is `features.T @ features`. The candidates are `shares`
    times the mean eigenvalue of `gram`, and `grad` holds the selection fixed. The error is exact,
    and is summed over at most 4096 evenly spaced rows.
    """
    scale = jnp.trace(gram) / len(gram)
    features, targets, gram = jax.lax.stop_gradient((features, targets, gram))
    row_count = len(features)
    scored_indices = np.linspace(0, row_count - 1, min(row_count, _LEAVE_ONE_OUT_ROWS)).astype(int)
    values, vectors = jnp.linalg.eigh(gram)
    rotated = features[scored_indices] @ vectors
    correlation = vectors.T @ (features.T @ targets)
    centred_targets = targets[scored_indices] - targets.mean(0)

    def compute_error(relative_penalty: Array) -> Array:
        gains = 1 / (jnp.maximum(values, 0) + relative_penalty * values.mean())
        # Centring fitted a constant, whose leverage is 1 / row_count.
        leverage = rotated**2 @ gains + 1 / row_count
        residual = centred_targets - rotated @ (gains[:, None] * correlation)
        return jnp.sum((residual / jnp.maximum(1 - leverage, 1e-6)[:, None]) ** 2)

    candidates = jnp.asarray(shares, gram.dtype)
    return scale * candidates[jnp.argmin(jax.lax.map(compute_error, candidates))]
