"""Discrete cyclic coordinate descent (Shen, Shen, Liu and Shen, CVPR 2015)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash.ops.bits import sign
from jhash.ops.precision import precise


@precise
def dcc(
    codes: Float[Array, "n bits"],
    decoder: Float[Array, "bits p"],
    pull: Float[Array, "n bits"],
    sweeps: int = 1,
) -> Float[Array, "n bits"]:
    """Returns B in {-1, +1} that decreases `|B decoder|^2 - 2 trace(B' pull)`, from B = `codes`.

    `pull` is the linear term. Each of the `sweeps` sweeps minimises over one bit at a time.
    """
    codes, decoder, pull = (jax.lax.stop_gradient(jnp.asarray(x)) for x in (codes, decoder, pull))
    bits = codes.shape[1]
    coupling = decoder @ decoder.T * (1 - jnp.eye(bits))
    pull_by_bit = pull.T

    def update_bit(iteration: Array, codes_by_bit: Array) -> Array:
        bit = iteration % bits
        return codes_by_bit.at[bit].set(sign(pull_by_bit[bit] - coupling[bit] @ codes_by_bit))

    return jax.lax.fori_loop(0, sweeps * bits, update_bit, codes.T).T
