import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pytest
from synthetic_data import make_clusters

import jhash
from jhash.indexing import ids as id_ops
from jhash.indexing.columns import TextColumn

CODES = np.uint8([[0b0000], [0b0001], [0b0011], [0b0111], [0b1111]])
FEATURES = make_clusters()[0]["image"]


def fit_lsh(seed=0, bits=16):
    return jhash.fit(jhash.LSH(bits=bits), jax.random.key(seed), FEATURES)


def make_codes(row_count, byte_count=8):
    return np.random.default_rng(0).integers(0, 256, (row_count, byte_count), np.uint8)


def test_add_in_two_batches_matches_single_add():
    index = jhash.Index(CODES[:3])
    index.search(CODES)
    index.add(CODES[3:])
    np.testing.assert_array_equal(index.search(CODES), jhash.search(CODES, CODES))


def test_index_copies_its_arguments():
    codes, ids, years = CODES.copy(), np.arange(5), np.arange(5)
    index = jhash.Index(codes, ids, details={"year": years})
    codes[:] = ids[:] = years[:] = 9
    assert index.search(CODES[:1], 1) == (0, 0)
    assert index.lookup([1])["year"] == 1


def test_shallow_copy_is_rejected():
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(jhash.Index(CODES))


def test_search_after_remove_and_add_uses_new_codes():
    index = jhash.Index(CODES[:3])
    index.search(CODES)
    index.remove([2])
    index.add(CODES[4:])
    assert index.search(CODES[4:], 1) == (0, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.add(CODES[:2], ["z", "a"]), "'a' would be in the index twice"),
        (lambda index: index.add(CODES[:2], ["z", "z"]), "holds 'z' twice"),
        (lambda index: index.upsert_items(CODES[:2], ["a", "a"]), "holds 'a' twice"),
        (lambda index: index.add(CODES[:2], [1, 2]), "the index's ids are strings"),
        (lambda index: index.add(CODES[:2], ["z", 2]), "int and str"),
        (lambda index: index.add(CODES[:2], {"y", "z"}), "no order"),
        (lambda index: index.add(CODES[:2], ["z"]), "2 codes and 1 ids"),
        (lambda index: index.add(CODES[:2]), "ids is None"),
        (lambda index: index.add(CODES[0], "z", details={"year": "old"}), "holds numbers"),
        (lambda index: index.upsert_items(CODES[0], "a", details={"year": True}), "one type"),
        (lambda index: index.add(CODES[:2], ["y", "z"], details={"x": [1, "a"]}), "int and str"),
        (lambda index: index.add(CODES[:2], ["y", "z"], details={"x": "ab"}), "2 codes and 1"),
        (lambda index: index.add(CODES[:2], ["y", "z"], details={"x": [0.5, 2**60 + 1]}), "fit"),
        (lambda index: index.add(CODES[0], "z", vectors=[1.0]), "other items have none"),
        (lambda index: index.remove(["a", "z"]), "'z' is not in the index"),
    ],
)
def test_rejected_change_leaves_index_unchanged(change, message):
    index = jhash.Index(CODES, list("abcde"), details={"year": range(5)})
    with pytest.raises(jhash.InputError, match=message):
        change(index)
    index.add(CODES[0], "z")
    assert index.ids.tolist() == list("abcdez")
    assert index.lookup(list("aez"))["year"].tolist() == [0, 4, None]


@pytest.mark.parametrize(
    "ids", [[True, False], np.array([True, False]), True, [1.0], np.float32([1]), b"\x01", None]
)
def test_ids_are_not_cast_from_other_types(ids):
    index = jhash.Index(CODES)
    for method in index.remove, index.lookup, index.arrivals:
        with pytest.raises(jhash.InputError, match=r"booleans|of type"):
            method(ids)
    assert len(index) == 5


def test_integer_ids_do_not_wrap_around():
    index = jhash.Index(CODES[:2], [-1, 0])
    with pytest.raises(jhash.InputError, match="not in the index"):
        index.remove([2**64 - 1])
    with pytest.raises(jhash.InputError, match="64 bits cannot hold"):
        index.add(CODES[0], 2**63)


def test_upsert_replaces_code_and_keeps_unnamed_details():
    index = jhash.Index(CODES[:2], ["a", "b"], details={"year": [1, 2], "language": ["en", "fr"]})
    index.upsert_items(CODES[3:], ["a", "c"], details={"year": [7, 8]})
    assert index.ids.tolist() == ["b", "a", "c"]
    assert {name: values.tolist() for name, values in index.lookup(["a", "c"]).items()} == {
        "codes": CODES[3:].tolist(),
        "year": [7, 8],
        "language": ["en", ""],
    }


def test_upsert_keeps_automatic_ids():
    index = jhash.Index(CODES)
    index.upsert_items(CODES[4], 1)
    index.add(CODES[0])
    assert index.ids.tolist() == [0, 2, 3, 4, 1, 5]
    assert index.search(CODES[4], 2)[1].tolist() == [4, 1]
    with pytest.raises(jhash.InputError, match="99 is not in the index"):
        index.upsert_items(CODES[0], 99)


def test_details_keep_their_types():
    details = {
        "text": ["é", None, float("nan"), Path("a")],
        "integer": [2**62 + 1, None, -1, 0],
        "arrow": pa.array([2**62 + 1, None, -1, 0]),
        "float": np.array([0.5, np.nan, 1, 2]),
        "flag": [True, False, None, True],
    }
    found = jhash.Index(CODES[:4], details=details).lookup(range(4))
    assert found["text"].tolist() == ["é", "", "", "a"]
    assert found["float"].tolist() == [0.5, None, 1, 2]
    assert repr(found["integer"].tolist()) == repr(details["integer"])
    assert repr(found["arrow"].tolist()) == repr(details["integer"])
    assert repr(found["flag"].tolist()) == repr(details["flag"])


def test_single_query_gives_result_without_batch_axis():
    model = fit_lsh()
    codes, projections = jhash.encode(model, FEATURES), jhash.project(model, FEATURES)
    index = jhash.Index(codes, model=model)
    for search, queries in [
        (index.search, codes),
        (index.radius_search, codes),
        (index.rescored_search, projections),
        (index.search_vectors, FEATURES),
    ]:
        for single, batch in zip(search(queries[7], 3), search(queries[7:8], 3), strict=True):
            np.testing.assert_array_equal(single, batch[0], strict=True)


def test_calls_with_another_model_are_rejected(tmp_path):
    model = fit_lsh()
    codes = jhash.encode(model, FEATURES)
    jhash.Index(codes, model=model).save(tmp_path / "index")
    index = jhash.Index.load(tmp_path / "index")
    np.testing.assert_array_equal(jhash.encode(index.model, FEATURES), codes)
    index.search(codes[:1], model=model)
    for method in index.search, index.add:
        with pytest.raises(jhash.InputError, match="encode with the index's own model"):
            method(codes[:1], model=fit_lsh(1))


def test_rescoring_breaks_ties_by_projection_magnitude():
    index = jhash.Index(np.uint8([[0b0100_0000], [0b1000_0000], [0]]))
    cosines, ids = index.rescored_search([[4.0, 3.0]], k=5)
    assert ids.tolist() == [[1, 0, 2]]
    np.testing.assert_allclose(cosines, np.array([[1, -1, -7]]) / (5 * 2**0.5), rtol=1e-6)


def test_rescoring_with_vectors_follows_items_after_removal():
    model = fit_lsh()
    index = jhash.Index(jhash.encode(model, FEATURES), model=model)
    index.remove(range(2, 60))
    queries = FEATURES[[1, 77]]
    projections = jhash.project(model, queries)
    _, ids = index.rescored_search(projections, 3, 120, vectors=(queries, FEATURES))
    cosines = queries @ FEATURES.T / np.linalg.norm(FEATURES, axis=1)
    cosines[:, 2:60] = -np.inf
    np.testing.assert_array_equal(ids, np.argsort(-cosines, axis=1)[:, :3])


def test_rescoring_rejects_other_vectors_and_invalid_k():
    model = fit_lsh(bits=64)
    index = jhash.Index(jhash.encode(model, FEATURES), model=model)
    projections = jhash.project(model, FEATURES[:1])
    for vectors in FEATURES[::-1], FEATURES[:100], FEATURES[:, :-1]:
        with pytest.raises(jhash.InputError, match="not the indexed ones"):
            index.rescored_search(projections, vectors=(vectors[:1], vectors))
    for k in 0, -1, 2.5, True:
        with pytest.raises(jhash.InputError, match="k is"):
            index.rescored_search(projections, k, 20)


@pytest.mark.parametrize("metric", ["cosine", "inner_product", "euclidean"])
def test_stored_vectors_give_float_scores_after_changes(tmp_path, metric):
    model = fit_lsh(bits=64)
    codes = jhash.encode(model, FEATURES)
    index = jhash.Index(codes[:100], model=model, vectors=FEATURES[:100])
    index.remove(range(90))
    index.save(tmp_path / "index")
    index = jhash.Index.load(tmp_path / "index")
    index.add(codes[100:], vectors=FEATURES[100:])
    query, stored = FEATURES[3], FEATURES[90:].astype(np.float16).astype(float)
    expected = {
        "cosine": stored @ query / np.linalg.norm(stored, axis=1) / np.linalg.norm(query),
        "inner_product": stored @ query,
        "euclidean": np.linalg.norm(stored - query, axis=1),
    }[metric]
    order = np.argsort(expected if metric == "euclidean" else -expected)[:10]
    scores, ids = index.search_vectors(query, 10, metric=metric)
    np.testing.assert_array_equal(ids, 90 + order)
    np.testing.assert_allclose(scores, expected[order], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("value", [1e5, 1e-9, np.nan])
def test_vectors_outside_float16_range_are_rejected(value):
    with pytest.raises(jhash.InputError, match="row 1 of vectors"):
        jhash.Index(CODES[:2], vectors=[[0.0, 0.0], [value, 0.0]])


def test_concurrent_adds_keep_every_item_with_its_code():
    codes = make_codes(20_000)
    index = jhash.Index(codes[:0], [])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda ids: index.add(codes[ids], ids), np.arange(20_000).reshape(200, -1)))
    np.testing.assert_array_equal(np.sort(index.ids), np.arange(20_000))
    np.testing.assert_array_equal(index.lookup(np.arange(20_000))["codes"], codes)


def test_search_is_consistent_during_upserts_removals_and_compaction():
    codes, ids = make_codes(600), np.array([f"item{row}" for row in range(600)], object)
    index, is_finished = jhash.Index(codes, ids), threading.Event()

    def search_until_finished():
        while not is_finished.is_set():
            _, found = index.search(codes[-4:], 1, allowed_ids=ids[-8:])
            assert found[:, 0].tolist() == ids[-4:].tolist()

    with ThreadPoolExecutor(2) as pool:
        searches = [pool.submit(search_until_finished) for _ in range(2)]
        try:
            for row in range(100):
                index.remove(ids[row])
                index.upsert_items(codes[-4:], ids[-4:])
        finally:
            is_finished.set()
    for search in searches:
        search.result()


def test_running_search_blocks_neither_searches_nor_writers(monkeypatch):
    codes = make_codes(2000)
    index = jhash.Index(codes)
    search_top_k = index.snapshot.searcher.search_top_k

    def change_index_during_search(*arguments):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(index.remove, range(1000)).result(timeout=30)
            assert pool.submit(index.search, codes[1500], 1).result(timeout=30) == (0, 1500)
        return search_top_k(*arguments)

    monkeypatch.setattr(index.snapshot.searcher, "search_top_k", change_index_during_search)
    _, ids = index.search(codes[:64], 1)
    assert len(index) == 1000
    np.testing.assert_array_equal(ids[:, 0], np.arange(64))


def test_changes_by_id_read_a_constant_number_of_ids(monkeypatch):
    codes = make_codes(20_000)
    index = jhash.Index(codes, [f"item{row}" for row in range(20_000)])
    index.lookup("item0")
    read_counts, read_rows = [], TextColumn.read_rows

    def count_rows(column, rows):
        read_counts.append(rows.size)
        return read_rows(column, rows)

    monkeypatch.setattr(TextColumn, "read_rows", count_rows)
    buffer = index.snapshot.table.codes.values.base
    for row in range(50):
        index.remove(f"item{row}")
        index.upsert_items(codes[row], "item100")
    assert sum(read_counts) < 500
    assert index.snapshot.table.codes.values.base is buffer


def test_ids_with_equal_hashes_stay_distinct(monkeypatch):
    monkeypatch.setattr(id_ops, "_hash_ids", lambda ids: np.zeros(len(ids), np.uint64))
    index = jhash.Index(CODES[:3], list("abc"))
    index.upsert_items(CODES[3:], list("bd"))
    np.testing.assert_array_equal(index.lookup(list("abcd"))["codes"], CODES[[0, 3, 2, 4]])


def test_change_after_interrupted_change_is_correct():
    index = jhash.Index(CODES, list("abcde"))
    items = index._validate_items(CODES[:2], ["a", "z"], None, None, None)
    index.snapshot.table.upsert_items(items)  # Its result is never published.
    index.add(CODES[4], "y")
    index.remove("b")
    assert index.ids.tolist() == list("acdey")
    np.testing.assert_array_equal(index.lookup(["a", "y"])["codes"], CODES[[0, 4]])


def test_repeated_changes_and_varied_batches_compile_nothing_new(caplog):
    codes = make_codes(4000, 4)
    index = jhash.Index(codes[:2500])
    index.remove([0])
    for query_count in (50, 128, 1000):
        index.search(codes[:query_count])
    with jax.log_compiles():
        for query_count in range(50, 200, 19):
            index.add(codes[: query_count // 2])
            index.remove(index.ids[-1:])
            index.search(codes[:query_count])
    assert not caplog.records


def test_faiss_takes_codes_unchanged():
    faiss = pytest.importorskip("faiss")
    index = jhash.Index(jhash.encode(fit_lsh(), FEATURES))
    index.remove([3])
    reference = faiss.IndexBinaryFlat(16)
    reference.add(index.codes)
    expected_distances = reference.search(index.codes, 7)[0]
    np.testing.assert_array_equal(index.search(index.codes, 7)[0], expected_distances)
