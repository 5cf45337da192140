"""Start-up costs in new processes, beside another checkout of jhash.

python -m benchmarks.startup OTHER_CHECKOUT
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import format_seconds

_REPEATS = 2
_FIRST_FIT = """
import sys, time, jax, jhash
data = jhash.load_dataset()
views = {view: rows[data.train].astype("float32") for view, rows in data.views.items()}
key = jax.block_until_ready(jax.random.key(0))
method, fit = jhash.METHODS[sys.argv[1]](), jhash.fit
start = time.perf_counter()
jax.block_until_ready(fit(method, key, views, data.labels[data.train], data.class_vectors))
print(time.perf_counter() - start)
"""


def run_python(checkout: Path, directory: str, *arguments: object, cache: bool = True) -> str:
    """Returns the output of Python, run in `directory` with the jhash of `checkout`."""
    env = {"PYTHONPATH": str(checkout), "JAX_COMPILATION_CACHE_DIR": f"{directory}/cache" * cache}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, cwd=directory, env=os.environ | env, text=True)


def time_first_fit(checkout: Path, method: str) -> float:
    with tempfile.TemporaryDirectory() as directory:
        return min(
            float(run_python(checkout, directory, "-c", _FIRST_FIT, method, cache=False))
            for _ in range(_REPEATS)
        )


def time_search_process(checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as directory:
        run_python(checkout, directory, checkout / "launch/train.py", "--method=itq", "--workdir=m")
        run_python(checkout, directory, checkout / "launch/index.py", "--model=m", "--index=i")
        times = []
        for _ in range(_REPEATS + 1):  # The first run fills the compilation cache.
            start = time.perf_counter()
            run_python(checkout, directory, checkout / "launch/search.py", "--index=i", "--id=🍎")
            times.append(time.perf_counter() - start)
        return min(times)


def main(other_checkout: str) -> None:
    checkouts = Path(__file__).parents[1], Path(other_checkout).resolve()
    print("| work | this checkout | other checkout | ratio |\n|---|---|---|---|")
    for method in ("zsh", "rdmfh", "ucmhr", None):
        work = f"first fit of {method}" if method else "jhash search, warm cache"
        ours, other = (
            time_first_fit(one, method) if method else time_search_process(one) for one in checkouts
        )
        cells = work, format_seconds(ours), format_seconds(other), f"{other / ours:.1f}x"
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
