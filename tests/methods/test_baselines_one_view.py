"""One step of each one-view baseline, and of DCH, against its equations in float64 NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import eigh
from scipy.spatial.distance import cdist
from scipy.special import expit
from synthetic_data import (
    compute_worst_map,
    init_method,
    make_clusters,
    make_small_method,
    run_step,
    to_float64,
)

import jhash

VIEWS, LABELS, _ = make_clusters(60, multi_label=True)
SIMILAR = LABELS.astype(int) @ LABELS.T > 0


@pytest.mark.parametrize("method_class", [jhash.SDH, jhash.DCH])
def test_sdh_and_dch_step_matches_reference(method_class):
    method = make_small_method(method_class, bits=8, nu=0.02, hash_penalty=0.5)
    problem, codes = init_method(method, VIEWS, LABELS)
    after, _ = run_step(method, problem, codes)
    b, y = to_float64(codes), LABELS - LABELS.mean(0)
    w = np.linalg.solve(b.T @ b + np.eye(8), b.T @ y)
    linear_term = y @ w.T
    for x in to_float64([x.values for x in problem.views.values()]):
        linear_term += 0.02 * x @ np.linalg.solve(x.T @ x + 0.5 * np.eye(x.shape[1]), x.T @ b)
    for k in range(8):
        b[:, k] = 0
        b[:, k] = np.sign(linear_term[:, k] - b @ w @ w[k])
    assert_array_equal(after, b)


def test_ksh_second_bit_matches_reference():
    method = make_small_method(jhash.KSH, bits=4, refinements=10, anchors=8)
    problem, state = init_method(method, VIEWS, LABELS)
    state, _ = run_step(method, problem, state)
    after, _ = run_step(method, problem, state)
    kernel = to_float64(jhash.layers.apply_layers(problem.kernel, VIEWS["image"]))
    first = np.sign(kernel @ to_float64(state.weights[:, 0]))
    t = 4 * (2 * SIMILAR - 1) - np.outer(first, first)
    gram = kernel.T @ kernel + 1e-4 * np.eye(8)
    a = spectral = eigh(kernel.T @ t @ kernel, gram)[1][:, -1]
    velocity = 0
    for _ in range(10):
        y = np.tanh(60**0.5 * kernel @ (a + 0.9 * velocity) / 2)
        gradient = kernel.T @ (t @ y * (1 - y**2))
        natural_gradient = np.linalg.solve(gram, gradient)
        velocity = 0.9 * velocity + 0.05 * natural_gradient / np.sqrt(gradient @ natural_gradient)
        a = a + velocity
    best = max(spectral, a, key=lambda a: np.sign(kernel @ a) @ t @ np.sign(kernel @ a))
    assert_allclose(np.abs(kernel @ after.weights[:, 1]), np.abs(kernel @ best), atol=2e-3)
    second = np.sign(kernel @ best)
    assert_allclose(after.residual, t - np.outer(second, second))


def test_lfh_step_matches_reference():
    method = make_small_method(jhash.LFH, columns=16)
    problem, state = init_method(method, VIEWS, LABELS)
    j = np.asarray(method.sample_columns(problem, state)[0].indices)
    u, b = to_float64(state.codes["image"]), 30 / 16
    gradient = (SIMILAR[:, j] - expit(u @ u[j].T / 2)) @ u[j] / 2 - u / b
    expected = u + gradient @ np.linalg.inv(u[j].T @ u[j] / 8 + np.eye(16) / b)
    expected -= expected.mean(0)
    assert_allclose(run_step(method, problem, state)[0].codes["image"], expected, atol=1e-4)


def test_lfh_learns_when_similar_pairs_are_rare():
    views, labels, _ = make_clusters(600, classes=100)
    assert (
        compute_worst_map(
            jhash.fit(jhash.LFH(bits=16), jax.random.key(0), views, labels), views, labels
        )
        > 0.3
    )


def test_cosdish_step_leaves_each_bit_at_a_local_minimum():
    method = make_small_method(jhash.COSDISH, bits=6, columns=20, alternations=1)
    problem, state = init_method(method, VIEWS, LABELS)
    o = np.asarray(method.sample_columns(problem, state)[0].indices)
    g = np.setdiff1d(np.arange(60), o)
    s = np.where(SIMILAR, 1, -SIMILAR[:, o].sum() / (~SIMILAR[:, o]).sum())
    old, new = to_float64([x.codes["image"] for x in (state, run_step(method, problem, state)[0])])
    for k in range(6):
        q = -2 * (6 * s[o][:, o] - new[o, :k] @ new[o, :k].T)
        p = -2 * (6 * s[g][:, o] - old[g, :k] @ new[o, :k].T).T @ old[g, k]
        flips = new[o, k] * (1 - 2 * np.eye(20))
        assert min(b @ q @ b + p @ b for b in flips) > new[o, k] @ (q @ new[o, k] + p) - 0.05
    scores = s[g][:, o] @ new[o]
    assert (new[g] * scores > -1e-4).all()


def test_imh_manifold_step_follows_kl_gradient_and_weights_five_centroids():
    method = make_small_method(jhash.IMHManifold, bits=3)
    problem, state = init_method(method, VIEWS)
    state = state.replace(embedding=1e4 * state.embedding)
    after, objective = run_step(method, problem, state)
    y, p, off_diagonal = (
        to_float64(state.embedding),
        to_float64(problem.affinity),
        ~np.eye(24, dtype=bool),
    )
    w = off_diagonal / (1 + cdist(y, y, "sqeuclidean"))
    q = w / w.sum()
    gradient = 4 * np.sum(((p - q) * w)[..., None] * (y[:, None] - y), axis=1)
    assert_allclose(after.embedding, y - 24 / 4 * gradient, atol=1e-4)
    assert_allclose(objective, np.sum(p[p > 0] * np.log(p[p > 0] / q[p > 0])), rtol=1e-3)
    *preprocessing, nearest = problem.weighting
    rows = jhash.layers.apply_layers(tuple(preprocessing), VIEWS["image"])
    distances = cdist(rows, nearest.anchors, "sqeuclidean")
    weights = np.exp(-distances / float(nearest.width)) * (distances.argsort().argsort() < 5)
    assert_allclose(nearest(rows), weights / weights.sum(1, keepdims=True), atol=1e-4)
