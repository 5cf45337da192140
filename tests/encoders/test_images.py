import json

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from jhash import InputError
from jhash.encoders import load_encoder, load_resnet, resnet_features

# The features of `waves`, summed in eight segments. From transformers 5.27 (AutoModel with the
# Pillow image processor) and timm 1.0.32 (create_model with create_transform), on PyTorch 2.13.
REFERENCE_SUMS = {
    "facebook/dinov2-small": "15.8931 -7.189 29.7364 -15.4 4.3966 -33.6103 4.2286 4.2958",
    "timm/resnet18.a1_in1k": "7.2211 9.3171 7.7911 8.3483 7.0278 4.7041 4.0215 5.4121",
    "timm/resnet50.a1_in1k": "11.5195 11.3448 6.0279 10.9623 9.4348 9.1303 7.6597 6.9143",
}


@pytest.mark.parametrize("name", REFERENCE_SUMS)
def test_image_encoder_matches_pytorch(name, load_hub_encoder, waves):
    features = load_hub_encoder(name)([waves])
    assert features.dtype == np.float32
    expected = np.array(REFERENCE_SUMS[name].split(), float)
    np.testing.assert_allclose(features.reshape(8, -1).sum(axis=1), expected, atol=2e-3)


def test_resnet_features_of_pixel_view_match_resnet_encoder(load_hub_encoder, waves):
    name = "timm/resnet18.a1_in1k"
    expected = load_hub_encoder(name)([waves])
    pixels = load_encoder("pixels")([waves])
    np.testing.assert_allclose(
        jax.jit(resnet_features)(load_resnet(name), pixels), expected, atol=1e-4
    )


@pytest.fixture
def tiny_resnet(tmp_path):
    """A stem, a basic block and a bottleneck that halves the size, in timm's layout."""
    random = np.random.default_rng(0)
    tensors = {}
    for conv, norm, shape in [
        ("conv1", "bn1", (4, 3, 7, 7)),
        ("layer1.0.conv1", "layer1.0.bn1", (4, 4, 3, 3)),
        ("layer1.0.conv2", "layer1.0.bn2", (4, 4, 3, 3)),
        ("layer2.0.conv1", "layer2.0.bn1", (8, 4, 1, 1)),
        ("layer2.0.conv2", "layer2.0.bn2", (8, 8, 3, 3)),
        ("layer2.0.conv3", "layer2.0.bn3", (6, 8, 1, 1)),
        ("layer2.0.downsample.0", "layer2.0.downsample.1", (6, 4, 1, 1)),
    ]:
        tensors[f"{conv}.weight"] = random.normal(0.1, size=shape) / shape[2]
        for part in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{part}"] = random.uniform(0.5, 1.5, shape[0])
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18"}))
    return load_resnet(str(tmp_path)), tensors


def test_resnet_matches_float64_numpy_with_batch_norm_unfolded(tiny_resnet):
    weights, tensors = tiny_resnet

    def extract_windows(x, size, stride):
        padded = np.pad(x, [(size // 2,) * 2] * 2 + [(0, 0)])
        view = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (0, 1))
        return view[::stride, ::stride]

    def apply_layer(x, conv, norm, stride=1):
        kernel = tensors[f"{conv}.weight"]
        x = np.einsum("hwcij,ocij->hwo", extract_windows(x, kernel.shape[2], stride), kernel)
        x = (x - tensors[f"{norm}.running_mean"]) / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
        return x * tensors[f"{norm}.weight"] + tensors[f"{norm}.bias"]

    pixels = np.random.default_rng(1).integers(0, 256, (16, 22, 3), np.uint8)
    x = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = extract_windows(apply_layer(x, "conv1", "bn1", 2).clip(0), 3, 2).max(axis=(3, 4))
    y = apply_layer(x, "layer1.0.conv1", "layer1.0.bn1").clip(0)
    x = (x + apply_layer(y, "layer1.0.conv2", "layer1.0.bn2")).clip(0)
    y = apply_layer(x, "layer2.0.conv1", "layer2.0.bn1").clip(0)
    y = apply_layer(y, "layer2.0.conv2", "layer2.0.bn2", 2).clip(0)
    y = apply_layer(y, "layer2.0.conv3", "layer2.0.bn3")
    x = (y + apply_layer(x, "layer2.0.downsample.0", "layer2.0.downsample.1", 2)).clip(0)
    features = jax.jit(resnet_features)(weights, pixels[None])
    np.testing.assert_allclose(features[0], x.mean(axis=(0, 1)), rtol=1e-4, atol=1e-5)


def test_gradient_reaches_every_resnet_weight(tiny_resnet):
    weights, _ = tiny_resnet
    pixels = np.random.default_rng(1).integers(0, 256, (2, 16, 16, 3), np.uint8)
    gradient = jax.jit(jax.grad(lambda weights: resnet_features(weights, pixels).sum()))(weights)
    for name, array in gradient.items():
        assert np.isfinite(array).all() and np.any(array), name


@pytest.mark.parametrize("missing", [(), (0,), (7, 8), (18,), range(3, 19), range(19)])
def test_encode_readable_warns_of_unreadable_images_and_preserves_order(tmp_path, missing, recwarn):
    paths = [tmp_path / f"{gray_level}.png" for gray_level in range(19)]
    gray_levels = [gray_level for gray_level in range(19) if gray_level not in missing]
    for gray_level in gray_levels:
        Image.new("L", (5, 6), gray_level).save(paths[gray_level])
    pixels, readable = load_encoder("pixels:4").encode_readable(paths)
    assert pixels.shape == (len(gray_levels), 4, 4, 3) and pixels.dtype == np.uint8
    assert pixels[:, 0, 0, 0].tolist() == np.flatnonzero(readable).tolist() == gray_levels
    for gray_level, warning in zip(missing, recwarn, strict=True):
        assert str(paths[gray_level]) in str(warning.message)


def test_image_encoder_rejects_unreadable_image(waves, tmp_path):
    with pytest.raises(InputError, match=r"absent\.jpg: No such file"):
        load_encoder("pixels:4")([waves, tmp_path / "absent.jpg"])


def test_image_encoder_accepts_empty_list_and_rejects_single_path(waves):
    encoder = load_encoder("pixels:4")
    assert encoder([]).shape == (0, 4, 4, 3)
    with pytest.raises(InputError, match="pass a list"):
        encoder(str(waves))


def test_elongated_image_is_cropped_before_resize(tmp_path):
    strip = np.zeros((1, 2_000_000), np.uint8)
    strip[:, 999_900:1_000_100] = 200
    Image.fromarray(strip).save(tmp_path / "strip.bmp")
    assert (load_encoder("pixels")([tmp_path / "strip.bmp"]) == 200).all()
