"""One step of each cross-modal baseline against its equations in float64 NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import eigh, polar, solve_sylvester
from scipy.sparse.csgraph import laplacian
from scipy.spatial.distance import cdist
from scipy.special import expit
from synthetic_data import init_method, make_clusters, make_small_method, run_step, to_float64

import jhash
from jhash.methods.cre import CRE
from jhash.methods.rmvh import RMVH
from jhash.solvers.linear import factor_tuned_gram

VIEWS, LABELS, _ = make_clusters(60, multi_label=True)
Y = LABELS.astype(float)


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def centre_columns(rows):
    return rows - rows.mean(0)


X = [centre_columns(normalize_rows(centre_columns(to_float64(rows)))) for rows in VIEWS.values()]


def solve_ridge(x, targets, penalty):
    return np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1]), x.T @ targets)


def compute_penalised_gram(x, targets):
    factor = to_float64(jax.jit(factor_tuned_gram)(x, targets))
    return factor @ factor.T


def build_neighbour_laplacian(k):
    adjacencies = [cdist(x, x).argsort().argsort() <= k for x in X]
    return laplacian(sum(1.0 * (a | a.T) for a in adjacencies))


def solve_leading_canonical_pair(cross, first, second):
    left = eigh(cross @ np.linalg.solve(second, cross.T), first)[1][:, -1]
    right = np.linalg.solve(second, cross.T @ left)
    return left, right / np.sqrt(right @ second @ right)


def assert_same_up_to_one_sign(actual, expected):
    actual, expected = np.concatenate(actual), np.concatenate(expected)
    assert_allclose(actual * np.sign(np.sum(actual * expected, axis=0)), expected, atol=2e-3)


def test_cvh_is_canonical_correlation():
    model, _ = init_method(make_small_method(jhash.CVH), VIEWS)
    expected = solve_leading_canonical_pair(
        X[0].T @ X[1], compute_penalised_gram(*X), compute_penalised_gram(*X[::-1])
    )
    assert_same_up_to_one_sign([h[-1].weights[:, 0] for h in model.hashers.values()], expected)


def test_imh_regresses_onto_the_lowest_eigenvectors():
    method = make_small_method(jhash.IMH, bits=3, beta=2.0, smoothness=0.5, neighbours=5)
    model, _ = init_method(method, VIEWS)
    cost = (
        sum(np.eye(60) - x @ solve_ridge(x, np.eye(60), 2) for x in X)
        + build_neighbour_laplacian(5) / 2
    )
    vectors = eigh(cost)[1]
    projected = [x @ solve_ridge(x, vectors[:, vectors.std(0) > 0.1][:, :3], 2) for x in X]
    assert_same_up_to_one_sign(
        [jhash.layers.apply_layers(hasher, VIEWS[view]) for view, hasher in model.hashers.items()],
        [p - np.median(p, axis=0) for p in projected],
    )


PENALTIES = {"image_weight": 0.3, "mu": 2.0, "gamma": 0.5}


def build_factorization_system(views, v):
    left, right = (2 * 2 + 0.5) * np.eye(16), 0
    for x, w in zip(views, (0.3, 0.7), strict=True):
        u = solve_ridge(v, x, 0.5 / w)
        left, right = left + w * u @ u.T, right + x @ (w * u.T + 2 * solve_ridge(x, v, 0.5 / 2))
    return left, right


def test_cmfh_step_matches_reference():
    method = make_small_method(jhash.CMFH, **PENALTIES)
    problem, v = init_method(method, VIEWS)
    left, right = build_factorization_system(X, to_float64(v))
    assert_allclose(run_step(method, problem, v)[0], right @ np.linalg.inv(left), atol=1e-4)


def test_smfh_step_solves_the_sylvester_equation():
    method = make_small_method(jhash.SMFH, smoothness=0.2, **PENALTIES)
    problem, v = init_method(method, VIEWS, LABELS)
    basis = to_float64(problem.eigenvectors)
    graph = build_neighbour_laplacian(5) + laplacian(Y @ Y.T)
    expected = solve_sylvester(0.2 * graph, *build_factorization_system(X, basis @ to_float64(v)))
    assert_allclose(basis @ to_float64(run_step(method, problem, v)[0]), expected, atol=1e-4)


def test_smfh_reports_sample_size_and_learns_codes_for_all_rows():
    model = jhash.fit(make_small_method(jhash.SMFH, sample=30), jax.random.key(0), VIEWS, LABELS)
    assert model.diagnostics["training_rows"] == 30
    assert model.codes["text"].shape == (60, 2)


def test_scratch_step_matches_reference():
    method = make_small_method(jhash.SCRATCH, alpha=3.0, **PENALTIES)
    problem, state = init_method(method, VIEWS, LABELS)
    v, kernels = to_float64((state.latent, [x.values for x in problem.kernels.features.values()]))
    b, g = np.sign(v @ to_float64(state.rotation)), solve_ridge(v, Y, 0.5 / 3)
    left, right = build_factorization_system(kernels, v)
    right += 3 * Y @ g.T + b @ polar(v.T @ b)[0].T
    expected = right @ np.linalg.inv(left + 3 * g @ g.T + np.eye(16))
    assert_allclose(run_step(method, problem, state)[0].latent, expected, atol=1e-3)


def test_scm_first_two_bits_match_reference():
    method = make_small_method(jhash.SCM, bits=2)
    problem, state = init_method(method, VIEWS, LABELS)
    cross = 2 * X[0].T @ (2 * normalize_rows(Y) @ normalize_rows(Y).T - 1) @ X[1]
    for bit in range(2):
        state, _ = run_step(method, problem, state)
        pair = solve_leading_canonical_pair(
            cross, *(compute_penalised_gram(x, normalize_rows(Y)) for x in X)
        )
        assert_same_up_to_one_sign([w[:, bit] for w in state.weights.values()], pair)
        cross -= np.outer(*(x.T @ np.sign(x @ w) for x, w in zip(X, pair, strict=True)))


@pytest.mark.parametrize("bits", [4, 16])
def test_dlfh_step_matches_reference(bits):
    method = make_small_method(jhash.DLFH, bits=bits, columns=17)
    problem, state = init_method(method, VIEWS, LABELS)
    j = np.asarray(method.sample_columns(problem, state)[0].indices)
    after = run_step(method, problem, state)[0].codes
    similar, s = Y @ Y[j].T > 0, 8 / bits
    u, v = to_float64(list(state.codes.values()))
    for codes, other, actual in (u, v, after["image"]), (v, u, after["text"]):
        for k in range(bits):
            gain = s * (similar - expit(s * codes @ other[j].T)) @ other[j, k]
            gain += 17 * s**2 / 4 * codes[:, k]
            if bits == 4:
                gain = 0
                for value in 1, -1:
                    codes[:, k] = value
                    logits = s * codes @ other[j].T
                    gain += value * np.sum(similar * logits - np.logaddexp(0, logits), axis=1)
            assert (gain * actual[:, k] > -1e-4).all()
            codes[:, k] = actual[:, k]


def test_lssh_step_matches_reference():
    method = make_small_method(jhash.LSSH, bits=4, atoms=8, lasso_iterations=500)
    problem, state = init_method(method, VIEWS)
    state, _ = run_step(method, problem, state)
    old, new, image = to_float64(
        (state, run_step(method, problem, state)[0], problem["image"].values)
    )
    u = old.topics
    latent = (4 * old.sparse @ old.mapping + X[1] @ u.T) @ np.linalg.inv(u @ u.T + 4 * np.eye(4))
    assert_allclose(new.latent, latent, atol=1e-5)
    # The lasso's optimality conditions.
    rows, atoms = np.c_[image, 0.2**0.5 * latent], np.c_[old.dictionary, 0.2**0.5 * old.mapping]
    gradient = (rows - new.sparse @ atoms) @ atoms.T
    gradient /= 0.5 * np.abs(rows @ atoms.T).max(1, keepdims=True)
    assert np.abs(gradient).max() < 1.01
    assert_allclose(gradient[new.sparse != 0], np.sign(new.sparse[new.sparse != 0]), atol=0.01)
    for codes, target, d, actual in [
        (new.sparse, image, old.dictionary, new.dictionary),
        (latent, X[1], old.topics, new.topics),
        (new.sparse, latent, old.mapping, new.mapping),
    ]:
        for k, column in enumerate(codes.T):
            d[k] += column @ (target - codes @ d) / (column @ column)
            d[k] /= max(1, np.linalg.norm(d[k]))
        assert_allclose(actual, d, atol=1e-3)


def test_rfdh_step_matches_reference():
    method = make_small_method(jhash.RFDH, bits=4)
    problem, state = init_method(method, VIEWS)
    state, _ = run_step(method, problem, state)
    b, residuals = to_float64((state.codes, state.residuals))
    w = residuals.sum(1) ** -0.5
    roots = np.sqrt((w[:, None] / w.sum()) ** 3 / (2 * residuals))[..., None]
    terms = [(d, x, solve_ridge(d * b, d * x, 1e-4)) for d, x in zip(roots, X, strict=True)]
    for k in range(4):
        gain = 0
        for value in 1, -1:
            b[:, k] = value
            gain -= value * sum(np.sum((d * (x - b @ u)) ** 2, axis=1) for d, x, u in terms)
        b[:, k] = np.sign(gain - np.median(gain))
    after, _ = run_step(method, problem, state)
    assert_array_equal(after.codes, b)
    norms = [np.linalg.norm(x - b @ u, axis=1) for _, x, u in terms]
    assert_allclose(after.residuals, norms, atol=1e-4)


def test_fsh_graphs_and_step_match_reference():
    method = make_small_method(jhash.FSH, anchors=60, fit_weight=2.0)
    problem, state = init_method(method, VIEWS)
    distances = [cdist(x, x, "sqeuclidean") for x in X]
    neighbour_weights = [(d.argsort().argsort() < 10) / 10 for d in distances]
    first, second = (
        neighbour_weights[t]
        @ np.exp(-distances[t] / distances[t].mean())
        @ neighbour_weights[1 - t].T
        for t in (0, 1)
    )
    assert_allclose(problem.graphs, [first, second], atol=1e-4)
    b, graph = to_float64(state.codes), (first + second) / 2
    anchor_codes = np.sign(graph.T @ b)
    fits = [x @ np.linalg.solve(compute_penalised_gram(x, z), x.T @ b) for x, z in (X, X[::-1])]
    b = np.sign(graph @ anchor_codes + 4 * sum(fits))
    after, _ = run_step(method, problem, state)
    assert_array_equal(after.codes, b)
    target = (b @ anchor_codes.T / 16 - second).ravel()
    graph_weight = np.linalg.lstsq((first - second).reshape(-1, 1), target)[0]
    assert_allclose(after.graph_weight, graph_weight.clip(0, 1)[0], atol=1e-3)


def test_cre_step_matches_reference():
    method = make_small_method(CRE, bits=4, image_weight=0.3, mu=0.7)
    problem, state = init_method(method, VIEWS)
    image = centre_columns(to_float64(VIEWS["image"]))
    views = [2 * image / np.sqrt(np.sum(image**2) / 60), 2 * X[1]]
    for _ in range(2):
        b = to_float64(state)
        z = 60**0.5 * polar(centre_columns(b))[0]
        projections = sum(w * x @ polar(x.T @ b)[0] for w, x in zip((0.3, 0.7), views, strict=True))
        b = np.sign(projections + 0.7 * z)
        state, objective = run_step(method, problem, state)
        assert_array_equal(state, b)
        assert_allclose(objective, 0.7 * np.sum((b - z) ** 2) - 2 * np.sum(b * projections), 1e-4)


def test_rmvh_step_matches_reference():
    # The image has more features than bits and the text fewer, which are separate code paths.
    method = make_small_method(RMVH, beta=3.0, gamma=20.0, eta=2.0, mu=2.0, sparsity=0.2)
    problem, state = init_method(method, VIEWS, LABELS)
    labels = normalize_rows(Y)
    graph = (laplacian(labels @ labels.T) + build_neighbour_laplacian(5)) / 60
    errors, multipliers, mu = [0, 0], [0, 0], 2.0
    for _ in range(2):
        old = to_float64(state)
        right = 1.5 * sum(x @ p for x, p in zip(X, old.weights.values(), strict=True))
        v = np.linalg.solve(5 * np.eye(60) + 20 * graph, right + 2 * np.sign(old.latent))
        v = centre_columns(v)
        expected = 20 * np.trace(v.T @ graph @ v) + 2 * np.sum((np.sign(v) - v) ** 2)
        state, objective = run_step(method, problem, state)
        assert_allclose(state.latent, v, atol=1e-4)
        for t, (view, x) in enumerate(zip(VIEWS, X, strict=True)):
            q, factor = old.reconstructions[view].decoder, to_float64(problem.factors[view])
            target = x - errors[t] + multipliers[t] / mu
            p = np.linalg.solve(factor @ factor.T, x.T @ (3 * v + mu * target @ q))
            p = p @ np.linalg.inv(3 * np.eye(16) + mu * q.T @ q)
            assert_allclose(state.weights[view], p, atol=1e-3)
            residual = x - x @ p @ polar(target.T @ x @ p)[0].T
            shifted = residual + multipliers[t] / mu
            errors[t] = np.sign(shifted) * np.maximum(np.abs(shifted) - 0.2 / mu, 0)
            multipliers[t] += mu * (residual - errors[t])
            expected += 1.5 * np.sum((v - x @ p) ** 2) + 0.2 * np.abs(errors[t]).sum()
        assert_allclose(objective, expected, rtol=1e-3)
        mu *= 1.5


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["cmfh", "cre", "dlfh", "lssh", "rdmfh", "scm"])
def test_codes_do_not_depend_on_alphabetical_order_of_view_names(name):
    views, labels, _ = make_clusters(rows=40)
    weights = {"rdmfh": {"alpha": 0.9}, "cmfh": {"image_weight": 0.9}, "cre": {"image_weight": 0.9}}
    method = jhash.METHODS[name](bits=8, **weights.get(name, {}))
    expected = jhash.fit(method, jax.random.key(0), views, labels)
    renamed = {"caption": views["text"], "photo": views["image"]}
    actual = jhash.fit(method, jax.random.key(0), renamed, labels)
    assert_allclose(actual.objective, expected.objective, rtol=1e-5)
    for view, old_view in ("photo", "image"), ("caption", "text"):
        codes = jhash.encode(expected, views[old_view], old_view)
        assert_array_equal(jhash.encode(actual, renamed[view], view), codes)
