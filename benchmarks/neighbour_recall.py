"""Prints, as Markdown, how well `transfer` with no labels and FAISS's ITQ preserve neighbours.

python -m benchmarks.neighbour_recall [DATA_FILE ...]

With no file it uses the bundled emoji. Recall is the fraction of a query's 10 nearest float
neighbours among its 10 nearest codes, averaged over seeds.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import faiss
import jax
import numpy as np

import jhash
from jhash.data import make_split

BITS = (64, 256)
SEED_COUNT = 3
NEIGHBOUR_COUNT = 10
TRAIN_ROWS = 10_000


def find_true_neighbours(queries: np.ndarray, database: np.ndarray) -> list[np.ndarray]:
    """Returns the true neighbours by Euclidean distance, and by cosine."""
    unit = database.copy()
    faiss.normalize_L2(unit)
    return [
        faiss.knn(queries, database, NEIGHBOUR_COUNT)[1],
        faiss.knn(queries, unit, NEIGHBOUR_COUNT, faiss.METRIC_INNER_PRODUCT)[1],
    ]


def encode_with_transfer(rows: np.ndarray, train: np.ndarray, bits: int, seed: int) -> np.ndarray:
    model = jhash.fit(jhash.Transfer(bits=bits), jax.random.key(seed), rows[train])
    return jhash.encode(model, rows)


def encode_with_faiss(rows: np.ndarray, train: np.ndarray, bits: int, seed: int) -> np.ndarray:
    transform = faiss.ITQTransform(rows.shape[1], bits, True)
    transform.max_train_per_dim = len(train)  # Otherwise it would train on fewer rows.
    transform.itq.seed = seed
    transform.train(rows[train])
    return np.packbits(transform.apply(rows) > 0, axis=1)


def compute_recalls(data: jhash.Dataset, view: str, bit_counts: list[int], seed: int) -> np.ndarray:
    """Returns the recalls, indexed by code length, metric and method."""
    rows = np.ascontiguousarray(data.views[view], np.float32)
    split = make_split(data, "standard", seed=seed)
    train = np.random.default_rng(seed).permutation(split.train)[:TRAIN_ROWS]
    expected_by_metric = find_true_neighbours(rows[split.query], rows[split.database])
    table = np.zeros((len(bit_counts), 2, 2))
    for row, bits in enumerate(bit_counts):
        for column, encode_rows in enumerate((encode_with_transfer, encode_with_faiss)):
            codes = encode_rows(rows, train, bits, seed)
            _, found = jhash.search(codes[split.query], codes[split.database], k=NEIGHBOUR_COUNT)
            table[row, :, column] = [
                (expected[:, :, None] == found[:, None]).any(axis=2).mean()
                for expected in expected_by_metric
            ]
    return table


def main(paths: Sequence[str | None]) -> None:
    print("| data | bits | Euclidean: transfer | FAISS | cosine: transfer | FAISS |")
    print("|---|---|---|---|---|---|")
    for path in paths:
        data = jhash.load_dataset(path)
        for view, rows in data.views.items():
            # FAISS cannot give more bits than there are features.
            bit_counts = [bits for bits in BITS if bits <= rows.shape[1]]
            table = np.mean(
                [compute_recalls(data, view, bit_counts, seed) for seed in range(SEED_COUNT)],
                axis=0,
            )
            for bits, recalls in zip(bit_counts, table, strict=True):
                cells = " | ".join(f"{recall:.3f}" for recall in recalls.ravel())
                name = Path(path or "emoji").stem
                print(f"| {name}, {view} | {bits} | {cells} |", flush=True)


if __name__ == "__main__":
    main([*sys.argv[1:]] or [None])
