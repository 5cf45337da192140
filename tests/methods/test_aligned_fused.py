"""Aligned and Fused, against worked examples and synthetic classes."""

import itertools
import re

import jax
import numpy as np
import pytest
from synthetic_data import init_method, make_clusters, run_step

import jhash
from jhash.methods.aligned import compute_smooth_precision
from jhash.methods.fused import compute_rank_weights, compute_shared_transform

KEY = jax.random.key(0)


def select_rows(views, indices):
    return {view: rows[indices] for view, rows in views.items()}


def compute_pair_maps(model, views, labels):
    codes = [jhash.encode(model, views[view], view) for view in model.hashers]
    return [
        jhash.mean_average_precision(queries, database, labels, labels)
        for queries, database in itertools.product(codes, repeat=2)
    ]


def test_smooth_precision_is_positive_fraction_on_ties_and_1_or_0_when_sorted():
    positives = np.array([[1.0, 0, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0]])
    similarities = np.stack([0 * positives, 2 * positives - 1, 1 - 2 * positives])
    scores = jax.jit(compute_smooth_precision)(similarities, positives, 1 - positives)
    np.testing.assert_allclose(scores, [0.5, 1, 0], atol=1e-4)


def test_rank_weights_decrease_with_rank_and_exclude_the_row_itself():
    angles = np.array([0, 0, 0.3, 0.7, 1.5, 2.5])
    weights = jax.jit(compute_rank_weights)(np.c_[np.cos(angles), np.sin(angles)])
    np.testing.assert_allclose(weights[1], np.array([6, 0, 3, 2, 0, 0]) / 11, rtol=1e-6)
    np.testing.assert_allclose(weights[5], np.array([0, 0, 2, 3, 6, 0]) / 11, rtol=1e-6)


def test_shared_transform_scales_by_correlation_and_is_identity_at_zero_strength():
    rows = np.linalg.qr(np.random.default_rng(0).normal(size=(50, 3)))[0]
    prediction, compute_transform = rows * [0.64, 0.16, 0], jax.jit(compute_shared_transform)
    # Correlations of 0.8 and 0.4, divided by the larger; variances of 1, regularised by 0.1.
    expected = np.sqrt(np.diag([1, 0.25, 0.001]) / 1.1)
    np.testing.assert_allclose(compute_transform(rows, prediction, 0.5), expected, atol=1e-5)
    np.testing.assert_allclose(compute_transform(rows, prediction, 0.0), np.eye(3), atol=1e-5)
    exported = jax.export.export(compute_transform, platforms=["cuda"])(rows, prediction, 0.5)
    products = re.findall(r"stablehlo\.dot_general.*", exported.mlir_module())
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_aligned_encodes_training_items_to_their_learned_codes():
    views, labels, _ = make_clusters(rows=60, multi_label=True)
    views["image"] = np.random.default_rng(1).normal(size=(60, 20))
    model = jhash.fit(jhash.Aligned(bits=16, epochs=2), KEY, views, labels)
    for view, rows in views.items():
        assert np.unpackbits(jhash.encode(model, rows, view) ^ model.codes[view]).mean() < 0.01
    assert model.objective[-1] < model.objective[0]
    assert model.diagnostics["image_penalty"] > model.diagnostics["text_penalty"]


@pytest.mark.thorough
def test_aligned_updates_codebook_in_last_epoch():
    # Five batches cover 1500 anchors, which does not divide the number of batches in an epoch.
    views, labels, _ = make_clusters(rows=1500, multi_label=True, widths=(4, 4))
    method = jhash.Aligned(bits=8, epochs=6)
    problem, state = init_method(method, views, labels)
    for _ in range(method.epochs):
        previous, (state, _) = state, run_step(method, problem, state)
    assert np.abs(state.params.weights - previous.params.weights).max() > 1e-3


def test_aligned_fit_has_finite_gradient_with_unused_class():
    views, labels, _ = make_clusters(rows=40)
    labels = np.c_[labels, np.zeros(40, bool)]

    def compute_objective(rows):
        return jhash.fit(jhash.Aligned(bits=8, epochs=2), KEY, rows, labels).objective[-1]

    gradient = jax.jit(jax.grad(compute_objective))(views["image"])
    assert np.isfinite(gradient).all()
    assert np.any(gradient)


@pytest.mark.parametrize(
    "view_names", [["image"], pytest.param(["image", "text"], marks=pytest.mark.thorough)]
)
def test_aligned_embeds_many_classes_and_retrieves_new_items(view_names):
    views, labels, _ = make_clusters(rows=1200, classes=300, widths=(40, 30))
    views = {view: views[view] for view in view_names}
    # Both views depend on one centroid, so that a class without an anchor is still predictable.
    if "text" in views:
        views["text"] = views["image"][np.arange(1200) ^ 2, ::-1]
    train, new = (select_rows(views, slice(start, None, 2)) for start in (0, 1))
    model = jhash.fit(jhash.Aligned(anchors=200, epochs=2), KEY, train, labels[::2])
    assert model.hashers["image"][-1].weights.shape == (256, 64)
    assert min(compute_pair_maps(model, new, labels[1::2])) > 0.8


@pytest.mark.parametrize(
    ("method_class", "anchors"),
    [
        (jhash.Aligned, 120),
        (jhash.Fused, 120),
        pytest.param(jhash.Aligned, 40, marks=pytest.mark.thorough),
        pytest.param(jhash.Fused, 40, marks=pytest.mark.thorough),
    ],
)
def test_three_views_align_when_every_item_lacks_one(method_class, anchors):
    views, labels, _ = make_clusters(rows=240)
    views["audio"] = make_clusters(rows=240, seed=1)[0]["image"] + 100
    train, new = (select_rows(views, np.arange(start, 240, 2)) for start in (0, 1))
    for offset, rows in enumerate(train.values()):
        rows[offset::3] = np.nan
    model = jhash.fit(method_class(bits=16, anchors=anchors), KEY, train, labels[::2])
    maps = compute_pair_maps(model, new, labels[1::2])
    assert len(maps) == 9
    assert min(maps) > 0.9


@pytest.mark.parametrize("anchors", [80, 40])
def test_fused_matches_new_items_and_upweights_the_clean_view(anchors):
    views, labels, _ = make_clusters(rows=160)
    views["image"] = views["image"] + 2 * np.random.default_rng(1).normal(size=(160, 20))
    train = select_rows(views, slice(None, None, 2))
    model = jhash.fit(jhash.Fused(bits=16, anchors=anchors), KEY, train)
    image, text = (jhash.encode(model, rows[1::2], view) for view, rows in views.items())
    assert model.diagnostics["text_weight"] > 0.7
    assert jhash.mean_average_precision(image, text, labels[1::2], labels[1::2]) > 0.6
