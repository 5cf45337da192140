"""Matching a data set's labels to its class names, class vectors and class distances."""

import itertools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jhash.data import labels as label_formats
from jhash.data.field_validation import convert_to_text
from jhash.data.label_cells import parse_label_cells
from jhash.data.label_parts import choose_class_ids
from jhash.data.labels import NO_LABEL, LabelPairs, are_integers, normalize_name
from jhash.data.named_arrays import NamedArray, find_indices, normalize_keys
from jhash.data.readers.column_names import is_id_name, normalize_column_name
from jhash.data.readers.text_table import DelimitedText, open_text, read_utf8
from jhash.errors import InputError

_HEADER_NAME = re.compile(r"name|(class|classe|label|category|categorie)(_?name)?")
_MAX_HEADER_LINES = 4
_NUMBERED_LINE = re.compile(r"(\d{1,9})\s*[\s:,;]\s*(\S.*)")


class ClassNames(NamedTuple):
    """Class names, their ids if the file lists them, and whether the first may be a header."""

    names: np.ndarray
    ids: np.ndarray | None = None
    may_have_header: bool = False


def read_class_names(path: Path) -> ClassNames:
    """Reads a text file with a name on each line, or a CSV or TSV table of names and ids."""
    if path.suffix.lower() in (".csv", ".tsv"):
        data = read_utf8(path)
        texts = [DelimitedText(str(path), data, separator) for separator in "\t;,"]
        text = next((t for t in texts if all(len(r.cells) > 1 for r in t.top_rows[-2:])), texts[-1])
        rows = [[*map(normalize_name, row.cells)] for row in text.iterate_rows()]
        if len(rows) == 1:
            rows = [[cell] for cell in rows[0]]
        # A title and other rows above the table have another width.
        table = [*itertools.dropwhile(lambda row: len(row) != len(rows[-1]), rows)]
        if len(table) > 1 and len(table[0]) > 1 and len({*map(len, table)}) == 1:
            return _parse_class_table(table)
        lines = [text.separator.join(row) for row in rows]
    else:
        with open_text(path) as file:
            lines = [normalize_name(line) for line in file if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty; give one class name on each line")
    for start in (0, 1):
        matches = [_NUMBERED_LINE.fullmatch(line) for line in lines[start:]]
        if len(matches) > 1 and all(matches):
            ids = np.array([int(match[1]) for match in matches if match])
            if ids.min() <= 1 and len(set(ids)) == len(ids):
                names = np.array([match[2] for match in matches if match])
                return ClassNames(names[np.argsort(ids)], np.sort(ids))
    return ClassNames(np.array(lines), may_have_header=True)


def match_classes(
    labels: NamedArray,
    stored_names: np.ndarray | None,
    class_names: ClassNames | None,
    class_arrays: dict[str, NamedArray],
    unseen: np.ndarray | None,
    first_class_id: int | None,
    has_items_as_columns: bool,
    stored_fields: Collection[str] = (),
) -> dict[str, Any]:
    """Returns the Dataset fields labels, unseen, class_names, class_vectors and class_hops.

    Args:
        stored_names: the names that the data's own file gives to the classes.
        class_names: the user's names, which replace `stored_names`.
        class_arrays: class_vectors and class_hops, as far as they exist.
        first_class_id: the id of the first class, if the user has said.
        stored_fields: those of `class_arrays` whose rows follow `stored_names`. The rows of the
            others follow `class_names`, unless they have names of their own.
    """
    parsed = label_formats.parse_labels(labels.values)
    if labels.column_names is not None and len(labels.column_names) > 1:
        stored_names = labels.column_names
    names, class_ids = stored_names, None
    if class_names is not None:
        class_names = _drop_header(class_names, parsed, stored_names)
        names, class_ids = class_names.names, class_names.ids
        if stored_names is not None:
            names = _rename_classes(stored_names, class_names, first_class_id)
            class_ids = None
    if labels.values.dtype.kind == "U" and labels.values.size == len(labels.values):
        cells = np.ravel(labels.values)
        if names is None or not np.isin(cells, names).all():  # A string may be a list of labels.
            parsed = label_formats.parse_labels(parse_label_cells(cells.tolist(), labels.origin))
    is_named = isinstance(parsed, LabelPairs) and not are_integers(np.unique(parsed.classes))
    if isinstance(parsed, LabelPairs) and parsed.classes.dtype.kind == "U" and not is_named:
        is_named = names is not None and bool(np.isin(parsed.classes, names).all())
        parsed = parsed if is_named else parsed._replace(classes=parsed.classes.astype(np.int64))
    if names is None and is_named:
        names = label_formats.build_label_matrices([parsed])[1]
    fields: dict[str, Any] = {}
    for field, array in class_arrays.items():
        if field == "class_vectors" and _has_classes_as_header(array, names):
            array = array.transpose()
        counts = _list_class_counts(parsed, names if class_names is None else class_names.names)
        array = _orient_class_array(
            array, counts, has_items_as_columns and field != "class_hops", labels
        )
        if array.item_ids is None and stored_names is not None and field not in stored_fields:
            array = _name_class_rows(array, class_names)
            if field == "class_hops":
                array = array.replace(column_names=array.item_ids)
        array, names, class_ids = _order_class_rows(array, names, class_ids)
        if field == "class_hops" and array.column_names is not None and names is not None:
            array = array.replace(
                values=array.values[:, _find_classes(array.column_names, names, array)]
            )
        fields[field] = np.asarray(array.values)
    if names is not None:
        fields["class_names"] = names
    class_counts = {len(np.atleast_1d(value)) for value in fields.values()}
    if isinstance(parsed, LabelPairs) and not is_named and len(class_counts) == 1:
        if class_ids is None and names is not None and are_integers(names):
            # Numeric names are the ids themselves, unless the ids can be column indices.
            is_index = parsed.classes.max(initial=0) < len(names)
            if not is_index and np.isin(parsed.classes, [NO_LABEL, *map(int, names)]).all():
                class_ids = names.astype(np.int64)
        if class_ids is None:
            (count,) = class_counts
            may_have_header = class_names is not None and class_names.may_have_header
            if may_have_header and len(fields) == 1 and first_class_id is None:
                _check_no_header(parsed, count, labels.origin)
            class_ids = choose_class_ids(parsed.classes, count, first_class_id, labels)
        if class_ids is not None:
            return fields | _map_ids_to_columns(parsed, unseen, class_ids)
    return fields | {"labels": parsed, "unseen": unseen}


def _parse_class_table(rows: list[list[str]]) -> ClassNames:
    headers = [[*map(normalize_column_name, row)] for row in rows[:_MAX_HEADER_LINES]]
    starts = [i for i, names in enumerate(headers) if any(map(_HEADER_NAME.fullmatch, names))]
    start = next((i for i in starts if not any(map(str.isdecimal, rows[i]))), 0)
    header, rows = headers[start], rows[min(start, len(rows) - 2) :]
    columns = list(zip(*rows[1:], strict=True))
    id_index = next((i for i, cells in enumerate(columns) if are_integers(cells)), None)
    text_indices = [i for i in range(len(columns)) if not are_integers(columns[i])] or [
        len(columns) - 1
    ]
    name_index = next((i for i in text_indices if _HEADER_NAME.fullmatch(header[i])), None)
    if name_index is None:
        name_index = next((i for i in text_indices if not is_id_name(header[i])), text_indices[0])
    if id_index is None:
        return ClassNames(np.array([row[name_index] for row in rows]), may_have_header=True)
    rows = rows if are_integers([rows[0][id_index]]) else rows[1:]
    ids = np.array([int(row[id_index]) for row in rows])
    names = np.array([row[name_index] for row in rows])
    if not (
        is_id_name(header[id_index]) or re.search("label|class|categ|^\\d+$", header[id_index])
    ):
        return ClassNames(names)  # The integers are not ids; they may be class sizes.
    return ClassNames(names[np.argsort(ids)], np.sort(ids))


def _drop_header(
    class_names: ClassNames, labels: np.ndarray | LabelPairs, stored_names: np.ndarray | None
) -> ClassNames:
    """Removes a first line such as "class", unless the labels use it as a class."""
    names = class_names.names
    if not (
        class_names.may_have_header and _HEADER_NAME.fullmatch(normalize_column_name(names[0]))
    ):
        return class_names
    if stored_names is not None or isinstance(labels, np.ndarray):
        is_class = len(names) == (labels.shape[1] if stored_names is None else len(stored_names))  # type: ignore[union-attr]
    else:
        present = np.setdiff1d(labels.classes, [NO_LABEL])
        is_class = len(present) == len(names) or names[0] in present.tolist()
    return class_names if is_class else ClassNames(names[1:])


def _rename_classes(stored: np.ndarray, new: ClassNames, first_class_id: int | None) -> np.ndarray:
    """Returns the new name of each stored class, matched by id, by name, or else by index."""
    if are_integers(stored) and not are_integers(new.names):
        ids = stored.astype(np.int64)
        class_ids = new.ids
        if class_ids is None and len(ids) == len(new.names):
            class_ids = np.sort(ids)
        elif class_ids is None and (first_class_id is not None or ids.min() == 0):
            class_ids = np.arange(len(new.names)) + (first_class_id or 0)
        if class_ids is None or not np.isin(ids, class_ids).all():
            raise InputError(
                f"the {len(ids)} class ids from {ids.min()} to {ids.max()} do not match the "
                f"{len(new.names)} class names; give one name for each id, or --first_class_id"
            )
        return new.names[np.searchsorted(class_ids, ids)]
    stored_keys, new_keys = normalize_keys(stored, new.names)
    if set(stored_keys) <= set(new_keys):
        return new.names[find_indices(new_keys, stored_keys)]
    for index, key in enumerate(stored_keys):
        if key in new_keys and new_keys[index : index + 1] != [key]:
            raise InputError(
                f"class_names has {str(stored[index])!r} at another index than the labels do, and "
                "does not list the same classes; give the labels' names, or new ones in their order"
            )
    return new.names


def _list_class_counts(labels: np.ndarray | LabelPairs, names: np.ndarray | None) -> set[int]:
    if names is not None or isinstance(labels, np.ndarray):
        return {labels.shape[1] if names is None else len(names)}  # type: ignore[union-attr]
    ids = np.setdiff1d(labels.classes, [NO_LABEL])
    return {len(ids), *ids[-1:], *(ids[-1:] + 1)}


def _has_classes_as_header(array: NamedArray, names: np.ndarray | None) -> bool:
    if array.column_names is None or names is None:
        return False
    header_keys, keys = normalize_keys(array.column_names, names)
    return set(keys) <= set(header_keys)


def _orient_class_array(
    array: NamedArray, class_counts: set[int], has_items_as_columns: bool, labels: NamedArray
) -> NamedArray:
    shape = array.values.shape
    if len(shape) != 2 or array.item_ids is not None:
        return array
    fits_rows, fits_columns = (size in class_counts for size in shape)
    if fits_rows == fits_columns:
        is_transposed = has_items_as_columns and array.is_matlab == labels.is_matlab
        return array.transpose() if is_transposed else array
    return array.transpose() if fits_columns else array


def _name_class_rows(array: NamedArray, class_names: ClassNames | None) -> NamedArray:
    """Returns `array` with `class_names` on its rows, if it has one row for each."""
    names = None if class_names is None else class_names.names
    if names is None or array.values.shape[:1] != names.shape or len(set(names)) < len(names):
        return array
    return array.replace(item_ids=names)


def _order_class_rows(
    array: NamedArray, names: np.ndarray | None, class_ids: np.ndarray | None
) -> tuple[NamedArray, np.ndarray | None, np.ndarray | None]:
    """Returns `array` in class order, and the class names and ids, which it may supply."""
    if array.item_ids is None:
        return array, names, class_ids
    row_names = convert_to_text(array.item_ids)
    if are_integers(row_names) and not (names is not None and are_integers(names)):
        ids = row_names.astype(np.int64)
        return (
            array.take_rows(np.argsort(ids)),
            names,
            np.sort(ids) if class_ids is None else class_ids,
        )
    if names is None:
        return array, row_names, class_ids
    return array.take_rows(_find_classes(row_names, names, array)), names, class_ids


def _find_classes(available: np.ndarray, names: np.ndarray, array: NamedArray) -> np.ndarray:
    available_keys, keys = normalize_keys(available, names)
    if len(set(available_keys)) < len(available_keys):
        raise InputError(f"{array.origin} lists a class twice; give one row for each class")
    if missing := [
        name for name, key in zip(names.tolist(), keys, strict=True) if key not in available_keys
    ]:
        raise InputError(f"{array.origin} has no row for the class {missing[0]!r}; add one")
    return find_indices(available_keys, keys)


def _check_no_header(labels: LabelPairs, line_count: int, origin: str) -> None:
    """Raises `InputError` if the class names may start with a title or an unknown header."""
    ids = np.setdiff1d(labels.classes, [NO_LABEL])
    if ids.size and ids[0] == 0 and 0 < line_count - 1 - ids[-1] <= _MAX_HEADER_LINES:
        raise InputError(
            f"{origin} has class ids 0 to {ids[-1]}, but class_names has {line_count} lines; "
            "remove its header, or pass --first_class_id=0 if the last classes have no items"
        )


def _map_ids_to_columns(
    labels: LabelPairs, unseen: np.ndarray | None, class_ids: np.ndarray
) -> dict[str, Any]:
    if (unknown := np.setdiff1d(labels.classes, [NO_LABEL, *class_ids])).size:
        raise InputError(
            f"the labels hold the id {unknown[0]}, but the classes have ids {class_ids[0]} to "
            f"{class_ids[-1]}; check the class files and --first_class_id"
        )
    if unseen is not None and np.asarray(unseen).dtype.kind in "iuf":
        if (unknown := np.setdiff1d(unseen, class_ids)).size:
            raise InputError(f"unseen holds {unknown[0]}, which is not a class of the labels")
        unseen = np.isin(class_ids, unseen)
    return {"labels": label_formats.fill_label_matrix(labels, class_ids), "unseen": unseen}
