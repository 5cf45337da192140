import os
import subprocess
import sys

from jhash.cli import compilation_cache

# Compiles one program three times, and truncates its entry after the first time.
PROGRAM = """
import os, pathlib
from jhash.cli import compilation_cache
compilation_cache.enable_compilation_cache()
import jax

directory = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"])
for attempt in range(3):
    jax.clear_caches()
    jax.jit(jax.numpy.sin)(1.0)
    (entry,) = directory.glob("jit_sin-*")
    print(entry.stat().st_size)
    if attempt == 0:
        os.truncate(entry, 20)
with (directory / "oldest-0-cache").open("wb") as file:
    file.truncate(compilation_cache.MAX_CACHE_BYTES)
os.utime(file.name, (0, 0))
"""


def test_truncated_entry_is_replaced_silently_and_the_size_is_limited_at_exit(tmp_path):
    environment = os.environ | {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-c", PROGRAM]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "compilation cache" not in result.stderr, result.stderr
    assert min(map(int, result.stdout.split())) > 20
    assert [path.name[:7] for path in tmp_path.rglob("*-cache")] == ["jit_sin"]


def test_eviction_deletes_least_recently_used_entries_only(tmp_path):
    for name, access_time in ("notes", 0), ("a-cache", 3), ("b-cache", 1), ("c-cache", 2):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (access_time, 0))
    compilation_cache.evict_entries(tmp_path, 25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-cache", "c-cache", "notes"]
