"""The keys under which this field's files store each view, the labels and the split."""

from collections.abc import Collection

from jhash.data.named_arrays import NamedArray
from jhash.data.sources import Source

# The part name of an array that is not divided into training, database and query rows.
WHOLE = "all"
# The arrays of one role (a view, the labels or a per-item field), by part.
Parts = dict[str, NamedArray]
VIEW_PREFIX, DETAIL_PREFIX = "view_", "detail_"
# Keys that hold features without saying of which view.
UNNAMED_VIEW_KEYS = ("features", "embeddings", "embedding", "vectors", "X")
WHOLE_KEYS = {
    "image": ("image", "img", "images", "XAll", "IAll", *UNNAMED_VIEW_KEYS),
    "text": ("text", "tags", "txt", "texts", "YAll"),
    "labels": ("labels", "label", "LAll", "gnd", "L", "y"),
}
# In the order in which the parts become rows.
PART_KEYS: dict[str, dict[str, tuple[str, ...]]] = {
    "train": {
        "image": ("I_tr", "I_train", "XTrain", "traindata", "x_train"),
        "text": ("T_tr", "T_train", "YTrain"),
        "labels": ("L_tr", "L_train", "trainL", "traingnd"),
    },
    "database": {
        "image": ("I_db", "XDatabase"),
        "text": ("T_db", "YDatabase"),
        "labels": ("L_db", "databaseL"),
    },
    "query": {
        "image": ("I_te", "I_test", "XTest", "testdata", "x_test"),
        "text": ("T_te", "T_test", "YTest"),
        "labels": ("L_te", "L_test", "testL", "testgnd"),
    },
}
# Keys that hold all the columns of one part, in order of preference.
_PART_TABLE_KEYS = {
    "train": ("train",),
    "database": ("database", "base"),
    "query": ("query", "test", "validation", "val"),
}


def read_roles(
    source: Source, skipped_roles: Collection[str], reserved: Collection[str]
) -> tuple[dict[str, Parts], set[str]]:
    """Returns the views and labels that `source` has under conventional keys, and those keys.

    Args:
        skipped_roles: roles that the user has named.
        reserved: keys that the user has named.
    """
    if source.roles:
        arrays = _read_table_roles(source, skipped_roles)
        return {role: {WHOLE: array} for role, array in arrays.items()}, set()
    keys = {role: find_keys(source, role) for role in WHOLE_KEYS}
    keys |= {view: {WHOLE: key} for view, key in _find_other_view_keys(source, keys).items()}
    keys = {
        role: parts
        for role, parts in keys.items()
        if parts and role not in skipped_roles and set(parts.values()).isdisjoint(reserved)
    }
    roles = {
        role: {
            part: source.read_named(key, "labels" if role == "labels" else "features")
            for part, key in parts.items()
        }
        for role, parts in keys.items()
    }
    used_keys = {key for parts in keys.values() for key in parts.values()}
    if roles.keys() - {"labels"} or set(skipped_roles) - {"labels"}:
        return _read_nested_labels(source, keys, skipped_roles) | roles, used_keys
    part_keys = _find_part_table_keys(source) or _find_only_features(
        source, {*used_keys, *reserved}
    )
    found: dict[str, Parts] = {}
    for part, key in part_keys.items():
        nested = source.read_value(key)
        if isinstance(nested, Source) and nested.roles:
            arrays = _read_table_roles(nested, {*skipped_roles, *roles})
        else:
            arrays = {"image": source.read_named(key, "features")}
        for role, array in arrays.items():
            found.setdefault(role, {})[part] = array
    return found | roles, used_keys | set(part_keys.values())


def find_keys(source: Source, role: str) -> dict[str, str]:
    """Returns the keys of `source` that hold `role` ("image", "text" or "labels"), by part."""
    keys = {part: key for part in PART_KEYS if (key := source.find_key(PART_KEYS[part][role]))}
    # Y is the text only in the layout that calls its labels L; elsewhere YTrain is labels.
    if keys and not source.find_key(["trainL", "databaseL", "testL"]):
        keys = {part: key for part, key in keys.items() if key[0] not in "Yy"}
    if keys:
        return keys
    train_key = source.find_key(["YTrain", "y_train"])
    if role == "labels" and train_key and source.find_key(["XTrain", "x_train"]):
        test_key = source.find_key(["YTest", "y_test"])
        return {"train": train_key} | ({"query": test_key} if test_key else {})
    if key := source.find_key(WHOLE_KEYS[role]):
        entries = source.read_value(key)
        return {WHOLE: f"{key}/1" if isinstance(entries, dict) and "1" in entries else key}
    if role == "text" and (key := source.find_key(["X"])):
        views = source.read_value(key)
        if isinstance(views, dict) and "2" in views:
            return {WHOLE: f"{key}/2"}
        if source.find_key(["L"]) and source.find_key(["Y"]):
            return {WHOLE: "Y"}
    return {}


def get_view_name(key: str) -> str | None:
    """Returns the view that `key` names by convention, or None if it names none."""
    if key.startswith(VIEW_PREFIX):
        return key.removeprefix(VIEW_PREFIX)
    for view in ("image", "text"):
        keys = {*WHOLE_KEYS[view], *(name for part in PART_KEYS.values() for name in part[view])}
        keys -= {*UNNAMED_VIEW_KEYS, "traindata", "testdata", "x_train", "x_test"}
        if key.casefold() in map(str.casefold, keys):
            return view
    return None


def _find_other_view_keys(source: Source, keys: dict[str, dict[str, str]]) -> dict[str, str]:
    """Returns the keys view_NAME, and the third and later entries of a cell array of views."""
    views = {
        key.removeprefix(VIEW_PREFIX): key
        for key in source.loaders
        # Outside the native format, such a key may be a description, as view_meaning is.
        if key.startswith(VIEW_PREFIX) and (source.path.suffix == ".npz" or _is_matrix(source, key))
    }
    if (key := keys["text"].get(WHOLE, "")).endswith("/2"):
        cell_key = key.removesuffix("/2")
        views |= {f"view{n}": f"{cell_key}/{n}" for n in list(source.read_value(cell_key))[2:]}
    return views


def _is_matrix(source: Source, key: str) -> bool:
    return not isinstance(source.read_value(key), dict) and holds_features(source, key)


def _read_table_roles(source: Source, skipped_roles: Collection[str]) -> dict[str, NamedArray]:
    assert source.roles is not None
    columns: dict[str, str | None] = dict(source.roles.view_columns)
    # If the user names a view's column, the remaining numbers are not another view.
    views = set(skipped_roles) - {"labels"}
    if not columns and not (views and source.roles.has_reserved_vectors):
        columns["image"] = None
    arrays = {
        view: source.roles.read_features(column)
        for view, column in columns.items()
        if view not in skipped_roles
    }
    if "labels" not in skipped_roles and source.roles.has_labels:
        arrays["labels"] = source.roles.read_labels()
    return arrays


def _read_nested_labels(
    source: Source, keys: dict[str, dict[str, str]], skipped_roles: Collection[str]
) -> dict[str, Parts]:
    """Returns the label column of a directory's feature tables, if no file holds labels."""
    if "labels" in keys or "labels" in skipped_roles or not keys:
        return {}
    tables = {part: source.read_value(key) for part, key in next(iter(keys.values())).items()}
    if all(isinstance(t, Source) and t.roles and t.roles.has_labels for t in tables.values()):
        return {"labels": {part: table.roles.read_labels() for part, table in tables.items()}}
    return {}


def _find_part_table_keys(source: Source) -> dict[str, str]:
    """Returns the keys train and test if they hold features, as in an ann-benchmarks file."""
    keys = {
        part: key for part, names in _PART_TABLE_KEYS.items() if (key := source.find_key(names))
    }
    if len(keys) < 2:
        return {}
    return keys if all(holds_features(source, key) for key in keys.values()) else {}


def holds_features(source: Source, key: str) -> bool:
    """Returns True if `key` is a matrix or a table, and therefore not a list of row indices."""
    value = source.read_value(key)
    if isinstance(value, Source) and value.roles:
        return len(value.loaders) > 1 or value.roles.table.get_kind(*value.loaders) == "vector"
    if isinstance(value, dict) or (isinstance(value, Source) and len(value.loaders) > 1):
        return True
    array = source.read_array(key)
    return array.ndim > 1 and min(array.shape) > 1


def _find_only_features(source: Source, used_keys: set[str]) -> dict[str, str]:
    """Returns the only key that could hold features, apart from the individual shards."""
    keys = [key for key in source.loaders if key not in used_keys]
    shard_sets = [key for key in keys if key in source.files and not source.files[key].exists()]
    if len(shard_sets) == 1:
        return {WHOLE: shard_sets[0]}
    return {WHOLE: keys[0]} if len(keys) == 1 == len(source.loaders) else {}
