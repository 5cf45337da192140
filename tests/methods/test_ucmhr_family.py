"""UCMHR, DJSRH and DGCPN against their equations in float64 NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from synthetic_data import (
    compute_worst_map,
    init_method,
    make_clusters,
    make_small_method,
    run_step,
    to_float64,
)

import jhash
from jhash import layers

VIEWS, _, _ = make_clusters(60, multi_label=True)
KEY = jax.random.key(0)


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def compute_cosines(rows, others):
    return normalize_rows(rows) @ normalize_rows(others).T


def apply_encoder(params, view, rows):
    """Returns the hidden layer and the outputs for the unstandardised `rows`."""
    hidden, head = (to_float64(params["encoders"][view]["params"][n]) for n in ("hidden", "hash"))
    rows = normalize_rows(to_float64(rows - rows.mean(0))) * rows.shape[1] ** 0.5
    rows = np.maximum(rows @ hidden["kernel"] + hidden["bias"], 0)
    return rows, rows @ head["kernel"] + head["bias"]


@pytest.mark.parametrize(
    "similarity", [pytest.param("centred", marks=pytest.mark.optimized), "shifted"]
)
def test_ucmhr_loss_gradient_and_epoch_match_reference(similarity):
    views = {view: np.maximum(rows[::4], 0) for view, rows in VIEWS.items()}
    method = make_small_method(
        jhash.UCMHRPaper, similarity=similarity, beta=0.4, gamma=0.2, weight_decay=0.1
    )
    problem, state = init_method(method, views)

    def compute_reference_loss(params):
        centred = [to_float64(rows - rows.mean(0)) for rows in views.values()]
        image, text = (compute_cosines(rows, rows) for rows in centred)
        if similarity == "shifted":
            image, text = (2 * compute_cosines(x, x) - 1 for x in to_float64(views).values())
        mean = 0.3 * image + 0.7 * text
        target = 1.5 * (0.6 * mean + 0.4 * mean @ mean.T / len(mean))
        graph = np.maximum(mean, 0) ** 2
        graph /= np.sqrt(np.outer(graph.sum(1), graph.sum(1)))
        h, g = [], []
        for view in views:
            rows, outputs = apply_encoder(params, view, views[view])
            h.append(np.tanh(2 * outputs))
            gcn = params["loss"][view]["params"]
            for name in ("first", "second"):
                rows = np.maximum(graph @ rows @ gcn[name], 0)
            g.append(np.tanh(2 * (rows @ gcn["hash"]["kernel"] + gcn["hash"]["bias"])))
        terms = [(0.3, h[0], g[0]), (0.3, h[1], g[1])]
        for u, v in h, g:
            terms += [(0.1, u, v), (0.4, u, u), (0.2, v, v)]
        return sum(
            weight * np.mean((compute_cosines(u, v) - target) ** 2) for weight, u, v in terms
        )

    evaluate = jax.jit(jax.value_and_grad(lambda p: method.objective(problem, p, np.arange(15), 3)))
    value, gradient = evaluate(state.params)
    params, gradient = to_float64((state.params, gradient))
    assert value == pytest.approx(compute_reference_loss(params), rel=1e-4)
    above, below = (
        compute_reference_loss(jax.tree.map(lambda p, g, h=h: p + h * g, params, gradient))
        for h in (1e-6, -1e-6)
    )
    squared_norm = sum(np.sum(part**2) for part in jax.tree.leaves(gradient))
    assert (above - below) / 2e-6 == pytest.approx(squared_norm, rel=1e-3)

    # Every batch holds all 15 rows, so an epoch is 16 full-batch momentum steps.
    velocity = jax.tree.map(np.zeros_like, params)
    for _ in range(16):
        gradient = evaluate(jax.tree.map(np.float32, params))[1]
        velocity = jax.tree.map(
            lambda v, g, p: 0.8 * v + np.asarray(g) + 0.1 * p, velocity, gradient, params
        )
        params = jax.tree.map(lambda p, v: p - method.learning_rate * v, params, velocity)
    after, _ = run_step(method, problem, state.replace(epoch=state.epoch + 3))
    for actual, expected in zip(*map(jax.tree.leaves, (after.params, params)), strict=True):
        assert np.linalg.norm(actual - expected) <= 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("stream", ["never", pytest.param("always", marks=pytest.mark.thorough)])
def test_ucmhr_fine_tunes_resnet_and_saved_model_encodes_new_images(monkeypatch, tmp_path, stream):
    rng = np.random.default_rng(0)
    stem = {"conv1_kernel": rng.normal(size=(3, 3, 3, 8)) / 5, "conv1_bias": np.zeros(8)}
    stem = jax.tree.map(np.float32, stem)
    monkeypatch.setattr("jhash.networks.resnet.load_resnet", lambda name: stem)
    views, labels, _ = make_clusters(80)
    colours = labels @ rng.integers(0, 200, (4, 3))
    views["image"] = np.uint8(colours[:, None, None] + rng.integers(0, 50, (80, 8, 8, 3)))
    method = make_small_method(jhash.UCMHR, epochs=4, stream=stream)
    jhash.save(tmp_path / "model", jhash.fit(method, KEY, {v: x[::2] for v, x in views.items()}))
    model = jhash.load(tmp_path / "model")
    resnet = model.hashers["image"][0]
    assert isinstance(resnet, layers.ResNet)
    assert np.abs(resnet.weights["conv1_kernel"] - stem["conv1_kernel"]).max() > 1e-5
    held_out = {view: rows[1::2] for view, rows in views.items()}
    assert compute_worst_map(model, held_out, labels[1::2]) > 0.7


def test_djsrh_loss_matches_reference():
    method = make_small_method(jhash.DJSRH, image_weight=0.3, second_order=0.4, scale=1.5)
    views = {view: np.maximum(rows, 0) for view, rows in VIEWS.items()}
    problem, state = init_method(method, views)
    a, b = (2 * compute_cosines(rows, rows) - 1 for rows in to_float64(views).values())
    mean = 0.3 * a + 0.7 * b
    s = 1.5 * (0.6 * mean + 0.4 * mean @ mean.T / 60)
    i, t = (normalize_rows(np.tanh(2 * apply_encoder(state.params, v, views[v])[1])) for v in views)
    expected = np.mean((i @ t.T - s) ** 2 + 0.1 * (i @ i.T - s) ** 2 + 0.1 * (t @ t.T - s) ** 2)
    actual = jax.jit(method.objective)(problem, state.params, np.arange(60), 3)
    assert_allclose(actual, expected, rtol=1e-4)


def test_dgcpn_loss_with_signed_text_codes_matches_reference():
    method = make_small_method(jhash.DGCPN, image_weight=0.7, neighbours=10)
    problem, state = init_method(method, VIEWS)
    a, b = (normalize_rows(rows - rows.mean(0)) for rows in to_float64(VIEWS).values())
    c, others = (1 + 0.7 * a @ a.T + 0.3 * b @ b.T) / 2, 1 - np.eye(60)
    n = c * ((-c * others).argsort().argsort() < 10)
    n /= n.sum(1, keepdims=True)
    s = 2 * (0.7 * c + 0.3 * 20 * n @ n.T) - 1
    outputs = {view: apply_encoder(state.params, view, VIEWS[view])[1] for view in VIEWS}
    i, t = normalize_rows(np.tanh(outputs["image"])), normalize_rows(np.sign(outputs["text"]))
    ii, it, tt = i @ i.T, i @ t.T, t @ t.T
    errors = sum(x**2 for x in (ii - s, it - s, tt - s, ii - it, ii - tt, it - tt, it - it.T))
    expected = np.mean((np.diag(it) - 1.5) ** 2) + np.mean(others * errors)
    batch = jhash.Minibatch(np.arange(60), features=problem.rows.features, update_index=1)
    assert_allclose(jax.jit(method.compute_loss)(outputs, problem.targets, batch), expected, 1e-4)
