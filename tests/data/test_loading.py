import io
import pickle
import zipfile

import numpy as np
import pytest
import scipy.sparse
from scipy.io import savemat

from jhash.data import Dataset, load_dataset, read_array, read_codes, save_dataset
from jhash.data.readers import interface
from jhash.errors import InputError

IMAGE = np.random.default_rng(0).normal(size=(12, 5))
# The width equals the class count, as in Wiki, so shapes alone are ambiguous.
TEXT = np.random.default_rng(1).normal(size=(12, 3))
IDS = np.arange(12) % 3
ONE_HOT = np.eye(3)[IDS]


pytestmark = pytest.mark.usefixtures("write_file")


def save_mat73(path, arrays):
    """Writes `arrays` in the layout of MATLAB's -v7.3."""
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w", userblock_size=512) as file:

        def write_node(name, value):
            if scipy.sparse.issparse(value):
                group, value = file.create_group(name), value.tocsc()
                group.update(data=value.data, ir=value.indices, jc=value.indptr)
                group.attrs["MATLAB_sparse"] = value.shape[0]
            elif isinstance(value, str):
                file[name] = np.array([[ord(letter)] for letter in value], np.uint16)
                file[name].attrs["MATLAB_class"] = np.bytes_("char")
            elif value.dtype == object:
                entries = [write_node(f"#refs#/{name}{i}", entry) for i, entry in enumerate(value)]
                file[name] = np.array([entries], h5py.ref_dtype)
            elif not value.size:
                file[name] = np.zeros(2, np.uint64)
                file[name].attrs["MATLAB_empty"] = 1
            else:
                file[name] = np.atleast_2d(value).T
            return file[name].ref

        for name, value in arrays.items():
            write_node(name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def make_cell(*entries):
    return np.fromiter(entries, object)


def make_parts(names, labels=ONE_HOT):
    """Returns rows 0 to 7 under the first three `names`, and the rest under the last three."""
    arrays = [array[rows] for rows in (np.s_[:8], np.s_[8:]) for array in (IMAGE, TEXT, labels)]
    return dict(zip(names.split(), arrays, strict=True))


def assert_matches_arrays(data):
    np.testing.assert_array_equal(data.views["image"], IMAGE)
    np.testing.assert_array_equal(data.views["text"], TEXT)
    np.testing.assert_array_equal(data.labels, ONE_HOT)


WIKI_KEYS = "I_tr T_tr L_tr I_te T_te L_te"


@pytest.mark.parametrize("save", [savemat, save_mat73])
@pytest.mark.parametrize(
    "arrays",
    [
        make_parts(WIKI_KEYS),
        make_parts(WIKI_KEYS, IDS + 1),
        {key: array.T for key, array in make_parts(WIKI_KEYS).items()},
        make_parts("XDatabase YDatabase databaseL XTest YTest testL"),
        {"XAll": IMAGE.T, "YAll": scipy.sparse.csc_array(TEXT), "LAll": 2 * ONE_HOT - 1},
        {"img": IMAGE, "tags": TEXT, "label": IDS},
        {"X": make_cell(IMAGE.T, TEXT.T), "Y": IDS + 1},
        {"X": make_cell(IMAGE, TEXT), "gnd": make_cell(*["ant", "bee", "cow"] * 4)},
    ],
)
def test_matlab_layouts_give_the_same_dataset(tmp_path, save, arrays):
    save(tmp_path / "data.mat", arrays)
    data = load_dataset("data.mat")
    assert_matches_arrays(data)
    if len(arrays) == 6:
        assert data.train.tolist() == data.database.tolist() == list(range(8))


@pytest.mark.parametrize("save", [savemat, save_mat73])
@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([[1], [], [2]], [[1, 0], [0, 0], [0, 1]]),
        ([[1, 2], [], [2]], [[1, 1], [0, 0], [0, 1]]),
    ],
)
def test_matlab_label_cells_may_be_empty_or_hold_several_ids(tmp_path, save, entries, expected):
    labels = make_cell(*[np.array(entry, float) for entry in entries * 4])
    save(tmp_path / "data.mat", {"X": make_cell(IMAGE, TEXT, IMAGE[:, :2]), "gnd": labels})
    data = load_dataset("data.mat")
    assert data.labels.tolist() == expected * 4
    assert list(data.views) == ["image", "text", "view3"]


def test_packed_codes_reject_signs():
    np.save("codes.npy", (2 * BITS - 1).astype(np.int8))
    with pytest.raises(InputError, match="--nopacked"):
        read_codes("codes.npy", packed=True)


def test_home_directory_is_expanded_in_every_argument(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_dataset("~/a[1].npz", Dataset({"image": IMAGE}))
    np.save("part-0.npy", TEXT)
    np.savetxt("y.txt", IDS)
    (tmp_path / "n.txt").write_text("ant\nbee\ncow\n")
    (tmp_path / "w.txt").write_text("cow 3 3\nant 1 1\nbee 2 2\n")
    files = {"labels": "~/y.txt", "class_names": "~/n.txt", "class_vectors": "~/w.txt"}
    data = load_dataset("~/a[1].npz", text="~/part-*.npy", **files)
    assert_matches_arrays(data)
    assert data.class_vectors[:, 0].tolist() == [1, 2, 3]


def test_training_rows_copied_from_the_database_are_not_stored_twice():
    sample = {"I_tr": IMAGE[[5, 2]], "T_tr": TEXT[[5, 2]], "L_tr": ONE_HOT[[5, 2]]}
    savemat("data.mat", make_parts("I_db T_db L_db I_te T_te L_te") | sample)
    data = load_dataset("data.mat")
    assert_matches_arrays(data)
    assert (data.train.tolist(), data.query.tolist()) == ([5, 2], [8, 9, 10, 11])


def test_matlab_ids_count_from_one_when_the_last_class_is_absent():
    savemat("d.mat", {"image": IMAGE, "labels": IDS + 1, "class_vectors": np.eye(4), "query": [1]})
    data = load_dataset("d.mat")
    assert (data.labels.argmax(axis=1).tolist(), data.query.tolist()) == (IDS.tolist(), [0])


def test_directory_with_one_file_for_each_key_loads_pixels(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(12, 3, 4, 6), dtype=np.uint8)
    save_mat73(tmp_path / "set-iall.mat", {"IAll": pixels})
    savemat("set-lall.mat", {"LAll": ONE_HOT})
    savemat("set-fall.mat", {"FAll": make_cell(*[f"im{i}.jpg" for i in range(12)])})
    np.save("text.npy", TEXT)
    data = load_dataset(tmp_path)
    np.testing.assert_array_equal(data.views["image"], pixels.transpose(0, 2, 3, 1))
    assert isinstance(data.views["text"], np.memmap)
    assert data.ids[10] == "im10.jpg"


def test_other_layouts_load_by_key_or_by_file():
    with pytest.importorskip("h5py").File("data.h5", "w") as file:
        file.update({"a/x": IMAGE, "a/t": TEXT, "y": IDS, "first": IMAGE[:8], "rest": IMAGE[8:]})
    with pytest.raises(InputError, match=r"no features .*a/t, a/x, first, rest, y"):
        load_dataset("data.h5")
    with pytest.raises(InputError, match=r"no key 'nope'.*a/t, a/x"):
        load_dataset("data.h5", image="nope")
    assert_matches_arrays(load_dataset("data.h5", image="a/x", text="a/t"))
    assert load_dataset("data.h5", image="first,rest").query.tolist() == [8, 9, 10, 11]
    np.savetxt("text.csv", TEXT, delimiter=",")
    np.savetxt("labels.txt", IDS, fmt="%d")
    assert_matches_arrays(load_dataset(image="data.h5:a/x", text="text.csv", labels="labels.txt"))


def test_view_with_a_missing_row_is_not_transposed():
    np.savez("data.npz", image=IMAGE, text=IMAGE[1:])
    with pytest.raises(InputError, match="image has 12, text has 11"):
        load_dataset("data.npz")


def test_shards_are_concatenated_in_numeric_order(tmp_path):
    for number, shard in enumerate(np.array_split(IMAGE, 11)):
        np.save(f"part-{number}.npy", shard)
    for name in (tmp_path, "part-*.npy"):
        view = load_dataset(name).views["image"]
        np.testing.assert_array_equal(view[[11, 0, 4]], IMAGE[[11, 0, 4]])
    np.save("part-11.npy", TEXT)
    with pytest.raises(InputError, match=r"part-11.npy has shape \(12, 3\)"):
        load_dataset(tmp_path)


def test_large_arrays_in_archives_are_memory_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(interface, "LARGE_BYTES", 100)
    save_dataset("a.npz", Dataset({"text": TEXT, "image": IMAGE}))
    np.savez("b.npz", text=TEXT, image=np.asfortranarray(IMAGE))
    save_mat73(tmp_path / "c.mat", {"image": IMAGE})
    for name in ("a.npz", "b.npz", "c.mat"):
        view = load_dataset(name).views["image"]
        assert isinstance(view, np.memmap)
        np.testing.assert_array_equal(view, IMAGE)


def test_image_lists_give_paths_labels_and_split(tmp_path):
    (tmp_path / "train.txt").write_text("b 2.jpg 0 1\n")
    (tmp_path / "database.txt").write_text("a.jpg 1 0\n\nb 2.jpg 0 1\n")
    (tmp_path / "test.txt").write_text("c.jpg 1 1\n")
    data = load_dataset(tmp_path)
    assert data.paths.tolist() == [str(tmp_path / name) for name in ("a.jpg", "b 2.jpg", "c.jpg")]
    assert data.labels.tolist() == [[1, 0], [0, 1], [1, 1]]
    assert (data.train.tolist(), data.query.tolist()) == ([1], [2])
    np.savez("x.npz", train=IMAGE[1:2], database=IMAGE[:2], test=IMAGE[2:3], all=IMAGE[:4])
    data = load_dataset(tmp_path, image="x.npz:train,x.npz:test,x.npz:database")
    np.testing.assert_array_equal(data.views["image"], IMAGE[:3])
    assert load_dataset(tmp_path, image="x.npz:all").query.tolist() == [3]
    (tmp_path / "test.txt").write_text("c.jpg 1 1\na.jpg 1 0\n")
    with pytest.raises(InputError, match="1 of the 2 queries are also database items, such as a"):
        load_dataset(tmp_path)


def test_saved_dataset_round_trips_after_its_directory_moves(tmp_path):
    fields = {
        "ids": 2**40 + np.arange(12),
        "captions": np.array(["é"] * 12),
        "class_names": np.array(list("abc")),
        "class_vectors": np.eye(3),
        "unseen": np.array([2]),
        "query": np.array([4, 1]),
        "details": {"year": 2000 + np.arange(12), "a/b": np.array(["é", ""] * 6)},
        "encoders": {"text": '{"name": "x"}'},
    }
    views = {"image": IMAGE, "text": TEXT, "sound": TEXT.astype(np.float16)}
    save_dataset("old/d.npz", Dataset(views, IDS, paths=["old/p/a.jpg"] * 12, **fields))
    (tmp_path / "old").rename("new")
    data = load_dataset("new/d.npz")
    assert_matches_arrays(data)
    assert data.views["sound"].dtype == np.float16
    assert data.paths[0] == str(tmp_path / "new/p/a.jpg")
    np.testing.assert_equal({name: getattr(data, name) for name in fields}, fields)
    np.testing.assert_equal(data.select([3, 1]).details["year"], [2003, 2001])
    assert load_dataset("new/d.npz", text="image").encoders == {}


def test_dataset_of_one_item_round_trips():
    save_dataset("one.npz", Dataset({"image": IMAGE[:1]}, ONE_HOT[:1]))
    data = load_dataset("one.npz")
    assert (data.labels.tolist(), data.database.tolist()) == ([[1, 0, 0]], [0])


def test_word_vectors_are_matched_by_class_name(tmp_path):
    np.savez("d.npz", image=IMAGE, labels=IDS, class_names=["Cat", "sea-lion", "hot dog"])
    words = "5 2\nlion 0 4\nsea 2 0\ncat 7 7\nhot_dog 3 1\nhot 9 9\n"
    (tmp_path / "words.txt").write_text(words)
    vectors = load_dataset("d.npz", class_vectors="words.txt").class_vectors
    assert vectors.tolist() == [[7, 7], [1, 2], [3, 1]]
    np.savetxt("matrix.txt", vectors)
    np.testing.assert_equal(
        load_dataset("d.npz", class_vectors="matrix.txt").class_vectors, vectors
    )
    (tmp_path / "words.txt").write_text(words.replace("lion", "tiger"))
    with pytest.raises(InputError, match=r"no vector for 'lion' \(class 'sea-lion'\)"):
        load_dataset("d.npz", class_vectors="words.txt")


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.mat", "v73.mat"])
def test_file_truncated_at_any_offset_is_rejected(tmp_path, name):
    np.save("a.npy", IMAGE)
    np.savez("a.npz", image=IMAGE)
    savemat("a.mat", {"image": IMAGE, "labels": IDS})
    save_mat73(tmp_path / "v73.mat", {"image": IMAGE})
    contents = (tmp_path / name).read_bytes()
    for length in np.linspace(10, len(contents) - 1, 12, dtype=int):
        (tmp_path / name).write_bytes(contents[:length])
        with pytest.raises(InputError, match="truncated"):
            load_dataset(name)


def test_pickles_are_rejected(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(IMAGE))
    np.save("a.npy", {"image": IMAGE})
    np.savez("a.npz", image=make_cell(IMAGE, TEXT))
    for name in ("a.pkl", "a.npy", "a.npz"):
        with pytest.raises(InputError, match="pickle"):
            load_dataset(name)


def test_small_files_that_declare_huge_arrays_are_rejected(tmp_path):
    header = io.BytesIO()
    declaration = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 500)}
    np.lib.format.write_array_header_1_0(header, declaration)
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("image.npy", header.getvalue())
    with pytest.importorskip("h5py").File("a.h5", "w") as file:
        file.create_dataset("image", declaration["shape"], "f4", chunks=True)
    savemat("a.mat", {"image": IMAGE})
    sizes = [np.array(shape, np.int32).tobytes() for shape in (IMAGE.shape, declaration["shape"])]
    (tmp_path / "a.mat").write_bytes((tmp_path / "a.mat").read_bytes().replace(*sizes))
    for name in ("a.npy", "a.npz", "a.h5", "a.mat"):
        with pytest.raises(InputError, match=r"declares an array of shape \(1000000, 500\)"):
            load_dataset(name)


BITS = np.array([[0, 0, 0, 0, 1, 1, 1, 1, 1, 0], [1, 0, 0, 0, 0, 0, 0, 0, 0, 1]])
PACKED = np.array([[0x0F, 0x80], [0x80, 0x40]], np.uint8)


@pytest.mark.parametrize(
    ("array", "packed", "bits"),
    [
        (BITS, None, 10),
        (BITS.T.astype(bool), None, 10),
        (2.0 * BITS - 1, None, 10),
        (BITS.astype(np.uint8), False, 10),
        (PACKED, True, 16),
        (PACKED.astype(float), True, 16),
        *(
            ((PACKED.astype(int) - 128).astype(dtype), True, 16)
            for dtype in ("i1", "i2", "i8", "f8")
        ),
    ],
)
def test_read_codes_packs_every_code_format(array, packed, bits):
    np.save("codes.npy", array)
    savemat("codes.mat", {"B": array, "other": 1})
    for name in ("codes.npy", "codes.mat:B"):
        np.testing.assert_equal(read_codes(name, items=2, packed=packed), (PACKED, bits))


@pytest.mark.parametrize(
    ("array", "message"),
    [(BITS.astype(np.uint8), "--packed"), (BITS / 2, "holds 0.5"), (BITS[:1], "there are 2 items")],
)
def test_read_codes_rejects_ambiguous_or_invalid_input(array, message):
    np.save("codes.npy", array)
    with pytest.raises(InputError, match=message):
        read_codes("codes.npy", items=2)


@pytest.mark.parametrize(
    "name", ["wiki-v73.mat", "wiki-cells.mat", "wiki-two-label-forms.mat", "original"]
)
def test_wiki_layouts_give_the_same_dataset(real_data, name):
    wiki, other = (load_dataset(real_data / "wiki" / file_name) for file_name in ("wiki.mat", name))
    assert (len(wiki.train), len(wiki.query), wiki.labels.shape[1]) == (2173, 693, 10)
    np.testing.assert_equal((other.views, other.labels), (wiki.views, wiki.labels))
    if name != "wiki-cells.mat":
        np.testing.assert_equal((other.train, other.query), (wiki.train, wiki.query))


def test_published_codes_give_the_published_precision_at_1(real_data):
    directory = real_data / "cifar10-codes"
    words, labels = {}, {}
    for part in ("test", "train"):
        labels[part] = read_array(directory / f"{part}-label.txt").ravel()
        codes, bits = read_codes(directory / f"binary-{part}.mat", items=len(labels[part]))
        words[part] = np.pad(codes, ((0, 0), (0, 2))).view(np.uint64).ravel()
    nearest = [np.bitwise_count(word ^ words["train"]).argmin() for word in words["test"]]
    assert (bits, (labels["train"][nearest] == labels["test"]).mean()) == (48, 0.8952)
