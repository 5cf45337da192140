"""Conversion of every label format to a boolean matrix with one column for each class."""

import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from jhash import limits
from jhash.errors import InputError, JhashWarning

LabelMatrix = Bool[np.ndarray, "items classes"]
NO_LABEL = -1
_INTEGER = re.compile(r"-?[0-9]{1,18}")


class LabelPairs(NamedTuple):
    """Labels in coordinate form: the row and the class (an id or a name) of each label."""

    row_count: int
    rows: np.ndarray
    classes: np.ndarray


def label_matrix(
    *labels: Any, classes: int | Sequence[str] | np.ndarray | None = None
) -> tuple[LabelMatrix, ...]:
    """Returns each of `labels` as a boolean `[items, classes]` matrix, over the same classes.

    Args:
        labels: class ids (`[n]` or a column), names (`"sky|sea"` or a list for several), or a 0/1
            or -1/+1 matrix, dense or sparse. An empty name means no label, and so does the id -1,
            unless the ids are exactly -1 and +1.
        classes: the number or the names of the columns. A matrix among `labels` also fixes their
            number. Id i is then column i, or column i - 1 if the largest id equals that number.
            By default, the columns are the ids or names that occur, sorted.
    """
    return build_label_matrices(labels, classes)[0]


def build_label_matrices(
    labels: Sequence[Any], classes: int | Sequence[str] | np.ndarray | None = None
) -> tuple[tuple[LabelMatrix, ...], np.ndarray]:
    """Returns the result of `label_matrix`, and the id or name of each column."""
    parsed = [parse_labels(part) for part in labels]
    names = None
    widths = {part.shape[1] for part in parsed if isinstance(part, np.ndarray)}
    if classes is not None and np.ndim(classes):
        names = np.array([normalize_name(name) for name in np.asarray(classes, str)])
        widths.add(len(names))
    elif classes is not None:
        widths.add(int(np.asarray(classes)))
    if len(widths) > 1:
        raise InputError(
            f"the labels and classes disagree: {' and '.join(map(str, sorted(widths)))} classes; "
            "give each label matrix the shape [items, classes]"
        )
    pairs = {i: part for i, part in enumerate(parsed) if isinstance(part, LabelPairs)}
    values = [np.unique(part.classes) for part in pairs.values() if part.classes.size]
    are_names = [part.dtype.kind == "U" for part in values]
    if any(are_names) and all(map(are_integers, values)):
        # Digit strings are ids if they have to match ids, a class count or other names.
        is_named = not widths if names is None else all(np.isin(v, names).all() for v in values)
        if not (all(are_names) and is_named):
            values, are_names = [part.astype(np.int64) for part in values], []
            for i, part in pairs.items():
                parsed[i] = part._replace(classes=part.classes.astype(np.int64))
    if len(set(are_names)) > 1:
        raise InputError("some labels are names and some are ids; use one format for all")
    present = np.unique(np.concatenate(values)) if values else np.zeros(0, np.int64)
    class_count = widths.pop() if widths else None
    if present.dtype.kind == "U":
        columns = _choose_name_columns(present, class_count, names)
    else:
        columns = _choose_id_columns(present, class_count)
    matrices = (
        part if isinstance(part, np.ndarray) else fill_label_matrix(part, columns)
        for part in parsed
    )
    return tuple(matrices), columns


def parse_labels(labels: Any) -> LabelMatrix | LabelPairs:
    """Returns a label matrix as booleans, and ids or names in coordinate form."""
    if isinstance(labels, LabelPairs):
        return labels
    if hasattr(labels, "toarray"):
        limits.check_memory("a label matrix", np.prod(labels.shape, dtype=float), "drop classes")
        is_binary = min(labels.shape) > 1 and np.isin(labels.tocoo().data, (-1, 0, 1)).all()
        labels = (labels > 0).toarray() if is_binary else labels.toarray()
    try:
        array = np.asarray(labels)
    except ValueError:  # Lists of different lengths.
        array = np.fromiter(labels, object)
    if array.dtype.kind == "U" and isinstance(labels, list | tuple):
        array = np.array(labels, object)  # NumPy converts NaN among strings to "nan".
    if array.ndim not in (1, 2):
        raise InputError(f"labels have shape {array.shape}; give [items] or [items, classes]")
    if array.dtype == object and all(isinstance(x, int | float | np.number) for x in array.flat):
        array = np.array(array.tolist())
    if array.dtype.kind in "OSUT":
        return _parse_label_lists(array)
    if array.ndim == 2 and array.dtype == bool:
        return array
    if array.ndim == 2 and array.shape[1] != 1:
        matrix = array == 1
        if (matrix | (array == 0) | (array == -1)).all():
            return matrix
        if len(array) != 1:
            raise InputError(
                f"a label matrix of shape {array.shape} holds values from {array.min()} to "
                f"{array.max()}; give 0/1 or -1/+1 [items, classes], or one id for each item"
            )
    return LabelPairs(array.size, np.arange(array.size), _convert_to_ids(array.ravel()))


def fill_label_matrix(pairs: LabelPairs, columns: np.ndarray) -> LabelMatrix:
    """Returns the matrix whose column j marks the items of class `columns[j]`."""
    limits.check_memory(
        f"a matrix of {pairs.row_count:,} items by {len(columns):,} classes",
        pairs.row_count * len(columns),
        "check that the labels are classes and not item ids",
    )
    matrix = np.zeros((pairs.row_count, len(columns)), bool)
    if pairs.classes.size:
        is_known, order = np.isin(pairs.classes, columns), np.argsort(columns)
        indices = order[np.searchsorted(columns[order], pairs.classes[is_known])]
        matrix[pairs.rows[is_known], indices] = True
    return matrix


def check_same_first_id(parts: Mapping[str, Any], has_flag: bool = True) -> None:
    """Raises `InputError` if the ids of one part count from 0 and those of another from 1.

    Args:
        has_flag: whether the caller skips this check for --first_class_id.
    """
    ids = {}
    for name, labels in parts.items():
        pairs = parse_labels(labels)
        if isinstance(pairs, LabelPairs) and pairs.classes.dtype.kind == "i":
            ids[name] = np.setdiff1d(pairs.classes, [NO_LABEL])
    ids = {name: values for name, values in ids.items() if values.size}
    max_id = max((values[-1] for values in ids.values()), default=0)
    from_zero = [name for name, values in ids.items() if values[0] == 0 and values[-1] < max_id]
    from_one = [name for name, values in ids.items() if values[0] > 0 and values[-1] == max_id]
    if not (from_zero and from_one) or any(v[0] <= 0 and v[-1] == max_id for v in ids.values()):
        return
    low, high = ids[from_zero[0]], ids[from_one[0]]
    # Parts with disjoint classes are a zero-shot split.
    if max(len(low), len(high)) == max_id and np.isin(low, high).any():
        raise InputError(
            f"of the {from_zero[0]} and {from_one[0]} labels, one counts from 0 and the other "
            "from 1; make them agree" + ", or pass --first_class_id=0 if they do" * has_flag
        )


def normalize_name(name: str) -> str:
    """Returns `name` in Unicode NFC, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def are_integers(values: Iterable[Any]) -> bool:
    """Returns True if each of `values` is an integer or the decimal text of one."""
    return all(_INTEGER.fullmatch(str(value)) for value in values)


def _parse_label_lists(array: np.ndarray) -> LabelPairs:
    rows, values = [], []
    for row, entry in enumerate(array.tolist()):
        for value in entry if isinstance(entry, list | tuple | set | np.ndarray) else [entry]:
            if isinstance(value, bytes):
                value = value.decode(errors="surrogateescape")
            if isinstance(value, str):
                classes = [name for name in map(normalize_name, value.split("|")) if name]
            else:  # None and NaN represent an empty cell.
                classes = [] if value is None or value != value else [value]
            values += classes
            rows += [row] * len(classes)
    flat = np.array(values)
    flat = flat if flat.dtype.kind == "U" else _convert_to_ids(flat)
    pairs = LabelPairs(len(array), np.array(rows, int), flat)
    if flat.dtype.kind == "U":
        is_labelled = flat != str(NO_LABEL)
        if not is_labelled.all() and set(values) != {"-1", "1"}:
            return LabelPairs(len(array), pairs.rows[is_labelled], flat[is_labelled])
    return pairs


def _convert_to_ids(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise InputError(f"labels have dtype {values.dtype}; give whole numbers or names")
    with np.errstate(invalid="ignore"):
        ids = values.astype(np.int64)
    if (invalid := values[ids != values]).size:
        raise InputError(f"labels hold {invalid[0]}; class ids must be whole numbers within int64")
    return ids


def _choose_name_columns(
    present: np.ndarray, class_count: int | None, names: np.ndarray | None
) -> np.ndarray:
    if names is not None:
        if (unknown := np.setdiff1d(present, names)).size:
            raise InputError(f"label {str(unknown[0])!r} is not a class name; add it to them")
        return names
    if class_count not in (None, len(present)):
        raise InputError(
            f"the labels name {len(present)} classes but there are {class_count}, so names cannot "
            "be matched to columns; give class ids or a label matrix"
        )
    if are_integers(present):
        return present[np.argsort(present.astype(np.int64), kind="stable")]
    by_folded_name: dict[str, str] = {}
    for name in present.tolist():
        if (other := by_folded_name.setdefault(name.casefold(), name)) != name and len(name) > 1:
            warnings.warn(
                f"labels {other!r} and {name!r} count as two classes", JhashWarning, stacklevel=2
            )
    return present


def _choose_id_columns(present: np.ndarray, class_count: int | None) -> np.ndarray:
    if present.tolist() == [-1, 1] and class_count in (None, 2):
        return present
    present = present[present != NO_LABEL]
    if class_count is None:
        return present
    for first in (0, 1):
        if ((first <= present) & (present < first + class_count)).all():
            return np.arange(first, first + class_count)
    if len(present) == class_count:
        return present
    raise InputError(
        f"class ids run from {present[0]} to {present[-1]} but there are {class_count} classes; "
        f"number them from 0 to {class_count - 1}"
    )
