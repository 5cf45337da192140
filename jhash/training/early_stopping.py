"""Scoring held-out training rows after each epoch, and keeping the best epoch's hash functions."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jhash import layers, ops
from jhash.runtime.pytree import Tree
from jhash.training.method import TrainingSet
from jhash.training.row_selection import draw_fixed_rows

# The score's cost is linear in the held-out rows, because it searches at most this many of them.
_MAX_DATABASE_ROWS = 2048
_QUERY_BATCH_SIZE = 256
_NEIGHBOUR_COUNT = 10


class ValidationHistory(Tree):
    """The validation mAP of each epoch so far, and the hash functions of the best epoch."""

    scores: Float[Array, " epochs"]
    best_epoch: Int[Array, ""]  # Counts from 1; 0 before the first epoch.
    best_hashers: dict[str, layers.Hasher]

    def record_epoch(self, epoch: Array, score: Array, hashers: dict[str, layers.Hasher]) -> Self:
        """Returns the history after epoch `epoch`, from 1. Of equal scores, the later is best."""
        is_best = score >= self.scores.max()
        return type(self)(
            self.scores.at[epoch - 1].set(score),
            jnp.where(is_best, epoch, self.best_epoch),
            jax.tree.map(lambda new, old: jnp.where(is_best, new, old), hashers, self.best_hashers),
        )


def compute_validation_map(
    hashers: dict[str, layers.Hasher], validation: TrainingSet
) -> Float[Array, ""]:
    """Returns the mAP of the held-out rows against each other, averaged over the directions.

    With labels, items that share one are relevant. Without, an item's other views are or, if it
    has one view, its 10 nearest neighbours by the cosine of the centred inputs.
    """
    codes = [
        ops.sign(layers.apply_layers_in_batches(hashers[view], rows))
        for view, rows in validation.views.items()
    ]
    database = draw_fixed_rows(validation.rows, _MAX_DATABASE_ROWS)
    labels = None if validation.labels is None else validation.labels.astype(float)
    inputs = layers.Flatten()(next(iter(validation.views.values())))
    directions = ops.unit_length(inputs - inputs.mean(0))
    neighbour_count = min(_NEIGHBOUR_COUNT, math.ceil(len(database) / 4))

    def score_query(row: Array) -> tuple[Array, Array]:
        is_candidate = (database != row) | (len(codes) > 1)
        if labels is not None:
            is_relevant = (labels[database] @ labels[row] > 0) & is_candidate
        elif len(codes) > 1:
            is_relevant = database == row
        else:
            cosines = jnp.where(is_candidate, directions[database] @ directions[row], -2)
            is_relevant = cosines >= jax.lax.top_k(cosines, neighbour_count)[0][-1]
        scores = [
            _compute_average_precision(query[row], target[database], is_candidate, is_relevant)
            for query in codes
            for target in codes
            if query is not target or len(codes) == 1
        ]
        return jnp.stack(scores).mean(), is_relevant.any()

    scores, is_scored = jax.lax.map(
        score_query, jnp.arange(validation.rows), batch_size=_QUERY_BATCH_SIZE
    )
    return scores.sum() / jnp.maximum(is_scored.sum(), 1)


def _compute_average_precision(
    query: Float[Array, " bits"],
    codes: Float[Array, "n bits"],
    is_candidate: Any,
    is_relevant: Bool[Array, " n"],
) -> Float[Array, ""]:
    """Tied items all take the precision at the end of their tie, so their order is immaterial."""
    distances = ((len(query) - codes @ query) / 2).astype(int)
    counts, hits = (
        jnp.zeros(len(query) + 1).at[distances].add(mask.astype(float))
        for mask in (is_candidate, is_relevant)
    )
    precisions = hits.cumsum() / jnp.maximum(counts.cumsum(), 1)
    return jnp.sum(hits * precisions) / jnp.maximum(hits.sum(), 1)
