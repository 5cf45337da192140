"""Search with float queries, and the `additive` models that it is designed for."""

import jax
import numpy as np
import pytest

import jhash
from jhash.hamming.asymmetric import compute_sign_products
from jhash.methods.additive import fit_vector_model

METRICS = ("cosine", "inner_product", "euclidean")
WIDTH, BITS = 32, 130  # The scale's seven bits span two bytes.
KEY = jax.random.key(0)


def make_vectors(count, seed, norm_deviation=0.3):
    """Returns clustered vectors with a skewed spectrum, a non-zero mean and log-normal norms."""
    centres = np.random.default_rng(0).standard_normal((20, WIDTH))
    rng = np.random.default_rng(seed)
    rows = centres[rng.integers(20, size=count)] + rng.standard_normal((count, WIDTH))
    rows = normalize_rows(rows / np.arange(1, WIDTH + 1) ** 0.3 + 0.4)
    return (3 * rows * rng.lognormal(0, norm_deviation, (count, 1))).astype(np.float32)


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def compute_scores(queries, items, metric):
    queries, items = np.asarray(queries, np.float64), np.asarray(items, np.float64)
    if metric == "euclidean":
        return np.linalg.norm(queries[:, None] - items, axis=2)
    if metric == "cosine":
        queries, items = normalize_rows(queries), normalize_rows(items)
    return queries @ items.T


def rank_items(scores, metric, k=10):
    return np.argsort(scores if metric == "euclidean" else -scores, axis=1, kind="stable")[:, :k]


def measure_recall(model, queries, items, metric="cosine", view=None):
    index = jhash.Index(jhash.encode(model, items, view), model=model)
    _, found = index.search_vectors(queries, metric=metric, view=view)
    expected = rank_items(compute_scores(queries, items, metric), metric)
    return (expected[:, :, None] == found[:, None]).any(2).mean()


TRAIN, ITEMS, QUERIES = make_vectors(1000, 1), make_vectors(2000, 2), make_vectors(50, 3)


def fit_additive(rows):
    return jhash.fit(jhash.Additive(bits=BITS, iterations=4), KEY, rows)


@pytest.fixture(scope="module")
def model():
    return fit_additive(TRAIN)


@pytest.fixture(scope="module")
def index(model):
    return jhash.Index(jhash.encode(model, ITEMS), model=model)


def test_sign_products_match_unpacked_codes():
    rng = np.random.default_rng(0)
    weights, codes = rng.standard_normal((3, 19)), rng.integers(256, size=(3, 5, 3), dtype=np.uint8)
    signs = 2.0 * np.unpackbits(codes, axis=2, count=19) - 1
    products = jax.jit(compute_sign_products)(weights, codes)
    np.testing.assert_allclose(products, np.einsum("qb,qmb->qm", weights, signs), atol=1e-5)


@pytest.mark.parametrize("metric", METRICS)
def test_additive_finds_the_true_neighbours_and_estimates_their_scores(model, index, metric):
    assert measure_recall(model, QUERIES, ITEMS, metric) > 0.8
    scores, found = index.search_vectors(QUERIES, metric=metric)
    expected = np.take_along_axis(compute_scores(QUERIES, ITEMS, metric), found, axis=1)
    assert np.mean(np.abs(scores / expected - 1)) < 0.03
    assert (np.diff(scores if metric == "euclidean" else -scores) >= 0).all()


def test_reconstruction_is_near_the_rate_distortion_bound(model, index):
    errors = np.asarray(jhash.reconstruct_vectors(model, index.codes)) - ITEMS
    # With four bits for each dimension, the bound for a Gaussian is 4^-4 of the variance.
    assert np.sum(errors**2) < 5 * 4.0**-4 * np.sum((ITEMS - ITEMS.mean(0)) ** 2)


def test_cosine_recall_holds_for_norms_outside_the_training_range(model):
    items = ITEMS * np.float32(10) ** np.random.default_rng(0).integers(-2, 3, (len(ITEMS), 1))
    assert measure_recall(model, QUERIES, items) > 0.75


def test_euclidean_recall_holds_with_a_large_offset():
    train, queries, items = (rows + np.float32(20) for rows in (TRAIN, QUERIES, ITEMS))
    assert measure_recall(fit_additive(train), queries, items, "euclidean") > 0.6


@pytest.mark.parametrize("metric", METRICS)
def test_model_without_decoder_ranks_projections_against_signs(metric):
    model = jhash.fit(jhash.LSH(bits=21), KEY, TRAIN)
    codes = jhash.encode(model, ITEMS[:200])
    scores, found = jhash.Index(codes, model=model).search_vectors(QUERIES, metric=metric)
    expected = compute_scores(jhash.project(model, QUERIES), jhash.unpack(codes, 21), metric)
    np.testing.assert_array_equal(found, rank_items(expected, metric))
    np.testing.assert_allclose(scores, np.take_along_axis(expected, found, axis=1), rtol=1e-4)


@pytest.mark.parametrize("metric", METRICS)
def test_stored_vectors_give_the_exact_ranking_with_a_full_shortlist(model, index, metric):
    stored = jhash.Index(index.codes, model=model, vectors=ITEMS)
    scores, found = stored.search_vectors(QUERIES, metric=metric, shortlist=len(ITEMS))
    expected = compute_scores(QUERIES, ITEMS.astype(np.float16), metric)
    np.testing.assert_array_equal(found, rank_items(expected, metric))
    np.testing.assert_allclose(scores, np.take_along_axis(expected, found, axis=1), rtol=1e-4)
    _, default_found = stored.search_vectors(QUERIES, metric=metric)
    assert (found[:, :, None] == default_found[:, None]).any(2).mean() > 0.95


@pytest.mark.parametrize("allowed_count", [0, 3, 70])
def test_filter_matches_an_index_of_the_allowed_items(model, index, allowed_count):
    allowed = np.arange(allowed_count) * 7
    scores, found = index.search_vectors(QUERIES, allowed_ids=allowed)
    subset = jhash.Index(index.codes[allowed], allowed, model=model)
    expected_scores, expected = subset.search_vectors(QUERIES)
    assert found.shape == (len(QUERIES), min(allowed_count, 10))
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-6)


def test_ties_go_to_the_first_item(model, index):
    copies = jhash.Index(np.repeat(index.codes[:1], 40, axis=0), model=model)
    np.testing.assert_array_equal(copies.search_vectors(QUERIES[0])[1], np.arange(10))


@pytest.mark.parametrize(
    ("queries", "options", "message"),
    [
        (QUERIES, {"metric": "l2"}, "unknown metric 'l2'"),
        (QUERIES, {"shortlist": 5}, "shortlist is 5"),
        (QUERIES[:, :5], {}, r"shape \(50, 5\)"),
        (np.r_[QUERIES[:2], np.nan * QUERIES[:1]], {}, "row 2"),
    ],
)
def test_search_vectors_rejects_invalid_arguments(index, queries, options, message):
    with pytest.raises(jhash.InputError, match=message):
        index.search_vectors(queries, **options)


@pytest.mark.parametrize("row_count", [1, 20])
def test_model_of_few_items_suits_later_items_in_both_views(row_count):
    encoders = {"image": "image spec", "text": "text spec"}
    model = fit_vector_model(TRAIN[:row_count], "image", encoders=encoders)
    assert dict(model.encoders) == encoders
    assert measure_recall(model, QUERIES, ITEMS, view="text") > 0.65


def test_model_of_few_items_far_from_the_origin_finds_each_item():
    items = 1000 + np.random.default_rng(0).standard_normal((60, WIDTH), np.float32)
    model = fit_vector_model(items, "image")
    index = jhash.Index(jhash.encode(model, items), model=model)
    _, found = index.search_vectors(items, 1, metric="euclidean")
    np.testing.assert_array_equal(found[:, 0], np.arange(60))


@pytest.mark.thorough
@pytest.mark.optimized
def test_additive_recall_on_cifar10_at_32_bytes(real_data):
    rows = np.load(real_data / "cifar10.npz")["image"].astype(np.float32)
    rows = normalize_rows(rows[np.random.default_rng(0).permutation(len(rows))[:25_000]])
    model = jhash.fit(jhash.Additive(bits=256), KEY, rows[1000:13_000])
    assert measure_recall(model, rows[:1000], rows[13_000:]) > 0.70
