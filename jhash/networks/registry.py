"""The built-in flax modules, which a saved model can name without the user supplying them."""

import flax.linen as nn

from jhash.networks.cnn import ConvolutionalNetwork
from jhash.networks.mlp import MLPHashNetwork

NETWORKS: dict[str, type[nn.Module]] = {
    "ConvolutionalNetwork": ConvolutionalNetwork,
    "MLPHashNetwork": MLPHashNetwork,
}
