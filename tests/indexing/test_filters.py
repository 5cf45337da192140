import jax
import numpy as np
import pytest

import jhash
from jhash.indexing.text_arguments import parse_conditions

RNG = np.random.default_rng(0)
ROW_COUNT = 3000
FEATURES = RNG.normal(size=(ROW_COUNT, 16)).astype(np.float32)
LANGUAGES = RNG.choice(["en", "fr", "中文"], ROW_COUNT, p=[0.7, 0.298, 0.002])
YEARS = RNG.integers(1990, 2030, ROW_COUNT)
SCORES = (RNG.integers(0, 10, ROW_COUNT) / 10).astype(np.float32)
DETAILS = {"language": LANGUAGES, "year": YEARS, "score": SCORES, "is_new": YEARS > 2020}
ROWS = np.arange(ROW_COUNT)


@pytest.fixture(scope="module")
def index():
    model = jhash.fit(jhash.LSH(bits=32), jax.random.key(0), FEATURES)
    return jhash.Index(jhash.encode(model, FEATURES), model=model, details=DETAILS)


def find_all_ids(index, **filters):
    return sorted(index.search(index.codes[0], len(index), **filters)[1].tolist())


@pytest.mark.parametrize(
    ("filters", "is_expected"),
    [
        ({"where": {}}, ROWS >= 0),
        ({"where": {"language": "中文"}}, LANGUAGES == "中文"),
        ({"where": {"language": "de"}}, ROWS < 0),
        ({"where": {"language": {"fr", "中文"}}}, LANGUAGES != "en"),
        ({"where": {"language": []}}, ROWS < 0),
        ({"where": {"year": np.int16(2000)}}, YEARS == 2000),
        ({"where": {"year": [2000.5, 2001.0, 1e30]}}, YEARS == 2001),
        ({"where": {"year": np.arange(1990, 2030, 2)}}, YEARS % 2 == 0),
        ({"where": {"year": range(2000, 2010)}}, (YEARS >= 2000) & (YEARS < 2010)),
        ({"where": {"year": {">": 1999.5, "<=": 2001.5}}}, np.isin(YEARS, [2000, 2001])),
        ({"where": {"score": 0.1}}, np.isclose(SCORES, 0.1)),
        ({"where": {"score": {"<=": 0.1}}}, SCORES < 0.15),
        ({"where": {"is_new": True, "language": "fr"}}, (YEARS > 2020) & (LANGUAGES == "fr")),
        ({"allowed_ids": []}, ROWS < 0),
        ({"allowed_ids": {5, 2999, 10**6, -1}}, np.isin(ROWS, [5, 2999])),
        ({"allowed_ids": ROWS[::2], "where": {"is_new": False}}, (ROWS % 2 == 0) & (YEARS <= 2020)),
    ],
)
def test_filtered_search_matches_brute_force(index, filters, is_expected):
    queries, rows = index.codes[:16], np.flatnonzero(is_expected)
    distances = np.bitwise_count(queries[:, None] ^ index.codes[rows]).sum(axis=2)
    order = np.argsort(distances, axis=1, kind="stable")
    np.testing.assert_array_equal(index.search(queries, 10, **filters)[1], rows[order[:, :10]])
    assert find_all_ids(index, **filters) == rows.tolist()
    _, ids = index.radius_search(queries[0], 10, **filters)
    np.testing.assert_array_equal(ids, rows[order[0, : (distances[0] <= 10).sum()]])


def test_rescoring_searches_apply_filters(index):
    expected, where = np.flatnonzero(LANGUAGES == "中文").tolist(), {"language": "中文"}
    projection = jhash.project(index.model, FEATURES[:1])
    assert sorted(index.rescored_search(projection, 50, where=where)[1][0]) == expected
    assert sorted(index.search_vectors(FEATURES[0], 50, where=where)[1]) == expected
    assert sorted(index.search_vectors(FEATURES[0], 50, allowed_ids=expected)[1]) == expected


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"where": {"lang": "en"}}, "not a detail.*language, year"),
        ({"where": {"year": "2000"}}, "holds numbers"),
        ({"where": {"language": 1}}, "holds text"),
        ({"where": {"language": {">": "a"}}}, "holds text"),
        ({"where": {"year": (2000, 2010)}}, "two values or a range"),
        ({"where": {"year": {"min": 1}}}, "choose from >="),
        ({"where": {"year": None}}, "has the value None"),
        ({"where": {"score": {"<": 10**400}}}, "64-bit number"),
        ({"where": "year=1"}, "pass a mapping"),
        ({"allowed_ids": YEARS > 2000}, "booleans"),
        ({"allowed_ids": ["1"]}, "ids are integers"),
    ],
)
def test_invalid_filter_is_rejected(index, filters, message):
    with pytest.raises(jhash.InputError, match=message):
        index.search(index.codes[0], **filters)


@pytest.mark.parametrize("container", [list, np.array, lambda ids: np.array(ids, object)])
def test_allowed_ids_changed_in_place_are_resolved_again(container):
    index, allowed_ids = jhash.Index(np.uint8([[0], [1], [2]]), list("abc")), container(["a", "b"])
    assert find_all_ids(index, allowed_ids=allowed_ids) == ["a", "b"]
    allowed_ids[0] = "c"
    assert find_all_ids(index, allowed_ids=allowed_ids) == ["b", "c"]


@pytest.mark.parametrize("stride", [1, 2**40], ids=["dense", "sparse"])
def test_allowed_integer_ids_omit_replaced_and_removed_rows(stride):
    ids = np.arange(-10, 10) * stride
    index = jhash.Index(np.zeros((20, 1), np.uint8), ids)
    index.upsert_items(np.uint8([1]), ids[0])
    index.remove(ids[2])
    assert find_all_ids(index, allowed_ids=ids[::2]) == [ids[0], *ids[4::2]]


def test_missing_number_matches_no_condition():
    index = jhash.Index(np.uint8([[0], [1]]), details={"year": [None, 0]})
    index.add(np.uint8([2]))
    assert find_all_ids(index, where={"year": 0}) == [1]
    assert find_all_ids(index, where={"year": {"<": 5}}) == [1]


def test_new_condition_sees_rows_added_after_dictionary_encoding():
    index = jhash.Index(np.zeros((100, 1), np.uint8), details={"language": ["en"] * 100})
    assert len(find_all_ids(index, where={"language": "en"})) == 100
    index.add(np.uint8([0]), details={"language": "fr"})
    assert find_all_ids(index, where={"language": "fr"}) == [100]


def test_where_flags_take_the_types_of_the_details(index):
    texts = ["language=a,b=c", "language=007", "year>=2000", "year<2010.5", "is_new=True"]
    assert parse_conditions(index, [*texts, "score=1", "score=0.5"]) == {
        "language": ["a,b=c", "007"],
        "year": {">=": 2000, "<": 2010.5},
        "is_new": [True],
        "score": [1, 0.5],
    }
    for invalid_texts in ["language"], ["year=old"], ["year=1", "year>0"], ["year>0", "year>1"]:
        with pytest.raises(jhash.InputError, match="--where"):
            parse_conditions(index, invalid_texts)


@pytest.mark.parametrize("text", ["language==fr", "language = fr", " language == fr "])
def test_equality_accepts_double_sign_and_spaces(index, text):
    assert parse_conditions(index, [text]) == {"language": ["fr"]}


@pytest.mark.parametrize(
    "text", ["language!=en", "year<>1", "language=en,fr", "language=[en, fr]", "year=2,020"]
)
def test_negation_and_comma_lists_are_rejected(index, text):
    with pytest.raises(jhash.InputError, match="--where"):
        parse_conditions(index, [text])
