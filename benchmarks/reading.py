"""Loading embeddings from CSV and Parquet into a NumPy matrix, against the table libraries."""

import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.timing import Comparison, compare
from jhash.data import load_dataset

WIDTH = 384


def run(csv_row_count: int = 20_000, parquet_row_count: int = 100_000) -> Iterator[Comparison]:
    """Yields one comparison for each format. Polars is a peer if it is installed."""
    vectors = np.random.default_rng(0).standard_normal((parquet_row_count, WIDTH), np.float32)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "features.csv")
        columns = {f"f{index}": vectors[:csv_row_count, index] for index in range(WIDTH)}
        pyarrow.csv.write_csv(pa.table(columns), path)
        yield compare_readers(f"CSV, {csv_row_count:,} x {WIDTH}", path, list_csv_peers(path))

        path = Path(directory, "embeddings.parquet")
        offsets = pa.array(np.arange(0, vectors.size + 1, WIDTH), pa.int32())
        table = pa.table({"embedding": pa.ListArray.from_arrays(offsets, vectors.ravel())})
        pq.write_table(table, path, row_group_size=10_000)
        work = f"Parquet list column, {parquet_row_count:,} x {WIDTH}"
        yield compare_readers(work, path, list_parquet_peers(path))


def compare_readers(
    work: str, path: Path, peers: dict[str, Callable[[], np.ndarray]]
) -> Comparison:
    """Times reading all of `path` as a C-contiguous `[n, d]` matrix."""

    def load_features() -> np.ndarray:
        return np.asarray(load_dataset(path).views["image"])

    # Arrow and Polars have their own thread pools, which `thread_counts` does not limit.
    return compare(work, load_features, peers, np.array_equal, thread_counts=(1,))


def list_csv_peers(path: Path) -> dict[str, Callable[[], np.ndarray]]:
    def read_with_arrow() -> np.ndarray:
        (batch,) = pyarrow.csv.read_csv(path).combine_chunks().to_batches()
        return batch.to_tensor().to_numpy()

    peers = {
        "NumPy": lambda: np.loadtxt(path, delimiter=",", skiprows=1),
        "PyArrow": read_with_arrow,
    }
    if importlib.util.find_spec("polars"):
        import polars

        peers["Polars"] = lambda: polars.read_csv(path).to_numpy(order="c")
    return peers


def list_parquet_peers(path: Path) -> dict[str, Callable[[], np.ndarray]]:
    def read_with_arrow() -> np.ndarray:
        chunks = pq.read_table(path)["embedding"].chunks
        return np.concatenate([chunk.flatten().to_numpy() for chunk in chunks]).reshape(-1, WIDTH)

    peers = {"PyArrow": read_with_arrow}
    if importlib.util.find_spec("polars"):
        import polars

        peers["Polars"] = lambda: (
            polars.read_parquet(path)["embedding"].list.to_array(WIDTH).to_numpy()
        )
    return peers
