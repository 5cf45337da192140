"""Split, fit, encode and score: the code path that train, sweep and evaluate share."""

from jhash.experiment.config import ExperimentConfig
from jhash.experiment.directions import encode_directions
from jhash.experiment.origin import check_bundled, select_evaluation_split
from jhash.experiment.recall_scoring import Score, score_recall
from jhash.experiment.scoring import get_query_labels, score_codes, score_model
from jhash.experiment.training import (
    choose_default_method,
    describe_environment,
    describe_run,
    describe_split,
    select_scored_views,
    select_views,
    train_model,
)

__all__ = [
    "ExperimentConfig",
    "Score",
    "check_bundled",
    "choose_default_method",
    "describe_environment",
    "describe_run",
    "describe_split",
    "encode_directions",
    "get_query_labels",
    "score_codes",
    "score_model",
    "score_recall",
    "select_evaluation_split",
    "select_scored_views",
    "select_views",
    "train_model",
]
