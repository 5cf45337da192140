"""Learn short binary codes for images and text, search them, and score the retrieval."""

import lazy_loader

__version__ = "0.2.0"

# __init__.pyi lists the public names. They load on first use, so `--help` does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
