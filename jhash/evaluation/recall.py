"""Metrics without labels: whether known answers are among the nearest codes."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jhash import ops
from jhash.errors import InputError, check_choice, check_count
from jhash.evaluation.histograms import compute_histograms
from jhash.evaluation.metric_inputs import build_metric_inputs
from jhash.evaluation.metrics import Ties
from jhash.hamming.searcher import search
from jhash.hamming.top_k import merge_top_k
from jhash.runtime import batching, devices
from jhash.runtime.conversion import make_non_finite_error, validate_features
from jhash.runtime.pytree import get_array_namespace

Metric = Literal["cosine", "euclidean", "inner_product"]
_MAX_BATCH_SIZE = 2**13


def recall_of(
    query_codes: UInt8[Any, "q bytes"],
    codes: UInt8[Any, "n bytes"],
    answers: Int[Any, "q *m"],
    k: int = 10,
    ties: Ties = "expected",
    *,
    any_answer: bool = False,
) -> Float[Any, ""]:
    """Returns the fraction of `answers` that are in their query's top k.

    Args:
        query_codes: Packed codes, [queries, bytes].
        codes: The packed database, [items, bytes].
        answers: Row indices in `codes`, [queries] or [queries, m], such as each query's paired
            item or its `float_neighbours`.
        k: The number of ranks that count.
        ties: "expected" averages over all orders of tied items, and "index" keeps database order.
        any_answer: Returns the fraction of queries with at least one answer in the top k instead.
            Pad a short row of `answers` by repeating an answer.
    """
    check_choice("tie rule", ties, get_args(Ties))
    query_labels, labels = (np.ones((len(part), 2), bool) for part in (query_codes, codes))
    inputs = build_metric_inputs(query_codes, codes, query_labels, labels, min_shared=1)
    rows = _validate_answers(answers, len(query_codes), len(codes))
    if ties == "index":
        _, top_rows = search(query_codes, codes, k)
        xp = get_array_namespace(top_rows)
        is_found = xp.stack([(top_rows == column[:, None]).any(1) for column in rows.T], axis=1)
        return (is_found.any(1) if any_answer else is_found).mean()
    histograms = compute_histograms(inputs).sum(2)
    xp = get_array_namespace(histograms)
    distances = xp.bitwise_count(inputs.query_codes[:, None] ^ inputs.codes[rows]).sum(2, dtype=int)
    # For each answer: the number of items at its distance, and how many of those are in the top k.
    sizes = xp.take_along_axis(histograms, distances, axis=1)
    ends = xp.take_along_axis(histograms.cumsum(1), distances, axis=1)
    included = xp.clip(check_count("k", k) - ends + sizes, 0, sizes)
    if not any_answer:
        return (included / sizes).mean()
    # A query misses if each of its distinct nearest answers is drawn among the excluded ties.
    is_nearest = distances == distances.min(1, keepdims=True)
    is_drawn = is_nearest & (np.diff(rows, axis=1, prepend=-1) != 0)
    remaining = sizes - (is_drawn.cumsum(1) - 1)
    miss_probabilities = xp.maximum(remaining - included, 0) / xp.maximum(remaining, 1)
    return 1 - xp.where(is_drawn, miss_probabilities, 1).prod(1).mean()


def float_neighbours(
    queries: Float[Any, "q d"],
    features: Float[Any, "n d"],
    k: int = 10,
    *,
    metric: Metric = "cosine",
) -> Int[np.ndarray, "q k"]:
    """Returns the row indices of each query's k nearest `features`, nearest first.

    Args:
        queries: Float vectors, [queries, d].
        features: The database, [items, d]. It is read in batches, so it may be memory-mapped.
        k: The number of neighbours. If there are fewer items, all are returned.
        metric: "cosine", "euclidean" or "inner_product".
    """
    check_choice("metric", metric, get_args(Metric))
    queries = validate_features(queries, "the queries")
    features = validate_features(features, "the features")
    if len(features.shape) != 2 or queries.shape[1:] != features.shape[1:]:
        raise InputError(
            f"queries has shape {queries.shape} and features {features.shape}; "
            "pass matrices with the same number of columns"
        )
    row_count = features.shape[0]
    k = min(check_count("k", k), row_count)
    # A common offset in the rows would hide their differences in float32, so it is subtracted in
    # float64. Cosines have the order of the Euclidean distances between unit rows.
    query_rows = _read_rows(queries, 0, queries.shape[0], metric, "query")
    offset = _read_rows(features, 0, _MAX_BATCH_SIZE, metric, "database").sum(0)
    offset /= max(min(row_count, _MAX_BATCH_SIZE), 1)
    query_offset = offset if metric != "inner_product" else 0
    centred_queries = jnp.asarray(query_rows - query_offset, jnp.float32)

    def search_batch(batch: batching.Batch) -> tuple[np.ndarray, np.ndarray]:
        uncentred = _read_rows(features, batch.start, batch.stop, metric, "database")
        rows = uncentred - offset
        biases = np.sum(rows**2, axis=1) / 2 * (metric != "inner_product")
        if metric == "cosine":  # A zero row has the cosine 0, as an orthogonal unit row has.
            biases += ~uncentred.any(axis=1) / 2
        biases = np.r_[biases, np.full(batch.size - len(rows), np.inf)].astype(np.float32)
        rows = batching.pad_rows(rows.astype(np.float32), batch.size)
        scores, indices = jax.device_get(_find_nearest(centred_queries, rows, biases, k))
        return -scores, indices + np.int64(batch.start)

    nearest = np.zeros((len(query_rows), 0)), np.zeros((len(query_rows), 0), np.int64)
    batch_size = max(batching.choose_batch_size(row_count, _MAX_BATCH_SIZE), k)
    for _, result in batching.iterate_batches(search_batch, range(row_count), batch_size):
        nearest = merge_top_k([nearest, result], k)
    return nearest[1]


def _validate_answers(answers: Any, query_count: int, row_count: int) -> Int[np.ndarray, "q m"]:
    """Returns `answers` as a matrix with sorted rows."""
    rows = np.asarray(answers)
    if rows.dtype.kind not in "iuf" or rows.shape[:1] != (query_count,) or not rows.size:
        raise InputError(
            f"answers is {rows.dtype} of shape {rows.shape}; pass row indices for each of the "
            f"{query_count} queries"
        )
    if (invalid := rows[(rows < 0) | (rows >= row_count) | (rows % 1 != 0)]).size:
        raise InputError(f"answers has {invalid[0]}; pass row indices from 0 to {row_count - 1}")
    return np.sort(rows.reshape(query_count, -1).astype(int), axis=1)


def _read_rows(
    source: Any, start: int, stop: int, metric: Metric, name: str
) -> Float[np.ndarray, "m d"]:
    rows = source[start:stop]
    rows = np.asarray(rows.toarray() if hasattr(rows, "toarray") else rows, np.float64)
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    if not np.isfinite(norms).all():
        raise make_non_finite_error(start + int(np.isfinite(norms).argmin()), name)
    return rows / np.where(norms == 0, 1, norms) if metric == "cosine" else rows


@ops.precise
def _find_nearest_rows(
    queries: Float[Array, "q d"], rows: Float[Array, "n d"], biases: Float[Array, " n"], k: int
) -> tuple[Float[Array, "q k"], Int[Array, "q k"]]:
    def search_query(query: Array) -> Any:
        return jax.lax.top_k(rows @ query - biases, k)

    return jax.lax.map(search_query, queries, batch_size=1024)


_find_nearest = devices.jit_outermost(_find_nearest_rows, static_argnums=3)
