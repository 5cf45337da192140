"""The index and search launchers, run as subprocesses."""

import json
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic_data import make_clusters

import jhash

FEATURES = make_clusters()[0]["image"]
IDS = [f"{row:03}" for row in range(len(FEATURES))]
CAPTION = "<b> \x1b[31m"


def parse_hits(process):
    return list(map(json.loads, process.stdout.splitlines()))


@pytest.fixture
def directory(tmp_path):
    model = jhash.fit(jhash.LSH(bits=64), jax.random.key(0), FEATURES)
    jhash.save(tmp_path / "model", model)
    data = jhash.Dataset({"image": FEATURES}, ids=IDS, captions=[CAPTION] * len(IDS))
    jhash.save_dataset(tmp_path / "items.npz", data)
    np.save(tmp_path / "queries.npy", FEATURES[[5, 99]])
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["index", "--index=x", "--add", "false"], "unexpected argument 'false'"),
        (["index", "--index=x"], "needs --input or --data"),
        (["index", "--index=x", "--data=a.npz", "--add", "--overwrite"], "--overwrite replaces"),
        (["search", "--index=x"], "there is no query"),
        (["search", "--index=x", "--duplicates", "--id=1"], "give it no query"),
    ],
)
def test_invalid_flags_give_one_line_of_error(launch, arguments, message):
    assert message in launch(*arguments, fails=True)


def test_index_with_saved_model_is_searched_and_rescored(launch, directory):
    index_flags = "index", "--model=model", "--data=items.npz", "--index=index"
    launch(*index_flags, cwd=directory)
    assert "exists" in launch(*index_flags, cwd=directory, fails=True)
    flags = "--vectors=queries.npy", "--k=2", "--rescore=items.npz", "--format=jsonl"
    hits = parse_hits(launch("search", "--index=index", *flags, cwd=directory))
    assert [(hit["query"], hit["id"]) for hit in hits[::2]] == [(0, "005"), (1, "099")]
    assert (hits[0]["caption"], hits[0]["cosine"]) == (CAPTION, pytest.approx(1))


def test_search_prints_no_control_character_and_imports_no_training_code(launch, directory):
    retriever = jhash.Retriever(jhash.load(directory / "model"))
    retriever.add_items(directory / "items.npz")
    retriever.save_index(directory / "index")
    environment = {"PYTHONPROFILEIMPORTTIME": "1", "HOME": str(directory)}
    process = launch("search", "--index=~/index", "--id=007", "--format=csv", env=environment)
    assert process.stdout.splitlines()[1] == "007,1,007,0,<b> \\x1b[31m"
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "jhash.model" in modules
    assert not modules & {"orbax", "flax", "optax", "pyarrow", "h5py", "jhash.methods", "PIL"}


@pytest.mark.thorough
def test_parquet_file_is_indexed_without_model_and_filtered(launch, directory):
    def write_table(name, rows, ids):
        years = [2000 + row for row in rows]
        columns = {"key": ids, "year": years, "embedding": FEATURES[rows].tolist()}
        pq.write_table(pa.table(columns), directory / name)

    write_table("all.parquet", list(range(len(IDS))), IDS)
    write_table("changes.parquet", [5, 5], ["000", "new"])
    flags = "--index=index", "--id_column=key"
    new_index_flags = "--data=all.parquet", "--detail_columns=year", "--store_vectors"
    launch("index", *flags, *new_index_flags, cwd=directory)
    launch("index", *flags, "--data=changes.parquet", "--upsert", "--remove=001", cwd=directory)
    search = "search", "--index=index", "--format=jsonl"
    where = "--where", "year>=2099", "--where=year<2100"
    hits = parse_hits(launch(*search, "--vectors=queries.npy", *where, cwd=directory))
    assert [(hit["id"], hit["year"]) for hit in hits] == [("099", 2099)] * 2
    assert hits[1]["cosine"] == pytest.approx(1)
    hits = parse_hits(launch(*search, "--duplicates", cwd=directory))
    assert [(hit["group"], hit["id"]) for hit in hits] == [(1, "005"), (1, "000"), (1, "new")]
    assert [hit["year"] for hit in hits] == [2005] * 3


@pytest.mark.thorough
def test_concurrent_index_processes_keep_both_updates(launch, directory):
    model = jhash.load(directory / "model")
    jhash.Index(jhash.encode(model, FEATURES), IDS, model=model).save(directory / "index")
    for name in "ab":
        data = jhash.Dataset({"image": FEATURES[:1]}, ids=[name])
        jhash.save_dataset(directory / f"{name}.npz", data)

    def add_file(name):
        launch("index", "--index=index", "--add", f"--data={name}.npz", cwd=directory)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(add_file, "ab"))
    assert sorted(jhash.Index.load(directory / "index").ids[-2:]) == ["a", "b"]
