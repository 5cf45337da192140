import numpy as np
import pytest

from jhash.data import Dataset, Rows, load_dataset, make_split, most_frequent_concepts
from jhash.errors import InputError


def make_dataset(count, **fields):
    return Dataset({"image": np.arange(count, dtype=np.float32)[:, None]}, **fields)


@pytest.mark.parametrize(("count", "queries"), [(1, 0), (2, 1), (100, 10), (30_000, 2000)])
def test_default_split_is_a_tenth_and_at_most_2000(count, queries):
    data = make_dataset(count)
    assert len(data.query) == queries
    assert sorted([*data.query, *data.database]) == list(range(count))
    np.testing.assert_array_equal(data.train, data.database)
    assert not data.has_own_split


def test_partial_split_is_completed():
    data = make_dataset(4, query=[3, 1])
    assert data.train.tolist() == data.database.tolist() == [0, 2]
    assert make_dataset(4, train=np.array([1, 1, 0, 1], bool)).query.tolist() == [2]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": [0, 1]}, "image has 3, labels has 2"),
        ({"query": [1], "database": [0, 1], "ids": list("abc")}, r"also database rows \(b\)"),
        ({"query": [1], "train": [1]}, r"also train rows \(1\)"),
        ({"details": {"year": [1, 2]}}, "detail year has 2"),
        ({"query": [0], "neighbours": [[0]]}, "neighbours holds 0"),
        ({"query": [3]}, "from 0 to 2"),
        ({"query": [1, 1]}, "row 1 twice"),
        ({"labels": [0, 1, 1], "unseen": [5]}, "unseen holds 5"),
        ({"class_names": ["a"], "class_vectors": np.eye(2)}, "class counts differ"),
    ],
)
def test_inconsistent_data_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        make_dataset(3, **fields)


def test_ids_with_gaps_become_class_names():
    data = make_dataset(3, labels=[0, 1, 3], unseen=[3])
    assert data.unseen.tolist() == data.class_ids("3").tolist() == [2]


def test_rows_indexing_matches_numpy():
    source, chosen = np.arange(24).reshape(8, 3), [7, 0, 3, 3, 5]
    rows, expected = Rows(source, chosen), source[chosen]
    for key in (
        2,
        -1,
        slice(1, 99),
        slice(0),
        np.s_[::-2],
        [4, 0],
        np.s_[:, 1],
        expected[:, 0] > 9,
    ):
        np.testing.assert_array_equal(rows[key], expected[key], strict=True)
    np.testing.assert_array_equal(list(rows), np.asarray(rows))


def test_standard_protocol_keeps_explicit_split_and_redraws_default_split():
    own = make_dataset(100, query=[9, 3])
    assert make_split(own, seed=1).query.tolist() == [3, 9]
    assert len(make_split(own, queries=30).database) == 70
    sampled = make_split(own, train_rows=5)
    assert (len(sampled.train), len(sampled.database)) == (5, 98)
    first, again, other = (
        make_split(make_dataset(100), seed=seed).query.tolist() for seed in (0, 0, 1)
    )
    assert first == again == make_dataset(100).query.tolist() != other


def test_zero_shot_follows_the_papers_sizes():
    labels = np.arange(30_000) % 10
    split = make_split(make_dataset(30_000, labels=labels), unseen=[9])
    assert (len(split.query), len(split.train), len(split.database)) == (1000, 10_000, 29_000)
    assert set(labels[split.query]) == {9}
    assert set(labels[split.train]) == set(range(9))
    third = make_split(make_dataset(30_000, labels=labels), unseen=[9], seen_share=1 / 3)
    assert len(set(labels[third.train]) - {9}) == 3
    np.testing.assert_array_equal(third.query, split.query)


def test_any_unseen_label_excludes_an_item_from_training():
    data = make_dataset(
        6, labels=["sea", "sea|Night_sky", "Night_sky", "sea", "Night_sky", "Night_sky"]
    )
    split = make_split(data, unseen=["night sky"])
    assert (split.train.tolist(), len(split.query)) == ([0, 3], 2)


def test_protocol_is_zero_shot_only_when_requested_or_preferred():
    emoji = load_dataset()
    assert make_split(emoji).protocol == "standard"
    np.testing.assert_array_equal(make_split(emoji, prefer_zero_shot=True).unseen, emoji.unseen)
    assert make_split(emoji, "standard", prefer_zero_shot=True).protocol == "standard"
    assert make_split(make_dataset(9), prefer_zero_shot=True).protocol == "standard"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unseen": ["cow"]}, "unknown class 'cow'; choose from cat, dog"),
        ({"unseen": "cat,dog"}, "none can train"),
        ({"protocol": "zero-shot"}, "give --unseen"),
        ({"protocol": "standard", "unseen": [0]}, "holds no class out"),
        ({"queries": 4}, "leave nothing"),
        ({"train_rows": 4}, "the split has 3"),
    ],
)
def test_impossible_splits_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        make_split(make_dataset(4, labels=["cat", "dog"] * 2), **options)


def test_most_frequent_concepts_keeps_rows_split_and_classes_aligned():
    labels = ["a", "b|c", "c", "b", "c|a", "b"]
    data = make_dataset(6, labels=labels, class_vectors=np.eye(3), unseen=["c"], query=[0, 3])
    kept = most_frequent_concepts(data, 2)
    assert kept.views["image"].ravel().tolist() == [1, 2, 3, 4, 5]
    assert kept.class_names.tolist() == ["b", "c"]
    assert kept.class_vectors.argmax(axis=1).tolist() == [1, 2]
    assert (kept.query.tolist(), kept.unseen.tolist()) == ([2], [1])


def test_masks_are_not_read_as_indices():
    data = make_dataset(4, labels=[0, 1, 2, 2], unseen=[False, False, True], query=[0, 0, 1, 0])
    assert (data.unseen.tolist(), data.query.tolist()) == ([2], [2])
    assert len(data.select(np.array([True, False, True, True])).query) == 1
    with pytest.raises(InputError, match="datetime64"):
        Dataset({"image": np.zeros((2, 2), "M8[s]")})


def test_default_queries_are_labelled_and_unlabelled_queries_are_rejected():
    labels = np.where(np.arange(200) < 50, np.arange(200) % 3, -1)
    data = make_dataset(200, labels=labels)
    assert len(data.query) == 5 and (data.query < 50).all() and not data.has_own_split
    with pytest.raises(InputError, match="none of the 2 queries has a label"):
        data.check_split(np.arange(50), np.array([60, 61]), np.arange(50))


@pytest.mark.parametrize("has_paths", [False, True])
def test_rows_that_share_an_image_stay_in_one_part(has_paths):
    rng = np.random.default_rng(0)
    images = rng.permutation(np.arange(200) // 5)
    views = {"image": rng.normal(size=(40, 8))[images], "text": rng.normal(size=(200, 8))}
    data = Dataset({}, paths=images.astype(str)) if has_paths else Dataset(views)
    for query, rest in ((data.query, data.train), data.draw_queries(rng, 18)):
        assert len(query) == 20 and not set(images[query]) & set(images[rest])
    with pytest.raises(InputError, match="share an image with train rows"):
        data.check_split(np.arange(1, 200), np.array([0]), np.arange(1, 200))


def test_equal_tag_vectors_and_missing_views_are_not_shared_images():
    rng = np.random.default_rng(0)
    text, image = rng.normal(size=(2, 200, 8))
    image[::2] = np.nan
    for view in (image, np.eye(40)[np.arange(200) // 5]):
        assert Dataset({"image": view, "text": text, "audio": text}).image_groups is None
