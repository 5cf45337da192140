"""A check of the codes of some training rows, which warns if they are useless."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jhash.errors import JhashWarning
from jhash.training.method import TrainingSet

_PAIR_COUNT = 256
_MIN_PAIR_COUNT = 32
# Random codes score 0.5, and this is three standard errors above it.
_MIN_PAIR_ACCURACY = 0.55
_TRAINING_DIRECTORY = str(Path(__file__).parent)


@dataclasses.dataclass(frozen=True)
class SanitySample:
    """Pairs of related inputs: two views of an item or, with one view, two items of a class.

    Attributes:
        rows: The training rows to encode. Their number depends only on the inputs' shapes, so new
            data causes no compilation.
        pair_count: With one view, item `i` pairs with item `pair_count + i` of `rows`.
        labels: The labels of `rows`.
    """

    rows: Int[np.ndarray, " m"]
    pair_count: int = 0
    labels: Bool[np.ndarray, "m c"] | None = None


def choose_sanity_sample(inputs: TrainingSet) -> SanitySample:
    """Returns the rows of `inputs` whose codes `warn_if_codes_degenerate` checks."""
    rows, pair_count = _sample_evenly(np.arange(inputs.rows)), 0
    if inputs.labels is None:
        return SanitySample(rows)
    labels = np.asarray(inputs.labels)
    if len(inputs.views) == 1:
        pairs = _sample_same_class_pairs(labels)
        pair_count = pairs.shape[1] if pairs.shape[1] >= _MIN_PAIR_COUNT else 0
        rows = np.resize(pairs if pair_count else rows, 2 * len(rows))
    return SanitySample(rows, pair_count, labels[rows])


def warn_if_codes_degenerate(
    method_name: str, sample: SanitySample, features: dict[str, Any], projections: dict[str, Any]
) -> None:
    """Warns if all codes are equal, or if related items are no nearer than unrelated items.

    Args:
        method_name: For the message.
        sample: The result of `choose_sanity_sample`.
        features: The rows `sample.rows` of each view. A NaN row is a missing view.
        projections: Their projections, `[m, bits]`.
    """
    signs = {view: np.where(values > 0, 1, -1) for view, values in projections.items()}
    present = {
        view: ~np.isnan(rows.reshape(len(rows), -1)[:, 0]) for view, rows in features.items()
    }
    for view in signs:
        codes = signs[view][present[view]]
        if len(codes) > 1 and (codes == codes[0]).all():
            return _emit_warning(
                f"the {view} codes collapsed: a sample of training items has one code"
            )
    first_view, *other_views = signs
    for view in other_views or [first_view]:
        if other_views:
            queries = positives = np.flatnonzero(present[first_view] & present[view])
        else:
            queries, positives = np.arange(2 * sample.pair_count).reshape(2, -1)
        is_negative = ~np.eye(len(queries), dtype=bool)
        if sample.labels is not None:
            labels = sample.labels.astype(np.float32)
            is_negative &= labels[queries] @ labels[positives].T == 0
            is_negative &= labels[queries].any(1, keepdims=True)
        if len(queries) < _MIN_PAIR_COUNT or not is_negative.any():
            continue
        comparisons = _compare_pair_distances(signs[first_view][queries], signs[view][positives])
        if (accuracy := comparisons[is_negative].mean()) < _MIN_PAIR_ACCURACY:
            return _emit_warning(
                f"{method_name} ranks related training items first only {accuracy:.0%} of the time"
            )


def _sample_evenly(indices: Int[np.ndarray, " n"]) -> Int[np.ndarray, " m"]:
    return indices[np.linspace(0, len(indices) - 1, min(len(indices), _PAIR_COUNT)).astype(int)]


def _sample_same_class_pairs(labels: Bool[np.ndarray, "n c"]) -> Int[np.ndarray, "2 pairs"]:
    """Returns pairs of rows that have the same rarest label."""
    rows, classes = np.nonzero(labels)
    rarest_first = np.lexsort((classes, np.bincount(classes)[classes], rows))
    rows, first_indices = np.unique(rows[rarest_first], return_index=True)
    classes = classes[rarest_first[first_indices]]
    order = np.argsort(classes, kind="stable")
    offsets = _sample_evenly(np.flatnonzero(np.diff(classes[order]) == 0))
    return rows[order[np.stack([offsets, offsets + 1])]]


def _compare_pair_distances(
    queries: Int[np.ndarray, "m bits"], positives: Int[np.ndarray, "m bits"]
) -> Float[np.ndarray, "m m"]:
    """Returns 1 where query i is nearer to positive i than to positive j, and 0.5 for a tie."""
    products = queries.astype(np.float32) @ positives.astype(np.float32).T
    return (np.sign(np.diag(products)[:, None] - products) + 1) / 2


def _emit_warning(symptom: str) -> None:
    warnings.warn(
        f"{symptom}, so retrieval will be near chance; try the default settings, better features "
        "or another method",
        JhashWarning,
        skip_file_prefixes=(_TRAINING_DIRECTORY,),
    )
