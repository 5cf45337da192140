"""The .fvecs, .bvecs and .ivecs files of the TEXMEX corpora (SIFT1M, GIST1M) and FAISS."""

import functools
from pathlib import Path

import numpy as np

from jhash.data.lazy_arrays import LazyArray, release_pages
from jhash.data.readers.interface import DEFAULT_KEY, ArrayLoader
from jhash.errors import InputError

_DTYPES = {".fvecs": "<f4", ".bvecs": "u1", ".ivecs": "<i4"}


class FvecsReader:
    """One array. Each record is a little-endian int32 width followed by that many values."""

    suffixes = tuple(_DTYPES)

    def matches_file(self, path: Path, header: bytes) -> bool:
        return False  # The format has no signature.

    def open_arrays(self, path: Path) -> dict[str, ArrayLoader]:
        return {DEFAULT_KEY: functools.partial(_VectorRecords, path)}


class _VectorRecords(LazyArray):
    """Memory-mapped records, whose widths are checked as they are read."""

    def __init__(self, path: Path) -> None:
        self.path, self.dtype = path, np.dtype(_DTYPES[path.suffix.lower()])
        width, size = int(np.fromfile(path, "<i4", 1)[0]), path.stat().st_size
        if width < 1 or size % (4 + width * self.dtype.itemsize):
            raise EOFError(f"{size:,} bytes are not a whole number of vectors of width {width}")
        self.records = np.memmap(path, [("width", "<i4"), ("values", self.dtype, (width,))], "r")
        self.shape = (len(self.records), width)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        records = np.asarray(self.records)
        if (invalid := rows[records["width"][rows] != self.shape[1]]).size:
            raise InputError(
                f"{self.path}: vector {invalid[0]} has width {records['width'][invalid[0]]}, "
                f"not {self.shape[1]}; give vectors of one width"
            )
        block = records["values"][rows]
        release_pages(self.records)
        return block
