"""Arrays whose rows stay on disk until they are indexed."""

import abc
import functools
import math
import mmap
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jhash.errors import InputError

_BLOCK_VALUES = 2**22
_MAX_SEQUENTIAL_PASSES = 6


class LazyArray(abc.ABC):
    """Has an array's shape and dtype. Indexing reads only the selected rows, as a NumPy array."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abc.abstractmethod
    def _read(self, rows: np.ndarray) -> np.ndarray: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        first, *rest = key if isinstance(key, tuple) else (key,)
        rows = np.arange(*first.indices(len(self))) if isinstance(first, slice) else np.array(first)
        if rows.dtype == bool:
            rows = np.arange(len(self))[rows]
        if rows.size and not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"rows {rows.min()} to {rows.max()} are not all among {len(self)}")
        block = self._read(np.where(rows < 0, rows + len(self), rows).astype(np.int64).ravel())
        return block.reshape(*rows.shape, *self.shape[1:])[(*[slice(None)] * rows.ndim, *rest)]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class Rows(LazyArray):
    """The rows `indices` (integers or a mask) of the array `source`, read only when indexed."""

    def __init__(self, source: Any, indices: ArrayLike) -> None:
        self.source, self.indices = source, np.asarray(indices)
        if self.indices.dtype == bool:
            self.indices = np.flatnonzero(self.indices)
        self.shape, self.dtype = (len(self.indices), *source.shape[1:]), source.dtype

    def _read(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self.source[self.indices[rows].astype(np.int64)])


class Shards(LazyArray):
    """A concatenation of arrays. One shard is open at a time, so there can be thousands."""

    def __init__(self, names: Sequence[str], open_shard: Callable[[str], Any]) -> None:
        self.names, self.open_shard = names, functools.lru_cache(1)(open_shard)
        shapes, dtypes = zip(*((s.shape, s.dtype) for s in map(open_shard, names)), strict=True)
        for name, shape, dtype in zip(names, shapes, dtypes, strict=True):
            if not shape or shape[1:] != shapes[0][1:]:
                raise InputError(
                    f"{name} has shape {shape} but {names[0]} has {shapes[0]}; "
                    "the parts of an array must differ only in their number of rows"
                )
            # Promotion would turn numbers into text, or mix 0-255 pixels with real ones.
            is_pixel_mix = len(shape) > 2 and dtype != dtypes[0]
            if is_pixel_mix or (dtype.kind in "SU") != (dtypes[0].kind in "SU"):
                raise InputError(
                    f"{name} has dtype {dtype} but {names[0]} has {dtypes[0]}; use one dtype"
                )
        self.starts = np.cumsum([0, *(shape[0] for shape in shapes)])
        self.shape, self.dtype = (int(self.starts[-1]), *shapes[0][1:]), np.result_type(*dtypes)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        shard_indices = np.searchsorted(self.starts, rows, side="right") - 1
        block = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for index in np.unique(shard_indices):
            shard, mask = self.open_shard(self.names[index]), shard_indices == index
            if mask.all():
                return np.asarray(shard[rows - self.starts[index]], self.dtype)
            block[mask] = shard[rows[mask] - self.starts[index]]
        return block


class CastRows(LazyArray):
    """The array `source`, converted to `dtype` as its rows are read."""

    def __init__(self, source: Any, dtype: DTypeLike) -> None:
        self.source, self.shape, self.dtype = source, source.shape, np.dtype(dtype)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self.source[rows], self.dtype)


class SequentialRows(LazyArray):
    """An array that is slow to read out of order, such as a Parquet column.

    Once reads have spanned it several times, as random minibatches do, it is copied to a temporary
    file and memory-mapped.
    """

    def __init__(self, source: Any) -> None:
        self.source, self.shape, self.dtype = source, source.shape, source.dtype
        self._spanned_row_count, self._lock = 0, threading.Lock()

    def _read(self, rows: np.ndarray) -> np.ndarray:
        with self._lock:
            self._spanned_row_count += int(np.ptp(rows)) if rows.size else 0
            is_reread = self._spanned_row_count > _MAX_SEQUENTIAL_PASSES * len(self)
            if is_reread and not isinstance(self.source, np.memmap):
                with tempfile.TemporaryFile() as file:
                    file.writelines(block.tobytes() for block in iterate_blocks(self.source))
                    file.flush()
                    self.source = np.memmap(file, self.dtype, "r", shape=self.shape)
        return np.asarray(self.source[rows])


def iterate_blocks(array: Any) -> Iterator[np.ndarray]:
    """Yields `array` as consecutive blocks of rows, each of a few million values."""
    step = max(_BLOCK_VALUES // max(math.prod(array.shape[1:]), 1), 1)
    return (np.asarray(array[start : start + step]) for start in range(0, len(array), step))


def convert_to_native_dtype(array: Any) -> Any:
    """Returns `array` in native byte order, and bfloat16 or float8 as float32. Values are kept."""
    dtype = array.dtype.newbyteorder("=")
    if dtype.name.startswith(("bfloat", "float8")):
        dtype = np.dtype(np.float32)
    if dtype == array.dtype:
        return array
    return CastRows(array, dtype) if is_on_disk(array) and array.ndim > 1 else array.astype(dtype)


def is_on_disk(array: Any) -> bool:
    """Returns True if `array` is read from a file when it is indexed."""
    return isinstance(array, np.memmap | LazyArray)


def select_rows(array: Any, indices: np.ndarray) -> Any:
    """Returns `array[indices]`, which stays on disk if `array` is on disk."""
    return Rows(array, indices) if is_on_disk(array) else array[indices]


def get_source_row(array: Any, row: int) -> int:
    """Returns the index in the user's file of `row` of `array`, for error messages."""
    return get_source_row(array.source, array.indices[row]) if isinstance(array, Rows) else int(row)


def release_pages(array: Any) -> None:
    """Releases the resident pages of a memory-mapped `array`, which count as process memory."""
    while isinstance(array, Rows | CastRows | SequentialRows):
        array = array.source
    if isinstance(array, np.memmap) and array.mode == "r" and hasattr(mmap, "MADV_DONTNEED"):
        while isinstance(array, np.ndarray):
            array = array.base
        if array is not None:
            array.madvise(mmap.MADV_DONTNEED)
