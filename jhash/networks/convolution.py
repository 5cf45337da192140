"""A replacement for the convolution inside `flax.linen.Conv` during training.

Inside a loop on a CPU, XLA computes the gradients of a convolution with a scalar routine, about 30
times slower than its forward convolution. Here they are forward convolutions and matrix products.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_DIMENSIONS = ("NHWC", "HWIO", "NHWC")
# The patches of one chunk of images stay in the L2 cache.
_CHUNK_VALUES = 2**18

type Padding = tuple[tuple[int, int], ...]


def intercept_convolution(
    call: Callable[..., Any], args: Any, kwargs: Any, context: nn.module.InterceptorContext
) -> Any:
    """For `nn.intercept_methods`: makes each `nn.Conv` call `convolve`."""
    module = context.module
    if isinstance(module, nn.Conv) and module.conv_general_dilated is None:
        # `apply` runs on a copy of the module, so the user's object is unchanged.
        object.__setattr__(module, "conv_general_dilated", convolve)
    return call(*args, **kwargs)


def convolve(x: Array, kernel: Array, strides: Any, padding: Any, **options: Any) -> Array:
    """`lax.conv_general_dilated` for channels-last arrays, with fast gradients on a CPU."""
    # As in PyTorch, an accelerator trains convolutions in TF32 or bfloat16 unless told otherwise.
    options["precision"] = options.get("precision") or jax.lax.Precision.DEFAULT

    def convolve_natively(x: Array, kernel: Array) -> Array:
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)

    dilations = *options["lhs_dilation"], *options["rhs_dilation"]
    if x.ndim != 4 or {*dilations, options["feature_group_count"]} != {1}:
        return convolve_natively(x, kernel)
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    on_cpu = functools.partial(_convolve_on_cpu, tuple(strides), tuple(map(tuple, padding)))
    return jax.lax.platform_dependent(x, kernel, cpu=on_cpu, default=convolve_natively)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _convolve_on_cpu(strides: tuple[int, ...], padding: Padding, x: Array, kernel: Array) -> Array:
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=_DIMENSIONS)


def _run_forward(strides: tuple[int, ...], padding: Padding, x: Array, kernel: Array) -> Any:
    return _convolve_on_cpu(strides, padding, x, kernel), (x, kernel)


def _run_backward(
    strides: tuple[int, ...], padding: Padding, residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    x, kernel = residuals
    # The transposed convolution: zeros between the outputs, and the kernel reversed.
    dilated = jax.lax.pad(
        cotangent,
        jnp.zeros((), cotangent.dtype),
        [(0, 0, 0), *((0, 0, stride - 1) for stride in strides), (0, 0, 0)],
    )
    transposed_padding = tuple(
        (size - 1 - before, length + before - dilated_length)
        for size, (before, _), length, dilated_length in zip(
            kernel.shape[:2], padding, x.shape[1:3], dilated.shape[1:3], strict=True
        )
    )
    # The barrier stops XLA from folding the reversal back into its slow convolution.
    operands = jax.lax.optimization_barrier((dilated, kernel[::-1, ::-1].swapaxes(2, 3)))
    return (
        _convolve_on_cpu((1, 1), transposed_padding, *operands),
        _compute_kernel_gradient(strides, padding, x, kernel, cotangent),
    )


_convolve_on_cpu.defvjp(_run_forward, _run_backward)


def _compute_kernel_gradient(
    strides: tuple[int, ...],
    padding: Padding,
    x: Float[Array, "m h w c"],
    kernel: Float[Array, "rows columns c c2"],
    cotangent: Float[Array, "m h2 w2 c2"],
) -> Float[Array, "rows columns c c2"]:
    """The product of the input patches with the cotangent, summed over chunks of images."""
    item_count, height, width, channels = cotangent.shape
    patch_size = kernel.size // channels
    max_size = max(_CHUNK_VALUES // (height * width * patch_size), 1)
    chunk_size = max(size for size in range(1, max_size + 1) if item_count % size == 0)

    def add_chunk(total: Array, chunk: tuple[Array, ...]) -> tuple[Array, None]:
        padded = jnp.pad(chunk[0], [(0, 0), *padding, (0, 0)])
        patches = [
            padded[:, row :: strides[0], column :: strides[1]][:, :height, :width]
            for row, column in itertools.product(*map(range, kernel.shape[:2]))
        ]
        matrix = jnp.concatenate(patches, axis=3).reshape(-1, patch_size)
        return total + matrix.T @ chunk[1].reshape(-1, channels), None

    chunks = tuple(array.reshape(-1, chunk_size, *array.shape[1:]) for array in (x, cotangent))
    total, _ = jax.lax.scan(add_chunk, jnp.zeros((patch_size, channels), kernel.dtype), chunks)
    return total.reshape(kernel.shape)
