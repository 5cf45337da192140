"""Queries, a database and their labels, validated and packed for scoring."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, UInt8, UInt32

from jhash import limits
from jhash.data import label_matrix
from jhash.errors import InputError, check_count
from jhash.hamming import bit_ops
from jhash.runtime.pytree import get_array_namespace


class MetricInputs(NamedTuple):
    """Labels are packed like codes, so that an AND and a popcount count the shared labels.

    Relevance levels run from 0 (irrelevant) to `max_level`, which is 1 except for NDCG.
    """

    query_codes: UInt8[Any, "q bytes"]
    codes: UInt8[Any, "n bytes"]
    query_labels: UInt32[Any, "q label_words"]
    labels: UInt32[Any, "n label_words"]
    min_shared: int
    max_level: int


def build_metric_inputs(
    query_codes: Any,
    codes: Any,
    query_labels: Any,
    labels: Any,
    min_shared: int,
    graded: bool = False,
) -> MetricInputs:
    """Validates a metric's arguments. With `graded`, each shared label adds a relevance level."""
    codes = bit_ops.validate_codes(codes, "database codes")
    query_codes = bit_ops.validate_codes(query_codes, "query codes", codes.shape[1])
    query_labels, labels = _build_label_matrices(query_labels, labels)
    for name, code_count, label_count in (
        ("query", len(query_codes), len(query_labels)),
        ("database", len(codes), len(labels)),
    ):
        if code_count != label_count or not 0 < code_count <= limits.MAX_ROWS:
            raise InputError(
                f"there are {code_count} {name} codes and {label_count} rows of labels; "
                f"give one of each for every item, for 1 to {limits.MAX_ROWS} items"
            )
    max_level = 1
    if graded:
        is_tracer = isinstance(query_labels, jax.core.Tracer)
        max_level = labels.shape[1] if is_tracer else max(int(query_labels.sum(1).max()), 1)
    query_words, words = (
        bit_ops.convert_to_words(get_array_namespace(matrix).packbits(matrix, axis=1))
        for matrix in (query_labels, labels)
    )
    min_shared = check_count("min_shared", min_shared)
    return MetricInputs(query_codes, codes, query_words, words, min_shared, max_level)


def compute_relevance_levels(
    query_labels: bit_ops.Words, labels: bit_ops.Words, min_shared: int, max_level: int
) -> UInt32[Array, "..."]:
    """Returns the number of shared labels up to `max_level`, or 0 if it is below `min_shared`."""
    shared = [query & item for query, item in zip(query_labels, labels, strict=True)]
    if min_shared == max_level == 1:
        return (functools.reduce(jnp.bitwise_or, shared) != 0).astype(jnp.uint32)
    shared_count = bit_ops.count_bits(shared)
    return jnp.where(shared_count >= min_shared, jnp.minimum(shared_count, max_level), 0)


def _build_label_matrices(
    query_labels: Any, labels: Any
) -> tuple[Bool[Any, "q c"], Bool[Any, "n c"]]:
    if query_labels is None or labels is None:
        name = "query_labels" if query_labels is None else "labels"
        raise InputError(f"{name} is None; scoring needs labels for the queries and the database")
    if not any(isinstance(argument, jax.core.Tracer) for argument in (query_labels, labels)):
        query_labels, labels = label_matrix(query_labels, labels)
        return query_labels, labels
    query_labels, labels = jnp.asarray(query_labels), jnp.asarray(labels)
    query_classes, classes = (int(np.prod(part.shape[1:])) for part in (query_labels, labels))
    if query_classes != classes:
        raise InputError(
            f"query_labels has shape {query_labels.shape} and labels {labels.shape}; inside a JAX "
            "transformation, pass class ids for both or matrices of one width"
        )
    if classes > 1:
        return query_labels > 0, labels > 0
    # The number of classes is not static, but only the classes of the queries matter.
    query_ids, ids = query_labels.ravel(), labels.ravel()
    columns, all_ids = jnp.sort(query_ids), jnp.concatenate([query_ids, ids])
    is_first = jnp.arange(len(columns)) == jnp.searchsorted(columns, columns)
    # As in `label_matrix`, -1 means no label, unless the ids are the two classes -1 and +1.
    are_signs = (jnp.abs(all_ids) == 1).all() & (all_ids == 1).any()
    is_class = is_first & ((columns >= 0) | are_signs)
    return (query_ids[:, None] == columns) & is_class, ids[:, None] == columns
