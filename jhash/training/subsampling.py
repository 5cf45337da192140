"""Row subsampling for methods whose cost is quadratic or worse in the row count."""

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from jhash import ops
from jhash.training.method import TrainingSet


def draw_sample(
    key: Array, data: TrainingSet, sample_size: int
) -> tuple[TrainingSet, Int[Array, " sample"], dict[str, Array]]:
    """Returns at most `sample_size` rows of `data`, their indices, and diagnostics.

    The diagnostics hold `training_rows` if any row was omitted, and are empty otherwise.
    """
    indices = ops.sample_rows(key, data.rows, sample_size)
    diagnostics = {"training_rows": jnp.asarray(sample_size)} if sample_size < data.rows else {}
    return data.select_rows(indices), indices, diagnostics


def sample_masked_rows(key: Array, mask: Shaped[Array, " n"], sample_size: int) -> Int[Array, " s"]:
    """Returns `min(sample_size, n)` distinct row indices, preferring rows where `mask` is nonzero.

    If `mask` has no zero, the result equals that of `ops.sample_rows`.
    """
    indices = ops.sample_rows(key, len(mask), sample_size)
    if len(indices) == len(mask):
        return indices
    ranks = jnp.arange(len(indices))
    # Shrinks the gaps between the indices until they span only the masked rows.
    gap_scale = jnp.maximum(jnp.count_nonzero(mask) - len(indices), 0) / (len(mask) - len(indices))
    offsets = jnp.round((indices - ranks) * gap_scale).astype(int)
    return jnp.argsort(mask == 0, stable=True)[ranks + offsets]
