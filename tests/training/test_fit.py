import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.test_util import check_grads
from synthetic_data import (
    compute_worst_map,
    init_method,
    make_clusters,
    make_small_method,
    run_step,
)

import jhash
from jhash import limits
from jhash.training import input_validation, sharding

VIEWS, LABELS, VECTORS = make_clusters()
IMAGE, KEY = VIEWS["image"], jax.random.key(0)


def insert_nan(rows):
    rows = rows.copy()
    rows[17, 2] = np.nan
    return rows


@pytest.mark.parametrize(
    ("method", "data", "message"),
    [
        (jhash.RDMFH(), (IMAGE, LABELS), "RDMFH needs two views.* and got image"),
        (jhash.RDMFH(), (VIEWS,), "RDMFH learns from labels, and there are none"),
        (jhash.RDMFH(), (VIEWS, LABELS[1:]), "120 rows of text features and 119 rows of labels"),
        (jhash.RDMFH(), (VIEWS, np.ones(120, int)), "two classes or more"),
        (jhash.RDMFH(alpha=2), (VIEWS, LABELS), "alpha is 2; give a number from 0 to 1"),
        (jhash.RDMFH(features="deep"), (VIEWS, LABELS), "unknown features 'deep'"),
        (jhash.ZSH(), (IMAGE, LABELS), "word vector for each class"),
        (jhash.ZSH(), (IMAGE, LABELS, VECTORS[:3]), "3 .*4|4 .*3"),
        (jhash.ZSH(beta=-1.0), (IMAGE, LABELS), "beta is -1.0"),
        (jhash.LSH(), (insert_nan(IMAGE),), "row 17 of the image features holds NaN"),
        (jhash.LSH(), (jhash.data.Rows(insert_nan(IMAGE), np.arange(9, 120)),), "row 17 of"),
        (jhash.LSH(), (np.ones_like(IMAGE),), "rows of the image features are equal"),
        (jhash.LSH(), (IMAGE[0],), r"shape \(20,\); pass a matrix"),
        (jhash.LSH(), (IMAGE[:1],), "1 training rows"),
        (jhash.LSH(), (IMAGE.astype(str),), "pass real numbers"),
        (jhash.LSH(), (np.zeros((5, 8, 8, 3), np.uint8),), "raw images"),
        (jhash.LSH(bits=0), (IMAGE,), "bits is 0"),
        (jhash.LSH(bits=5000), (IMAGE,), "the limit is 4096"),
        (jhash.LSH, (IMAGE,), "pass an instance"),
        (jhash.ITQ(), (np.broadcast_to(IMAGE[:1, :1], (2**30, 999)),), "GB.*--train_rows"),
    ],
)
def test_fit_rejects_invalid_input_with_one_line_error(method, data, message):
    with pytest.raises(jhash.InputError, match=message) as caught:
        jhash.fit(method, KEY, *data)
    assert "\n" not in str(caught.value)


def test_encode_rejects_non_finite_row_wrong_width_and_unknown_view():
    model = jhash.fit(jhash.LSH(), KEY, IMAGE)
    for rows, view, message in [
        (insert_nan(IMAGE), None, "row 17 of the image features holds NaN"),
        (IMAGE[:, 1:], None, r"shape \(120, 19\).*items of shape \(20,\)"),
        (IMAGE, "text", "unknown view 'text'; choose from image"),
    ]:
        with pytest.raises(jhash.InputError, match=message):
            jhash.encode(model, rows, view)


def test_encode_gives_same_codes_for_every_dtype_and_container(tmp_path):
    rows = np.round(np.abs(np.tile(IMAGE, (300, 1))) * 9)
    model = jhash.fit(jhash.LSH(), KEY, rows[:120])
    expected = np.packbits(jhash.project(model, rows) > 0, axis=1)
    np.save(tmp_path / "rows.npy", rows)
    forms = [rows.astype(kind) for kind in (np.float16, float, np.uint8, np.int64, ">f4")]
    forms += [np.load(tmp_path / "rows.npy", "r"), scipy.sparse.coo_array(rows), jnp.asarray(rows)]
    for form in forms:
        np.testing.assert_array_equal(jhash.encode(model, form), expected)
    np.testing.assert_array_equal(jax.jit(jhash.encode)(model, rows), expected)
    assert jhash.encode(model, rows[:0]).shape == (0, 8)
    assert (
        jhash.fit(jhash.LSH(), KEY, scipy.sparse.csr_array(rows[:120])).compute_fingerprint()
        == model.compute_fingerprint()
    )


class ConstantMethod(jhash.Method):
    value: float = 0.0
    iterations: int = 3

    def init(self, key, data):
        return jhash.Features(data.views["image"]), jnp.zeros(())

    def step(self, problem, state):
        return state, jnp.sqrt(1 - self.value)

    def finish(self, problem, state):
        return jhash.Model({"image": problem.hasher(jnp.zeros((20, self.bits)))})


def test_fit_warns_on_collapse_and_raises_on_divergence():
    with pytest.warns(UserWarning, match=r"collapsed.*chance"):
        jhash.fit(ConstantMethod(), KEY, IMAGE)
    with pytest.raises(jhash.InputError, match=r"ConstantMethod diverged.*step 1"):
        jhash.fit(ConstantMethod(value=2), KEY, IMAGE)


@pytest.mark.parametrize("method", [jhash.RDMFH(bits=16), jhash.SDH(bits=16, features="linear")])
def test_fit_warns_if_codes_are_no_better_than_random(method):
    views, labels, _ = make_clusters(3000, classes=10)
    shuffled = np.random.default_rng(0).permutation(3000)
    unrelated = {"image": np.random.default_rng(1).normal(size=(3000, 20)), "text": views["text"]}
    with pytest.warns(UserWarning, match=r"only \d\d% of the time.*near chance"):
        jhash.fit(method, KEY, unrelated, labels[shuffled])
    with warnings.catch_warnings(action="error"):
        jhash.fit(method, KEY, views, labels)


def test_from_text_parses_and_validates_settings():
    settings = {"gamma": "1e-2", "iterations": "3", "discrete": "False", "start": "random"}
    assert jhash.RDMFH.from_text(settings) == jhash.RDMFH(
        gamma=0.01, iterations=3, discrete=False, start="random"
    )
    for invalid, message in [
        ({"gama": "1"}, "unknown RDMFH setting 'gama'"),
        ({"iterations": "1.5"}, "whole number"),
    ]:
        with pytest.raises(jhash.InputError, match=message):
            jhash.RDMFH.from_text(invalid)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [name for name, m in jhash.METHODS.items() if m.labels != "unused"]
)
def test_supervised_method_learns_1000_classes(name):
    # The views' centroids are independent, so a linear map can align them only through sample
    # correlation. For 1000 classes its maximum is about (sqrt(d1) + sqrt(d2)) / sqrt(1000): 0.25
    # at the default widths (20, 12), where no linear cross-modal method can pass, and 0.9 here.
    views, labels, vectors = make_clusters(3000, classes=1000, widths=(400, 300))
    method = jhash.METHODS[name](bits=32)
    if isinstance(method, jhash.DeepMethod):  # Fewer epochs keep the test short.
        method = method.replace(epochs=2 if method.views == 1 else 8)
    model = jhash.fit(method, KEY, views, labels, vectors)
    # Random codes score 0.0034. DLFH is the weakest method here, at 0.0188, which is over five
    # times that and so shows learning. Its bound alone is lower, at four times the random score.
    assert compute_worst_map(model, views, labels) > (4 * 0.0034 if name == "dlfh" else 0.02)


@pytest.mark.parametrize(("method", "setting"), [(jhash.ZSH, "width"), (jhash.RDMFH, "mu")])
def test_gradients_through_fit_match_finite_differences(method, setting):
    views, labels, vectors = make_clusters(24, widths=(7, 6), multi_label=True)

    def compute_projections(value, image):
        settings = make_small_method(method, bits=4, iterations=2, **{setting: value})
        model = jhash.fit(settings, KEY, {"image": image, "text": views["text"]}, labels, vectors)
        return jhash.project(model, views["image"], "image"), model.objective

    with jax.enable_x64(True):
        arguments = 0.8, views["image"].astype(float)
        check_grads(
            jax.jit(compute_projections), arguments, 1, ["rev"], eps=1e-6, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("method", [jhash.ZSH, jhash.RDMFH])
def test_objective_matches_step_and_is_differentiable(method):
    method = make_small_method(method)
    problem, state = init_method(method, VIEWS, LABELS, VECTORS)
    state, recorded = run_step(method, problem, state)
    value, gradient = jax.jit(jax.value_and_grad(method.objective, 1))(problem, state)
    assert value == pytest.approx(float(recorded), rel=1e-5)
    assert all(np.isfinite(part).all() for part in jax.tree.leaves(gradient))
    assert np.any(gradient.codes)


def test_memory_estimate_counts_temporaries(monkeypatch):
    # The rows are 0.8 GB. Aligned keeps few of them, but its init copies them.
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 10**9)
    monkeypatch.setattr(sharding, "get_device_memory_limit", lambda device: None)
    views = dict.fromkeys(VIEWS, np.broadcast_to(np.float32(1), (100_000, 1000)))
    with pytest.raises(jhash.InputError, match=r"GB.*--train_rows"):
        jhash.fit(jhash.Aligned(), KEY, views, np.arange(100_000) % 2)


@pytest.mark.parametrize("host_scan_values", [0, 2**24], ids=["device", "host"])
def test_value_checks_and_checksums_agree_on_host_and_device(monkeypatch, host_scan_values):
    data, layout = jhash.TrainingSet({"image": IMAGE}, LABELS), sharding.RowSharding(120)
    monkeypatch.setattr(input_validation, "_MAX_HOST_SCAN_VALUES", host_scan_values)
    # Checkpoints of format 1 record these values.
    checksums = jax.tree.leaves(input_validation.compute_checksums(data, layout))
    assert list(map(int, checksums)) == [1678822910, 2732009654]
    for rows, message in (insert_nan(IMAGE), "row 17 of"), (np.ones_like(IMAGE), "are equal"):
        with pytest.raises(jhash.InputError, match=message):
            jhash.fit(jhash.LSH(), KEY, rows)


def test_first_fit_compiles_only_init_step_and_finish(caplog):
    views, labels, _ = make_clusters(77)
    jax.config.update("jax_log_compiles", True)  # The context manager would miss other threads.
    try:
        jhash.fit(jhash.ITQ(bits=8, iterations=2), KEY, views, labels)
    finally:
        jax.config.update("jax_log_compiles", False)
    assert sum("Finished XLA compilation" in record.message for record in caplog.records) == 3


def test_traced_label_minus_one_means_no_label():
    ids = LABELS.argmax(1)
    ids[::7] = -1
    model = jax.jit(lambda ids: jhash.fit(LabelCounter(), KEY, IMAGE, ids, VECTORS))(ids)
    np.testing.assert_array_equal(model.diagnostics["counts"], np.bincount(ids[ids >= 0]))


class LabelCounter(jhash.Method):
    labels = "needed"

    def init(self, key, data):
        return jhash.Model({}, diagnostics={"counts": data.labels.sum(0)}), None


def test_fit_uses_single_given_device_and_shallow_method_imports_no_flax():
    program = """
import sys, jax, numpy as np, jhash
device = jax.devices()[1]
rows = np.random.default_rng(0).normal(size=(50, 8))
model = jhash.fit(jhash.METHODS["itq"](bits=8), jax.random.key(0), rows, devices=[device])
assert model.objective.devices() == model.hashers["image"][-1].weights.devices() == {device}
assert jhash.encode(model, rows).shape == (50, 1)
assert not {"flax", "optax"} & sys.modules.keys()
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
