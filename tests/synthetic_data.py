"""Small synthetic data sets, and helpers that run a method's `init` and `step` directly."""

import dataclasses

import jax
import numpy as np

import jhash

# Hyperparameters that make training fast on about 100 rows, for the methods that have them.
SMALL_HYPERPARAMETERS = {"anchors": 24, "atoms": 24, "hidden": 32, "gcn_hidden": 8, "epochs": 30}


def make_small_method(method_class, **hyperparameters):
    names = {field.name for field in dataclasses.fields(method_class)}
    defaults = {name: value for name, value in SMALL_HYPERPARAMETERS.items() if name in names}
    return method_class(**{"bits": 16} | defaults | hyperparameters)


def make_clusters(rows=120, classes=4, widths=(20, 12), seed=0, multi_label=False):
    """Returns two views of noisy class centroids sorted by class, labels and class vectors."""
    rng = np.random.default_rng(seed)
    labels = np.eye(classes, dtype=bool)[np.arange(rows) * classes // rows]
    if multi_label:
        labels |= rng.random(labels.shape) < 0.15
    views = {
        view: (labels @ rng.normal(size=(classes, width)) + 0.5 * rng.normal(size=(rows, width)))
        for view, width in zip(("image", "text"), widths, strict=True)
    }
    views = {view: rows.astype(np.float32) for view, rows in views.items()}
    return views, labels, rng.normal(size=(classes, 6)).astype(np.float32)


def compute_worst_map(model, views, labels):
    """Returns the minimum over both directions of the mAP of `views` against themselves."""
    codes = [jhash.encode(model, views[view], view) for view in model.hashers]
    return min(
        jhash.mean_average_precision(queries, database, labels, labels)
        for queries, database in zip(codes, codes[::-1], strict=True)
    )


def init_method(method, views, labels=None, class_vectors=None, seed=0):
    """Returns the method's problem and initial state."""
    views = {"image": views["image"]} if method.views == 1 else views
    labels = None if labels is None else labels.astype(np.float32)
    data = jhash.TrainingSet(views, labels, class_vectors)
    return jax.jit(jhash.ops.precise(type(method).init))(method, jax.random.key(seed), data)


@jax.jit
@jhash.ops.precise
def run_step(method, problem, state):
    return method.step(problem, state)


def to_float64(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)
