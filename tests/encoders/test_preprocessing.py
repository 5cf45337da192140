import json

import numpy as np
import pytest
from PIL import Image

from jhash import InputError
from jhash.encoders.preprocessing import read_timm_preprocessing, read_transformers_preprocessing
from jhash.networks.pixel_normalization import normalize_pixels
from jhash.networks.pretrained import Pretrained

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8))
TIMM_CONFIG = {"input_size": [3, 8, 8], "crop_pct": 0.8, "interpolation": "bicubic"}


def read_preprocessing(directory, processor, config):
    (directory / "config.json").write_text(json.dumps({"pretrained_cfg": TIMM_CONFIG | config}))
    (directory / "preprocessor_config.json").write_text(json.dumps(config))
    pretrained = Pretrained(str(directory))
    if processor == "timm":
        return read_timm_preprocessing(pretrained)
    return read_transformers_preprocessing(pretrained, processor)


@pytest.mark.parametrize(
    ("processor", "config", "resized_size", "resample"),
    [
        ("timm", {}, (20, 10), "BICUBIC"),
        ("timm", {"crop_mode": "squash", "interpolation": "bilinear"}, (10, 10), "BILINEAR"),
        ("ViT", {"size": 8}, (8, 8), "BILINEAR"),
        ("Siglip", {"size": {"height": 8, "width": 8}, "resample": 0}, (8, 8), "NEAREST"),
        ("Bit", {"size": {"shortest_edge": 12}, "crop_size": 8}, (24, 12), "BICUBIC"),
        ("ConvNext", {"size": 8, "crop_pct": 0.5}, (32, 16), "BICUBIC"),
    ],
)
def test_resize_and_crop_follow_config(tmp_path, processor, config, resized_size, resample):
    crop, _ = read_preprocessing(tmp_path, processor, config)
    resized = np.asarray(IMAGE.resize(resized_size, Image.Resampling[resample]))
    left, top = ((side - 8) // 2 for side in resized_size)
    np.testing.assert_array_equal(crop(IMAGE), resized[top : top + 8, left : left + 8])


@pytest.mark.parametrize(
    ("processor", "config", "expected"),
    [
        ("timm", {"mean": [0, 0.1, 0.2], "std": [0.1] * 3}, [2, 1, 0]),
        ("ViT", {}, -0.6),
        ("ViT", {"do_normalize": False}, 0.2),
        ("ViT", {"do_rescale": False, "image_mean": 1, "image_std": 10}, 5),
        ("ViT", {"rescale_factor": 0.01}, 0.02),
    ],
)
def test_pixel_normalization_follows_config(tmp_path, processor, config, expected):
    _, normalization = read_preprocessing(tmp_path, processor, config)
    actual = normalize_pixels(np.full((1, 1, 1, 3), 51, np.uint8), normalization)
    np.testing.assert_allclose(actual.ravel(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("processor", "config", "message"),
    [
        ("timm", {"crop_mode": "border"}, "crop_mode='border'"),
        ("timm", {"input_size": [3, 8, 16]}, "input_size="),
        ("timm", {"crop_pct": 1.15}, "crop_pct=1.15"),
        ("ViT", {"do_resize": False}, "do_resize=False"),
        ("ViT", {"size": {"height": 8, "width": 16}}, "square"),
        ("Bit", {"do_center_crop": False}, "do_center_crop=False"),
        ("ViT", {"image_processor_type": "DonutImageProcessor"}, "DonutImageProcessor"),
    ],
)
def test_unsupported_preprocessing_is_rejected_by_name(tmp_path, processor, config, message):
    with pytest.raises(InputError, match=message):
        read_preprocessing(tmp_path, processor, config)
