"""Reading binary codes that any framework saved."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import UInt8

from jhash import limits
from jhash.data import layouts
from jhash.data.label_parts import unify_label_parts
from jhash.data.lazy_arrays import iterate_blocks
from jhash.data.named_arrays import NamedArray, align_columns, align_rows
from jhash.data.orientation import orient_blocks
from jhash.data.sources import open_source
from jhash.errors import InputError
from jhash.storage.paths import PathLike

_PARTS = ("query", "database")


def read_codes(
    path: PathLike, *, items: int | None = None, packed: bool | None = None
) -> tuple[UInt8[np.ndarray, "items bytes"], int]:
    """Returns packed codes and their length in bits, from any file that `read_array` reads.

    Args:
        items: the number of codes, which decides whether they are rows or columns.
        packed: whether a value is eight bits, or one bit as 0/1 or -1/+1. It is required for a
            uint8 array, which could be either. Other types hold one bit in each value by default.
            Signed bytes are offset binary: -128 is the byte 0.
    """
    array = _read_file(path, "features").values
    if array.ndim == 1 and items is not None:
        array = np.asarray(array)[:, None]
    if array.ndim == 2 and items is not None and len(array) != items:
        if array.shape[1] != items:
            raise InputError(f"{path} has shape {array.shape}, but there are {items} items")
        array = np.asarray(array).T
    return _convert_codes({str(path): array}, packed)[str(path)]


def read_scoring_files(
    code_paths: tuple[PathLike, PathLike],
    relevance_paths: tuple[PathLike | None, PathLike | None],
    packed: bool | None = None,
    *,
    are_labels: bool | None = None,
    items_as: str | None = None,
    first_class_id: int | None = None,
) -> tuple[list[np.ndarray], list[Any], int]:
    """Returns the query and database codes, their labels or features, and the code length in bits.

    Args:
        code_paths: the query and database codes, with items as rows or columns.
        relevance_paths: the query and database labels or features, or None for both.
        packed: as for `read_codes`.
        are_labels: whether `relevance_paths` hold labels. By default, a table does if it has a
            label column or no other numbers.
        items_as, first_class_id: as for `load_dataset`.
    """
    role = {True: "labels", False: "features", None: None}[are_labels]
    blocks = {}
    for part, code_path, path in zip(_PARTS, code_paths, relevance_paths, strict=True):
        codes = _read_file(code_path, "features")
        if codes.values.ndim == 1 and path:
            codes = codes.replace(values=np.asarray(codes.values)[:, None])
        key = "features" if are_labels is False else "labels"
        blocks[part] = {"codes": codes} | ({key: _read_file(path, role)} if path else {})
    blocks, _ = orient_blocks(blocks, items_as)
    relevance = {}
    for part, block in blocks.items():
        blocks[part] = block = align_rows(block)
        codes, *others = block.values()
        for other in others:
            if len(other.values) != len(codes.values):
                raise InputError(
                    f"{codes.origin} has shape {codes.values.shape}, but {other.origin} has "
                    f"{len(other.values)} items"
                )
            relevance[part] = other
    arrays = {
        f"{block['codes'].origin} ({part})": block["codes"].values for part, block in blocks.items()
    }
    (query_codes, query_bits), (database_codes, bits) = _convert_codes(arrays, packed).values()
    if query_bits != bits:
        raise InputError(
            f"the query codes have {query_bits} bits and the database codes {bits}; give codes of "
            "one model, and pass --items_as=columns if the items are columns"
        )
    relevance = align_columns(relevance)
    values = [array.values for array in relevance.values()]
    if are_labels or (are_labels is None and any(v.shape[1:] in ((), (1,)) for v in values)):
        values = unify_label_parts(relevance, first_class_id)
    return [query_codes, database_codes], values, bits


def _read_file(path: PathLike, role: str | None) -> NamedArray:
    source, key = open_source(path)
    if role is None:
        has_labels = source.roles and (source.roles.has_labels or not source.roles.has_features)
        role = "labels" if has_labels else "values"
    return source.read_named(key, role, layouts.WHOLE_KEYS["labels"] if role == "labels" else ())


def _convert_codes(
    arrays: Mapping[str, Any], packed: bool | None
) -> dict[str, tuple[np.ndarray, int]]:
    """Returns the packed codes and bit count of each of `arrays`, which are named by file."""
    for name, array in arrays.items():
        if array.ndim != 2 or 0 in array.shape or array.dtype.kind not in "biuf":
            raise InputError(f"{name} is {array.dtype} of shape {array.shape}; give [items, bits]")
        if packed is None and array.dtype == np.uint8:
            raise InputError(
                f"{name} is uint8, so it could hold codes of {array.shape[1]} bits or packed codes "
                f"of {8 * array.shape[1]}; say which with --nopacked or --packed"
            )
        if (bits := array.shape[1] * (8 if packed else 1)) > limits.MAX_BITS:
            raise InputError(
                f"{name} has codes of {bits} bits, and the limit is {limits.MAX_BITS}; "
                "if its items are columns, give their labels or transpose it"
            )
    if not packed:
        return {
            name: (np.concatenate([_pack_bits(b, name) for b in iterate_blocks(a)]), a.shape[1])
            for name, a in arrays.items()
        }
    offsets = {name: _find_byte_offset(array, name) for name, array in arrays.items()}
    # Values from 0 to 127 fit both conventions, so such a file follows the other one.
    default_offset = next((offset for offset in offsets.values() if offset is not None), 0)
    result = {}
    for name, array in arrays.items():
        offset = default_offset if offsets[name] is None else offsets[name] or 0
        blocks = [(b.astype(np.int16) + offset).astype(np.uint8) for b in iterate_blocks(array)]
        result[name] = np.concatenate(blocks), 8 * array.shape[1]
    return result


def _find_byte_offset(array: Any, name: str) -> int | None:
    """Returns 128 for signed bytes, 0 for unsigned bytes, or None if the values fit both."""
    if array.dtype == np.uint8:
        return 0
    minimum, maximum, is_integer = np.inf, -np.inf, True
    for block in iterate_blocks(array):
        minimum, maximum = min(minimum, float(block.min())), max(maximum, float(block.max()))
        is_integer &= block.dtype.kind in "iu" or (block.dtype != bool and (block % 1 == 0).all())
    is_signed = array.dtype == np.int8 or minimum < 0
    low, high = (-128, 127) if is_signed else (0, 255)
    if not is_integer or minimum < low or maximum > high or (minimum, maximum) == (-1, 1):
        raise InputError(
            f"{name} holds {array.dtype} values from {minimum:g} to {maximum:g}, not bytes (0 to "
            "255, or -128 to 127 as in int8); if it holds bits, use --nopacked"
        )
    return 128 if is_signed else 0 if maximum > 127 else None


def _pack_bits(block: np.ndarray, name: str) -> np.ndarray:
    ones = block == 1
    # MATLAB's sign() leaves some zeros among -1 and +1; they are 0 bits here too.
    if (invalid := block[~(ones | (block == 0) | (block == -1))]).size:
        raise InputError(
            f"{name} holds {invalid[0]}, which is not 0/1 or -1/+1; "
            "save the signs of real values, and use --packed for bytes"
        )
    return np.packbits(ones, axis=1)
