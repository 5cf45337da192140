"""Benchmark inputs: real files from the directory JHASH_DATA, or synthetic data of their size."""

import os
from pathlib import Path

import jax
import numpy as np

import jhash
from jhash.data import read_codes


def find_data_file(name: str) -> Path | None:
    path = Path(os.environ.get("JHASH_DATA", os.devnull)) / name
    return path if path.exists() else None


def make_random_codes(count: int, bits: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 256, (count, bits // 8), dtype=np.uint8)


def load_cifar10_codes() -> tuple[np.ndarray, np.ndarray] | None:
    """Published 48-bit codes: 10,000 queries and 50,000 items, with very heavy ties."""
    if not (directory := find_data_file("cifar10-codes")):
        return None
    queries, _ = read_codes(directory / "binary-test.mat", items=10_000, packed=False)
    return queries, read_codes(directory / "binary-train.mat", items=50_000, packed=False)[0]


def load_nuswide_labels(rows: int) -> tuple[np.ndarray, str]:
    """NUS-WIDE's 21 concepts, or synthetic labels of like frequencies; and which of the two."""
    rng = np.random.default_rng(0)
    if path := find_data_file("nuswide-labels.npz"):
        labels = np.load(path)["labels"].astype(bool)
        return labels[rng.permutation(len(labels))[:rows]], "NUS-WIDE labels"
    labels = rng.random((rows, 21)) < 0.4 / np.arange(1, 22) ** 0.7
    labels[np.arange(rows), rng.integers(0, 21, rows)] |= ~labels.any(1)
    return labels, "synthetic labels"


def make_features(labels: np.ndarray, width: int, seed: int = 0, noise: float = 2.0) -> np.ndarray:
    """Noisy sums of class centres."""
    rng = np.random.default_rng(seed)
    centres = rng.standard_normal((labels.shape[1], width), np.float32)
    rows = np.empty((len(labels), width), np.float32)
    for start in range(0, len(rows), 2**14):
        block = rng.standard_normal(dtype=np.float32, out=rows[start : start + 2**14])
        block *= noise
        block += labels[start : start + 2**14].astype(np.float32) @ centres
    return rows


def make_one_hot_labels(rows: int, classes: int) -> np.ndarray:
    """Labels sorted by class."""
    return np.eye(classes, dtype=bool)[np.arange(rows) * classes // rows]


def load_wiki() -> tuple[dict[str, np.ndarray], np.ndarray, str]:
    """Wiki's training rows, or synthetic ones of their shape; and which of the two."""
    if path := find_data_file("wiki/wiki.mat"):
        data = jhash.load_dataset(path)
        views = {view: rows[data.train].astype(np.float32) for view, rows in data.views.items()}
        return views, data.labels[data.train], "Wiki"
    labels = make_one_hot_labels(2173, 10)
    views = {"image": make_features(labels, 128), "text": make_features(labels, 10, 1)}
    return views, labels, "synthetic data of Wiki's shape"


def make_nuswide_ranking() -> tuple[tuple[np.ndarray, ...], str]:
    """2100 queries and 188,000 items, with 64-bit ITQ codes of synthetic features."""
    labels, name = load_nuswide_labels(190_100)
    rows = make_features(labels, 128)
    codes = jhash.encode(jhash.fit(jhash.ITQ(), jax.random.key(0), rows[2100:12_100]), rows)
    return (codes[:2100], codes[2100:], labels[:2100], labels[2100:]), name
