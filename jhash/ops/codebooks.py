"""Initial codebooks for additive codes, from the rate-distortion theory of Gaussian vectors."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# The distortion that a stage achieves, as a multiple of the theoretical minimum.
_EXCESS_DISTORTION = 1.35


def compute_water_level(variances: Float[Array, " p"], bit_count: int) -> Float[Array, ""]:
    """Returns the D for which `sum(max(log2(variances / D), 0)) / 2` is `bit_count`.

    This is reverse water-filling: an optimal code leaves the error `min(variance, D)` in each
    component. `variances` are positive and in descending order.
    """
    log_sums = jnp.cumsum(jnp.log(variances)) - 2 * math.log(2) * bit_count
    return jnp.exp(jnp.max(log_sums / jnp.arange(1, len(variances) + 1)))


def build_staged_codebook(
    key: Array, variances: Float[Array, " p"], bit_count: int, stage_fractions: tuple[float, ...]
) -> Float[Array, "bits p"]:
    """Returns a codebook for uncorrelated components with these positive `variances`.

    Each stage codes the error of the previous ones, with at most one bit for each component. Its
    codewords are a random rotation of the axes, scaled by water-filling. `stage_fractions` are
    the fractions of the bits in the first stages; the last stage has the others.
    """

    def build_stage(variances: Array, key: Array, size: int) -> tuple[Array, Array]:
        largest, components = jax.lax.top_k(variances, size)
        level = compute_water_level(largest, size)
        codewords = jax.random.orthogonal(key, size) * jnp.sqrt(jnp.maximum(largest - level, 0))
        errors = jnp.minimum(largest, _EXCESS_DISTORTION * level)
        stage = jnp.zeros((size, len(variances))).at[:, components].set(codewords)
        return variances.at[components].set(errors), stage

    stages, remaining_bits = [], bit_count
    for number, fraction in enumerate((*stage_fractions, 1)):
        size = min(max(int(fraction * bit_count), 1), remaining_bits, len(variances))
        if not size:
            break
        # With more bits than components, the last stage is repeated.
        count = -(-remaining_bits // size) if fraction == 1 else 1
        keys = jax.random.split(jax.random.fold_in(key, number), count)
        variances, codewords = jax.lax.scan(
            functools.partial(build_stage, size=size), variances, keys
        )
        stages.append(codewords.reshape(count * size, -1))
        remaining_bits -= size
    return jnp.concatenate(stages)[:bit_count]
