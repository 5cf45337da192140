"""The configuration of an experiment: how the data is split, and how a ranking is scored."""

import dataclasses
from typing import Any, get_args

from jhash.data import Dataset, Split, make_split
from jhash.errors import check_choice, check_count
from jhash.evaluation import metrics

# Saved models store these names in their origin.
SPLIT_ARGUMENTS = (
    *("protocol", "unseen", "queries", "queries_per_class", "train_rows", "train_rows_per_class"),
    *("exclude_train", "seen_share"),
)


@dataclasses.dataclass(frozen=True)
class ExperimentConfig:
    """Everything that determines a score, apart from the data, the method and the seed.

    The fields up to `seen_share` are arguments of `make_split`.

    Attributes:
        view: The comma-separated views to train on.
        related_hops: If set, only other classes within this many taxonomy steps are relevant.
    """

    protocol: str | None = None
    unseen: str | None = None
    queries: int | None = None
    queries_per_class: int | None = None
    train_rows: int | None = None
    train_rows_per_class: int | None = None
    exclude_train: bool = False
    seen_share: float = 1.0
    view: str | None = None
    top_k: int | None = None
    ties: metrics.Ties = "expected"
    denominator: metrics.Denominator = "hits"
    min_shared: int = 1
    radius: int = 2
    related_hops: int | None = None

    def __post_init__(self) -> None:
        check_choice("tie rule", self.ties, get_args(metrics.Ties))
        check_choice("denominator", self.denominator, get_args(metrics.Denominator))
        check_count("top_k", 1 if self.top_k is None else self.top_k)
        check_count("min_shared", self.min_shared)
        check_count("radius", self.radius, minimum=0)

    def get_split_arguments(self) -> dict[str, Any]:
        """Returns the fields that are arguments of `make_split`, by name."""
        return {name: getattr(self, name) for name in SPLIT_ARGUMENTS}

    def clear_query_counts(self) -> "ExperimentConfig":
        """Returns a copy that has the protocol's default queries."""
        return dataclasses.replace(self, queries=None, queries_per_class=None)

    def make_split(self, data: Dataset, seed: int, prefer_zero_shot: bool = False) -> Split:
        """Returns the split of `data` that this configuration and `seed` define."""
        arguments = self.get_split_arguments()
        return make_split(data, seed=seed, prefer_zero_shot=prefer_zero_shot, **arguments)
