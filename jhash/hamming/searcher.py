"""Search over any number of codes: segments on all devices and hosts, and their merged results."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, UInt8

from jhash.errors import InputError, check_count
from jhash.hamming import bit_ops, direct_scan, segment, top_k
from jhash.hamming.kernels.interface import BlockMask, SearchKernel
from jhash.hamming.row_mask import RowMask, pack_row_mask
from jhash.hamming.segment import Segment
from jhash.progress import Progress
from jhash.runtime import batching, devices, hosts, threads
from jhash.runtime.pytree import get_array_namespace, is_traced

# Row indices are 32-bit within a segment, and 64-bit on the host.
_MAX_SEGMENT_ROWS = {"cpu": 2**20, "accelerator": 2**24}
_MAX_SEGMENT_BYTES = {"cpu": 2**27, "accelerator": 2**28}
# Each k is a compilation, so k is rounded up to one of these times a power of ten.
_K_STEPS = (10, 20, 30, 50, 70)

type RowFilter = Bool[np.ndarray, " n"] | RowMask | None


class TopKResult(NamedTuple):
    """Each query's nearest codes, ordered by distance and then row index."""

    distances: Int[np.ndarray, "q k"]
    rows: Int[np.ndarray, "q k"]


class RadiusResult(NamedTuple):
    """All hits, ordered by query, distance and row index. Query i's hits end at `ends[i]`."""

    distances: Int[np.ndarray, " hits"]
    rows: Int[np.ndarray, " hits"]
    ends: Int[np.ndarray, " q"]


class Searcher(Protocol):
    """An immutable snapshot of codes, which any number of threads may search at once."""

    def update_codes(
        self, codes: UInt8[np.ndarray, "n bytes"], first_changed_row: int
    ) -> "Searcher":
        """Returns a searcher of `codes` that reuses the layout before `first_changed_row`."""

    def search_top_k(
        self, query_codes: Any, k: int, row_mask: RowFilter = None, progress: Progress = iter
    ) -> TopKResult:
        """Returns each query's k nearest allowed rows, or all of them if there are fewer."""

    def search_radius(
        self, query_codes: Any, radius: int, row_mask: RowFilter = None
    ) -> RadiusResult:
        """Returns each query's allowed rows at a distance of `radius` or less."""


def search(
    query_codes: UInt8[Any, "q bytes"], codes: UInt8[Any, "n bytes"], k: int = 10
) -> tuple[Int[Any, "q k"], Int[Any, "q k"]]:
    """Finds each query's k nearest codes exactly. Ties go to the lower row index.

    To search the same codes repeatedly, use `jhash.Index`, which builds their layout once.

    Args:
        query_codes: Packed codes, [queries, bytes], or one code, [bytes].
        codes: The packed database, [items, bytes].
        k: The number of hits. If there are fewer items, all are returned.

    Returns:
        Hamming distances and row indices, each [queries, k] or for one code [k], nearest first.
    """
    if np.ndim(query_codes) == 1:
        distances, rows = search(
            get_array_namespace(query_codes).asarray(query_codes)[None], codes, k
        )
        return distances[0], rows[0]
    codes = bit_ops.validate_codes(codes, "database codes")
    if not is_traced(query_codes, codes):
        distances, rows = create_searcher(codes).search_top_k(query_codes, k)
        return distances, rows
    queries = bit_ops.validate_codes(query_codes, "query codes", codes.shape[1])
    k = min(check_count("k", k), len(codes))
    if not k:
        return (jnp.zeros((len(queries), 0), jnp.int32),) * 2
    database = segment.build_traced_segment(jnp.asarray(codes))

    def search_query(query: jax.Array) -> Any:
        return tuple(part[0] for part in segment.search_top_k(database, query[None], k))

    batch_size = segment.get_max_batch_size(database.capacity, k)
    words = bit_ops.convert_to_words(jnp.asarray(queries))
    return jax.lax.map(search_query, words, batch_size=batch_size)


def create_searcher(
    codes: UInt8[np.ndarray, "n bytes"], kernel: SearchKernel | None = None
) -> Searcher:
    """Returns a searcher of `codes`, which must not change afterwards. Its layout is lazy."""
    if hosts.get_process_count() == 1:
        return DeviceSearcher(codes, kernel)
    return MultiHostSearcher(DeviceSearcher(codes[:0], kernel)).update_codes(codes, 0)


class DeviceSearcher:
    """A `Searcher` whose segments are distributed over this process's devices.

    Args:
        codes: All codes.
        kernel: Replaces the default kernel in each segment that it supports.
        segments: Layouts of a prefix of `codes`, by their range of rows.
    """

    def __init__(
        self,
        codes: UInt8[np.ndarray, "n bytes"],
        kernel: SearchKernel | None = None,
        segments: Mapping[range, Segment] | None = None,
    ) -> None:
        self._codes, self._kernel, self._segments = codes, kernel, segments or {}
        self._last_scan: tuple[Any, np.ndarray | None, np.ndarray] | None = None
        self._build_lock = threading.Lock()

    def update_codes(self, codes: UInt8[np.ndarray, "n bytes"], first_changed_row: int) -> Searcher:
        unchanged = min(first_changed_row, len(codes))
        kept = {rows: one for rows, one in self._segments.items() if rows.stop <= unchanged}
        return DeviceSearcher(codes, self._kernel, kept)

    def search_top_k(
        self, query_codes: Any, k: int, row_mask: RowFilter = None, progress: Progress = iter
    ) -> TopKResult:
        query_codes = bit_ops.validate_codes(query_codes, "query codes", self._codes.shape[1])
        mask = _validate_row_mask(row_mask, len(self._codes))
        allowed_count = len(self._codes) if mask is None else mask.allowed_count
        k = min(check_count("k", k), allowed_count)
        shape = len(query_codes), k
        if 0 in shape:
            return TopKResult(np.zeros(shape, np.int32), np.zeros(shape, np.int64))
        if self._can_scan(allowed_count, len(query_codes)):
            return TopKResult(*self._scan_rows(0, query_codes, k, mask))
        # A few appended rows are scanned directly, so that adding does not force a new layout.
        segments = self._segments
        tail_start = max((rows.stop for rows in segments), default=0)
        tail_size = len(self._codes) - tail_start
        if tail_size and not self._can_scan(tail_size, len(query_codes)):
            segments, tail_start = self._build_segments(), len(self._codes)
        results = [_search_segments(segments, query_codes, k, mask, progress)]
        if tail_start < len(self._codes):
            results.append(self._scan_rows(tail_start, query_codes, k, mask))
        return TopKResult(*map(np.ascontiguousarray, top_k.merge_top_k(results, k)))

    def search_radius(
        self, query_codes: Any, radius: int, row_mask: RowFilter = None
    ) -> RadiusResult:
        query_codes = bit_ops.validate_codes(query_codes, "query codes", self._codes.shape[1])
        queries, radius = bit_ops.convert_to_words(query_codes), check_count("radius", radius, 0)
        mask, segments = _validate_row_mask(row_mask, len(self._codes)), self._build_segments()

        def search_batch(batch: batching.Batch) -> Int[np.ndarray, "3 hits"]:
            arguments = batch.read_rows(queries), batch.row_count, radius
            hits = [
                segment.search_radius(one, *arguments, _get_block_mask(mask, rows, one))
                + np.array([[batch.start], [0], [rows.start]])
                for rows, one in segments.items()
            ]
            return _sort_hits([np.zeros((3, 0), np.int64), *hits])

        batch_size = _choose_batch_size(segments, len(queries), 1)
        results = batching.iterate_batches(search_batch, range(len(queries)), batch_size)
        return _split_hits(np.concatenate([hits for _, hits in results], axis=1), len(queries))

    def _can_scan(self, row_count: int, query_count: int) -> bool:
        word_pairs = query_count * row_count * -(-self._codes.shape[1] // 8)
        return word_pairs <= direct_scan.MAX_WORD_PAIRS and self._kernel is None

    def _scan_rows(
        self, first_row: int, query_codes: np.ndarray, k: int, mask: RowMask | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Searches the allowed rows from `first_row` on, and caches their layout."""
        scan = self._last_scan
        if scan is None or scan[0] != (first_row, mask):
            rows = None if mask is None else np.flatnonzero(mask.is_allowed[first_row:])
            codes = self._codes[first_row:] if rows is None else self._codes[first_row:][rows]
            scan = self._last_scan = (first_row, mask), rows, direct_scan.build_columns(codes)
        _, rows, columns = scan
        distances, indices = direct_scan.search_top_k(columns, query_codes, k)
        indices = indices if rows is None else rows[indices]
        return distances, indices + first_row if first_row else indices

    def _build_segments(self) -> Mapping[range, Segment]:
        """Returns segments of all rows, in order, after building those that are missing."""
        kind, local_devices = devices.get_device_kind(), jax.local_devices()
        row_count, byte_count = self._codes.shape
        size = _MAX_SEGMENT_ROWS[kind]
        while size * byte_count > _MAX_SEGMENT_BYTES[kind] or (
            len(local_devices) > 1 and size * len(local_devices) > 2 * max(row_count, 2**8)
        ):
            size //= 4
        ranges = [range(start, min(start + size, row_count)) for start in range(0, row_count, size)]

        def build_missing(rows: range) -> Segment:
            device = local_devices[rows.start // size % len(local_devices)]
            return self._segments.get(rows) or segment.build_segment(
                self._codes[rows.start : rows.stop], device, self._kernel
            )

        if list(self._segments) != ranges:
            with self._build_lock:
                built = threads.map_in_threads(build_missing, ranges)
                self._segments = dict(zip(ranges, built, strict=True))
        return self._segments


class MultiHostSearcher:
    """A `Searcher` in which each process searches its partition, and all get the merged result."""

    def __init__(self, local_searcher: Searcher, row_count: int = 0) -> None:
        self._local_searcher, self._row_count = local_searcher, row_count
        self._local_rows = hosts.get_row_partition(row_count)

    def update_codes(self, codes: UInt8[np.ndarray, "n bytes"], first_changed_row: int) -> Searcher:
        rows = hosts.get_row_partition(len(codes))
        unchanged = first_changed_row - rows.start if rows.start == self._local_rows.start else 0
        local = self._local_searcher.update_codes(codes[rows.start : rows.stop], unchanged)
        return MultiHostSearcher(local, len(codes))

    def search_top_k(
        self, query_codes: Any, k: int, row_mask: RowFilter = None, progress: Progress = iter
    ) -> TopKResult:
        local = self._local_searcher.search_top_k(
            query_codes, k, self._slice_mask(row_mask), progress
        )
        parts = map(hosts.gather_arrays, (local.distances, local.rows + self._local_rows.start))
        return TopKResult(*top_k.merge_top_k(list(zip(*parts, strict=True)), k))

    def search_radius(
        self, query_codes: Any, radius: int, row_mask: RowFilter = None
    ) -> RadiusResult:
        local = self._local_searcher.search_radius(query_codes, radius, self._slice_mask(row_mask))
        query_indices = np.arange(len(local.ends)).repeat(np.diff(local.ends, prepend=0))
        hits = np.stack([query_indices, local.distances, local.rows + self._local_rows.start])
        return _split_hits(_sort_hits(hosts.gather_arrays(hits)), len(local.ends))

    def _slice_mask(self, row_mask: RowFilter) -> RowFilter:
        mask = _validate_row_mask(row_mask, self._row_count)
        return mask and mask.is_allowed[self._local_rows.start : self._local_rows.stop]


def _search_segments(
    segments: Mapping[range, Segment],
    query_codes: UInt8[np.ndarray, "q bytes"],
    k: int,
    mask: RowMask | None,
    progress: Progress,
) -> tuple[np.ndarray, np.ndarray]:
    queries, rounded_k = bit_ops.convert_to_words(query_codes), _round_up_k(k)

    def search_batch(batch: batching.Batch) -> tuple[np.ndarray, np.ndarray]:
        padded, window = batch.read_rows(queries), np.s_[: batch.row_count, :k]
        # Every device receives its work before the first result is awaited.
        pending = [
            segment.search_top_k(
                one, padded, min(rounded_k, one.capacity), _get_block_mask(mask, rows, one)
            )
            for rows, one in segments.items()
        ]
        results = [
            (np.asarray(distances)[window], np.asarray(indices)[window] + np.int64(rows.start))
            for rows, (distances, indices) in zip(segments, pending, strict=True)
        ]
        return top_k.merge_top_k(results, k)

    batch_size = _choose_batch_size(segments, len(queries), rounded_k)
    return batching.map_batches(search_batch, range(len(queries)), batch_size, progress)


def _round_up_k(k: int) -> int:
    scale = 10 ** max(len(str(k)) - 2, 0)
    return next((step * scale for step in _K_STEPS if step * scale >= k), 100 * scale)


def _choose_batch_size(segments: Mapping[range, Segment], query_count: int, k: int) -> int:
    capacity = max((one.capacity for one in segments.values()), default=1)
    max_size = segment.get_max_batch_size(capacity, k)
    if devices.get_device_kind() != "cpu":
        return batching.choose_batch_size(query_count, max_size)
    # A padding query costs as much as a real one, so the size is rounded down to a power of 4.
    queries_per_thread = -(-query_count // threads.CORE_COUNT)
    return batching.choose_batch_size(queries_per_thread // 4 + 1, max_size, growth_factor=4)


def _validate_row_mask(row_mask: RowFilter, row_count: int) -> RowMask | None:
    if row_mask is None:
        return None
    mask = pack_row_mask(row_mask)
    if len(mask.is_allowed) != row_count:
        raise InputError(f"row_mask has {len(mask.is_allowed)} values for {row_count} codes")
    return mask if mask.allowed_count < row_count else None


def _get_block_mask(mask: RowMask | None, rows: range, target: Segment) -> BlockMask:
    if mask is None:
        return None
    return mask.get_block_mask(rows, target.capacity, target.blocks.sharding)


def _sort_hits(parts: list[Int[np.ndarray, "3 _"]]) -> Int[np.ndarray, "3 hits"]:
    """Concatenates `parts`, which are in order of rows, and sorts by query and distance."""
    hits = np.concatenate(parts, axis=1)
    return hits[:, np.argsort(hits[0] << 16 | hits[1], kind="stable")]


def _split_hits(hits: Int[np.ndarray, "3 hits"], query_count: int) -> RadiusResult:
    ends = np.searchsorted(hits[0], np.arange(query_count), side="right")
    return RadiusResult(hits[1].astype(np.int32), hits[2], ends)
