"""Executes a sweep's runs, and saves a record of each so that none is repeated."""

import dataclasses
import hashlib
import json
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jhash import experiment
from jhash.data import Dataset, Split, make_split
from jhash.data.encoder_spec import is_same_encoder
from jhash.data.protocols import NO_ROWS
from jhash.errors import InputError, JhashWarning
from jhash.experiment import ExperimentConfig, row_matching, run_keys
from jhash.experiment.origin import remove_trained_queries
from jhash.experiment.plan import Run
from jhash.progress import Progress
from jhash.storage import atomic_write
from jhash.storage.paths import AnyPath

Record = dict[str, Any]
_CROSS_DATASET_QUERIES = 1000


class Result(NamedTuple):
    """A run's record has `scores` if it succeeded, `error` if it failed, and is empty before."""

    run: Run
    record: Record


class Sweep:
    """Runs on one data set, each recorded in `directory` under a digest of all its inputs.

    With `scored_data`, the models are trained on `data` and scored on that second data set.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        data: Dataset,
        scored_data: Dataset | None = None,
        directory: AnyPath | None = None,
    ) -> None:
        self.runs, self.data, self.directory = runs, data, directory
        self.scored_data = data if scored_data is None else scored_data
        datasets = [dataset for dataset in (data, scored_data) if dataset is not None]
        self._data_digests = list(map(run_keys.compute_data_digest, datasets))
        self._records: dict[str, Record] = {}
        if scored_data is not None:
            self._check_scored_data()
        for config, seed in dict.fromkeys((run.config, run.seed) for run in runs):
            self._check_relevance(config, self._make_splits(config, seed)[1])
        if directory:
            atomic_write.check_writable(directory / "record")

    def read_results(self) -> list[Result]:
        """Returns every run with its current record."""
        return [Result(run, self._read_record(self._compute_key(run))) for run in self.runs]

    def run_pending(
        self, shard: int = 0, shard_count: int = 1, progress: Progress = iter
    ) -> list[Result]:
        """Executes and returns the runs without scores in one of `shard_count` equal parts."""
        start, stop = (index * len(self.runs) // shard_count for index in (shard, shard + 1))
        runs = {self._compute_key(run): run for run in self.runs[start:stop]}
        pending = [key for key in runs if "scores" not in self._read_record(key)]
        for key in progress(pending):
            self._records[key] = record = self._execute_run(runs[key])
            if self.directory:
                atomic_write.write_text(self.directory / f"{key}.json", json.dumps(record) + "\n")
        return [Result(runs[key], self._records[key]) for key in pending]

    def _execute_run(self, run: Run) -> Record:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", JhashWarning)
            try:
                record = self._train_and_score(run)
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                prefix = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
                record = {"error": prefix + cause, "traceback": traceback.format_exc()}
        messages = []
        for warning in caught:
            if issubclass(warning.category, JhashWarning):  # It qualifies the result.
                messages.append(str(warning.message))
            else:
                warnings.showwarning(
                    warning.message, warning.category, warning.filename, warning.lineno
                )
        identity = {"method": type(run.method).__name__, "data_digests": self._data_digests}
        return identity | record | {"warnings": list(dict.fromkeys(messages))}

    def _train_and_score(self, run: Run) -> Record:
        training, scoring = self._make_splits(run.config, run.seed)
        model = experiment.train_model(run.method, self.data, training, run.config, run.seed)
        if self.scored_data is not self.data:
            model = model.replace(codes={})  # Learned codes are indexed by the training data.
        combined = dataclasses.replace(
            scoring, train=training.train, unlabelled=training.unlabelled
        )
        scores = experiment.score_model(model, self.scored_data, scoring, run.config, detailed=True)
        return experiment.describe_run(run.method, model, combined, run.config, run.seed) | {
            "unseen_similarity": compute_unseen_similarity(self.data, scoring.unseen),
            "scores": scores,
        }

    def _make_splits(self, config: ExperimentConfig, seed: int) -> tuple[Split, Split]:
        """Returns the split to train on and the split to score."""
        if self.scored_data is self.data:
            return (config.make_split(self.data, seed),) * 2
        training = config.clear_query_counts().make_split(self.data, seed)
        query_count = config.queries
        if not (query_count or config.queries_per_class or self.scored_data.has_own_split):
            query_count = max(min(_CROSS_DATASET_QUERIES, len(self.scored_data) // 2), 1)
        scoring = make_split(
            self.scored_data,
            "standard",
            seed=seed,
            queries=query_count,
            queries_per_class=config.queries_per_class,
        )
        views = [view for view in self.data.views if view in self.scored_data.views]
        signature = row_matching.build_row_signature(
            self.data, views, dataclasses.replace(training, query=NO_ROWS)
        )
        trained_rows = np.flatnonzero(
            row_matching.match_rows(signature, self.scored_data).is_trained
        )
        scoring = remove_trained_queries(scoring, trained_rows)
        return training, dataclasses.replace(scoring, protocol="cross-data-set")

    def _check_scored_data(self) -> None:
        if len(set(self._data_digests)) == 1:
            raise InputError("the data to score on is the training data; omit --score_on")
        for run in self.runs:
            for view in experiment.select_views(run.method, self.data, run.config):
                shape, scored = self.data.views[view].shape[1:], self.scored_data.views.get(view)
                if scored is None or scored.shape[1:] != shape:
                    actual = "none" if scored is None else scored.shape[1:]
                    raise InputError(
                        f"the training data has {view} features of shape {shape}, and the data to "
                        f"score on has {actual}; make both with one encoder"
                    )
                spec, scored_spec = (
                    self.data.encoders.get(view),
                    self.scored_data.encoders.get(view),
                )
                if spec and scored_spec and not is_same_encoder(spec, scored_spec):
                    raise InputError(
                        f"the {view} features of --data and --score_on are from different "
                        "encoders; make both with one encoder"
                    )

    def _check_relevance(self, config: ExperimentConfig, split: Split) -> None:
        if self.scored_data.labels is not None:
            query_labels = experiment.get_query_labels(self.scored_data, split.query, config)
            if (max_label_count := query_labels.sum(axis=1).max()) < config.min_shared:
                raise InputError(
                    f"min_shared is {config.min_shared}, and no query has more than "
                    f"{max_label_count} labels; check the labels, --min_shared and --related_hops"
                )

    def _compute_key(self, run: Run) -> str:
        method = type(run.method).__name__, run.method.describe_settings()
        sources = run_keys.compute_source_digests(run.method)
        inputs = self._data_digests, sources, method, run.seed, vars(run.config)
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]

    def _read_record(self, key: str) -> Record:
        if key in self._records or not self.directory:
            return self._records.get(key, {})
        try:
            return json.loads((self.directory / f"{key}.json").read_bytes())
        except (FileNotFoundError, ValueError):  # The run of a corrupt record is repeated.
            return {}


def compute_unseen_similarity(data: Dataset, unseen: np.ndarray) -> float | None:
    """Returns the mean cosine between the class vectors of `unseen` and of the other classes."""
    if data.class_vectors is None or not len(unseen):
        return None
    vectors = data.class_vectors.astype(np.float64)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    return float(vectors[unseen].mean(axis=0) @ np.delete(vectors, unseen, axis=0).mean(axis=0))
