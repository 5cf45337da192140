"""NumPy's .npy and .npz files, and SciPy's sparse .npz files."""

import functools
import math
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from jhash.data.readers import interface
from jhash.data.readers.interface import DEFAULT_KEY, ArrayLoader, make_pickle_error
from jhash.errors import InputError

# A zip member's local header ends with the lengths of its name and of its extra field.
_ZIP_LOCAL_HEADER = struct.Struct("<26x2H")


class NpyReader:
    """One memory-mapped array."""

    suffixes = (".npy",)

    def matches_file(self, path: Path, header: bytes) -> bool:
        return header.startswith(b"\x93NUMPY")

    def open_arrays(self, path: Path) -> dict[str, ArrayLoader]:
        return {DEFAULT_KEY: functools.partial(_map_npy, path)}


class NpzReader:
    """A zip archive of .npy files. Large uncompressed members are memory-mapped."""

    suffixes = (".npz",)
    has_keys = True

    def matches_file(self, path: Path, header: bytes) -> bool:
        return header.startswith(b"PK\x03\x04")

    def open_arrays(self, path: Path) -> dict[str, ArrayLoader]:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename: member for member in archive.infolist()}
        if any(name.endswith(".pkl") for name in members):
            raise make_pickle_error(path)
        if "xl/workbook.xml" in members:
            raise InputError(f'{path} is an Excel workbook; save it as "CSV UTF-8"')
        members = {name[:-4]: member for name, member in members.items() if name.endswith(".npy")}
        if not members:
            raise InputError(f"{path} is a zip archive with no .npy files; extract it")
        if {"format", "shape", "data"} <= members.keys():
            import scipy.sparse

            for member in members.values():
                interface.check_array_size(path, (member.file_size,), 1)
            return {
                DEFAULT_KEY: lambda: interface.convert_to_dense(path, scipy.sparse.load_npz(path))
            }
        return {key: functools.partial(_read_member, path, info) for key, info in members.items()}


def _map_npy(path: Path) -> np.memmap:
    with path.open("rb") as file:
        shape, order, dtype = _read_header(path, file, path.stat().st_size)
        return np.memmap(path, dtype, "r", file.tell(), shape, order)


def _read_member(path: Path, member: zipfile.ZipInfo) -> np.ndarray:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        shape, order, dtype = _read_header(path, file, member.file_size)
        if member.compress_type == zipfile.ZIP_STORED and member.file_size > interface.LARGE_BYTES:
            with path.open("rb") as raw_file:
                raw_file.seek(member.header_offset)
                lengths = _ZIP_LOCAL_HEADER.unpack(raw_file.read(_ZIP_LOCAL_HEADER.size))
                offset = raw_file.tell() + sum(lengths) + file.tell()
            return np.memmap(path, dtype, "r", offset, shape, order)
        interface.check_array_size(path, shape, dtype.itemsize)
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _read_header(path: Path, file: IO[bytes], size: int) -> tuple[tuple[int, ...], Any, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise make_pickle_error(path)
    if math.prod(shape) * max(dtype.itemsize, 1) > size - file.tell() + (not dtype.itemsize):
        raise InputError(
            f"{path} is truncated: it declares an array of shape {shape} in {size:,} bytes; "
            "copy it again"
        )
    return shape, "F" if is_fortran else "C", dtype
