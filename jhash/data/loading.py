"""`load_dataset`: from a user's files to a Dataset."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jhash.data import classes, layouts, split_lists
from jhash.data.assembly import Assembly, assemble_roles
from jhash.data.column_roles import ColumnOptions
from jhash.data.dataset import CLASS_FIELDS, SPLIT_FIELDS, Dataset
from jhash.data.field_validation import convert_to_text
from jhash.data.labels import are_integers
from jhash.data.layouts import DETAIL_PREFIX, WHOLE, Parts
from jhash.data.named_arrays import NamedArray
from jhash.data.readers import Reader
from jhash.data.sources import ReadOptions, Source, open_source, path_exists
from jhash.data.word_vectors import is_word_vector_file, read_word_vectors
from jhash.errors import InputError, check_count
from jhash.storage.paths import PathLike, get_local_path

BUNDLED = Path(__file__).parent / "bundled" / "emoji.npz"
_BUNDLED_ENCODERS = {
    "image": json.dumps({"name": "facebook/dinov2-small"}),
    "text": json.dumps({"name": "sentence-transformers/all-MiniLM-L6-v2"}),
}
_CLASS_NAME_KEYS = ("class_names", "class_meaning")
_CLASS_NAME_SUFFIXES = (".txt", ".list", ".names", ".csv", ".tsv")
_ITEM_KEYS = ("ids", "captions", "paths")
# ann-benchmarks' names of distances.
_METRIC_NAMES = {"angular": "cosine", "normalized": "cosine", "dot": "inner_product"}
_METRIC_NAMES |= {"ip": "inner_product", "l2": "euclidean", "inner_product": "inner_product"}
_METRIC_NAMES |= {"cosine": "cosine", "euclidean": "euclidean"}


def load_dataset(
    path: PathLike | None = None,
    *,
    image: PathLike | None = None,
    text: PathLike | None = None,
    labels: PathLike | None = None,
    class_names: PathLike | None = None,
    class_vectors: PathLike | None = None,
    views: Mapping[str, PathLike] | None = None,
    id_column: str | None = None,
    detail_columns: str | Sequence[str] | None = None,
    feature_columns: str | Sequence[str] | None = None,
    first_class_id: int | None = None,
    items_as: str | None = None,
    readers: Sequence[Reader] = (),
) -> Dataset:
    """Loads a file, directory or URL in a layout of docs/data.md; by default, the bundled emoji.

    The arguments from `image` to `views` are each a key or column in `path`, a file, or
    "file:key", and replace what `path` holds.

    Args:
        image, text, labels: may also be a directory or glob of shards, or the parts of a split as
            "train,query" or "train,query,database".
        class_names: may also be a text file with one name on each line.
        class_vectors: may also be a GloVe or word2vec text file, matched by class name.
        views: more views, by name.
        id_column: the column or key of the item ids.
        detail_columns: columns or keys to keep in `Dataset.details`.
        feature_columns: names or wildcard patterns of a table's feature columns.
        first_class_id: the id of the first class (0 or 1), where the labels leave it open.
        items_as: "rows" or "columns", where the shapes leave the features' orientation open.
        readers: more file formats, which take precedence over the built-in ones.
    """
    if reserved_names := {"labels", *_ITEM_KEYS}.intersection(views or {}):
        raise InputError(f"views has the name {min(reserved_names)!r}; choose another")
    if first_class_id is not None:
        check_count("first_class_id", first_class_id, minimum=0)
    arguments = {"image": image, "text": text, **(views or {}), "labels": labels}
    named = {role: str(name) for role, name in arguments.items() if name}
    if path is None and not named:
        path = BUNDLED
    keys = [key for name in (*named.values(), str(path)) for key in _list_possible_keys(name)]
    columns = ColumnOptions(
        id_column, _split_list(detail_columns), _split_list(feature_columns), keys
    )
    options = ReadOptions(readers, columns)
    base, base_key = (None, None) if path is None else open_source(path, options)
    if base_key:
        named.setdefault("image", base_key)

    roles, fields = ({}, {}) if base is None else _read_base(base, named)
    for role, name in named.items():
        roles[role] = _read_named_role(base, name, role, options, fields)
    if base and roles.keys() <= {"labels", "ids", "captions"}:
        # Labels alone are a data set, unless the features may be there under another key.
        has_other_keys = len(base.loaders) > len(roles) + len(fields) or "labels" not in roles
        if has_other_keys or base.path.suffix != ".npz":
            raise base.make_error(
                "has no features under a conventional key",
                "name them with --image or --text, or embed images first",
            )
    assembly = assemble_roles(roles, items_as, first_class_id)
    fields |= _collect_item_fields(assembly, base, columns, fields.pop("details", {}))
    fields |= _collect_split_fields(assembly, fields)

    word_vectors = class_vectors if class_vectors and is_word_vector_file(class_vectors) else None
    if class_vectors:
        fields.pop("class_vectors", None)
    if class_vectors and not word_vectors:
        fields["class_vectors"] = _read_class_vectors(base, str(class_vectors), options)
    user_names = _read_class_names(base, str(class_names), options) if class_names else None
    fields = _match_class_fields(assembly, fields, user_names, bool(class_vectors), first_class_id)
    if path == BUNDLED:
        fields["encoders"] = _BUNDLED_ENCODERS
    replaced = {role for role, name in named.items() if name != role}
    fields["encoders"] = {k: v for k, v in fields.get("encoders", {}).items() if k not in replaced}
    other_roles = ("labels", *_ITEM_KEYS)
    arrays = {role: a.values for role, a in assembly.arrays.items() if role not in other_roles}
    order = sorted(arrays, key=lambda view: (view != "image", view != "text"))
    dataset = Dataset({view: arrays[view] for view in order}, **fields)
    if word_vectors:
        vectors = read_word_vectors(word_vectors, get_class_names(dataset))
        return dataclasses.replace(dataset, class_vectors=vectors)
    return dataset


def get_class_names(dataset: Dataset) -> list[str]:
    """Returns the class names from which to compute class vectors, or raises `InputError`."""
    if dataset.class_names is None or np.char.isdigit(dataset.class_names).all():
        raise InputError("the classes have no names to compute vectors from; give --class_names")
    return dataset.class_names.tolist()


def read_encoders(source: Source) -> dict[str, str]:
    """Returns the encoder specs that `source` records, by view."""
    if source.roles or not source.has_key("encoders"):
        return {}
    stored = source.read_array("encoders")
    try:
        return dict(json.loads(str(stored)))
    except (ValueError, TypeError):
        raise InputError(
            f"encoders in {source.path} is not a JSON object; embed it again"
        ) from None


def _read_base(base: Source, named: dict[str, str]) -> tuple[dict[str, Parts], dict[str, Any]]:
    """Returns the per-item arrays of `base` by role, and its other fields."""
    reserved = {base.find_key([key]) or key for name in named.values() for key in name.split(",")}
    roles: dict[str, Parts] = {}
    fields: dict[str, Any] = {}
    if base.path.is_dir():
        roles, fields = _read_list_files(base.path)
        if "paths" in roles:
            reserved |= {"train", "test", "database"}
    found_roles, used_keys = layouts.read_roles(
        base, {*named, *(roles.keys() & {"labels"})}, reserved
    )
    if base.roles:
        return found_roles, fields
    reserved |= used_keys

    def find_key(*names: str) -> str | None:
        key = base.find_key(names)
        return None if key in reserved else key

    ids = base.item_ids
    for role in _ITEM_KEYS:
        values = ids if role == "ids" else base.read_array(key) if (key := find_key(role)) else None
        if values is not None:
            roles[role] = {WHOLE: NamedArray(np.ravel(values), f"{base.path}:{role}", ids)}
    if key := find_key(*_CLASS_NAME_KEYS):
        fields["class_names"] = _read_class_names(base, key, base.options)
    for field in ("class_vectors", "class_hops"):
        if key := find_key(field):
            fields[field] = base.read_named(key, "classes")
    for field in SPLIT_FIELDS:
        if (key := find_key(field)) and not layouts.holds_features(base, key):
            fields[field] = base.read_named(key)
    if key := find_key("unseen"):
        fields["unseen"] = np.asarray(base.read_array(key))
    if key := find_key("neighbours", "neighbors"):
        fields["neighbours"] = np.asarray(base.read_array(key))
        key = find_key("metric", "distance")
        default = "euclidean" if any(f.suffix == ".ivecs" for f in base.files.values()) else None
        metric = "".join(convert_to_text(np.ravel(base.read_array(key)))) if key else default
        fields["metric"] = _METRIC_NAMES.get(str(metric).lower())
    if encoders := read_encoders(base):
        fields["encoders"] = encoders
    keys = [key for key in base.loaders if key.startswith(DETAIL_PREFIX)]
    if keys and base.path.suffix == ".npz":
        fields["details"] = {key.removeprefix(DETAIL_PREFIX): base.read_array(key) for key in keys}
    return roles | found_roles, fields


def _read_list_files(directory: Path) -> tuple[dict[str, Parts], dict[str, Any]]:
    """Returns the roles and fields that `directory` keeps in image lists, if it has any."""
    if wiki := split_lists.read_wiki_lists(directory):
        parts = {part: NamedArray(labels, str(directory)) for part, labels in wiki[0].items()}
        names = {"class_names": classes.ClassNames(np.array(wiki[1]))} if wiki[1] else {}
        return {"labels": parts}, names
    if not split_lists.has_image_lists(directory):
        return {}, {}
    lists = split_lists.read_split_lists(directory, merge_train=False)
    assert lists is not None
    return {
        role: {part: NamedArray(values[rows], str(directory)) for part, rows in lists.split.items()}
        for role, values in (("labels", lists.labels), ("paths", lists.paths))
    }, {}


def _read_named_role(
    base: Source | None, name: str, role: str, options: ReadOptions, fields: dict[str, Any]
) -> Parts:
    """Returns the parts that `name` lists. A label file's class names are added to `fields`."""
    pieces = [name] if (base and base.has_key(name)) or path_exists(name) else name.split(",")
    if len(pieces) > len(SPLIT_FIELDS):
        raise InputError(f"{role}={name!r} names {len(pieces)} parts; give train,query[,database]")
    parts = {}
    for part, piece in zip(SPLIT_FIELDS if len(pieces) > 1 else [WHOLE], pieces, strict=False):
        source, key = _locate_array(base, piece, options)
        if source.roles and role in source.roles.view_columns:
            key = key or source.roles.view_columns[role]
        default_keys = (*layouts.WHOLE_KEYS.get(role, ()), layouts.VIEW_PREFIX + role)
        parts[part] = source.read_named(
            key, "labels" if role == "labels" else "features", default_keys
        )
        is_label_file = role == "labels" and source is not base and not source.roles
        if is_label_file and source.has_key("class_names"):
            fields["class_names"] = _read_class_names(source, "class_names", options)
    return parts


def _locate_array(
    base: Source | None, name: str, options: ReadOptions
) -> tuple[Source, str | None]:
    """Returns the source and key for `name`, which is a key of `base`, a file or "file:key"."""
    if base and base.has_key(name) and not ("/" in name and path_exists(name)):
        return base, name
    if base and not re.search(r"[./\\*~]", name) and not path_exists(name):
        raise base.make_error(f"has no key {name!r}, and there is no such file")
    return open_source(name, options)


def _read_class_names(base: Source | None, name: str, options: ReadOptions) -> classes.ClassNames:
    if base and (key := base.find_key([name])):
        path = base.files.get(key)
    else:
        path = get_local_path(name) if path_exists(name) else None
    if path and path.suffix.lower() in _CLASS_NAME_SUFFIXES:
        return classes.read_class_names(path)
    source, key = _locate_array(base, name, options)
    return classes.ClassNames(convert_to_text(np.ravel(source.read_array(key, _CLASS_NAME_KEYS))))


def _read_class_vectors(base: Source | None, name: str, options: ReadOptions) -> NamedArray:
    source, key = _locate_array(base, name, ReadOptions(options.readers))
    array = source.read_named(key, "classes", ["class_vectors"])
    if source is not base and not source.roles and source.has_key("class_names"):
        names = _read_class_names(source, "class_names", options).names
        return array.replace(item_ids=names) if len(names) == len(array.values) else array
    return array


def _collect_item_fields(
    assembly: Assembly, base: Source | None, columns: ColumnOptions, details: dict[str, Any]
) -> dict[str, Any]:
    arrays = assembly.arrays
    fields: dict[str, Any] = {key: arrays[key].values for key in _ITEM_KEYS if key in arrays}
    with_ids = [array for array in arrays.values() if array.item_ids is not None]
    if name := columns.id_column:
        with_ids = [a for a in with_ids if (a.id_column or name).casefold() == name.casefold()]
        is_missing_key = base and not base.roles and "ids" in arrays and not base.has_key(name)
        if not with_ids or (is_missing_key and not any(a.id_column for a in with_ids)):
            raise _make_column_error(base, "id_column", name)
    if with_ids and (name or "ids" not in fields):
        fields["ids"] = with_ids[0].item_ids
    available = details | (base.details if base else {})
    for array in reversed(arrays.values()):
        available |= array.details
    for name in columns.detail_columns:
        if name not in available:
            raise _make_column_error(base, "detail_columns", name)
    if base and "paths" in fields:
        directory = base.path.resolve() if base.path.is_dir() else base.path.resolve().parent
        paths = convert_to_text(fields["paths"]).tolist()
        fields["paths"] = [path and os.path.normpath(directory / path) for path in paths]
    return fields | {
        "details": {name: available[name] for name in (*details, *columns.detail_columns)}
    }


def _collect_split_fields(assembly: Assembly, fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the split, and the ground truth with row indices of the data set."""
    stored = {part: fields.pop(part) for part in SPLIT_FIELDS if part in fields}
    split = assembly.split or {part: np.asarray(array.values) for part, array in stored.items()}
    # MATLAB counts rows from 1, unless a 0 shows that the file's author did not.
    is_matlab = not assembly.split and any(array.is_matlab for array in stored.values())
    indices = {part: rows for part, rows in split.items() if rows.dtype.kind in "iuf"}
    if is_matlab and all((rows >= 1).all() for rows in indices.values()):
        split |= {part: rows - 1 for part, rows in indices.items()}
    neighbours = fields.pop("neighbours", None)
    if neighbours is None or "query" not in split:
        return split | {"metric": None}
    if assembly.split:  # The file's indices count the rows of its database part.
        database = split.get("database", split.get("train"))
        if len(neighbours) != len(split["query"]):
            return split | {"metric": None}  # The user has chosen other parts than the file's.
        if neighbours.dtype.kind in "iu" and database is not None:
            neighbours = np.where(neighbours < len(database), neighbours + database[0], -1)
    return split | {"neighbours": neighbours}


def _match_class_fields(
    assembly: Assembly,
    fields: dict[str, Any],
    user_names: classes.ClassNames | None,
    has_user_vectors: bool,
    first_class_id: int | None,
) -> dict[str, Any]:
    stored = fields.pop("class_names", None)
    arrays = {key: fields.pop(key) for key in CLASS_FIELDS if key in fields}
    if "labels" not in assembly.arrays:
        names = user_names or stored
        fields |= {key: array.values for key, array in arrays.items()}
        return fields | {"class_names": names and names.names}
    if stored and has_user_vectors and not user_names and are_integers(stored.names):
        # Older files sort numeric class names as text, and a user's vectors follow the numbers.
        user_names = classes.ClassNames(stored.names[np.argsort(stored.names.astype(np.int64))])
    return fields | classes.match_classes(
        assembly.arrays["labels"],
        stored.names if stored and user_names else None,
        user_names or stored,
        arrays,
        fields.pop("unseen", None),
        first_class_id,
        assembly.has_items_as_columns,
        arrays.keys() - ({"class_vectors"} if has_user_vectors else set()) if user_names else (),
    )


def _list_possible_keys(name: str) -> list[str]:
    return [name, *(piece.rpartition(":")[2] for piece in name.split(","))]


def _split_list(names: str | Sequence[str] | None) -> list[str]:
    return [name.strip() for name in (names.split(",") if isinstance(names, str) else names or ())]


def _make_column_error(base: Source | None, parameter: str, name: str) -> InputError:
    if base:
        return base.make_error(f"has no per-item column or key {name!r}", f"fix {parameter}")
    return InputError(f"{parameter} has {name!r}, but no file has a column or key of that name")
