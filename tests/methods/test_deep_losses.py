"""Each deep loss on a case that is small enough to work out by hand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from synthetic_data import make_clusters

import jhash
from jhash.methods import bihalf, dsph, orthohash, udcmh
from jhash.solvers.class_centres import ClassCentres

KEY = jax.random.key(0)
LOG_2 = math.log(2)


def softplus(value):
    return math.log1p(math.exp(value))


def make_batch(class_ids, class_count=2, **fields):
    """The class id -1 is an unlabelled item."""
    labels = (np.array(class_ids)[:, None] == np.arange(class_count)).astype(np.float32)
    return jhash.Minibatch(np.arange(len(labels)), labels, **fields)


def evaluate_loss(method, batch, *outputs, targets=None):
    """Returns the loss, and its gradient in the first view's outputs, which must be finite."""
    outputs = dict(zip(("image", "text"), map(np.float32, outputs), strict=False))
    loss, gradient = jax.jit(jax.value_and_grad(method.compute_loss))(outputs, targets, batch)
    assert np.isfinite(gradient["image"]).all()
    return float(loss), np.asarray(gradient["image"])


def assert_loss(expected, *arguments, **options):
    assert evaluate_loss(*arguments, **options)[0] == pytest.approx(expected, abs=1e-4)


def test_dpsh_loss_compares_batch_with_memory_bank():
    method = jhash.DPSH(bits=2, quantization=0.5)
    bank = method.build_targets(KEY, jhash.TrainingSet({"image": np.ones((3, 1))}, np.eye(3, 2)))
    # The item is its own similar pair, with u . u / 2 = 1. Unwritten rows are not pairs.
    assert_loss(0.3133, method, make_batch([0]), [[1, 1]], targets=bank)
    assert_loss(LOG_2 + 0.5, method, make_batch([0]), [[0, 0]], targets=bank)
    bank = method.record_batch(bank, {"image": np.ones((1, 2))}, make_batch([1]))
    assert_loss((0.3133 + 1.3133) / 2, method, make_batch([0]), [[1, 1]], targets=bank)


def test_dsh_loss_is_half_distance_or_half_hinge():
    method = jhash.DSH(bits=2, quantization=0.1)
    assert_loss(2, method, make_batch([0, 0]), [[1, 1], [1, -1]])
    assert_loss(0, method, make_batch([0, 1]), [[1, 1], [1, -1]])
    # D = 1, the margin is 4, and one of the four outputs is 1 away from a sign.
    assert_loss(1.5 + 0.1 / 4, method, make_batch([0, 1]), [[1, 1], [1, 0]])


def test_hashnet_loss_balances_similar_and_dissimilar_pairs():
    method = jhash.HashNet(bits=2, scale=4.0, continuation_epochs=1)
    assert_loss(2 * LOG_2, method, make_batch([0, 0, 0, 1]), np.zeros((4, 2)))
    # In epoch 3 beta is 2, so h = (1/2, 1/2) and t = 1. With one class there is one term.
    outputs = np.full((4, 2), np.arctanh(0.5) / 2)
    assert_loss(0.3133, method, make_batch([0, 0, 0, 0], epoch=3), outputs)
    assert_loss(0.3133 + 1.3133, method, make_batch([0, 0, 0, 1], epoch=3), outputs)


def test_dtsh_loss_averages_triplets():
    method = jhash.DTSH(bits=2, margin=0.5)
    outputs = [[1, 1], [1, 1], [-1, -1]]
    assert_loss(0.3133, method, make_batch([0, 0, 1]), outputs)
    # Anchor 0 has its positive at -1 and its negative at 1; anchor 2 has both at -1.
    assert_loss((3.0486 + 1.3133) / 2, method, make_batch([0, 1, 0]), outputs)


def test_greedyhash_loss_has_straight_through_gradient():
    batch = make_batch([0], loss_params=np.float32([[1, -1], [1, -1]]))
    assert_loss(0.0181 + 0.1, jhash.GreedyHash(bits=2, quantization=0.1), batch, [[2, 2]])
    _, gradient = evaluate_loss(jhash.GreedyHash(bits=2, quantization=0.0), batch, [[2, 2]])
    np.testing.assert_allclose(gradient, -2 / (1 + math.exp(4)), rtol=1e-4)


CENTRES = ClassCentres(np.float32([[1, 1], [1, -1]]), np.float32([-1, -1]))


def test_csq_loss_ignores_unlabelled_items():
    outputs = np.arctanh([[0.5, -0.5], [-0.5, 0.5]])
    method = jhash.CSQ(bits=2, quantization=0.4)
    assert_loss(0.2877 + 0.4 / 4, method, make_batch([1, -1]), outputs, targets=CENTRES)


def test_multi_label_centre_is_majority_with_fixed_tie_signs():
    batch = jhash.Minibatch(np.arange(1), np.float32([[1, 1]]))
    np.testing.assert_array_equal(CENTRES.compute_item_centres(batch), [[1, -1]])


def test_dpn_loss_sums_hinges_over_bits():
    assert_loss(1.5, jhash.DPN(bits=2), make_batch([0]), [[2, -0.5]], targets=CENTRES)


def test_orthohash_loss_normalises_batch_and_subtracts_margin():
    method, centres = (
        jhash.OrthoHash(bits=4, scale=1.0, margin=0.2),
        np.float32([[1] * 4, [1, 1, -1, -1]]),
    )
    loss = method.compute_cosine_loss(3 * centres[:1], centres, make_batch([0]))
    assert loss == pytest.approx(0.1839, abs=1e-4)
    # Batch norm maps the outputs to c_0 and -c_0, whose cosines are (1, 0) and (-1, 0).
    targets, outputs = orthohash.Targets(centres, np.zeros(4)), [[9, 2, 5, 1], [7, 0, 1, -3]]
    expected = (0.1839 + softplus(2 * (-1 + 0.2))) / 2
    assert_loss(expected, method, make_batch([0, 1]), outputs, targets=targets)


def test_bihalf_signs_are_balanced_also_with_ties():
    signs = bihalf.assign_balanced_signs(np.float32([[3, 0], [1, 0], [2, 0], [4, 0]]))
    np.testing.assert_array_equal(signs.T, [[1, -1, -1, 1], [1, 1, -1, -1]])


def test_bihalf_loss_pairs_each_item_with_one_in_second_half():
    # The codes are (1, -1, -1, 1), so both pairs have cosine -1; their features have 1 and 0.
    batch = jhash.Minibatch(np.arange(4), features={"image": np.float32([[1, 0]] * 3 + [[0, 1]])})
    expected = (4 + 1) / 2 + 6 / 2 * (4 + 4 + 9 + 9) / 4
    assert_loss(expected, jhash.BiHalf(bits=1, quantization=6.0), batch, [[3], [1], [2], [4]])


def test_cibhash_loss_is_contrast_plus_divergence():
    batch, method = jhash.Minibatch(np.arange(2)), jhash.CIBHash(2, temperature=0.3, bottleneck=1.0)
    assert_loss(0.0689, method, batch, [[1, 1], [1, -1]] * 2)
    assert_loss(math.log(3), method, batch, np.ones((4, 2)))
    # One item has no negatives. Its probabilities are 3/4 and 1/4.
    outputs = math.log(3) * np.array([[1], [-1]])
    assert_loss(0.5493, method.replace(bits=1), jhash.Minibatch(np.arange(1)), outputs)


def test_dcmh_loss_over_all_rows_is_paper_objective_over_n_squared():
    method = jhash.DCMH(bits=2, quantization=2 / 3, balance=1.0)  # gamma is 1 at n = 3.
    assert_loss(4.3133, method, make_batch([0]), [[1, 1]], [[1, 1]], targets=np.ones((1, 2)))
    f, g = np.random.default_rng(0).normal(size=(2, 3, 2))
    b = np.asarray(method.update_targets(None, {"image": f, "text": g}))
    np.testing.assert_array_equal(b, np.sign(f + g))
    t, s = f @ g.T / 2, np.equal.outer([0, 1, 0], [0, 1, 0])
    expected = np.sum(np.logaddexp(0, t) - s * t) + np.sum((b - f) ** 2 + (b - g) ** 2)
    expected += np.sum(f.sum(0) ** 2 + g.sum(0) ** 2)
    assert_loss(expected / 9, method, make_batch([0, 1, 0]), f, g, targets=b)


def test_dsph_loss_has_proxy_and_pair_terms():
    method, code = jhash.DSPH(bits=4, pair_weight=0.8), np.float32([[1, 1, 1, 1]])
    proxies = np.float32([[1, 1, 1, 1], [1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]])
    assert_loss(0, method, make_batch([0], 4, loss_params=proxies), code, code)
    assert_loss(2 * (1 + 1 / 3), method, make_batch([1], 4, loss_params=proxies), code, code)
    # Two dissimilar items of two labels each, with the same code: each pair term is 1.
    batch = jhash.Minibatch(np.arange(2), np.float32([[1, 1, 0, 0], [0, 0, 1, 1]]))
    codes = np.r_[code, code]
    expected = 2 * (3 / 4 + 1 / 4) + 3 * 0.8
    assert_loss(expected, method, batch.replace(loss_params=proxies), codes, codes)


def test_dsph_threshold_matches_published_table():
    for class_count, expected in (24, [0, 0, 0]), (80, [0.25, 0.125, 0]):
        assert [dsph.compute_threshold(class_count, bits) for bits in (16, 32, 64)] == expected


def test_ucch_loss_uses_batch_keys_first_and_then_memory_bank():
    method = jhash.UCCH(bits=2, contrastive_weight=0.9, temperature=0.9, margin=0.2, shift=1.0)
    codes = np.float32([[9, 9], [9, -9]])
    for epoch, bank, contrast in [(0, -codes, 0.2846), (1, codes, 0.2846), (1, -codes, 1.3957)]:
        batch = jhash.Minibatch(np.arange(2), epoch=epoch, key=KEY)
        assert_loss(0.9 * 2 * contrast + 0.1 * 0.6539, method, batch, codes, codes, targets=bank)


def test_ucch_memory_bank_moves_towards_both_views():
    method, outputs = jhash.UCCH(bits=2, memory_momentum=0.4), np.float32([[0, 9]])
    batch, bank = jhash.Minibatch(np.arange(1), epoch=1), jnp.array([[1.0, 0], [1, 0]])
    bank = method.record_batch(bank, {"image": outputs, "text": outputs}, batch)
    np.testing.assert_allclose(bank, [np.array([2, 3]) / 13**0.5, [1, 0]], rtol=1e-5)


def test_dbrc_loss_reconstructs_both_views_from_each_input():
    # Each decoder returns the positive part of the first bit.
    layer = {"kernel": np.float32([[1], [0]]), "bias": np.zeros(1)}
    decoder = {"params": {"hidden": layer, "hash": layer | {"kernel": np.ones((1, 1))}}}
    params = {"decoders": {"image": decoder, "text": decoder}, "scales": np.float32([1, 2])}
    features = {"image": np.ones((1, 1)), "text": np.zeros((1, 1))}
    batch = jhash.Minibatch(np.arange(1), features=features, loss_params=params)
    # The first bit is 1/2 from both views and from the image, and 0 from the text.
    expected = (1 / 4 + 1 / 4 + 1) / 3 + (1 / 4 + 1 / 4 + 0) / 3 + 0.00125
    method = jhash.DBRC(bits=2, decoder_hidden=1, scale_penalty=1e-3)
    assert_loss(expected, method, batch, [[np.arctanh(0.5), 0]], [[0, 0]])


def test_udcmh_costs_and_network_loss_match_hand_values():
    method = jhash.UDCMH(bits=1, graph_weight=0.5, network_weight=0.25, ridge=2.0)
    codes = np.float32([[1], [1], [-1]])
    features = dict.fromkeys(("image", "text"), np.float32([[1], [0], [-1]]))
    neighbours = dict.fromkeys(features, np.array([[1, 2], [2, 0], [1, 0]]))
    targets = udcmh.Targets(features, neighbours, codes, np.ones(2) / 2)
    outputs = {"image": codes, "text": 0 * codes}
    costs = method.compute_view_costs(targets, dict.fromkeys(features, np.ones((1, 1))), outputs)
    # One residual of 1, a basis of 1, and three violated edges that cost 4 / 2 each.
    np.testing.assert_allclose(costs, [1 + 2 + 0.5 * 6, 1 + 2 + 0.5 * 6 + 0.25 * 3])
    assert_loss(0 + 1, method, jhash.Minibatch(np.arange(3)), *outputs.values(), targets=targets)


def test_udcmh_update_never_increases_objective():
    method, (views, _, _) = jhash.UDCMH(bits=8, graph_weight=1.0), make_clusters()
    outputs = dict(zip(views, np.random.default_rng(0).normal(size=(2, 120, 8)), strict=True))

    @jax.jit
    def compute_objectives():
        def update(targets, _):
            bases = {
                view: jhash.ops.ridge(targets.codes, rows, method.ridge)
                for view, rows in targets.features.items()
            }
            costs = method.compute_view_costs(targets, bases, outputs)
            objective = targets.view_weights**method.view_exponent @ costs
            return method.update_targets(targets, outputs), objective

        return jax.lax.scan(update, method.build_targets(KEY, jhash.TrainingSet(views)), length=6)[
            1
        ]

    objectives = np.asarray(compute_objectives())
    assert (np.diff(objectives) <= 1e-5).all() and objectives[-1] < objectives[0]


def build_centres(class_count, bits):
    build = jax.jit(jhash.build_class_centres, static_argnums=(1, 2))
    centres = np.asarray(build(KEY, class_count, bits).centres)
    assert centres.shape == (class_count, bits) and (np.abs(centres) == 1).all()
    return centres


@pytest.mark.parametrize("bits", [4, 12, 24, 48, 64])
def test_hadamard_centres_differ_in_half_or_all_bits(bits):
    assert set(pdist(build_centres(2 * bits, bits), "cityblock") / 2) == {bits / 2, bits}


# The distances are the best possible for a linear code, or one less.
@pytest.mark.parametrize(
    ("class_count", "bits", "distance"), [(100, 12, 3), (100, 16, 5), (10, 19, 8)]
)
def test_linear_code_centres_are_well_separated(class_count, bits, distance):
    assert pdist(build_centres(class_count, bits), "cityblock").min() / 2 >= distance


@pytest.mark.parametrize(("bits", "distinct_count"), [(12, 4096), (24, 40_000), (48, 40_000)])
def test_centres_of_40000_classes_are_distinct_where_bits_allow(bits, distinct_count):
    centres = build_centres(40_000, bits)
    assert len(np.unique((centres > 0) @ 2 ** np.arange(bits))) == distinct_count
    if bits == 48:
        assert np.sort((bits - centres @ centres[0]) / 2)[1] >= 11
