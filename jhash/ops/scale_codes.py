"""The scale factor of an additive code: its value, and the last few bits that store it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import ndtri

_MAX_BITS = 8
_MIN_SCALE = 1e-12
_MIN_LOG_DEVIATION = 0.05
_PRIOR_WEIGHT = 0.15
_DITHER_DEVIATIONS = 3.0
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class ScaleTerms(NamedTuple):
    """Products of each row `x`, its unscaled decoding `y`, the mean `m` and the query `q`.

    A level `(s, f)` decodes the row as `s y + f m`. `q` is the expected query near the row.
    """

    query_row: Float[Array, " n"]
    query_decoded: Float[Array, " n"]
    query_mean: Float[Array, " n"]
    row_decoded: Float[Array, " n"]
    decoded_decoded: Float[Array, " n"]


def choose_bit_count(code_bits: int, dimension_count: int) -> int:
    """Returns how many of `code_bits` store the scale: more where the signs are more accurate."""
    count = code_bits.bit_length() - 4
    if count <= 0:
        return 0
    return min(count + max(code_bits // dimension_count - 1, 0), 2 * count, _MAX_BITS)


def select_levels(
    terms: ScaleTerms, levels: Float[Array, "levels 2"], prior: Float[Array, " 2"]
) -> Int[Array, " n"]:
    """Returns the level that minimises `(q @ (x - s y - f m))^2 + w |c x - s y|^2` for each row.

    `prior` is `(w, c)`. The second term stands for the spread of the queries around `q`.
    """
    (scales, mean_factors), (weight, factor) = levels.T, prior
    terms = ScaleTerms(*(term[:, None] for term in terms))
    errors = terms.query_row - scales * terms.query_decoded - mean_factors * terms.query_mean
    spreads = scales * (scales * terms.decoded_decoded - 2 * factor * terms.row_decoded)
    return jnp.argmin(errors**2 + weight * spreads, axis=1)


def fit_levels(
    terms: ScaleTerms, unbiasing_factor: Float[Array, ""], bit_count: int
) -> tuple[Float[Array, "levels 2"], Float[Array, " 2"]]:
    """Returns `2**bit_count` levels and the prior for `select_levels`.

    On a sphere, a row's product with the mean falls with its squared distance from the mean. So
    the mean factors are a regression on the squared scale, of what the least-squares scale, times
    `unbiasing_factor`, leaves of the product with the query.
    """
    scales = unbiasing_factor * _divide(terms.row_decoded, terms.decoded_decoded)
    residuals, squares = terms.query_row - scales * terms.query_decoded, scales**2
    deviations = (squares - squares.mean()) * terms.query_mean
    slope = _divide(deviations @ residuals, deviations @ deviations)
    # The geometry gives about half of this bound. With a mean near 0 the regression is noise.
    slope = jnp.clip(slope, -terms.decoded_decoded.mean(), 0)
    weight = _PRIOR_WEIGHT * _divide(jnp.sum(terms.query_decoded**2), terms.decoded_decoded.sum())
    # One Gauss-Newton step on the objective of `select_levels` gives the range of the scales.
    derivatives = terms.query_decoded + 2 * slope * scales * terms.query_mean
    residuals -= slope * deviations
    steps = _divide(derivatives * residuals, derivatives**2 + weight * terms.decoded_decoded)
    log_scales = jnp.log(jnp.maximum(jnp.maximum(scales + steps, scales / 2), _MIN_SCALE))
    level_scales = jnp.exp(build_gaussian_levels(log_scales, bit_count))
    # Adjacent levels get different mean factors, which can cancel the error that the scale leaves.
    remainders = residuals - steps * derivatives
    relative_size = _divide(jnp.sum(remainders**2), jnp.sum((squares * terms.query_mean) ** 2))
    dither = (np.arange(2**bit_count) * _GOLDEN_RATIO + 0.5) % 1 - 0.5
    dither = (
        dither * jnp.minimum(_DITHER_DEVIATIONS * jnp.sqrt(relative_size), 0.2) * level_scales**2
    )
    mean_factors = slope * (level_scales**2 - squares.mean()) + dither
    return jnp.column_stack([level_scales, mean_factors]), jnp.stack([weight, unbiasing_factor])


def build_gaussian_levels(
    log_scales: Float[Array, " n"], bit_count: int
) -> Float[Array, " levels"]:
    """Returns `2**bit_count` ascending levels that quantise values like `log_scales`.

    For Gaussian values, the optimal levels are the quantiles of a Gaussian of three times the
    variance (Panter and Dite, 1951). Outliers are clipped before the moments are taken.
    """
    low, high = jnp.quantile(log_scales, jnp.array([0.1, 0.9]))
    clipped = jnp.clip(log_scales, 2 * low - high, 2 * high - low)
    level_count = 2**bit_count
    quantiles = ndtri((np.arange(level_count) + 0.5) / level_count) * (1 - 0.5 / level_count)
    deviation = jnp.maximum(clipped.std(), _MIN_LOG_DEVIATION)
    return clipped.mean() + 3**0.5 * deviation * quantiles.astype(log_scales.dtype)


def convert_indices_to_signs(
    indices: Int[Array, " n"], level_count: int
) -> Float[Array, "n level_bits"]:
    """Returns the binary digits of `indices` as -1/+1, high digit first."""
    return jnp.where(indices[:, None] & _get_digit_values(level_count.bit_length() - 1), 1.0, -1.0)


def convert_signs_to_indices(signs: Float[Array, "... level_bits"]) -> Int[Array, "..."]:
    """Inverts `convert_indices_to_signs`."""
    return jnp.sum((signs > 0) * _get_digit_values(signs.shape[-1]), axis=-1)


def _get_digit_values(digit_count: int) -> np.ndarray:
    return 2 ** np.arange(digit_count, dtype=np.int32)[::-1]


def _divide(numerator: Array, denominator: Array) -> Array:
    return numerator / jnp.where(denominator > 0, denominator, 1)
