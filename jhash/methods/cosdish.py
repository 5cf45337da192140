"""Column-sampling based discrete supervised hashing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.solvers.column_sampling import ColumnSample, ColumnSampling


class COSDISH(ColumnSampling):
    """Binary codes that minimise `|bits S - B B'|^2` on sampled columns of the similarity S.

    Kang, Li and Zhou, AAAI 2016. S is 1 for a shared label, and otherwise minus the ratio of
    similar to dissimilar pairs. A step draws a set O, with complement G, and `alternations` times
    solves for B_O a bit at a time and then sets B_G = sgn(S_GO B_O).

    Departures: each bit of B_O is found by steepest bit flips, where the paper uses balanced
    clustering; O has at least `columns` rows, and an item that is similar to none of them keeps
    its code, so that many classes do not merge; and the hash function's penalty is chosen by
    leave-one-out error.
    """

    columns: int = 256
    iterations: int = 10
    alternations: int = 3

    def update_codes(
        self, columns: ColumnSample, codes: list[Float[Array, "n bits"]]
    ) -> tuple[list[Float[Array, "n bits"]], Float[Array, ""]]:
        dissimilar = columns.labelled_pairs & ~columns.similar
        ratio = columns.similar.sum(dtype=float) / jnp.maximum(dissimilar.sum(dtype=float), 1)
        target = columns.similar - ratio * dissimilar
        is_updated = columns.similar.any(axis=1, keepdims=True).at[columns.indices].set(False)

        def run_alternation(_: Array, codes: Array) -> Array:
            sampled = self._solve_sampled_codes(
                target[columns.indices], target, is_updated * codes, codes[columns.indices]
            )
            scores = target @ sampled
            return (
                jnp.where(is_updated & (scores != 0), ops.sign(scores), codes)
                .at[columns.indices]
                .set(sampled)
            )

        updated = jax.lax.fori_loop(0, self.alternations, run_alternation, codes[0])
        errors = target - updated @ updated[columns.indices].T / self.bits
        return [updated], jnp.mean(columns.labelled_pairs * errors**2)

    def _solve_sampled_codes(
        self,
        sampled_target: Float[Array, "m m"],
        target: Float[Array, "n m"],
        complement_codes: Float[Array, "n bits"],
        sampled: Float[Array, "m bits"],
    ) -> Float[Array, "m bits"]:
        """Returns B_O, each bit fitted to the residual. `complement_codes` is zero outside G."""
        linear_terms, gram = (
            self.bits * complement_codes.T @ target,
            complement_codes.T @ complement_codes,
        )

        def solve_bit(bit: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            residual, sampled = carry
            linear_term = linear_terms[bit] - sampled @ jnp.where(
                jnp.arange(self.bits) < bit, gram[bit], 0
            )
            signs = _flip_bits_greedily(
                residual * (1 - jnp.eye(len(residual))), linear_term, sampled[:, bit]
            )
            return residual - jnp.outer(signs, signs), sampled.at[:, bit].set(signs)

        return jax.lax.fori_loop(0, self.bits, solve_bit, (self.bits * sampled_target, sampled))[1]


def _flip_bits_greedily(
    coupling: Float[Array, "m m"], linear_term: Float[Array, " m"], signs: Float[Array, " m"]
) -> Float[Array, " m"]:
    """Returns a local maximum of `b' coupling b + linear_term' b`, starting from `signs`."""
    # Without a threshold, rounding error could make a bit oscillate indefinitely.
    min_gain = 1e-5 * (jnp.abs(coupling).sum(1) + jnp.abs(linear_term)).max()

    def compute_gains(carry: tuple[Array, Array]) -> Array:
        signs, gradient = carry
        return -signs * gradient

    def flip_best_bit(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (signs, gradient), best = carry, jnp.argmax(compute_gains(carry))
        return signs.at[best].multiply(-1), gradient - 4 * signs[best] * coupling[best]

    start = signs, 2 * coupling @ signs + linear_term
    return jax.lax.while_loop(
        lambda carry: compute_gains(carry).max() > min_gain, flip_best_bit, start
    )[0]
