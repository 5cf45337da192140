import dataclasses
import json

import numpy as np
import pytest
from synthetic_data import make_clusters

import jhash
from jhash import experiment
from jhash.data import Dataset, row_identity
from jhash.errors import InputError
from jhash.experiment import ExperimentConfig, row_matching

VIEWS, LABELS, _ = make_clusters(300)
IMAGE, LABELS, NEW_IMAGE, NEW_LABELS = (
    *(array[np.arange(300) % 3 > 0] for array in (VIEWS["image"], LABELS)),
    *(array[::3] for array in (VIEWS["image"], LABELS)),
)
DATA = Dataset({"image": IMAGE}, LABELS)
SEED = 3


def train_lsh(config=ExperimentConfig(), data=DATA):  # noqa: B008
    split = config.make_split(data, SEED)
    return experiment.train_model(jhash.LSH(bits=8), data, split, config, SEED), split


def select_split(model, data, seed=None, **config):
    return experiment.select_evaluation_split(model, data, ExperimentConfig(**config), seed)[1]


@pytest.mark.parametrize(
    "arguments", [{}, {"unseen": "1"}, {"train_rows_per_class": 20, "exclude_train": True}]
)
def test_original_data_gets_original_split(arguments):
    model, expected = train_lsh(ExperimentConfig(**arguments))
    actual = select_split(model, dataclasses.replace(DATA))
    assert experiment.describe_split(actual) == experiment.describe_split(expected)
    np.testing.assert_array_equal(actual.query, expected.query)


def test_exclude_train_omits_the_models_training_rows():
    model, split = train_lsh(ExperimentConfig(train_rows=50))
    actual = select_split(model, DATA, exclude_train=True)
    np.testing.assert_array_equal(actual.database, np.setdiff1d(split.database, split.train))


EDITS = {
    "removed": (np.arange(1, 200), lambda rows: rows),
    "reordered": (np.random.default_rng(0).permutation(200), lambda rows: rows),
    "extended": (np.arange(300)[::-1], lambda rows: rows),
    "float64": (np.arange(200)[::-1], lambda rows: rows.astype(np.float64)),
    "float16": (np.arange(200)[::-1], lambda rows: rows.astype(np.float16)),
    "normalised": (np.arange(200), lambda rows: rows / np.linalg.norm(rows, axis=1)[:, None]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_data_is_scored_on_the_models_queries_and_never_on_training_rows(edit):
    model, split = train_lsh()
    rows, transform = EDITS[edit]
    views = {"image": transform(np.r_[IMAGE, NEW_IMAGE][rows])}
    data = Dataset(views, np.r_[LABELS, NEW_LABELS][rows])
    actual = select_split(model, data)
    assert set(rows[actual.query]) <= set(split.query) and len(actual.query) >= 19
    assert set(rows[actual.train]) >= set(split.train) & set(rows)
    assert not np.isin(actual.query, actual.database).any()
    with pytest.raises(InputError, match="was trained on"):
        select_split(model, data, seed=1)
    with pytest.raises(InputError, match="was trained on"):
        select_split(model, Dataset(views, data.labels, query=np.arange(150, 190)))


def test_small_rounded_subset_is_never_scored_on_training_rows():
    model, split = train_lsh()
    rows = np.r_[split.train[:30], split.query[:5]]
    data = Dataset({"image": IMAGE[rows].astype(np.float16)}, LABELS[rows])
    assert select_split(model, data).query.tolist() == list(range(30, 35))
    with pytest.raises(InputError, match="was trained on"):
        select_split(model, data.select(np.arange(30)))
    assert not len(select_split(model, Dataset({"image": NEW_IMAGE[:30]}, NEW_LABELS[:30])).train)


def test_new_queries_are_accepted_and_learned_codes_are_dropped():
    model, split = train_lsh()
    model = model.replace(codes={"image": np.zeros((180, 1), np.uint8)})
    data = Dataset({"image": np.r_[NEW_IMAGE, IMAGE]}, np.r_[NEW_LABELS, LABELS], query=range(100))
    model, actual = experiment.select_evaluation_split(model, data, ExperimentConfig(), None)
    assert actual.query.tolist() == list(range(100)) and not model.codes
    np.testing.assert_array_equal(actual.train, split.train + 100)
    assert not len(select_split(model, Dataset({"image": NEW_IMAGE}, NEW_LABELS), seed=5).train)


def test_sparse_rows_count_as_training_rows_only_in_a_copy_of_the_data():
    tags = (np.random.default_rng(0).random((400, 40)) < 0.05).astype(np.float32)
    model, split = train_lsh(data=Dataset({"text": tags[:200]}, LABELS))
    assert not len(select_split(model, Dataset({"text": tags[200:]}, LABELS)).train)
    actual = select_split(model, Dataset({"text": tags[199::-1]}, LABELS[::-1]))
    assert set(199 - actual.query) <= set(split.query) and set(199 - actual.train) >= set(
        split.train
    )


def test_features_of_one_view_are_rejected_as_another_view():
    views = {"image": IMAGE, "text": IMAGE[:, ::-1] + 1}
    data, config = Dataset(views, LABELS), ExperimentConfig()
    model = experiment.train_model(jhash.CVH(bits=8), data, config.make_split(data, 0), config, 0)
    for wrong in {"image": views["text"]}, {"image": views["text"], "text": views["image"]}:
        with pytest.raises(InputError, match="image view holds the text features"):
            select_split(model, Dataset(wrong, LABELS))
    assert len(select_split(model, Dataset({"text": views["text"]}, LABELS)).train) == 180


def test_truncated_signature_never_misses_a_training_row(monkeypatch):
    monkeypatch.setattr(row_matching, "_MAX_FINGERPRINTS", 30)
    model, split = train_lsh()
    actual = select_split(model, Dataset({"image": IMAGE[::-1]}, LABELS[::-1]))
    assert (set(199 - actual.train), set(199 - actual.query)) == (
        set(split.train),
        set(split.query),
    )


def test_origin_without_row_signature_restores_the_split_by_row_index():
    """Models of format 1 store these fields, and their draw ignored duplicates and labels."""
    labels = LABELS & (np.arange(200) % 4 > 0)[:, None]
    data = Dataset({"image": np.repeat(IMAGE[::2], 2, axis=0)}, labels)
    model, _ = train_lsh(data=data)
    split = {"protocol": "standard", "unseen": None, "queries": None, "train_rows": None}
    origin = {"data": json.loads(model.origin)["data"], "seed": 7, "split": split}
    model = model.replace(origin=json.dumps(origin))
    actual = select_split(model, data)
    expected = np.sort(np.random.default_rng(7).choice(200, 20, replace=False))
    np.testing.assert_array_equal(actual.query, expected)
    assert "of the queries duplicate" in actual.notes[0]
    assert "no record of its training rows" in select_split(model, DATA).notes[0]


def test_stored_row_hashes_do_not_change():
    data = Dataset({"image": np.array([[1.0, -2.5, 0.0], [0.25, 3.0, -0.0]])})
    fingerprints = [15389002770948581984, 4805944791161238080]
    simhashes = [12865218315894283778, 5007316805578236349]
    assert row_identity.compute_fingerprints(data, "image").tolist() == fingerprints
    assert row_matching._compute_simhashes(data, "image", np.arange(2)).tolist() == simhashes
