import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
from jax.test_util import check_grads

from benchmarks import inputs, references
from jhash import ops
from jhash.ops.graphs import approximate_knn_graph


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def build_label_graph(row_count, multi_label):
    """Returns unit-norm labels with an empty class and an unlabelled row, and their Laplacian."""
    labels = np.eye(4)[np.arange(row_count) % 3]
    labels[::4, 1] += multi_label
    labels[1] = 0
    labels = references.normalize_rows(labels)
    graph = labels @ labels.T
    return labels, np.diag(graph.sum(1)) - graph


def assert_derivatives(function, *arguments):
    """Checks forward and reverse mode against finite differences, in float64."""
    with jax.enable_x64(True):
        check_grads(jax.jit(function), arguments, order=1, eps=1e-6, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("multi_label", [False, True])
def test_both_sylvester_solvers_match_scipy(multi_label):
    labels, laplacian = build_label_graph(30, multi_label)
    right, constant = sample_normal(5, 9) @ sample_normal(5, 9).T, sample_normal(30, 5)
    expected = scipy.linalg.solve_sylvester(2 * laplacian, right, constant)
    np.testing.assert_allclose(
        jax.jit(ops.solve_sylvester)(2 * laplacian, right, constant), expected, atol=1e-5
    )
    np.testing.assert_allclose(
        jax.jit(ops.solve_label_sylvester)(labels, 2, right, constant), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("weight", "error"), [(100 / 186_000, 1e-5), (100, 1e-2)], ids=["scaled", "unscaled"]
)
def test_label_sylvester_is_accurate_in_float32_at_186000_rows(weight, error):
    labels = references.normalize_rows(inputs.load_nuswide_labels(186_000)[0].astype(float))
    right, constant = (
        np.diag([10.0, 12, 30]),
        labels @ sample_normal(21, 3) + sample_normal(186_000, 3),
    )
    expected = references.solve_woodbury_sylvester(labels, weight, right, constant)
    actual = jax.jit(ops.solve_label_sylvester)(labels, float(weight), right, constant)
    assert np.linalg.norm(actual - expected) < error * np.linalg.norm(expected)


def test_sylvester_derivatives_at_repeated_eigenvalues():
    labels, laplacian = build_label_graph(9, multi_label=True)
    assert_derivatives(ops.solve_sylvester, laplacian, 2 * np.eye(3), sample_normal(9, 3))
    assert_derivatives(
        lambda scales, *rest: ops.solve_label_sylvester(labels * scales, *rest),
        np.ones(labels.shape),
        0.7,
        2 * np.eye(3),
        sample_normal(9, 3),
    )


def test_ridge_and_its_derivatives_at_repeated_eigenvalues():
    features, targets = sample_normal(20, 4), sample_normal(20, 2)
    expected = np.linalg.lstsq(np.r_[features, 2 * np.eye(4)], np.r_[targets, np.zeros((4, 2))])[0]
    np.testing.assert_allclose(jax.jit(ops.ridge)(features, targets, 4.0), expected, atol=1e-5)
    assert_derivatives(ops.ridge, np.linalg.qr(features)[0], targets, 0.3)


def test_ridge_on_singular_features_is_finite_and_still_fits():
    features = np.repeat(sample_normal(500, 3), 20, axis=1)
    weights = jax.jit(ops.ridge)(features, features[:, :1], 0.0)
    np.testing.assert_allclose(features @ weights, features[:, :1], atol=1e-3)


def test_ridge_factor_is_finite_for_slightly_indefinite_gram():
    gram = np.ones((4, 4)) - 1e-4 * np.eye(4)
    factor = jax.jit(ops.ridge_factor)(gram, 1e-9)
    np.testing.assert_allclose(factor @ factor.T, gram, atol=1e-2)


def test_ridge_from_codes_is_accurate_where_few_codes_are_distinct():
    classes = np.arange(10_000) % 9
    codes, targets = np.sign(sample_normal(9, 64))[classes], sample_normal(9, 5)[classes]
    expected = np.linalg.solve(codes.T @ codes + 0.01 * np.eye(64), codes.T @ targets)
    np.testing.assert_allclose(
        jax.jit(ops.ridge_from_codes)(codes, targets, 0.01), expected, atol=1e-4
    )


@pytest.mark.parametrize("noise", [0.1, 3.0])
def test_leave_one_out_matches_refitting(noise):
    features = sample_normal(25, 8) - sample_normal(25, 8).mean(0)
    targets = features @ sample_normal(8, 2) + noise * sample_normal(25, 2)

    def compute_error(penalty):
        total = 0
        for row in range(25):
            x, y = np.delete(features, row, 0), np.delete(targets, row, 0)
            centred = x - x.mean(0)
            weights = np.linalg.solve(centred.T @ centred + penalty * np.eye(8), centred.T @ y)
            total += np.sum(((features[row] - x.mean(0)) @ weights + y.mean(0) - targets[row]) ** 2)
        return total

    expected = min(np.sum(features**2) / 8 * 10 ** np.arange(-3, 2.1, 0.5), key=compute_error)
    actual = jax.jit(ops.leave_one_out_penalty)(features, targets, features.T @ features)
    assert actual == pytest.approx(expected, rel=1e-4)


def test_procrustes_recovers_known_rotation():
    rotation = np.linalg.qr(sample_normal(5, 5))[0]
    np.testing.assert_allclose(
        jax.jit(ops.procrustes)(sample_normal(20, 5), sample_normal(20, 5) @ rotation),
        rotation,
        atol=1e-5,
    )


@pytest.mark.parametrize("matrix", [2 * np.eye(3), np.eye(5, 3), np.eye(3, 5), sample_normal(5, 3)])
def test_polar_derivatives_also_at_repeated_singular_values(matrix):
    assert_derivatives(ops.polar, matrix)


def test_procrustes_derivative_on_the_range_of_a_rank_deficient_input():
    def align_factors(left, right):
        return ops.procrustes(left, right) @ right.T

    assert_derivatives(align_factors, sample_normal(2, 5), sample_normal(2, 4))


def test_rbf_width_is_the_mean_squared_distance_to_distinct_anchors():
    rows = sample_normal(50, 3) + 2
    anchors, width = jax.jit(ops.rbf_anchors, static_argnums=2)(jax.random.key(0), rows, 49)
    distances = scipy.spatial.distance.cdist(rows, anchors, "sqeuclidean")
    assert len(set(distances.argmin(0))) == 49
    assert width == pytest.approx(distances.mean(), rel=1e-5)
    np.testing.assert_allclose(
        jax.jit(ops.rbf_features)(rows, anchors, width), np.exp(-distances / width), atol=1e-5
    )


def test_knn_graph_matches_reference_across_blocks():
    rows, x = references.normalize_rows(sample_normal(2101, 8)), sample_normal(2101, 2)
    laplacian = references.build_knn_laplacian(rows, 3)

    @jax.jit
    def compute_graph_terms(rows, x):
        graph = ops.knn_graph(rows, 3)
        return graph.dense(), graph.laplacian_form(x)

    dense, form = compute_graph_terms(rows, x)
    np.testing.assert_allclose(np.diag(dense.sum(1)) - dense, laplacian.toarray(), atol=1e-5)
    np.testing.assert_allclose(form, x.T @ (laplacian @ x), rtol=1e-3)


@pytest.mark.optimized
def test_approximate_knn_graph_recalls_exact_neighbours_with_exact_weights():
    rows = references.normalize_rows(sample_normal(1601, 130) * 0.97 ** np.arange(130))
    graph = jax.jit(approximate_knn_graph, static_argnums=2)(jax.random.key(0), rows, 3)
    distances = scipy.spatial.distance.cdist(rows, rows, "sqeuclidean")
    ranks = np.take_along_axis(distances.argsort().argsort(), np.asarray(graph.neighbours), 1)
    assert ranks.min() == 1
    assert np.mean(ranks <= 3) > 0.95
    affinity = np.asarray(graph.dense())
    np.testing.assert_allclose(affinity[affinity > 0], np.exp(-distances / 2)[affinity > 0], 1e-4)


def test_neighbour_weights_are_triangular_and_uniform_on_ties():
    weights = ops.compute_neighbour_weights(jnp.array([[0.0, 2, 3, 7], [1, 1, 1, 1]]), 2)
    np.testing.assert_allclose(weights, [[0.75, 0.25, 0, 0], [0.25] * 4], atol=1e-4)


def test_knn_graph_has_no_self_edges_among_duplicates():
    graph = jax.jit(ops.knn_graph, static_argnums=1)(np.ones((6, 2)), 2)
    assert not (graph.neighbours == np.arange(6)[:, None]).any()


def test_dcc_converges_to_local_minimum():
    decoder, pull = sample_normal(5, 3), sample_normal(4, 5)
    codes = np.array(ops.dcc(jnp.ones((4, 5)), decoder, pull, sweeps=10))

    def compute_objective(codes):
        return np.sum((codes @ decoder) ** 2) - 2 * np.sum(codes * pull)

    for index in itertools.product(range(4), range(5)):
        flipped = codes.copy()
        flipped[index] *= -1
        assert compute_objective(flipped) > compute_objective(codes)


def test_similarity_fusion_and_graph_convolution_match_worked_examples():
    mean, fused = ops.fuse_similarities(jnp.eye(2), jnp.ones((2, 2)), 0.5, 0.4)
    np.testing.assert_allclose(mean, [[1, 0.5], [0.5, 1]])
    np.testing.assert_allclose(fused, [[0.85, 0.5], [0.5, 0.85]], rtol=1e-6)
    adjacency = jnp.array([[1.0, 3, 0], [3, 6, 0], [0, 0, 0]])
    actual = ops.graph_convolution(adjacency, jnp.array([[4.0], [6], [5]]), jnp.array([[1.0, -1]]))
    np.testing.assert_allclose(actual, [[4, 0], [6, 0], [0, 0]], rtol=1e-6)


def test_straight_through_sign_has_identity_derivative():
    values, tangents = jax.jvp(
        ops.straight_through_sign, (jnp.array([-3.0, 0, 2]),), (jnp.ones(3),)
    )
    assert (values.tolist(), tangents.tolist()) == ([-1, -1, 1], [1, 1, 1])
    assert jnp.isnan(ops.sign(jnp.nan))


def test_ranking_loss_tends_to_one_minus_average_precision():
    items = np.where(np.arange(8) < np.arange(8)[:, None], -9.0, 9.0)
    relevant = np.array([[1, 0, 1, 0, 0, 1, 1, 1], [0] * 8], bool)
    loss = jax.jit(jax.value_and_grad(ops.ranking_loss))
    assert loss(items[[0, 0]], items, relevant, 0.01)[0] == pytest.approx(
        1 - 113 / 168 / 2, abs=1e-4
    )
    assert_derivatives(
        lambda a, b: ops.ranking_loss(a, b, relevant), sample_normal(2, 8), sample_normal(8, 8)
    )
