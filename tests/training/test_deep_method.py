"""`DeepMethod` with users' losses and networks, on features, pixels and token ids."""

import os
import subprocess
import sys
import textwrap
import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from synthetic_data import compute_worst_map, make_clusters, make_small_method

import jhash
from jhash.experiment.method_loader import load_method_class
from jhash.networks import convolution
from jhash.networks.dropout import apply_dropout
from jhash.training import streaming
from jhash.training.early_stopping import compute_validation_map
from jhash.training.row_selection import draw_fixed_rows
from jhash.training.view_encoder import crop_and_flip

VIEWS, LABELS, _ = make_clusters()
IMAGE, KEY = VIEWS["image"], jax.random.key(0)
RNG = np.random.default_rng(0)
# Each class has its own brightness, and its own five of the token ids.
PIXELS = np.uint8(50 * LABELS.argmax(1)[:, None, None] + RNG.integers(0, 60, (120, 10, 10)))
TOKENS = 2**24 + 5 * LABELS.argmax(1)[:, None] + RNG.integers(0, 5, (120, 6))


def assert_learned_classes(model, rows):
    assert compute_worst_map(model, {"image": rows}, LABELS) > 0.9


def test_loss_in_external_file_trains(tmp_path):
    source = """
        import jax.numpy as jnp
        import jhash

        class Regression(jhash.DeepMethod):
            def compute_loss(self, outputs, targets, batch):
                codes = jnp.tanh(outputs["image"])
                return jnp.mean((codes @ codes.T / self.bits - batch.is_similar) ** 2)
    """
    (tmp_path / "regression.py").write_text(textwrap.dedent(source))
    method = load_method_class(str(tmp_path / "regression.py")).from_text({"hidden": "32"})
    assert_learned_classes(jhash.fit(method, KEY, IMAGE, LABELS), IMAGE)
    with pytest.raises(jhash.InputError, match="the loss uses labels"):
        jhash.fit(method, KEY, IMAGE)


class TokenNetwork(nn.Module):
    @nn.compact
    def __call__(self, ids, train):
        # Ids above 2 ** 24 would not survive a conversion to float32.
        rows = nn.Embed(20, 16)(ids - 2**24).mean(1)
        rows = nn.BatchNorm(use_running_average=not train, momentum=0.9)(rows)
        return nn.Dropout(0.1, deterministic=not train)(rows)


def test_network_with_batch_norm_and_dropout_trains_on_token_ids_and_reloads(tmp_path):
    method = jhash.CSQ(16, networks=(TokenNetwork(),), learning_rate=0.02, epochs=4)
    model = jhash.fit(method, KEY, TOKENS, LABELS)
    assert_learned_classes(model, TOKENS)
    statistics = model.hashers["image"][0].variables["batch_stats"]
    assert np.all(statistics["backbone"]["BatchNorm_0"]["mean"] != 0)
    codes = jhash.encode(model, TOKENS)
    np.testing.assert_array_equal(
        jhash.encode(model, TOKENS[40:41].astype(np.uint32)), codes[40:41]
    )
    jhash.save(tmp_path / "model", model)
    loaded = jhash.load(tmp_path / "model", networks=(TokenNetwork(),))
    np.testing.assert_array_equal(jhash.encode(loaded, TOKENS), codes)
    with pytest.raises(jhash.InputError, match="float64, but the network was trained on int32"):
        jhash.encode(model, TOKENS * 1.0)
    with pytest.raises(jhash.InputError, match="the network takes int32"):
        jhash.encode(model, TOKENS + 2**32)


def test_default_cnn_trains_on_greyscale_pixels_and_reloads(tmp_path):
    model = jhash.fit(jhash.CSQ(16, hidden=16, epochs=2, batch=16), KEY, PIXELS, LABELS)
    assert isinstance(model.hashers["image"][0].network, jhash.ConvolutionalNetwork)
    assert compute_worst_map(model, {"image": PIXELS}, LABELS) > 0.7
    jhash.save(tmp_path / "model", model)
    loaded = jhash.load(tmp_path / "model")
    np.testing.assert_array_equal(jhash.encode(loaded, PIXELS), jhash.encode(model, PIXELS))
    with pytest.raises(jhash.InputError, match="trained on uint8"):
        jhash.encode(model, PIXELS / 255)


@pytest.mark.thorough
@pytest.mark.parametrize("network", ["mlp", "resnet"])
def test_mlp_and_resnet_train_on_pixels(monkeypatch, network):
    stem = {"conv1_kernel": RNG.normal(size=(3, 3, 3, 8)) / 5, "conv1_bias": np.zeros(8)}
    monkeypatch.setattr(
        "jhash.networks.resnet.load_resnet", lambda name: jax.tree.map(np.float32, stem)
    )
    model = jhash.fit(make_small_method(jhash.CSQ, network=network), KEY, PIXELS, LABELS)
    assert compute_worst_map(model, {"image": PIXELS}, LABELS) > 0.7


def test_cnn_training_lowers_to_native_convolutions_on_accelerators():
    def fit_model(pixels):
        return jhash.fit(jhash.CSQ(8, hidden=8), KEY, pixels, LABELS).objective

    module = jax.export.export(jax.jit(fit_model), platforms=["cuda", "tpu"])(PIXELS).mlir_module()
    assert "stablehlo.convolution" in module and "optimization_barrier" not in module


def test_sequential_network_over_list_is_static_and_gets_linear_head():
    method = jhash.CSQ(16, networks=[nn.Sequential([nn.Dense(16), nn.relu])], learning_rate=0.01)
    assert_learned_classes(jhash.fit(method, KEY, IMAGE, LABELS), IMAGE)
    assert "0x" not in str(method.describe_settings())


class AlwaysTraining(nn.Module):
    @nn.compact
    def __call__(self, rows):
        return nn.BatchNorm(use_running_average=False)(rows)


class WrongWidth(nn.Module):
    bits: int = 1

    @nn.compact
    def __call__(self, rows):
        return nn.Dense(3)(rows)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"networks": (TokenNetwork,)}, "pass instances"),
        ({"networks": (WrongWidth(),) * 2}, "networks has 2 modules for the views image"),
        ({"networks": (WrongWidth(),)}, r"bits=64, but returned shape \(120, 3\)"),
        ({"networks": (AlwaysTraining(),)}, "a parameter `train`"),
        ({"network": "cnn"}, "no view holds images"),
        ({"dropout": 1.0}, "dropout is 1.0"),
        ({"validation_rows": 119}, "validation_rows is 119, of 120 training rows"),
    ],
)
def test_fit_rejects_invalid_deep_settings(settings, message):
    with pytest.raises(jhash.InputError, match=message):
        jhash.fit(jhash.CSQ(**settings), KEY, IMAGE, LABELS)


class ForgettingCSQ(jhash.CSQ):
    """From the fourth epoch on it learns wrong labels, so the validation score falls."""

    def compute_loss(self, outputs, targets, batch):
        wrong = jax.nn.one_hot(batch.indices % 4, 4)
        batch = batch.replace(labels=jnp.where(batch.epoch < 3, batch.labels, wrong))
        return super().compute_loss(outputs, targets, batch)


@pytest.mark.parametrize("stream", ["never", "always"])
def test_early_stopping_returns_best_epoch_and_never_trains_on_validation_rows(stream):
    method = make_small_method(
        ForgettingCSQ,
        learning_rate=0.03,
        validation_rows=40,
        early_stopping_epochs=2,
        stream=stream,
    )
    model = jhash.fit(method, KEY, IMAGE, LABELS)
    scores, best_epoch = model.diagnostics["validation_map"], model.diagnostics["best_epoch"]
    assert len(scores) == len(model.objective) == best_epoch + 2 < method.epochs
    assert scores[best_epoch - 1] == scores.max() > scores[-1]
    held_out = draw_fixed_rows(120, 40)
    validation = jhash.TrainingSet({"image": IMAGE[held_out]}, LABELS[held_out])
    assert jax.jit(compute_validation_map)(model.hashers, validation) == pytest.approx(scores.max())
    changed = IMAGE.copy()
    changed[held_out] *= 2
    assert jhash.fit(method, KEY, changed, LABELS).objective[0] == model.objective[0]
    changed[held_out[3]] = np.nan
    with pytest.raises(jhash.InputError, match=f"row {held_out[3]} of the image features"):
        jhash.fit(method, KEY, changed, LABELS)


def test_validation_map_matches_hand_worked_rankings():
    codes = np.float32([[1, 1, 1], [1, 1, -1], [1, -1, -1], [-1, -1, -1]])
    compute_map = jax.jit(compute_validation_map)
    # The one relevant item has the ranks 3, 2 (tied with the first), 2 and 3.
    labelled = jhash.TrainingSet({"image": codes}, np.eye(2)[[0, 1, 1, 0]])
    assert compute_map({"image": ()}, labelled) == pytest.approx((1 / 3 + 1 / 2) / 2)
    # Items 0 and 1 exchange their texts, so each has its partner at rank 2 or, tied, 3.
    paired = jhash.TrainingSet({"image": codes, "text": codes[[1, 0, 2, 3]]})
    expected = (1 / 2 + 1 / 3 + 1 + 1) / 4
    assert compute_map({"image": (), "text": ()}, paired) == pytest.approx(expected)


def test_streamed_training_matches_resident_training_and_resumes(monkeypatch, tmp_path):
    monkeypatch.setattr(streaming, "_BLOCK_VALUES", 36 * 64 * 5)  # Three blocks and a partial one.
    method = make_small_method(jhash.DCMH, epochs=3, stream="always")
    np.save(tmp_path / "image.npy", IMAGE)
    views = VIEWS | {"image": np.load(tmp_path / "image.npy", "r")}
    resident = jhash.fit(method.replace(stream="never"), KEY, VIEWS, LABELS)

    def interrupt_after_first_step(steps):
        yield steps[0]
        raise KeyboardInterrupt

    checkpoints = jhash.Checkpoints(tmp_path / "checkpoint", seconds=0)
    with pytest.raises(KeyboardInterrupt):
        jhash.fit(
            method, KEY, views, LABELS, checkpoints=checkpoints, progress=interrupt_after_first_step
        )
    streamed = jhash.fit(method, KEY, views, LABELS, checkpoints=checkpoints)
    assert checkpoints.resumed_step == 1
    np.testing.assert_allclose(streamed.objective, resident.objective, rtol=1e-4)
    for actual, expected in zip(
        *(jax.tree.leaves(m.hashers) for m in (streamed, resident)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_rows_larger_than_memory_limit_are_streamed_in_blocks(monkeypatch):
    rows = jhash.data.Rows(np.tile(IMAGE, 25), np.arange(20_000) % 120)  # 40 MB.
    monkeypatch.setattr("jhash.limits.get_memory_limit", lambda: 30e6)
    monkeypatch.setattr("jhash.training.sharding.get_device_memory_limit", lambda device: None)
    monkeypatch.setattr(streaming, "_BLOCK_VALUES", 2**18)
    monkeypatch.setattr(streaming, "_SAMPLE_VALUES", 2**18)
    method, labels = jhash.CSQ(16, hidden=8, epochs=1), LABELS[rows.indices]
    assert_learned_classes(jhash.fit(method, KEY, rows, labels), rows.source)
    tracemalloc.start()
    jhash.fit(method, KEY, rows, labels)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10e6
    rows.source[77, 3] = np.inf
    with pytest.raises(jhash.InputError, match="row 77 of the image features"):
        jhash.fit(method, KEY, rows, labels)


@pytest.mark.thorough
def test_cnn_loss_is_same_on_three_devices_with_and_without_streaming():
    program = """
import jax, numpy as np, jhash
rng = np.random.default_rng(0)
class_ids = np.arange(101) % 4
pixels = np.uint8(50 * class_ids[:, None, None] + rng.integers(0, 60, (101, 8, 8)))
network = jhash.ConvolutionalNetwork(channels=4, hidden=8)
method = jhash.OrthoHash(8, networks=(network,), epochs=1, batch=16, validation_rows=20)
expected = jhash.fit(method, jax.random.key(0), pixels, class_ids)
for stream in "never", "always":
    arguments = method.replace(stream=stream), jax.random.key(0), pixels, class_ids
    model = jhash.fit(*arguments, devices=jax.devices())
    np.testing.assert_allclose(model.objective, expected.objective, rtol=1e-3)
    projections = jhash.project(model, pixels), jhash.project(expected, pixels)
    np.testing.assert_allclose(*projections, atol=0.02)
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.mark.parametrize(
    ("kernel_size", "strides", "padding"),
    [((3, 3), 1, "SAME"), ((4, 4), 2, "SAME"), ((3, 2), (2, 3), "VALID"), ((1, 1), 2, 1)],
)
def test_intercepted_convolution_has_gradients_of_flax_convolution(
    monkeypatch, kernel_size, strides, padding
):
    monkeypatch.setattr(convolution, "_CHUNK_VALUES", 2000)
    layer, images = nn.Conv(5, kernel_size, strides, padding), RNG.normal(size=(6, 9, 10, 3))
    variables = {"params": {"kernel": RNG.normal(size=(*kernel_size, 3, 5)), "bias": np.ones(5)}}

    def compute_loss(variables, images):
        return jnp.sin(layer.apply(variables, images)).sum()

    def compute_intercepted_loss(variables, images):
        with nn.intercept_methods(convolution.intercept_convolution):
            return compute_loss(variables, images)

    assert "custom_vjp" in str(jax.make_jaxpr(compute_intercepted_loss)(variables, images))
    actual, expected = (
        jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1)))(variables, images))
        for loss in (compute_intercepted_loss, compute_loss)
    )
    for actual_part, expected_part in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_part, expected_part, atol=1e-3)


def test_crop_and_flip_draws_every_shift_and_both_orientations():
    image = np.arange(100, dtype=np.uint8).reshape(10, 10)
    images = np.broadcast_to(image, (400, 10, 10))
    actual = jax.jit(crop_and_flip, static_argnums=3)(KEY, images, 0.1, True)
    padded = np.pad(image, 1, "edge")
    crops = [padded[i : i + 10, j : j + 10] for i in range(3) for j in range(3)]
    expected = {crop[:, ::step].tobytes() for crop in crops for step in (1, -1)}
    assert {crop.tobytes() for crop in np.asarray(actual)} == expected


def test_dropout_masks_have_requested_rate_and_are_uncorrelated():
    draw_masks = jax.jit(jax.vmap(lambda key: apply_dropout(key, jnp.ones((100, 512)), 0.25)))
    first, second = np.asarray(draw_masks(jax.random.split(KEY)))
    assert np.unique(first) == pytest.approx([0, 4 / 3])
    assert first.mean() == pytest.approx(1, abs=0.01)
    for other in second, np.roll(first, 1, 0), np.roll(first, 1, 1):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02
