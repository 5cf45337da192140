"""Numbers and vectors from the text cells of a table column."""

import contextlib
import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jhash.data.label_cells import MISSING_CELLS
from jhash.data.readers.list_columns import RowLocator
from jhash.errors import InputError

# These patterns are valid for both `re` and Arrow's RE2.
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}%s\d{3}$"
_WRAPPERS = r"[A-Za-z_][\w.]*\(|,\s*(dtype|device|shape|grad_fn|requires_grad)=[\s\S]*$"
_BRACKETS = r"[\[\]{}()'\"]"
_VECTOR_START = re.compile(r"([A-Za-z_][\w.]*\(|[\[{(]\s*)+['\"]?([-+]?\.?\d|nan\b|NaN\b)")
_BARE_VECTOR = re.compile(r"([-+]?[\d.]+([eE][-+]?\d+)?[\s,;|]+){2,}[-+]?[\d.]+([eE][-+]?\d+)?")
# A number with a unit or digit groups is an error, so that its column is not skipped as text.
_FORMATTED_NUMBER = re.compile(r"[-+(]?[$€£]?\s*\d[\d.,'\s]*[%$€£)]?")


def is_number(cell: str) -> bool:
    """Returns True for a number with a decimal point or comma, and for true and false."""
    try:
        float(_normalize_number(cell))
    except ValueError:
        return False
    return "_" not in cell  # Python accepts 1_000, which in a table is an id.


def is_vector(cell: str) -> bool:
    """Returns True for a list of numbers as JSON, Python, NumPy, PyTorch or SQL writes it."""
    if _VECTOR_START.match(cell):
        tokens = re.sub(f"{_WRAPPERS}|{_BRACKETS}|[,;]", " ", cell[:200]).split()
        return cell[-1] in "]})" and 2 * sum(map(is_number, tokens)) > len(tokens) > (
            cell[0] == "("
        )
    return _BARE_VECTOR.fullmatch(cell) is not None


def classify_cells(cells: Sequence[str]) -> str:
    """Returns "vector" or "number" if at least half of `cells` are, or else "text" or "empty"."""
    if not cells:
        return "empty"
    if 2 * sum(map(is_vector, cells[:8])) >= len(cells[:8]):
        return "vector"
    number_count = sum(is_number(c) or bool(_FORMATTED_NUMBER.fullmatch(c)) for c in cells)
    return "number" if 2 * number_count >= len(cells) else "text"


def drop_missing_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns the cells that are neither empty nor a marker such as NULL."""
    return cells.filter(pc.invert(_is_missing(cells)))


def has_decimal_comma(cells: pa.ChunkedArray) -> bool:
    """Returns True if a cell has a comma that cannot separate thousands."""
    if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
        return False
    with_comma = cells.filter(pc.match_substring_regex(cells, r"^[^,.]*,[^,.]*$"))
    return not pc.all(pc.match_substring_regex(with_comma, _THOUSANDS % ","), min_count=0).as_py()


def parse_number_cells(
    cells: pa.ChunkedArray, locate_row: RowLocator, has_decimal_commas: Callable[[], bool]
) -> np.ndarray:
    """Returns `cells` as int64 or float64.

    Args:
        has_decimal_commas: tells whether the table's commas are known to be decimal marks.
    """
    for data_type in (pa.int64(), pa.float64()):
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(data_type).to_numpy()
    values = cells.fill_null("").to_pylist()
    separator = "." if has_decimal_commas() else ","
    for row, cell in enumerate(values):
        if not is_number(cell):
            problem = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
            raise InputError(
                f"{locate_row(row)}: {problem}; fix it, or select the features with "
                "--feature_columns"
            )
        if separator in cell and re.match(_THOUSANDS % re.escape(separator), cell):
            raise InputError(
                f"{locate_row(row)}: the {separator!r} in {cell!r} may mark decimals or "
                "thousands; save numbers with a decimal point and no thousands separator"
            )
    return np.array([float(_normalize_number(cell)) for cell in values])


def parse_vector_cells(cells: pa.ChunkedArray, locate_row: RowLocator) -> pa.ChunkedArray:
    """Returns `cells` as lists of float64. A missing cell gives an empty list."""
    chunks, start = [], 0
    for chunk in cells.chunks:
        chunk = pc.if_else(_is_missing(chunk), None, chunk)
        try:  # JSON and pgvector, in one pass.
            tokens = pc.split_pattern(pc.ascii_trim(chunk, "[]{}"), ",")
            values = pc.ascii_trim_whitespace(tokens.flatten()).cast(pa.float64())
        except pa.ArrowInvalid:
            tokens = _split_vector_cells(chunk, lambda row, start=start: locate_row(start + row))  # type: ignore[misc]
            values = tokens.flatten().cast(pa.float64())
        chunks.append(pa.ListArray.from_arrays(tokens.offsets, values))
        start += len(chunk)
    return pa.chunked_array(chunks)


def _split_vector_cells(cells: pa.Array, locate_row: RowLocator) -> pa.Array:
    for pattern, problem in (
        (r"\.\.\.", "'...' is not a number: the vector was abbreviated; save it with tolist()"),
        (r"\][\s,]*\[", "the cell holds several vectors; pool them into one"),
        (r",\s*,", "the vector has an empty entry"),
    ):
        if (row := pc.index(pc.match_substring_regex(cells, pattern), True).as_py()) >= 0:
            raise InputError(f"{locate_row(row)}: {problem}")
    cells = pc.replace_substring_regex(cells, f"{_WRAPPERS}|{_BRACKETS}|[,;|]", " ")
    cells = pc.ascii_trim_whitespace(cells)
    tokens = pc.ascii_split_whitespace(pc.if_else(pc.equal(cells, ""), None, cells))
    try:
        tokens.flatten().cast(pa.float64())
    except pa.ArrowInvalid as error:
        for row, entries in enumerate(tokens.to_pylist()):
            if invalid := [entry for entry in entries or () if not is_number(entry)]:
                raise InputError(
                    f"{locate_row(row)}: {invalid[0][:40]!r} is not a number"
                ) from None
        raise InputError(f"{locate_row(0)} or a later row: {error}") from None
    return tokens


def _is_missing(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    return pc.is_in(cells, pa.array(sorted(MISSING_CELLS), cells.type))


def _normalize_number(cell: str) -> str:
    cell = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    return {"true": "1", "false": "0"}.get(cell.lower(), cell)
