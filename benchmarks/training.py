"""Fitting and encoding, beside NumPy, SciPy, PyTorch and FAISS on the same cores."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jhash
from benchmarks import inputs, references, torch_ucmhr
from benchmarks.timing import Comparison, compare, warm_up
from jhash.runtime.threads import CORE_COUNT

KEY = jax.random.key(0)


def make_tolerance_check(tolerance: float) -> Callable[[Any, Any], bool]:
    """Runs from different random starts end at objectives that are close, and not equal."""
    return lambda ours, peer_result: abs(ours / peer_result - 1) < tolerance


def make_fit_call(method: jhash.Method, *data: Any) -> Callable[[], float]:
    return lambda: float(jhash.fit(method, KEY, *data).objective[-1])


def compare_zsh() -> Iterator[Comparison]:
    method, labels = jhash.ZSH(), inputs.make_one_hot_labels(10_000, 9)
    vectors = np.random.default_rng(0).standard_normal((9, 50), np.float32)
    data = inputs.make_features(labels, 512), labels, vectors
    peers = {"NumPy": lambda: references.fit_zsh(method, *data)}
    yield compare(
        "ZSH fit, 10,000 x 512", make_fit_call(method, *data), peers, make_tolerance_check(0.3)
    )


def compare_rdmfh_fit(work: str, views: dict, labels: np.ndarray, **options: Any) -> Comparison:
    method, solver = jhash.RDMFH(bits=32), references.solve_woodbury_sylvester
    peers = {"NumPy": lambda: references.fit_rdmfh(method, [*views.values()], labels, solver)}
    return compare(
        work, make_fit_call(method, views, labels), peers, make_tolerance_check(0.1), **options
    )


def compare_rdmfh() -> Iterator[Comparison]:
    views, labels, name = inputs.load_wiki()
    yield compare_rdmfh_fit(f"RDMFH fit, {name}", views, labels)


def compare_large_rdmfh() -> Iterator[Comparison]:
    labels, name = inputs.load_nuswide_labels(186_000)
    views = {
        "image": inputs.make_features(labels, 500),
        "text": inputs.make_features(labels, 1000, 1),
    }
    work = f"RDMFH fit, 186,000 x (500, 1000), {name}"
    yield compare_rdmfh_fit(work, views, labels, repeats=1, thread_counts=[CORE_COUNT])


def compare_ucmhr(device: str = "cpu") -> Iterator[Comparison]:
    data, method = jhash.load_dataset(), jhash.UCMHR(bits=32, epochs=5)
    views = {view: rows[data.train].astype(np.float32) for view, rows in data.views.items()}
    peers = {
        name: warm_up(functools.partial(torch_ucmhr.fit_ucmhr, method, views, device, compiled))
        for name, compiled in (("PyTorch", False), ("torch.compile", True))
    }
    yield compare(
        "UCMHR, 5 epochs, emoji", make_fit_call(method, views), peers, make_tolerance_check(0.1)
    )


def compare_itq() -> Iterator[Comparison]:
    import faiss

    labels = inputs.make_one_hot_labels(1_000_000, 100)
    rows = inputs.make_features(labels, 512)
    sample, sample_labels = rows[::50].copy(), labels[::50]
    transform = faiss.ITQTransform(512, 64, True)
    transform.max_train_per_dim = len(sample)  # Otherwise it would train on fewer rows.

    def fit_faiss() -> Any:
        transform.is_trained = False
        transform.train(sample)
        return transform

    def encode_faiss(rows: np.ndarray) -> np.ndarray:
        blocks = (rows[start : start + 4096] for start in range(0, len(rows), 4096))
        return np.concatenate([np.packbits(transform.apply(block) > 0, axis=1) for block in blocks])

    def check_map(*code_sets: np.ndarray) -> bool:
        ours, peer_result = (
            jhash.mean_average_precision(codes[::40], codes, sample_labels[::40], sample_labels)
            for codes in code_sets
        )
        return bool(ours > peer_result - 0.02)

    def fit_jhash() -> jhash.Model:
        return jhash.fit(jhash.ITQ(), KEY, sample)

    yield compare(
        "ITQ fit, 20,000 x 512, 50 iterations",
        fit_jhash,
        {"FAISS": fit_faiss},
        lambda model, _: check_map(jhash.encode(model, sample), encode_faiss(sample)),
    )
    model = fit_jhash()
    yield compare(
        "ITQ encoding, 1M x 512",
        lambda: jhash.encode(model, rows),
        {"FAISS": lambda: encode_faiss(rows)},
        lambda ours, peer_result: check_map(ours[::50], peer_result[::50]),
    )


def run() -> Iterator[Comparison]:
    for part in (compare_zsh, compare_rdmfh, compare_large_rdmfh, compare_ucmhr, compare_itq):
        yield from part()
