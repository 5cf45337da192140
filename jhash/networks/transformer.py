"""The weights and operations that the transformer networks share."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jhash.networks.pretrained import FileEntries

_TANH_GELU = functools.partial(jax.nn.gelu, approximate=True)
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # The exact form of jax.nn.gelu uses erfc, which is slower than erf.
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
}


class Affine(NamedTuple):
    """A dense layer, whose weight is [inputs, outputs], or the scale and offset of a norm."""

    weight: Any
    bias: Any


class Block(NamedTuple):
    """The weights of one transformer layer."""

    query: Affine
    key: Affine
    value: Affine
    attention_output: Affine
    attention_norm: Affine
    mlp_input: Affine
    mlp_output: Affine
    mlp_norm: Affine


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BlockConfig:
    """The hyperparameters of a network's layers. Static under `jit`."""

    head_count: int
    epsilon: float
    activation: str


def read_block_config(config: FileEntries) -> BlockConfig:
    """Returns the layer hyperparameters in a transformers `config`."""
    activation = config.get_supported("hidden_act", *_ACTIVATIONS)
    return BlockConfig(config["num_attention_heads"], config["layer_norm_eps"], activation)


def read_affine(tensors: Mapping[str, np.ndarray], name: str) -> Affine:
    """Returns the PyTorch layer `name`, whose weight is stored as [outputs, inputs]."""
    return Affine(tensors[f"{name}.weight"].T, tensors[f"{name}.bias"])


def read_blocks(
    tensors: Mapping[str, np.ndarray], prefix: str, layer_count: int, names: Mapping[str, str]
) -> list[Block]:
    """Returns the layers `prefix.0`, `prefix.1` and so on. `names` maps fields to PyTorch names."""
    return [
        Block(*(read_affine(tensors, f"{prefix}.{index}.{names[key]}") for key in Block._fields))
        for index in range(layer_count)
    ]


def stack_blocks(blocks: Sequence[Block]) -> Block:
    """Stacks `blocks` along a new first axis, so that a scan compiles one layer."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *blocks)


def apply_dense(layer: Affine, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
    return jnp.matmul(x, layer.weight, precision="highest") + layer.bias


def apply_layer_norm(
    layer: Affine, x: Float[Array, "*rows d"], config: BlockConfig
) -> Float[Array, "*rows d"]:
    x = x - x.mean(axis=-1, keepdims=True)
    variance = jnp.square(x).mean(axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(variance + config.epsilon) * layer.weight + layer.bias


def apply_mlp(
    block: Block, x: Float[Array, "*rows d"], config: BlockConfig
) -> Float[Array, "*rows d"]:
    hidden = _ACTIVATIONS[config.activation](apply_dense(block.mlp_input, x))
    return apply_dense(block.mlp_output, hidden)


def apply_attention(
    block: Block,
    queries: Float[Array, "n q d"],
    tokens: Float[Array, "n t d"],
    config: BlockConfig,
    score_bias: Float[Array, "#n #heads q t"] | None = None,
) -> Float[Array, "n q d"]:
    """Multi-head attention of `queries` to `tokens`. A `score_bias` of -inf masks a pair."""

    def project_heads(layer: Affine, x: Array) -> Float[Array, "n heads t k"]:
        return apply_dense(layer, x).reshape(*x.shape[:2], config.head_count, -1).swapaxes(1, 2)

    query = project_heads(block.query, queries) * (queries.shape[-1] // config.head_count) ** -0.5
    scores = jnp.matmul(query, project_heads(block.key, tokens).mT, precision="highest")
    if score_bias is not None:
        scores += score_bias
    weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    # The softmax is normalised after the product, which is smaller than the scores.
    output = jnp.matmul(weights, project_heads(block.value, tokens), precision="highest")
    output /= weights.sum(axis=-1, keepdims=True)
    return apply_dense(block.attention_output, output.swapaxes(1, 2).reshape(queries.shape))


class PreNormStack(NamedTuple):
    """Pre-norm layers and the final norm. The last layer can run on a subset of the tokens."""

    blocks: Block | None
    last_block: Block
    norm: Affine
    config: BlockConfig


def build_pre_norm_stack(
    blocks: Sequence[Block], norm: Affine, config: BlockConfig
) -> PreNormStack:
    return PreNormStack(stack_blocks(blocks[:-1]) if blocks[1:] else None, blocks[-1], norm, config)


def apply_pre_norm_stack(
    stack: PreNormStack, x: Float[Array, "n t d"], output_tokens: slice = slice(None)
) -> Float[Array, "n selected d"]:
    """Returns the final states of `output_tokens`. The last layer skips the other tokens."""
    config = stack.config

    def apply_block(x: Array, block: Block, selected: slice = slice(None)) -> Array:
        normalized = apply_layer_norm(block.attention_norm, x, config)
        x = x[:, selected] + apply_attention(block, normalized[:, selected], normalized, config)
        return x + apply_mlp(block, apply_layer_norm(block.mlp_norm, x, config), config)

    if stack.blocks is not None:
        x, _ = jax.lax.scan(lambda x, block: (apply_block(x, block), None), x, stack.blocks)
    return apply_layer_norm(stack.norm, apply_block(x, stack.last_block, output_tokens), config)
