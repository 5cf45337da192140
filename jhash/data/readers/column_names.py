"""The conventional names of a table's label, id, vector and metadata columns."""

import re
from collections.abc import Collection

LABEL_WORDS = ("label", "class", "classe", "category", "categorie", "target", "gnd")
_LABEL_NAME = re.compile(f"({'|'.join(LABEL_WORDS)})(_?(id|idx|index|name))?")
LABEL_PREFIX = re.compile(r"(label|class|target)(_|\d)")
ROW_NUMBER_NAME = re.compile(
    r"index|idx|row(_?(name|no|num|number|index))?|no|nr|unnamed_\d+|(index_)?level_0|"
)
# In order of preference.
ID_NAMES = (
    re.compile(r"id|uuid|guid"),
    re.compile(r"(.*_|doc|image|img|item|photo|product|sample|user)(id|uuid)"),
    re.compile(r"key|pk|name|file(_?name)?|(file_?|image_)?path|image"),
    ROW_NUMBER_NAME,
)
PARTITION_NAME = re.compile(
    r"(.*_)?(k?fold|split|partition|subset)(_.*)?|is_(train|test|val|query).*"
)
METADATA_NAME = re.compile(
    r"(.*_)?(year|date|datetime|timestamp|idx|index)|(created|updated)(_.*)?|time"
)
VECTOR_NAME = re.compile(r"(.*_)?(embedding|emb|embed|vector|vec|feature|descriptor)")
VECTOR_WORD = re.compile(VECTOR_NAME.pattern + r"s?((_|\d).*)?")
_VIEW_NAMES = {
    "image": re.compile(r"(.*_)?(image|img|visual|vision)(_.*)?"),
    "text": re.compile(r"(.*_)?(text|txt|caption)(_.*)?"),
}


def normalize_column_name(cell: str) -> str:
    """Returns a header cell in snake case and in the singular: "Movie IDs" gives "movie_id"."""
    name = re.sub(r"(?<=[a-z])(?=I[dD]s?$)", "_", cell).casefold()
    name = re.sub(r"[\W_]+", "_", name).strip("_")
    return name if name.endswith("ss") or name == "s" else name.removesuffix("s")


def is_label_name(name: str, names: Collection[str]) -> bool:
    """Returns True if the normalized `name` is a label column in the header `names`."""
    # Together with x, y is a coordinate.
    return _LABEL_NAME.fullmatch(name) is not None or (name == "y" and "x" not in names)


def is_id_name(name: str) -> bool:
    """Returns True if the normalized `name` is an id or row number column."""
    return any(pattern.fullmatch(name) for pattern in ID_NAMES)


def get_column_view(column: str) -> str | None:
    """Returns the view that the header `column` mentions, as text_embedding does."""
    if column.startswith("view_"):
        return column.removeprefix("view_")
    name = normalize_column_name(column)
    return next((view for view, pattern in _VIEW_NAMES.items() if pattern.fullmatch(name)), None)
