import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Most tests run on tiny arrays, so nearly all their time is compilation. Those marked `optimized`
# compile as production does.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(autouse=True)
def set_optimization_level(request, monkeypatch):
    import jax

    disabled = request.node.get_closest_marker("optimized") is None
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(int(disabled)))
    if jax.config.read("jax_disable_most_optimizations") != disabled:
        jax.config.update("jax_disable_most_optimizations", disabled)
        jax.clear_caches()  # The setting is not part of their keys.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("optimized") is None)


@pytest.fixture(scope="session")
def real_data():
    """The directory of real data sets that may not be redistributed; see docs/data.md."""
    if "JHASH_DATA" not in os.environ:
        pytest.skip("set JHASH_DATA to the directory of real data sets")
    return Path(os.environ["JHASH_DATA"]).resolve()


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """Runs a launcher in a subprocess. With `fails=True`, returns its one error line."""
    cache_directory = os.environ.get("JAX_COMPILATION_CACHE_DIR") or tmp_path_factory.mktemp(
        "cache"
    )

    def run_launcher(name, *arguments, fails=False, env=None, cwd=None):
        process = subprocess.run(
            [sys.executable, ROOT / "launch" / f"{name}.py", *map(str, arguments)],
            capture_output=True,
            encoding="utf-8",
            cwd=cwd,
            env={**os.environ, "JAX_COMPILATION_CACHE_DIR": str(cache_directory), **(env or {})},
        )
        assert "Traceback" not in process.stderr, process.stderr
        assert (process.returncode != 0) == fails, process.stderr
        if not fails:
            return process
        (line,) = [line for line in process.stderr.splitlines() if line.startswith("error:")]
        return line

    return run_launcher
