"""A model's record of its training data, and the split on which a saved model may be scored."""

import contextlib
import dataclasses
import hashlib
import json
from typing import Any

import numpy as np

from jhash.data import Dataset, Split, protocols
from jhash.data.dataset import SPLIT_FIELDS
from jhash.data.sampling import subtract_rows
from jhash.errors import InputError
from jhash.experiment import row_matching
from jhash.experiment.config import ExperimentConfig
from jhash.model import Model


def build_origin(
    model: Model, data: Dataset, split: Split, config: ExperimentConfig, seed: int
) -> str:
    """Returns the JSON for `Model.origin`: the split's arguments and a signature of its rows."""
    views = [view for view in data.views if view in model.hashers]
    return json.dumps(
        {
            "data": _compute_dataset_fingerprint(data, model),
            "seed": seed,
            "split": config.get_split_arguments() | {"protocol": split.protocol},
            "rows": row_matching.build_row_signature(data, views, split),
        }
    )


def check_bundled(model: Model, bundled: Dataset) -> None:
    """Raises `InputError` if `model` was trained on data other than the `bundled` set."""
    fingerprint = json.loads(model.origin or "{}").get("data")
    if fingerprint not in (None, _compute_dataset_fingerprint(bundled, model)):
        raise InputError("the model was not trained on the bundled emoji; give its data as --data")


def select_evaluation_split(
    model: Model, data: Dataset, config: ExperimentConfig, seed: int | None
) -> tuple[Model, Split]:
    """Returns a split of `data` in which no query is a training row of `model`.

    With no `seed` and no split arguments in `config`, the queries are the model's own wherever
    `data` has them. `train` lists the rows that training read. The returned model has learned
    codes only if they correspond to those rows.

    Raises:
        InputError: If the requested queries, or the data's own, include training rows.
    """
    origin = json.loads(model.origin or "{}")
    base_config = dataclasses.replace(config, exclude_train=False)
    is_requested = (
        seed is not None
        or base_config.get_split_arguments() != ExperimentConfig().get_split_arguments()
    )
    original = _restore_original_split(origin, model, data)
    if original is not None:
        split = original
        if is_requested:
            split = base_config.make_split(data, origin["seed"] if seed is None else seed)
            split = remove_trained_queries(split, original.train)
            split = dataclasses.replace(split, unlabelled=original.unlabelled)
        return model, protocols.exclude_training_rows(split) if config.exclude_train else split

    model = model.replace(codes={})
    row_matching.check_view_names(origin.get("rows", {}), data)
    match = row_matching.match_rows(origin.get("rows", {}), data)
    if not match.is_trained.any():
        split = config.make_split(data, seed or 0)
        notes = split.notes
        if "rows" not in origin:
            notes += ("the model has no record of its training rows, so queries may be among them",)
        no_rows = protocols.NO_ROWS
        return model, dataclasses.replace(split, train=no_rows, unlabelled=no_rows, notes=notes)

    train = np.flatnonzero(match.is_trained)
    original_config = ExperimentConfig(**origin["split"])
    if not is_requested and match.is_query.any() and not _uses_data_split(original_config, data):
        split = _rebuild_split(data, original_config, match)
    else:
        split = remove_trained_queries(base_config.make_split(data, seed or 0), train)
    is_inherited = not is_requested and original_config.protocol != "transductive"
    if config.exclude_train or (is_inherited and original_config.exclude_train):
        split = protocols.exclude_training_rows(split)
    note = "the data differs from the training data, so training rows were matched by content"
    return model, dataclasses.replace(split, notes=(*split.notes, note))


def remove_trained_queries(split: Split, train: np.ndarray) -> Split:
    """Returns `split` with the training rows `train`, and without any queries among them.

    Raises:
        InputError: If those queries are more than the few duplicates that public data sets have.
    """
    query = subtract_rows(split.query, train, split.groups)
    notes = split.notes
    if trained_count := len(split.query) - len(query):
        if trained_count > protocols.MAX_DUPLICATE_FRACTION * len(split.query):
            raise InputError(
                f"the model was trained on {trained_count} of these {len(split.query)} queries; "
                "give its original data without flags for the split and the seed, or queries "
                "that training did not read"
            )
        notes += (f"omitted {trained_count:,} of the queries, which are training rows",)
    return dataclasses.replace(
        split, train=train, query=query, unlabelled=protocols.NO_ROWS, notes=notes
    )


def _restore_original_split(origin: dict[str, Any], model: Model, data: Dataset) -> Split | None:
    """Returns the split that `model` was trained with, or None if `data` is not its data."""
    if "split" not in origin:
        return None
    config = ExperimentConfig(**origin["split"])
    if "rows" in origin:
        with contextlib.suppress(InputError):  # Other data need not support these arguments.
            split = config.make_split(data, origin["seed"])
            if row_matching.is_original_split(origin["rows"], data, split):
                return split
        return None
    if origin["data"] != _compute_dataset_fingerprint(data, model):
        return None
    # A model without a row signature was split by row index alone: shared images and missing
    # labels did not affect the draw.
    indices_only = dataclasses.replace(data, views={}, paths=None, ids=np.arange(len(data)))
    if config.protocol == "standard":
        parts = {name: getattr(data, name) for name in SPLIT_FIELDS if data.has_own_split}
        indices_only = Dataset({}, ids=indices_only.ids, **parts)
    return protocols.annotate_duplicates(data, config.make_split(indices_only, origin["seed"]))


def _uses_data_split(config: ExperimentConfig, data: Dataset) -> bool:
    draws_queries = config.protocol != "standard" or config.queries or config.queries_per_class
    return data.has_own_split and not draws_queries


def _rebuild_split(data: Dataset, config: ExperimentConfig, match: row_matching.RowMatch) -> Split:
    """Returns the split that has the model's own queries, with all other rows as the database."""
    query = np.flatnonzero(match.is_query)
    if data.labels is not None:
        query = query[data.labels[query].any(axis=1)]
    if not len(query):
        raise InputError("none of the model's queries has a label in this data; check the labels")
    unseen = protocols.NO_ROWS
    if config.protocol != "standard":
        with contextlib.suppress(InputError):  # The edit may have removed or renamed the classes.
            unseen = config.make_split(data, 0).unseen
    train, database = np.flatnonzero(match.is_trained), np.flatnonzero(~match.is_query)
    split = Split(config.protocol or "standard", train, query, database, unseen)
    groups = protocols.annotate_duplicates(data, split).groups
    database = subtract_rows(database, query, groups)
    return dataclasses.replace(split, database=database, groups=groups)


def _compute_dataset_fingerprint(data: Dataset, model: Model) -> str:
    """Hashes the row count and 16 evenly spaced rows. Saved models store the result."""
    digest = hashlib.sha256(str(len(data)).encode())
    rows = np.linspace(0, len(data) - 1, 16).astype(int)
    for view in sorted(model.hashers.keys() & data.views.keys()):
        digest.update(np.asarray(data.views[view][rows], np.float32).tobytes())
    return digest.hexdigest()[:16]
