"""Image lists: text files whose lines are a path followed by 0/1 labels or a class id."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from jhash.data import duplicates
from jhash.data.labels import are_integers, check_same_first_id
from jhash.data.readers.number_cells import is_number
from jhash.data.readers.text_table import open_text
from jhash.errors import InputError
from jhash.storage.paths import PathLike, get_local_path

# In the order in which the parts become rows.
_LIST_NAMES = {"train": "train.txt", "database": "database.txt", "query": "test.txt"}
_WIKI_LIST_NAMES = {"train": "trainset_txt_img_cat.list", "query": "testset_txt_img_cat.list"}


class ImageLists(NamedTuple):
    """Image paths `[n]` as written, labels `[n, 1]` or `[n, classes]`, and row indices by part."""

    paths: np.ndarray
    labels: np.ndarray
    split: dict[str, np.ndarray]


def read_image_list(path: PathLike) -> tuple[list[str], np.ndarray]:
    """Returns the paths in the list at `path`, and their labels `[n, 1]` or `[n, classes]`."""
    with open_text(path) as file:
        lines = [(number, line.strip()) for number, line in enumerate(file, 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty; give one line for each image: its path and its labels")
    names, labels = [], list[list[str]]()
    for number, line in lines:
        # A path may contain spaces, so the labels are counted from the right.
        cells = line.split()
        first = len(cells)
        while first > 1 and (cells[first - 1] in "01" or are_integers([cells[first - 1]])):
            first -= 1
        label_count = len(cells) - first
        if not label_count or (labels and label_count != len(labels[0])):
            raise InputError(
                f"{path}, line {number}: {label_count} labels; give a path, then "
                f"{len(labels[0]) if labels else 'its'} labels as numbers, separated by spaces"
            )
        names.append(line.rsplit(maxsplit=label_count)[0])
        labels.append(cells[first:])
    return names, np.array(labels, np.int64)


def has_image_lists(directory: Path) -> bool:
    """Returns True if `directory` has train.txt and test.txt, and their lines start with paths."""
    if not all((directory / _LIST_NAMES[part]).is_file() for part in ("train", "query")):
        return False
    with open_text(directory / _LIST_NAMES["train"]) as file:
        first_line = next(filter(str.strip, file), "")
    return not all(map(is_number, first_line.split())) or not first_line


def read_split_lists(path: PathLike, merge_train: bool = True) -> ImageLists | None:
    """Reads one list file, or a directory with two or all of train.txt, database.txt and test.txt.

    Returns None for any other directory. A query whose path is in another list is an error.

    Args:
        merge_train: whether training images that are all in the database get one row, not two.
    """
    path = get_local_path(path)
    if path.is_file():
        names, labels = read_image_list(path)
        return ImageLists(np.array(names), labels, {})
    files = {part: path / name for part, name in _LIST_NAMES.items() if (path / name).is_file()}
    if len(files) < 2:
        return None
    lists = {part: read_image_list(file) for part, file in files.items()}
    widths = {files[part].name: labels.shape[1] for part, (_, labels) in lists.items()}
    if len(set(widths.values())) > 1:
        raise InputError(f"the lists in {path} have different numbers of labels a line: {widths}")
    check_same_first_id({part: labels for part, (_, labels) in lists.items()}, has_flag=False)
    paths = np.concatenate([names for names, _ in lists.values()])
    labels = np.concatenate([labels for _, labels in lists.values()])
    ends = np.cumsum([len(names) for names, _ in lists.values()])
    split = dict(zip(lists, np.split(np.arange(len(paths)), ends[:-1]), strict=True))
    canonical_paths = np.array([Path(name.replace("\\", "/")).as_posix() for name in paths])
    hashes = duplicates.compute_row_hashes([canonical_paths])
    if "query" in split:
        duplicates.check_queries_are_new(hashes, split, paths)
    if not merge_train:
        return ImageLists(paths, labels, split)
    rows, split = duplicates.merge_train_into_database(hashes, split)
    return ImageLists(paths[rows], labels[rows], split)


def read_wiki_lists(directory: Path) -> tuple[dict[str, np.ndarray], list[str] | None] | None:
    """Returns the labels by part and the class names of the original Wiki set, or else None."""
    files = {part: directory / name for part, name in _WIKI_LIST_NAMES.items()}
    if not all(file.is_file() for file in files.values()):
        return None
    labels = {part: read_image_list(file)[1] for part, file in files.items()}
    if not (directory / "categories.list").is_file():
        return labels, None
    with open_text(directory / "categories.list") as file:
        return labels, file.read().split()
