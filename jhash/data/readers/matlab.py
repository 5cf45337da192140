"""MATLAB's MAT 4 and MAT 5 files (save -v4, -v6 and -v7), and its cell arrays."""

import functools
import io
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jhash.data.readers.interface import ArrayLoader, check_array_size, convert_to_dense
from jhash.errors import InputError

_HEADER_BYTES = 128
_COMPRESSED_TYPE, _OPAQUE_CLASS = 15, 17
# A longer cell array of vectors has one entry for each item, not one for each view.
_MAX_VIEW_CELLS = 8


class MatlabReader:
    """Variables by name. A struct is a dict by field, and so is a cell array by index from 1."""

    suffixes = (".mat",)
    has_keys = True

    def matches_file(self, path: Path, header: bytes) -> bool:
        return header.startswith(b"MATLAB 5")

    def open_arrays(self, path: Path) -> dict[str, ArrayLoader]:
        import scipy.io

        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        if header[-2:] not in (b"IM", b"MI"):
            variables = scipy.io.whosmat(path)
            return {
                entry[0]: functools.partial(_read_variable, path, *entry) for entry in variables
            }
        loaders: dict[str, ArrayLoader] = {}
        for prefix in _read_variable_prefixes(path, "<" if header[-2:] == b"IM" else ">"):
            # The first value of the array flags holds the class.
            if prefix[16 if header[-2:] == b"IM" else 19] == _OPAQUE_CLASS:
                name = _parse_opaque_name(prefix, "<" if header[-2:] == b"IM" else ">")
                loaders[name] = functools.partial(reject_object, path, name)
                continue
            # SciPy cannot list a file that holds an object, so each variable is listed alone.
            ((name, shape, kind),) = scipy.io.whosmat(io.BytesIO(header + prefix))
            if not name.startswith("__"):
                loaders[name] = functools.partial(_read_variable, path, name, shape, kind)
        return loaders


def convert_cell_array(entries: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """Returns a cell array of `shape`, whose `entries` are in column-major order.

    Strings or scalars give an array, and a vector for each item gives a matrix or an object array
    of lists. Other entries give a dict by index from 1.
    """
    if all(isinstance(entry, np.ndarray) for entry in entries):
        if all(entry.size <= 1 for entry in entries):
            is_text = any(entry.dtype.kind == "U" and entry.size for entry in entries)
            values = [entry.item() if entry.size else "" if is_text else None for entry in entries]
            is_matrix = len(shape) == 2 and min(shape) > 1
            return np.array(values).reshape(shape if is_matrix else -1, order="F")
        are_vectors = all(entry.size in (0, *entry.shape) for entry in entries)
        if are_vectors and len(entries) > _MAX_VIEW_CELLS:
            rows = [entry.ravel() for entry in entries]
            if len({len(row) for row in rows}) == 1 and rows[0].dtype.kind in "biuf":
                return np.stack(rows)
            return np.fromiter((row.tolist() for row in rows), object)
    return {str(number): entry for number, entry in enumerate(entries, 1)}


def make_object_error(path: Path, name: str) -> InputError:
    """Returns the error for a variable whose encoding MATLAB does not document."""
    return InputError(
        f"{name} in {path} is a MATLAB object, such as a string, categorical or table; "
        "convert it with cellstr, double or table2array and save it again"
    )


def reject_object(path: Path, name: str) -> None:
    """Raises the error of `make_object_error`."""
    raise make_object_error(path, name)


def _read_variable_prefixes(path: Path, byte_order: str) -> Iterator[bytes]:
    """Yields the first uncompressed bytes of each variable, which hold its name and shape."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(_HEADER_BYTES)
        while tag := file.read(8):
            data_type, length = struct.unpack(f"{byte_order}2I", tag)
            if (end := file.tell() + length) > size:
                raise EOFError("its last variable is incomplete")
            data = file.read(min(length, 4096))
            if data_type == _COMPRESSED_TYPE:
                yield zlib.decompressobj().decompress(data, 4096)
            else:
                yield tag + data
            file.seek(end)


def _parse_opaque_name(prefix: bytes, byte_order: str) -> str:
    data_type, length = struct.unpack_from(f"{byte_order}2I", prefix, 24)
    small_length = data_type >> 16  # A name of up to 4 bytes is stored inside its tag.
    name = prefix[28 : 28 + small_length] if small_length else prefix[32 : 32 + length]
    return name.decode("latin-1")


def _read_variable(path: Path, name: str, shape: tuple[int, ...], kind: str) -> Any:
    import scipy.io

    if kind != "sparse":
        check_array_size(path, shape, 1)
    value = scipy.io.loadmat(path, variable_names=[name], spmatrix=False)[name]
    value = _convert_value(value, path, name)
    if isinstance(value, InputError):
        raise value
    if kind == "double" and value.dtype.kind in "iu":  # MAT 5 stores whole numbers as integers.
        return value.astype(np.promote_types(value.dtype, np.float32))
    return value.astype(bool) if kind == "logical" else value


def _convert_value(value: Any, path: Path, name: str) -> Any:
    """Returns an array or a dict. An object gives an error, to be raised only if it is used."""
    from scipy.io import matlab

    if hasattr(value, "toarray"):
        return convert_to_dense(path, value)
    if isinstance(value, matlab.MatlabOpaque | matlab.MatlabFunction):
        return make_object_error(path, name)
    if value is None:  # A struct with no fields.
        return {}
    if value.dtype.names:
        fields = {field: value[field] for field in value.dtype.names}
        return {
            field: _convert_value(
                cells.flat[0] if cells.size == 1 else cells, path, f"{name}/{field}"
            )
            for field, cells in fields.items()
        }
    if value.dtype == object:
        entries = [_convert_value(entry, path, name) for entry in value.ravel(order="F")]
        if errors := [entry for entry in entries if isinstance(entry, InputError)]:
            return errors[0]
        return convert_cell_array(entries, value.shape)
    return np.char.rstrip(value) if value.dtype.kind == "U" else value
