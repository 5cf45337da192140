"""Time and peak memory at one size and at ten times it, each in a process of its own.

    python -m benchmarks.scale [zsh] [encode] ...

The smaller time is a second call, and the larger a first, so compilation counts against the ratio.
Encoding writes a temporary file of 10 GB.
"""

import functools
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jhash
from benchmarks import inputs
from benchmarks.timing import time_call

Work = Callable[[], Any]


def prepare_fit(name: str, rows: int, directory: Path) -> Work:
    labels, _ = inputs.load_nuswide_labels(rows)
    method = jhash.METHODS[name](**{"epochs": 1} if name == "ucmhr" else {})
    views = {"image": inputs.make_features(labels, 500)}
    if method.views == 2:
        views["text"] = inputs.make_features(labels, 1000, 1)
    vectors = np.random.default_rng(0).normal(size=(labels.shape[1], 50))
    return lambda: jhash.fit(method, jax.random.key(0), views, labels, vectors)


def prepare_encode(rows: int, directory: Path) -> Work:
    block = inputs.make_features(inputs.make_one_hot_labels(50_000, 10), 256)
    with (directory / "rows.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, 256)}
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(rows // len(block)):
            block.tofile(file)
    model = jhash.fit(jhash.ITQ(), jax.random.key(0), block[::10])
    return lambda: jhash.Index(jhash.encode(model, np.load(directory / "rows.npy", "r")))


def prepare_search(rows: int, directory: Path) -> Work:
    codes = inputs.make_random_codes(rows, 64)
    return lambda: jhash.search(codes[-1000:], codes, 10)


def prepare_evaluate(rows: int, directory: Path) -> Work:
    labels = np.resize(inputs.load_nuswide_labels(188_000)[0], (rows, 21))
    codes = inputs.make_random_codes(rows, 64)
    return lambda: jhash.mean_average_precision(codes[:2100], codes, labels[:2100], labels)


CASES: dict[str, tuple[str, Callable[[int, Path], Work], int]] = {
    **{
        name: (
            f"fit {name}" + ", one epoch" * (name == "ucmhr"),
            functools.partial(prepare_fit, name),
            18_600,
        )
        for name in ("zsh", "rdmfh", "ucmhr", "transfer", "aligned", "fused")
    },
    "encode": ("encode and index 256 floats from disk", prepare_encode, 10**6),
    "search": ("lay out and search, 1000 queries", prepare_search, 10**7),
    "evaluate": ("mAP, 2100 queries", prepare_evaluate, 188_000),
}


def measure_case(name: str, factor: int) -> tuple[float, float]:
    """Seconds, and the process's peak gigabytes, input included."""
    _, prepare, rows = CASES[name]
    with tempfile.TemporaryDirectory() as directory:
        work = prepare(rows * factor, Path(directory))
        if factor == 1:
            work()
        seconds = time_call(work)[0]
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> None:
    print("| work | rows | time | peak | 10x rows: time | peak | ratio |\n" + "|---" * 7 + "|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in sys.argv[1:] or CASES:
            small, large = (pool.submit(measure_case, name, factor).result() for factor in (1, 10))
            cells = [f"{seconds:.2f} s | {peak:.1f} GB" for seconds, peak in (small, large)]
            work, _, rows = CASES[name]
            print(
                f"| {work} | {rows:,} | {' | '.join(cells)} | {large[0] / small[0]:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
