"""Full-precision matrix products on every platform."""

import functools
from collections.abc import Callable

import jax


def precise[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Returns `function` wrapped to use full float32 matrix products.

    The defaults are TF32 on a GPU and bfloat16 on a TPU, whose error a linear solve amplifies.
    """

    @functools.wraps(function)
    def call_with_full_precision(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return call_with_full_precision
