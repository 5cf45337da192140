"""Execution support: pytrees, batching, threads, devices and hosts."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["hosts"])
