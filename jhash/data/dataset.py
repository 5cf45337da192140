"""A collection of items: their features, labels and split."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from jhash.data import field_validation
from jhash.data.duplicates import find_image_groups
from jhash.data.labels import LabelMatrix
from jhash.data.lazy_arrays import select_rows
from jhash.errors import InputError, check_choice

Indices = Int[np.ndarray, " rows"]
ITEM_FIELDS = ("labels", "ids", "captions", "paths")
CLASS_FIELDS = ("class_names", "class_vectors", "class_hops")
SPLIT_FIELDS = ("train", "query", "database")
METRICS = ("cosine", "euclidean", "inner_product")
MAX_DEFAULT_QUERIES = 2000
_SET_IN_POST_INIT: Any = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Items, one in each row. `labels` may have any format that `label_matrix` accepts.

    With no split, `draw_queries` with seed 0 selects the queries. Given a partial split, the
    database is the complement of the queries, and the training set is the database.

    Attributes:
        views: features `[n, d]` or uint8 or float pixels `[n, height, width]` or
            `[n, height, width, channels]`, by name. A row of NaN is an item that lacks the view.
        class_hops: the distance between each two classes in a taxonomy.
        unseen: the classes (label columns) that the zero-shot protocol holds out by default.
        paths: each item's image file.
        encoders: for a view, a JSON description of the encoder that computed it.
        details: text or numeric columns `[n]`, by name, for search filters and results.
        neighbours: the row indices `[len(query), k]` of each query's exact nearest database rows,
            nearest first. With it, `query` is sorted.
        metric: the distance that defines `neighbours`, one of `METRICS`.
    """

    views: dict[str, Any]
    labels: LabelMatrix | None = None
    class_names: Shaped[np.ndarray, " classes"] | None = None
    class_vectors: Float[np.ndarray, "classes width"] | None = None
    class_hops: Shaped[np.ndarray, "classes classes"] | None = None
    unseen: Int[np.ndarray, " unseen"] | None = None
    ids: Shaped[np.ndarray, " items"] | None = None
    captions: Shaped[np.ndarray, " items"] | None = None
    paths: Shaped[np.ndarray, " items"] | None = None
    encoders: dict[str, str] = dataclasses.field(default_factory=dict)
    train: Indices = _SET_IN_POST_INIT
    query: Indices = _SET_IN_POST_INIT
    database: Indices = _SET_IN_POST_INIT
    details: dict[str, Shaped[np.ndarray, " items"]] = dataclasses.field(default_factory=dict)
    neighbours: Int[np.ndarray, "queries k"] | None = None
    metric: str | None = None

    def __post_init__(self) -> None:
        fields = vars(self)  # Bypasses `frozen`, to store each field in its canonical form.
        fields["views"] = {
            name: field_validation.validate_view(name, view) for name, view in self.views.items()
        }
        fields["details"] = {
            name: field_validation.validate_detail(name, values)
            for name, values in (self.details or {}).items()
        }
        for name in ("ids", "captions", "paths", "class_names"):
            if fields[name] is not None:
                array = np.asarray(fields[name]).ravel()
                is_integer_id = name == "ids" and array.dtype.kind in "iu"
                fields[name] = array if is_integer_id else field_validation.convert_to_text(array)
        class_fields = {name: fields[name] for name in CLASS_FIELDS if fields[name] is not None}
        fields.update(field_validation.validate_classes(self.labels, self.unseen, class_fields))
        field_validation.check_row_counts(self._get_row_counts())
        fields.update(self._complete_split())
        if self.neighbours is not None:
            neighbours = field_validation.validate_neighbours(
                self.neighbours, len(self.query), self.database
            )
            order = np.argsort(self.query)
            fields.update(query=self.query[order], neighbours=neighbours[order])
        if self.metric is not None:
            check_choice("metric", self.metric, METRICS)

    def __len__(self) -> int:
        return next(iter(self._get_row_counts().values()))

    def __repr__(self) -> str:
        views = "".join(f"{name} {list(view.shape[1:])}, " for name, view in self.views.items())
        classes = "no labels" if self.labels is None else f"{self.labels.shape[1]} classes"
        return f"Dataset({len(self)} items, {views}{classes}, {len(self.query)} queries)"

    @property
    def has_own_split(self) -> bool:
        """False if the split is the default one, which another seed may redraw."""
        is_complete = len(self.train) == len(self.database) == len(self) - len(self.query)
        if self.neighbours is not None or not is_complete:
            return True
        # `dataclasses.replace` can add labels or views after the default split was drawn.
        uniform_query = draw_queries(len(self), np.random.default_rng(0))
        return not (
            np.array_equal(self.query, uniform_query)
            or np.array_equal(self.query, self.draw_queries(np.random.default_rng(0))[0])
        )

    @functools.cached_property
    def image_groups(self) -> Indices | None:
        """A group index `[n]`, equal for rows that share an image; None if no rows share one."""
        return find_image_groups(self.paths, self.views)

    def draw_queries(
        self, rng: np.random.Generator, count: int | None = None
    ) -> tuple[Indices, Indices]:
        """Returns the sorted indices of random queries, and of all other rows.

        Only labelled rows are drawn, if there are any. Rows that share an image are drawn
        together, so the result may exceed `count` by part of one group.

        Args:
            count: the number of queries. By default, a tenth of the rows and at most 2000.
        """
        candidates = np.arange(len(self))
        if self.labels is not None and self.labels.any():
            candidates = np.flatnonzero(self.labels.any(axis=1))
        if count is not None and count > len(candidates):
            raise InputError(
                f"queries={count}, but only {len(candidates)} rows can be queries; use fewer"
            )
        if (groups := self.image_groups) is None:
            query = candidates[draw_queries(len(candidates), rng, count)]
        else:
            sizes = np.bincount(groups)
            order = rng.permutation(np.unique(groups[candidates]))
            count = _get_default_query_count(len(candidates)) if count is None else count
            group_count = np.searchsorted(np.cumsum(sizes[order]), count) + 1
            query = np.flatnonzero(np.isin(groups, order[: min(group_count, len(sizes) - 1)]))
        return query, compute_index_complement(len(self), query)

    def check_split(self, train: Indices, query: Indices, database: Indices) -> None:
        """Raises `InputError` if no query has a label, or if a query's image is in another part."""
        if self.labels is not None and len(query) and not self.labels[query].any():
            raise InputError(
                f"none of the {len(query)} queries has a label; label them, or draw labelled "
                "queries with --queries"
            )
        if (groups := self.image_groups) is None:
            return
        for name, rows in ("train", train), ("database", database):
            if (shared := query[np.isin(groups[query], groups[rows])]).size:
                raise InputError(
                    f"{len(shared)} queries share an image with {name} rows "
                    f"({self._format_rows(shared)}); keep the rows of an image in one part, or "
                    "draw a new split with --queries"
                )

    def class_ids(self, classes: str | int | Iterable[str | int]) -> Indices:
        """Returns the sorted label columns of `classes`: names in any letter case, or indices."""
        if self.labels is None:
            raise InputError(f"classes={classes!r}, but the data has no labels; give labels")
        names = [] if self.class_names is None else self.class_names.tolist()
        class_count, columns = self.labels.shape[1], []
        if isinstance(classes, str):
            classes = [classes] if classes in names else classes.split(",")
        for value in np.asarray(classes if np.isscalar(classes) else [*classes], object).flat:  # type: ignore[misc]
            matches = [i for i, name in enumerate(names) if name == value]
            if isinstance(value, str) and not matches:
                words = _split_words(value)
                matches = [i for i, name in enumerate(names) if _split_words(name) == words]
            if not matches and str(value).strip().isdecimal() and int(value) < class_count:
                matches = [int(value)]
            if not matches:
                choices = (
                    ", ".join(names[:20]) + ", ..." * (class_count > 20) + ", or " * bool(names)
                )
                raise InputError(
                    f"unknown class {value!r}; choose from {choices}ids 0 to {class_count - 1}"
                )
            columns += matches
        return np.unique(np.array(columns, np.int64))

    def select(self, rows: Indices) -> "Dataset":
        """Returns the items at `rows`, each in its part of the split, without `neighbours`."""
        rows = np.flatnonzero(rows) if np.asarray(rows).dtype == bool else np.asarray(rows)
        changes = {k: v[rows] for k in ITEM_FIELDS if (v := getattr(self, k)) is not None}
        keeps_split = self.has_own_split
        for name in SPLIT_FIELDS:
            part = getattr(self, name)
            changes[name] = np.flatnonzero(np.isin(rows, part)) if keeps_split else None
        return dataclasses.replace(
            self,
            views={name: select_rows(view, rows) for name, view in self.views.items()},
            details={name: values[rows] for name, values in self.details.items()},
            neighbours=None,
            **changes,
        )

    def _get_row_counts(self) -> dict[str, int]:
        arrays = self.views | {name: getattr(self, name) for name in ITEM_FIELDS}
        arrays |= {f"detail {name}": values for name, values in self.details.items()}
        return {name: array.shape[0] for name, array in arrays.items() if array is not None}

    def _format_rows(self, rows: Indices) -> str:
        names = rows if self.ids is None else self.ids[rows]
        return ", ".join(map(str, names[:3])) + ", ..." * (len(rows) > 3)

    def _complete_split(self) -> dict[str, Indices]:
        row_count = len(self)
        parts = {
            name: field_validation.validate_row_indices(name, rows, row_count)
            for name in SPLIT_FIELDS
            if (rows := getattr(self, name)) is not None
        }
        if "query" in parts:
            query = parts.pop("query")
        elif parts:
            query = compute_index_complement(row_count, *parts.values())
        else:
            query, _ = self.draw_queries(np.random.default_rng(0))
        for name, rows in parts.items():
            if (shared := rows[np.isin(rows, query)]).size:
                raise InputError(
                    f"{len(shared)} query rows are also {name} rows "
                    f"({self._format_rows(shared)}); remove the queries from {name}"
                )
        database = parts.get("database", compute_index_complement(row_count, query))
        return {"train": parts.get("train", database), "query": query, "database": database}


def draw_queries(row_count: int, rng: np.random.Generator, count: int | None = None) -> Indices:
    """Returns `count` sorted indices below `row_count`; by default a tenth, and at most 2000."""
    if count is None:
        count = _get_default_query_count(row_count)
    return np.sort(rng.choice(row_count, count, replace=False))


def compute_index_complement(row_count: int, *excluded: Indices) -> Indices:
    """Returns the indices below `row_count` that are in none of `excluded`."""
    mask = np.ones(row_count, bool)
    for rows in excluded:
        mask[rows] = False
    return np.flatnonzero(mask)


def _get_default_query_count(row_count: int) -> int:
    return min(max(row_count // 10, 1), MAX_DEFAULT_QUERIES, row_count - 1)


def _split_words(name: str) -> list[str]:
    return name.casefold().replace("_", " ").replace("-", " ").split()
