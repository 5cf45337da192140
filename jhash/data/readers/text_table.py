"""Splitting CSV, TSV and space-separated text into cells."""

import codecs
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc

from jhash.data.readers.column_names import normalize_column_name
from jhash.data.readers.interface import translate_read_errors
from jhash.errors import InputError
from jhash.storage.paths import PathLike, get_local_path

_TOP_ROW_COUNT = 30
_BLOCK_BYTES = 2**22
_QUOTED_CELL = rb'"[^"]*+(?:""[^"]*+)*+"'


class Row(NamedTuple):
    """A non-empty row: its first line from 1, and its stripped cells up to the last non-empty."""

    line: int
    cells: list[str]


class DelimitedText:
    """UTF-8 `data` from the file `name`, whose cells are separated by `separator`."""

    def __init__(self, name: str, data: bytes, separator: str) -> None:
        self.name, self.data, self.separator = name, data, separator
        self.quoting: int = csv.QUOTE_MINIMAL
        self.top_rows = list(itertools.islice(self.iterate_rows(), _TOP_ROW_COUNT))

    def iterate_rows(self, first_line: int = 1) -> Iterator[Row]:
        """Yields the rows that start at or after `first_line`."""
        lines: Iterator[str] = io.TextIOWrapper(io.BytesIO(self.data), "utf-8")
        if self.separator == " ":
            lines = (line.replace("\t", " ") for line in lines)
        csv.field_size_limit(2**31 - 1)
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            skipinitialspace=True,
            quoting=self.quoting,  # type: ignore[arg-type]
        )
        line = 1
        for row in reader:
            cells = list(map(str.strip, row))
            while cells and not cells[-1]:
                cells.pop()
            if cells and line >= first_line:
                yield Row(line, cells)
            line = reader.line_num + 1

    def read_columns(
        self,
        first_line: int,
        header: Sequence[str],
        width: int,
        float_columns: Collection[int] = (),
    ) -> list[pa.ChunkedArray]:
        """Returns `width` columns of strings from the rows that start at `first_line`.

        Short rows are padded. Repeats of `header`, as in concatenated files, are skipped.

        Args:
            float_columns: the indices of columns to return as float64 if all their cells parse.
        """
        offset = 0
        for match in itertools.islice(re.finditer(rb"\r\n?|\n", self.data), first_line - 1):
            offset = match.end()
        if self._check_quoting(offset, width) and self.top_rows[-1].line >= first_line:
            with contextlib.suppress(pa.ArrowInvalid):
                columns = self._parse_rectangular(offset, width, float_columns)
                if not _has_rows_to_skip(columns, header):
                    return columns
        rows = [row.cells for row in self.iterate_data_rows(first_line, header, width)]
        return [
            pa.chunked_array([[row[i] if i < len(row) else "" for row in rows]], pa.large_string())
            for i in range(width)
        ]

    def iterate_data_rows(
        self, first_line: int, header: Sequence[str], width: int
    ) -> Iterator[Row]:
        """Yields the rows of `read_columns`."""
        for row in self.iterate_rows(first_line):
            if len(row.cells) > width:
                raise InputError(
                    f"{self.name}, line {row.line}: {len(row.cells)} cells, not {width}; "
                    f"put quotes around text that holds {self.separator!r}"
                )
            if not _is_repeated_header(row.cells, header):
                yield row

    def _parse_rectangular(
        self, offset: int, width: int, float_columns: Collection[int]
    ) -> list[pa.ChunkedArray]:
        import pyarrow.csv

        names = [str(index) for index in range(width)]
        types = dict.fromkeys(names, pa.string()) | {names[i]: pa.float64() for i in float_columns}
        is_quoted = self.quoting != csv.QUOTE_NONE and b'"' in self.data
        result = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(self.data)[offset:]),
            pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator, quote_char=is_quoted and '"', newlines_in_values=is_quoted
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=types, null_values=[]),
        )
        columns = [
            c if c.type != pa.string() else pc.utf8_trim_whitespace(c) for c in result.columns
        ]
        if is_quoted and b"\r" in self.data:
            columns = [
                c if c.type != pa.string() else pc.replace_substring_regex(c, "\r\n?", "\n")
                for c in columns
            ]
        return columns

    def _check_quoting(self, offset: int, width: int) -> bool:
        """Sets `quoting`. Returns False if spaces surround a quoted cell, which Arrow misreads."""
        if b'"' not in self.data:
            return True
        separator, data = self.separator.encode(), self.data
        boundary = re.escape(separator) + rb"\r\n"
        is_padded, invalid_offset, spans_lines = False, None, False
        padding = b"" if separator == b" " else b" "
        pattern = re.compile(_QUOTED_CELL + rb"(%s)(?![^%s])" % (padding and b" *+", boundary))
        position = offset
        while (start := data.find(b'"', position)) >= 0:
            cell_start = start
            while cell_start > offset and data[cell_start - 1] in padding:
                cell_start -= 1
            position = start + 1
            if cell_start > offset and data[cell_start - 1] not in separator + b"\r\n":
                continue  # Inside an unquoted cell, as in: a 5" disk.
            match = pattern.match(data, start)
            if match is None:
                invalid_offset = start
                break
            is_padded |= cell_start < start or bool(match[1])
            spans_lines |= data.find(b"\n", start, match.end()) >= 0
            position = match.end()
        # Most TSV writers do not quote. Then each line is one row, with all its separators.
        if separator == b"\t" and (invalid_offset is not None or spans_lines):
            lines = filter(bytes.strip, data[offset:].splitlines())
            if all(line.count(separator) == width - 1 for line in lines):
                if width == 1 and invalid_offset is None:
                    raise InputError(
                        f"{self.name}: a quoted cell spans lines, which may be one row or "
                        "several; add an id column"
                    )
                self.quoting = csv.QUOTE_NONE
                return True
        if invalid_offset is not None:
            line = len(data[: invalid_offset + 1].splitlines())
            raise InputError(
                f"{self.name}, line {line}: a quoted cell does not end at a separator; "
                "check the quotes there"
            )
        return not is_padded


@contextlib.contextmanager
def open_text(path: PathLike) -> Iterator[TextIO]:
    """Opens UTF-8 text, with or without a byte-order mark, and with any line ending."""
    try:
        with get_local_path(path).open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise _make_encoding_error(path) from None


def read_utf8(path: Path) -> bytes:
    """Returns the valid UTF-8 in `path`, decompressed if .gz, without a byte-order mark."""
    with translate_read_errors(path):
        data = path.read_bytes()
        if path.suffix.lower() == ".gz":
            data = pa.input_stream(pa.py_buffer(data), "gzip").read()
    if not data.isascii():
        try:
            data.decode()
        except UnicodeDecodeError:
            raise _make_encoding_error(path) from None
    if b"\0" in data:  # UTF-16 without a byte-order mark is also valid UTF-8.
        raise _make_encoding_error(path)
    data = data.removeprefix(codecs.BOM_UTF8)
    # A table copied from Markdown keeps its code fence, whose last line would be a row.
    if (fence := re.match(rb"\s*```[^\r\n]*", data)) and data.rstrip().endswith(b"```"):
        return data.rstrip()[fence.end() : -3]
    return data


def read_table(path: PathLike, columns: Sequence[str]) -> dict[str, list[str]]:
    """Returns the cells of those `columns` that the CSV or TSV file has. It must have one.

    The header is the row near the top that names the most `columns`, in any letter case, singular
    or plural. Rows above it, empty rows and other columns are skipped, and cells are stripped.
    """
    data = read_utf8(get_local_path(path))
    requested = {column: normalize_column_name(column) for column in columns}
    texts = [DelimitedText(str(path), data, separator) for separator in ",\t;|"]
    if str(path).lower().endswith(".tsv"):  # With one column, the suffix decides.
        texts.insert(0, texts.pop(1))
    candidates = [
        (text, row, [normalize_column_name(cell) for cell in row.cells])
        for text in texts
        for row in text.top_rows
    ]
    scores = [
        (len(set(names).intersection(requested.values())), -row.line, len(names))
        for _, row, names in candidates
    ]
    if not scores or not max(scores)[0]:
        first_row = repr(",".join(candidates[0][1].cells)[:100]) if candidates else "nothing"
        raise InputError(
            f"{path} starts with {first_row}; add a header row naming {', '.join(columns)}"
        )
    text, header, names = candidates[scores.index(max(scores))]
    indices = {}
    for column, name in requested.items():
        if names.count(name) > 1:
            raise InputError(f"{path} has two columns named {column}; rename one")
        if name in names:
            indices[column] = names.index(name)
    cells = text.read_columns(get_next_line(header), header.cells, len(names))
    return {column: cells[index].to_pylist() for column, index in indices.items()}


def get_next_line(row: Row) -> int:
    """Returns the number of the line that follows `row`."""
    return row.line + 1 + sum(cell.count("\n") for cell in row.cells)


def _is_repeated_header(cells: Sequence[str], header: Sequence[str]) -> bool:
    # A header of one word could also be a label.
    return (
        len(cells) == len(header) > 1
        and cells[-1].casefold() == header[-1].casefold()
        and [*map(normalize_column_name, cells)] == [*map(normalize_column_name, header)]
    )


def _has_rows_to_skip(columns: Sequence[pa.ChunkedArray], header: Sequence[str]) -> bool:
    """Returns True if a row is empty or may repeat `header`."""
    is_empty = is_header = None
    for column, cell in zip(columns[:4], header or [""] * 4, strict=False):
        if column.type == pa.string():
            matches = pc.ends_with(column, cell, ignore_case=True)
        else:
            matches = pc.equal(column, float(cell) if cell.isdecimal() else float("nan"))
        is_header = matches if is_header is None else pc.and_(is_header, matches)
    if all(column.type == pa.string() for column in columns):
        for column in columns:
            matches = pc.equal(column, "")
            is_empty = matches if is_empty is None else pc.and_(is_empty, matches)
    has_header = len(header) > 1 and pc.any(is_header).as_py()
    return bool(has_header or (is_empty is not None and pc.any(is_empty).as_py()))


def _make_encoding_error(path: PathLike) -> InputError:
    return InputError(f'{path} is not UTF-8 text; save it as UTF-8 ("CSV UTF-8")')
