"""Deciding, once for all related arrays, whether items are rows or columns."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jhash.data.lazy_arrays import is_on_disk
from jhash.data.named_arrays import NamedArray
from jhash.errors import InputError, check_choice

ORIENTATIONS = ("rows", "columns")
# The arrays of each part of a split, by role.
Blocks = dict[str, dict[str, NamedArray]]


def orient_blocks(
    blocks: Blocks, items_as: str | None = None, row_counts: Mapping[str, int] | None = None
) -> tuple[Blocks, bool]:
    """Returns `blocks` with one row for each item, and whether the features had items as columns.

    The item count of a part is a size that all its arrays share, and that gives each role one
    width in all parts. A square array follows the other arrays. If no count fits, nothing is
    transposed, and the caller reports the mismatch.

    Args:
        items_as: "rows" or "columns", the orientation of the features if it is known.
        row_counts: the item count of the parts for which it is known.
    """
    if items_as is not None:
        check_choice("items_as", items_as, ORIENTATIONS)
    for role, array in (item for block in blocks.values() for item in block.items()):
        if not array.values.ndim:
            raise InputError(f"{role} ({array.origin}) is a scalar; give one row for each item")
    candidates = [
        _list_item_counts(block, items_as, (row_counts or {}).get(part))
        for part, block in blocks.items()
    ]
    choices = [dict(zip(blocks, counts, strict=True)) for counts in itertools.product(*candidates)]
    counts = next((c for c in choices if _has_equal_widths(blocks, c)), choices[0])
    # Whether each matrix that is not square has items as columns, by role.
    votes: dict[str, set[bool]] = {}
    for part, block in blocks.items():
        for role, array in block.items():
            shape = array.values.shape
            if len(shape) == 2 and min(shape) > 1 and shape[0] != shape[1]:
                votes.setdefault(role, set()).add(shape[0] != counts[part] == shape[1])
    view_votes = set().union(*(vote for role, vote in votes.items() if role != "labels"))
    if items_as is not None:
        view_votes = {items_as == "columns"}

    def orient_array(role: str, array: NamedArray, count: int | None) -> NamedArray:
        shape = array.values.shape
        is_transposed = shape[0] != count == shape[-1]
        if len(shape) == 2 and shape[0] == shape[1] > 1:
            evidence = votes.get(role) or view_votes or votes.get("labels", set())
            if items_as is None and (array.id_column is not None or array.column_names is not None):
                evidence = votes.get(role, set())
            if role == "labels" and (axis := _find_one_hot_item_axis(array.values)) is not None:
                evidence = {axis == 1}
            if len(evidence) > 1:
                raise InputError(
                    f"{array.origin} is square, and the other arrays have items both as rows and "
                    "as columns; pass --items_as=rows or --items_as=columns"
                )
            is_transposed = evidence == {True}
        array = array.transpose() if is_transposed else array
        return array.replace(values=_convert_to_channels_last(array.values))

    oriented = {
        part: {role: orient_array(role, array, counts[part]) for role, array in block.items()}
        for part, block in blocks.items()
    }
    return oriented, view_votes == {True}


def _list_item_counts(
    block: Mapping[str, NamedArray], items_as: str | None, row_count: int | None
) -> list[Any]:
    """Returns the possible item counts of `block` in order of preference, or [None]."""
    shapes = {role: array.values.shape for role, array in block.items()}
    is_matlab = any(array.is_matlab for array in block.values())
    first = next(iter(shapes.values()), (0,))
    views = [shape for role, shape in shapes.items() if role != "labels" and len(shape) > 1]
    if row_count is not None:
        counts = [row_count]
    elif items_as is not None and views:
        counts = [views[0][0 if items_as == "rows" else -1]]
    elif "labels" in shapes:
        # Only a wide label matrix can have one column for each item.
        shape = shapes["labels"]
        counts = [max(shape), shape[0]] if is_matlab else [shape[0], max(shape)]
        if (axis := _find_one_hot_item_axis(block["labels"].values)) is not None:
            counts.insert(0, shape[axis])
    else:
        counts = [shape[0] for shape in shapes.values() if len(shape) == 1][:1]
        if is_matlab and all(len(shape) == 4 for shape in shapes.values()):
            counts += [shape[3] for shape in shapes.values() if shape[2] == 3 != shape[3]]
        counts += [first[0]] * all(shape[0] == first[0] for shape in shapes.values())
        # Otherwise, a view with one row missing would be taken for a transposed one.
        is_longest = all(max(shape) == max(first) for shape in shapes.values())
        counts += [max(first)] * (is_longest and (is_matlab or len(shapes) > 1))
        counts += [first[-1]] * (is_matlab and len(shapes) == 1)
    valid = [n for n in counts if all(n in (shape[0], shape[-1]) for shape in shapes.values())]
    return list(dict.fromkeys(valid)) or [None]


def _find_one_hot_item_axis(labels: Any) -> int | None:
    """Returns the only axis along which each item of a label matrix has exactly one label."""
    if labels.ndim != 2 or min(labels.shape) < 2 or labels.dtype.kind not in "biuf":
        return None
    matrix = np.asarray(labels) == 1
    axes = [axis for axis in (0, 1) if (matrix.sum(axis=1 - axis) == 1).all()]
    return axes[0] if len(axes) == 1 else None


def _has_equal_widths(blocks: Blocks, counts: Mapping[str, int | None]) -> bool:
    widths: dict[str, set[int]] = {}
    for part, block in blocks.items():
        for role, array in block.items():
            if len(shape := array.values.shape) == 2:
                widths.setdefault(role, set()).add(shape[0 if shape[0] != counts[part] else 1])
    return all(len(sizes) == 1 for sizes in widths.values())


def _convert_to_channels_last(values: Any) -> Any:
    if not isinstance(values, np.ndarray):
        return values
    if values.ndim == 4 and values.shape[1] in (1, 3) and values.shape[3] not in (1, 3):
        values = np.moveaxis(values, 1, 3)
    return values if is_on_disk(values) else np.ascontiguousarray(values)
