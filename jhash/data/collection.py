"""Reading images and texts from directories, a table or lists, as a Dataset with no features."""

import collections
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jhash import limits
from jhash.data import duplicates, file_copies
from jhash.data.dataset import Dataset
from jhash.data.image_directory import find_images, infer_classes_and_split
from jhash.data.label_cells import parse_detail_cells, parse_label_cells
from jhash.data.readers.text_table import read_table
from jhash.data.split_lists import ImageLists, read_split_lists
from jhash.errors import InputError
from jhash.storage.paths import PathLike, get_local_path

# For each field, the first of these columns that has a non-empty cell is used.
_COLUMN_NAMES = (
    ("image", "photo", "path", "file", "filename"),
    ("text", "caption", "tags"),
    ("labels", "class", "category"),
    ("id",),
)
HEADER_NAMES = tuple(name for names in _COLUMN_NAMES for name in names)
_ABSOLUTE_PATH = re.compile(r"/|[A-Za-z]:/")
_ROOT_SAMPLE_SIZE = 100
# A benchmark's published lists must load unedited, even if a few of its images are identical.
_MAX_LISTED_COPY_FRACTION = 0.01


def read_collection(
    path: PathLike,
    root: PathLike | None = None,
    *,
    id_column: str | None = None,
    detail_columns: Sequence[str] | None = (),
    with_labels: bool = True,
) -> Dataset:
    """Returns the ids, paths, captions, labels and split of the items at `path`.

    Args:
        path: A directory of images or of class directories; a CSV or TSV file with any of the
            columns image, text, labels and id; a .txt list of `path 0 1 0` lines; or a directory
            with two or all of the lists train.txt, database.txt and test.txt.
        root: The directory that holds the images of a table or list; by default, that file's own.
            If given, it also replaces the leading directories of absolute paths.
        id_column: The table's column of ids, if it is not named id.
        detail_columns: Columns of the table to keep in `Dataset.details`.
        with_labels: If False, as for indexing, labels and split directories are ignored, and a row
            with no image must have an id if any other row has one.
    """
    source = get_local_path(path)
    if not source.exists():
        raise InputError(f"{source} does not exist; check the path")
    if isinstance(detail_columns, str):
        detail_columns = [detail_columns]
    if source.is_file() and source.suffix.lower() in (".csv", ".tsv"):
        return _read_table(source, root, id_column, detail_columns or (), with_labels)
    if source.is_file() and source.suffix.lower() not in (".txt", ".list"):
        raise InputError(f"{source} is not a collection; give a directory, .csv table or .txt list")
    if id_column or detail_columns:
        raise InputError(
            f"{source} has no columns, but id_column={id_column!r} and "
            f"detail_columns={detail_columns!r}; give a .csv table, or omit them"
        )
    if lists := read_split_lists(source):
        return _convert_lists(lists, source, root, with_labels)
    return _read_directory(source, with_labels)


def _read_directory(directory: Path, with_labels: bool) -> Dataset:
    directory = directory.resolve()
    relative_paths = [path.relative_to(directory) for path in find_images(directory)]
    if not relative_paths:
        raise InputError(f"{directory} holds no images; give a directory that does or a .csv table")
    ids = _deduplicate_ids([_escape_filename(path.as_posix()) for path in relative_paths])
    paths = np.array([str(directory / path) for path in relative_paths])
    if not with_labels:
        return Dataset({}, ids=ids, paths=paths)
    class_names, split = infer_classes_and_split(directory, relative_paths)
    labels = np.array([*map(_escape_filename, class_names)]) if any(class_names) else None
    return _build_split_dataset(ids, paths, labels, split, max_copy_fraction=0)


def _convert_lists(
    lists: ImageLists, source: Path, root: PathLike | None, with_labels: bool
) -> Dataset:
    names = lists.paths.tolist()
    ids, paths = _deduplicate_ids(names), _resolve_image_paths(names, source, root)
    if not with_labels:
        return Dataset({}, ids=ids, paths=paths)
    return _build_split_dataset(ids, paths, lists.labels, lists.split, _MAX_LISTED_COPY_FRACTION)


def _build_split_dataset(
    ids: np.ndarray,
    paths: np.ndarray,
    labels: np.ndarray | None,
    split: dict[str, np.ndarray],
    max_copy_fraction: float,
) -> Dataset:
    """Rejects a query that is the file of a row of another part, a link to it or a copy of it."""
    if "query" in split:
        real_paths = np.array([os.path.realpath(path) for path in paths.tolist()])
        duplicates.check_queries_are_new(duplicates.compute_row_hashes([real_paths]), split, ids)
        file_copies.check_query_files(paths.tolist(), split, ids, max_copy_fraction)
    return Dataset({}, labels=labels, ids=ids, paths=paths, **split)  # type: ignore[arg-type]


def _read_table(
    path: Path,
    root: PathLike | None,
    id_column: str | None,
    detail_columns: Sequence[str],
    with_labels: bool,
) -> Dataset:
    table = read_table(path, HEADER_NAMES)
    images, texts, labels, ids = (
        next((table[name] for name in names if any(table.get(name, ()))), None)
        for names in _COLUMN_NAMES
    )
    if not (images or texts):
        raise InputError(f"{path} has no images and no texts; fill a column named image or text")
    if texts:
        # A NumPy string array pads every caption to the length of the longest.
        byte_count = 4 * len(texts) * max(map(len, texts))
        limits.check_memory(f"storing the texts of {path}", byte_count, "shorten the longest ones")
    columns = _read_required_columns(path, [*filter(None, [id_column]), *detail_columns])
    ids = columns[id_column] if id_column else ids
    if ids and not with_labels:
        _check_ids_present(path, ids, images)
    if ids:  # An empty cell gets the default id.
        ids = [cell or (images and images[row]) or str(row) for row, cell in enumerate(ids)]
    names = ids or images
    return Dataset(
        {},
        labels=parse_label_cells(labels, str(path)) if labels and with_labels else None,
        ids=_deduplicate_ids(names) if names else np.arange(len(texts or ())),
        captions=np.array(texts) if texts else None,
        paths=_resolve_image_paths(images, path, root) if images else None,
        details={name: parse_detail_cells(columns[name]) for name in detail_columns},
    )


def _check_ids_present(path: Path, ids: Sequence[str], images: Sequence[str] | None) -> None:
    """Rejects a row whose id would be its row index, which an indexed item may have as its id."""
    for row, cell in enumerate(ids):
        if not (cell or (images and images[row])):
            raise InputError(f"row {row} of {path} has no id; fill it in, or remove the row")


def _read_required_columns(path: Path, names: Sequence[str]) -> dict[str, list[str]]:
    columns = read_table(path, names) if names else {}
    if missing := [name for name in names if name not in columns]:
        raise InputError(f"{path} has no column {missing[0]!r}; check its header row")
    return columns


def _resolve_image_paths(names: Sequence[str], source: Path, root: PathLike | None) -> np.ndarray:
    """Returns absolute paths for POSIX or Windows `names`. An empty name stays empty."""
    default_root = source if source.is_dir() else source.parent
    directory = (get_local_path(root) if root else default_root).resolve()
    names = [name.replace("\\", "/") for name in names]
    if root and (absolute_names := sorted(set(filter(_ABSOLUTE_PATH.match, names)))):
        relative_names = _relativize_paths(absolute_names, directory)
        names = [relative_names.get(name, name) for name in names]
    return np.array([name and _join_path(directory, name) for name in names])


def _join_path(directory: Path, name: str) -> str:
    """Resolves `..`, so that two spellings of one file's path are equal."""
    path = directory / name
    return str(path.parent.resolve() / path.name if ".." in path.parts else path)


def _relativize_paths(absolute_names: Sequence[str], root: Path) -> dict[str, str]:
    """Maps each name to a path under `root`, by removing equally many leading components."""
    components = [name.split("/") for name in absolute_names]
    sample = components[:: -(-len(components) // _ROOT_SAMPLE_SIZE)]
    match_counts = {
        depth: sum(root.joinpath(*parts[depth:]).is_file() for parts in sample)
        for depth in range(1, max(map(len, components)))
    }
    for depth in sorted(match_counts, key=lambda depth: -match_counts[depth]):
        relative_names = ["/".join(parts[depth:]) for parts in components]
        # Removing too many components would map cat/1.jpg and dog/1.jpg to one file.
        if match_counts[depth] and len(set(relative_names) - {""}) == len(absolute_names):
            return dict(zip(absolute_names, relative_names, strict=True))
    if any(Path("/".join(parts)).is_file() for parts in sample):
        return {}
    raise InputError(
        f"the image paths are absolute, such as {absolute_names[0]}, and neither they nor their "
        f"last components exist under root={root}; give the directory that holds the images"
    )


def _escape_filename(name: str) -> str:
    r"""Returns `name` as valid Unicode: a byte that is not UTF-8 becomes an escape such as \xe9."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _deduplicate_ids(names: Sequence[str]) -> np.ndarray:
    """Returns `names` as unique ids: the second a.jpg becomes a.jpg#2, unless that id is in use."""
    original_names = set(names)
    counts = collections.Counter[str]()
    ids = []
    for name in names:
        counts[name] += 1
        while counts[name] > 1 and f"{name}#{counts[name]}" in original_names:
            counts[name] += 1
        ids.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return np.array(ids)
