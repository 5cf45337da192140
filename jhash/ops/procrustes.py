"""The nearest orthogonal matrix, and orthogonal Procrustes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash.ops.precision import precise


@precise
def procrustes(source: Float[Array, "n a"], target: Float[Array, "n b"]) -> Float[Array, "a b"]:
    """Returns the orthogonal R that minimises `|source R - target|`: `polar(source' target)`."""
    return polar(source.T @ target)


@jax.custom_jvp
@precise
def polar(matrix: Float[Array, "a b"]) -> Float[Array, "a b"]:
    """Returns `U V'` from the thin SVD of `matrix`: orthonormal columns if a >= b, else rows.

    For a rank-deficient matrix, the result and its derivative are unique only on its range.
    """
    left, _, right = jnp.linalg.svd(matrix, full_matrices=False)
    return left @ right


@polar.defjvp
@precise
def _polar_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The SVD's own derivative divides by differences of singular values. This divides by sums.
    (matrix,), (tangent,) = primals, tangents
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    tolerance = max(matrix.shape) * jnp.finfo(values.dtype).eps * values[0]

    def invert_safely(divisor: Array) -> Array:
        return jnp.where(divisor > tolerance, 1 / jnp.where(divisor > tolerance, divisor, 1), 0)

    rotated_tangent = left.T @ tangent @ right.T
    skew = (rotated_tangent - rotated_tangent.T) * invert_safely(values[:, None] + values)
    derivative = left @ skew @ right
    if matrix.shape[0] > matrix.shape[1]:
        derivative += (tangent @ right.T - left @ rotated_tangent) * invert_safely(values) @ right
    elif matrix.shape[0] < matrix.shape[1]:
        derivative += left * invert_safely(values) @ (left.T @ tangent - rotated_tangent @ right)
    return left @ right, derivative


def random_orthogonal(key: Array, rows: int, columns: int) -> Float[Array, "rows columns"]:
    """Returns a uniformly random `rows` x `columns` matrix with orthonormal columns or rows."""
    return polar(jax.random.normal(key, (rows, columns)))
