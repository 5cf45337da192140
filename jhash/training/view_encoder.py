"""The path from one view's inputs to its hash network, and from that network to stored layers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from jhash import layers
from jhash.features import Features
from jhash.networks.flax_modules import HashNetwork
from jhash.networks.mlp import MLPHashNetwork
from jhash.runtime.pytree import Tree


class ViewEncoder(Tree):
    """One view's network, and the layers in front of it.

    Attributes:
        module: The flax module.
        uses_resnet: Whether the module receives a pretrained ResNet's features of the inputs.
        is_image: Whether the inputs are images, which are cropped and flipped in training.
        input_rank: The rank of a batch of inputs.
        dtype: The dtype of the inputs.
        standardization: Standardises the fixed features: those of the ResNet before fine-tuning,
            or the flattened inputs.
    """

    module: Any = dataclasses.field(metadata={"static": True})
    uses_resnet: bool
    is_image: bool
    input_rank: int
    dtype: str
    standardization: layers.Hasher = ()

    @property
    def is_raw(self) -> bool:
        """Whether the module receives the inputs unchanged, and not standardised features."""
        return not self.uses_resnet and type(self.module) is not MLPHashNetwork

    @property
    def takes_fixed_features(self) -> bool:
        """Whether the module's input is the fixed features, so the inputs need not be kept."""
        return not self.is_raw and self.input_rank == 2

    def build_feature_layers(self, resnet: Any) -> layers.Hasher:
        """Returns the layers from inputs to unstandardised features, with the weights `resnet`."""
        if self.uses_resnet:
            return (layers.ResNet(resnet),)
        return () if self.takes_fixed_features else (layers.Flatten(),)

    def build_input_layers(self, resnet: Any) -> layers.Hasher:
        """Returns the layers in front of the module."""
        return () if self.is_raw else self.build_feature_layers(resnet) + self.standardization

    def build_hasher(self, variables: dict[str, Any], resnet: Any, bits: int) -> layers.Hasher:
        """Returns the hash function. An MLP becomes plain layers, which load without flax."""
        front = self.build_input_layers(resnet)
        if type(self.module) is not MLPHashNetwork:
            dtype = self.dtype if self.is_raw else jnp.result_type(float).name
            return (*front, layers.FlaxNetwork(variables, self.module, bits, dtype))
        hidden, head = (variables["params"][name] for name in ("hidden", "hash"))
        return (
            *front,
            layers.Affine(hidden["kernel"], hidden["bias"]),
            layers.Relu(),
            layers.Affine(head["kernel"], head["bias"]),
        )

    def build_network(self, bits: int) -> HashNetwork:
        return HashNetwork(self.module, bits)


def standardize_features(rows: Float[Array, "n d"]) -> Features:
    """Returns centred rows of norm sqrt(d), the scale that the initial weights assume."""
    unit = Features(rows).centred().unit_length()
    return unit.then(layers.Scale(jnp.sqrt(rows.shape[1])))


def crop_and_flip(
    key: Array, images: Real[Array, "m height width *channels"], crop: Any, flip: bool
) -> Real[Array, "m height width *channels"]:
    """Returns a random crop of each edge-padded image, mirrored with probability 1/2 if `flip`.

    `crop` is the largest shift, as a fraction of the height and of the width.
    """
    item_count, height, width = images.shape[:3]
    uniform = jax.random.uniform(key, (3, item_count, 1))

    def shift_indices(size: int, uniform: Array) -> Array:
        max_shift = jnp.round(crop * size)
        shift = (jnp.floor(uniform * (2 * max_shift + 1)) - max_shift).astype(int)
        return jnp.clip(jnp.arange(size) + shift, 0, size - 1)

    rows, columns = shift_indices(height, uniform[0]), shift_indices(width, uniform[1])
    if flip:
        columns = jnp.where(uniform[2] < 0.5, columns[:, ::-1], columns)
    return jax.vmap(lambda image, rows, columns: image[rows][:, columns])(images, rows, columns)
