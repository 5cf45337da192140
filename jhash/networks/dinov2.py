"""DINOv2 (Oquab et al. 2023): a vision transformer with layer scales and resizable positions."""

import numpy as np
from jaxtyping import Float

from jhash.networks import vit
from jhash.networks.pretrained import FileEntries, Pretrained
from jhash.networks.transformer import Affine, Block, read_blocks

_LAYER_NAMES = vit.LAYER_NAMES | {
    "attention_norm": "norm1",
    "mlp_input": "mlp.fc1",
    "mlp_output": "mlp.fc2",
    "mlp_norm": "norm2",
}


def load_dinov2(pretrained: Pretrained, image_size: int) -> vit.VisionTransformer:
    """Returns the weights of a DINOv2 checkpoint, for square images of side `image_size`."""
    config = pretrained.read_config()
    config.get_supported("use_swiglu_ffn", False)
    tensors = pretrained.read_tensors("embeddings.cls_token")
    blocks = read_blocks(tensors, "encoder.layer", config["num_hidden_layers"], _LAYER_NAMES)
    blocks = [_fold_layer_scales(block, tensors, index) for index, block in enumerate(blocks)]
    positions = tensors["embeddings.position_embeddings"][0]
    patch_positions = _resize_grid(positions[1:], image_size // config["patch_size"])
    return vit.build_vit(
        config, tensors, blocks, np.concatenate([positions[:1], patch_positions]), image_size
    )


def _fold_layer_scales(block: Block, tensors: FileEntries, index: int) -> Block:
    def scale_layer(layer: Affine, name: str) -> Affine:
        scale = tensors[f"encoder.layer.{index}.{name}.lambda1"]
        return Affine(layer.weight * scale, layer.bias * scale)

    return block._replace(
        attention_output=scale_layer(block.attention_output, "layer_scale1"),
        mlp_output=scale_layer(block.mlp_output, "layer_scale2"),
    )


def _resize_grid(grid: Float[np.ndarray, "old d"], side: int) -> Float[np.ndarray, "new d"]:
    """PyTorch's bicubic resize of a flattened square. jax.image differs in kernel and borders."""
    old_side = round(len(grid) ** 0.5)
    centres = (np.arange(side)[:, None] + 0.5) * old_side / side - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    distances = np.abs(taps - centres)
    # Keys's cubic kernel with a = -0.75.
    weights = np.where(
        distances < 1,
        np.polyval([1.25, -2.25, 0, 1], distances),
        np.polyval([-0.75, 3.75, -6, 3], distances),
    )
    axis_matrix = np.einsum("nt,nto->no", weights, np.eye(old_side)[taps.clip(0, old_side - 1)])
    return np.kron(axis_matrix, axis_matrix).astype(np.float32) @ grid
