"""The image files under a directory, and the classes and split that its subdirectories give."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jhash.errors import InputError

# HEIC cannot be decoded. It is listed so that such files get a warning and are not ignored.
_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jfif|png|webp|tiff?|bmp|gif|avif|p[bgpn]m|jp2|hei[cf])$", re.IGNORECASE
)
# The part of the split that a directory name denotes. Of several query directories, the first in
# this order holds the queries.
_SPLIT_PARTS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("database", "db", "gallery", "retrieval"), "database"),
    **dict.fromkeys(("query", "queries", "test", "testing"), "query"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "query"),
}
_FILLER_WORDS = re.compile(r"set|data(?!base)|split|images?|imgs?|photos?")

type Hierarchy = Sequence[tuple[str, ...]]  # The names of each image's parent directories.


def find_images(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields the images under `directory`, sorted by name. Follows symlinks, except in cycles."""
    if (real_path := directory.resolve()) in ancestors:
        return
    for entry in sorted(directory.iterdir()):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from find_images(entry, ancestors | {real_path})
        elif _IMAGE_SUFFIX.search(entry.name):
            yield entry


def infer_classes_and_split(
    directory: Path, relative_paths: Sequence[Path]
) -> tuple[list[str], dict[str, np.ndarray]]:
    """Returns each image's class name, or "" for none, and the row indices of each split part.

    The layouts are CLASS/, SPLIT/CLASS/ and CLASS/SPLIT/. With the first, the split is empty.
    """
    hierarchy = _remove_common_prefix([path.parent.parts for path in relative_paths])
    for depth in (0, 1):
        if keywords := _find_split_keywords(directory, hierarchy, depth):
            break
    else:
        return _get_level(hierarchy, 0), {}
    split = _build_split(directory, [keywords[name] for name in _get_level(hierarchy, depth)])
    other_levels = [names[:depth] + names[depth + 1 :] for names in hierarchy]
    class_names = _get_level(_remove_common_prefix(other_levels), 0)
    _check_query_labels(directory, relative_paths, np.array(class_names), split["query"])
    return class_names, split


def _remove_common_prefix(hierarchy: Hierarchy) -> Hierarchy:
    """Removes the directories that contain every image, such as images/."""
    common_depth = len(Path(os.path.commonpath([Path(*names) for names in set(hierarchy)])).parts)
    return [names[common_depth:] for names in hierarchy]


def _get_level(hierarchy: Hierarchy, depth: int) -> list[str]:
    return [names[depth] if depth < len(names) else "" for names in hierarchy]


def _find_split_keywords(directory: Path, hierarchy: Hierarchy, depth: int) -> dict[str, str]:
    """Returns the key of `_SPLIT_PARTS` for each name at `depth`, if that level is a split."""
    names = sorted(set(_get_level(hierarchy, depth)))
    words = {name: re.findall(r"[^\W\d_]+", name.lower()) for name in names if name}
    # A word that several directories share, as in seg_train and seg_test, is a prefix or suffix.
    split_words = [set(each) for each in words.values() if _SPLIT_PARTS.keys() & set(each)]
    affixes = set.intersection(*split_words) - _SPLIT_PARTS.keys() if split_words[1:] else set()
    keywords = {}
    for name, name_words in words.items():
        keyword = _FILLER_WORDS.sub("", "".join(word for word in name_words if word not in affixes))
        if keyword in _SPLIT_PARTS:
            keywords[name] = keyword
    other_names = [name for name in names if name not in keywords]
    if not other_names and len(set(keywords.values())) > 1:
        return keywords
    # "train" and "gallery" are also class names, so they alone do not indicate a split.
    has_query_pair = len(set(keywords.values())) > 1 and any(
        _SPLIT_PARTS[keyword] == "query" for keyword in keywords.values()
    )
    subdirectories = {each[:2] for each in hierarchy if each[1:] and each[0] in keywords}
    has_classes = depth == 0 and len(subdirectories) > len(keywords)
    if has_query_pair or has_classes or (depth == 0 and not other_names):
        other = "has no query directory"
        if other_names:
            other = (
                f"also has {other_names[0]}/" if other_names[0] else "also has images outside it"
            )
        raise InputError(
            f"{directory} has a split ({', '.join(f'{name}/' for name in keywords)}) but {other}; "
            "keep only train/, test/ and optionally database/, or rename those that are classes"
        )
    return {}


def _build_split(directory: Path, row_keywords: Sequence[str]) -> dict[str, np.ndarray]:
    present = sorted(set(row_keywords), key=list(_SPLIT_PARTS).index)
    keywords_by_part = {
        part: [keyword for keyword in present if _SPLIT_PARTS[keyword] == part]
        for part in ("train", "database", "query")
    }
    if not keywords_by_part["query"]:
        raise InputError(
            f"{directory} has a split ({', '.join(present)}) but no query directory; "
            "add test/, or give one of its subdirectories"
        )
    del keywords_by_part["query"][1:]
    return {
        part: np.flatnonzero(np.isin(row_keywords, keywords))
        for part, keywords in keywords_by_part.items()
        if keywords
    }


def _check_query_labels(
    directory: Path, relative_paths: Sequence[Path], class_names: np.ndarray, query: np.ndarray
) -> None:
    other_classes = set(np.delete(class_names, query).tolist()) - {""}
    query_classes = set(class_names[query].tolist())
    # A single unknown subdirectory, such as test/images/, is a container and not a class.
    is_container = len(query_classes) == 1 and not query_classes & other_classes
    if other_classes and (is_container or "" in query_classes):
        row = query[np.argmax(class_names[query] == "")]
        raise InputError(
            f"the query {relative_paths[row]} in {directory} has no class label; put each query "
            f"in a class directory, such as {min(other_classes)}/, or give only the labelled part"
        )
