"""Dropout with a random mask that XLA fuses into the surrounding computation."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def apply_dropout(key: Array, values: Float[Array, "..."], rate: Any) -> Float[Array, "..."]:
    """Zeroes each value with probability `rate`, and scales the others by `1 / (1 - rate)`.

    The mask is MurmurHash3's finaliser of each index and the key. On a CPU, `jax.random` takes
    longer to draw a mask than a small network takes to run.
    """
    first_word, second_word = jax.random.key_data(key)[-2:]
    bits = jnp.arange(math.prod(values.shape), dtype=jnp.uint32).reshape(values.shape)
    bits = bits * jnp.uint32(0x9E3779B1) + first_word
    bits = ((bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)) ^ second_word
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    uniform = ((bits ^ (bits >> 16)) >> 8).astype(jnp.int32) * 2.0**-24
    return jnp.where(uniform >= rate, values * (1 / (1 - rate)), 0)
