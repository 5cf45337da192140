"""The signs whose combination of a codebook's rows best approximates a vector."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jhash.ops.precision import precise

_BLOCK_BITS = 16
_CPU_TILE_ROWS = 128  # The state of a tile stays in the L2 cache.
# The first and last values of each parameter of the annealing sweeps. They are rounded from a
# search on Gaussian vectors with five spectra, at 0.3 to 2 bits for each dimension.
_LOG_GAINS = (0.1, 1.9)
_REACTIONS = (-0.45, -0.2)
_MOMENTA = (0.35, 0.0)
_GAIN_EXPONENT = 0.2
_GREEDY_GAIN = 1e3


def build_schedule(
    gram: Float[Array, "bits bits"], sweep_count: int
) -> Float[Array, "sweeps 3 bits"]:
    """Returns the gain, reaction and momentum of each bit in each sweep of `search_signs`.

    The gain is an inverse temperature. It is higher for long codewords, whose signs thus settle
    first. The last sweep is greedy.
    """
    diagonal = jnp.maximum(jnp.diag(gram), jnp.finfo(gram.dtype).tiny)
    relative_gains = jnp.clip(diagonal / jnp.median(diagonal), 1 / 3, 8) ** _GAIN_EXPONENT
    log_gains, reactions, momenta = (
        np.linspace(*ends, sweep_count - 1) for ends in (_LOG_GAINS, _REACTIONS, _MOMENTA)
    )
    annealing = np.stack([np.exp(log_gains), reactions, momenta], axis=1)
    sweeps = jnp.asarray(np.vstack([annealing, [_GREEDY_GAIN, 0, 0]]), gram.dtype)
    return sweeps[..., None] * jnp.ones((3, len(gram)), gram.dtype).at[0].set(relative_gains)


@precise
def search_signs(
    products: Float[Array, "bits n"],
    gram: Float[Array, "bits bits"],
    schedule: Float[Array, "sweeps 3 bits"],
) -> Float[Array, "bits n"]:
    """Minimises `|vector - signs @ codebook|^2` over the signs, by mean-field annealing.

    The signs are relaxed to [-1, 1] and start at 0. A sweep updates them one at a time, from the
    field `f`, the least-squares value of the sign given the others:

        value = gain * (f + reaction * sign) + momentum * value
        sign = clip(value, -1, 1)

    The negative reaction cancels a sign's influence on its own field through the other signs, as
    the Onsager term of approximate message passing does.

    Args:
        products: `codebook @ vector`, one column for each vector.
        gram: `codebook @ codebook.T`.
        schedule: From `build_schedule`.

    Returns:
        The last fields, whose signs are the result. Their derivative holds the other signs fixed.
    """
    bit_count, vector_count = products.shape
    block_count = -(-bit_count // _BLOCK_BITS)
    block_bits = -(-bit_count // block_count)

    def split_blocks(array: Array) -> Array:
        padding = [(0, block_count * block_bits - bit_count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(block_count, block_bits, *array.shape[1:])

    diagonal = jnp.diag(gram)
    scales = 1 / jnp.where(diagonal > 0, diagonal, 1)[:, None]
    targets = products * scales
    couplings = split_blocks(split_blocks((gram - jnp.diag(diagonal)) * scales).transpose(2, 0, 1))
    couplings = jax.lax.stop_gradient(couplings.transpose(2, 3, 0, 1))
    fixed_targets = split_blocks(jax.lax.stop_gradient(targets))

    def run_sweep(state: tuple[Array, Array], parameters: Array) -> tuple[tuple, None]:
        parameters = split_blocks(parameters.T)

        # One matrix product gives a block's fields. Its bits then add their changes in turn.
        def update_block(block: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            signs, values = state
            fields = fixed_targets[block] - (
                couplings[block].reshape(block_bits, -1) @ signs.reshape(-1, vector_count)
            )
            local_couplings, old_signs = couplings[block, :, block], signs[block]

            def update_bit(bit: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                changes, values = state
                gain, reaction, momentum = parameters[block, bit]
                field = fields[bit] - sum(
                    local_couplings[bit, other] * changes[other] for other in range(block_bits)
                )
                value = gain * (field + reaction * old_signs[bit]) + momentum * values[bit]
                values = values.at[bit].set(value)
                return changes.at[bit].set(jnp.clip(values[bit], -1, 1) - old_signs[bit]), values

            initial_state = jnp.zeros_like(fields), values[block]
            _, new_values = jax.lax.fori_loop(0, block_bits, update_bit, initial_state)
            signs = signs.at[block].set(jnp.clip(new_values, -1, 1))
            return signs, values.at[block].set(new_values)

        return jax.lax.fori_loop(0, block_count, update_block, state), None

    zeros, schedule = jnp.zeros_like(fixed_targets), jax.lax.stop_gradient(schedule)
    (_, values), _ = jax.lax.scan(run_sweep, (zeros, zeros), schedule)
    fields = values.reshape(-1, vector_count)[:bit_count] / schedule[-1, 0, :, None]
    return fields + (targets - jax.lax.stop_gradient(targets))


def map_tiles(
    function: Callable[[Array], Array], rows: Float[Array, "n d"]
) -> Float[Array, "n bits"]:
    """Returns `function(rows)`, computed in small tiles on a CPU and at once elsewhere."""

    def run_tiles(rows: Array) -> Array:
        padded = jnp.pad(rows, ((0, -len(rows) % _CPU_TILE_ROWS), (0, 0)))
        tiles = jax.lax.map(function, padded.reshape(-1, _CPU_TILE_ROWS, rows.shape[1]))
        return tiles.reshape(len(padded), -1)[: len(rows)]

    if len(rows) <= _CPU_TILE_ROWS:
        return function(rows)
    return jax.lax.platform_dependent(rows, cpu=run_tiles, default=function)
