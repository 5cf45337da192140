import os

import numpy as np
import pytest

from jhash import InputError, read_collection


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def read_directories(directory, layout, **options):
    create_files(directory, *(f"{name}/a.png" for name in layout.split()))
    return read_collection(directory, **options)


def read_csv(directory, text, **options):
    (directory / "items.csv").write_text(text, encoding="utf-8")
    return read_collection(directory / "items.csv", **options)


def get_row_classes(dataset):
    return ["|".join(dataset.class_names[row]) for row in dataset.labels]


def get_directories(dataset, rows):
    return " ".join(item_id.removesuffix("/a.png") for item_id in dataset.ids[rows])


def test_numeric_class_directories_sort_as_numbers(tmp_path):
    dataset = read_directories(tmp_path, " ".join(map(str, range(12))))
    expected = [int(item_id.split("/")[0]) for item_id in dataset.ids]
    assert dataset.labels.argmax(axis=1).tolist() == expected


@pytest.mark.parametrize(
    ("train", "query", "database", "unused"),
    [
        ("train/cat train/dog", "Test/dog", "", ""),
        ("train/cat train/dog", "query/dog", "gallery/cat gallery/dog", ""),
        ("train/cat train/dog", "test/dog", "database/dog", "val/cat"),
        ("seg_train/cat seg_train/dog", "seg_test/dog", "", ""),
        ("training_set/cat training_set/dog", "test_set/dog", "", ""),
        ("x/train2017/cat x/train2017/dog", "x/val2017/dog", "", ""),
        ("train/images/cat train/images/dog", "test/images/dog", "", ""),
        ("cat/train dog/train", "dog/test", "", ""),
    ],
)
def test_split_directories_define_split_and_are_not_classes(
    tmp_path, train, query, database, unused
):
    dataset = read_directories(tmp_path, f"{train} {query} {database} {unused}")
    assert dataset.class_names.tolist() == ["cat", "dog"]
    actual = [get_directories(dataset, getattr(dataset, part)) for part in ("train", "query")]
    assert actual == [train, query]
    assert get_directories(dataset, dataset.database) == (database or train)


@pytest.mark.parametrize(
    "layout", ["bus train truck", "beach gallery train", "bullet_train test_tube", "bus/1 train/1"]
)
def test_class_names_that_resemble_split_names_stay_classes(tmp_path, layout):
    expected = [name.split("/")[0] for name in layout.split()]
    assert get_row_classes(read_directories(tmp_path, layout)) == expected


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("train/cat train/dog test/cat samples", "also has samples/"),
        ("train/cat train/dog holdout/cat", "also has holdout/"),
        ("train/cat train/dog test/cat .", "also has images outside it"),
        ("train/cat train/dog database/cat", "no query directory"),
        ("train/cat train/dog test", "test/a.png .* has no class label"),
        ("train/cat train/dog test/cat test", "test/a.png .* has no class label"),
        ("train/cat train/dog val/images", "val/images/a.png .* has no class label"),
    ],
)
def test_ambiguous_split_directories_are_rejected_unless_labels_are_ignored(
    tmp_path, layout, message
):
    with pytest.raises(InputError, match=message):
        read_directories(tmp_path, layout)
    dataset = read_collection(tmp_path, with_labels=False)
    assert (len(dataset), dataset.labels) == (len(layout.split()), None)


def test_query_that_links_to_training_image_is_rejected(tmp_path):
    create_files(tmp_path, "train/cat/a.png", "test/cat/a.png")
    (tmp_path / "test/cat/b.png").symlink_to(tmp_path / "train/cat/a.png")
    with pytest.raises(InputError, match=r"also train items, such as test/cat/b\.png"):
        read_collection(tmp_path)


@pytest.mark.parametrize("name", ["x/a.png", "./x\\a.png", "y/../x/a.png", "{root}/x/a.png"])
def test_query_list_that_overlaps_train_list_is_rejected(tmp_path, name):
    (tmp_path / "train.txt").write_text("x/a.png 0 1\nx/b.png 1 0\n")
    (tmp_path / "test.txt").write_text(f"{name.format(root=tmp_path)} 0 1\nx/c.png 1 0\n")
    with pytest.raises(InputError, match="1 of the 2 queries are also train items"):
        read_collection(tmp_path)


@pytest.mark.parametrize("prefix", ["/home/author/data/", "D:\\data\\", "/"])
def test_root_replaces_leading_directories_of_absolute_paths(tmp_path, prefix):
    create_files(tmp_path / "root", "cat/1.png", "1.png")
    (tmp_path / "list.txt").write_text(f"{prefix}cat/1.png 0\n{prefix}dog/1.png 1\n")
    dataset = read_collection(tmp_path / "list.txt", root=tmp_path / "root")
    assert dataset.paths.tolist() == [str(tmp_path / f"root/{c}/1.png") for c in ("cat", "dog")]


def test_absolute_paths_outside_root_are_kept_if_they_exist_and_otherwise_rejected(tmp_path):
    create_files(tmp_path, "images/a.png", "root/b.png")
    path = str(tmp_path / "images/a.png")
    assert read_csv(tmp_path, f"image\n{path}\n", root=tmp_path / "root").paths.tolist() == [path]
    with pytest.raises(InputError, match="paths are absolute"):
        read_csv(tmp_path, "image\n/missing/a.png\n", root=tmp_path / "root")


def test_non_utf8_filename_gives_valid_id_and_usable_path(tmp_path):
    create_files(tmp_path, os.fsdecode(b"th\xe9/caf\xe9.png"), "tea/a.png")
    dataset = read_collection(tmp_path)
    assert dataset.ids.tolist() == ["tea/a.png", r"th\xe9/caf\xe9.png"]
    assert dataset.class_names.tolist() == ["tea", r"th\xe9"]
    assert all(map(os.path.isfile, dataset.paths))


def test_rows_that_share_an_image_stay_in_one_split_part(tmp_path):
    rows = (f"{prefix}{index}.png,text\n" for index in range(30) for prefix in ("", "./", "x/../"))
    dataset = read_csv(tmp_path, "image,text\n" + "".join(rows))
    assert len(set(dataset.paths)) == 30
    assert np.bincount(dataset.query // 3)[dataset.query // 3].tolist() == [3] * 9


@pytest.mark.parametrize("cell", ["sea|sky", "sky, sea", "sea;sky", "['sea', 'sky']"])
def test_label_list_in_cell_gives_several_classes(tmp_path, cell):
    dataset = read_csv(tmp_path, f'text,labels\na,sky\nb,"{cell}"\nc,sea\n')
    assert get_row_classes(dataset) == ["sky", "sea|sky", "sea"]


def test_comma_within_class_name_is_kept(tmp_path):
    dataset = read_csv(tmp_path, 'text,labels\na,sky\nb,"crane, bird|sky"\n')
    assert get_row_classes(dataset) == ["sky", "crane, bird|sky"]


def test_ids_are_unique_and_empty_ids_default_to_the_path(tmp_path):
    dataset = read_csv(tmp_path, "id,image\na,1.png\na,2.png\na#2,3.png\n,4.png\n")
    assert dataset.ids.tolist() == ["a", "a#3", "a#2", "4.png"]


def test_id_column_and_detail_columns_are_read(tmp_path):
    text = "Key,text,year,language\n007,red,1999,en\n008,rot,2001,de\n"
    dataset = read_csv(tmp_path, text, id_column="key", detail_columns=["year", "language"])
    assert dataset.ids.tolist() == ["007", "008"]
    details = {name: values.tolist() for name, values in dataset.details.items()}
    assert details == {"year": [1999, 2001], "language": ["en", "de"]}
    with pytest.raises(InputError, match="no column 'author'"):
        read_csv(tmp_path, text, detail_columns=["year", "author"])


def test_collection_without_items_is_rejected(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        read_collection(tmp_path)
    with pytest.raises(InputError, match="no images and no texts"):
        read_csv(tmp_path, "picture,labels\na.png,sky\n")


def test_query_that_copies_training_image_is_rejected(tmp_path):
    create_files(tmp_path, "train/cat/a.png", "train/cat/b.png", "test/cat/c.png")
    prefix = bytes(5000)
    for name, suffix in ("train/cat/a", b"a"), ("train/cat/b", b"b"), ("test/cat/c", b"c"):
        (tmp_path / f"{name}.png").write_bytes(prefix + suffix)
    assert len(read_collection(tmp_path).query) == 1
    (tmp_path / "test/cat/d.png").write_bytes(prefix + b"b")
    with pytest.raises(InputError, match=r"1 of the 2 .* test/cat/d\.png of train/cat/b\.png"):
        read_collection(tmp_path)
    assert len(read_collection(tmp_path, with_labels=False)) == 4


def test_lists_load_with_at_most_one_percent_of_copied_queries(tmp_path):
    (tmp_path / "train.txt").write_text("a.png 0 1\nb.png 1 0\n")
    (tmp_path / "test.txt").write_text("".join(f"q{row}.png 0 1\n" for row in range(100)))
    for name in "a.png", "q7.png":
        (tmp_path / name).write_bytes(b"pixels")
    with pytest.warns(UserWarning, match=r"1 of the 100 .* q7\.png of a\.png"):
        read_collection(tmp_path)
    (tmp_path / "q8.png").write_bytes(b"pixels")
    with pytest.raises(InputError, match="2 of the 100"):
        read_collection(tmp_path)
