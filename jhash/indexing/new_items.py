"""Validation of the arguments that describe items to add to an index."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float16, UInt8

from jhash.errors import InputError
from jhash.hamming import bit_ops
from jhash.indexing.ids import Ids, validate_ids
from jhash.model import Model
from jhash.runtime.conversion import validate_features

Details = Mapping[str, Any]

_VECTOR_BATCH_VALUES = 2**22


@dataclasses.dataclass(frozen=True)
class NewItems:
    """Validated arrays with one row for each item."""

    codes: UInt8[np.ndarray, "n bytes"]
    ids: Ids | None
    details: Mapping[str, np.ndarray]
    vectors: Float16[np.ndarray, "n d"] | None


def add_batch_axis(rows: Any, item_rank: int = 1) -> tuple[Any, bool]:
    """Returns `rows` as a batch, and whether it was a single item of `item_rank` dimensions."""
    if not hasattr(rows, "shape"):
        try:
            rows = np.asarray(rows)
        except ValueError:
            raise InputError("the rows have different lengths; pass a matrix") from None
    is_single = len(rows.shape) == item_rank
    return (np.asarray(rows)[None] if is_single else rows), is_single


def validate_items(
    codes: Any, ids: Any, details: Details | None, vectors: Any, byte_count: int | None = None
) -> NewItems:
    """Returns the arguments of `Index.add`, for one item or a batch, as arrays of equal length."""
    codes = bit_ops.validate_codes(add_batch_axis(codes)[0], "codes", byte_count)
    if isinstance(ids, set | frozenset):
        raise InputError("ids is a set, which has no order; pass a list with one id for each code")
    if not isinstance(details, Mapping | None):
        raise InputError(f"details is a {type(details).__name__}; pass a dict of name to values")
    items = NewItems(
        codes,
        None if ids is None else validate_ids(ids),
        {name: _convert_detail(name, values) for name, values in (details or {}).items()},
        None if vectors is None else _convert_vectors(vectors),
    )
    columns = {f"values in details[{name!r}]": column for name, column in items.details.items()}
    for name, column in {"ids": items.ids, "vectors": items.vectors, **columns}.items():
        if column is not None and len(column) != len(codes):
            raise InputError(f"there are {len(codes)} codes and {len(column)} {name}")
    return items


def check_model_shapes(model: Model, byte_count: int, vectors: np.ndarray | None) -> None:
    """Raises `InputError` unless `model` gives codes of `byte_count` bytes and takes `vectors`."""
    if byte_count != -(-model.bits // 8):
        raise InputError(f"codes has {byte_count} bytes a row, but model has {model.bits} bits")
    item_shapes = dict(model.shapes)
    if vectors is not None and vectors.shape[1:] not in item_shapes.values():
        raise InputError(
            f"vectors has shape {vectors.shape}, but the model's items have the shapes "
            f"{item_shapes}; pass the features that were encoded"
        )


def _convert_detail(name: str, values: Any) -> np.ndarray:
    if not isinstance(name, str) or name == "codes":  # `Index.lookup` returns the codes under it.
        raise InputError(f"details has the key {name!r}; use a string other than 'codes'")
    if isinstance(values, np.ma.MaskedArray):
        values = values.tolist()
    elif hasattr(values, "to_pylist") and values.null_count:
        # NumPy would convert an Arrow array of integers with nulls to floats.
        values = values.to_pylist()
    if hasattr(values, "__array__"):
        array = np.atleast_1d(np.asarray(values))
    elif isinstance(values, Iterable) and not isinstance(values, str | bytes | os.PathLike):
        array = np.fromiter(values, object)
    else:
        array = np.array([values], object)
    if array.ndim != 1:
        raise InputError(f"details[{name!r}] has shape {array.shape}; pass one value for each item")
    return array


def _convert_vectors(given: Any) -> Float16[np.ndarray, "n d"]:
    vectors = validate_features(add_batch_axis(given)[0], "vectors")
    if len(vectors.shape) != 2:
        raise InputError(f"vectors has shape {vectors.shape}; pass [items, dimensions]")
    converted = np.empty(vectors.shape, np.float16)
    batch_size = max(_VECTOR_BATCH_VALUES // vectors.shape[1], 1)
    limits = np.finfo(np.float16)
    for start in range(0, len(converted), batch_size):
        batch = vectors[start : start + batch_size]
        batch = np.asarray(batch.toarray() if hasattr(batch, "toarray") else batch, np.float32)
        peaks = np.abs(batch).max(axis=1)
        is_valid = (peaks == 0) | ((peaks >= limits.smallest_normal) & (peaks <= limits.max))
        if not is_valid.all():
            raise InputError(
                f"row {start + is_valid.argmin()} of vectors has the magnitude "
                f"{peaks[is_valid.argmin()]:.3g}, which float16 cannot hold; scale the vectors"
            )
        converted[start : start + batch_size] = batch
    return converted
