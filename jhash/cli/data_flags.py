"""The flags that select the data to load, shared by the launchers."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from jhash.errors import InputError

if TYPE_CHECKING:
    from jhash.data import Dataset
    from jhash.model import Model

_SOURCE_HELP = "a key or column in --data, a file, or file:key"
_DATA = flags.DEFINE_string(
    "data",
    None,
    "A data file (NumPy, MATLAB, HDF5, Parquet, Arrow, CSV, JSONL and others), a directory, a glob "
    "of shards, or a gs:// or s3:// URL. By default, the bundled emoji.",
)
_IMAGE = flags.DEFINE_string("image", None, f"Image features: {_SOURCE_HELP}, or shards.")
_TEXT = flags.DEFINE_string("text", None, f"Text features: {_SOURCE_HELP}, or shards.")
_LABELS = flags.DEFINE_string("labels", None, f"Labels: {_SOURCE_HELP}.")
_EXTRA_VIEWS = flags.DEFINE_multi_string(
    "extra_view", None, f"Another view as NAME=SOURCE, where SOURCE is {_SOURCE_HELP}."
)
_CLASS_NAMES = flags.DEFINE_string(
    "class_names", None, f"Class names: {_SOURCE_HELP}. A .txt file has one name on each line."
)
_CLASS_VECTORS = flags.DEFINE_string(
    "class_vectors",
    None,
    f"Class vectors: {_SOURCE_HELP}; or, to compute them from the class names, a GloVe or "
    "word2vec text file or a text encoder such as sentence-transformers/all-MiniLM-L6-v2.",
)
_CONCEPTS = flags.DEFINE_integer(
    "concepts", None, "Keep this many of the most frequent labels, and the items that have one."
)
_ID_COLUMN = flags.DEFINE_string("id_column", None, "The column or key that holds the item ids.")
_DETAIL_COLUMNS = flags.DEFINE_list(
    "detail_columns", None, "Columns or keys to keep with each item, for filters and results."
)
_FEATURE_COLUMNS = flags.DEFINE_list(
    "feature_columns", None, "A table's feature columns, as names or patterns such as 'f*'."
)
_FIRST_CLASS_ID = flags.DEFINE_integer(
    "first_class_id", None, "The id of the first class, 0 or 1, where the labels leave it open."
)
_ITEMS_AS = flags.DEFINE_enum(
    "items_as", None, ["rows", "columns"], "The orientation of features whose shapes leave it open."
)


def load_dataset_from_flags() -> "Dataset":
    """Returns the data set that the flags describe."""
    from jhash.data import load_dataset, most_frequent_concepts

    class_vectors = _CLASS_VECTORS.value
    encoder = class_vectors if class_vectors and _is_encoder_name(class_vectors) else None
    dataset = load_dataset(
        _DATA.value,
        image=_IMAGE.value,
        text=_TEXT.value,
        labels=_LABELS.value,
        class_names=_CLASS_NAMES.value,
        class_vectors=None if encoder else class_vectors,
        views=_parse_extra_views(),
        feature_columns=_FEATURE_COLUMNS.value,
        **get_column_options(),
        **get_convention_options(),
    )
    if _CONCEPTS.value is not None:
        dataset = most_frequent_concepts(dataset, _CONCEPTS.value)
    if encoder:
        from jhash.encoders import embed_class_names

        dataset = embed_class_names(dataset, encoder)
    return dataset


def load_dataset_for_model(model: "Model") -> "Dataset":
    """Returns the data for a saved `model`. The bundled set is the default only for its models."""
    from jhash.experiment import check_bundled

    dataset = load_dataset_from_flags()
    if not get_source_path():
        check_bundled(model, dataset)
    return dataset


def get_column_options() -> dict[str, Any]:
    """Returns --id_column and --detail_columns as keyword arguments of `load_dataset`."""
    return {"id_column": _ID_COLUMN.value, "detail_columns": _DETAIL_COLUMNS.value or ()}


def get_convention_options() -> dict[str, Any]:
    """Returns --first_class_id and --items_as as keyword arguments of `load_dataset`."""
    return {"first_class_id": _FIRST_CLASS_ID.value, "items_as": _ITEMS_AS.value}


def describe_source() -> str:
    """Returns the data's name for reports."""
    return get_source_path() or "the bundled emoji"


def get_source_path() -> str | None:
    """Returns the source of the features, or None for the bundled set."""
    sources = (_DATA.value, _IMAGE.value, _TEXT.value, *_parse_extra_views().values())
    return next(filter(None, sources), None)


def get_flag_values() -> dict[str, Any]:
    """Returns the flag values that reproduce the load. "data" is None for the bundled set."""
    holders = (_DATA, _IMAGE, _TEXT, _LABELS, _CLASS_NAMES, _CLASS_VECTORS, _CONCEPTS)
    optional = (
        _EXTRA_VIEWS,
        _ID_COLUMN,
        _DETAIL_COLUMNS,
        _FEATURE_COLUMNS,
        _FIRST_CLASS_ID,
        _ITEMS_AS,
    )
    values: dict[str, Any] = {holder.name: holder.value for holder in holders}
    return values | {holder.name: holder.value for holder in optional if holder.value is not None}


def _parse_extra_views() -> dict[str, str]:
    views = {}
    for value in _EXTRA_VIEWS.value or ():
        name, _, source = value.partition("=")
        if not name or not source or name in views:
            raise InputError(f"--extra_view={value} must be NAME=SOURCE, with a new NAME")
        views[name] = source
    return views


def _is_encoder_name(name: str) -> bool:
    from jhash.data.readers import has_data_suffix

    if (path := Path(os.path.expanduser(name))).exists():  # noqa: PTH111
        return (path / "config.json").is_file()
    is_file_name = has_data_suffix(name) or name.lower().endswith((".vec", ".gz", ".zip"))
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not is_file_name
