"""Every method, metric, reader and launcher, cold and warm, on a small and a large input.

python -m benchmarks.survey [methods] [metrics] [readers] [launchers]
"""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import jax
import numpy as np
import scipy.io

import jhash
from benchmarks import inputs
from benchmarks.timing import time_call

Rows = Iterator[tuple[str, Callable[[], Any]]]


def make_dataset(rows: int) -> jhash.Dataset:
    labels = inputs.make_one_hot_labels(rows, 20)
    views = {
        "image": inputs.make_features(labels, 256),
        "text": inputs.make_features(labels, 128, 1),
    }
    return jhash.Dataset(views, labels, class_vectors=inputs.make_features(np.eye(20), 50))


def list_methods(large: bool, directory: Path) -> Rows:
    """Fit at 64 bits on 500 and 20,000 rows of 256 and 128 features; networks for one epoch."""
    data = make_dataset(20_000 if large else 500)
    for name, method in jhash.METHODS.items():
        instance = method(**{"epochs": 1} if hasattr(method, "epochs") else {})
        given = data.views, data.labels, data.class_vectors
        yield name, functools.partial(jhash.fit, instance, jax.random.key(0), *given)


def list_metrics(large: bool, directory: Path) -> Rows:
    """100 queries x 1000 items and 2000 x 100,000, at 64 bits."""
    queries, count = (2000, 100_000) if large else (100, 1000)
    codes, (labels, _) = inputs.make_random_codes(count, 64), inputs.load_nuswide_labels(count)
    case = codes[:queries], codes, labels[:queries], labels
    for metric in jhash.mean_average_precision, jhash.precision_at_k, jhash.recall_at_k, jhash.ndcg:
        for ties in ("expected", "index"):
            yield (
                f"{metric.__name__}, k = 1000, {ties}",
                functools.partial(metric, *case, 1000, ties),
            )
    yield "precision_recall_curve", functools.partial(jhash.precision_recall_curve, *case)
    yield "recall_of", functools.partial(jhash.recall_of, *case[:2], np.arange(queries))


def list_readers(large: bool, directory: Path) -> Rows:
    """500 and 50,000 rows of 256 features."""
    data = make_dataset(50_000 if large else 500)
    arrays = {"image": data.views["image"], "labels": np.argmax(data.labels, axis=1)}
    np.savez(directory / "data.npz", **arrays)
    np.save(directory / "data.npy", arrays["image"])
    np.savetxt(directory / "data.csv", arrays["image"], "%.6g", ",")
    scipy.io.savemat(directory / "data.mat", arrays)
    with h5py.File(directory / "data.h5", "w") as file:
        file.update(arrays)
    for path in sorted(directory.glob("data.*")):
        yield path.suffix, lambda path=path: np.array(jhash.load_dataset(path).views["image"])


def list_launchers(large: bool, directory: Path) -> Rows:
    """The bundled set and 100,000 synthetic rows. Cold is with an empty compilation cache."""
    data = []
    if large:
        jhash.save_dataset(directory / "data.npz", make_dataset(100_000))
        data = ["--data=data.npz"]
    commands = [["train", "--help"], ["train", "--bits=0"]]
    for name in ("zsh", "ucmhr", "rdmfh"):
        one_epoch = ["--set=epochs=1"] * (large and name == "ucmhr")
        commands.append(["train", f"--method={name}", *one_epoch, *data])
    commands += [
        ["train", "--method=itq", "--workdir=run", *data],
        ["evaluate", "--model=run", *data],
        ["index", "--model=run", "--index=index", "--overwrite", *data],
        ["search", "--index=index", "--id=0" if large else "--id=😀"],
        ["sweep", "--methods=itq,lsh", *data],
    ]
    for number, command in enumerate(commands):
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(directory / f"cache{number}")}
        run = functools.partial(
            subprocess.run,
            [sys.executable, "-m", "jhash_launch", *command],
            cwd=directory,
            env=env,
            capture_output=True,
            check="--bits=0" not in command,
        )
        yield " ".join(command[:2]), run


def main() -> None:
    for part in (list_methods, list_metrics, list_readers, list_launchers):
        title = part.__name__.removeprefix("list_")
        if sys.argv[1:] and title not in sys.argv:
            continue
        print(f"\n{part.__doc__}\n\n| {title} | small, cold | warm | large, cold | warm |")
        print("|---" * 5 + "|")
        with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
            sizes = zip(part(False, Path(one)), part(True, Path(other)), strict=True)
            for (name, small), (_, large) in sizes:
                cells = [f"{time_call(work)[0]:.3f}" for work in (small, small, large, large)]
                print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
