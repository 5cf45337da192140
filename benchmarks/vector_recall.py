"""Prints and plots recall@10 against bytes for `additive` and for FAISS's quantisers.

python -m benchmarks.vector_recall FILE [--bytes 16 32 48 64 96] [--plot recall.png]

The rows are scaled to unit length and shuffled. The first 1000 are the queries, the next 12,000
train each index, and the 12,000 after those are the database. Recall is that of the cosine
neighbours. FAISS is scored as it searches, and by the cosine with its decoded rows.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import faiss
import jax
import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

import jhash

QUERY_COUNT = 1000
TRAIN_ROWS = DATABASE_ROWS = 12_000
NEIGHBOUR_COUNT = 10
PEERS = ("OPQ", "RQ", "RaBitQ")
# RaBitQ stores two floats beside the bits of each vector.
_RABITQ_EXTRA_BYTES = 8


class Split(NamedTuple):
    queries: np.ndarray
    train: np.ndarray
    database: np.ndarray


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def load_rows(path: str | None) -> np.ndarray:
    """Returns the shuffled unit rows of the last view of a data file, or of the bundled emoji."""
    rows = np.asarray([*jhash.load_dataset(path).views.values()][-1], np.float32)
    return normalize_rows(rows)[np.random.default_rng(0).permutation(len(rows))]


def compute_recall(found: np.ndarray, expected: np.ndarray) -> float:
    return float((expected[:, :, None] == found[:, None]).any(2).mean())


def search_jhash(split: Split, byte_count: int) -> dict[str, np.ndarray]:
    model = jhash.fit(jhash.Additive(bits=8 * byte_count), jax.random.key(0), split.train)
    index = jhash.Index(jhash.encode(model, split.database), model=model)
    return {"additive": index.search_vectors(split.queries, NEIGHBOUR_COUNT)[1]}


def search_faiss(split: Split, byte_count: int, peer: str) -> dict[str, np.ndarray]:
    """Returns the neighbours by the index's search and by its decoded rows, if it has this size."""
    width = split.train.shape[1]
    rabitq_width = 8 * (byte_count - _RABITQ_EXTRA_BYTES)
    if peer == "RaBitQ" and not 0 < rabitq_width <= 2 * width:
        return {}
    factory = {
        "OPQ": f"OPQ{byte_count}_{width + -width % byte_count},PQ{byte_count}np",
        "RQ": f"RQ{byte_count}x8",
        "RaBitQ": f"{'PCAR' if rabitq_width < width else 'RR'}{rabitq_width},RaBitQ",
    }[peer]
    index = faiss.index_factory(width, factory)
    index.train(split.train)
    index.add(split.database)
    decoded = index.reconstruct_n(0, index.ntotal)
    return {
        peer: index.search(split.queries, NEIGHBOUR_COUNT)[1],
        f"{peer}, normalised": jhash.float_neighbours(split.queries, decoded, NEIGHBOUR_COUNT),
    }


def plot_curves(
    path: Path, curves: Mapping[str, Sequence[tuple[float, float]]], x_label: str
) -> None:
    """Saves one line of (x, recall) points for each of `curves`, on a logarithmic x axis."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel="recall@10", xscale="log")
    for name, points in curves.items():
        axes.plot(*zip(*sorted(points), strict=True), "o-", label=name)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a data file with at least 25,000 rows")
    parser.add_argument("--bytes", type=int, nargs="+", default=[16, 32, 48, 64, 96])
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps FAISS's slow results")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    rows = load_rows(options.file)
    split = Split(*np.split(rows, np.cumsum([QUERY_COUNT, TRAIN_ROWS, DATABASE_ROWS]))[:3])
    expected = jhash.float_neighbours(split.queries, split.database, NEIGHBOUR_COUNT)
    cache = (
        json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    )

    def score_results(results: dict[str, np.ndarray]) -> dict[str, float]:
        return {name: compute_recall(found, expected) for name, found in results.items()}

    table, curves = [], {}
    for byte_count in options.bytes:
        recalls = score_results(search_jhash(split, byte_count))
        for peer in options.peers:
            if (key := f"{Path(options.file).name} {peer} {byte_count}") not in cache:
                cache[key] = score_results(search_faiss(split, byte_count, peer))
                if options.cache:
                    options.cache.write_text(json.dumps(cache, indent=1))
            recalls |= cache[key]
        table.append({"bytes": byte_count, **recalls})
        for name, recall in recalls.items():
            curves.setdefault(name, []).append((byte_count, recall))
    print(tabulate(table, headers="keys", tablefmt="github", floatfmt=".3f"))
    if options.plot:
        plot_curves(options.plot, curves, "bytes for each item")


if __name__ == "__main__":
    main()
