"""JSON Lines files, with an object or an array of numbers on each line, and JSON lists."""

import json
import re
from pathlib import Path

import pyarrow as pa

from jhash.data.readers import table
from jhash.data.readers.text_table import read_utf8
from jhash.errors import InputError

_MIN_BLOCK_BYTES = 2**20
_STRING_OR_NAN = re.compile(rb'("(?:[^"\\]++|\\.)*+")|NaN')


class JsonlReader:
    """A table with a column for each key. The key "b" of a nested object "a" is "a.b"."""

    suffixes = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz")

    def matches_file(self, path: Path, header: bytes) -> bool:
        return False  # The format has no signature.

    def open_arrays(self, path: Path) -> table.Table:
        import pyarrow.json

        data = read_utf8(path)
        if re.match(rb"\s*\[\s*[\[{]", data):
            data = "\n".join(map(json.dumps, json.loads(data))).encode()
        if b"NaN" in data:  # Python's json module writes it, although JSON has no such value.
            data = _STRING_OR_NAN.sub(lambda match: match[1] or b"null", data)
        if re.match(rb"\s*\[[ \t]*[-\dn]", data):
            lines = filter(bytes.strip, data.splitlines())
            data = b"".join(b'{"vector":%s}\n' % line for line in lines)
        # A line must fit in one block.
        block_size = max(_MIN_BLOCK_BYTES, 2 * _get_max_line_length(data))
        options = pyarrow.json.ReadOptions(block_size=min(block_size, 2**31 - 1))
        try:
            result = pyarrow.json.read_json(pa.BufferReader(data), options)
            # Arrow parses strings that resemble dates, which changes their text.
            schema = pa.schema(_replace_timestamps(pa.struct(result.schema)))
            if schema != result.schema:
                parse_options = pyarrow.json.ParseOptions(explicit_schema=schema)
                result = pyarrow.json.read_json(pa.BufferReader(data), options, parse_options)
        except pa.ArrowInvalid as error:
            raise InputError(
                f"{path}: {' '.join(str(error).split())[:200]}; give one JSON object on each "
                "line, with one type for each key"
            ) from None
        return table.build_table(str(path), result)


def _get_max_line_length(data: bytes) -> int:
    start = max_length = 0
    while (end := data.find(b"\n", start)) >= 0:
        max_length, start = max(max_length, end - start), end + 1
    return max(max_length, len(data) - start)


def _replace_timestamps(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(data_type):
        return pa.struct([(field.name, _replace_timestamps(field.type)) for field in data_type])
    if pa.types.is_list(data_type):
        return pa.list_(_replace_timestamps(data_type.value_type))
    return pa.string() if pa.types.is_timestamp(data_type) else data_type
