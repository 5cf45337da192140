"""The symmetric Sylvester equation `left X + X right = constant`.

Both solvers differentiate the equation and not the eigendecomposition. The derivative is then
another Sylvester solve, which stays finite at the repeated eigenvalues of every label graph.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from jhash.ops.precision import precise


@precise
def solve_sylvester(
    left: Float[Array, "n n"], right: Float[Array, "r r"], constant: Float[Array, "n r"]
) -> Float[Array, "n r"]:
    """Solves `left X + X right = constant` for symmetric `left` and `right`, in O(n^3 + r^3).

    `left` and `-right` must have no common eigenvalue. That holds for a Laplacian and a positive
    definite matrix.
    """
    left, right = (left + left.T) / 2, (right + right.T) / 2
    left_values, left_vectors = jnp.linalg.eigh(jax.lax.stop_gradient(left))
    right_values, right_vectors = jnp.linalg.eigh(jax.lax.stop_gradient(right))

    def solve_system(_: object, constant: Array) -> Array:
        rotated = left_vectors.T @ constant @ right_vectors
        return left_vectors @ (rotated / (left_values[:, None] + right_values)) @ right_vectors.T

    return jax.lax.custom_linear_solve(
        lambda x: left @ x + x @ right, constant, solve_system, symmetric=True
    )


@precise
def label_laplacian(labels: Float[Array, "n c"], x: Float[Array, "n r"]) -> Float[Array, "n r"]:
    """Returns `L x` for the Laplacian L of `labels @ labels.T`, without forming L."""
    return (labels @ labels.sum(0))[:, None] * x - labels @ (labels.T @ x)


@precise
def solve_label_sylvester(
    labels: Float[Array, "n c"],
    weight: ScalarLike,
    right: Float[Array, "r r"],
    constant: Float[Array, "n r"],
) -> Float[Array, "n r"]:
    """Solves `weight L X + X right = constant` exactly, in time and memory linear in n.

    L is the Laplacian of `labels @ labels.T` for non-negative `labels`, and `right` is positive
    definite. In the eigenbasis of `right`, each column's matrix is a diagonal minus rank c, which
    the Woodbury identity inverts through a c x c system.
    """
    right = (right + right.T) / 2
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(right))
    scaled_labels = jax.lax.stop_gradient(labels * jnp.sqrt(weight))
    class_sizes = scaled_labels.sum(0)
    inverse_diagonals = 1 / ((scaled_labels @ class_sizes)[:, None] + values)
    # The c x c matrix is I - G' D^-1 G, whose diagonal cancels when the graph term dominates.
    # Its product with `class_sizes` sums positive terms, and gives that diagonal accurately.
    row_sums = jnp.where(class_sizes > 0, (inverse_diagonals * values).T @ scaled_labels, 1)
    class_sizes = jnp.where(class_sizes > 0, class_sizes, 1)

    def solve_column(column: tuple[Array, Array, Array]) -> Array:
        inverse_diagonal, row_sum, projected = column
        overlap = (
            (scaled_labels.T * inverse_diagonal) @ scaled_labels * (1 - jnp.eye(len(class_sizes)))
        )
        system = jnp.diag((row_sum + overlap @ class_sizes) / class_sizes) - overlap
        return jnp.linalg.solve(system, projected)

    def solve_system(_: object, constant: Array) -> Array:
        diagonal_solution = constant @ vectors * inverse_diagonals
        projected = diagonal_solution.T @ scaled_labels
        correction = jax.lax.cond(
            jnp.count_nonzero(scaled_labels, axis=1).max() <= 1,
            # Single-label data gives diagonal systems, whose cost is linear in c.
            lambda: projected * class_sizes / row_sums,
            lambda: jax.lax.map(solve_column, (inverse_diagonals.T, row_sums, projected)),
        )
        return (diagonal_solution + scaled_labels @ correction.T * inverse_diagonals) @ vectors.T

    return jax.lax.custom_linear_solve(
        lambda x: weight * label_laplacian(labels, x) + x @ right,
        constant,
        solve_system,
        symmetric=True,
    )
