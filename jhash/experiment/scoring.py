"""Computes score records from a model or from codes."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jhash.data import Dataset, Split
from jhash.data.dataset import Indices
from jhash.errors import InputError, JhashWarning
from jhash.evaluation import metrics
from jhash.experiment.config import ExperimentConfig
from jhash.experiment.directions import encode_directions
from jhash.experiment.recall_scoring import Score, score_direction_recall
from jhash.model import Model
from jhash.progress import Progress

# The query codes, the database codes, the query labels and the database labels.
Ranking = tuple[Any, Any, Any, Any]
_METRIC_ARGUMENTS = ("top_k", "ties", "denominator", "min_shared", "radius", "related_hops")
_PRECISION_DEPTHS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)


def score_model(
    model: Model,
    data: Dataset,
    split: Split,
    config: ExperimentConfig,
    progress: Progress = iter,
    *,
    detailed: bool = False,
) -> list[Score]:
    """Returns a record for each direction: label metrics, or recalls if `data` has no labels."""
    scores = []
    for direction in encode_directions(model, data, split, progress):
        queries, database = direction.queries, direction.database
        if data.labels is None:
            if direction.kind == "learned":
                continue
            score = score_direction_recall(model, data, direction, config, split.groups)
        else:
            query_labels = get_query_labels(data, queries.rows, config)
            ranking = queries.codes, database.codes, query_labels, data.labels[database.rows]
            if direction.kind != "held_out":
                score = score_codes(ranking, config, detailed)
            elif not (score := _compute_label_metrics(ranking, config, detailed))["chance"]:
                continue  # No held-out row is relevant to a query.
        scores.append(
            {"query": direction.query_view, "target": direction.target_view}
            | {"codes": direction.kind, **score, "protocol": split.protocol}
            | {"query_count": len(queries.rows), "database_count": len(database.rows)}
        )
    return scores


def get_query_labels(data: Dataset, rows: Indices, config: ExperimentConfig) -> np.ndarray:
    """Returns the `[rows, classes]` mask of the classes that are relevant to each query."""
    assert data.labels is not None
    if config.related_hops is None:
        return data.labels[rows]
    if data.class_hops is None:
        raise InputError(
            f"related_hops is {config.related_hops}, which needs class_hops in the data"
        )
    return metrics.related_labels(data.labels[rows], data.class_hops, config.related_hops)


def score_codes(ranking: Ranking, config: ExperimentConfig, detailed: bool = False) -> Score:
    """Returns mAP, its random baseline, precision within the radius, and their arguments.

    With `detailed`, the record also has NDCG, the PR curve and precision at k.
    """
    score, codes = _compute_label_metrics(ranking, config, detailed), ranking[1]
    if not score["chance"]:
        raise InputError("no query has a relevant item in the database; check the labels and split")
    if len(codes) > 1 and (codes == codes[0]).all():
        warnings.warn(
            f"all database codes are equal, so mAP {score['map']:.4f} says no more than chance "
            f"({score['chance']:.4f})",
            JhashWarning,
            skip_file_prefixes=(str(Path(__file__).parent),),
        )
    return score


def _compute_label_metrics(ranking: Ranking, config: ExperimentConfig, detailed: bool) -> Score:
    query_codes, codes, query_labels, labels = ranking
    min_shared = config.min_shared

    def compute_map(query_codes: Any, codes: Any, ties: metrics.Ties) -> float:
        arguments = query_codes, codes, query_labels, labels, config.top_k, ties
        return float(
            metrics.mean_average_precision(
                *arguments, denominator=config.denominator, min_shared=min_shared
            )
        )

    in_radius = metrics.radius_precision(*ranking, config.radius, min_shared=min_shared)
    score = {
        "map": compute_map(query_codes, codes, config.ties),
        # With equal codes, the expectation over ties is the expectation over all rankings.
        "chance": compute_map(np.zeros_like(query_codes), np.zeros_like(codes), "expected"),
        "radius_precision": float(in_radius.precision),
        "empty_balls": float(in_radius.empty),
        **{name: getattr(config, name) for name in _METRIC_ARGUMENTS},
    }
    if not detailed:
        return score
    depths = sorted({min(k, len(codes)) for k in _PRECISION_DEPTHS})
    curve = metrics.precision_recall_curve(*ranking, min_shared=min_shared)
    precisions = metrics.precision_at_k(*ranking, depths, config.ties, min_shared=min_shared)
    return score | {
        "ndcg": float(metrics.ndcg(*ranking, config.top_k, config.ties, min_shared=min_shared)),
        "pr_curve": {name: values.tolist() for name, values in curve._asdict().items()},
        "precision_at_k": {"k": depths, "precision": precisions.tolist()},
    }
