"""Average precision of a long ranking with index ties, without a search.

On a CPU, the histograms give the first rank of each distance, and one pass over the database gives
every item its rank. XLA compiles such a loop of small steps to scalar code. On an accelerator, each
item's distance, index and relevance form a 32-bit key, and the keys are sorted.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from jhash.evaluation.histograms import compute_histograms
from jhash.evaluation.metric_inputs import MetricInputs, compute_relevance_levels
from jhash.hamming import bit_ops
from jhash.runtime import batching, devices, hosts
from jhash.runtime.pytree import is_traced

_BATCH_PAIRS = {"cpu": 2**23, "accelerator": 2**26}
# The words of the codes, and the words of the labels.
type PackedItems = tuple[UInt32[Array, "words n"], UInt32[Array, "label_words n"]]

_get_element = functools.partial(
    jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False
)
_set_element = functools.partial(
    jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False
)


def supports_inputs(inputs: MetricInputs, k: int) -> bool:
    """Returns True if keys and float32 counts are exact, and a top-k search would be slower."""
    row_count, byte_count = inputs.codes.shape
    keys_fit = row_count.bit_length() + (8 * byte_count).bit_length() < 32
    is_faster = 2**14 <= row_count <= 16 * k
    return keys_fit and row_count < 2**24 and is_faster and not is_traced(inputs)


def compute_hits_and_precision_sums(
    inputs: MetricInputs, k: int
) -> tuple[Float[np.ndarray, "q 1"], Float[np.ndarray, "q 1"]]:
    """Returns each query's number of hits in the top k, and the sum of the precisions at them.

    A ranking cannot be split by database rows, so hosts and devices split the queries.
    """
    kind, local_rows = devices.get_device_kind(), hosts.get_row_partition(len(inputs.query_codes))
    items = bit_ops.convert_to_words(inputs.codes).T, inputs.labels.T
    replicas = devices.replicate_to_devices(items, len(local_rows))
    queries: tuple = bit_ops.convert_to_words(inputs.query_codes), inputs.query_labels
    if kind == "cpu":
        counts = compute_histograms(inputs)
        counts_before = (counts.cumsum(1) - counts).astype(np.float32).reshape(len(counts), -1)
        queries = (*queries, counts_before)
    score_queries = _score_by_counting if kind == "cpu" else _score_by_sorting

    def score_batch(batch: batching.Batch) -> Array:
        padded = tuple(map(batch.read_rows, queries))
        return score_queries(padded, replicas[batch.number % len(replicas)], k, inputs.min_shared)

    max_size = max(_BATCH_PAIRS[kind] // len(inputs.codes), 1)
    batch_size = batching.choose_batch_size(len(local_rows), max_size)
    local_scores = batching.map_batches(score_batch, local_rows, batch_size)
    scores = np.concatenate(hosts.gather_arrays(local_scores), dtype=np.float64)
    return scores[:, :1], scores[:, 1:]


@functools.partial(jax.jit, static_argnames=("k", "min_shared"))
def _score_by_counting(
    queries: tuple, items: PackedItems, k: int, min_shared: int
) -> Float[Array, "q 2"]:
    def score_query(query: tuple[Array, Array, Float[Array, " bins"]]) -> Array:
        is_relevant = compute_relevance_levels(query[1], items[1], min_shared, max_level=1)
        bins = (2 * bit_ops.compute_distances(query[0], items[0]) + is_relevant).astype(jnp.uint16)

        def rank_item(row: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            # Bin 2 d counts the misses ranked so far at distances up to d, and 2 d + 1 the hits.
            counts, precisions = carry
            item_bin = _get_element(bins, row)
            counts = _set_element(counts, _get_element(counts, item_bin) + 1, item_bin)
            hits = _get_element(counts, item_bin | 1)
            rank = hits + _get_element(counts, item_bin & 0xFFFE)
            # The sign records whether the rank is within k, with no branch to mispredict.
            return counts, _set_element(precisions, jnp.copysign(hits / rank, k - rank), row)

        initial = query[2], jnp.zeros(len(bins), jnp.float32)
        _, precisions = jax.lax.fori_loop(0, len(bins), rank_item, initial)
        precisions = (bins & 1) * jnp.maximum(precisions, 0)
        return jnp.stack([jnp.ceil(precisions).sum(), precisions.sum()])

    return jax.lax.map(score_query, queries)


@functools.partial(jax.jit, static_argnames=("k", "min_shared"))
def _score_by_sorting(
    queries: tuple, items: PackedItems, k: int, min_shared: int
) -> Float[Array, "q 2"]:
    row_count = items[0].shape[1]
    distances = bit_ops.compute_distances(queries[0].T[..., None], items[0][:, None])
    keys = (distances << row_count.bit_length() | jnp.arange(row_count, dtype=jnp.uint32)) << 1
    keys |= compute_relevance_levels(queries[1].T[..., None], items[1][:, None], min_shared, 1)
    is_relevant = jnp.sort(keys, axis=1, stable=False)[:, :k] & 1
    hits = is_relevant.cumsum(1)
    return jnp.stack([hits[:, -1], (is_relevant * hits / jnp.arange(1, k + 1)).sum(1)], axis=1)
