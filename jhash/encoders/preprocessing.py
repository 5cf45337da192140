"""The resize, crop and normalisation that an image model's config files specify."""

import math
import re
from typing import Any

from jhash.encoders.image_io import Crop
from jhash.errors import InputError
from jhash.networks.pixel_normalization import PixelNormalization, read_pixel_normalization
from jhash.networks.pretrained import FileEntries, Pretrained

PILLOW_FILTERS = {"bicubic": 3, "bilinear": 2, "nearest": 0, "lanczos": 1, "box": 4, "hamming": 5}
# From this size on, the ConvNext processor resizes to a square and does not crop.
_CONVNEXT_SQUARE_SIZE = 384

# The defaults of each transformers image processor, for the keys that a config omits.
_SQUARE_DEFAULTS = {"size": 224, "resample": 3, "image_mean": 0.5, "image_std": 0.5}
_CROP_DEFAULTS = _SQUARE_DEFAULTS | {
    "default_to_square": False,
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "Bit": _CROP_DEFAULTS,
    "CLIP": _CROP_DEFAULTS,
    "ConvNext": _SQUARE_DEFAULTS | {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "Siglip": _SQUARE_DEFAULTS,
    "ViT": _SQUARE_DEFAULTS | {"resample": 2},
}


def read_transformers_preprocessing(
    pretrained: Pretrained, default_processor: str
) -> tuple[Crop, PixelNormalization]:
    """Reads preprocessor_config.json. `default_processor` applies if the file names no class."""
    stored = pretrained.read_config("preprocessor_config.json")
    class_name = stored.get("image_processor_type") or stored.get("feature_extractor_type")
    processor = re.sub("(ImageProcessor|FeatureExtractor).*", "", class_name or default_processor)
    if processor not in _PROCESSOR_DEFAULTS:
        raise InputError(
            f"{stored.source} has image_processor_type={class_name!r}, which is not supported; "
            f"use a model with the processor of {', '.join(_PROCESSOR_DEFAULTS)}"
        )
    overrides = {key: value for key, value in stored.items() if value is not None}
    config = FileEntries(stored.source, _PROCESSOR_DEFAULTS[processor] | overrides)
    config.get_supported("do_resize", True)
    config.get_supported("do_pad", False)
    resample = config.get_supported("resample", *PILLOW_FILTERS.values())
    resize_size, is_square = _read_size(config, "size", config.get("default_to_square", True))
    size = resize_size if is_square else None
    if processor == "ConvNext":
        size, is_square = resize_size, resize_size >= _CONVNEXT_SQUARE_SIZE
        resize_size = size if is_square else int(size / config["crop_pct"])
    if config.get("do_center_crop"):
        size = _read_size(config, "crop_size", default_to_square=True)[0]
    if size is None or size > resize_size:
        raise InputError(
            f"{config.source} has size={config['size']}, crop_size={config.get('crop_size')} and "
            f"do_center_crop={config.get('do_center_crop')}; use a model whose preprocessing "
            "gives a square without padding"
        )
    crop = Crop(size, resize_size, not is_square, resample, math.floor)
    return crop, read_pixel_normalization(config)


def read_timm_preprocessing(pretrained: Pretrained) -> tuple[Crop, PixelNormalization]:
    """Reads `pretrained_cfg` in config.json, as `timm.data.create_transform` does."""
    config = pretrained.read_config().get_section("pretrained_cfg")
    size = config["input_size"][-1]
    config.get_supported("input_size", [3, size, size])
    if not 0 < (crop_fraction := config.get("crop_pct") or 0.875) <= 1:
        raise InputError(f"{config.source} has crop_pct={crop_fraction}; it must be in (0, 1]")
    crop = build_timm_crop(
        size,
        crop_fraction,
        config.get_supported("interpolation", *PILLOW_FILTERS),
        config.get_supported("crop_mode", "center", "squash"),
    )
    return crop, read_pixel_normalization(config)


def build_timm_crop(size: int, crop_fraction: float, interpolation: str, crop_mode: str) -> Crop:
    """Returns timm's evaluation transform for square inputs of side `size`."""
    resize_size = math.floor(size / crop_fraction)
    return Crop(size, resize_size, crop_mode == "center", PILLOW_FILTERS[interpolation], round)


def _read_size(config: FileEntries, key: str, default_to_square: bool) -> tuple[int, bool]:
    """Returns the length in `config[key]`, and True if it is both sides, not just the shorter."""
    value = config[key]
    if isinstance(value, dict):
        value = {name: length for name, length in value.items() if length is not None}
    match value:
        case int(length):
            return length, default_to_square
        case {"shortest_edge": int(length)} if len(value) == 1:
            return length, False
        case {"height": int(height), "width": width} | [int(height), width] if height == width:
            return height, True
    raise InputError(f"{config.source} has {key}={value}; use a model that takes square images")
