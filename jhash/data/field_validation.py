"""Validation of a Dataset's fields, and their conversion to canonical types."""

from typing import Any

import numpy as np

from jhash.data.labels import build_label_matrices
from jhash.errors import InputError


def convert_to_text(array: np.ndarray) -> np.ndarray:
    """Returns `array` as strings. None becomes "", and 3.0 becomes "3"."""
    if array.dtype.kind == "S":
        return np.char.decode(array, errors="surrogateescape")
    if array.dtype.kind in "OT":
        return np.array(["" if value is None else value for value in array.tolist()], str)
    # MATLAB stores integers as floats.
    if array.dtype.kind == "f" and ((np.abs(array) <= 2**53) & (array == array.round())).all():
        array = array.astype(np.int64)
    return array.astype(str, copy=False)


def validate_view(name: str, view: Any) -> Any:
    """Returns `view` as a dense array of features or pixels. A lazy array stays on disk."""
    if hasattr(view, "toarray"):
        view = view.toarray()
    elif not isinstance(getattr(view, "dtype", None), np.dtype):
        view = np.asarray(view)
    if view.dtype.kind in "OSUTcmM" or view.dtype.type is np.void:
        raise InputError(
            f"{name} has dtype {view.dtype}, which is not real numbers; "
            "embed images and texts first"
        )
    is_pixels = view.ndim in (3, 4) and (view.dtype == np.uint8 or view.dtype.kind == "f")
    if not (view.ndim == 2 or is_pixels) or 0 in view.shape[1:]:
        raise InputError(
            f"{name} is {view.dtype} of shape {view.shape}; give features [items, width], "
            "or uint8 or float pixels [items, height, width] or [items, height, width, channels]"
        )
    return view


def validate_detail(name: str, values: Any) -> np.ndarray:
    """Returns `values` as a `[n]` array of numbers (NaN if missing) or strings ("" if missing)."""
    array = np.asarray(values)
    if not isinstance(name, str) or not name or array.size != max(array.shape, default=0):
        raise InputError(
            f"detail {name!r} has shape {array.shape}; give a name and one value for each item"
        )
    array = array.ravel()
    if array.dtype == object and all(isinstance(x, int | float | np.number | None) for x in array):
        array = np.array([np.nan if value is None else value for value in array])
    return array if array.dtype.kind in "biuf" else convert_to_text(array)


def validate_classes(labels: Any, unseen: Any, class_fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the label matrix, the unseen columns and the per-class arrays, by field name."""
    fields: dict[str, Any] = {name: np.asarray(value) for name, value in class_fields.items()}
    for name in fields.keys() - {"class_names"}:
        if fields[name].ndim != 2 or fields[name].dtype.kind not in "biuf":
            raise InputError(
                f"{name} is {fields[name].dtype} of shape {fields[name].shape}; "
                "give numbers with one row for each class"
            )
    class_counts = {name: len(array) for name, array in fields.items()}
    if len(set(class_counts.values())) > 1:
        raise InputError(
            f"class counts differ: {_format_counts(class_counts)}; give one row for each class"
        )
    if labels is None:
        return fields | {"unseen": None}
    classes = fields.get("class_names", next(iter(class_counts.values()), None))
    (fields["labels"],), columns = build_label_matrices([labels], classes)
    # Names, and ids with gaps, cannot be recovered from the column indices.
    if not any(np.array_equal(columns, np.arange(len(columns)) + first) for first in (0, 1)):
        fields.setdefault("class_names", convert_to_text(columns))
    if unseen is not None:
        fields["unseen"] = _find_unseen_columns(unseen, columns, fields.get("class_names"))
    return fields


def check_row_counts(row_counts: dict[str, int]) -> None:
    """Raises `InputError` unless all per-item arrays have the same positive number of rows."""
    if len(set(row_counts.values())) > 1:
        may_include_header = row_counts.get("labels") == min(row_counts.values()) + 1
        hint = ', and use "label" as the header of a label column' * may_include_header
        raise InputError(
            f"row counts differ: {_format_counts(row_counts)}; give one row for each item{hint}"
        )
    if not any(row_counts.values()):
        raise InputError("the data set has no items; give features with one row for each item")


def validate_row_indices(name: str, values: Any, row_count: int) -> np.ndarray:
    """Returns distinct int64 row indices from indices or from a boolean or 0/1 mask."""
    rows = np.ravel(values)
    is_numeric = rows.dtype.kind in "iuf"
    is_mask = rows.dtype == bool or (is_numeric and row_count > 2 and np.isin(rows, (0, 1)).all())
    if is_mask and len(rows) == row_count:
        return np.flatnonzero(rows)
    if not is_numeric or not ((rows >= 0) & (rows < row_count) & (rows == rows.round())).all():
        raise InputError(
            f"{name} must hold row indices from 0 to {row_count - 1}, or a mask of {row_count} rows"
        )
    rows = rows.astype(np.int64, copy=False)
    if (counts := np.bincount(rows, minlength=1)).max() > 1:
        raise InputError(f"{name} lists row {counts.argmax()} twice; list each row once")
    return rows


def validate_neighbours(values: Any, query_count: int, database: np.ndarray) -> np.ndarray:
    """Returns ground-truth neighbours as int64 `[query_count, k]` indices of database rows."""
    neighbours = np.asarray(values)
    if neighbours.ndim != 2 or len(neighbours) != query_count or neighbours.dtype.kind not in "iu":
        raise InputError(
            f"neighbours is {neighbours.dtype} of shape {neighbours.shape}; "
            f"give row indices of shape [{query_count} queries, k]"
        )
    if (invalid := neighbours[~np.isin(neighbours, database)]).size:
        raise InputError(
            f"neighbours holds {invalid[0]}, which is not one of the {len(database)} database "
            "rows; give the ground truth of this database"
        )
    return neighbours.astype(np.int64, copy=False)


def _find_unseen_columns(unseen: Any, columns: np.ndarray, names: np.ndarray | None) -> np.ndarray:
    unseen = np.ravel(unseen)
    if unseen.dtype == bool:
        if len(unseen) != len(columns):
            raise InputError(f"unseen is a mask of {len(unseen)} classes, not {len(columns)}")
        return np.flatnonzero(unseen)
    if unseen.dtype.kind in "SU":
        unseen, columns = convert_to_text(unseen), columns if names is None else names
    if (unknown := unseen[~np.isin(unseen, columns)]).size:
        raise InputError(f"unseen holds {unknown[0]}, which is not a class of the labels")
    return np.flatnonzero(np.isin(columns, unseen))


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} has {count}" for name, count in counts.items())
