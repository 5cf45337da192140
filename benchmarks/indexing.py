"""The cost of an index's features: filters, changes, duplicates, and opening string ids."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import faiss
import numpy as np

import jhash
from benchmarks.timing import Comparison, compare

_OPEN_INDEX = """
import json, sys, time
import psutil
from jhash import Index
process, figures = psutil.Process(), []
baseline, start = process.memory_info().rss, time.perf_counter()
index = Index.load(sys.argv[1])
figures.append((time.perf_counter() - start, process.memory_info().rss - baseline))
_, ids = index.search(index.codes[:8])
figures.append((time.perf_counter() - start, process.memory_info().rss - baseline))
index.lookup(ids[0])
figures.append((time.perf_counter() - start, process.memory_info().rss - baseline))
print(json.dumps(figures))
"""


def run(item_count: int = 1_000_000) -> Iterator[Comparison]:
    yield from compare_filters(item_count)
    yield from compare_changes(item_count)
    yield from compare_opening(10 * item_count)


def compare_filters(item_count: int = 1_000_000) -> Iterator[Comparison]:
    """A ratio of 0.67x or more means at most 1.5 times the time of the unfiltered search."""
    rng, codes = np.random.default_rng(0), _make_codes(item_count)
    tenants = np.array([f"tenant-{number}" for number in range(1000)], object)
    details = {
        "language": rng.choice(["en", "fr"], item_count),
        "tenant": rng.choice(tenants, item_count),
        "year": rng.integers(1900, 2000, item_count),
    }
    ids = rng.permutation(item_count)
    index = jhash.Index(codes, ids, details=details)
    half, few, tenant_cycle = ids[::2].copy(), ids[::1000].copy(), iter(np.tile(tenants, 100))
    cases: dict[str, Callable[[], dict[str, Any]]] = {
        "text, 50% pass": lambda: {"where": {"language": "en"}},
        "range, 1% pass": lambda: {"where": {"year": {">=": 1999}}},
        "new text in each call, 0.1% pass": lambda: {"where": {"tenant": next(tenant_cycle)}},
        "allowed_ids, 50% pass": lambda: {"allowed_ids": half},
        "allowed_ids, 0.1% pass": lambda: {"allowed_ids": few},
    }
    for query_count, call_count in (512, 1), (1, 100):
        queries = _make_codes(query_count, seed=1)

        def make_calls(get_filters: Callable[[], Any], queries=queries, count=call_count) -> Any:  # noqa: ANN001
            return lambda: [
                index.search(queries, 10, **get_filters())[0][:, 0] for _ in range(count)
            ]

        for name, get_filters in cases.items():
            yield compare(
                f"{call_count} x {query_count} queries, {item_count:,} items, {name}",
                make_calls(get_filters),
                {"unfiltered": make_calls(dict)},
                lambda filtered, unfiltered: np.all(np.greater_equal(filtered, unfiltered)),
                repeats=2,
                thread_counts=[1],
            )


def compare_changes(item_count: int = 1_000_000) -> Iterator[Comparison]:
    codes, new_codes = _make_codes(item_count), _make_codes(100 * 100, seed=1).reshape(100, 100, -1)
    reference = faiss.IndexBinaryFlat(64)
    reference.add(codes)

    def make_loop(index: Any) -> Callable[[], list]:
        return lambda: [(index.add(batch), index.search(batch[:1], 1)[0])[1] for batch in new_codes]

    yield compare(
        f"100 x (add 100 items, search 1 query), {item_count:,} items",
        make_loop(jhash.Index(codes)),
        {"FAISS": make_loop(reference)},
        np.array_equal,
    )
    for size in item_count // 100, item_count:
        ids = _make_ids(size)
        index = jhash.Index(codes[:size], ids)

        def change_items(index: jhash.Index = index, ids: list[str] = ids) -> None:
            for item_id in ids[:: len(ids) // 100]:
                code = index.lookup(item_id)["codes"]
                index.remove(item_id)
                index.add(code, item_id)

        work = f"100 x (look up, remove, add) one string id, {size:,} items"
        yield compare(work, change_items, {}, np.array_equal)
    index = jhash.Index(codes)
    work = f"find_duplicates(radius=3), {item_count:,} random 64-bit codes"
    yield compare(work, lambda: len(index.find_duplicates(3)), {}, np.array_equal, repeats=1)


def compare_opening(item_count: int = 10_000_000) -> Iterator[Comparison]:
    """Cumulative time and resident memory of a new process, with the files in the page cache."""
    with tempfile.TemporaryDirectory() as directory:
        jhash.Index(_make_codes(item_count), _make_ids(item_count)).save(directory)
        disk_bytes = sum(path.stat().st_size for path in Path(directory).rglob("*.npy"))
        output = subprocess.check_output([sys.executable, "-c", _OPEN_INDEX, directory])
    stages = f"open {item_count:,} string ids", "and search", "and look up an id"
    for stage, (seconds, memory_bytes) in zip(stages, json.loads(output), strict=True):
        memory = f"memory {memory_bytes / disk_bytes:.2f}x the {disk_bytes / 1e6:.0f} MB on disk"
        yield Comparison(f"{stage}; {memory}", seconds, seconds, {})


def _make_codes(row_count: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 256, (row_count, 8), np.uint8)


def _make_ids(row_count: int) -> list[str]:
    return [f"doc-{row:08}" for row in range(row_count)]
