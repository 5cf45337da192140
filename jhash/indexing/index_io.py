"""The index format: a versioned directory with one .npy file for each array, and the model.

| file | holds |
|---|---|
| `codes.npy` | the packed codes |
| `serials.npy` | the sequence numbers, unless they equal the row indices |
| `vectors.npy` | float16 vectors, if the index stores them |
| `ids.npy`, or `ids.offsets.npy` and `ids.utf8.npy` | integer ids, or string ids |
| `detail-N.offsets.npy` and `detail-N.utf8.npy` | the Nth name in the manifest's `details`: text |
| `detail-N.npy` and `detail-N.present.npy` | the same: numbers, and which of them are present |

Format 1 has no vectors, and keeps string ids and all details in `text.json`.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jhash import model_io
from jhash.indexing.columns import ArrayColumn, NumberColumn, TextColumn
from jhash.indexing.item_table import ItemTable
from jhash.model import Model
from jhash.storage import versioned_directory
from jhash.storage.paths import PathLike

INDEX_FORMAT = 2
KIND = "index"
_SEQUENCE_NUMBERS = "serials"
_NEXT_SEQUENCE_NUMBER = "arrivals"


class IndexContents(NamedTuple):
    table: ItemTable
    model: Model | None
    metadata: dict[str, Any]


def write_index(path: PathLike, index: IndexContents, expected_revision: str | None) -> str:
    """Saves `index` if `path` has `expected_revision`, and returns the new revision."""
    table = index.table.compact_rows()
    columns: dict[str, Any] = {"codes": table.codes, "ids": table.ids, "vectors": table.vectors}
    columns |= {_SEQUENCE_NUMBERS: table.sequence_numbers}
    columns |= {f"detail-{number}": column for number, column in enumerate(table.details.values())}
    arrays = dict(pair for item in columns.items() for pair in _iterate_arrays(*item))
    manifest = {
        "items": table.row_count,
        _NEXT_SEQUENCE_NUMBER: table.next_sequence_number,
        "arrays": list(arrays),
        "details": list(table.details),
        "has_model": index.model is not None,
        "about": index.metadata,
    }
    with versioned_directory.write_directory(
        path, KIND, INDEX_FORMAT, manifest, expected_revision
    ) as contents:
        for name, array in arrays.items():
            np.save(contents / f"{name}.npy", array.values)
        if index.model is not None:
            model_io.save(contents / "model", index.model.replace(codes={}))
    return contents.name


def read_index(path: PathLike, networks: Sequence[Any] = ()) -> tuple[IndexContents, str]:
    """Returns the index at `path`, with its arrays memory-mapped, and its revision."""

    def read_contents(contents: Path, manifest: dict[str, Any]) -> tuple[IndexContents, str]:
        table = _read_table(contents, manifest)
        has_model = manifest["has_model"]
        model = model_io.load(contents / "model", networks=networks) if has_model else None
        return IndexContents(table, model, manifest["about"]), contents.name

    return versioned_directory.read_directory(path, KIND, INDEX_FORMAT, read_contents)


def _iterate_arrays(name: str, column: Any) -> Iterator[tuple[str, ArrayColumn]]:
    if isinstance(column, TextColumn):
        yield from ((f"{name}.offsets", column.offsets), (f"{name}.utf8", column.data))
    elif isinstance(column, NumberColumn):
        yield from ((name, column.numbers), (f"{name}.present", column.is_present))
    elif column is not None:
        yield name, column


def _read_table(contents: Path, manifest: dict[str, Any]) -> ItemTable:
    def map_array(name: str) -> ArrayColumn:
        return ArrayColumn(np.lib.format.open_memmap(contents / f"{name}.npy", "r"))

    def read_column(name: str) -> Any:
        if f"{name}.offsets" in manifest["arrays"]:
            return _validate_text(map_array(f"{name}.offsets"), map_array(f"{name}.utf8"))
        if f"{name}.present" in manifest["arrays"]:
            return NumberColumn(map_array(name), map_array(f"{name}.present"))
        return map_array(name) if name in manifest["arrays"] else None

    codes, ids, numbers, vectors = map(read_column, ("codes", "ids", _SEQUENCE_NUMBERS, "vectors"))
    if manifest["version"] == 1:
        details = {
            name: TextColumn.create_blank().append_rows(np.array(strings, object))
            for name, strings in json.loads((contents / "text.json").read_bytes()).items()
        }
        ids = details.pop("ids", ids)
    else:
        names = enumerate(manifest["details"])
        details = {name: read_column(f"detail-{number}") for number, name in names}
    columns = [
        codes,
        *details.values(),
        *(one for one in (ids, numbers, vectors) if one is not None),
    ]
    if any(len(column) != manifest["items"] for column in columns):
        raise ValueError("its arrays differ from its manifest")
    return ItemTable(codes, ids, numbers, details, vectors, manifest[_NEXT_SEQUENCE_NUMBER])


def _validate_text(offsets: ArrayColumn, data: ArrayColumn) -> TextColumn:
    """Arrow trusts the offsets, and would read outside `data` if they were wrong."""
    values = offsets.values
    has_layout = values.dtype == np.int64 and values.ndim == data.values.ndim == 1
    if not has_layout or values[0] or values[-1] != len(data) or (values[1:] < values[:-1]).any():
        raise ValueError("the offsets of a text column are invalid")
    offsets.release_pages()
    return TextColumn(offsets, data)
