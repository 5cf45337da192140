"""Scores of the top k of the ranking that breaks ties by database order."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from jhash.evaluation.metric_inputs import MetricInputs, compute_relevance_levels
from jhash.hamming.searcher import create_searcher, search
from jhash.runtime import batching, devices
from jhash.runtime.pytree import is_traced

_BATCH_HITS = {"cpu": 2**22, "accelerator": 2**26}


def score_rankings(inputs: MetricInputs, k: int, score: Callable[[Int[Any, "q k"]], Any]) -> Any:
    """Applies `score` to the relevance levels of the top k, for one batch of queries at a time."""
    batch_size = max(_BATCH_HITS[devices.get_device_kind()] // k, 1)
    relevance_rule = inputs.min_shared, inputs.max_level
    if is_traced(inputs):

        def score_query(query: tuple[Array, Array]) -> Any:
            _, rows = search(query[0][None], inputs.codes, k)
            scores = score(_gather_levels(query[1][None], inputs.labels, rows, *relevance_rule))
            return jax.tree.map(lambda leaf: leaf[0], scores)

        queries = jnp.asarray(inputs.query_codes), jnp.asarray(inputs.query_labels)
        batch_size = max(batch_size * k // len(inputs.codes), 1)
        return jax.lax.map(score_query, queries, batch_size=batch_size)

    searcher, labels, results = create_searcher(inputs.codes), jnp.asarray(inputs.labels), []
    # The batches run in sequence: a search uses the thread pool, and communicates between hosts.
    for batch in batching.split_batches(range(len(inputs.query_codes)), batch_size):
        window = slice(batch.start, batch.stop)
        _, rows = searcher.search_top_k(inputs.query_codes[window], k)
        levels = _gather_levels(inputs.query_labels[window], labels, rows, *relevance_rule)
        results.append(score(np.asarray(levels)))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *results)


@jax.jit(static_argnums=(3, 4))
def _gather_levels(
    query_labels: UInt32[Array, "q words"],
    labels: UInt32[Array, "n words"],
    rows: Int[Array, "q k"],
    min_shared: int,
    max_level: int,
) -> Int[Array, "q k"]:
    hit_labels = [word[rows] for word in labels.T]
    levels = compute_relevance_levels(query_labels.T[..., None], hit_labels, min_shared, max_level)
    return levels.astype(jnp.int32)
