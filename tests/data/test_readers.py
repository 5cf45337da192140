import gzip
import json
import pickle
import struct
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
from safetensors.numpy import save_file

from jhash.data import load_dataset, read_array, read_vectors, save_dataset
from jhash.data.readers import interface, parquet
from jhash.errors import InputError

VECTORS = np.random.default_rng(0).normal(size=(30, 8)).astype(np.float32)
CLASSES = np.arange(30) % 3
RECORDS = [
    {
        "key": f"doc-{row}",
        "text": f"document {row}",
        "tokens": [1] * (row + 1),
        "embedding": VECTORS[row].tolist(),
        "label": ["ant", "bee", "cow"][CLASSES[row]],
        "meta": {"year": 2000 + row, "day": "2020-01-02"},
    }
    for row in range(30)
]

pytestmark = pytest.mark.usefixtures("write_file")


def write_jsonl(table, name):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in table.to_pylist()))


def write_arrow_stream(table, name):
    with pa.ipc.new_stream(name, table.schema) as writer:
        writer.write_table(table, 7)


TABLE_WRITERS = {
    "parquet": lambda table, name: pq.write_table(table, name, row_group_size=7),
    "feather": lambda table, name: pyarrow.feather.write_feather(table, name, chunksize=7),
    "arrow": write_arrow_stream,
    "jsonl": write_jsonl,
}


def write_vecs(name, vectors):
    Path(name).write_bytes(b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in vectors))


def format_idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize("suffix", TABLE_WRITERS)
@pytest.mark.parametrize("shard_count", [1, 12])
def test_table_formats_give_vectors_ids_labels_and_details(monkeypatch, suffix, shard_count):
    monkeypatch.setattr(interface, "LARGE_BYTES", 0)
    table = pa.Table.from_pylist(RECORDS)
    Path("data").mkdir()
    Path("data/README.txt").write_text("Embeddings")
    for shard, rows in enumerate(np.array_split(np.arange(30), shard_count)):
        columns = table.column_names[:: -1 if shard % 2 else 1]
        TABLE_WRITERS[suffix](
            table.take(rows).select(columns), f"data/train-{shard}-of-12.{suffix}"
        )
    for name in ("data", f"data/*.{suffix}"):
        data = load_dataset(name, id_column="key", detail_columns=["meta.year", "meta.day"])
        np.testing.assert_array_equal(data.views["image"][:], VECTORS)
        np.testing.assert_array_equal(data.views["image"][[29, 0, 8, 8]], VECTORS[[29, 0, 8, 8]])
        assert data.ids[29] == "doc-29"
        assert data.labels.argmax(axis=1).tolist() == CLASSES.tolist()
        assert data.details["meta.year"].tolist() == list(range(2000, 2030))
        assert set(data.details["meta.day"]) == {"2020-01-02"}


@pytest.mark.parametrize(
    "column",
    [
        pa.array(VECTORS.tolist(), pa.large_list(pa.float32())),
        pa.array(VECTORS.tolist(), pa.list_(pa.float32(), 8)),
        pa.array(VECTORS[:, None].tolist(), pa.list_(pa.list_(pa.float32()))),
        pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS),
        pa.array([str(row) for row in VECTORS.tolist()]),
    ],
)
def test_parquet_vector_types_give_the_same_matrix(column):
    pq.write_table(pa.table({"id": 2**60 + np.arange(30), "score": CLASSES, "v": column}), "a.pq")
    data = load_dataset("a.pq")
    np.testing.assert_array_equal(data.views["image"][:], VECTORS)
    assert data.ids[1] == 2**60 + 1


def test_parquet_with_a_column_for_each_feature_and_label_lists():
    columns = {f"e{index}": VECTORS[:3, index] for index in range(8)}
    pq.write_table(pa.table(columns | {"labels": [["sky", "sea"], None, ["sea"]]}), "a.parquet")
    data = load_dataset("a.parquet")
    np.testing.assert_array_equal(data.views["image"], VECTORS[:3], strict=True)
    assert data.labels.tolist() == [[1, 1], [0, 0], [1, 0]]


def test_parquet_null_vector_is_a_missing_view_and_ragged_vector_is_an_error():
    columns = {
        "image_emb": [None, [1.0, 2.0]],
        "text_emb": [[1.0], [2.0]],
        "view_audio": [[3.0], []],
    }
    pq.write_table(pa.table(columns), "a.parquet", row_group_size=1)
    views = {name: view[:] for name, view in load_dataset("a.parquet").views.items()}
    expected = {"image": [[np.nan] * 2, [1, 2]], "text": [[1], [2]], "audio": [[3], [np.nan]]}
    np.testing.assert_equal(views, expected)
    pq.write_table(pa.table({"a": [[1.0, 2.0], [3.0]], "b": [[1.0], [2.0]]}), "b.parquet")
    with pytest.raises(InputError, match=r"several vector columns \(a, b\)"):
        load_dataset("b.parquet")
    assert list(load_dataset("b.parquet", text="b").views) == ["text"]
    with pytest.raises(InputError, match="row 1: 1 numbers, not 2"):
        load_dataset("b.parquet:a").views["image"][:]


def test_parquet_row_group_is_streamed(monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_ROWS", 500)
    monkeypatch.setattr(interface, "LARGE_BYTES", 0)
    vectors = np.random.default_rng(0).normal(size=(40_000, 128)).astype(np.float32)
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 128)
    pq.write_table(pa.table({"v": column}), "a.parquet", use_dictionary=False)
    initial_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    view = load_dataset("a.parquet").views["image"]
    for start in range(0, 40_000, 1300):
        assert np.array_equal(view[start : start + 1300], vectors[start : start + 1300])
        assert pa.total_allocated_bytes() - initial_bytes < vectors.nbytes / 3
    assert tracemalloc.get_traced_memory()[1] < vectors.nbytes / 3
    tracemalloc.stop()
    save_dataset("a.npz", load_dataset("a.parquet"))
    np.testing.assert_array_equal(np.load("a.npz")["image"], vectors)


def test_random_reads_of_a_streamed_column_switch_to_a_memory_map(monkeypatch):
    monkeypatch.setattr(interface, "LARGE_BYTES", 0)
    monkeypatch.setattr(parquet, "_BATCH_ROWS", 3)
    pq.write_table(pa.Table.from_pylist(RECORDS), "a.parquet", row_group_size=10)
    view, rng = load_dataset("a.parquet").views["image"], np.random.default_rng(0)
    for rows in (*np.arange(30)[::-1, None], *rng.integers(30, size=(20, 6))):
        np.testing.assert_array_equal(view[rows], VECTORS[rows])
    assert isinstance(view.source, np.memmap)


def test_train_and_test_shards_in_one_directory_are_a_split():
    table = pa.Table.from_pylist(RECORDS)
    for name, start in ("train-0-of-2", 0), ("train-1-of-2", 10), ("test-0-of-1", 20):
        pq.write_table(table.slice(start, 10), f"{name}.parquet")
    data = load_dataset(".", detail_columns=["text"])
    np.testing.assert_array_equal(data.views["image"][:], VECTORS)
    assert data.query.tolist() == list(range(20, 30))
    assert (data.ids[20], data.details["text"][20]) == ("doc-20", "document 20")


def test_jsonl_of_arrays_loads_and_invalid_json_is_rejected(write_file):
    assert read_array(write_file("[1, 2.5]\n\n[3, 4]\n", "a.jsonl")).tolist() == [[1, 2.5], [3, 4]]
    text = json.dumps([{"id": "NaN", "v": [np.nan, np.nan]}, {"id": "b", "v": [1, 2]}], indent=1)
    data = load_dataset(write_file(text, "a.json"))
    np.testing.assert_equal((data.ids, data.views["image"]), (["NaN", "b"], [[np.nan] * 2, [1, 2]]))
    with pytest.raises(InputError, match="one JSON object on each line"):
        load_dataset(write_file('{"v": [1, 2]}\n{"v": [1,', "a.jsonl"))


@pytest.mark.parametrize(("suffix", "dtype"), [("f", "f4"), ("b", "u1"), ("i", "i4")])
@pytest.mark.parametrize("width", [128, 640])  # These files start like pickles.
def test_vecs_files_load_and_truncated_ones_are_rejected(suffix, dtype, width):
    vectors = np.random.default_rng(0).integers(256, size=(5, width)).astype(dtype)
    write_vecs(path := Path(f"a.{suffix}vecs"), vectors)
    np.testing.assert_array_equal(load_dataset(path).views["image"][:], vectors, strict=True)
    Path("a.dat").write_bytes(path.read_bytes())
    with pytest.raises(InputError, match="unknown format"):
        load_dataset("a.dat")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="truncated"):
        load_dataset(path)


def test_texmex_directory_gives_split_and_ground_truth():
    neighbours = np.array([[3, 1], [0, 27]], np.int32)
    write_vecs("sift_base.fvecs", VECTORS[:28])
    write_vecs("sift_query.fvecs", VECTORS[28:])
    write_vecs("sift_learn.fvecs", VECTORS[20:])
    write_vecs("sift_groundtruth.ivecs", neighbours)
    data = load_dataset(".")
    np.testing.assert_array_equal(data.views["image"][:], VECTORS)
    assert (data.neighbours.tolist(), data.metric) == (neighbours.tolist(), "euclidean")
    assert data.query.tolist() == [28, 29]


def test_ann_benchmarks_file_gives_split_and_ground_truth():
    h5py = pytest.importorskip("h5py")
    with h5py.File("a.hdf5", "w") as file:
        file.update(train=VECTORS[:28], test=VECTORS[28:], neighbors=[[3, 1], [0, 27]])
        file["distances"], file.attrs["distance"] = np.ones((2, 2)), "angular"
    save_dataset("a.npz", load_dataset("a.hdf5"))
    for data in (load_dataset("a.hdf5", image="train,test"), load_dataset("a.npz")):
        np.testing.assert_array_equal(data.views["image"], VECTORS)
        assert (data.query.tolist(), data.neighbours.tolist()) == ([28, 29], [[3, 1], [0, 27]])
        assert data.metric == "cosine"
        assert data.select(np.arange(29)).neighbours is None
    for key, row_count in ("train", 28), ("test", 2), ("test,train", 30):
        data = load_dataset("a.hdf5", image=key)
        assert (len(data), data.neighbours) == (row_count, None)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_safetensors_load_with_their_values(dtype):
    vectors = VECTORS.astype(dtype)
    save_file({"embeddings": vectors, "labels": CLASSES, "ids": 7 + np.arange(30)}, "a.safetensors")
    data = load_dataset("a.safetensors")
    assert data.views["image"].dtype.kind == "f"
    np.testing.assert_array_equal(data.views["image"][:], vectors.astype(np.float32))
    assert (data.ids[0], data.labels.shape) == (7, (30, 3))
    Path("a.safetensors").write_bytes(Path("a.safetensors").read_bytes()[:-1])
    with pytest.raises(InputError, match="truncated"):
        load_dataset("a.safetensors")


def test_big_endian_array_loads_in_native_byte_order():
    np.save("a.npy", VECTORS.astype(">f4"))
    np.testing.assert_array_equal(load_dataset("a.npy").views["image"][:], VECTORS, strict=True)


@pytest.mark.parametrize(("suffix", "encode"), [("", bytes), (".gz", gzip.compress)])
def test_idx_directory_gives_pixels_with_test_images_as_queries(write_file, suffix, encode):
    pixels = np.random.default_rng(0).integers(256, size=(30, 6, 5), dtype=np.uint8)
    for part, rows in ("train", np.s_[:25]), ("t10k", np.s_[25:]):
        write_file(encode(format_idx(pixels[rows])), f"{part}-images-idx3-ubyte{suffix}")
        labels = CLASSES[rows].astype(np.uint8)
        write_file(encode(format_idx(labels)), f"{part}-labels-idx1-ubyte{suffix}")
    data = load_dataset(".")
    np.testing.assert_array_equal(data.views["image"], pixels, strict=True)
    assert data.labels.argmax(axis=1).tolist() == CLASSES.tolist()
    assert data.train.tolist() == data.database.tolist() == list(range(25))
    with pytest.raises(InputError, match="truncated"):
        load_dataset(write_file(encode(format_idx(pixels)[:-1]), f"a-idx3-ubyte{suffix}"))


@pytest.mark.parametrize(
    ("names", "names_file", "prefix"),
    [
        (["data_batch_1", "data_batch_2", "test_batch"], "batches.meta.txt", []),
        (["train", "test"], "fine_label_names.txt", [19]),
    ],
)
def test_cifar_directory_gives_pixels_labels_and_names(write_file, names, names_file, prefix):
    pixels = np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
    records = [
        bytes([*prefix, label]) + b"".join(image[..., channel].tobytes() for channel in range(3))
        for image, label in zip(pixels, CLASSES, strict=True)
    ]
    size = 30 // len(names)
    for index, name in enumerate(names):
        write_file(b"".join(records[index * size : (index + 1) * size]), f"{name}.bin")
    write_file("plane\ncar\nbird\n\n", names_file)
    data = load_dataset(".")
    np.testing.assert_array_equal(data.views["image"], pixels, strict=True)
    assert data.class_names[data.labels.argmax(axis=1)].tolist() == ["plane", "car", "bird"] * 10
    assert data.query.tolist() == list(range(30 - size, 30))


def test_reader_from_outside_the_package_adds_a_format(write_file):
    class Float16Reader:
        suffixes = (".f16",)

        def matches_file(self, path, header):
            return header.startswith(b"F16\n")

        def open_arrays(self, path):
            return {"features": lambda: np.fromfile(path, np.float16, offset=4).reshape(-1, 8)}

    vectors = VECTORS.astype(np.float16)
    for shard in (0, 1):
        write_file(b"F16\n" + vectors[15 * shard : 15 * shard + 15].tobytes(), f"set/{shard}.f16")
    data = load_dataset("set", readers=[Float16Reader()])
    np.testing.assert_array_equal(data.views["image"][:], vectors)
    assert len(load_dataset(text="set/0.f16", readers=[Float16Reader()])) == 15
    with pytest.raises(InputError, match="unknown format"):
        load_dataset("set/0.f16")


def test_only_a_pickle_is_called_a_pickle(write_file):
    for protocol in (2, 5):
        with pytest.raises(InputError, match="holds a pickle"):
            load_dataset(write_file(pickle.dumps([1], protocol), "a.pkl"))
    with pytest.raises(InputError, match="unknown format"):
        load_dataset(write_file(b"\x80\x00\x00\x00abc.", "a.dat"))


def test_allocation_failure_is_reported_as_out_of_memory(monkeypatch):
    def fail(*args):
        raise MemoryError("Unable to allocate 3 GiB")

    scipy.sparse.save_npz("a.npz", scipy.sparse.csr_array(VECTORS))
    monkeypatch.setattr(scipy.sparse.csr_array, "toarray", fail)
    with pytest.raises(InputError, match=r"out of memory while reading a.npz \(Unable"):
        load_dataset("a.npz")


def test_without_h5py_only_hdf5_files_fail_with_one_line(write_file):
    write_file(b"MATLAB 7.3 MAT-file", "new.mat")
    scipy.io.savemat("old.mat", {"X": VECTORS})
    script = """
import sys
sys.modules["h5py"] = None
from jhash.data import load_dataset
assert len(load_dataset("old.mat")) == 30 and "jax" not in sys.modules
try:
    load_dataset("new.mat")
except ValueError as error:
    print(error)
"""
    root = str(Path(__file__).parents[2])
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r})\n{script}"]
    (line,) = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    assert "needs h5py" in line and "Python 3.14" in line


def test_mat_struct_fields_and_struct_arrays_load():
    items = np.array([(row, label) for row, label in zip(VECTORS, CLASSES, strict=True)], "O,O")
    scipy.io.savemat("a.mat", {"data": {"X1": VECTORS, "inner": {"Y": CLASSES}, "items": items}})
    for keys in (("data/X1", "data/inner/Y"), ("data/items/f0", "data/items/f1")):
        data = load_dataset("a.mat", image=keys[0], labels=keys[1])
        np.testing.assert_array_equal(data.views["image"], VECTORS)
        assert data.labels.argmax(axis=1).tolist() == CLASSES.tolist()
    with pytest.raises(InputError, match="name one of data/X1, data/inner, data/items"):
        load_dataset("a.mat")


@pytest.mark.parametrize("compress", [False, True])
def test_mat_string_object_is_rejected_by_name_and_other_variables_load(compress):
    def format_element(data_type, data):
        return struct.pack("<2I", data_type, len(data)) + data + bytes(-len(data) % 8)

    strings = (format_element(1, text) for text in (b"names", b"MCOS", b"string"))
    body = format_element(6, struct.pack("<2I", 17, 0)) + b"".join(strings)
    variable = format_element(14, body + format_element(14, b""))
    if compress:
        variable = struct.pack("<2I", 15, len(data := zlib.compress(variable))) + data
    scipy.io.savemat("a.mat", {"X": VECTORS}, do_compression=compress)
    contents = Path("a.mat").read_bytes()
    Path("a.mat").write_bytes(contents[:128] + variable + contents[128:])
    np.testing.assert_array_equal(load_dataset("a.mat").views["image"], VECTORS)
    with pytest.raises(InputError, match=r"names in a.mat is a MATLAB object.*cellstr"):
        load_dataset("a.mat", labels="names")


def test_hdf5_user_block_links_and_compound_types():
    h5py = pytest.importorskip("h5py")
    with h5py.File("a.data", "w", userblock_size=1024) as file:
        file["raw/x"] = VECTORS
        file["raw/parent"] = h5py.SoftLink("/")
        file["image"], file["text"] = h5py.SoftLink("/raw/x"), file["raw/x"]
        file["alias"], file["broken"] = h5py.SoftLink("/raw"), h5py.SoftLink("/missing")
        file["outside"] = h5py.ExternalLink("b.h5", "/x")
        file["rows"] = np.array([(label, 0.5) for label in CLASSES], [("y", int), ("w", float)])
    data = load_dataset("a.data", labels="rows/y")
    np.testing.assert_equal(data.views, {"image": VECTORS, "text": VECTORS})
    assert data.labels.argmax(axis=1).tolist() == CLASSES.tolist()
    np.testing.assert_array_equal(read_array("a.data:alias/x"), VECTORS)
    for key, message in ("broken", "links to /missing"), ("outside", r"name it as b.h5:x"):
        with pytest.raises(InputError, match=message):
            read_array("a.data", key)


def test_read_vectors_reports_view_and_encoder():
    np.savez(
        "a.npz", image=VECTORS, text=VECTORS[:, :2], ids=5 + np.arange(30), encoders='{"text": "e"}'
    )
    for file in (read_vectors("a.npz:text"), read_vectors("a.npz", "text")):
        assert (file.ids[0], file.rows.shape, file.view, file.encoder) == (5, (30, 2), "text", "e")
    with pytest.raises(InputError, match="several views"):
        read_vectors("a.npz")
    np.savez("b.npz", text=VECTORS, labels=CLASSES)
    assert read_vectors("b.npz", "image").view == "text"
    np.save("c.npy", VECTORS[0])
    file = read_vectors("c.npy", "image")
    assert (list(file.ids), file.rows.shape, file.view) == ([0], (1, 8), None)
