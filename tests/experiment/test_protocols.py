import dataclasses

import numpy as np
import pytest
from synthetic_data import make_clusters

import jhash
from jhash import experiment
from jhash.data import Dataset, make_split
from jhash.data.protocols import make_held_out_split
from jhash.errors import InputError
from jhash.experiment import ExperimentConfig

VIEWS, LABELS, _ = make_clusters(200)
DATA = Dataset(VIEWS, LABELS)
IMAGE_OF_ROW = np.random.default_rng(0).permutation(200) // 5 * 5


def make_captioned_data(kind):
    """Returns 40 images with 5 rows each, which share a path or only their features."""
    views = {"image": VIEWS["image"][IMAGE_OF_ROW], "text": VIEWS["text"]}
    if kind == "paths":
        return Dataset(VIEWS, LABELS[IMAGE_OF_ROW], paths=[f"{i}.jpg" for i in IMAGE_OF_ROW])
    return Dataset({"image": views["image"]} if kind == "one view" else views, LABELS[IMAGE_OF_ROW])


def test_per_class_counts_and_exclude_train_partition_the_rows():
    counts = {"queries_per_class": 5, "train_rows_per_class": 20}
    split = make_split(DATA, **counts, exclude_train=True)
    sizes = [LABELS[rows].sum(0).tolist() for rows in (split.query, split.train, split.database)]
    assert sizes == [[5] * 4, [20] * 4, [25] * 4]
    assert sorted(np.r_[split.query, split.train, split.database]) == list(range(200))
    assert len(make_split(DATA, **counts).database) == 180
    np.testing.assert_array_equal(make_split(DATA, queries_per_class=5).query, split.query)
    assert not np.array_equal(make_split(DATA, **counts, seed=1).query, split.query)


def test_per_class_sample_draws_each_multi_label_row_once():
    labels = np.ones((60, 3), bool)
    labels[10:, 2] = False  # Class 2 needs all of its rows, which also have the other labels.
    split = make_split(Dataset({"image": VIEWS["image"][:60]}, labels), queries_per_class=10)
    assert len(set(split.query)) == 30 and set(range(10)) <= set(split.query)


def test_zero_shot_per_class_counts_apply_to_unseen_and_seen_classes():
    split = make_split(DATA, unseen=[1, 2], queries_per_class=4, train_rows_per_class=7)
    assert LABELS[split.query].sum(0).tolist() == [0, 4, 4, 0]
    assert LABELS[split.train].sum(0).tolist() == [7, 0, 0, 7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"queries_per_class": 51}, "class 0 has only 50 rows"),
        ({"queries_per_class": 5, "train_rows_per_class": 46}, "has only 45 rows"),
        ({"queries": 5, "queries_per_class": 5}, "give one of them"),
        ({"train_rows_per_class": 0}, "train_rows_per_class is 0"),
        ({"exclude_train": True}, "exclude_train leaves no database"),
        ({"protocol": "transductive"}, "needs labels and unseen classes"),
    ],
)
def test_invalid_split_arguments_raise(arguments, message):
    with pytest.raises(InputError, match=message):
        make_split(DATA, **arguments)


def test_transductive_split_adds_database_rows_to_zero_shot_training():
    inductive, split = (
        make_split(DATA, protocol, unseen=[3], train_rows=60)
        for protocol in ("zero-shot", "transductive")
    )
    np.testing.assert_array_equal(split.query, inductive.query)
    np.testing.assert_array_equal(split.train, inductive.database)
    np.testing.assert_array_equal(np.setdiff1d(split.train, split.unlabelled), inductive.train)
    assert not np.isin(split.query, split.train).any()


class ClassMeans(jhash.Method):
    """Projects on the sum of each class, so its codes depend on every label that it reads."""

    labels = "optional"

    def init(self, key, data):
        view, rows = data.only_view()
        features = jhash.Features(rows).centred()
        weights = features.values.T @ (data.labels + 0.1 * rows[:, :1])
        return jhash.Model({view: features.hasher(weights)}), None


@pytest.mark.parametrize("method", [ClassMeans(bits=4), jhash.ITQ(bits=8, iterations=2)])
def test_transductive_codes_ignore_hidden_labels_and_queries(method):
    split = make_split(DATA, "transductive", unseen=[3], train_rows=60)

    def compute_projections(**changes):
        data = dataclasses.replace(DATA, **changes)
        model = experiment.train_model(method, data, split, ExperimentConfig(), 0)
        return np.asarray(jhash.project(model, VIEWS["image"]))

    hidden_rows = np.r_[split.unlabelled, split.query]
    labels, image = LABELS.copy(), VIEWS["image"].copy()
    labels[hidden_rows] = np.random.default_rng(0).permutation(labels[hidden_rows])
    image[split.query] = 7
    expected = compute_projections()
    actual = compute_projections(labels=labels, views={"image": image})
    np.testing.assert_array_equal(actual, expected)
    image[split.unlabelled] *= 2
    assert not np.allclose(compute_projections(views={"image": image}), expected)


def test_held_out_split_uses_untrained_rows_or_half_of_the_queries():
    split = make_split(DATA, train_rows=100)
    held_out = make_held_out_split(split)
    np.testing.assert_array_equal(held_out.query, split.query)
    np.testing.assert_array_equal(held_out.database, np.setdiff1d(split.database, split.train))
    split = make_split(DATA)
    held_out = make_held_out_split(split)
    assert len(held_out.query) == len(held_out.database) == 10
    np.testing.assert_array_equal(np.union1d(held_out.query, held_out.database), split.query)
    assert make_held_out_split(make_split(DATA, train_rows=100, exclude_train=True)) is None
    assert make_held_out_split(make_split(DATA, queries=1)) is None


@pytest.mark.parametrize("kind", ["paths", "two views", "one view"])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"queries": 23, "train_rows": 52},
        {"queries_per_class": 7, "train_rows_per_class": 11, "exclude_train": True},
        {"unseen": [0]},
        {"unseen": [0], "protocol": "transductive"},
    ],
)
def test_rows_of_one_image_are_never_divided(kind, arguments):
    split = make_split(make_captioned_data(kind), **arguments)
    query_images = set(IMAGE_OF_ROW[split.query])
    assert query_images.isdisjoint(IMAGE_OF_ROW[np.r_[split.train, split.database]])
    assert len(query_images) <= len(split.query) // 5 + 4
    held_out = make_held_out_split(split) or split
    database_images = set(IMAGE_OF_ROW[held_out.database])
    assert database_images.isdisjoint(IMAGE_OF_ROW[np.r_[held_out.query, split.train]])


def test_own_split_reports_rare_duplicates_and_omits_frequent_ones():
    def make_own_split(duplicate_count):
        image = VIEWS["image"].copy()
        image[100 : 100 + duplicate_count] = image[:duplicate_count]
        return make_split(Dataset({"image": image}, LABELS, query=np.arange(60)))

    rare, frequent = make_own_split(1), make_own_split(10)
    assert len(rare.train) == 140 and "1 of the queries duplicate" in rare.notes[0]
    assert frequent.database.tolist() == [*range(60, 100), *range(110, 200)]
    assert "omitted 10 of the rows" in frequent.notes[0]


def test_equal_sparse_features_are_not_duplicates():
    tags = np.eye(50)[np.arange(200) % 50]
    split = make_split(Dataset({"text": tags}, LABELS, query=np.arange(60)))
    assert (len(split.train), split.notes) == (140, ())


def test_queries_always_have_labels():
    labels = LABELS & (np.arange(200) % 2 == 0)[:, None]
    for seed in range(3):
        assert labels[make_split(Dataset(VIEWS, labels), seed=seed, queries=50).query].any(1).all()
    split = make_split(Dataset(VIEWS, labels, query=np.arange(6)))
    assert split.query.tolist() == [0, 2, 4] and "omitted 3" in split.notes[0]
    with pytest.raises(InputError, match="has a label"):
        make_split(Dataset(VIEWS, labels, query=[1, 3]))
