"""Reading one array, or one view's features, from a file without building a Dataset."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jhash.data import layouts
from jhash.data.column_roles import ColumnOptions
from jhash.data.loading import read_encoders
from jhash.data.readers import Reader
from jhash.data.readers.column_names import get_column_view
from jhash.data.sources import ReadOptions, Source, open_source
from jhash.errors import InputError
from jhash.storage.paths import PathLike


class VectorFile(NamedTuple):
    """Features `[n, d]`, their ids, and their view and encoder spec if the file names them."""

    ids: Sequence[Any]
    rows: Any
    view: str | None
    encoder: str | None


def read_array(path: PathLike, key: str | None = None, readers: Sequence[Reader] = ()) -> Any:
    """Returns one array from a file in any supported format, or from a directory or glob of shards.

    Args:
        key: needed for a file of several arrays, unless `path` has the form "file.mat:key".
            A table gives its features, or else its only other column.
        readers: more file formats.
    """
    source, path_key = open_source(path, ReadOptions(readers))
    return source.read_array(key or path_key)


def read_vectors(
    path: PathLike, default_view: str | None = None, id_column: str | None = None
) -> VectorFile:
    """Returns the features in "file" or "file:key". One vector is one row.

    Args:
        default_view: the view to read from a file that has several.
        id_column: the column or key of the ids. Without ids, they are the row indices.
    """
    source, key = open_source(path, ReadOptions(columns=ColumnOptions(id_column)))
    view_keys = _find_view_keys(source)
    if not key and view_keys:
        if len(view_keys) > 1 and default_view not in view_keys:
            raise source.make_error("has several views", f"name one as {path}:KEY")
        key = view_keys.get(default_view or "", next(iter(view_keys.values())))
    array = source.read_named(key, "features")
    rows = array.values[:][None] if array.values.ndim == 1 else array.values
    if rows.ndim < 2:
        raise InputError(f"{array.origin} is a scalar; give vectors [items, width]")
    has_ids = array.item_ids is not None and len(array.item_ids) == len(rows)
    view = key and layouts.get_view_name(key)
    if source.roles and key:
        view = get_column_view(source.roles.find_column(key) or key)
    return VectorFile(
        array.item_ids.tolist() if has_ids else range(len(rows)),  # type: ignore[union-attr]
        rows,
        view or None,
        read_encoders(source).get(view or ""),
    )


def _find_view_keys(source: Source) -> dict[str, str]:
    if source.roles:
        return source.roles.view_columns
    keys = {view: layouts.find_keys(source, view).get(layouts.WHOLE) for view in ("image", "text")}
    prefix = layouts.VIEW_PREFIX
    keys |= {key.removeprefix(prefix): key for key in source.loaders if key.startswith(prefix)}
    return {view: key for view, key in keys.items() if key}
