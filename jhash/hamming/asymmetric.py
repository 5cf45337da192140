"""Products of real-valued weights with the -1/+1 values of packed codes."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from jhash import ops

# Column v holds the signs of the byte v, high bit first.
_BYTE_SIGNS = 2.0 * np.unpackbits(np.arange(256, dtype=np.uint8)[None], axis=0) - 1


@ops.precise
def compute_sign_products(
    weights: Float[Array, "#q weights"], codes: UInt8[Array, "q m bytes"]
) -> Float[Array, "q m"]:
    """Returns `weights[i] @ unpack(codes[i, j])`, by one table lookup for each byte.

    A single row of `weights` applies to all of `codes`. Bits past the last weight are ignored.
    """
    byte_count = codes.shape[2]
    padded = jnp.pad(weights, ((0, 0), (0, 8 * byte_count - weights.shape[1])))
    tables = (padded.reshape(-1, 8) @ _BYTE_SIGNS.astype(weights.dtype)).ravel()
    offsets = 256 * jnp.arange(len(weights) * byte_count, dtype=jnp.uint32)
    indices = offsets.reshape(len(weights), 1, byte_count) + codes
    return tables.at[indices].get(mode="promise_in_bounds").sum(2)
