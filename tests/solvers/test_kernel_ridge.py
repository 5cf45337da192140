"""Kernel ridge regression, against refitting in float64 NumPy."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jhash
from jhash import layers
from jhash.solvers import kernel_ridge

RNG = np.random.default_rng(0)
ROWS, NEW_ROWS = RNG.normal(size=(2, 30, 6)).astype(np.float32)
TARGETS = np.sin(ROWS[:, :2]) + 0.3 * RNG.normal(size=(30, 2)).astype(np.float32)
KEPT = np.arange(30) % 7 > 0
ROW_MASK, ALL_PRESENT = KEPT.astype(np.float32), np.ones(30, np.float32)
TARGET_MEAN = TARGETS[KEPT].mean(0)
HYPERPARAMETERS = kernel_ridge.KernelHyperparameters(kernel_ridge.Kernel(1.0, 1.0, 0.5), 0.3)
apply_layers = jax.jit(layers.apply_layers)


def compute_gaussian_kernel(rows, anchors, width=0.5):
    mean_distance = cdist(anchors, anchors, "sqeuclidean").mean()
    return np.exp(-cdist(rows, anchors, "sqeuclidean") / (width * mean_distance))


def predict_by_ridge(cross_kernel, gram, kept, penalty):
    system = gram[np.ix_(kept, kept)] + penalty * np.eye(kept.sum())
    weights = np.linalg.solve(system, TARGETS[kept] - TARGET_MEAN)
    return cross_kernel[..., kept] @ weights + TARGET_MEAN


def refit_without_each_row(gram, penalty):
    return np.array(
        [
            predict_by_ridge(gram[row], gram, KEPT & (np.arange(30) != row), penalty)
            for row in np.flatnonzero(KEPT)
        ]
    )


@pytest.mark.parametrize("memorise", [False, True])
def test_memorise_changes_only_predictions_of_training_rows(memorise):
    regression = jax.jit(kernel_ridge.fit_kernel_ridge)(
        HYPERPARAMETERS, ROWS, TARGETS, ROW_MASK, np.arange(30), memorise, ALL_PRESENT
    )
    gram = compute_gaussian_kernel(ROWS, ROWS)

    def predict(rows):
        return predict_by_ridge(compute_gaussian_kernel(rows, ROWS), gram, KEPT, 0.3)

    actual = apply_layers(regression.predictor, NEW_ROWS)
    np.testing.assert_allclose(actual, predict(NEW_ROWS), atol=1e-3)
    expected = refit_without_each_row(gram, 0.3)
    np.testing.assert_allclose(regression.leave_one_out[KEPT], expected, atol=2e-3)
    expected = np.where(memorise & KEPT[:, None], TARGETS, predict(ROWS))
    np.testing.assert_allclose(apply_layers(regression.predictor, ROWS), expected, atol=0.01)


def test_nystrom_ridge_matches_reference_with_uneven_blocks(monkeypatch):
    monkeypatch.setattr(kernel_ridge, "_PANEL_WIDTH", 4)
    monkeypatch.setattr(jhash.ops.blocks, "_BLOCK_ROWS", 8)
    monkeypatch.setattr(jhash.ops.blocks, "_ROW_MULTIPLE", 2)
    anchors = np.arange(0, 30, 3)
    fit_ridge = jax.jit(kernel_ridge.fit_nystrom_ridge, static_argnums=6)
    regression, anchor_regression = (
        fit_ridge(HYPERPARAMETERS, ROWS, TARGETS, ROW_MASK, anchors, ALL_PRESENT, score_anchors)
        for score_anchors in (False, True)
    )
    gram = compute_gaussian_kernel(ROWS[anchors], ROWS[anchors])

    def predict(rows, omitted_row=-1, omitted_anchor=-1):
        kept, basis = KEPT & (np.arange(30) != omitted_row), np.arange(10) != omitted_anchor
        train, new = (
            (compute_gaussian_kernel(part, ROWS[anchors]) - gram.mean(0))[:, basis]
            for part in (ROWS[kept], rows)
        )
        system = train.T @ train + 0.3 * gram[np.ix_(basis, basis)]
        return new @ np.linalg.solve(system, train.T @ (TARGETS[kept] - TARGET_MEAN)) + TARGET_MEAN

    actual = apply_layers(regression.predictor, NEW_ROWS)
    np.testing.assert_allclose(actual, predict(NEW_ROWS), atol=1e-3)
    np.testing.assert_allclose(regression.leave_one_out[4:5], predict(ROWS[4:5], 4), atol=1e-3)
    expected = predict(ROWS[6:7], omitted_row=6, omitted_anchor=2)
    np.testing.assert_allclose(anchor_regression.leave_one_out[2:3], expected, atol=1e-3)


def test_missing_rows_are_replaced_by_present_rows():
    filled = kernel_ridge.fill_missing_rows(np.arange(5.0)[:, None], np.array([0, 1, 0, 0, 1]))
    np.testing.assert_array_equal(filled[:, 0], [4, 1, 1, 4, 4])


def test_selected_hyperparameters_minimise_refitted_error():
    filled = np.asarray(kernel_ridge.fill_missing_rows(ROWS, ROW_MASK), np.float64)
    errors = {}
    for power, length_power in kernel_ridge._INPUT_EXPONENTS:
        rows = np.sign(filled) * np.abs(filled) ** power
        rows -= rows.mean(0)
        rows *= np.linalg.norm(rows, axis=1, keepdims=True) ** (length_power - 1)
        for width in kernel_ridge._WIDTHS:
            gram = compute_gaussian_kernel(rows, rows, width)
            for penalty in kernel_ridge._PENALTIES:
                residuals = refit_without_each_row(gram, penalty) - TARGETS[KEPT]
                errors[power, length_power, width, penalty] = np.sum(residuals**2)
    selected = jax.jit(
        lambda: kernel_ridge.build_kernel_candidates(ROWS, ROW_MASK).select_hyperparameters(TARGETS)
    )()
    np.testing.assert_allclose(jax.tree.leaves(selected), min(errors, key=errors.get), rtol=1e-6)
