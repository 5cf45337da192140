"""Transfer and its validation folds, on synthetic classes that training does not label."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jhash
from jhash import layers
from jhash.solvers.cross_validation import ValidationFold, build_class_folds
from jhash.training.subsampling import sample_masked_rows

KEY = jax.random.key(0)
CLASS_IDS = np.arange(600) % 10
TRAINING_IDS = np.where(CLASS_IDS < 7, CLASS_IDS, -1)[:500]
RNG = np.random.default_rng(0)
ROWS = np.float32(RNG.normal(size=(10, 40))[CLASS_IDS] + 1.5 * RNG.normal(size=(600, 40)))


@pytest.fixture(scope="module")
def transductive_model():
    return jhash.fit(jhash.Transfer(bits=16), KEY, ROWS[:500], TRAINING_IDS)


def compute_unseen_map(model):
    codes, queries = jhash.encode(model, ROWS), 500 + np.flatnonzero(CLASS_IDS[500:] >= 7)
    return jhash.mean_average_precision(
        codes[queries], codes[:500], CLASS_IDS[queries], CLASS_IDS[:500]
    )


def test_fold_scores_average_precision_without_query_or_masked_rows():
    codes = np.where(np.arange(3) < np.array([0, 1, 2, 3, 0])[:, None], 1.0, -1.0)
    relevant = np.array([[True, True, False, True, False]])
    fold = ValidationFold(np.ones(5), np.array([1.0, 1, 1, 1, 0]), np.array([0]), relevant)
    assert jax.jit(ValidationFold.score_codes)(fold, codes) == pytest.approx(5 / 6)


def test_class_folds_hold_out_each_class_once_and_query_held_out_rows():
    labels = np.eye(9, dtype=np.float32)[np.arange(20) % 5]
    folds = jax.device_get(jax.jit(build_class_folds)(KEY, labels))
    held_out = 1 - folds.training_mask
    np.testing.assert_array_equal(held_out.sum(0), 1)
    np.testing.assert_array_equal(held_out.sum(1), 4)
    expected = np.take_along_axis(held_out, folds.query_indices, 1)
    np.testing.assert_array_equal(folds.relevant.any(2), expected)


@pytest.mark.parametrize("period", [1, 3, 20])
def test_masked_sample_is_distinct_and_prefers_masked_rows(period):
    mask = np.arange(200) % period == 0
    indices = np.asarray(jax.jit(sample_masked_rows, static_argnums=2)(KEY, mask, 30))
    assert len(set(indices)) == 30
    assert mask[indices].sum() == min(30, mask.sum())
    assert indices.max() >= 180
    if period == 1:
        np.testing.assert_array_equal(indices, jhash.ops.sample_rows(KEY, 200, 30))


def test_transfer_retrieves_unseen_classes_with_high_variance_shared_noise():
    rng = np.random.default_rng(0)
    labels = np.arange(400) // 20
    rows = rng.normal(size=(20, 40))[labels] + 0.3 * rng.normal(size=(400, 40))
    rows[:, :2] += 8 * rng.normal(size=(400, 2))
    model = jhash.fit(jhash.Transfer(bits=32), KEY, rows[:300], labels[:300])
    bits, centred = np.unpackbits(jhash.encode(model, rows), axis=1), rows - rows.mean(0)
    hamming_precision, cosine_precision = (
        np.mean(labels[np.argsort(distances, axis=1)[:, :20]] == labels[300:, None])
        for distances in (
            cdist(bits[300:], bits, "hamming"),
            cdist(centred[300:], centred, "cosine"),
        )
    )
    assert model.diagnostics["shrinkage"] == 2
    assert hamming_precision > cosine_precision + 0.1


@pytest.mark.filterwarnings("ignore:Transfer ranks related")
def test_predict_labels_helps_multi_label_data_and_leaves_single_label_codes_unchanged():
    rng = np.random.default_rng(0)
    labels = rng.random((400, 4)) < 0.4
    labels = labels[labels.any(axis=1)][:300]
    rows = np.c_[labels, 2 * rng.normal(size=(300, 36))]

    def fit_codes(labels, predict_labels):
        method = jhash.Transfer(bits=16, predict_labels=predict_labels)
        return jhash.encode(jhash.fit(method, KEY, rows, labels), rows)

    enabled, disabled = (
        jhash.mean_average_precision(codes, codes, labels, labels)
        for codes in (fit_codes(labels, True), fit_codes(labels, False))
    )
    assert enabled > disabled + 0.05
    single_labels = np.eye(4, dtype=bool)[labels.argmax(1)]
    np.testing.assert_array_equal(fit_codes(single_labels, True), fit_codes(single_labels, False))


def test_unlabelled_rows_improve_retrieval_of_unseen_classes(transductive_model):
    inductive_model = jhash.fit(jhash.Transfer(bits=16, anchors=0), KEY, ROWS[:500], TRAINING_IDS)
    assert "neighbour_count" not in inductive_model.diagnostics
    assert compute_unseen_map(transductive_model) > compute_unseen_map(inductive_model) + 0.2


def test_transductive_model_encodes_each_item_alone_after_reload(transductive_model, tmp_path):
    jhash.save(tmp_path / "model", transductive_model)
    loaded = jhash.load(tmp_path / "model")
    single_codes = [jhash.encode(loaded, row[None])[0] for row in ROWS[450:]]
    np.testing.assert_array_equal(single_codes, jhash.encode(transductive_model, ROWS)[450:])


def test_neighbour_mean_matches_numpy(transductive_model):
    *preprocessing, layer = transductive_model.hashers["image"]
    inputs = np.float64(layers.apply_layers(tuple(preprocessing), ROWS[500:]))
    distances = 2 * cdist(inputs[:, :-16], layer.anchors, "cosine")
    cutoff = np.sort(distances)[:, int(layer.neighbour_count), None]
    weights = np.maximum(cutoff - distances + 1e-4, 0)
    expected = inputs[:, -16:] + weights / weights.sum(1, keepdims=True) @ layer.values
    np.testing.assert_allclose(jhash.project(transductive_model, ROWS[500:]), expected, atol=1e-4)


def test_traced_labels_give_the_same_codes_as_concrete_labels(transductive_model):
    method, all_labels = jhash.Transfer(bits=16), np.eye(7, dtype=bool)[CLASS_IDS[:500] % 7]
    traced_fit = jax.jit(lambda labels: jhash.fit(method, KEY, ROWS[:500], labels))
    for labels, expected_model in [
        (TRAINING_IDS[:, None] == np.arange(7), transductive_model),
        (all_labels, jhash.fit(method, KEY, ROWS[:500], all_labels)),
    ]:
        differences = jhash.encode(traced_fit(labels), ROWS) ^ jhash.encode(expected_model, ROWS)
        assert np.unpackbits(differences).mean() < 0.005


@pytest.mark.thorough
@pytest.mark.parametrize(
    "hyperparameters", [{"anchors": 100, "familiarity": False}, {"bits": 200, "rotation": "random"}]
)
def test_transduction_supports_subsampled_anchors_and_long_codes(hyperparameters):
    model = jhash.fit(jhash.Transfer(**hyperparameters), KEY, ROWS[:500], TRAINING_IDS)
    assert compute_unseen_map(model) > 0.6
