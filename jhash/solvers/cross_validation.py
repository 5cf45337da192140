"""Retrieval tasks built from training rows, on which `Transfer` selects hyperparameters."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jhash import ops
from jhash.runtime.pytree import Tree

_FOLD_COUNT = 5
_QUERIES_PER_FOLD = 128
_RELEVANT_NEIGHBOURS = 10


class ValidationFold(Tree):
    """A retrieval task within s rows.

    Attributes:
        training_mask: 1 for the rows that a candidate may be fitted to.
        database_mask: 1 for the rows that are ranked.
        query_indices: The rows that are queries.
        relevant: The relevant rows of each query.
        held_out_classes: The classes that a candidate must treat as unseen, if there are labels.
    """

    training_mask: Float[Array, " s"]
    database_mask: Float[Array, " s"]
    query_indices: Int[Array, " q"]
    relevant: Bool[Array, "q s"]
    held_out_classes: Bool[Array, " c"] | None = None

    @ops.precise
    def score_codes(self, codes: Float[Array, "s bits"]) -> Float[Array, ""]:
        """Returns the sum of the queries' average precisions, with ties at their middle rank."""
        bits = codes.shape[1]

        def compute_average_precision(query_index: Array, relevant: Array) -> Array:
            distances = ((bits - codes @ codes[query_index]) / 2).astype(int)
            ranked = self.database_mask * (jnp.arange(len(codes)) != query_index)
            counts = jnp.zeros((bits + 1, 2)).at[distances, relevant.astype(int)].add(ranked)
            items, hits = counts.sum(1), counts[:, 1]
            precision = (hits.cumsum() - (hits - 1) / 2) / (items.cumsum() - (items - 1) / 2)
            return hits @ precision / jnp.maximum(hits.sum(), 1)

        return jax.vmap(compute_average_precision)(self.query_indices, self.relevant).sum()


def build_class_folds(key: Array, labels: Float[Array, "s c"]) -> ValidationFold:
    """Returns stacked folds. Each holds out some classes of `labels`, whose rows are its queries.

    Unlabelled rows are excluded from training and from the database.
    """
    class_key, query_key = jax.random.split(key)
    # Empty classes sort last, so that the others are divided evenly among the folds.
    class_order = jax.random.uniform(class_key, labels.shape[1:])
    class_folds = jnp.argsort(jnp.argsort(class_order - labels.max(0))) % _FOLD_COUNT
    query_priority = jax.random.uniform(query_key, labels.shape[:1])
    labelled = labels.max(1)

    def build_fold(fold_index: Array) -> ValidationFold:
        held_out_classes = class_folds == fold_index
        held_out = labels @ held_out_classes > 0
        _, queries = jax.lax.top_k(held_out + query_priority, min(len(labels), _QUERIES_PER_FOLD))
        relevant = (labels[queries] @ labels.T > 0) & held_out[queries, None]
        return ValidationFold(labelled * ~held_out, labelled, queries, relevant, held_out_classes)

    return jax.vmap(build_fold)(jnp.arange(_FOLD_COUNT))


def build_neighbour_fold(key: Array, rows: Float[Array, "s d"]) -> ValidationFold:
    """Returns a fold in which a query's nearest `rows` are the relevant ones."""
    queries = ops.sample_rows(key, len(rows), _FOLD_COUNT * _QUERIES_PER_FOLD)
    _, nearest = ops.nearest_rows(rows[queries], rows, min(_RELEVANT_NEIGHBOURS + 1, len(rows)))
    relevant = jnp.zeros((len(queries), len(rows)), bool)
    relevant = relevant.at[jnp.arange(len(queries))[:, None], nearest].set(True)
    return ValidationFold(jnp.ones(len(rows)), jnp.ones(len(rows)), queries, relevant)
