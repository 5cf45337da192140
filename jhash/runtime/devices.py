"""The platform and CPU features of the local devices."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from jhash.runtime.pytree import is_traced

type DeviceKind = Literal["cpu", "accelerator"]


def get_device_kind() -> DeviceKind:
    """Returns the kind of the default device, which decides batch sizes and algorithms."""
    return "cpu" if jax.default_backend() == "cpu" else "accelerator"


def replicate_to_devices[T](tree: T, max_count: int) -> list[T]:
    """Returns a copy of `tree` on each of the first `max_count` local devices, and at least one."""
    return [jax.device_put(tree, device) for device in jax.local_devices()[: max(max_count, 1)]]


@functools.cache
def has_vector_popcount() -> bool:
    """Returns True if the CPU has AVX-512 VPOPCNTDQ, as Ice Lake, Zen 4 and later do."""
    return "AVX512_ICL" in np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])


def jit_outermost(
    function: Callable[..., Any], compiler_options: dict[str, Any] | None = None, **options: Any
) -> Any:
    """`jax.jit(function, **options)` with compiler options, unless it is called inside a trace.

    JAX accepts compiler options only on the outermost `jit`. The result also has the
    outermost `jit`'s `trace` and `lower`.
    """
    # Autotuning Triton's matrix products takes most of a first call on a GPU. cuBLAS needs none.
    compiler_options = {"xla_gpu_enable_triton_gemm": False, **(compiler_options or {})}
    outermost = jax.jit(function, compiler_options=compiler_options, **options)
    nested = jax.jit(function, **options)

    @functools.wraps(function)
    def call_compiled(*args: Any, **kwargs: Any) -> Any:
        return (nested if is_traced(args, kwargs) else outermost)(*args, **kwargs)

    vars(call_compiled).update(trace=outermost.trace, lower=outermost.lower)
    return call_compiled


def jit_with_wide_vectors(function: Callable[..., Any], **options: Any) -> Any:
    """`jit_outermost` with 512-bit vectors where the CPU has them. XLA's default is 256 bits."""
    return jit_outermost(function, {"xla_cpu_prefer_vector_width": 512}, **options)
