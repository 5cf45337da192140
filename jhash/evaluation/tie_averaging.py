"""Exact expected values over all orders of tied items, from histograms.

The closed form for average precision is from He, Cakir, Bargal and Sclaroff, CVPR 2018. It is
computed in float64 on the host, and is arranged to stay accurate in float32 inside a trace.
A bucket is the set of items at one distance.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jhash.runtime.pytree import get_array_namespace

# H(x) - log(x + 1/2) - Euler's constant, for the x at which its series is not yet accurate.
_TABLE_SIZE = 64
_HARMONIC_RESIDUALS = (
    np.cumsum(np.r_[0, 1 / np.arange(1, _TABLE_SIZE)])
    - np.log(np.arange(_TABLE_SIZE) + 0.5)
    - np.euler_gamma
)


def compute_hit_distribution(
    histograms: Int[Any, "q distances 2"], k: int
) -> tuple[Float[Any, "q j"], Float[Any, "q j"], Float[Any, "q j"]]:
    """Returns each possible hit count in the top k, its probability and its mean precision sum.

    The count is random only in the bucket that rank k splits, where it is hypergeometric.
    """
    xp = get_array_namespace(histograms)
    sizes, relevant = histograms.sum(2), histograms[..., 1]
    items_before, hits_before = sizes.cumsum(1) - sizes, relevant.cumsum(1) - relevant
    is_complete = items_before + sizes <= k
    is_split = ~is_complete & (items_before <= k)

    def sum_where(mask: Any, values: Any) -> Any:
        return xp.where(mask, values, 0).sum(1, keepdims=True)

    sums = _compute_precision_sum(items_before, hits_before, sizes, relevant)
    items, hits, complete_sum = (sum_where(is_complete, part) for part in (sizes, relevant, sums))
    split_size, split_relevant = sum_where(is_split, sizes), sum_where(is_split, relevant)
    draw_count = xp.minimum(k - items, split_size)
    split_hits, probabilities = _compute_hypergeometric(split_size, split_relevant, draw_count, k)
    split_sums = _compute_precision_sum(items, hits, draw_count, split_hits)
    return hits + split_hits, probabilities, complete_sum + split_sums


def compute_weighted_gain(
    sizes: Int[Any, "q buckets"],
    gains: Float[Any, "q buckets"],
    cumulative_weight: Callable[[Any], Any],
    k: int,
) -> Float[Any, " q"]:
    """Returns the expected sum over the top k of each item's gain times its rank's weight.

    `gains` is each bucket's total. `cumulative_weight(r)` is the total weight of the first r ranks.
    """
    xp = get_array_namespace(sizes)
    ends = sizes.cumsum(1)
    weights = cumulative_weight(xp.minimum(ends, k)) - cumulative_weight(
        xp.minimum(ends - sizes, k)
    )
    return (gains / xp.maximum(sizes, 1) * weights).sum(1)


def _compute_precision_sum(items_before: Any, hits_before: Any, size: Any, hits: Any) -> Any:
    """Returns the expected sum of the precisions at `hits` relevant items among `size` ties."""
    xp = get_array_namespace(hits)
    slope = (hits - 1) / xp.maximum(size - 1, 1) * (size > 1)
    harmonic = (
        xp.log1p(size / (items_before + 0.5))
        + _compute_harmonic_residual(items_before + size)
        - _compute_harmonic_residual(items_before)
    )
    total = slope * size + (hits_before + 1 - slope * (items_before + 1)) * harmonic
    return hits / xp.maximum(size, 1) * total


def _compute_harmonic_residual(count: Any) -> Any:
    xp = get_array_namespace(count)
    inverse = (count + 0.5) ** -2
    series = inverse * (1 / 24 - inverse * (7 / 960 - inverse * 31 / 8064))
    tabulated = xp.asarray(_HARMONIC_RESIDUALS)[xp.minimum(count, _TABLE_SIZE - 1)]
    return xp.where(count < _TABLE_SIZE, tabulated, series)


def _compute_hypergeometric(size: Any, relevant: Any, draw_count: Any, k: int) -> tuple[Any, Any]:
    """Returns the hit counts among `draw_count` of `size` items, and their probabilities."""
    xp = get_array_namespace(size)
    # By Hoeffding's bound, counts beyond `half_width` of the mean have probability below 1e-13.
    max_draws = k if xp is not np else int(draw_count.max())
    half_width = math.ceil(4 * math.sqrt(max_draws)) + 1
    min_hits = xp.maximum(draw_count - (size - relevant), 0)
    max_hits = xp.minimum(draw_count, relevant)
    mean = (draw_count * (relevant / xp.maximum(size, 1))).astype(int)
    hits = xp.maximum(mean - half_width, min_hits) + xp.arange(min(2 * half_width, max_draws) + 1)
    # The ratios P(hits + 1) / P(hits), accumulated as logarithms.
    numerators = (relevant - hits) / (hits + 1) * (draw_count - hits)
    ratios = xp.where(hits < max_hits, numerators / (size - relevant - draw_count + hits + 1), 1)
    log_ratios = xp.log(ratios)
    logs = xp.where(hits <= max_hits, log_ratios.cumsum(1) - log_ratios, -xp.inf)
    weights = xp.exp(logs - logs.max(1, keepdims=True))
    return xp.minimum(hits, max_hits), weights / weights.sum(1, keepdims=True)
