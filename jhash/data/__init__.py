"""Data sets: file readers, labels, and the protocols that split them.

The names are listed in __init__.pyi and imported on first use, because the readers import pyarrow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
