"""Prints jhash's ratios to its peers as Markdown.

python -m benchmarks [search] [training] [training.compare_zsh] ...
"""

import importlib
import importlib.metadata
import platform
import sys

from benchmarks.timing import HEADER
from jhash.runtime.threads import CORE_COUNT

PARTS = (
    "search",
    "indexing",
    "vector_search",
    "evaluation",
    "training",
    "deep",
    "embedding",
    "reading",
)
PACKAGES = ("jax", "numpy", "scipy", "faiss-cpu", "usearch", "torch", "transformers")

versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
print(f"{CORE_COUNT} {platform.machine()} cores, Python {platform.python_version()}, {versions}")
for part in sys.argv[1:] or PARTS:
    module, _, function = part.partition(".")
    print(f"\n{part}\n\n{HEADER}")
    for comparison in getattr(importlib.import_module(f"benchmarks.{module}"), function or "run")():
        print(comparison.format_row(), flush=True)
