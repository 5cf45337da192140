import numpy as np
import pytest
import scipy.sparse

from jhash.data import label_matrix
from jhash.errors import InputError

ONE_HOT = np.array([[1, 0, 0], [0, 0, 1], [0, 1, 0]])


@pytest.mark.parametrize(
    "labels",
    [
        np.array([0, 2, 1]),
        np.array([1, 3, 2], np.uint8),
        np.array([[1.0], [3.0], [2.0]]),
        np.array([[1, 3, 2]]),
        np.array([7, 2**62, 10**9]),
        np.array(["ant", " cow", "bee"]),
        np.array([b"ant", b"cow", b"bee"]),
        np.array([0, 2, 1], object),
        ONE_HOT.astype(np.uint8),
        2 * ONE_HOT - 1,
        scipy.sparse.csr_array(ONE_HOT),
    ],
)
def test_every_label_format_gives_one_matrix_without_modifying_its_input(labels):
    before = labels.copy()
    for matrix in (*label_matrix(labels), *label_matrix(labels, ONE_HOT)):
        assert matrix.dtype == bool
        np.testing.assert_array_equal(matrix, ONE_HOT)
    assert (labels != before).sum() == 0


def test_queries_and_database_share_their_columns():
    query, database = label_matrix([5], [9, 5, 2])
    assert query.tolist() == [[0, 1, 0]]
    assert database.argmax(axis=1).tolist() == [2, 1, 0]


@pytest.mark.parametrize(("ids", "columns"), [([0, 3], [0, 3]), ([1, 2], [1, 2]), ([1, 4], [0, 3])])
def test_ids_map_to_columns_when_some_classes_are_absent(ids, columns):
    (matrix,) = label_matrix(ids, classes=4)
    np.testing.assert_array_equal(matrix, np.eye(4)[columns])


@pytest.mark.parametrize(
    "labels",
    [
        ["sea|sky", "", "sky"],
        [["sky", "sea"], [], ["sky"]],
        [[0, 1], [], [1]],
        ["sea|sky", np.nan, "sky"],
        ["2|10", "-1", "10"],
    ],
)
def test_item_may_have_several_labels_or_none(labels):
    assert label_matrix(labels)[0].tolist() == [[1, 1], [0, 0], [0, 1]]


def test_minus_one_is_no_label_unless_the_ids_are_signs():
    assert label_matrix([0, -1, 1])[0].tolist() == [[1, 0], [0, 0], [0, 1]]
    assert label_matrix([1, -1])[0].tolist() == [[0, 1], [1, 0]]


def test_names_are_normalized_but_letter_case_is_kept():
    assert label_matrix(["café au lait", "cafe\u0301\xa0au  lait"])[0].tolist() == [[1], [1]]
    with pytest.warns(UserWarning, match="'Dog' and 'dog'"):
        label_matrix(["Dog", "dog"])


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        ([[0.5, 1.0]], None, "whole numbers"),
        ([np.array([0, 2**63], np.uint64)], None, "within int64"),
        ([scipy.sparse.csr_array([[0.5, 0], [0, 1]])], None, "values from 0.0 to 1.0"),
        ([[0, np.nan]], None, "nan"),
        ([[[0, 2], [1, 0]]], None, "values from 0 to 2"),
        ([[0, 9]], 3, "from 0 to 9 but there are 3"),
        ([["a"], [1]], None, "names and some are ids"),
        ([ONE_HOT, np.eye(2)], None, "2 and 3 classes"),
        ([["a", "b"]], 3, "name 2 classes"),
        ([["z"]], ["a"], "'z' is not a class name"),
        ([np.arange(2_000_000)], 2_000_000, "GB of memory"),
    ],
)
def test_invalid_labels_are_rejected(labels, classes, message):
    with pytest.raises(InputError, match=message):
        label_matrix(*labels, classes=classes)
