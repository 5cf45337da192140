"""The interface of a file reader, and the checks that all readers share."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from jhash import limits
from jhash.errors import InputError

# Returns a NumPy array, a LazyArray, or a dict of them for a nested value such as a MATLAB struct.
ArrayLoader = Callable[[], Any]
# The key of the array in a format that stores one array without a name.
DEFAULT_KEY = "features"
# Arrays above this size stay on disk where the format allows it.
LARGE_BYTES = 2**27
# Deflate's compression ratio is at most 1032.
_MAX_COMPRESSION_RATIO = 1100


class Reader(Protocol):
    """One file format. Pass an instance to `load_dataset(..., readers=[reader])` to add one."""

    @property
    def suffixes(self) -> tuple[str, ...]:
        """The lower-case endings of its file names, used if no reader's `matches_file` is true."""

    def matches_file(self, path: Path, header: bytes) -> bool:
        """Returns True if `header`, the file's first 8 KiB, has this format's signature."""

    def open_arrays(self, path: Path) -> Mapping[str, ArrayLoader]:
        """Returns, by key, a function that reads each array. A function is called at most once."""


@contextlib.contextmanager
def translate_read_errors(path: Path | str) -> Iterator[None]:
    """Converts a format library's exceptions to an `InputError` that names `path`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The libraries raise exceptions of many types for corrupt files.
        cause = " ".join(str(error).split())[:160] or type(error).__name__
        if isinstance(error, MemoryError) or "allocate memory" in cause:
            raise InputError(
                f"out of memory while reading {path} ({cause}); use a machine with more memory, "
                "or save dense arrays as .npy, which is memory-mapped"
            ) from error
        if isinstance(error, PermissionError):
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        raise InputError(f"{path} is truncated or corrupt ({cause}); copy it again") from error


def check_array_size(path: Path, shape: tuple[int, ...], itemsize: int) -> None:
    """Raises `InputError` if an array of `shape` cannot fit in the file or in memory."""
    array_bytes, file_bytes = math.prod(map(int, shape)) * itemsize, path.stat().st_size
    if array_bytes > max(file_bytes * _MAX_COMPRESSION_RATIO, LARGE_BYTES):
        raise InputError(
            f"{path} has {file_bytes:,} bytes but declares an array of shape {shape}; copy it again"
        )
    limits.check_memory(f"reading {path}", array_bytes, "save it as .npy, which is memory-mapped")


def convert_to_dense(path: Path, matrix: Any) -> Any:
    """Returns the SciPy sparse `matrix` from `path` as a NumPy array."""
    array_bytes = math.prod(map(int, matrix.shape)) * matrix.dtype.itemsize
    description = f"the sparse {matrix.shape} matrix in {path}"
    limits.check_memory(description, array_bytes, "keep fewer columns")
    if hasattr(matrix, "check_format"):  # `toarray` does not check that the indices are in bounds.
        matrix.check_format()
    return matrix.toarray()


def make_pickle_error(path: Path) -> InputError:
    """Returns the error for a file that contains a pickle."""
    return InputError(
        f"{path} holds a pickle, which could run code and is never loaded; "
        "save plain arrays of numbers or strings with numpy.savez"
    )
