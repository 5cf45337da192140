"""Converting the features that callers pass into arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhash.errors import InputError


def validate_features(features: Any, description: str) -> Any:
    """Checks that `features` is a numeric array of shape `[n, ...]`, without reading it."""
    if hasattr(features, "tocsr"):
        features = features.tocsr()
    elif not isinstance(getattr(features, "dtype", None), np.dtype):
        try:
            features = np.asarray(features)
        except ValueError:
            raise InputError(
                f"{description} have rows of different lengths; pass a matrix"
            ) from None
    if not any(jnp.issubdtype(features.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise InputError(f"{description} are of type {features.dtype}; pass real numbers")
    if len(features.shape) < 2 or 0 in features.shape[1:]:
        raise InputError(
            f"{description} have shape {features.shape}; pass a matrix with a row for each item"
        )
    return features


def convert_to_float(rows: Any, keep_small: bool = False) -> Any:
    """Returns `rows` as a dense array of JAX's default float type. uint8 images are unchanged.

    With `keep_small`, so are narrower dtypes: a device converts them faster than the host.
    """
    rows = _convert_to_dense(rows)
    is_narrow = rows.dtype.itemsize < 4 and rows.dtype.isnative
    if (rows.ndim > 2 and rows.dtype == np.uint8) or (keep_small and is_narrow):
        return rows
    with np.errstate(over="ignore"):  # The finiteness checks report the row.
        return rows.astype(jnp.result_type(float), copy=False)


def convert_network_input(rows: Any, keep_small: bool = False) -> Any:
    """Like `convert_to_float`, except that integers stay integers: uint8, or otherwise int32."""
    rows = _convert_to_dense(rows)
    if not jnp.issubdtype(rows.dtype, jnp.integer):
        return convert_to_float(rows, keep_small)
    return convert_to_integer(rows, np.uint8 if rows.dtype == np.uint8 else np.int32)


def convert_to_integer(rows: Any, dtype: Any) -> Any:
    """Returns the integers `rows` as `dtype`. Outside a trace, raises if a value would wrap."""
    rows = _convert_to_dense(rows)
    if not np.can_cast(rows.dtype, dtype) and not isinstance(rows, jax.core.Tracer) and rows.size:
        bounds, minimum, maximum = np.iinfo(dtype), int(rows.min()), int(rows.max())
        if minimum < bounds.min or maximum > bounds.max:
            raise InputError(
                f"the inputs range from {minimum} to {maximum}, but the network takes "
                f"{bounds.dtype}; pass values from {bounds.min} to {bounds.max}"
            )
    return rows.astype(dtype, copy=False)


def make_non_finite_error(row: int, view: str) -> InputError:
    """Returns the error for a non-finite value in row `row` of the view `view`."""
    return InputError(
        f"row {row} of the {view} features holds NaN, infinity or a number too large for "
        "float32; remove or repair it"
    )


def _convert_to_dense(rows: Any) -> Any:
    if hasattr(rows, "toarray"):
        return rows.toarray()
    return rows if isinstance(rows, jax.Array) else np.asarray(rows)
