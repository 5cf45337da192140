"""Conversion between real values, signs and packed codes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, UInt8

from jhash.errors import InputError
from jhash.runtime.pytree import is_traced


def sign(values: Float[Array, "..."]) -> Float[Array, "..."]:
    """Returns +1 where `values` > 0 and -1 elsewhere. NaN propagates, to expose failures."""
    values = jax.lax.stop_gradient(values)
    return jnp.where(values > 0, 1, jnp.where(values <= 0, -1, values))


def straight_through_sign(values: Float[Array, "..."]) -> Float[Array, "..."]:
    """Returns `sign(values)` with an identity Jacobian (Bengio, Leonard and Courville, 2013)."""
    return sign(values) + (values - jax.lax.stop_gradient(values))


def relaxed_sign(values: Float[Array, "... bits"], sharpness: float) -> Float[Array, "... bits"]:
    """Returns the tanh of each row of `values`, rescaled to a root mean square near `sharpness`.

    The normalisation prevents gradient descent from shrinking or saturating a row.
    """
    root_mean_square = jnp.sqrt(jnp.mean(values**2, axis=-1, keepdims=True) + 0.01)
    return jnp.tanh(sharpness * values / root_mean_square)


def pack(projections: Float[ArrayLike, "... bits"]) -> UInt8[Array, "... bytes"]:
    """Returns `np.packbits(projections > 0, axis=-1)`: high bit first, zero-padded."""
    projections = jnp.asarray(projections)
    if not is_traced(projections) and jnp.isnan(projections).any():
        raise InputError("projections contains NaN, which has no sign; check the features")
    return jnp.packbits(projections > 0, axis=-1)


def unpack(codes: UInt8[ArrayLike, "... bytes"], bits: int) -> Float[Array, "... bits"]:
    """Returns the first `bits` bits of the packed `codes` as -1 and +1."""
    return 2.0 * jnp.unpackbits(jnp.asarray(codes), axis=-1, count=bits) - 1.0
