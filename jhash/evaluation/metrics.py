"""Retrieval metrics over labels.

A query with no relevant item scores 0 and stays in the mean. Results are float64 NumPy values, or
JAX arrays inside `jit` and `vmap`.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Float, UInt8

from jhash.data import label_matrix
from jhash.errors import check_choice, check_count
from jhash.evaluation import full_ranking, tie_averaging
from jhash.evaluation.histograms import compute_histograms
from jhash.evaluation.metric_inputs import MetricInputs, build_metric_inputs
from jhash.evaluation.top_k_ranking import score_rankings
from jhash.runtime.pytree import get_array_namespace

Ties = Literal["expected", "index"]
Denominator = Literal["hits", "capped", "relevant"]


class RadiusCurve(NamedTuple):
    """Means over the queries at each Hamming radius from 0, inclusive."""

    precision: Float[Any, " radii"]
    recall: Float[Any, " radii"]
    empty: Float[Any, " radii"]  # The fraction of queries that retrieve nothing and score 0.


def mean_average_precision(
    query_codes: UInt8[Any, "q bytes"],
    codes: UInt8[Any, "n bytes"],
    query_labels: Any,
    labels: Any,
    k: int | None = None,
    ties: Ties = "expected",
    *,
    denominator: Denominator = "hits",
    min_shared: int = 1,
) -> Float[Any, ""]:
    """Returns mAP: the mean over queries of the summed precision at each hit, over a denominator.

    Args:
        query_codes: Packed codes, [queries, bytes].
        codes: The packed database, [items, bytes].
        query_labels: The queries' class ids, class names or multi-hot rows.
        labels: The same for the database.
        k: The number of ranks that count. None is the full ranking.
        ties: "expected" averages over all orders of tied items, and "index" keeps database order.
        denominator: The number of "hits" in the top k, as in the hashing papers; the number of
            "relevant" items; or that number "capped" at k. Over the full ranking they are equal.
        min_shared: The number of labels that a relevant item shares with the query.

    >>> codes = np.array([[0b000], [0b001], [0b011]], np.uint8)
    >>> print(f"{mean_average_precision(codes[:1], codes, ['cat'], ['cat', 'dog', 'cat']):.4f}")
    0.8333
    """
    check_choice("denominator", denominator, get_args(Denominator))
    inputs = build_metric_inputs(query_codes, codes, query_labels, labels, min_shared)
    k = _validate_k(inputs, k, ties)
    counts = compute_histograms(inputs) if ties == "expected" or denominator != "hits" else None
    if ties == "expected":
        hits, probabilities, sums = tie_averaging.compute_hit_distribution(counts, k)
    elif full_ranking.supports_inputs(inputs, k):
        (hits, sums), probabilities = full_ranking.compute_hits_and_precision_sums(inputs, k), 1
    else:
        (hits, sums), probabilities = score_rankings(inputs, k, _compute_hits_and_precision_sum), 1
    xp = get_array_namespace(sums)
    if denominator != "hits":
        relevant = counts[..., 1].sum(1, keepdims=True)  # type: ignore[index]
        hits = xp.minimum(relevant, k) if denominator == "capped" else relevant
    return (probabilities * sums / xp.maximum(hits, 1)).sum(1).mean()


def precision_at_k(
    query_codes: UInt8[Any, "q bytes"],
    codes: UInt8[Any, "n bytes"],
    query_labels: Any,
    labels: Any,
    k: int | Sequence[int] | None = None,
    ties: Ties = "expected",
    *,
    min_shared: int = 1,
) -> Float[Any, "*ks"]:
    """Returns the mean fraction of the top k that is relevant, in the shape of `k`.

    Args:
        query_codes: Packed codes, [queries, bytes].
        codes: The packed database, [items, bytes].
        query_labels: The queries' class ids, class names or multi-hot rows.
        labels: The same for the database.
        k: The number of ranks that count, or a sequence of such. None is the full ranking.
        ties: "expected" averages over all orders of tied items, and "index" keeps database order.
        min_shared: The number of labels that a relevant item shares with the query.
    """
    inputs = build_metric_inputs(query_codes, codes, query_labels, labels, min_shared)
    ks = _validate_ks(inputs, k, ties)
    return (_count_hits(inputs, ks, ties).mean(0) / ks).reshape(np.shape(k))[()]  # type: ignore[arg-type]


def recall_at_k(
    query_codes: UInt8[Any, "q bytes"],
    codes: UInt8[Any, "n bytes"],
    query_labels: Any,
    labels: Any,
    k: int | Sequence[int] | None = None,
    ties: Ties = "expected",
    *,
    min_shared: int = 1,
) -> Float[Any, "*ks"]:
    """Returns the mean fraction of the relevant items that is in the top k, in the shape of `k`.

    Args:
        query_codes: Packed codes, [queries, bytes].
        codes: The packed database, [items, bytes].
        query_labels: The queries' class ids, class names or multi-hot rows.
        labels: The same for the database.
        k: The number of ranks that count, or a sequence of such. None is the full ranking.
        ties: "expected" averages over all orders of tied items, and "index" keeps database order.
        min_shared: The number of labels that a relevant item shares with the query.
    """
    inputs = build_metric_inputs(query_codes, codes, query_labels, labels, min_shared)
    ks, counts = _validate_ks(inputs, k, ties), compute_histograms(inputs)
    hits = _count_hits(inputs, ks, ties, counts)
    relevant = counts[..., 1].sum(1, keepdims=True)
    return (hits / get_array_namespace(hits).maximum(relevant, 1)).mean(0).reshape(np.shape(k))[()]  # type: ignore[arg-type]


def precision_recall_curve(
    query_codes: UInt8[Any, "q bytes"],
    codes: UInt8[Any, "n bytes"],
    query_labels: Any,
    labels: Any,
    *,
    min_shared: int = 1,
) -> RadiusCurve:
    """Returns the precision and recall of the items within each radius from 0 to `8 * bytes`.

    Args:
        query_codes: Packed codes, [queries, bytes].
        codes: The packed database, [items, bytes].
        query_labels: The queries' class ids, class names or multi-hot rows.
        labels: The same for the database.
        min_shared: The number of labels that a relevant item shares with the query.
    """
    counts = compute_histograms(
        build_metric_inputs(query_codes, codes, query_labels, labels, min_shared)
    )
    xp = get_array_namespace(counts)
    retrieved, hits = counts.sum(2).cumsum(1), counts[..., 1].cumsum(1)
    return RadiusCurve(
        (hits / xp.maximum(retrieved, 1)).mean(0),
        (hits / xp.maximum(hits[:, -1:], 1)).mean(0),
        (retrieved == 0).mean(0),
    )


def radius_precision(
    query_codes: UInt8[Any, "q bytes"],
    codes: UInt8[Any, "n bytes"],
    query_labels: Any,
    labels: Any,
    radius: int = 2,
    *,
    min_shared: int = 1,
) -> RadiusCurve:
    """Returns one point of `precision_recall_curve`, as the scalars `precision, recall, empty`.

    Args:
        query_codes: Packed codes, [queries, bytes].
        codes: The packed database, [items, bytes].
        query_labels: The queries' class ids, class names or multi-hot rows.
        labels: The same for the database.
        radius: The largest Hamming distance of a retrieved item.
        min_shared: The number of labels that a relevant item shares with the query.
    """
    radius = check_count("radius", radius, minimum=0)
    curve = precision_recall_curve(query_codes, codes, query_labels, labels, min_shared=min_shared)
    return RadiusCurve(*(part[min(radius, len(part) - 1)] for part in curve))


def ndcg(
    query_codes: UInt8[Any, "q bytes"],
    codes: UInt8[Any, "n bytes"],
    query_labels: Any,
    labels: Any,
    k: int | None = None,
    ties: Ties = "expected",
    *,
    min_shared: int = 1,
) -> Float[Any, ""]:
    """Returns NDCG, with the gain `2^shared labels - 1` and the discount `log2(1 + rank)`.

    Args:
        query_codes: Packed codes, [queries, bytes].
        codes: The packed database, [items, bytes].
        query_labels: The queries' class ids, class names or multi-hot rows.
        labels: The same for the database.
        k: The number of ranks that count. None is the full ranking.
        ties: "expected" averages over all orders of tied items, and "index" keeps database order.
        min_shared: The number of labels that a relevant item shares with the query.
    """
    inputs = build_metric_inputs(query_codes, codes, query_labels, labels, min_shared, graded=True)
    k = _validate_k(inputs, k, ties)
    counts = compute_histograms(inputs)
    xp = get_array_namespace(counts)
    gains = xp.asarray(2.0 ** np.minimum(np.arange(inputs.max_level + 1), 64) - 1)
    discounts = 1 / np.log2(np.arange(k) + 2)
    cumulative = xp.asarray(np.r_[0, discounts.cumsum()]).__getitem__
    by_level = counts.sum(1)[:, ::-1]
    ideal = tie_averaging.compute_weighted_gain(by_level, by_level * gains[::-1], cumulative, k)
    if ties == "expected":
        actual = tie_averaging.compute_weighted_gain(
            counts.sum(2), (counts * gains).sum(2), cumulative, k
        )
    else:
        actual = score_rankings(inputs, k, lambda levels: (gains[levels] * discounts).sum(1))
    return (actual / xp.where(ideal > 0, ideal, 1)).mean()


def related_labels(
    query_labels: Any, class_hops: Float[Any, "c c"], most_hops: int = 5
) -> np.ndarray:
    """Returns [queries, c] labels for ZSH's related-class scores, to pass as `query_labels`.

    Args:
        query_labels: The queries' class ids or multi-hot rows.
        class_hops: The path length between each pair of classes in a taxonomy, [c, c].
        most_hops: Other classes within this path length of a query's class become its labels.
    """
    (query_matrix,) = label_matrix(query_labels, classes=len(class_hops))
    is_related = (np.asarray(class_hops) >= 0) & (np.asarray(class_hops) <= most_hops)
    return (query_matrix @ is_related) & ~query_matrix


def _validate_k(inputs: MetricInputs, k: int | None, ties: Ties) -> int:
    check_choice("tie rule", ties, get_args(Ties))
    return len(inputs.codes) if k is None else min(check_count("k", k), len(inputs.codes))


def _validate_ks(inputs: MetricInputs, k: Any, ties: Ties) -> np.ndarray:
    return np.array([_validate_k(inputs, one, ties) for one in np.ravel(k)])


def _count_hits(
    inputs: MetricInputs, ks: np.ndarray, ties: Ties, counts: Any = None
) -> Float[Any, "q ks"]:
    if ties == "index":
        max_k = int(ks.max())
        return score_rankings(inputs, max_k, lambda levels: levels.cumsum(1)[:, ks - 1])
    counts = compute_histograms(inputs) if counts is None else counts
    sizes = counts.sum(2)
    hits = [
        tie_averaging.compute_weighted_gain(sizes, counts[..., 1], lambda ranks: ranks, k)
        for k in ks
    ]
    return get_array_namespace(counts).stack(hits, axis=1)


def _compute_hits_and_precision_sum(levels: Any) -> tuple[Any, Any]:
    hits = levels.cumsum(1)
    sums = (hits * levels / np.arange(1, levels.shape[1] + 1)).sum(1, keepdims=True)
    return hits[:, -1:].copy(), sums
