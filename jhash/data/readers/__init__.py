"""The table of file formats, and the selection of a reader for a file."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jhash.data.readers.arrow import ArrowReader
from jhash.data.readers.cifar import CifarReader
from jhash.data.readers.fvecs import FvecsReader
from jhash.data.readers.hdf5 import Hdf5Reader
from jhash.data.readers.idx import IdxReader
from jhash.data.readers.interface import (
    ArrayLoader,
    Reader,
    make_pickle_error,
    translate_read_errors,
)
from jhash.data.readers.jsonl import JsonlReader
from jhash.data.readers.matlab import MatlabReader
from jhash.data.readers.npy import NpyReader, NpzReader
from jhash.data.readers.numeric_table import CsvReader
from jhash.data.readers.parquet import ParquetReader
from jhash.data.readers.safetensors import SafetensorsReader
from jhash.errors import InputError

# MAT 7.3 is HDF5 with a MATLAB header, so Hdf5Reader precedes MatlabReader.
READERS: tuple[Reader, ...] = (
    NpyReader(),
    NpzReader(),
    Hdf5Reader(),
    MatlabReader(),
    ParquetReader(),
    ArrowReader(),
    JsonlReader(),
    CsvReader(),
    SafetensorsReader(),
    FvecsReader(),
    IdxReader(),
    CifarReader(),
)
_HEADER_BYTES = 8192


def open_file(path: Path, readers: Sequence[Reader] = ()) -> Mapping[str, ArrayLoader]:
    """Returns a loader for each array in `path`, by key. `readers` take precedence over READERS."""
    with translate_read_errors(path):
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
            file.seek(-len(header[:1]), os.SEEK_END)
            is_pickle = bool(re.match(rb"\x80[\x02-\x05]", header)) and file.read() == b"."
        if not header:
            raise InputError(f"{path} is empty; copy or save it again")
        if header.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the data; run git lfs pull")
        for candidates in (readers, READERS):
            reader = next((r for r in candidates if r.matches_file(path, header)), None)
            if reader := reader or _find_by_suffix(path.name, candidates):
                return reader.open_arrays(path)
    if is_pickle:
        raise make_pickle_error(path)
    suffixes = ", ".join(reader.suffixes[0] for reader in (*readers, *READERS) if reader.suffixes)
    raise InputError(f"{path} is corrupt or in an unknown format; give one of {suffixes}")


def find_reader(name: str, readers: Sequence[Reader] = ()) -> Reader | None:
    """Returns the first of `readers` and READERS that has a suffix of the file name `name`."""
    return _find_by_suffix(name, (*readers, *READERS))


def has_data_suffix(name: str) -> bool:
    """Returns True if `name` ends with the suffix of a built-in format."""
    return find_reader(name) is not None


def _find_by_suffix(name: str, readers: Sequence[Reader]) -> Reader | None:
    return next((r for r in readers if name.lower().endswith(tuple(r.suffixes))), None)
