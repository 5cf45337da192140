"""SigLIP (Zhai et al. 2023): an image and a text transformer with one embedding space."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jhash.networks.pixel_normalization import PixelNormalization, normalize_pixels
from jhash.networks.pretrained import FileEntries, Pretrained
from jhash.networks.transformer import (
    Affine,
    Block,
    PreNormStack,
    apply_attention,
    apply_dense,
    apply_layer_norm,
    apply_mlp,
    apply_pre_norm_stack,
    build_pre_norm_stack,
    read_affine,
    read_block_config,
    read_blocks,
)
from jhash.networks.vit import embed_patches, read_patch_embedding

_LAYER_NAMES = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_output": "self_attn.out_proj",
    "attention_norm": "layer_norm1",
    "mlp_input": "mlp.fc1",
    "mlp_output": "mlp.fc2",
    "mlp_norm": "layer_norm2",
}
# The published configs omit every value that equals the default in transformers.
_DEFAULT_CONFIG = {
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}


class SiglipVision(NamedTuple):
    """The image tower. `head` pools the patches by attention from `probe`."""

    patch_embedding: Affine
    stack: PreNormStack
    probe: Float[Array, " d"]
    head: Block


class SiglipText(NamedTuple):
    """The text tower, for sequences of exactly `len(position_embeddings)` tokens."""

    token_embeddings: Float[Array, "vocabulary d"]
    position_embeddings: Float[Array, "t d"]
    stack: PreNormStack
    head: Affine


def compute_image_features(
    network: SiglipVision, pixels: UInt8[Array, "n size size 3"], normalization: PixelNormalization
) -> Float[Array, "n d"]:
    """Returns unit vectors: `image_embeds` in transformers."""
    config, head = network.stack.config, network.head
    x = embed_patches(network.patch_embedding, normalize_pixels(pixels, normalization))
    x = apply_pre_norm_stack(network.stack, x)
    x = apply_attention(head, jnp.tile(network.probe, (len(x), 1, 1)), x, config)[:, 0]
    return _normalize_rows(x + apply_mlp(head, apply_layer_norm(head.mlp_norm, x, config), config))


def compute_text_features(network: SiglipText, token_ids: Int[Array, "n t"]) -> Float[Array, "n d"]:
    """Returns unit vectors: `text_embeds` in transformers. As in training, padding is unmasked."""
    x = network.token_embeddings[token_ids] + network.position_embeddings
    x = apply_pre_norm_stack(network.stack, x, slice(-1, None))[:, 0]
    return _normalize_rows(apply_dense(network.head, x))


def load_vision_tower(pretrained: Pretrained, image_size: int) -> SiglipVision:
    """Returns the image weights, for square images of side `image_size`, on the default device."""
    config = pretrained.read_config().get_section("vision_config")
    config.get_supported("vision_use_head", True)
    tensors = pretrained.read_tensors("embeddings.patch_embedding.weight")
    weights, biases = (
        np.split(tensors[f"head.attention.in_proj_{name}"], 3) for name in ("weight", "bias")
    )
    query, key, value = (Affine(w.T, b) for w, b in zip(weights, biases, strict=True))
    head = Block(
        query,
        key,
        value,
        attention_output=read_affine(tensors, "head.attention.out_proj"),
        attention_norm=Affine(None, None),  # The head has no norm before its attention.
        mlp_input=read_affine(tensors, "head.mlp.fc1"),
        mlp_output=read_affine(tensors, "head.mlp.fc2"),
        mlp_norm=read_affine(tensors, "head.layernorm"),
    )
    positions = tensors["embeddings.position_embedding.weight"]
    network = SiglipVision(
        read_patch_embedding(tensors, "embeddings.patch_embedding", positions, image_size),
        _read_stack(config, tensors, "post_layernorm"),
        tensors["head.probe"][0, 0],
        head,
    )
    return jax.device_put(network)


def load_text_tower(pretrained: Pretrained) -> SiglipText:
    """Returns the text weights, on the default device."""
    config = pretrained.read_config().get_section("text_config")
    tensors = pretrained.read_tensors("embeddings.token_embedding.weight")
    network = SiglipText(
        tensors["embeddings.token_embedding.weight"],
        tensors["embeddings.position_embedding.weight"],
        _read_stack(config, tensors, "final_layer_norm"),
        read_affine(tensors, "head"),
    )
    return jax.device_put(network)


def _read_stack(config: FileEntries, tensors: FileEntries, norm_name: str) -> PreNormStack:
    config = FileEntries(config.source, _DEFAULT_CONFIG | config)
    blocks = read_blocks(tensors, "encoder.layers", config["num_hidden_layers"], _LAYER_NAMES)
    return build_pre_norm_stack(blocks, read_affine(tensors, norm_name), read_block_config(config))


def _normalize_rows(x: Float[Array, "n d"]) -> Float[Array, "n d"]:
    return x / jnp.linalg.norm(x, axis=1, keepdims=True)
