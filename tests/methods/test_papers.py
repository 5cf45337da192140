"""The steps of ZSH, RDMFH and ITQ, against float64 NumPy references from the same state."""

import jax
import numpy as np
import pytest
import scipy.linalg
from synthetic_data import (
    compute_worst_map,
    init_method,
    make_clusters,
    make_small_method,
    run_step,
    to_float64,
)

import jhash
from benchmarks import references

VIEWS, LABELS, VECTORS = make_clusters(multi_label=True)
KEY = jax.random.key(0)


def assert_close(actual, expected, tolerance=1e-3):
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


# With the paper's small weights, an error in these terms would be below the tolerance.
@pytest.mark.optimized
@pytest.mark.parametrize("weights", [{}, {"alpha": 0.01, "beta": 0.003, "gamma": 0.002}])
def test_zsh_steps_match_reference(weights):
    method = make_small_method(jhash.ZSH, **weights)
    problem, state = init_method(method, VIEWS, LABELS, VECTORS)
    rows = references.normalize_rows(to_float64(VIEWS["image"] - VIEWS["image"].mean(0)))
    distances = ((rows[:, None] - to_float64(problem.kernel.steps[2].anchors)) ** 2).sum(2)
    kernel = np.exp(-distances / distances.mean())
    kernel -= kernel.mean(0)
    smoothing = kernel.T @ (references.build_knn_laplacian(rows, 10) @ kernel)
    semantics = references.normalize_rows(LABELS @ references.normalize_rows(to_float64(VECTORS)))
    factor = references.factor_zsh_system(method, kernel, smoothing)
    objectives = []
    for _ in range(6):
        expected, objective = references.run_zsh_step(
            method, kernel, semantics, smoothing, factor, vars(to_float64(state))
        )
        state, actual = run_step(method, problem, state)
        assert np.mean(state.codes != expected["codes"]) < 0.003
        assert_close(state.weights, expected["weights"])
        assert_close(state.decoder, expected["decoder"])
        assert actual == pytest.approx(objective, rel=2e-3)
        objectives.append(actual)
    assert np.diff(objectives).max() <= 1e-6


def test_zsh_rotation_cannot_change_the_codes():
    method = make_small_method(jhash.ZSH)
    problem, state = init_method(method, VIEWS, LABELS, VECTORS)
    rotated = state.replace(rotation=jhash.ops.random_orthogonal(KEY, 6, 6))
    np.testing.assert_array_equal(
        run_step(method, problem, state)[0].codes, run_step(method, problem, rotated)[0].codes
    )


def test_zsh_subsampled_graph_term_is_rescaled_to_all_rows():
    def compute_graph_trace(graph_rows):
        method = make_small_method(jhash.ZSH, graph_rows=graph_rows)
        problem, _ = init_method(method, VIEWS, LABELS, VECTORS)
        return np.trace(problem.gram) - np.sum(problem.kernel.values**2)

    assert 0.7 < compute_graph_trace(60) / compute_graph_trace(120) < 3


@pytest.mark.optimized
@pytest.mark.parametrize("method_class", [jhash.ZSH, jhash.RDMFH])
def test_optimized_fit_retrieves_new_items(method_class):
    views, labels, vectors = make_clusters(240)
    train, new = ({view: rows[start::2] for view, rows in views.items()} for start in (0, 1))
    model = jhash.fit(make_small_method(method_class), KEY, train, labels[::2], vectors)
    assert compute_worst_map(model, new, labels[1::2]) > 0.9


@pytest.mark.optimized
@pytest.mark.parametrize(
    "settings",
    [{}, {"reconstruction": False, "discrete": False, "features": "rbf"}],
    ids=["full", "ablated"],
)
def test_rdmfh_steps_match_reference(settings):
    # A random start and a large mu, so that bits flip and the constraint is active.
    method = make_small_method(
        jhash.RDMFH, start="random", mu=2.0, sparsity=0.2, alpha=0.3, **settings
    )
    problem, state = init_method(method, VIEWS, LABELS)
    views = [to_float64(features.values) for features in problem.views.values()]
    factors = [(to_float64(factor), True) for factor in problem.factors.values()]
    labels = references.normalize_rows(to_float64(LABELS))

    def convert_to_reference_state(state):
        variables = {"K": state.latent, "B": state.codes, "mu": state.mu} | dict.fromkeys(
            "QEZ", (0, 0)
        )
        if method.reconstruction:
            variables["Q"] = [part.decoder for part in state.reconstructions.values()]
            variables["E"], variables["Z"] = zip(
                *(
                    part.split_residual(method.sparsity, state.mu / method.rho)
                    for part in state.reconstructions.values()
                ),
                strict=True,
            )
        return to_float64(variables)

    for _ in range(3):
        expected, objective = references.run_rdmfh_step(
            method,
            views,
            factors,
            labels,
            convert_to_reference_state(state),
            references.solve_dense_sylvester,
        )
        state, actual = run_step(method, problem, state)
        actual_state = convert_to_reference_state(state) | {"P": list(state.weights.values())}
        for name in ("K", "B", "mu"):
            assert_close(actual_state[name], expected[name])
        for name in "PEZ" if method.reconstruction else "P":
            for actual_matrix, expected_matrix in zip(
                actual_state[name], expected[name], strict=True
            ):
                assert_close(actual_matrix, expected_matrix)
        assert actual == pytest.approx(objective, rel=1e-3)
    assert jax.jit(type(method).objective)(method, problem, state) == pytest.approx(
        float(actual), rel=1e-4
    )


def test_itq_step_matches_scipy_procrustes():
    method = jhash.ITQ(bits=8)
    problem, rotation = init_method(method, VIEWS)
    embedding, rows = to_float64((problem.embedding, VIEWS["image"] - VIEWS["image"].mean(0)))
    assert scipy.linalg.subspace_angles(embedding, np.linalg.svd(rows)[0][:, :8]).max() < 1e-3
    codes = references.compute_signs(embedding @ rotation)
    expected, _ = scipy.linalg.orthogonal_procrustes(embedding, codes)
    actual, objective = run_step(method, problem, rotation)
    assert_close(actual, expected)
    assert objective == pytest.approx(np.sum((codes - embedding @ expected) ** 2), rel=1e-4)


def test_lsh_bits_differ_with_probability_angle_over_pi():
    rows = np.array([[1, 0], [np.cos(1), np.sin(1)]])
    codes = jhash.encode(jhash.fit(jhash.LSH(bits=4096), KEY, np.r_[rows, -rows]), rows)
    assert np.bitwise_count(codes[0] ^ codes[1]).sum() / 4096 == pytest.approx(1 / np.pi, abs=0.025)
