"""Exact search beside FAISS and USearch, with NumPy arrays as inputs and outputs."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import faiss
import jax
import numpy as np

import jhash
from benchmarks import inputs
from benchmarks.timing import Comparison, compare
from jhash.runtime.threads import CORE_COUNT

_QUERY_COUNT = 512


class Case:
    """One database in a jhash index and in FAISS's two exhaustive modes."""

    def __init__(self, name: str, queries: np.ndarray, codes: np.ndarray) -> None:
        self.name, self.queries, self.codes = name, queries, codes
        self.index = jhash.Index(codes)
        # FAISS has fast kernels only for some lengths, so its codes are padded to one of them.
        padding = (0, 0), (0, {2: 2, 6: 2}.get(codes.shape[1], 0))
        self.faiss_queries, self.faiss_indexes = np.pad(queries, padding), {}
        for mode in ("heap", "counting"):
            index = faiss.IndexBinaryFlat(8 * self.faiss_queries.shape[1])
            index.add(np.pad(codes, padding))
            index.use_heap = mode == "heap"
            self.faiss_indexes[f"FAISS {mode}"] = index

    def compare_batch(self, k: int, **other_peers: Callable[[], np.ndarray]) -> Comparison:
        peers = {
            name: lambda index=index: index.search(self.faiss_queries, k)[0]
            for name, index in self.faiss_indexes.items()
        }
        return compare(
            f"{self.name}, k = {k}",
            lambda: self.index.search(self.queries, k)[0],
            peers | other_peers,
            np.array_equal,
            repeats=2,
            thread_counts=[CORE_COUNT],
        )

    def compare_calls(self, batch_size: int, call_count: int, caller_count: int = 1) -> Comparison:
        """Times `call_count` searches of `batch_size` queries, from `caller_count` threads."""

        def make_calls(index: Any, queries: np.ndarray) -> Callable[[], list]:
            batches = np.resize(
                queries, (caller_count, call_count // caller_count, batch_size, queries.shape[1])
            )

            def search_batches(batches: np.ndarray) -> list:
                if caller_count > 1:  # OpenMP's thread count is per caller, and one is best here.
                    faiss.omp_set_num_threads(1)
                return [index.search(batch, 10)[0] for batch in batches]

            return lambda: list((pool.map if caller_count > 1 else map)(search_batches, batches))

        with ThreadPoolExecutor(caller_count) as pool:
            return compare(
                f"{self.name}, {call_count} calls of {batch_size}"
                + f", from {caller_count} threads" * (caller_count > 1),
                make_calls(self.index, self.queries),
                {
                    name: make_calls(index, self.faiss_queries)
                    for name, index in self.faiss_indexes.items()
                },
                np.array_equal,
                repeats=2,
            )

    def compare_radius(self, radius: int) -> Comparison:
        def check_distances(ours: Any, peer_result: Any) -> bool:
            offsets, distances, _ = peer_result
            parts = np.split(distances, offsets[1:-1].astype(int))
            return all(map(np.array_equal, ours[0], map(np.sort, parts)))

        index = self.faiss_indexes["FAISS heap"]
        return compare(
            f"{self.name}, radius {radius}",
            lambda: self.index.radius_search(self.queries, radius),
            {"FAISS": lambda: index.range_search(self.faiss_queries, radius + 1)},
            check_distances,
            repeats=2,
            thread_counts=[CORE_COUNT],
        )


def make_clustered_case(row_count: int, bits: int) -> Case:
    """Codes around 1000 centres, with each bit flipped with probability 1/8."""
    total = row_count + _QUERY_COUNT
    centres = inputs.make_random_codes(1000, bits)[
        np.random.default_rng(0).integers(0, 1000, total)
    ]
    flips = np.bitwise_and.reduce(
        [inputs.make_random_codes(total, bits, seed) for seed in (1, 2, 3)]
    )
    codes = centres ^ flips
    return Case(f"{row_count:,} x {bits} bits", codes[row_count:], codes[:row_count])


def make_sorted_case() -> Case:
    rows = inputs.make_features(inputs.make_one_hot_labels(1_000_000, 100), 64, noise=0.7)
    codes = jhash.encode(jhash.fit(jhash.ITQ(), jax.random.key(0), rows[::100]), rows)
    queries = codes[:: len(codes) // _QUERY_COUNT][:_QUERY_COUNT].copy()
    return Case("1,000,000 ITQ codes of 64 bits, sorted by class", queries, codes)


def compare_batches() -> Iterator[Comparison]:
    case = make_clustered_case(1_300_000, 64)
    yield from map(case.compare_batch, (10, 100, 2000))
    yield case.compare_radius(12)
    yield make_sorted_case().compare_batch(100)
    if published := inputs.load_cifar10_codes():
        case = Case("50,000 CIFAR-10 codes of 48 bits", published[0][:_QUERY_COUNT], published[1])
        yield from map(case.compare_batch, (10, 1000))
    for row_count, bits in (900_000, 16), (700_000, 256), (900_000, 384), (300_000, 1024):
        yield from map(make_clustered_case(row_count, bits).compare_batch, (10, 100))
    yield make_clustered_case(13_000_000, 64).compare_batch(10)


def compare_few_queries() -> Iterator[Comparison]:
    for row_count, bits in (
        *((11_000, 64), (11_000, 384), (110_000, 64), (110_000, 384)),
        *((300_000, 1024), (700_000, 256), (1_300_000, 64)),
    ):
        case = make_clustered_case(row_count, bits)
        yield case.compare_calls(1, 200)
    yield from (case.compare_calls(size, 128 // size) for size in (2, 7, 32))
    yield case.compare_calls(1, 200, caller_count=2)


def compare_usearch() -> Iterator[Comparison]:
    import usearch.index

    case, metric = make_clustered_case(110_000, 64), usearch.index.MetricKind.Hamming

    def search_usearch(batch_size: int) -> np.ndarray:
        results = [
            usearch.index.search(case.codes, batch, 10, metric, exact=True, dtype="b1").distances
            for batch in np.split(case.queries, len(case.queries) // batch_size)
        ]
        return np.vstack(results)

    peers = {f"USearch by {size}": lambda size=size: search_usearch(size) for size in (1, 4, 64)}
    yield case.compare_batch(10, **peers)


def run() -> Iterator[Comparison]:
    for part in (compare_batches, compare_few_queries, compare_usearch):
        yield from part()
