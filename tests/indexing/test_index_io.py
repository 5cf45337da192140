import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jhash

CODES = np.uint8([[0b0000], [0b0001], [0b0011], [0b0111], [0b1111]])
FIXTURES = Path(__file__).parents[1] / "formats"


@pytest.mark.parametrize(
    "ids",
    [
        None,
        ["a", "é🙂", "", "\0", "caf\udce9"],
        [-(2**63), 2**24 + 1, 2**31, 2**53 + 1, 2**63 - 1],
        [0, 1, 2, 3, 2**64 - 1],
    ],
)
def test_ids_survive_add_remove_save_and_load(tmp_path, ids):
    index = jhash.Index(CODES[:3], ids and ids[:3], details={"caption": ["x", "y", "z"]})
    expected_ids = ids or list(range(5))
    index.remove([expected_ids[1]])
    index.save(tmp_path / "index")
    index = jhash.Index.load(tmp_path / "index")
    index.add(CODES[3:], ids and ids[3:])
    index.save(tmp_path / "index")
    for copy in index, jhash.Index.load(tmp_path / "index"):
        distances, found = copy.search(CODES[[0] * 200])  # Enough hits to be read through Arrow.
        assert distances.tolist() == [[0, 2, 3, 4]] * 200
        assert found.tolist() == [[expected_ids[0], *expected_ids[2:]]] * 200
        assert copy.lookup(expected_ids[2:4])["caption"].tolist() == ["z", ""]


def test_save_rejects_path_changed_by_another_writer(tmp_path):
    path = tmp_path / "index"
    original = jhash.Index(CODES[:1], ["a"])
    original.save(path)
    first, second = jhash.Index.load(path), jhash.Index.load(tmp_path / "index" / ".." / "index")
    first.add(CODES[1], "b")
    first.save(path)
    first.save(path)
    for stale in second, original:
        with pytest.raises(jhash.InputError, match="another writer"):
            stale.save(path)
    with pytest.raises(jhash.InputError, match="another writer"):
        jhash.Index(CODES).save(path, overwrite=False)
    assert jhash.Index.load(path).ids.tolist() == ["a", "b"]
    shutil.rmtree(path)
    second.save(path)
    assert jhash.Index.load(path).ids.tolist() == ["a"]


def test_loaded_index_works_after_its_files_are_replaced(tmp_path):
    jhash.Index(CODES, list("abcde")).save(tmp_path / "index")
    index = jhash.Index.load(tmp_path / "index")
    jhash.Index(CODES[:1]).save(tmp_path / "index")
    assert index.search(CODES[4], 1)[1].tolist() == ["e"]


def test_load_creates_no_python_object_for_each_id(tmp_path):
    import tracemalloc

    ids = [f"document-{row}" for row in range(100_000)]
    jhash.Index(np.zeros((len(ids), 8), np.uint8), ids, details={"x": ids}).save(tmp_path / "index")
    tracemalloc.start()
    index = jhash.Index.load(tmp_path / "index")
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < len(ids)
    assert index.lookup(ids[-1])["x"].tolist() == ids[-1:]


def test_format_1_index_can_be_changed_and_saved_in_place(tmp_path):
    path = shutil.copytree(FIXTURES / "index-1", tmp_path / "index")
    index = jhash.Index.load(path)
    ids, numbers = index.ids.tolist(), index.arrivals(index.ids).tolist()
    index.add(index.codes[0], "new", details={"year": 2020})
    index.save(path)
    assert json.loads((path / "jhash.json").read_text())["version"] == 2
    index = jhash.Index.load(path)
    assert index.arrivals([*ids, "new"]).tolist() == [*numbers, 4]
    assert index.search(index.codes[0], where={"caption": "third"})[1].tolist() == ["é"]


def test_format_2_fixture_opens_with_all_columns():
    index = jhash.Index.load(FIXTURES / "index-2")
    found = index.lookup(["a", "é", "d"])
    assert found["year"].tolist() == [2**53 + 1, None, -4]
    assert found["score"].tolist() == [0.5, 2.5, 3.5]
    assert found["is_new"].tolist() == [True, False, True]
    assert index.arrivals(["a", "é", "d"]).tolist() == [0, 2, 3]
    assert index.about == {"view": "image"}
    vectors = index.snapshot.table.vectors.values
    scores, ids = index.search_vectors(vectors[1], 1, metric="euclidean", view="image")
    assert (scores, ids) == (0, "é")
