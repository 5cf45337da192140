"""BERT (Devlin et al. 2019) and MPNet (Song et al. 2020) over rows of concatenated texts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jhash.networks.pretrained import Pretrained
from jhash.networks.transformer import (
    Affine,
    Block,
    BlockConfig,
    apply_attention,
    apply_layer_norm,
    apply_mlp,
    read_affine,
    read_block_config,
    read_blocks,
    stack_blocks,
)

_BERT_LAYER_NAMES = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp_input": "intermediate.dense",
    "mlp_output": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_MPNET_LAYER_NAMES = _BERT_LAYER_NAMES | {
    "query": "attention.attn.q",
    "key": "attention.attn.k",
    "value": "attention.attn.v",
    "attention_output": "attention.attn.o",
    "attention_norm": "attention.LayerNorm",
}
_MPNET_FIRST_POSITION = 2  # Positions start after the padding index, 1.
# The smallest distance of each of MPNet's 16 buckets: exact below 8, then ceil(8 * sqrt(2)**i).
_BUCKET_STARTS = (*range(8), 8, 12, 16, 23, 32, 46, 64, 91)


class Bert(NamedTuple):
    """The weights for single texts. `position_embeddings` includes the first token type's."""

    token_embeddings: Float[Array, "vocabulary d"]
    position_embeddings: Float[Array, "max_length d"]
    relative_bias: Float[Array, "heads buckets"] | None
    norm: Affine
    blocks: Block
    config: BlockConfig


def compute_bert_states(
    network: Bert, token_ids: Int[Array, "n t"], positions: Int[Array, "n t"]
) -> Float[Array, "n t d"]:
    """Returns each token's final state. Position 0 starts a text; attention stays within a text."""
    config = network.config
    text_indices = (positions == 0).cumsum(axis=1)
    attention_mask = text_indices[:, None, :, None] == text_indices[:, None, None, :]
    score_bias = jnp.where(attention_mask, np.float32(0), np.float32(-np.inf))
    if network.relative_bias is not None:
        score_bias += network.relative_bias[:, _compute_relative_buckets(token_ids.shape[1])]

    def apply_block(x: Array, block: Block) -> tuple[Array, None]:
        x = x + apply_attention(block, x, x, config, score_bias)
        x = apply_layer_norm(block.attention_norm, x, config)
        return apply_layer_norm(block.mlp_norm, x + apply_mlp(block, x, config), config), None

    x = network.token_embeddings[token_ids] + network.position_embeddings[positions]
    return jax.lax.scan(apply_block, apply_layer_norm(network.norm, x, config), network.blocks)[0]


def load_bert(pretrained: Pretrained) -> Bert:
    """Returns the weights of a BERT or MPNet checkpoint, on the default device."""
    config = pretrained.read_config()
    config.get_supported("position_embedding_type", "absolute")
    config.get_supported("is_decoder", False)
    config.get_supported("relative_attention_num_buckets", 2 * len(_BUCKET_STARTS))
    block_config = read_block_config(config)
    tensors = pretrained.read_tensors("embeddings.word_embeddings.weight")
    position_embeddings = tensors["embeddings.position_embeddings.weight"]
    if config["model_type"] == "mpnet":
        layer_names, relative_bias = (
            _MPNET_LAYER_NAMES,
            tensors["encoder.relative_attention_bias.weight"].T,
        )
        position_embeddings = position_embeddings[_MPNET_FIRST_POSITION:]
    else:
        layer_names, relative_bias = _BERT_LAYER_NAMES, None
        first_token_type = tensors["embeddings.token_type_embeddings.weight"][0]
        position_embeddings = position_embeddings + first_token_type
    blocks = read_blocks(tensors, "encoder.layer", config["num_hidden_layers"], layer_names)
    network = Bert(
        token_embeddings=tensors["embeddings.word_embeddings.weight"],
        position_embeddings=position_embeddings,
        relative_bias=relative_bias,
        norm=read_affine(tensors, "embeddings.LayerNorm"),
        blocks=stack_blocks(blocks),
        config=block_config,
    )
    return jax.device_put(network)


def _compute_relative_buckets(length: int) -> Int[np.ndarray, "query key"]:
    """Keys at or before the query use the first half of the buckets, later keys the second."""
    offsets = np.arange(length) - np.arange(length)[:, None]
    buckets = np.searchsorted(_BUCKET_STARTS, np.abs(offsets), side="right") - 1
    return buckets + len(_BUCKET_STARTS) * (offsets > 0)
