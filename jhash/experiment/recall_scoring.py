"""Computes the scores that need no labels: recall of true partners and of float neighbours."""

from typing import Any

import numpy as np
from jaxtyping import Int

from jhash.data import Dataset, Rows
from jhash.data.dataset import Indices
from jhash.evaluation import recall
from jhash.experiment.config import ExperimentConfig
from jhash.experiment.directions import Direction
from jhash.model import Model

Score = dict[str, Any]
# The query codes, the database codes, and the database indices `[queries, m]` to retrieve.
RecallTask = tuple[Any, Any, Any]
NEIGHBOUR_COUNT = 10
_DEFAULT_TOP_K = 100


def score_recall(
    config: ExperimentConfig, partners: RecallTask | None, neighbours: RecallTask | None
) -> Score:
    """Returns the recall of each task in the top `config.top_k`, and the random baseline.

    Args:
        partners: A task in which a query is a hit if any of its answers is retrieved.
        neighbours: A task in which a query scores the fraction of its answers that is retrieved.
    """
    k = config.top_k or _DEFAULT_TOP_K
    score: Score = {"top_k": k, "ties": config.ties}
    if partners:
        query_codes, codes, answers = partners
        score["partner_recall"] = float(
            recall.recall_of(*partners, k, config.ties, any_answer=True)
        )
        equal_codes = np.zeros_like(query_codes), np.zeros_like(codes)
        score["partner_chance"] = float(recall.recall_of(*equal_codes, answers, k, any_answer=True))
    if neighbours:
        score["neighbour_recall"] = float(recall.recall_of(*neighbours, k, config.ties))
    task = neighbours or partners
    return score | {"chance": min(k / len(task[1]), 1)} if task else score


def score_direction_recall(
    model: Model,
    data: Dataset,
    direction: Direction,
    config: ExperimentConfig,
    groups: Indices | None,
) -> Score:
    """Returns the recalls of one direction. Rows with equal `groups` are partners of each other.

    Float neighbours are those of the target view. If the model can decode that view, the record
    also has `vector_recall`, the recall@10 of `Index.search_vectors`.
    """
    queries, database = direction.target_queries, direction.database
    partners = None
    if direction.query_view != direction.target_view:
        partners = _build_partner_task(direction, groups)
    features = data.views[direction.target_view]
    # Pixels have no meaningful float neighbours, but are the only ground truth for one view.
    if not len(queries.rows) or (partners and features.ndim > 2):
        return score_recall(config, partners, None)

    metric: Any = data.metric or "cosine"
    query_features = np.asarray(Rows(features, queries.rows))
    if (
        data.neighbours is not None
        and len(data.views) == 1
        and np.array_equal(queries.rows, data.query)
        and np.array_equal(database.rows, np.sort(data.database))
    ):
        nearest = np.searchsorted(database.rows, data.neighbours[:, :NEIGHBOUR_COUNT])
    else:
        pair = query_features, Rows(features, database.rows)
        if features.ndim > 2:
            pair = tuple(np.reshape(part, (len(part), -1)) for part in pair)  # type: ignore[assignment]
        nearest = recall.float_neighbours(*pair, NEIGHBOUR_COUNT, metric=metric)
    score = score_recall(config, partners, (queries.codes, database.codes, nearest))
    score["metric"] = metric
    if direction.target_view in model.decoders:
        from jhash.indexing.index import Index

        _, found = Index(database.codes, model=model).search_vectors(
            query_features, nearest.shape[1], metric=metric, view=direction.target_view
        )
        score["vector_recall"] = float((nearest[:, :, None] == found[:, None]).any(axis=2).mean())
    return score


def _build_partner_task(direction: Direction, groups: Indices | None) -> RecallTask | None:
    partners, database = direction.target_queries, direction.database
    query_groups, partner_groups = (
        rows if groups is None else groups[rows] for rows in (direction.queries.rows, partners.rows)
    )
    has_partner = np.isin(query_groups, partner_groups)
    if not has_partner.any():
        return None
    # The partners are appended, so index ties never favour them.
    codes = np.concatenate([database.codes, partners.codes])
    answers = len(database.codes) + _find_members(query_groups[has_partner], partner_groups)
    return direction.queries.codes[has_partner], codes, answers


def _find_members(requested: Indices, groups: Indices) -> Int[np.ndarray, "requested m"]:
    """Returns the indices in `groups` of each requested value, padded by repeating the last."""
    order = np.argsort(groups, kind="stable")
    first, end = (np.searchsorted(groups[order], requested, side) for side in ("left", "right"))
    return order[np.minimum(first[:, None] + np.arange((end - first).max()), end[:, None] - 1)]
