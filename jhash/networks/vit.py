"""The vision transformer (Dosovitskiy et al. 2021) with a class token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from jhash.errors import InputError
from jhash.networks.pixel_normalization import PixelNormalization, normalize_pixels
from jhash.networks.pretrained import FileEntries, Pretrained
from jhash.networks.transformer import (
    Affine,
    Block,
    PreNormStack,
    apply_dense,
    apply_pre_norm_stack,
    build_pre_norm_stack,
    read_affine,
    read_block_config,
    read_blocks,
)

LAYER_NAMES = {
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "attention_output": "attention.output.dense",
    "attention_norm": "layernorm_before",
    "mlp_input": "intermediate.dense",
    "mlp_output": "output.dense",
    "mlp_norm": "layernorm_after",
}


class VisionTransformer(NamedTuple):
    """The weights for images of one size. `class_token` includes its position embedding."""

    class_token: Float[Array, " d"]
    patch_embedding: Affine
    stack: PreNormStack


def compute_vit_features(
    network: VisionTransformer,
    pixels: UInt8[Array, "n size size 3"],
    normalization: PixelNormalization,
) -> Float[Array, "n d"]:
    """Returns the class token after the final norm: `last_hidden_state[:, 0]` in transformers."""
    patches = embed_patches(network.patch_embedding, normalize_pixels(pixels, normalization))
    x = jnp.concatenate([jnp.tile(network.class_token, (len(pixels), 1, 1)), patches], axis=1)
    return apply_pre_norm_stack(network.stack, x, slice(1))[:, 0]


def embed_patches(layer: Affine, images: Float[Array, "n size size 3"]) -> Float[Array, "n t d"]:
    """Projects each square patch of `images`. `layer` comes from `read_patch_embedding`."""
    patch_size, width = layer.weight.shape[0], layer.weight.shape[-1]
    count, side = len(images), images.shape[1] // patch_size
    x = images[:, : side * patch_size, : side * patch_size]
    x = x.reshape(count, side, patch_size, side, patch_size, 3).swapaxes(2, 3)
    flat_layer = Affine(layer.weight.reshape(-1, width), layer.bias)
    return apply_dense(flat_layer, x.reshape(count, side * side, -1))


def read_patch_embedding(
    tensors: FileEntries, name: str, position_embeddings: Float[np.ndarray, "t d"], image_size: int
) -> Affine:
    """Returns the convolution `name` as [patch, patch, 3, d], with the positions in its bias."""
    kernel = tensors[f"{name}.weight"].transpose(2, 3, 1, 0)
    patch_count = (image_size // len(kernel)) ** 2
    if (patch_count, 3) != (len(position_embeddings), kernel.shape[2]):
        raise InputError(
            f"{tensors.source} takes {len(position_embeddings)} patches of {kernel.shape[2]} "
            f"channels, but the preprocessor's size={image_size} gives {patch_count} of 3; "
            "use the model's own preprocessor_config.json"
        )
    return Affine(kernel, tensors[f"{name}.bias"] + position_embeddings)


def load_vit(pretrained: Pretrained, image_size: int) -> VisionTransformer:
    """Returns the weights of a ViT checkpoint, for square images of side `image_size`."""
    config = pretrained.read_config()
    tensors = pretrained.read_tensors("embeddings.cls_token")
    blocks = read_blocks(tensors, "encoder.layer", config["num_hidden_layers"], LAYER_NAMES)
    return build_vit(
        config, tensors, blocks, tensors["embeddings.position_embeddings"][0], image_size
    )


def build_vit(
    config: FileEntries,
    tensors: FileEntries,
    blocks: list[Block],
    position_embeddings: Float[np.ndarray, "tokens d"],
    image_size: int,
) -> VisionTransformer:
    """Assembles the network on the default device. Position 0 is the class token's."""
    network = VisionTransformer(
        tensors["embeddings.cls_token"][0, 0] + position_embeddings[0],
        read_patch_embedding(
            tensors, "embeddings.patch_embeddings.projection", position_embeddings[1:], image_size
        ),
        build_pre_norm_stack(blocks, read_affine(tensors, "layernorm"), read_block_config(config)),
    )
    return jax.device_put(network)
