import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jhash


def load_with_detail(directory, name, values):
    path = directory / "items.parquet"
    pq.write_table(
        pa.table({"embedding": [[0.5, 1.0], [1.5, 2.0], [3.5, 1.0]], name: values}), path
    )
    return jhash.load_dataset(path, detail_columns=[name])


def test_nullable_integer_detail_above_float_precision_is_not_rounded(tmp_path):
    dataset = load_with_detail(tmp_path, "owner", [2**53 + 1, None, 7])
    assert int(dataset.details["owner"][0]) == 2**53 + 1


def test_list_column_is_rejected_as_detail(tmp_path):
    with pytest.raises(jhash.InputError, match="'topics', which holds lists"):
        load_with_detail(tmp_path, "topics", [["a", "b"], ["a"], []])


def test_repeated_id_like_column_can_be_a_detail(tmp_path):
    dataset = load_with_detail(tmp_path, "doc_id", ["a", "a", "b"])
    assert dataset.ids is None
    assert dataset.details["doc_id"].tolist() == ["a", "a", "b"]
