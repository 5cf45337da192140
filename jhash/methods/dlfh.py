"""Discrete latent factor hashing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.solvers.column_sampling import ColumnSample, ColumnSampling

# For shorter codes the paper's bound is so loose that few bits flip, and below 3 bits none can.
_MIN_BITS_FOR_BOUND = 16


class DLFH(ColumnSampling):
    """Binary U (image) and V (text) whose inner products are the log-odds of a shared label.

    Jiang and Li, IEEE TIP 2019. With s = scale / bits and A_ij = sigmoid(s u_i . v_j) over m
    sampled columns J, each bit k in turn maximises a quadratic bound on the likelihood:

        U[:, k] = sgn(s (S - A) V[J, k] + m s^2 / 4 U[:, k])

    and then V likewise. Image queries search the learned V, and text queries U. Departures: below
    16 bits each bit maximises the likelihood itself, on at least `columns` columns; if under 10%
    of the pairs are similar, dissimilar pairs are down-weighted, or U and V would become
    anticorrelated; and the hash functions' penalties are chosen by leave-one-out error.
    """

    scale: float = 8.0  # lambda
    iterations: int = 30

    views = 2

    def update_codes(
        self, columns: ColumnSample, codes: list[Float[Array, "n bits"]]
    ) -> tuple[list[Float[Array, "n bits"]], Float[Array, ""]]:
        image, text = codes
        image = self._sweep_bits(columns, image, text[columns.indices])
        text = self._sweep_bits(columns, text, image[columns.indices])
        logits = self.scale / self.bits * image @ text[columns.indices].T
        return [image, text], columns.compute_log_loss(logits)

    def _sweep_bits(
        self, columns: ColumnSample, codes: Float[Array, "n bits"], others: Float[Array, "m bits"]
    ) -> Float[Array, "n bits"]:
        scale = self.scale / self.bits
        weights = jnp.where(
            columns.similar, 1, columns.labelled_pairs * columns.similar_pair_scale**2
        )
        curvature = scale / 4 * weights.sum(axis=1)

        def update_bit(products: Array, bit: tuple[Array, Array]) -> tuple[Array, Array]:
            old_bit, other_bit = bit
            partial_products = products - jnp.outer(old_bit, other_bit)
            if self.bits >= _MIN_BITS_FOR_BOUND:
                expected, proximal_term = jax.nn.sigmoid(scale * products), curvature * old_bit
            else:
                high, low = (
                    jax.nn.softplus(scale * (partial_products + bit_value)) for bit_value in (1, -1)
                )
                expected, proximal_term = (high - low) / (2 * scale), jnp.zeros_like(old_bit)
            new_bit = ops.sign(
                jnp.sum(weights * (columns.similar - expected) * other_bit, 1) + proximal_term
            )
            return partial_products + jnp.outer(new_bit, other_bit), new_bit

        return jax.lax.scan(update_bit, codes @ others.T, (codes.T, others.T))[1].T
