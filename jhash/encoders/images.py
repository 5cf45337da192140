"""Image encoders: decoding, a crop and a network, run batch by batch in the thread pool."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Shaped, UInt8

from jhash import limits
from jhash.data.encoder_spec import EncoderSpec
from jhash.encoders import preprocessing
from jhash.encoders.image_io import Crop, ImagePath, open_photo
from jhash.encoders.interface import check_items, choose_encoder_batch_size
from jhash.errors import InputError, require_extra
from jhash.networks.dinov2 import load_dinov2
from jhash.networks.pixel_normalization import PixelNormalization
from jhash.networks.pretrained import Pretrained
from jhash.networks.resnet import load_resnet as load_resnet
from jhash.networks.resnet import read_resnet_weights, resnet_features
from jhash.networks.vit import VisionTransformer, compute_vit_features, load_vit
from jhash.progress import Progress
from jhash.runtime.batching import Batch, map_batches
from jhash.runtime.devices import jit_with_wide_vectors

_MAX_CPU_BATCH_SIZE = 8

_compute_vit_features = jit_with_wide_vectors(compute_vit_features)
_compute_resnet_features = jit_with_wide_vectors(resnet_features)


class ImageEncoder:
    """Maps image files to features.

    Attributes:
        spec: The JSON from which `load_encoder` rebuilds the encoder.
        crop: Converts a decoded image to the network's input size.
        network: Maps a batch of cropped pixels to features.
        row_bytes: The size of one image's features, for the memory check.
    """

    view = "image"

    def __init__(
        self,
        spec: str,
        crop: Crop,
        network: Callable[[UInt8[np.ndarray, "n size size 3"]], Any],
        row_bytes: int,
    ) -> None:
        require_extra("encoders", "PIL")
        self.spec = spec
        self.crop = crop
        self.network = network
        self.row_bytes = row_bytes

    def __call__(
        self, items: Sequence[ImagePath], progress: Progress = iter
    ) -> Shaped[np.ndarray, "n ..."]:
        """Returns one row for each path in `items`. An unreadable image raises `InputError`."""
        return self._encode_paths(items, progress, skip_unreadable=False)[0]

    def encode_readable(
        self, paths: Sequence[ImagePath], progress: Progress = iter
    ) -> tuple[Shaped[np.ndarray, "readable ..."], Bool[np.ndarray, " n"]]:
        """Returns the rows of the readable `paths` and their mask. Warns of each other path."""
        features, errors = self._encode_paths(paths, progress, skip_unreadable=True)
        is_readable = np.ones(len(paths), bool)
        for index in sorted(errors):
            warnings.warn(f"skipped: {errors[index]}", stacklevel=2)
            is_readable[index] = False
        return features[is_readable] if errors else features, is_readable

    def _encode_paths(
        self, paths: Sequence[ImagePath], progress: Progress, skip_unreadable: bool
    ) -> tuple[np.ndarray, dict[int, str]]:
        """Returns one row for each path, and the error message of each skipped row."""
        check_items(paths, "image paths", (str, os.PathLike))
        paths = list(paths)
        limits.check_memory(
            f"encoding {len(paths):,} images",
            len(paths) * self.row_bytes,
            "encode fewer images at a time, or use a smaller pixels:SIZE",
        )
        errors = {}

        def encode_batch(batch: Batch) -> Any:
            pixels = np.zeros((batch.size, self.crop.size, self.crop.size, 3), np.uint8)
            for index in range(batch.start, batch.stop):
                try:
                    pixels[index - batch.start] = self.crop(open_photo(paths[index]))
                except InputError as error:
                    if not skip_unreadable:
                        raise
                    errors[index] = str(error)
            return self.network(pixels)

        batch_size = choose_encoder_batch_size(len(paths), _MAX_CPU_BATCH_SIZE)
        return map_batches(encode_batch, range(len(paths)), batch_size, progress), errors


def build_dinov2_encoder(pretrained: Pretrained, view: str | None = None) -> ImageEncoder:
    """The `EncoderFactory` for DINOv2. A row is the class token."""
    crop, normalization = preprocessing.read_transformers_preprocessing(pretrained, "Bit")
    return _wrap_vit(pretrained, load_dinov2(pretrained, crop.size), crop, normalization)


def build_vit_encoder(pretrained: Pretrained, view: str | None = None) -> ImageEncoder:
    """The `EncoderFactory` for ViT. A row is the class token."""
    crop, normalization = preprocessing.read_transformers_preprocessing(pretrained, "ViT")
    return _wrap_vit(pretrained, load_vit(pretrained, crop.size), crop, normalization)


def build_resnet_encoder(pretrained: Pretrained, view: str | None = None) -> ImageEncoder:
    """The `EncoderFactory` for a transformers ResNet. A row is the pooled last feature map."""
    crop, normalization = preprocessing.read_transformers_preprocessing(pretrained, "ConvNext")
    return _wrap_resnet(pretrained, crop, normalization)


def build_timm_resnet_encoder(pretrained: Pretrained, view: str | None = None) -> ImageEncoder:
    """The `EncoderFactory` for a timm ResNet. A row is the pooled last feature map."""
    return _wrap_resnet(pretrained, *preprocessing.read_timm_preprocessing(pretrained))


def build_pixel_encoder(size: int) -> ImageEncoder:
    """Returns an encoder whose rows are uint8 `[size, size, 3]`, cropped as for timm's ResNets."""
    crop = preprocessing.build_timm_crop(size, 0.95, "bicubic", "center")
    return ImageEncoder(EncoderSpec(f"pixels:{size}").format_json(), crop, np.asarray, 3 * size**2)


def _wrap_vit(
    pretrained: Pretrained,
    weights: VisionTransformer,
    crop: Crop,
    normalization: PixelNormalization,
) -> ImageEncoder:
    return ImageEncoder(
        pretrained.build_spec(),
        crop,
        lambda pixels: _compute_vit_features(weights, pixels, normalization),
        weights.class_token.nbytes,
    )


def _wrap_resnet(
    pretrained: Pretrained, crop: Crop, normalization: PixelNormalization
) -> ImageEncoder:
    weights = read_resnet_weights(pretrained)
    return ImageEncoder(
        pretrained.build_spec(),
        crop,
        lambda pixels: _compute_resnet_features(weights, pixels, normalization),
        max(bias.nbytes for bias in weights.values() if bias.ndim == 1),
    )
