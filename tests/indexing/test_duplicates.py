import numpy as np
import pytest

import jhash
from jhash.indexing import duplicates


def find_components(codes, radius):
    """The transitive closure of the distance matrix, by repeated squaring."""
    is_linked = np.bitwise_count(codes[:, None] ^ codes).sum(axis=2) <= radius
    for _ in range(len(codes).bit_length()):
        is_linked = is_linked.astype(np.float32) @ is_linked.astype(np.float32) > 0
    groups = {tuple(np.flatnonzero(row).tolist()) for row in is_linked if row.sum() > 1}
    return sorted(map(list, groups))


@pytest.mark.parametrize("candidate_cost", [0, 10**9], ids=["sorting", "searching"])
@pytest.mark.parametrize(("byte_count", "radius"), [(8, 0), (8, 2), (3, 3), (17, 4), (1, 9)])
def test_groups_match_transitive_closure(monkeypatch, candidate_cost, byte_count, radius):
    monkeypatch.setattr(duplicates, "_CANDIDATE_COST", candidate_cost)
    monkeypatch.setattr(duplicates, "_MAX_PENDING_PAIRS", 20)
    rng = np.random.default_rng(0)
    centres = rng.integers(0, 256, (100, byte_count), np.uint8)
    noise = np.packbits(rng.random((300, 8 * byte_count)) < 0.2 / byte_count, axis=1)
    codes = centres[rng.integers(0, 100, 300)] ^ noise
    expected = find_components(codes, radius)
    assert expected
    assert [group.tolist() for group in jhash.Index(codes).find_duplicates(radius)] == expected


def test_groups_omit_removed_and_filtered_items():
    index = jhash.Index(np.uint8([[0], [1], [3], [0], [0]]), list("abcde"), details={"x": range(5)})
    assert [group.tolist() for group in index.find_duplicates(1)] == [list("abcde")]
    index.remove("b")
    assert [group.tolist() for group in index.find_duplicates(1, where={"x": range(4)})] == [
        ["a", "d"]
    ]
    assert index.find_duplicates(allowed_ids=[]) == index.find_duplicates(allowed_ids="a") == []


def test_many_equal_codes_form_one_group_without_enumerating_pairs():
    (group,) = jhash.Index(np.zeros((200_000, 8), np.uint8)).find_duplicates(4)
    assert len(group) == 200_000
