"""Choosing and running the search that a set of options describes, and collecting its hits."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from jhash import ops
from jhash.errors import InputError, check_choice
from jhash.hamming.row_mask import RowMask
from jhash.indexing import rescoring, vector_search
from jhash.indexing.columns import Rows
from jhash.indexing.filters import Where
from jhash.indexing.item_table import ItemTable
from jhash.indexing.snapshot import Snapshot
from jhash.model import Model, encode, project, reconstruct_vectors

RESCORE_MODES = ("auto", "none", "bits")
HAMMING_METRIC = "distance"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SearchOptions:
    """How a `Retriever` searches.

    Attributes:
        where: Conditions on details, as for `Index.search`.
        allowed_ids: The ids of the items to search.
        radius: Returns all items within this Hamming distance, in place of the k best.
        rescore: What ranks the Hamming shortlist. "auto" uses the stored vectors, or else the bits
            if the model has a decoder, or else nothing. "none" ranks by Hamming distance, and
            "bits" from the bits. An array has the features of every item ever added, in that order.
        shortlist: The length of that shortlist.
        metric: The score of rescoring: "cosine" (the default), "inner_product" or "euclidean".
    """

    where: Where | None = None
    allowed_ids: Any = None
    radius: int | None = None
    rescore: Literal["auto", "none", "bits"] | Float[Any, "n d"] = "auto"
    shortlist: int | None = None
    metric: vector_search.Metric | None = None

    def __post_init__(self) -> None:
        if isinstance(self.rescore, str):
            check_choice("rescore", self.rescore, RESCORE_MODES)
        if self.radius is not None and self.rescore_mode not in ("auto", "none"):
            raise InputError(f"radius={self.radius} ranks by Hamming distance; omit rescore")
        is_hamming = self.radius is not None or self.rescore_mode == "none"
        if is_hamming and (self.shortlist is not None or self.metric is not None):
            raise InputError(
                "shortlist and metric apply to rescoring; omit radius and rescore=none"
            )

    @property
    def rescore_mode(self) -> str:
        return self.rescore if isinstance(self.rescore, str) else "array"


class Hit(NamedTuple):
    """One result of a search.

    Attributes:
        id: The item's id.
        score: Its Hamming distance from the query, or the score of rescoring.
        metric: The name of the score: "distance", "cosine", "inner_product" or "euclidean".
        details: The item's details. A missing number is None, and missing text is "".
    """

    id: int | str
    score: float
    metric: str
    details: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Search:
    """The search of one snapshot that `options` describes, for queries of `query_view`."""

    snapshot: Snapshot
    model: Model | None
    indexed_view: str | None
    query_view: str | None
    options: SearchOptions

    def find_hits(
        self, k: int, features: Float[Any, "q ..."] | None = None, query_rows: Rows | None = None
    ) -> list[list[Hit]]:
        """Returns the hits, best first, of each row of `features` or item at `query_rows`."""
        table, searcher, options = self.snapshot.table, self.snapshot.searcher, self.options
        row_mask = self.snapshot.get_row_mask(options.where, options.allowed_ids)
        mode = self._choose_mode(is_indexed=query_rows is not None)
        if mode != "none":
            scores, rows = self._rescore_shortlist(k, features, query_rows, mode, row_mask)
            return collect_hits(table, scores, rows, options.metric or "cosine")
        if query_rows is None:
            codes = encode(require_model(self.model), features, self.query_view)
        else:
            codes = table.codes.read_rows(query_rows)
        if options.radius is None:
            return collect_hits(table, *searcher.search_top_k(codes, k, row_mask), HAMMING_METRIC)
        distances, rows, ends = searcher.search_radius(codes, options.radius, row_mask)
        distance_lists, row_lists = np.split(distances, ends)[:-1], np.split(rows, ends)[:-1]
        return collect_hits(table, distance_lists, row_lists, HAMMING_METRIC)

    @property
    def _has_decoder(self) -> bool:
        return self.model is not None and self.query_view in self.model.decoders

    def _choose_mode(self, is_indexed: bool) -> str:
        """Returns "none", "bits", "stored" or "array"."""
        options = self.options
        if options.radius is not None:
            return "none"
        if options.rescore_mode != "auto":
            return options.rescore_mode
        if self._get_stored_vector_reader():
            return "stored"
        # An indexed query is known only by its code, for which the Hamming distance is exact.
        is_requested = options.metric is not None or options.shortlist is not None
        return "bits" if is_requested or (self._has_decoder and not is_indexed) else "none"

    def _get_stored_vector_reader(self) -> rescoring.VectorReader | None:
        if self.model is None or self.query_view is None:
            return None
        return rescoring.get_stored_vector_reader(
            self.snapshot.table, self.model, self.query_view, self.indexed_view
        )

    def _open_external_vectors(self) -> rescoring.ExternalVectors:
        model, view, indexed_view = self.model, self.query_view, self.indexed_view
        if (
            model
            and view
            and indexed_view
            and not rescoring.is_same_space(model, view, indexed_view)
        ):
            raise InputError(
                f"rescoring by vectors needs queries of the indexed view ({indexed_view}), and "
                f"these are {view}; use --rescore=bits"
            )
        vectors = self.options.rescore
        return rescoring.ExternalVectors(self.snapshot.table, vectors, model, indexed_view or view)

    def _rescore_shortlist(
        self, k: int, features: Any, query_rows: Rows | None, mode: str, row_mask: RowMask | None
    ) -> rescoring.ScoredRows:
        codes, view = self.snapshot.table.codes.values, self.query_view
        metric, shortlist = self.options.metric or "cosine", self.options.shortlist
        external = self._open_external_vectors() if mode == "array" else None
        read_vectors = self._get_stored_vector_reader() if mode == "stored" else None
        read_vectors = external.read_rows if external else read_vectors
        if query_rows is not None and read_vectors:
            features = read_vectors(query_rows)
        elif query_rows is not None and self._has_decoder:
            features = reconstruct_vectors(require_model(self.model), codes[query_rows], view)
        if self._has_decoder or mode == "stored" or metric != "cosine":
            if features is None:
                raise InputError(f"metric={metric!r} needs vectors; query by id with the cosine")
            scores, rows = vector_search.search_vectors(
                require_model(self.model),
                self.snapshot.searcher,
                codes,
                features,
                k,
                metric=metric,
                shortlist=shortlist,
                view=view,
                row_mask=row_mask,
                read_vectors=read_vectors,
            )
        else:
            if query_rows is None:
                projections = project(require_model(self.model), features, view)
            else:
                bit_count = self.model.bits if self.model else 8 * codes.shape[1]
                projections = ops.unpack(codes[query_rows], bit_count)
            vectors = None
            if external:
                vectors = external.validate_queries(features, len(projections)), external.read_rows
            scores, rows = rescoring.search_projections(
                self.snapshot, projections, k, shortlist, row_mask, vectors
            )
        if external:
            external.verify_rows(rows)
        return scores, rows


def collect_hits(
    table: ItemTable,
    scores: Sequence[np.ndarray] | np.ndarray,
    rows: Sequence[Rows] | np.ndarray,
    metric: str,
) -> list[list[Hit]]:
    """Returns a list of hits for each query's array of `scores` and `rows`."""
    if not len(rows):
        return []
    all_rows = np.concatenate(rows)
    details = {name: values.tolist() for name, values in table.read_details(all_rows).items()}
    pairs = zip(table.read_ids(all_rows).tolist(), np.concatenate(scores).tolist(), strict=True)
    hits = (
        Hit(item_id, score, metric, {name: values[number] for name, values in details.items()})
        for number, (item_id, score) in enumerate(pairs)
    )
    return [[next(hits) for _ in range(len(query_rows))] for query_rows in rows]


def require_model(model: Model | None) -> Model:
    """Returns `model`, or raises `InputError` if it is None."""
    if model is None:
        raise InputError("the index was saved without its model, so it can only be queried by id")
    return model
