"""ADMM updates for the constraint `X = X P Q' + E`, shared by RDMFH and RMVH.

Q is orthogonal, E has an L1 penalty `sparsity`, Z is the multiplier, and mu is ADMM's penalty.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from jhash import ops
from jhash.runtime.pytree import Tree


class Reconstruction(Tree):
    """The variables of one view's constraint.

    The updates of E and Z split one matrix at the threshold t = sparsity / mu: E is its part beyond
    t, and Z is mu times its part within t. Storing that matrix instead of both halves the memory.
    """

    decoder: Float[Array, "d bits"]  # Q
    residual: Float[Array, "n d"]  # X - X P Q' + Z / mu

    def split_residual(
        self, sparsity: ScalarLike, previous_mu: ScalarLike
    ) -> tuple[Float[Array, "n d"], Float[Array, "n d"]]:
        """Returns E and Z, given the mu with which `residual` was computed."""
        bound = jnp.divide(sparsity, previous_mu)
        clipped = jnp.clip(self.residual, -bound, bound)
        return self.residual - clipped, clipped * previous_mu


class ReconstructionStep(Tree):
    """One ADMM iteration for one view, split so that callers can batch their products with X."""

    x: Float[Array, "n d"]
    decoder: Float[Array, "d bits"]
    scaled_multiplier: Float[Array, "n d"]  # Z / mu
    target: Float[Array, "n d"]  # X - E + Z / mu
    mu: Float[Array, ""]

    def compute_regression_targets(
        self, beta: ScalarLike, codes: Float[Array, "n bits"]
    ) -> Float[Array, "n bits"]:
        """Returns T, where `(X'X + e I) P (beta I + mu Q'Q) = X'T` is the equation for P."""
        return beta * codes + self.mu * (self.target @ self.decoder)

    def solve_weights(
        self, beta: ScalarLike, factor: Float[Array, "d d"], correlation: Float[Array, "d bits"]
    ) -> Float[Array, "d bits"]:
        """Returns P, given the Cholesky `factor` of `X'X + e I` and `correlation = X'T`."""
        weights = ops.ridge_solve(factor, correlation)
        if len(self.decoder) >= self.decoder.shape[1]:  # Q'Q is the identity.
            return weights / (beta + self.mu)
        # Q'Q is a projector, so its range and its null space are scaled separately.
        in_range = (weights @ self.decoder.T) @ self.decoder
        null_gain = 1 / jnp.maximum(beta, 1e-5 * self.mu)
        return in_range / (beta + self.mu) + null_gain * (weights - in_range)

    def update_reconstruction(self, projections: Float[Array, "n bits"]) -> Reconstruction:
        """Returns the next Q, E and Z, given `projections = X P`."""
        decoder = ops.procrustes(self.target, projections)
        return Reconstruction(decoder, self.x - projections @ decoder.T + self.scaled_multiplier)


def init_reconstruction(key: Array, x: Float[Array, "n d"], bits: int) -> Reconstruction:
    """Returns a random Q for `x` and `bits`, with E and Z zero."""
    return Reconstruction(ops.random_orthogonal(key, x.shape[1], bits), jnp.zeros_like(x))


def build_reconstruction_step(
    x: Float[Array, "n d"],
    reconstruction: Reconstruction,
    sparsity: ScalarLike,
    mu: Float[Array, ""],
    rho: ScalarLike,
) -> ReconstructionStep:
    """Returns the iteration at penalty `mu`, which is `rho` times the previous iteration's."""
    error, multiplier = reconstruction.split_residual(sparsity, mu / rho)
    scaled_multiplier = multiplier * (1 / mu)  # XLA fuses a product, but materialises a quotient.
    target = x - error + scaled_multiplier
    return ReconstructionStep(x, reconstruction.decoder, scaled_multiplier, target, mu)
