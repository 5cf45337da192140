"""Labels and details from the text cells of one table column."""

import ast
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jhash.data.labels import NO_LABEL, are_integers
from jhash.errors import InputError

MISSING_CELLS = frozenset(
    ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>", r"\N")
)
_ID = re.compile(r"-?[0-9]{1,18}(\.0*)?|-?[0-9]\.[0-9]+e\+[0-9]+")
_ID_LIST = re.compile(r"-?[0-9.]+([\s,;|]+-?[0-9.]+)+")
_BRACKETED = re.compile(
    r"(?:\w+\()?[\[{](.*)[\]}](?:, dtype=.*)?\)?|(?:c|set|list)?\((.*)\)", re.DOTALL
)
_LIST_ENTRY = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^,\s][^,]*""")
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def parse_label_cells(cells: Sequence[str], source: str) -> np.ndarray:
    """Returns the labels in `cells`, in a format that `label_matrix` accepts.

    A cell is empty, an id, a name, a 0/1 vector, or a list: `sky|sea`, `['sky', 'sea']`,
    `{sky,sea}` or `3 7`. Commas and semicolons are separators or parts of names for the whole
    column, and so are spaces; see `_find_name_separator`.

    Args:
        source: the file's name, for error messages.
    """
    distinct = list(dict.fromkeys(cells))
    lists = {cell: _split_cell(cell.strip()) for cell in distinct}
    names = {name for entries in lists.values() for name in entries}
    if mapping := next((cell for cell in distinct if re.match(r"\{.*:", cell)), None):
        raise InputError(f"{source}: the label {mapping[:60]!r} is a mapping; give a list")
    is_bit_string = len({*map(len, names)}) == 1 and set("".join(names)) == {"0", "1"}
    if is_bit_string and len(min(names)) > 2 and max(names)[0] == "1" != min(names)[0]:
        return convert_label_lists([[*map(int, "".join(lists[cell]))] for cell in cells])
    if "None" in lists and any(lists[cell] == [cell] and not _ID.fullmatch(cell) for cell in lists):
        lists["None"] = ["None"]  # Among names, this is more often a class than Python's None.
    if all(_ID.fullmatch(name) for name in names):
        ids = {cell: [_parse_id(name, source) for name in lists[cell]] for cell in distinct}
        return convert_label_lists([ids[cell] for cell in cells])
    if all(_NUMBER.fullmatch(name) for name in names):
        invalid = min(name for name in names if not _ID.fullmatch(name))
        raise InputError(f"{source}: the label {invalid} is neither a whole number nor a name")
    has_explicit_lists = any(lists[cell] not in ([], [cell.strip()]) for cell in distinct)
    if separator := _find_name_separator(names, has_explicit_lists, source):
        for cell, entries in lists.items():
            lists[cell] = [part for name in entries for part in _split_name(name, separator)]
    return convert_label_lists([lists[cell] for cell in cells])


def convert_label_lists(lists: Sequence[Sequence[Any]]) -> np.ndarray:
    """Returns each item's ids or names as `[n]` ids, a 0/1 matrix, or an object array of lists."""
    lengths = {len(entries) for entries in lists} - {0}
    values = {value for entries in lists for value in entries}
    are_ids = not any(isinstance(value, str) for value in values)
    if are_ids and lengths <= {1}:
        if values != {1}:  # The ids -1 and +1 alone would be two classes.
            return np.array([entries[0] if len(entries) else NO_LABEL for entries in lists])
    elif are_ids and len(lengths) == 1 and values <= {-1, 0, 1}:
        empty_row = [0] * lengths.pop()
        return np.array([entries if len(entries) else empty_row for entries in lists]) == 1
    elif are_ids and values <= {0, 1} and max(lengths) > 2:
        raise InputError(f"the 0/1 label vectors have {min(lengths)} to {max(lengths)} entries")
    return np.fromiter(lists, object, len(lists))


def parse_detail_cells(cells: Sequence[str]) -> np.ndarray:
    """Returns `cells` as int64 or float64 (NaN if missing) if all are numbers, or else as text.

    A value that a number cannot reproduce, such as 007 or a 20-digit id, makes the column text.
    """
    present = set(cells) - MISSING_CELLS
    if present and all(_NUMBER.fullmatch(cell) for cell in present):
        if present == set(cells) and are_integers(present):
            return np.array(cells).astype(np.int64)
        if not any(re.fullmatch(r"[-+]?[0-9]{16,}", cell) for cell in present):
            return np.array([float(cell) if cell in present else np.nan for cell in cells])
    return np.array(cells, str)


def _split_cell(cell: str) -> list[str]:
    if cell in MISSING_CELLS:
        return []
    if match := _BRACKETED.fullmatch(cell):
        cell = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", match[1] or match[2] or "").strip()
        if not _ID_LIST.fullmatch(cell):
            entries = [_strip_quotes(entry.strip()) for entry in _LIST_ENTRY.findall(cell)]
            is_boolean = set(entries) <= {"True", "False", "true", "false"}
            return [str(int(entry[0] in "Tt")) for entry in entries] if is_boolean else entries
    parts = re.split(r"[\s,;|]+", cell) if _ID_LIST.fullmatch(cell) else cell.split("|")
    return [part.strip() for part in parts if part.strip()]


def _strip_quotes(entry: str) -> str:
    try:
        return ast.literal_eval(entry) if entry[0] in "'\"" else entry
    except (SyntaxError, ValueError):
        return entry


def _parse_id(text: str, source: str) -> int:
    if "e" not in text:
        return int(text.partition(".")[0])
    if not float(text).is_integer():
        raise InputError(f"{source}: the label {text} is neither a whole number nor a name")
    return int(float(text))


def _split_name(name: str, separator: str) -> list[str]:
    return [part.strip() for part in name.split(separator) if part.strip()]


def _find_name_separator(names: set[str], has_explicit_lists: bool, source: str) -> str | None:
    """Returns the character that separates several labels in `names`, if one does.

    A comma may be part of a name, as in "tench, Tinca tinca". It is a separator if the pieces are
    combined freely, so that there are at least as many distinct cells as distinct pieces.
    """
    for separator in ";,\n/+& ":
        splits = [_split_name(name, separator) for name in sorted(names)]
        lists = [parts for parts in splits if len(parts) > 1]
        singles = {parts[0] for parts in splits if len(parts) == 1}
        pieces = [part for parts in splits for part in parts]
        if not lists or (has_explicit_lists and separator not in ";,"):
            continue
        if separator in ";,\n":
            if len(set(pieces)) <= len(splits) and not has_explicit_lists:
                return separator
            # A list such as ImageNet's has a few pieces that recur, among thousands.
            has_padding = all(f"{separator} " in name for name in names if separator in name)
            is_ambiguous = len(set(pieces)) < 0.95 * len(pieces) or not has_padding
            if has_explicit_lists:
                is_ambiguous = any(singles.issuperset(parts) for parts in lists)
        else:  # "sea lion" may occur with "sea" and "lion", but few names are such compounds.
            compounds = [parts for parts in lists if singles.issuperset(parts)]
            is_ambiguous = 2 * len(compounds) > len(lists) or 2 * len(set(pieces)) < len(lists)
        if is_ambiguous:
            raise InputError(
                f"{source}: the label {separator.join(lists[0])[:60]!r} may be one class or "
                f"several; separate classes with |, as in sky|sea, or replace {separator!r} in "
                "class names with _"
            )
    return None
