"""Validating the arguments of `fit`, and collecting them in a `TrainingSet`."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jhash import limits
from jhash.data import label_matrix
from jhash.data.lazy_arrays import get_source_row
from jhash.errors import InputError
from jhash.runtime.conversion import make_non_finite_error, validate_features
from jhash.runtime.pytree import get_array_namespace
from jhash.training.method import Method, TrainingSet
from jhash.training.sharding import RowSharding
from jhash.training.view_order import order_views

# Up to this many values, NumPy scans the inputs in less time than XLA takes to compile the scan.
_MAX_HOST_SCAN_VALUES = 2**24
_VIEW_COUNT_NAMES = {1: "one view", 2: "two views, such as image and text,"}


def build_training_set(
    method: Method, features: Any, labels: Any, class_vectors: Any
) -> TrainingSet:
    """Returns the inputs that `method` uses, with validated shapes and the features unread."""
    name = type(method).__name__
    views = _select_views(method, features)
    row_counts = {f"{view} features": rows.shape[0] for view, rows in views.items()}
    if method.labels == "needed" and labels is None:
        raise InputError(
            f"{name} learns from labels, and there are none; give labels, or use a method that "
            "needs none, such as transfer or fused"
        )
    if method.labels == "unused" or labels is None:
        labels = class_vectors = None
    else:
        class_vectors = None if class_vectors is None else _validate_class_vectors(class_vectors)
        labels = _build_label_matrix(labels, class_vectors)
        row_counts["labels"] = labels.shape[0]
    if len(set(row_counts.values())) > 1:
        actual = " and ".join(f"{count} rows of {array}" for array, count in row_counts.items())
        raise InputError(f"there are {actual}; give one row for each item in all of them")
    row_count = next(iter(row_counts.values()))
    if not 2 <= row_count <= limits.MAX_ROWS:
        raise InputError(f"there are {row_count} training rows; give 2 to {limits.MAX_ROWS}")
    if method.labels == "needed" and isinstance(labels, np.ndarray):
        is_labelled = labels.any(axis=1)
        in_all_rows = labels.all(axis=0, where=is_labelled[:, None])
        if (in_all_rows | ~labels.any(axis=0)).all():
            raise InputError(
                f"{name} needs items of two classes or more, and the labels have fewer"
            )
    inputs = TrainingSet(views, labels, class_vectors)
    if method.labels == "optional" and isinstance(labels, np.ndarray):
        inputs = inputs.replace(has_unlabelled_rows=not labels.any(axis=1).all())
    return method.prepare_inputs(inputs)


def check_values(
    inputs: TrainingSet, data: TrainingSet, layout: RowSharding, allow_missing: bool = False
) -> None:
    """Raises `InputError` if a view is non-finite or constant, or if an item has no view.

    Args:
        inputs: The unread inputs, which give the row indices in messages.
        data: `inputs` on the devices.
        layout: The sharding of `data`.
        allow_missing: Whether an all-NaN row is a missing view.
    """
    value_count = sum(math.prod(rows.shape) for rows in inputs.views.values())
    if layout.mesh is None and value_count <= _MAX_HOST_SCAN_VALUES:
        scan = scan_features(jax.tree.map(np.asarray, data.views), layout, allow_missing)
    else:
        scan = jax.device_get(_scan_features_on_devices(data.views, layout, allow_missing))
    statistics, first_empty_row = scan
    for view, (first_invalid_row, varies) in statistics.items():
        if first_invalid_row >= 0:
            raise make_non_finite_error(get_source_row(inputs.views[view], first_invalid_row), view)
        if not varies:
            raise InputError(f"all training rows of the {view} features are equal; check the data")
    if first_empty_row >= 0:
        row = get_source_row(next(iter(inputs.views.values())), first_empty_row)
        raise InputError(f"row {row} is NaN in every view; remove it, or give it one view")
    if inputs.validation is not None:
        statistics, _ = scan_features(jax.device_get(layout.gather(data.validation.views)), layout)
        for view, (row, _) in statistics.items():
            if row >= 0:
                raise make_non_finite_error(
                    get_source_row(inputs.validation.views[view], row), view
                )


def scan_features(
    views: dict[str, Any], layout: RowSharding, allow_missing: bool = False
) -> tuple[dict[str, tuple[Any, Any]], Any]:
    """Scans NumPy or traced arrays. A row index of -1 means that there is no such row.

    Returns:
        For each view, its first non-finite row and whether its rows vary; and the first row that
        is missing from all views.
    """
    statistics, is_empty = {}, True
    for view, rows in layout.trim(views).items():
        xp = get_array_namespace(rows)
        rows = rows.reshape(len(rows), -1)
        is_missing = xp.isnan(rows).all(1) if allow_missing else xp.zeros(len(rows), bool)
        reference = rows[xp.argmin(is_missing) if allow_missing else 0]
        with np.errstate(all="ignore"):  # NaN and infinity propagate through the sum.
            is_finite = xp.isfinite(rows.sum(1, dtype=jnp.result_type(float)))
        varies = ((rows != reference).any(1) & ~is_missing).any()
        statistics[view] = _find_first_index(~is_finite & ~is_missing), varies
        is_empty &= is_missing
    return statistics, _find_first_index(is_empty)


_scan_features_on_devices = jax.jit(scan_features, static_argnames=("layout", "allow_missing"))


def _find_first_index(mask: Any) -> Any:
    xp = get_array_namespace(mask)
    return xp.where(mask.any(), xp.where(mask, xp.arange(len(mask)), len(mask)).min(), -1)


def compute_checksums(data: TrainingSet, layout: RowSharding) -> Any:
    """Returns a checksum of each array. Integer sums are exact, so sharding cannot change them."""
    value_count = sum(leaf.size for leaf in jax.tree.leaves(data))
    if layout.mesh is None and value_count <= _MAX_HOST_SCAN_VALUES // 4:
        return _compute_checksums(jax.tree.map(np.asarray, data), layout)
    return _compute_checksums_on_devices(data, layout)


def _compute_checksums(data: TrainingSet, layout: RowSharding) -> Any:
    def compute_checksum(array: Array) -> Array:
        xp = get_array_namespace(array)
        words = array.astype(np.float32).view(np.uint32)
        for axis, length in enumerate(words.shape):
            index = xp.arange(length, dtype=np.uint32).reshape(-1, *[1] * (words.ndim - 1 - axis))
            words = (words ^ (words >> 15) ^ index) * np.uint32(0x9E3779B1)
        return words.sum(dtype=np.uint32)

    return jax.tree.map(compute_checksum, layout.trim(data))


_compute_checksums_on_devices = jax.jit(_compute_checksums, static_argnames="layout")


def _select_views(method: Method, features: Any) -> dict[str, Any]:
    views = dict(features) if isinstance(features, Mapping) else {"image": features}
    if not all(isinstance(view, str) for view in views):
        raise InputError(f"the keys of features are {list(views)}; name each view with a string")
    if not method.accepts_view_count(2) and method.views == 1 and "image" in views:
        views = {"image": views["image"]}
    if not method.accepts_view_count(len(views)):
        expected = _VIEW_COUNT_NAMES.get(method.views, f"{method.views} views")
        if method.max_views:
            expected = f"{method.views} to {method.max_views} views"
        raise InputError(
            f"{type(method).__name__} needs {expected} and got {', '.join(views) or 'none'}; "
            "give those, or choose another method"
        )
    return {
        view: validate_features(views[view], f"the {view} features") for view in order_views(views)
    }


def _validate_class_vectors(vectors: Any) -> Any:
    vectors = validate_features(vectors, "the class vectors")
    if len(vectors.shape) != 2:
        raise InputError(f"class_vectors has shape {vectors.shape}; give [classes, width]")
    if not isinstance(vectors, jax.core.Tracer) and not np.isfinite(vectors).all():
        raise InputError("the class vectors hold NaN or infinity; repair them")
    return vectors


def _build_label_matrix(labels: Any, class_vectors: Any) -> Any:
    class_count = None if class_vectors is None else class_vectors.shape[0]
    matrix: Any
    if not isinstance(labels, jax.core.Tracer):
        (matrix,) = label_matrix(labels, classes=class_count)
    elif labels.ndim == 2 and labels.shape[1] > 1:
        matrix = labels > 0
    elif class_count:  # The id -1 matches no column, so it means no label.
        matrix = labels.reshape(-1, 1) == jnp.arange(class_count)
    else:
        raise InputError(
            "labels are traced ids, so the class count is unknown; pass an [n, classes] matrix"
        )
    if class_count not in (None, matrix.shape[1]):
        raise InputError(
            f"there are {class_count} class vectors for {matrix.shape[1]} classes; give one for "
            "each class"
        )
    return matrix
