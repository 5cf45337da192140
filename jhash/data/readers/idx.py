"""The IDX format of MNIST and Fashion-MNIST, with or without gzip."""

import functools
import gzip
import math
import re
import struct
from pathlib import Path

import numpy as np

from jhash.data.readers.interface import DEFAULT_KEY, ArrayLoader, check_array_size
from jhash.errors import InputError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SIGNATURE = re.compile(rb"\x00\x00[\x08\x09\x0b-\x0e][\x01-\x04]")


class IdxReader:
    """One array. Its header is two zero bytes, a type code, the rank and the big-endian sizes."""

    suffixes = ("-ubyte", "-ubyte.gz", ".idx", ".idx.gz")

    def matches_file(self, path: Path, header: bytes) -> bool:
        return "idx" in path.name.lower() and _SIGNATURE.match(header) is not None

    def open_arrays(self, path: Path) -> dict[str, ArrayLoader]:
        return {DEFAULT_KEY: functools.partial(_read_array, path)}


def _read_array(path: Path) -> np.ndarray:
    # Browsers decompress downloads without renaming them, so the suffix is unreliable.
    with path.open("rb") as raw_file:
        is_compressed = raw_file.read(2) == b"\x1f\x8b"
    with gzip.open(path) if is_compressed else path.open("rb") as file:
        if not _SIGNATURE.match(signature := file.read(4)):
            raise InputError(f"{path} starts with {signature!r}, which is not an IDX header")
        dtype, rank = np.dtype(_DTYPES[signature[2]]), signature[3]
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        check_array_size(path, shape, dtype.itemsize)
        data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        if file.readinto(data) != len(data) or file.read(1):  # type: ignore[arg-type]
            raise EOFError(f"its size does not match its shape {shape}")
    return data.view(dtype).reshape(shape)
