"""Giving the labels of the training, database and query parts one convention."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jhash.data import labels
from jhash.data.labels import NO_LABEL, LabelPairs
from jhash.data.named_arrays import NamedArray
from jhash.errors import InputError


def choose_class_ids(
    label_ids: np.ndarray, class_count: int, first_class_id: int | None, source: NamedArray
) -> np.ndarray | None:
    """Returns the id of each class, or None if `label_ids`, from `source`, leave no choice."""
    if first_class_id is not None:
        return first_class_id + np.arange(class_count)
    ids = np.setdiff1d(label_ids, [NO_LABEL])
    if not ids.size or len(ids) == class_count or ids[0] <= 0 or ids[-1] >= class_count:
        return None
    if source.is_matlab:
        return 1 + np.arange(class_count)
    raise InputError(
        f"{source.origin} has class ids {ids[0]} to {ids[-1]} for {class_count} classes, which "
        "may count from 0 or from 1; pass --first_class_id=0 or --first_class_id=1"
    )


def unify_label_parts(parts: Mapping[str, NamedArray], first_class_id: int | None) -> list[Any]:
    """Returns the labels of `parts`: all as matrices if one is a matrix, or else unchanged."""
    parsed = {part: labels.parse_labels(array.values) for part, array in parts.items()}
    if first_class_id is None:
        labels.check_same_first_id(parsed)
    pairs = {part: value for part, value in parsed.items() if isinstance(value, LabelPairs)}
    with_ids = [part for part, value in pairs.items() if value.classes.dtype.kind == "i"]
    matrices = [value for value in parsed.values() if isinstance(value, np.ndarray)]
    if not matrices:
        has_names = not all(labels.are_integers(np.unique(p.classes)) for p in pairs.values())
        if has_names and any(pairs[part].classes.size for part in with_ids):
            raise InputError("some parts' labels are names and some are ids; use one format")
        return [array.values for array in parts.values()]
    if with_ids:
        ids = np.concatenate([pairs[part].classes for part in with_ids])
        columns = choose_class_ids(ids, matrices[0].shape[1], first_class_id, parts[with_ids[0]])
        if columns is not None and np.isin(ids, [NO_LABEL, *columns]).all():
            parsed |= {part: labels.fill_label_matrix(pairs[part], columns) for part in with_ids}
    names = next((a.column_names for a in parts.values() if a.column_names is not None), None)
    names = names if names is not None and len(names) > 1 else None
    return list(labels.build_label_matrices(list(parsed.values()), names)[0])


def concatenate_labels(parts: Sequence[Any]) -> np.ndarray:
    """Concatenates the result of `unify_label_parts`, and keeps ids and names as they are."""
    arrays = [np.asarray(part) for part in parts]
    if all(array.dtype == bool and array.ndim == 2 for array in arrays):
        return np.concatenate(arrays)
    if all(array.dtype.kind in "biuf" for array in arrays):
        return np.concatenate([labels.parse_labels(array).classes for array in arrays])  # type: ignore[union-attr]
    return np.fromiter((entry for array in arrays for entry in array.tolist()), object)
