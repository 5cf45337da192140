"""Training on a split, and the record that lets a run be repeated."""

import dataclasses
import importlib.metadata
from typing import Any

import jax
import numpy as np

from jhash.data import Dataset, Rows, Split, row_identity
from jhash.data.dataset import Indices
from jhash.errors import InputError, check_choice
from jhash.experiment.config import ExperimentConfig
from jhash.experiment.origin import build_origin
from jhash.model import Model
from jhash.progress import Progress
from jhash.training.loop import Resumable, fit
from jhash.training.method import Method


def choose_default_method(data: Dataset, config: ExperimentConfig) -> str:
    """Returns "zsh" for labelled data; otherwise "additive" for one view and "fused" for more."""
    if data.labels is not None:
        return "zsh"
    view_count = len(_parse_views(config.view, data) if config.view else data.views)
    return "additive" if view_count == 1 else "fused"


def select_views(method: Method, data: Dataset, config: ExperimentConfig) -> list[str]:
    """Returns the views of `data` that `method` trains on.

    These are the views in `config.view`, if the method takes that many. Otherwise they are all
    views or, for a method that takes fewer, the image, or the image and the text.
    """
    views = list(data.views)
    requested = _parse_views(config.view, data) if config.view else []
    if requested and method.accepts_view_count(len(requested)):
        return requested
    if views and not method.accepts_view_count(len(views)):
        if method.accepts_view_count(1):
            return [row_identity.get_identity_view(requested or views)]
        if method.accepts_view_count(2) and not requested and {"image", "text"} <= set(views):
            return ["image", "text"]
        if len(views) > method.views:
            raise InputError(
                f"{type(method).__name__} takes {method.views} views, and the data has "
                f"{', '.join(views)}; select them, such as --view={','.join(views[: method.views])}"
            )
    return views


def select_scored_views(model: Model, data: Dataset, config: ExperimentConfig) -> Model:
    """Returns `model` with only the views in `config.view`, if that names two or more.

    Raises:
        InputError: If `model` has no hash function for a view in `config.view`.
    """
    requested = _parse_views(config.view, data) if config.view else []
    if missing := [view for view in requested if view not in model.hashers]:
        raise InputError(
            f"view is {config.view!r}, and the model has no hash function for {missing[0]}; "
            f"choose from {', '.join(model.hashers)}"
        )
    if len(requested) < 2:
        return model
    return model.replace(hashers={view: model.hashers[view] for view in requested})


def train_model(
    method: Method,
    data: Dataset,
    split: Split,
    config: ExperimentConfig,
    seed: int,
    *,
    checkpoints: Resumable | None = None,
    progress: Progress = iter,
) -> Model:
    """Fits `method` to the rows `split.train` on all devices, and records the model's origin."""
    views = select_views(method, data, config)
    rows = _select_training_rows(method, data, views, split.train)
    labels = None
    if data.labels is not None:
        labels = data.labels[rows]
        labels[np.isin(rows, split.unlabelled)] = 0
    model = fit(
        method,
        jax.random.key(seed),
        {view: Rows(data.views[view], rows) for view in views},
        labels,
        data.class_vectors,
        devices=jax.devices(),
        checkpoints=checkpoints,
        progress=progress,
    )
    if len(rows) < len(split.train):
        diagnostics = {"training_rows": np.int32(len(rows))} | model.diagnostics
        model = model.replace(diagnostics=diagnostics)
    encoders = tuple((view, data.encoders[view]) for view in views if view in data.encoders)
    return model.replace(encoders=encoders, origin=build_origin(model, data, split, config, seed))


def describe_run(
    method: Method, model: Model, split: Split, config: ExperimentConfig, seed: int
) -> dict[str, Any]:
    """Returns, for JSON, the arguments that repeat a run, and its diagnostics and curves."""
    settings = method.describe_settings()
    objective = np.asarray(model.objective).tolist()
    diagnostics = jax.tree.map(lambda value: np.asarray(value).tolist(), model.diagnostics)
    curves = {"objective": objective} | {
        name: values
        for name, values in diagnostics.items()
        if name.startswith("validation_") and np.ndim(values) == 1
    }
    return {
        "bits": settings.pop("bits"),
        "seed": seed,
        "settings": settings,
        **dataclasses.asdict(dataclasses.replace(config, protocol=split.protocol)),
        "split": describe_split(split),
        "diagnostics": diagnostics,
        "objective": objective,
        "curves": {name: values for name, values in curves.items() if values},
        **describe_environment(),
    }


def describe_split(split: Split) -> dict[str, Any]:
    """Returns, for JSON, the size of each part of `split`, its unseen classes and its notes."""
    description: dict[str, Any] = {
        name: len(getattr(split, name)) for name in ("train", "query", "database")
    }
    optional = {"unlabelled": len(split.unlabelled), "notes": list(split.notes)}
    description["unseen"] = split.unseen.tolist()
    return description | {name: value for name, value in optional.items() if value}


def describe_environment() -> dict[str, Any]:
    """Returns, for JSON, the library versions and the devices of this process."""
    try:
        version = importlib.metadata.version("jhash")
    except importlib.metadata.PackageNotFoundError:
        version = "not installed"
    return {
        "versions": {"jhash": version, "jax": jax.__version__},
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
    }


def _parse_views(text: str, data: Dataset) -> list[str]:
    views = [text] if text in data.views else [view.strip() for view in text.split(",")]
    for view in views:
        check_choice("view", view, data.views)
    return list(dict.fromkeys(views))


def _select_training_rows(
    method: Method, data: Dataset, views: list[str], rows: Indices
) -> Indices:
    """Returns the `rows` that have all of `views`, or any if `method` accepts missing views."""
    present = [np.isin(rows, row_identity.select_rows_with_view(data, v, rows)) for v in views]
    if not present:
        return rows
    return rows[(np.any if method.accepts_missing_views else np.all)(present, axis=0)]
