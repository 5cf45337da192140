"""`HashTransformer` in scikit-learn's pipelines, searches and estimator checks."""

import pickle

import jax
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from synthetic_data import make_clusters

import jhash
from jhash.sklearn import HashTransformer

VIEWS, LABELS, _ = make_clusters()
ROWS, CLASSES = VIEWS["image"], LABELS.argmax(1)
FOLDS = KFold(2, shuffle=True, random_state=0)


def test_outputs_match_fit_encode_and_project():
    method = jhash.ITQ(bits=12)
    model = jhash.fit(method, jax.random.key(3), ROWS)
    projections = np.asarray(jhash.project(model, ROWS))
    expected = {
        "bits": projections > 0,
        "packed": jhash.encode(model, ROWS),
        "projection": projections,
    }
    for output, values in expected.items():
        transformer = HashTransformer(method, output=output, random_state=3).fit(ROWS)
        np.testing.assert_array_equal(
            pickle.loads(pickle.dumps(transformer)).transform(ROWS), values
        )
        assert len(transformer.get_feature_names_out()) == values.shape[1]


def test_grid_search_over_a_pipeline_selects_the_method_hyperparameter():
    pipeline = make_pipeline(
        StandardScaler(), HashTransformer("lsh"), KNeighborsClassifier(metric="hamming")
    )
    grid = {"hashtransformer__method__bits": np.array([1, 32])}
    names = np.array(["ant", "bee", "cat", "dog"])[CLASSES]
    search = GridSearchCV(pipeline, grid, cv=FOLDS, error_score="raise").fit(ROWS, names)
    assert search.best_estimator_["hashtransformer"].model_.bits == 32
    assert search.best_score_ > 0.95


@pytest.mark.parametrize("y", [None, CLASSES], ids=["recall", "map"])
def test_score_prefers_longer_codes(y):
    search = GridSearchCV(HashTransformer("lsh"), {"method__bits": [1, 32]}, cv=FOLDS).fit(ROWS, y)
    short_score, long_score = search.cv_results_["mean_test_score"]
    assert short_score < 0.65 < long_score <= 1


def test_set_params_changes_a_copy_of_the_method():
    original = HashTransformer(jhash.ITQ(bits=8))
    changed = clone(original).set_params(method__iterations=3, output="packed")
    assert (original.method, changed.method) == (jhash.ITQ(bits=8), jhash.ITQ(bits=8, iterations=3))
    assert changed.set_params(method__bits=4, method="lsh").method == jhash.LSH(bits=4)
    with pytest.raises(ValueError, match="method__iterations"):
        changed.set_params(method__iterations=3)


def test_supervised_method_takes_minus_one_as_a_class():
    method = jhash.SDH(bits=16, anchors=24)
    shifted, plain = (
        HashTransformer(method).fit_transform(ROWS, y) for y in (CLASSES - 1, CLASSES)
    )
    np.testing.assert_array_equal(shifted, plain)


def test_inverse_transform_approximates_the_rows():
    transformer = HashTransformer(jhash.Additive(bits=16)).fit(ROWS, np.linspace(0, 1, len(ROWS)))
    errors = transformer.inverse_transform(transformer.transform(ROWS)) - ROWS
    assert np.sum(errors**2) < 0.3 * np.sum((ROWS - ROWS.mean(0)) ** 2)


@pytest.mark.parametrize(
    ("transformer", "y", "message"),
    [
        (HashTransformer("cmfh"), None, "one-view"),
        (HashTransformer("unknown"), None, "method is 'unknown'"),
        (HashTransformer(output="bytes"), None, "unknown output"),
        (HashTransformer("sdh"), None, "requires y"),
        (HashTransformer("sdh"), ROWS[:, 0], "y is continuous"),
    ],
)
def test_fit_rejects_invalid_arguments(transformer, y, message):
    with pytest.raises(jhash.InputError, match=message):
        transformer.fit(ROWS, y)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
def test_passes_the_estimator_checks():
    check_estimator(HashTransformer(jhash.LSH(bits=8)))
