import doctest
import itertools

import jax
import numpy as np
import pytest
import scipy.special

import jhash
from jhash.data import read_array, read_codes
from jhash.evaluation import full_ranking, metrics, tie_averaging

pytestmark = pytest.mark.optimized


def make_ranking(distances, relevant):
    """One query at these distances from items that are relevant or not."""
    codes = np.packbits(np.arange(8) < np.array(distances)[:, None], axis=1)
    return np.zeros((1, 1), np.uint8), codes, [[1, 0]], np.c_[relevant, 1 - np.array(relevant)]


def compute_average_precision(relevant, k, denominator="hits"):
    top = relevant[:k]
    total = (top.cumsum() / np.arange(1, len(top) + 1) * top).sum()
    divisor = {"hits": top.sum(), "capped": min(relevant.sum(), k), "relevant": relevant.sum()}
    return total / max(divisor[denominator], 1)


def compute_dcg(shared, k):
    return ((2.0 ** shared[:k] - 1) / np.log2(np.arange(len(shared[:k])) + 2)).sum()


@pytest.mark.parametrize("ties", ["expected", "index"])
@pytest.mark.parametrize(
    ("denominator", "at_4"), [("hits", 5 / 6), ("capped", 5 / 12), ("relevant", 1 / 3)]
)
def test_map_matches_hand_computed_value_for_each_denominator(ties, denominator, at_4):
    case = make_ranking(range(8), [1, 0, 1, 0, 0, 1, 1, 1])
    for k, expected in (4, at_4), (None, 113 / 168), (99, 113 / 168):
        actual = jhash.mean_average_precision(*case, k, ties, denominator=denominator)
        assert actual == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("distances", "relevant", "k", "ties", "expected"),
    [
        ([0] * 4, [1, 1, 0, 0], None, "expected", 49 / 72),
        ([0] * 4, [0, 0, 1, 1], None, "expected", 49 / 72),
        ([0] * 4, [1, 1, 0, 0], 2, "expected", 2 / 3),
        ([0] * 4, [1, 1, 0, 0], None, "index", 1),
        ([0] * 4, [0, 0, 1, 1], None, "index", 5 / 12),
        ([0, 1, 1, 1, 2], [1, 0, 1, 0, 1], None, "expected", 209 / 270),
        ([0, 1, 1, 1, 2], [1, 0, 1, 0, 1], 3, "expected", 17 / 18),
        ([0, 1, 1, 1, 2], [1, 0, 1, 0, 1], None, "index", 34 / 45),
        ([0, 1, 2], [1, 0, 1], None, "expected", 5 / 6),
    ],
)
def test_map_matches_hand_computed_value_with_ties(distances, relevant, k, ties, expected):
    actual = jhash.mean_average_precision(*make_ranking(distances, relevant), k, ties)
    assert actual == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("ties", ["expected", "index"])
def test_map_counts_query_without_hits_as_zero(ties):
    codes = np.uint8([[0], [1], [3]])
    assert jhash.mean_average_precision(
        codes[[0, 0]], codes, [0, 1], [0, 0, 1], 2, ties
    ) == pytest.approx(0.5)


def test_radius_is_inclusive_and_empty_result_scores_zero():
    query, codes, query_labels, labels = case = make_ranking([0, 1, 2, 3], [1, 0, 1, 1])
    assert jhash.radius_precision(*case) == pytest.approx((2 / 3, 2 / 3, 0))
    assert [part[2] for part in jhash.precision_recall_curve(*case)] == pytest.approx(
        [2 / 3, 2 / 3, 0]
    )
    both = jhash.radius_precision(np.r_[query, ~query], codes, query_labels * 2, labels)
    assert (both.precision, both.empty) == pytest.approx((1 / 3, 1 / 2))


def test_map_is_equal_for_all_label_formats():
    codes, ids = np.uint8([[0], [1], [3], [7], [2]]), np.array([0, 2, 1, 2, 0])
    hot = np.eye(3)[ids]
    label_formats = [ids, ids + 1, ids[:, None], hot, 2 * hot - 1, np.array(list("abc"))[ids]]
    before = [labels.copy() for labels in label_formats]
    scores = {jhash.mean_average_precision(codes[:2], codes, y[:2], y) for y in label_formats}
    assert len(scores) == 1
    assert all(map(np.array_equal, before, label_formats))


@pytest.mark.parametrize("seed", range(6))
def test_metrics_match_enumeration_of_tie_orders(seed):
    rng = np.random.default_rng(seed)
    codes, labels = rng.integers(0, 4, (7, 1), dtype=np.uint8), rng.random((7, 3)) < 0.6
    k, min_shared = int(rng.integers(1, 7)), 1 + seed % 2
    case = codes[:1], codes[1:], labels[:1], labels[1:]
    distances = np.bitwise_count(codes[0] ^ codes[1:, 0])
    shared = labels[1:] @ labels[0].astype(int)
    shared *= shared >= min_shared
    orders = [np.array(order) for order in itertools.permutations(range(6))]
    orders = [order for order in orders if (np.diff(distances[order].astype(int)) >= 0).all()]
    for ties, allowed in ("expected", orders), ("index", orders[:1]):
        graded = shared[np.array(allowed)]
        hits = (graded[:, :k] > 0).sum(1).mean()
        for denominator in ("hits", "capped", "relevant"):
            expected = np.mean(
                [compute_average_precision(row > 0, k, denominator) for row in graded]
            )
            rules = {"denominator": denominator, "min_shared": min_shared}
            assert jhash.mean_average_precision(*case, k, ties, **rules) == pytest.approx(expected)
        for metric, expected in [
            (jhash.precision_at_k, hits / k),
            (jhash.recall_at_k, hits / max(np.count_nonzero(shared), 1)),
            (
                jhash.ndcg,
                np.mean([compute_dcg(row, k) for row in graded])
                / (compute_dcg(np.sort(shared)[::-1], k) or 1),
            ),
        ]:
            assert metric(*case, k, ties, min_shared=min_shared) == pytest.approx(expected)
        partner = np.mean([3 in order[:k] for order in allowed])
        assert jhash.recall_of(*case[:2], [3], k, ties) == pytest.approx(partner)
        any_found = np.mean([np.isin([1, 3, 4], order[:k]).any() for order in allowed])
        actual = jhash.recall_of(*case[:2], [[4, 1, 3, 4]], k, ties, any_answer=True)
        assert actual == pytest.approx(any_found)


@pytest.mark.parametrize(
    ("k", "kind"), [(None, "cpu"), (50, "cpu"), (9000, "cpu"), (9000, "accelerator")]
)
def test_index_ties_match_stable_sort_on_large_database(k, kind, monkeypatch):
    if jax.default_backend() == "cpu":
        monkeypatch.setattr("jhash.runtime.devices.get_device_kind", lambda: kind)
    rng = np.random.default_rng(0)
    codes, labels = (
        rng.integers(0, 256, (20_011, 2), dtype=np.uint8),
        rng.random((20_011, 40)) < 0.1,
    )
    order = np.argsort(np.bitwise_count(codes[:9, None] ^ codes).sum(2), axis=1, kind="stable")
    relevant = np.take_along_axis(labels[:9] @ labels.T, order, axis=1)
    expected = np.mean([compute_average_precision(row, k or len(codes)) for row in relevant])
    actual = jhash.mean_average_precision(codes[:9], codes, labels[:9], labels, k, "index")
    assert actual == pytest.approx(expected, abs=1e-6)
    assert jhash.precision_at_k(codes[:9], codes, labels[:9], labels) == pytest.approx(
        relevant.mean()
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="counting is for CPUs")
def test_counting_pass_compiles_to_one_native_loop():
    words, bins = np.zeros((1, 2**15), np.uint32), np.zeros((1, 66), np.float32)
    program = full_ranking._score_by_counting.lower(
        (words[:, :1], words[:, :1], bins), (words, words), 9, 1
    )
    assert "xla_cpu_small_call" in program.compile().as_text()


@pytest.mark.parametrize("ties", ["expected", "index"])
def test_metrics_match_eager_values_under_jit_and_vmap(ties):
    rng = np.random.default_rng(0)
    codes, ids = rng.integers(0, 256, (2, 3000, 2), dtype=np.uint8), rng.integers(0, 5, 3000)

    def compute_scores(codes, ids):
        case = codes[:7], codes[7:], ids[:7], ids[7:], 500, ties
        return jhash.mean_average_precision(*case), jhash.ndcg(*case), jhash.recall_at_k(*case)

    traced = jax.jit(jax.vmap(compute_scores, in_axes=(0, None)))(codes, ids)
    np.testing.assert_allclose(
        np.transpose(traced), [compute_scores(rows, ids) for rows in codes], rtol=1e-4
    )


def test_hit_distribution_is_accurate_for_counts_above_32_bits():
    counts = np.array([[[3_000_000_000, 1_000_000_000], [7, 2**24 + 1]]])
    hits, probabilities, sums = tie_averaging.compute_hit_distribution(counts, int(counts.sum()))
    assert (hits * probabilities).sum() == 1_000_000_000 + 2**24 + 1
    first = 0.25 * (1e9 + 0.75 * scipy.special.digamma(4e9 + 1))
    second = (2**24 + 1) - 3e9 * np.log1p((2**24 + 8) / 4e9)
    assert (sums * probabilities).sum() == pytest.approx(first + second, rel=1e-6)


def test_related_labels_include_nearby_classes_and_exclude_query_class():
    hops = np.array([[0, 5, 6], [5, 0, 2], [6, 2, 0]])
    assert jhash.related_labels([0, 1], hops).tolist() == [
        [False, True, False],
        [True, False, True],
    ]


def test_float_neighbours_match_cosine_order_across_batches():
    rows = np.random.default_rng(0).normal(size=(9000, 5)).astype(np.float32)
    cosines = rows[:4] @ (rows / np.linalg.norm(rows, axis=1, keepdims=True)).T
    np.testing.assert_array_equal(
        jhash.float_neighbours(rows[:4], rows, 6), np.argsort(-cosines)[:, :6]
    )


@pytest.mark.parametrize("mean", [1e3, -3e4])
def test_float_neighbours_match_float64_for_features_with_large_mean(mean):
    rows = (np.random.default_rng(0).normal(size=(600, 32)) + mean).astype(np.float32)
    unit_rows = rows / np.linalg.norm(rows.astype(float), axis=1, keepdims=True)
    expected = np.argsort(-unit_rows[:20] @ unit_rows[20:].T, axis=1)[:, :10]
    np.testing.assert_array_equal(jhash.float_neighbours(rows[:20], rows[20:]), expected)


def test_float_neighbours_support_euclidean_distance_and_inner_product():
    rows = np.random.default_rng(0).normal(size=(300, 8)) + 5
    distances = np.linalg.norm(rows[:9, None] - rows, axis=2)
    for metric, keys in ("euclidean", distances), ("inner_product", -rows[:9] @ rows.T):
        actual = jhash.float_neighbours(rows[:9], rows, metric=metric)
        np.testing.assert_array_equal(actual, np.argsort(keys, axis=1)[:, :10])


def test_float_neighbours_give_zero_row_the_cosine_zero():
    rows = np.array([[0, 0], [1, 3], [-1, 3], [5, 0]])
    assert jhash.float_neighbours([[1.0, 0]], rows).tolist() == [[3, 1, 0, 2]]


@pytest.mark.parametrize("classes", [(-1, 0, 1, 2), (-1, 1)])
def test_label_minus_one_has_same_meaning_under_jit(classes):
    rng = np.random.default_rng(0)
    codes, labels = rng.integers(0, 256, (60, 2), np.uint8), rng.choice(classes, 60)
    arguments = codes[:20], codes[20:], labels[:20], labels[20:]
    expected = jhash.mean_average_precision(*arguments)
    assert jax.jit(jhash.mean_average_precision)(*arguments) == pytest.approx(expected, abs=1e-5)


def test_metrics_reject_invalid_arguments():
    codes = np.zeros((3, 1), np.uint8)
    with pytest.raises(jhash.InputError, match="3 database codes and 2 rows of labels"):
        jhash.mean_average_precision(codes, codes, [0, 1, 0], [0, 1])
    with pytest.raises(jhash.InputError, match="unknown tie rule 'random'"):
        jhash.mean_average_precision(codes, codes, [0, 1, 0], [0, 1, 1], ties="random")
    for answers, message in ([0, 1.5, 2], "has 1.5"), ([True] * 3, "is bool"), ([0, 1, 3], "has 3"):
        with pytest.raises(jhash.InputError, match=f"answers {message}"):
            jhash.recall_of(codes, codes, answers)
    with pytest.raises(jhash.InputError, match="row 1 of the database features"):
        jhash.float_neighbours(np.ones((1, 1)), [[1], [np.nan]])


def test_docstring_examples_pass():
    assert doctest.testmod(metrics) == (0, 2)


def test_metrics_reproduce_published_cifar10_scores(real_data):
    directory = real_data / "cifar10-codes"
    labels = [read_array(directory / f"{part}-label.txt") for part in ("test", "train")]
    codes = [
        read_codes(directory / f"binary-{part}.mat", items=len(rows), packed=False)[0]
        for part, rows in zip(("test", "train"), labels, strict=True)
    ]
    assert f"{jhash.mean_average_precision(*codes, *labels, 1000, 'index'):.8f}" == "0.89690048"
    ks, published = np.loadtxt(directory / "precision-at-k.txt").T
    actual = jhash.precision_at_k(*codes, *labels, ks.astype(int), "index")
    np.testing.assert_allclose(actual, published, atol=1e-8)
