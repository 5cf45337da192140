"""The speed of `additive` beside FAISS at 48 bytes: encoding, and search of a million items.

python -m benchmarks.vector_search [FILE] [--items 1000000] [--plot speed.png]

Each item and query is a weighted sum of random rows of FILE, by default the bundled emoji's MiniLM
vectors. The plot shows recall@10 against queries/s for several shortlist lengths.
"""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import faiss
import jax
import numpy as np

import jhash
from benchmarks.timing import HEADER, Comparison, compare, time_call
from benchmarks.vector_recall import (
    NEIGHBOUR_COUNT,
    TRAIN_ROWS,
    compute_recall,
    load_rows,
    normalize_rows,
    plot_curves,
)

BYTE_COUNT = 48
QUERY_COUNT = 512
SHORTLISTS = (30, 100, 300, 1000, 3000)
FAST_SCAN = f"PQ{2 * BYTE_COUNT}x4fs"
_MIXTURE_WEIGHTS = np.array([1, 0.8, 0.6, 0.5], np.float32)
_CHUNK_ROWS = 2**15
_ENCODED_ROWS = 4096


class Indexes(NamedTuple):
    """Both libraries' indexes of the same items, with queries and their true neighbours."""

    ours: jhash.Index
    peer: faiss.Index
    train: np.ndarray
    queries: np.ndarray
    expected: np.ndarray


def mix_rows(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns `count` distinct unit vectors with about the mean and covariance of `rows`."""
    mean, weights = rows.mean(0), _MIXTURE_WEIGHTS / np.linalg.norm(_MIXTURE_WEIGHTS)
    mixed = sum(weight * rows[rng.integers(len(rows), size=count)] for weight in weights)
    return normalize_rows(mixed + (1 - weights.sum()) * mean)


def build_indexes(path: str | None, item_count: int) -> Indexes:
    rows, rng = load_rows(path), np.random.default_rng(0)
    train, queries = mix_rows(rows, TRAIN_ROWS, rng), mix_rows(rows, QUERY_COUNT, rng)
    model = jhash.fit(jhash.Additive(bits=8 * BYTE_COUNT), jax.random.key(0), train)
    peer = faiss.index_factory(rows.shape[1], FAST_SCAN)
    peer.train(train)
    codes, neighbours = [], faiss.ResultHeap(QUERY_COUNT, NEIGHBOUR_COUNT, keep_max=True)
    for start in range(0, item_count, _CHUNK_ROWS):
        items = mix_rows(rows, min(_CHUNK_ROWS, item_count - start), rng)
        codes.append(jhash.encode(model, items))
        peer.add(items)
        cosines, found = faiss.knn(queries, items, NEIGHBOUR_COUNT, faiss.METRIC_INNER_PRODUCT)
        neighbours.add_result(cosines, found + start)
    neighbours.finalize()
    ours = jhash.Index(np.concatenate(codes), model=model)
    return Indexes(ours, peer, train, queries, neighbours.I)


def compare_indexes(indexes: Indexes) -> Iterator[Comparison]:
    ours, peer, train, queries, expected = indexes
    comparison = compare(
        f"search_vectors, {QUERY_COUNT} queries, {len(ours):,} items of {BYTE_COUNT} bytes",
        lambda: ours.search_vectors(queries, NEIGHBOUR_COUNT)[1],
        {FAST_SCAN: lambda: peer.search(queries, NEIGHBOUR_COUNT)[1]},
        lambda found, peer_found: found.shape == peer_found.shape,
    )
    our_recall = compute_recall(ours.search_vectors(queries, NEIGHBOUR_COUNT)[1], expected)
    peer_recall = compute_recall(peer.search(queries, NEIGHBOUR_COUNT)[1], expected)
    recalls = f"recall {our_recall:.3f} against {peer_recall:.3f}"
    yield comparison._replace(work=f"{comparison.work}; {recalls}")

    # The quantiser's encoding time does not depend on its codebooks, so it trains very briefly.
    quantizer = faiss.ResidualQuantizer(train.shape[1], BYTE_COUNT, 8)
    quantizer.train_type, quantizer.cp.niter = faiss.ResidualQuantizer.Train_default, 1
    quantizer.cp.min_points_per_centroid = 1
    quantizer.train(train[:1024])
    rows = train[:_ENCODED_ROWS]
    comparison = compare(
        f"encoding {len(rows)} rows to {BYTE_COUNT} bytes",
        lambda: jhash.encode(ours.model, rows),
        {f"RQ{BYTE_COUNT}x8": lambda: quantizer.compute_codes(rows)},
        lambda codes, peer_codes: codes.shape == peer_codes.shape,
        thread_counts=(faiss.omp_get_max_threads(),),
        repeats=2,
    )
    yield comparison._replace(work=f"{comparison.work}; {len(rows) / comparison.ours:,.0f} rows/s")


def measure_curves(indexes: Indexes) -> dict[str, list[tuple[float, float]]]:
    """Returns (queries/s, recall) for each shortlist length, and for FAISS."""
    ours, peer, _, queries, expected = indexes
    searches = {
        "additive": [
            functools.partial(ours.search_vectors, queries, NEIGHBOUR_COUNT, shortlist=shortlist)
            for shortlist in SHORTLISTS
        ],
        FAST_SCAN: [functools.partial(peer.search, queries, NEIGHBOUR_COUNT)],
    }

    def measure_point(search: functools.partial) -> tuple[float, float]:
        found = search()[1]
        return len(queries) / time_call(search)[0], compute_recall(found, expected)

    return {name: list(map(measure_point, calls)) for name, calls in searches.items()}


def run() -> Iterator[Comparison]:
    yield from compare_indexes(build_indexes(None, 1_000_000))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    indexes = build_indexes(options.file, options.items)
    print(HEADER, *(row.format_row() for row in compare_indexes(indexes)), sep="\n")
    curves = measure_curves(indexes)
    for shortlist, (speed, recall) in zip(SHORTLISTS, curves["additive"], strict=True):
        print(f"shortlist {shortlist}: {speed:,.0f} queries/s, recall {recall:.3f}")
    if options.plot:
        plot_curves(options.plot, curves, "queries/s")


if __name__ == "__main__":
    main()
