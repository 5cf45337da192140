"""The default hash network for images."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from jhash.networks.mlp import MLPHashNetwork

_MAX_FINAL_SIZE = 4


class ConvolutionalNetwork(nn.Module):
    """A small CNN for greyscale or colour images, with batch norm after each convolution.

    A 4 x 4 convolution of stride 2 and a 3 x 3 convolution have `channels` channels. Then each
    stage halves the size by max pooling and has two 3 x 3 convolutions, until the size is at most
    4 x 4. The channels double in the first two stages. `MLPHashNetwork` is the head.

    Inputs of any scale are standardised by the statistics of the batch that `init` receives.
    """

    channels: int = 32
    hidden: int = 256
    bits: int = 64

    @nn.compact
    def __call__(
        self, images: Real[Array, "m height width *channels"], train: bool, dropout: Any = None
    ) -> tuple[Float[Array, "m hidden"], Float[Array, "m bits"]]:
        pixels = images.reshape(*images.shape[:3], -1).astype(float)
        mean = self.variable("input_statistics", "mean", pixels.mean, (0, 1, 2)).value
        deviation = self.variable("input_statistics", "deviation", pixels.std).value
        x = (pixels - mean) / jnp.where(deviation > 0, deviation, 1)

        def convolve(x: Array, channels: int, size: int = 3, stride: int = 1) -> Array:
            return nn.Conv(channels, (size, size), stride, use_bias=False)(x)

        def activate(x: Array) -> Array:
            return nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))

        x = convolve(activate(convolve(x, self.channels, size=4, stride=2)), self.channels)
        channels = self.channels
        while max(x.shape[1:3]) > _MAX_FINAL_SIZE:
            # Pooling first leaves batch norm and ReLU a quarter of the values.
            x = _pool_maxima(x)
            if max(x.shape[1:3]) > _MAX_FINAL_SIZE:
                channels = min(2 * channels, 4 * self.channels)
                x = convolve(activate(convolve(activate(x), channels)), channels)
        head = MLPHashNetwork(self.hidden, self.bits, name="head")
        return head(activate(x).reshape(len(x), -1), dropout)


def _pool_maxima(x: Float[Array, "m h w c"]) -> Float[Array, "m h2 w2 c"]:
    """2 x 2 max pooling. The gradient of `reduce_window` is a serial scatter on a CPU."""
    item_count, height, width, channels = x.shape
    x = jnp.pad(x, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)], constant_values=-jnp.inf)
    return x.reshape(item_count, -(-height // 2), 2, -(-width // 2), 2, channels).max((2, 4))
