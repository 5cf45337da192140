"""Accuracy checks and timings on whatever accelerator JAX finds.

    python -m benchmarks.accelerator [search] [evaluation] [ucmhr] [fits]

The peer is PyTorch on the same GPU. Without that, only the checks and `fits` run.
"""

import functools
import importlib.util
import operator
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.

import jax
import numpy as np

import jhash
from benchmarks import evaluation, inputs, references
from benchmarks.timing import HEADER, Comparison, compare
from jhash.runtime.threads import CORE_COUNT

KEY = jax.random.key(0)


def run_checks() -> Iterator[tuple[str, float, float]]:
    """Each check's name, its error against float64 NumPy, and its tolerance."""

    def compute_error(actual: Any, exact: np.ndarray) -> float:
        return float(np.linalg.norm(np.asarray(actual) - exact) / np.linalg.norm(exact))

    labels, _ = inputs.load_nuswide_labels(186_000)
    rows, targets = (inputs.make_features(labels, width, width) for width in (256, 32))
    x, y = rows.astype(float), targets.astype(float)
    exact = np.linalg.solve(references.add_to_diagonal(x.T @ x, 1), x.T @ y)
    yield "ridge, 186,000 x 256", compute_error(jhash.ops.ridge(rows, targets, 1.0), exact), 1e-3
    graph, right = (
        references.normalize_rows(labels.astype(float)),
        references.add_to_diagonal(y[:99].T @ y[:99] / 99, 10),
    )
    actual = jhash.ops.solve_label_sylvester(*map(np.float32, (graph, 100 / len(y), right, y)))
    exact = references.solve_woodbury_sylvester(graph, 100 / len(y), right, y)
    yield "label Sylvester solve, 186,000 rows", compute_error(actual, exact), 1e-4
    model = jhash.fit(jhash.ITQ(), KEY, rows[:10_000])
    centre, last = model.hashers["image"]
    exact = (x - np.asarray(centre.mean)) @ np.asarray(last.weights)
    yield "project", compute_error(jhash.project(model, rows), exact), 1e-5
    codes = jhash.encode(model, rows)
    order = np.argsort(np.bitwise_count(codes[:20, None] ^ codes).sum(2), axis=1, kind="stable")
    for k in (10, 5000):
        wrong = np.mean(jhash.search(codes[:20], codes, k)[1] != order[:, :k])
        yield f"search, k = {k}: fraction of wrong ids", wrong, 0
    relevant = np.take_along_axis(labels[:20] @ labels.T, order, axis=1)
    exact = np.mean([np.mean(row.cumsum()[row] / (np.flatnonzero(row) + 1)) for row in relevant])
    actual = jhash.mean_average_precision(codes[:20], codes, labels[:20], labels, ties="index")
    yield "mAP, index ties", compute_error(actual, exact), 1e-6


def make_torch_search(codes: np.ndarray) -> Callable[[np.ndarray, int], np.ndarray]:
    """Returns a search by a half-precision product of -1/+1 codes on the GPU, then `topk`."""
    import torch

    def unpack_signs(packed: np.ndarray) -> Any:
        return 2 * torch.from_numpy(np.unpackbits(packed, axis=1)).cuda().half() - 1

    signs = unpack_signs(codes)

    def search_codes(queries: np.ndarray, k: int) -> np.ndarray:
        batches = unpack_signs(queries).split(2**30 // len(codes))
        results = [(batch @ signs.T).topk(k) for batch in batches]
        products, rows = (torch.cat(parts) for parts in zip(*results, strict=True))
        rows.cpu()
        return ((signs.shape[1] - products.int()) // 2).cpu().numpy()

    return search_codes


def compare_search() -> Iterator[Comparison]:
    for row_count, bits, ks in (
        (10**6, 64, (10, 100, 5000)),
        (10**7, 64, (10, 100)),
        *((10**6, bits, (10, 100)) for bits in (16, 256, 384, 1024)),
    ):
        codes, queries = (
            inputs.make_random_codes(row_count, bits),
            inputs.make_random_codes(1000, bits, 1),
        )
        index, search_torch = jhash.Index(codes), make_torch_search(codes)
        for k in ks:
            yield compare(
                f"search, {row_count // 10**6}M x {bits} bits, k = {k}",
                lambda index=index, queries=queries, k=k: index.search(queries, k)[0],
                {"PyTorch": functools.partial(search_torch, queries, k)},
                np.array_equal,
                repeats=2,
                thread_counts=[CORE_COUNT],
                calls=5,
            )


def compare_evaluation() -> Iterator[Comparison]:
    case, name = inputs.make_nuswide_ranking()
    yield compare(
        f"mAP, 2100 x 188,000, {name}, index ties",
        lambda: jhash.mean_average_precision(*case, ties="index"),
        {"PyTorch": lambda: evaluation.compute_torch_map(case, "cuda")},
        lambda ours, peer_result: abs(ours - peer_result) < 1e-5,
    )


def compare_ucmhr() -> Iterator[Comparison]:
    from benchmarks import training

    return training.compare_ucmhr("cuda")


def time_large_fits() -> Iterator[Comparison]:
    labels, _ = inputs.load_nuswide_labels(186_000)
    views = {
        "image": inputs.make_features(labels, 500),
        "text": inputs.make_features(labels, 1000, 1),
    }
    for method in jhash.ZSH(supervision="one_hot"), jhash.RDMFH(bits=32):
        fit_method = functools.partial(jhash.fit, method, KEY, views, labels)
        yield compare(f"{type(method).__name__} fit, 186,000 rows", fit_method, {}, operator.eq)


PARTS = {
    "search": compare_search,
    "evaluation": compare_evaluation,
    "ucmhr": compare_ucmhr,
    "fits": time_large_fits,
}


def main(parts: list[str]) -> None:
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print("| check | error | tolerance |\n|---|---|---|")
    results = list(run_checks())
    for name, error, tolerance in results:
        print(f"| {name} | {error:.1e} | {tolerance:g} |")
    has_peer = jax.default_backend() == "gpu" and importlib.util.find_spec("torch") is not None
    print(f"\n{HEADER}")
    for part in parts or (PARTS if has_peer else ["fits"]):
        for comparison in PARTS[part]():
            print(comparison.format_row(), flush=True)
    if not all(error <= tolerance for _, error, tolerance in results):
        raise SystemExit("an accuracy check failed")


if __name__ == "__main__":
    main(sys.argv[1:])
