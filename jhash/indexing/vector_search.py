"""Search with float queries: a Hamming shortlist, then rescoring from the bits.

A query becomes one real weight for each bit. The signs of the weights are the code that selects
the shortlist, and the products of the weights with the shortlist's signs give the scores.
"""

import bisect
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jhash import ops
from jhash.errors import InputError, check_choice, check_count
from jhash.hamming.asymmetric import compute_sign_products
from jhash.hamming.searcher import RowFilter, Searcher
from jhash.layers import AdditiveDecoder
from jhash.model import Model, project
from jhash.ops import scale_codes
from jhash.runtime import batching
from jhash.runtime.conversion import convert_to_float, make_non_finite_error, validate_features

Metric = Literal["cosine", "inner_product", "euclidean"]

_SHORTLISTS = (500, 1000, 3000)
_BITS_PER_DIMENSION_LIMITS = (4, 8)
# Stored vectors rank this many items for each result, unless the caller sets the shortlist.
_FINALISTS_PER_RESULT = 5
_MAX_BATCH_QUERIES = 64
_MAX_BATCH_VALUES = 2**22


def search_vectors(
    model: Model,
    searcher: Searcher,
    codes: UInt8[np.ndarray, "n bytes"],
    query_vectors: Float[Any, "q ..."],
    k: int,
    *,
    metric: Metric = "cosine",
    shortlist: int | None = None,
    view: str | None = None,
    row_mask: RowFilter = None,
    read_vectors: Callable[[Int[np.ndarray, " m"]], Float[Any, "m d"]] | None = None,
) -> tuple[Float[np.ndarray, "q k"], Int[np.ndarray, "q k"]]:
    """Returns the scores and row indices of each query's k best items, best first.

    For an `Additive` model, the scores estimate the metric between the query and the items'
    original vectors. For any other model, they are the metric between the query's projection and
    the -1/+1 values of the codes. Ties go to the lower row index.

    Args:
        model: The model that encoded the items.
        searcher: The Hamming searcher of `codes`.
        codes: The packed codes of the items.
        query_vectors: Features of `view`, one row for each query.
        k: The number of results. There are fewer if `row_mask` allows fewer items.
        metric: Cosines and inner products descend; Euclidean distances ascend.
        shortlist: The number of items that the Hamming search selects; at least `k`.
        view: The view of the queries.
        row_mask: The items to search.
        read_vectors: Returns the items' vectors at row indices. The scores are then exact.
    """
    check_choice("metric", metric, get_args(Metric))
    k, view = check_count("k", k), model.resolve_view(view)
    vectors = _validate_queries(model, query_vectors, view)
    decoder = next(
        (layer for layer in model.decoders.get(view, ()) if isinstance(layer, AdditiveDecoder)),
        None,
    )
    if shortlist is None:
        shortlist, finalist_count = (
            _choose_shortlist(decoder, k),
            _FINALISTS_PER_RESULT * max(k, 10),
        )
    else:
        finalist_count = shortlist = check_count("shortlist", shortlist, k)
    if decoder is None:
        queries = np.asarray(project(model, vectors, view))
        query_codes = np.packbits(queries > 0, axis=1)
    else:
        queries = vectors = np.asarray(convert_to_float(vectors))
        query_codes = _map_queries(
            lambda batch: _encode_queries(decoder, batch.read_rows(queries), model.bits, metric),
            len(queries),
            model.bits,
        )
    candidates = np.sort(searcher.search_top_k(query_codes, shortlist, row_mask).rows, axis=1)
    candidate_count = candidates.shape[1]
    k = min(k, candidate_count)
    if not k or not len(queries):
        return np.zeros((len(queries), k), np.float32), np.zeros((len(queries), k), np.int64)
    # Padding the candidates and k bounds the compilations when filters vary the row count.
    padded_count = min(batching.choose_batch_size(candidate_count, shortlist, 4), shortlist)
    candidates = np.pad(candidates, ((0, 0), (0, padded_count - candidate_count)), mode="edge")

    def rescore_batch(batch: batching.Batch) -> tuple[np.ndarray, np.ndarray]:
        rows = candidates[batch.start : batch.stop]
        items = batching.pad_rows(codes.take(rows, axis=0), batch.size)
        costs, scores = jax.device_get(
            _score_codes(decoder, batch.read_rows(queries), items, model.bits, metric)
        )
        costs = costs[: batch.row_count, :candidate_count]
        if read_vectors is not None:
            best = np.sort(_select_lowest(costs, finalist_count), axis=1)
            rows = np.take_along_axis(rows, best, axis=1)
            items = np.asarray(read_vectors(rows.ravel())).reshape(*rows.shape, -1)
            scores = _score_vectors(vectors[batch.start : batch.stop], items, metric)
            costs = scores if metric == "euclidean" else -scores
        best = _select_lowest(costs, k)
        return np.take_along_axis(scores[: len(best)], best, 1), np.take_along_axis(rows, best, 1)

    values_per_query = padded_count * codes.shape[1]
    if read_vectors is not None:
        values_per_query += min(finalist_count, padded_count) * vectors[0].size
    return _map_queries(rescore_batch, len(queries), values_per_query)


def _choose_shortlist(decoder: AdditiveDecoder | None, k: int) -> int:
    """Returns a length that grows with the bits for each effective dimension.

    Where a dimension has many bits, most of them refine it and add noise to the Hamming distance.
    """
    bits_per_dimension = 0.0
    if decoder is not None:
        bits_per_dimension = len(decoder.codebook) / max(float(decoder.effective_rank), 1)
    length = _SHORTLISTS[bisect.bisect(_BITS_PER_DIMENSION_LIMITS, bits_per_dimension)]
    return max(length, (length // 100 + 5) * k)


def _validate_queries(model: Model, query_vectors: Any, view: str) -> np.ndarray:
    vectors = validate_features(query_vectors, "query_vectors")
    if vectors.shape[1:] != (shape := dict(model.shapes)[view]):
        raise InputError(
            f"query_vectors has shape {vectors.shape}, but the model's {view} items have shape "
            f"{shape}; pass one row for each query, from the same encoder as the items"
        )
    vectors = vectors.toarray() if hasattr(vectors, "toarray") else np.asarray(vectors[:])
    if not (is_finite := np.isfinite(convert_to_float(vectors))).all():
        raise make_non_finite_error(int(np.argwhere(~is_finite)[0, 0]), view)
    return vectors


def _map_queries(
    function: Callable[[batching.Batch], Any], query_count: int, values_per_query: int
) -> Any:
    max_size = min(max(_MAX_BATCH_VALUES // values_per_query, 1), _MAX_BATCH_QUERIES)
    batch_size = batching.choose_batch_size(query_count, max_size)
    return batching.map_batches(function, range(query_count), batch_size)


def _select_lowest(costs: Float[np.ndarray, "q m"], k: int) -> Int[np.ndarray, "q k"]:
    """Returns the columns of each row's k lowest float32 costs, ordered by cost and then column."""
    # Integers with the order of the floats in the high half make every key distinct.
    patterns = (costs.astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)
    keys = np.where(patterns < 0, patterns ^ 0x7FFFFFFF, patterns) << 32 | np.arange(costs.shape[1])
    return np.sort(keys, axis=1)[:, :k] & 0xFFFFFFFF


@jax.jit(static_argnames=("bits", "metric"))
@ops.precise
def _encode_queries(
    decoder: AdditiveDecoder, queries: Float[Array, "q d"], bits: int, metric: Metric
) -> UInt8[Array, "q bytes"]:
    """Returns the codes that best predict the signs of each query's best items.

    They are the signs of the score's whitened gradient, and then the bits of the largest scale.
    """
    directions, mean = ops.unit_length(queries), decoder.mean_direction
    # A query of another modality has little of the items' mean, so only its own part is removed.
    mean_fractions = jnp.clip(directions @ mean / (mean @ mean + 1e-30), 0, 1)
    offsets = directions - mean_fractions[:, None] * mean
    weights = jnp.median(decoder.scale_levels[:, 0]) * offsets @ decoder.codebook.T
    if metric != "cosine":
        # A neighbour's signs agree with those of the weights about half as much as is possible.
        cosines = directions @ mean + jnp.abs(weights).sum(1) / 2
        norm_slopes = jnp.clip(cosines, 0, 1)
        if metric == "euclidean":
            norms = jnp.maximum(jnp.linalg.norm(queries, axis=1), 1e-30)
            norm_slopes -= jnp.minimum(jnp.exp(decoder.mean_log_norm) / norms, 1e3)
        weights += norm_slopes[:, None] * decoder.log_norm_weights
    weights = weights @ decoder.query_whitening
    return ops.pack(jnp.pad(weights, ((0, 0), (0, bits - weights.shape[1])), constant_values=1))


@jax.jit(static_argnames=("bits", "metric"))
@ops.precise
def _score_codes(
    decoder: AdditiveDecoder | None,
    queries: Float[Array, "q d"],
    codes: UInt8[Array, "q m bytes"],
    bits: int,
    metric: Metric,
) -> tuple[Float[Array, "q m"], Float[Array, "q m"]]:
    """Returns costs that order the items, best first, and the items' scores."""
    directions, query_norms = ops.unit_length(queries), jnp.linalg.norm(queries, axis=1)[:, None]
    if decoder is None:
        mean_cosines, item_norms = jnp.zeros(()), jnp.asarray(bits**0.5)
        offsets = compute_sign_products(directions, codes) / item_norms
    else:
        mean_cosines = (directions @ decoder.mean_direction)[:, None]
        # The scale has at most 8 bits, and ends in the last byte.
        first_byte = len(decoder.codebook) // 8
        last_signs = ops.unpack(codes[..., first_byte:], bits - 8 * first_byte)
        scale_signs = last_signs[..., len(decoder.codebook) % 8 :]
        levels = scale_codes.convert_signs_to_indices(scale_signs)
        scales, mean_factors = (column[levels] for column in decoder.scale_levels.T)
        offsets = scales * compute_sign_products(directions @ decoder.codebook.T, codes)
        offsets += mean_factors * mean_cosines
        log_norms = compute_sign_products(decoder.log_norm_weights[None], codes)
        item_norms = jnp.exp(decoder.mean_log_norm + log_norms)
    # The costs omit or cancel `mean_cosines` before they add the offsets, which may be far smaller.
    if metric == "cosine":
        return -offsets, jnp.clip(mean_cosines + offsets, -1, 1)
    if metric == "inner_product":
        scores = query_norms * item_norms * (mean_cosines + offsets)
        return -scores, scores
    costs = (query_norms - item_norms) ** 2 + 2 * query_norms * item_norms * (
        (1 - mean_cosines) - offsets
    )
    return costs, jnp.sqrt(jnp.maximum(costs, 0))


def _score_vectors(
    queries: Float[np.ndarray, "q d"], vectors: Float[np.ndarray, "q m d"], metric: Metric
) -> Float[np.ndarray, "q m"]:
    queries = queries.reshape(len(queries), 1, -1).astype(np.float32)
    vectors = vectors.astype(np.float32)
    if metric == "euclidean":
        vectors -= queries
        return np.sqrt(np.vecdot(vectors, vectors))
    products = np.vecdot(vectors, queries)
    if metric == "inner_product":
        return products
    norms = np.sqrt(np.vecdot(vectors, vectors)) * np.sqrt(np.vecdot(queries, queries))
    return products / np.where(norms > 0, norms, 1)
