"""ResNet (He et al. 2016) as a pure function of a flat dict of arrays, so it can be fine-tuned."""

import itertools
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from jhash.errors import InputError
from jhash.networks.pixel_normalization import (
    IMAGENET_NORMALIZATION,
    PixelNormalization,
    normalize_pixels,
    read_pixel_normalization,
)
from jhash.networks.pretrained import FileEntries, Pretrained

# timm's other ResNets change the stem, the strides or the grouping, which the keys do not show.
TIMM_ARCHITECTURES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_BATCH_NORM_EPSILON = 1e-5


def resnet_features(
    weights: Mapping[str, Array],
    pixels: UInt8[Array, "n h w 3"],
    normalization: PixelNormalization = IMAGENET_NORMALIZATION,
) -> Float[Array, "n d"]:
    """Returns the spatial mean of the last feature map. Differentiable in `weights`.

    Args:
        weights: The result of `load_resnet`. Its keys determine the depth.
        pixels: RGB images with values from 0 to 255.
        normalization: The channel statistics that the network was trained with.
    """
    x = normalize_pixels(pixels, normalization)
    x = jax.nn.relu(_apply_convolution(weights, "conv1", x, stride=2))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for stage in range(1, 5):
        for index in itertools.count():
            block = f"layer{stage}_{index}"
            if f"{block}_conv1_kernel" not in weights:
                break
            x = _apply_residual_block(weights, block, x, 2 if stage > 1 and index == 0 else 1)
    return x.mean(axis=(1, 2))


def load_resnet(name: str) -> dict[str, Array]:
    """Returns the weights for `resnet_features`, with batch norm folded into the convolutions.

    Args:
        name: A timm or transformers ResNet on the hub or in a directory. It must take ImageNet's
            pixel normalisation, which is the default of `resnet_features`.
    """
    pretrained = Pretrained(name)
    weights = read_resnet_weights(pretrained)
    config = pretrained.read_config()
    if "architecture" in config:
        normalization = read_pixel_normalization(config.get_section("pretrained_cfg"))
    else:
        normalization = read_pixel_normalization(pretrained.read_config("preprocessor_config.json"))
    if not np.allclose(np.array(normalization), np.array(IMAGENET_NORMALIZATION)):
        raise InputError(
            f"{name} normalises pixels with mean={normalization.mean} and "
            f"std={normalization.standard_deviation}; use a ResNet with ImageNet's values"
        )
    return weights


def read_resnet_weights(pretrained: Pretrained) -> dict[str, Array]:
    """`load_resnet` for an opened checkpoint with any pixel normalisation."""
    config = pretrained.read_config()
    if config.get("architecture") in TIMM_ARCHITECTURES:
        config.get_supported("global_pool", "avg")
        config.get_section("model_args").check_keys({"num_classes", "drop_rate", "drop_path_rate"})
        tensors = pretrained.read_tensors()
    elif config.get("model_type") == "resnet":
        config.get_supported("hidden_act", "relu")
        config.get_supported("downsample_in_first_stage", False)
        config.get_supported("downsample_in_bottleneck", False)
        if len(config["depths"]) > 4:
            raise InputError(
                f"{config.source} has depths={config['depths']}; the limit is 4 stages"
            )
        tensors = pretrained.read_tensors("embedder.embedder.convolution.weight")
        renamed = {_convert_to_timm_key(key): tensor for key, tensor in tensors.items()}
        tensors = FileEntries(tensors.source, renamed)
    else:
        raise InputError(
            f"{pretrained.name} is neither a transformers ResNet nor one of timm's "
            f"{', '.join(TIMM_ARCHITECTURES)}; name one of those"
        )
    if (channel_count := tensors["conv1.weight"].shape[1]) != 3:
        raise InputError(f"{pretrained.name} takes {channel_count} channels; use an RGB model")
    weights = {}
    for key in [key for key in tensors if tensors[key].ndim == 4]:
        layer = key.removesuffix(".weight")
        norm = layer.replace("conv", "bn").replace("downsample.0", "downsample.1")
        deviation = np.sqrt(tensors[f"{norm}.running_var"] + _BATCH_NORM_EPSILON)
        scale = tensors[f"{norm}.weight"] / deviation
        bias = tensors[f"{norm}.bias"] - scale * tensors[f"{norm}.running_mean"]
        layer = layer.replace("downsample.0", "shortcut").replace(".", "_")
        weights[f"{layer}_kernel"] = tensors[key].transpose(2, 3, 1, 0) * scale
        weights[f"{layer}_bias"] = bias
    return jax.device_put(weights)


def _convert_to_timm_key(key: str) -> str:
    """Converts a tensor name of transformers, which counts stages and convolutions from 0."""
    key = key.replace("embedder.embedder.", "layer.0.")
    key = re.sub(r"encoder\.stages\.(\d+)\.layers", lambda m: f"layer{int(m[1]) + 1}", key)
    key = re.sub(r"layer\.(\d)\.convolution", lambda m: f"conv{int(m[1]) + 1}", key)
    key = re.sub(r"layer\.(\d)\.normalization", lambda m: f"bn{int(m[1]) + 1}", key)
    key = key.replace("shortcut.convolution", "downsample.0")
    return key.replace("shortcut.normalization", "downsample.1")


def _apply_residual_block(
    weights: Mapping[str, Array], block: str, x: Float[Array, "n h w c"], stride: int
) -> Float[Array, "n h2 w2 c2"]:
    # The first 3 x 3 convolution takes the stride, and in a bottleneck that is the second one.
    strides = (1, stride, 1) if f"{block}_conv3_kernel" in weights else (stride, 1)
    y = _apply_convolution(weights, f"{block}_conv1", x, strides[0])
    for number, layer_stride in enumerate(strides[1:], start=2):
        y = _apply_convolution(weights, f"{block}_conv{number}", jax.nn.relu(y), layer_stride)
    if f"{block}_shortcut_kernel" in weights:
        x = _apply_convolution(weights, f"{block}_shortcut", x, stride)
    return jax.nn.relu(x + y)


def _apply_convolution(
    weights: Mapping[str, Array], layer: str, x: Float[Array, "n h w c"], stride: int
) -> Float[Array, "n h2 w2 c2"]:
    return _convolve_patches(x, weights[f"{layer}_kernel"], stride) + weights[f"{layer}_bias"]


def _convolve_patches(
    x: Float[Array, "n h w c"], kernel: Float[Array, "size size c c2"], stride: int
) -> Float[Array, "n h2 w2 c2"]:
    """Convolution as an im2col product. On a CPU, XLA's convolution and its VJP are slower."""
    size, (count, height, width, channels) = len(kernel), x.shape
    # PyTorch pads symmetrically; at stride 2, "SAME" would shift the grid by a pixel.
    padded = jnp.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    strides = 1, stride, stride, 1
    patches = [
        jax.lax.slice(padded, (0, i, j, 0), (count, i + height, j + width, channels), strides)
        for i, j in itertools.product(range(size), repeat=2)
    ]
    flat = kernel.reshape(-1, kernel.shape[3])
    return jnp.matmul(jnp.concatenate(patches, axis=3), flat, precision="highest")
