"""The per-channel mean and standard deviation with which a network's input is normalised."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, UInt8


class PixelNormalization(NamedTuple):
    """RGB statistics, for pixel values that are scaled to the range 0 to 1."""

    mean: Float[ArrayLike, " 3"]
    standard_deviation: Float[ArrayLike, " 3"]


IMAGENET_NORMALIZATION = PixelNormalization(
    np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)
)


def normalize_pixels(
    pixels: UInt8[Array, "n h w 3"], normalization: PixelNormalization = IMAGENET_NORMALIZATION
) -> Float[Array, "n h w 3"]:
    """Returns `(pixels / 255 - mean) / standard_deviation` as float32."""
    mean, standard_deviation = normalization
    return (jnp.asarray(pixels, jnp.float32) / 255 - mean) / standard_deviation


def read_pixel_normalization(config: Mapping[str, Any]) -> PixelNormalization:
    """Reads timm's `pretrained_cfg`, or the preprocessor_config.json of transformers.

    The rescale factor is folded into the statistics. Absent statistics are ImageNet's.
    """
    mean = config.get("image_mean", config.get("mean", IMAGENET_NORMALIZATION.mean))
    std = config.get("image_std", config.get("std", IMAGENET_NORMALIZATION.standard_deviation))
    if not config.get("do_normalize", True):
        mean, std = 0, 1
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    return PixelNormalization(
        *(np.full(3, np.divide(values, 255 * factor), np.float32) for values in (mean, std))
    )
