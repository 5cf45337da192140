"""Matching of rows, columns and classes across the files of one data set."""

import numpy as np
import pytest
from scipy.io import savemat

from jhash.data import label_matrix, load_dataset, read_scoring_files
from jhash.errors import InputError, JhashWarning

FEATURES = "id,f0,f1\na,1,0.5\nb,2,0.5\nc,3,0.5\nd,4,0.5\n"
NAMES = "cat\ndog\nfox\nowl\n"
RNG = np.random.default_rng(0)

pytestmark = pytest.mark.usefixtures("write_file")


def get_label_names(data):
    return data.class_names[data.labels.argmax(axis=1)].tolist()


@pytest.mark.parametrize("ids", ["dbca", "DBCA", [f"images/{name}.jpg" for name in "dbca"]])
def test_label_rows_are_matched_by_id(write_file, ids):
    write_file(FEATURES, "set/features.csv")
    rows = "".join(
        f"{i},{name}\n" for i, name in zip(ids, ["owl", "dog", "fox", "cat"], strict=True)
    )
    write_file("id,label\n" + rows, "set/labels.csv")
    np.savez("set.npz", image=np.eye(4), ids=list("abcd"))
    for name in ("set/features.csv", "set.npz"):
        assert get_label_names(load_dataset(name, labels="set/labels.csv")) == NAMES.split()
    data = load_dataset("set")
    assert (get_label_names(data), data.ids.tolist()) == (NAMES.split(), list("abcd"))


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (FEATURES, "id,label\nd,x\nb,x\ne,y\na,y\n", "has the id 'c'"),
        (FEATURES, "id,label\nw,x\nx,x\ny,y\nz,y\n", "has the id 'a'"),
        (",f0,f1\n2,1,1\n0,2,2\n1,3,3\n", ",label\n0,x\n1,y\n2,y\n", "different orders"),
    ],
)
def test_unmatched_ids_are_rejected(write_file, features, labels, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_file(features, "x.csv"), labels=write_file(labels))


def test_rows_are_matched_by_the_id_column_that_both_files_have(write_file):
    features = write_file("id,sku,f0\na,s1,1.5\nb,s2,2.5\n", "x.csv")
    data = load_dataset(features, labels=write_file("id,label\nb,dog\na,cat\n"), id_column="sku")
    assert (get_label_names(data), data.ids.tolist()) == (["cat", "dog"], ["s1", "s2"])


def test_reordering_is_rejected_if_another_file_has_no_ids(write_file):
    np.save("x.npy", np.eye(4))
    labels = write_file("id,label\nd,x\nb,x\nc,y\na,y\n")
    with pytest.raises(InputError, match=r"x.npy has no ids"):
        load_dataset("x.npy", text=write_file(FEATURES, "t.csv"), labels=labels)


def test_rows_and_columns_of_split_parts_are_matched_by_name(write_file):
    write_file("id,a,b\np,1,2\nq,3,4\nr,5,6\n", "x1.csv")
    write_file("b,id,a\n8,s,7\n10,t,9\n", "x2.csv")
    write_file("id,cat,dog\nr,1,0\nq,0,1\np,1,0\n", "y1.csv")
    for text in ("id,dog,cat\nt,0,1\ns,1,0\n", "id,label\nt,cat\ns,dog\n"):
        data = load_dataset(image="x1.csv,x2.csv", labels="y1.csv," + write_file(text))
        assert data.views["image"].ravel().tolist() == list(range(1, 11))
        assert get_label_names(data) == ["cat", "dog", "cat", "dog", "cat"]
        assert (data.ids.tolist(), data.query.tolist()) == (list("pqrst"), [3, 4])
    with pytest.raises(InputError, match="has the column b"):
        load_dataset(image="x1.csv," + write_file("id,a,c\ns,7,8\n"))


@pytest.mark.parametrize(
    ("labels", "name", "text"),
    [
        ("0 1 2 3", "names.txt", NAMES),
        ("1 2 3 4", "names.txt", NAMES),
        ("0 1 2 3", "names.txt", "class\n" + NAMES),
        ("1 2 3 4", "names.csv", "name\n" + NAMES),
        ("0 1 2 3", "names.csv", "cat,dog,fox,owl\n"),
        ("1 2 3 4", "names.txt", "1 cat\n2 dog\n3 fox\n4 owl\n5 yak\n"),
        ("0 1 2 3", "names.csv", "Classes\nSaved,today\nid,name\n0,cat\n1,dog\n2,fox\n3,owl\n"),
        ("7 3 9 5", "names.csv", "class_id,name\n3,dog\n5,owl\n7,cat\n9,fox\n"),
        ("1 2 3 4", "names.csv", "dog,2\ncat,1\nyak,0\nfox,3\nowl,4\n"),
    ],
)
def test_class_ids_map_to_their_names(write_file, labels, name, text):
    labels = write_file(labels.replace(" ", "\n"), "y.txt")
    data = load_dataset(write_file(FEATURES), labels=labels, class_names=write_file(text, name))
    assert get_label_names(data) == NAMES.split()


@pytest.mark.parametrize(
    ("labels", "first", "name"), [("1231", 0, "dog"), ("1231", 1, "cat"), ("0120", 0, "cat")]
)
def test_ambiguous_first_class_id_needs_the_argument(write_file, labels, first, name):
    files = {
        "labels": write_file("\n".join(labels), "y.txt"),
        "class_names": write_file(NAMES, "n.txt"),
    }
    with pytest.raises(InputError, match="--first_class_id=0"):
        load_dataset(write_file(FEATURES), **files)
    assert get_label_names(load_dataset("table.csv", **files, first_class_id=first))[0] == name


def test_parts_with_different_first_class_ids_are_rejected():
    arrays = {
        "I_tr": RNG.normal(size=(4, 3)),
        "I_te": RNG.normal(size=(2, 3)),
        "L_tr": np.arange(4),
    }
    np.savez("a.npz", **arrays, L_te=[2, 4])
    with pytest.raises(InputError, match="counts from 0 and the other from 1"):
        load_dataset("a.npz")
    assert load_dataset("a.npz", first_class_id=0).labels.shape == (6, 5)
    np.savez("zero_shot.npz", **arrays, L_te=[4, 4])
    assert load_dataset("zero_shot.npz").labels.shape == (6, 5)


def test_numeric_class_names_are_matched_to_equal_ids():
    np.savez("a.npz", image=np.eye(3, 2), labels=[10, 20, 10], class_names=["20", "10"])
    assert get_label_names(load_dataset("a.npz")) == ["10", "20", "10"]


def test_query_ids_are_matched_to_the_columns_of_a_database_matrix():
    arrays = {"I_tr": np.eye(4, 3), "I_te": np.ones((2, 3)), "L_tr": np.eye(4), "L_te": [1, 3]}
    savemat("a.mat", arrays)
    np.savez("a.npz", **arrays)
    assert load_dataset("a.mat").labels[4:].argmax(axis=1).tolist() == [0, 2]
    _, (labels, _), _ = read_scoring_files(
        ("a.mat:I_te", "a.mat:I_tr"), ("a.mat:L_te", "a.mat:L_tr")
    )
    assert labels.argmax(axis=1).tolist() == [0, 2]
    with pytest.raises(InputError, match="--first_class_id"):
        load_dataset("a.npz")


def test_unnamed_class_vectors_follow_the_class_names_file(write_file):
    labels = write_file("owl,cat,dog,fox\n0,1,0,0\n0,0,1,0\n0,0,0,1\n1,0,0,0\n", "y.csv")
    np.save("v.npy", vectors := RNG.normal(size=(4, 2)))
    files = {"labels": labels, "class_names": write_file(NAMES, "n.txt"), "class_vectors": "v.npy"}
    data = load_dataset(write_file(FEATURES), **files)
    np.testing.assert_array_equal(data.class_vectors[data.labels.argmax(axis=1)], vectors)
    np.savez("a.npz", image=np.eye(4), labels=np.eye(4), class_names=["1", "10", "2", "3"])
    data = load_dataset("a.npz", class_vectors="v.npy")
    np.testing.assert_array_equal(data.class_vectors, vectors[[0, 3, 1, 2]])


@pytest.mark.parametrize("item_count", [3, 8])
def test_one_hot_labels_show_their_own_orientation(item_count):
    labels = np.eye(3)[[0, 0, 2, 1, 1, 2, 0, 1][:item_count]]
    np.savez("a.npz", image=RNG.normal(size=(item_count, 3)), labels=labels.T)
    np.testing.assert_array_equal(load_dataset("a.npz").labels, labels)


def test_matlab_ids_count_from_one_with_unlabelled_items_and_unseen_classes():
    arrays = {"image": np.eye(4, 3), "labels": [1, -1, 2, 3], "unseen": [3]}
    savemat("a.mat", arrays | {"class_names": np.array(NAMES.split(), object)})
    data = load_dataset("a.mat")
    assert data.labels.tolist() == [[1, 0, 0, 0], [0] * 4, [0, 1, 0, 0], [0, 0, 1, 0]]
    assert data.class_names[data.unseen].tolist() == ["fox"]


def test_class_names_replace_stored_names_by_id_or_by_name(write_file):
    names = write_file("".join(f"class{index}\n" for index in range(12)), "names.txt")
    stored = sorted(map(str, range(12)))
    np.savez("a.npz", image=np.eye(12), labels=np.eye(12), class_names=stored)
    assert get_label_names(load_dataset("a.npz", class_names=names)) == [
        f"class{i}" for i in stored
    ]
    labels = write_file("owl,cat,dog,fox\n0,1,0,0\n0,0,1,0\n0,0,0,1\n1,0,0,0\n", "y.csv")
    data = load_dataset(write_file(FEATURES), labels=labels, class_names=write_file(NAMES, "n.txt"))
    assert get_label_names(data) == NAMES.split()
    assert label_matrix(["10", "2"])[0].tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("labels", "vectors"),
    [
        ("cat dog cat dog", "name,v0,v1\ndog,3.5,4\ncat,1.5,2\n"),
        ("cat dog cat dog", "class,v0,v1\nyak,0,0\nDog,3.5,4\nCat,1.5,2\n"),
        ("cat dog cat dog", "dog,3.5,4\ncat,1.5,2\n"),
        ("cat dog cat dog", "dog,cat\n3.5,1.5\n4,2\n"),
        ("1 2 1 2", "class_id,v0,v1\n2,3.5,4\n1,1.5,2\n"),
    ],
)
def test_class_vectors_are_matched_by_name(write_file, labels, vectors):
    labels = write_file("label\n" + labels.replace(" ", "\n"), "y.csv")
    data = load_dataset(
        write_file(FEATURES), labels=labels, class_vectors=write_file(vectors, "v.csv")
    )
    assert data.class_vectors[data.labels.argmax(axis=1)].tolist() == [[1.5, 2], [3.5, 4]] * 2


@pytest.mark.parametrize("class_width", [3, 5])
@pytest.mark.parametrize("transpose", [np.asarray, np.transpose])
def test_square_arrays_and_class_vectors_follow_the_other_arrays(transpose, class_width):
    image, text, vectors = (RNG.normal(size=s) for s in ((16, 6), (16, 10), (3, class_width)))
    labels = np.arange(16) % 3
    arrays = {"I_tr": image[:10], "I_te": image[10:], "T_tr": text[:10], "T_te": text[10:]}
    arrays = {key: transpose(array) for key, array in (arrays | {"class_vectors": vectors}).items()}
    savemat("a.mat", arrays | {"L_tr": labels[:10] + 1, "L_te": labels[10:] + 1})
    data = load_dataset("a.mat")
    np.testing.assert_equal(
        (data.views, data.class_vectors), ({"image": image, "text": text}, vectors)
    )


def test_items_as_decides_what_the_shapes_leave_open():
    square, other = RNG.normal(size=(6, 6)), RNG.normal(size=(6, 4))
    np.savez("a.npz", image=square.T, text=other.T, view_audio=other, labels=np.arange(6))
    with pytest.raises(InputError, match=r"image is square.*--items_as"):
        load_dataset("a.npz")
    np.testing.assert_array_equal(load_dataset("a.npz", items_as="columns").views["image"], square)
    np.save("b.npy", other.T)
    np.testing.assert_array_equal(load_dataset("b.npy", items_as="columns").views["image"], other)


def test_square_query_codes_follow_the_database_codes():
    bits = RNG.integers(2, size=(36, 16)).astype(float)
    savemat("a.mat", {"q": bits[:16].T, "b": bits[16:].T, "ql": np.arange(16), "bl": np.arange(20)})
    for label_paths in (("a.mat:ql", "a.mat:bl"), (None, None)):
        codes, _, _ = read_scoring_files(("a.mat:q", "a.mat:b"), label_paths)
        np.testing.assert_array_equal(np.concatenate(codes), np.packbits(bits == 1, axis=1))


def test_byte_convention_is_decided_once_for_query_and_database_codes():
    np.save("q.npy", np.array([[0, 127]]))
    np.savetxt("b.csv", [[0, 127], [-128, 5]], "%d", ",")
    codes, _, _ = read_scoring_files(("q.npy", "b.csv"), (None, None), packed=True)
    assert [part.tolist() for part in codes] == [[[128, 255]], [[128, 255], [0, 133]]]


def test_queries_copied_from_the_training_rows_are_detected(write_file):
    rows = RNG.normal(size=(30, 4))
    np.savez("a.npz", train=rows[:20], copies=rows[:5], few=rows[19:])
    with pytest.raises(InputError, match="5 of the 5 queries are also train items"):
        load_dataset("a.npz", image="train,copies")
    with pytest.warns(JhashWarning, match="1 of the 11 queries"):
        load_dataset("a.npz", image="train,few")
    queries = write_file("id,f0,f1\nx,7,7\ny,8,8\nb,2,0.5\n", "q.csv")
    with pytest.raises(InputError, match="also train items, such as b"):
        load_dataset(image=f"{write_file(FEATURES)},{queries}")


def test_image_lists_with_a_query_in_train_are_rejected(write_file):
    write_file("a.jpg 0 1\nimages/b.jpg 1 0\n", "train.txt")
    write_file("c.jpg 0 1\n./images/b.jpg 1 0\n", "test.txt")
    with pytest.raises(InputError, match="1 of the 2 queries are also train items"):
        load_dataset(".")
