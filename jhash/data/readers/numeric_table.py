"""CSV, TSV and space-separated tables of features or labels, with an optional header."""

import itertools
import re
from pathlib import Path

import pyarrow as pa

from jhash.data.readers import table
from jhash.data.readers.column_names import is_id_name, is_label_name, normalize_column_name
from jhash.data.readers.number_cells import is_number, is_vector
from jhash.data.readers.text_table import DelimitedText, Row, get_next_line, read_utf8
from jhash.errors import InputError

# The comma follows the separators that leave it free to be a decimal mark.
_SEPARATORS = "\t;, "


class CsvReader:
    """A table. Its separator and header are found in its first rows."""

    suffixes = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz")

    def matches_file(self, path: Path, header: bytes) -> bool:
        return False  # The format has no signature.

    def open_arrays(self, path: Path) -> table.Table:
        text = _choose_separator(path, read_utf8(path))
        first_line, header = _find_header(text)
        body = [row.cells for row in text.top_rows if row.line >= first_line]
        if not body:
            raise InputError(f"{path} has no rows of data; give one row for each item")
        width = len(header) or max(map(len, body))
        names = [f"column{index + 1}" for index in range(width)]
        if header:
            names = [" ".join(cell.split()) or f"Unnamed: {i}" for i, cell in enumerate(header)]
        float_columns = [
            index
            for index, name in enumerate(names)
            if _is_float_column(name, index, [cells[index] for cells in body if index < len(cells)])
        ]
        columns = text.read_columns(first_line, header, width, float_columns)

        def locate_row(row: int) -> str:
            rows = text.iterate_data_rows(first_line, header, width)
            return f"{path}, line {next(itertools.islice(rows, row, None)).line}"

        options = {"has_header": bool(header), "is_text": True, "locate_row": locate_row}
        return table.build_table(str(path), pa.table(columns, names), **options)


def _choose_separator(path: Path, data: bytes) -> DelimitedText:
    """Returns `data` with the first separator that splits its rows into columns."""
    texts = [DelimitedText(str(path), data, separator) for separator in _SEPARATORS]
    by_tab, _, by_comma, _ = texts
    # A separator that gives all rows one width, the header included, takes precedence.
    regular = [text for text in texts[:3] if len({len(row.cells) for row in text.top_rows}) == 1]
    for text in regular + texts:
        has_empty_columns = all(row.cells[-1].endswith(text.separator) for row in by_tab.top_rows)
        if has_empty_columns or _has_columns(text):
            return text
    # A vertical bar also separates labels, so it needs a header over numbers.
    by_bar = DelimitedText(str(path), data, "|")
    first, *body = by_bar.top_rows or [Row(1, [""])]
    if body and len(first.cells) == len(body[-1].cells) and _is_text_header(first.cells, body):
        return by_bar
    # One column. If its cells are quoted, it was written as CSV.
    return by_comma if all(len(row.cells) == 1 for row in by_comma.top_rows) else by_tab


def _has_columns(text: DelimitedText) -> bool:
    rows = [row.cells for row in text.top_rows]
    split_rows = [cells for cells in rows if len(cells) > 1]
    if text.separator == " ":  # Spaces also occur within names.
        split_rows = [cells for cells in split_rows if all(map(is_number, cells[1:]))]
    if not split_rows or (2 * len(split_rows) < len(rows) and split_rows[-1] is not rows[-1]):
        return False
    if text.separator == "\t":
        return True
    # The separator may be inside one column's cells: in unquoted lists, or in lists of labels.
    first_cell = split_rows[-1][0]
    if first_cell[:1] in ("[", "{", "(") and first_cell[-1] not in "]})":
        return False
    is_label_column = len(rows[0]) == 1 and is_label_name(normalize_column_name(rows[0][0]), ())
    return not (is_label_column and any(len(cells) == 1 for cells in rows[1:]))


def _find_header(text: DelimitedText) -> tuple[int, list[str]]:
    """Returns the first line of data, and the header's cells if there is a header."""
    top = text.top_rows
    width = max((len(row.cells) for row in top[len(top) // 2 :]), default=0)
    first_line = 1
    for index, row in enumerate(top):
        cells, body = row.cells, top[index + 1 :]
        is_comment = cells[0].split()[:1] == ["#"] and (text.separator == " " or cells[0] != "#")
        if is_comment:  # numpy.savetxt writes its header as a comment.
            cells = [cells[0][1:].strip(), *cells[1:]][cells[0] == "#" :]
        number_count = sum(map(_holds_numbers, cells))
        is_full = len(cells) == width or (len(cells) > width and text.separator != " ")
        if is_comment and (number_count or not is_full):
            first_line = get_next_line(row)
            continue
        if len(cells) == width - 1 > 1 and not number_count and _has_row_names(body, width):
            return get_next_line(row), ["", *cells]  # R writes no header over its row names.
        # Unquoted lists make the rows wider than their header, which `read_columns` reports.
        is_over_data = len(cells) > 1 and body and any(map(_holds_numbers, body[0].cells))
        if _has_role_names(cells, width) and (
            is_full or not body or (is_over_data and not number_count)
        ):
            return get_next_line(row), cells
        if (
            is_full
            and body
            and (_is_text_header(cells, body) or _is_numbered_header(text.name, row, body))
        ):
            return get_next_line(row), cells
        if width == 1 and number_count:  # Text above is a title only over a column of numbers.
            is_title = all(_holds_numbers(later.cells[0]) for later in top[index:])
            is_title &= not any("|" in earlier.cells[0] for earlier in top[:index])
            return first_line if is_title else 1, []
        is_mostly_numbers = 2 * number_count >= max(width, 3)
        if len(cells) >= width > 1 or is_number(cells[0]) or is_mostly_numbers:
            return first_line, []
        first_line = get_next_line(row)
    return 1, []


def _has_role_names(cells: list[str], width: int) -> bool:
    """Returns True if `cells` name a label or id column."""
    names = [normalize_column_name(cell) for cell in cells]
    if any(is_number(cell) and not cell.isdecimal() for cell in cells):
        return names[0] == "id"  # In a row of data, "target" may be a class and "key" an id.
    has_id_name = width > 1 and any(name and is_id_name(name) for name in names)
    return has_id_name or any(is_label_name(name, names) for name in names)


def _is_text_header(cells: list[str], body: list[Row]) -> bool:
    """Returns True if `cells` are mostly text, above columns of numbers."""
    number_count = sum(map(_holds_numbers, cells))
    if len(cells) == 1 or 2 * number_count >= len(cells):
        return False
    if not number_count:
        return not cells[0] or any(map(_holds_numbers, body[-1].cells))
    pairs = zip(cells, body[0].cells, strict=False)
    return sum(bool(a) and not _holds_numbers(a) and _holds_numbers(b) for a, b in pairs) > 1


def _has_row_names(body: list[Row], width: int) -> bool:
    """Returns True if `body` is rows of numbers after a first cell of text or the row number."""
    return bool(body) and all(
        len(row.cells) == width
        and any(map(_holds_numbers, row.cells[1:]))
        and (row.cells[0] == str(number) or not _holds_numbers(row.cells[0]))
        for number, row in enumerate(body, 1)
    )


def _is_numbered_header(name: str, row: Row, body: list[Row]) -> bool:
    """Returns True if `row` numbers its columns, as pandas does: 0, 1, 2 or 1, 2, 3."""
    indices = [index for index, cell in enumerate(row.cells) if is_number(cell)]
    if not indices or not all(row.cells[index].isdecimal() for index in indices):
        return False
    numbers = [int(row.cells[index]) for index in indices]
    is_consecutive = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    body_cells = [later.cells[i] for later in body for i in indices if i < len(later.cells)]
    real_count = sum(is_number(cell) and not _is_integer(cell) for cell in body_cells)
    has_real_body = 2 * real_count > len(body_cells)
    if not row.cells[0]:
        return is_consecutive and len(numbers) > (not body[0].cells[0])
    if is_consecutive and numbers[0] <= 1:
        # Integer data can start with such a row, but seldom with a long one.
        has_text = len(numbers) < len(row.cells)
        return len(numbers) >= (2 if has_real_body else 9 if numbers[0] or has_text else 3)
    if real_count == len(body_cells) and len(numbers) > 2 and numbers == sorted(set(numbers)):
        raise InputError(
            f"{name}, line {row.line}: these integers may be column names or data; write names "
            "such as f1, or numbers with a decimal point"
        )
    return False


def _is_float_column(name: str, index: int, cells: list[str]) -> bool:
    """Returns True for features. Ids and labels stay text, since float64 could change them."""
    name = normalize_column_name(name)
    if is_id_name(name) or is_label_name(name, ()) or not cells or not all(map(is_number, cells)):
        return False
    return not all(map(_is_integer, cells)) or (index > 1 and name[-1:].isdecimal())


def _is_integer(cell: str) -> bool:
    return re.fullmatch(r"[-+]?\d+", cell) is not None


def _holds_numbers(cell: str) -> bool:
    return is_number(cell) or is_vector(cell)
