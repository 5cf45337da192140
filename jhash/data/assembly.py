"""Joining the arrays of each role and part into one array for each role, with a split."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jhash.data import duplicates
from jhash.data.field_validation import convert_to_text
from jhash.data.label_parts import concatenate_labels, unify_label_parts
from jhash.data.layouts import PART_KEYS, WHOLE, Parts
from jhash.data.lazy_arrays import Shards, is_on_disk
from jhash.data.named_arrays import NamedArray, align_columns, align_rows, is_counter
from jhash.data.orientation import orient_blocks
from jhash.errors import InputError

# Larger data on disk is not read during loading, so it is not searched for copied rows.
_MAX_HASHED_BYTES = 2**30
_NON_IDENTITY_ROLES = ("labels", "ids", "captions")


@dataclasses.dataclass(frozen=True)
class Assembly:
    """One array for each role, the row indices of each part, and the features' orientation."""

    arrays: dict[str, NamedArray]
    split: dict[str, np.ndarray]
    has_items_as_columns: bool


def assemble_roles(
    roles: Mapping[str, Parts], items_as: str | None, first_class_id: int | None
) -> Assembly:
    """Orients `roles`, matches their rows and columns by name, and concatenates their parts."""
    whole = {role: parts[WHOLE] for role, parts in roles.items() if WHOLE in parts}
    divided = {role: parts for role, parts in roles.items() if role not in whole}
    names = [part for part in PART_KEYS if any(part in parts for parts in divided.values())]
    for part in names:
        if missing := [role for role, parts in divided.items() if part not in parts]:
            raise InputError(f"the {part} items have no {missing[0]}; name the keys of every part")
    blocks = {part: {role: parts[part] for role, parts in divided.items()} for part in names}
    blocks, has_items_as_columns = orient_blocks(blocks, items_as)
    split, row_count = {}, 0
    for part, block in blocks.items():
        blocks[part] = block = align_rows(block)
        sizes = {role: len(array.values) for role, array in block.items()}
        if len(set(sizes.values())) > 1:
            listing = ", ".join(f"{role} has {size}" for role, size in sizes.items())
            raise InputError(f"row counts differ among the {part} items: {listing}")
        split[part] = row_count + np.arange(min(sizes.values()))
        row_count += len(split[part])
    arrays = {
        role: _concatenate_parts(role, {part: blocks[part][role] for part in names}, first_class_id)
        for role in divided
    }
    if whole:
        counts = {WHOLE: row_count} if divided else None
        oriented, are_columns = orient_blocks({WHOLE: whole}, items_as, counts)
        arrays, has_items_as_columns = arrays | oriented[WHOLE], has_items_as_columns or are_columns
        arrays = align_rows({role: arrays[role] for role in roles})
    assembly = Assembly(arrays, split if len(split) > 1 else {}, has_items_as_columns)
    return _check_copied_rows(assembly, can_drop_rows=not whole)


def _concatenate_parts(role: str, parts: Parts, first_class_id: int | None) -> NamedArray:
    parts = align_columns(parts)
    arrays = list(parts.values())
    column_names = next((a.column_names for a in arrays if a.column_names is not None), None)
    values = {f"{part} {role} ({array.origin})": array.values for part, array in parts.items()}
    joined: Any
    if role == "labels":
        joined = concatenate_labels(unify_label_parts(parts, first_class_id))
    else:
        try:
            joined = Shards(list(values), values.__getitem__)
        except InputError as error:
            is_transposed = len({array.shape[0] for array in values.values()}) == 1
            hint = "; if the items are columns, pass --items_as=columns" * is_transposed
            raise InputError(f"{error}{hint}") from None
        if not any(map(is_on_disk, values.values())):
            joined = np.concatenate(list(values.values()))
    ids = [array.item_ids for array in arrays]
    # Row numbers that restart in each file do not identify items.
    has_ids = all(part is not None for part in ids) and sum(map(is_counter, ids)) < 2  # type: ignore[arg-type]
    detail_names = [name for name in arrays[0].details if all(name in a.details for a in arrays)]
    return arrays[0].replace(
        values=joined,
        item_ids=_concatenate_columns(ids) if has_ids else None,
        column_names=column_names,
        id_loaders={},
        details={n: _concatenate_columns([a.details[n] for a in arrays]) for n in detail_names},
    )


def _concatenate_columns(parts: list[Any]) -> np.ndarray:
    if len({part.dtype.kind in "biuf" for part in parts}) > 1:
        parts = [convert_to_text(part) for part in parts]
    return np.concatenate(parts)


def _check_copied_rows(assembly: Assembly, can_drop_rows: bool) -> Assembly:
    """Rejects queries that copy other rows, and merges a training set that samples the database."""
    arrays, split = assembly.arrays, assembly.split
    views = [array.values for role, array in arrays.items() if role not in _NON_IDENTITY_ROLES]
    row_count = sum(map(len, split.values()))
    if not (views and split) or any(len(array.values) != row_count for array in arrays.values()):
        return assembly
    disk_bytes = sum(math.prod(v.shape) * v.dtype.itemsize for v in views if is_on_disk(v))
    if disk_bytes > _MAX_HASHED_BYTES:
        return assembly
    hashes = duplicates.compute_row_hashes(views)
    ids = next((array.item_ids for array in arrays.values() if array.item_ids is not None), None)
    if "query" in split:
        if ids is not None:
            duplicates.check_queries_are_new(
                hashes + duplicates.compute_row_hashes([ids]), split, ids
            )
        duplicates.check_queries_are_new(hashes, split, None)
    if not can_drop_rows or not {"train", "database"} <= split.keys():
        return assembly
    if "labels" in arrays and arrays["labels"].values.dtype != object:
        hashes = hashes + duplicates.compute_row_hashes([arrays["labels"].values])
    rows, split = duplicates.merge_train_into_database(hashes, split)
    if len(rows) < row_count:
        arrays = {role: array.take_rows(rows) for role, array in arrays.items()}
    return dataclasses.replace(assembly, arrays=arrays, split=split)
