"""`Index`: packed codes with ids and details, which can be changed, searched and saved."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from jaxtyping import Float, Int, Shaped, UInt8

from jhash.errors import InputError
from jhash.hamming.kernels.interface import SearchKernel
from jhash.indexing import index_io, rescoring, vector_search
from jhash.indexing.columns import ArrayColumn
from jhash.indexing.duplicates import find_duplicate_rows
from jhash.indexing.filters import Where
from jhash.indexing.ids import Ids
from jhash.indexing.item_table import ItemTable
from jhash.indexing.new_items import (
    Details,
    NewItems,
    add_batch_axis,
    check_model_shapes,
    validate_items,
)
from jhash.indexing.snapshot import Snapshot
from jhash.model import Model
from jhash.progress import Progress
from jhash.runtime import hosts
from jhash.storage import versioned_directory
from jhash.storage.paths import PathLike, resolve_path

ScoredIds = tuple[Shaped[np.ndarray, "*q k"], Shaped[np.ndarray, "*q k"]]


class Index:
    """Packed codes with ids and details, searched exactly. Ties go to the item added first.

    Threads may share an index. Changes are serialised, and each search reads one `snapshot` without
    a lock. One item or query is accepted wherever a batch is; its result has no batch axis.

    Every search takes two filters, and considers only the items that pass both. `where` maps the
    name of a detail to a value, a list or set of values, a `range`, or bounds such as
    `{">=": 1, "<": 5}`. `allowed_ids` is a collection of ids, of which absent ones are ignored.

    Args:
        codes: Packed codes `[n, bytes]`. They are copied.
        ids: A distinct string or 64-bit integer for each item. By default, items are numbered in
            the order added, and a number is never reused.
        model: The model that made the codes. It is saved with the index, and a call that passes
            another `model` raises `InputError`.
        details: Columns of text, integers, floats or booleans, by name. None is a missing value.
        vectors: The features `[n, d]` that were encoded, to store as float16 for `search_vectors`.
        kernel: A `SearchKernel` to use in place of the built-in ones.

    Attributes:
        about: JSON metadata that is saved with the index. Its "view" names the indexed view.
        snapshot: The current state, which each change replaces.
    """

    def __init__(
        self,
        codes: UInt8[Any, "*n bytes"],
        ids: Any = None,
        *,
        model: Model | None = None,
        details: Details | None = None,
        vectors: Float[Any, "*n d"] | None = None,
        kernel: SearchKernel | None = None,
    ) -> None:
        items = validate_items(codes, ids, details, vectors)
        byte_count = items.codes.shape[1]
        if model is not None:
            check_model_shapes(model, byte_count, items.vectors)
        table = ItemTable(
            codes=ArrayColumn(np.zeros((0, byte_count), np.uint8)),
            ids=None if ids is None else ArrayColumn(np.zeros(0, np.int64)),
        )
        self.model = model
        self.about: dict[str, Any] = {}
        self.snapshot = Snapshot(table.add_items(items), kernel)
        self._write_lock, self._save_lock = threading.Lock(), threading.Lock()
        self._revisions: dict[str, str] = {}  # The last one read from or written to each path.
        self._equivalent_model: Model | None = None

    def __len__(self) -> int:
        return self.snapshot.table.item_count

    def __getstate__(self) -> NoReturn:
        # A shallow copy would append to the same buffers.
        raise TypeError("an Index cannot be copied or pickled; use save and Index.load")

    @property
    def codes(self) -> UInt8[np.ndarray, "n bytes"]:
        """The codes in the order added, read-only, in the layout that FAISS takes."""
        return self.snapshot.table.live_codes

    @property
    def ids(self) -> Ids:
        """The id of each row of `codes`."""
        table = self.snapshot.table
        return table.read_ids(table.find_live_rows())

    @property
    def view(self) -> str | None:
        """The view of the indexed items: `about["view"]`, or else the model's only view."""
        views = list(self.model.hashers) if self.model else []
        return self.about.get("view", views[0] if len(views) == 1 else None)

    @property
    def detail_names(self) -> tuple[str, ...]:
        """The names that `where` accepts."""
        return tuple(self.snapshot.table.details)

    def lookup(self, ids: Any) -> dict[str, np.ndarray]:
        """Returns the "codes" and each detail of the items with `ids`, one row for each id."""
        table = self.snapshot.table
        rows = table.require_rows(ids)
        return {"codes": table.codes.read_rows(rows), **table.read_details(rows)}

    def arrivals(self, ids: Any) -> Int[np.ndarray, " n"]:
        """Returns the sequence number of each of `ids`: its rank among all items ever added."""
        table = self.snapshot.table
        return table.read_sequence_numbers(table.require_rows(ids))

    def add(
        self,
        codes: UInt8[Any, "*n bytes"],
        ids: Any = None,
        *,
        model: Model | None = None,
        details: Details | None = None,
        vectors: Float[Any, "*n d"] | None = None,
    ) -> None:
        """Appends items with new ids. Pass `ids` and `vectors` if earlier items had them."""
        items = self._validate_items(codes, ids, model, details, vectors)
        self._change_table(lambda table: table.add_items(items))

    def upsert_items(
        self,
        codes: UInt8[Any, "*n bytes"],
        ids: Any,
        *,
        model: Model | None = None,
        details: Details | None = None,
        vectors: Float[Any, "*n d"] | None = None,
    ) -> None:
        """Appends items like `add`, and in the same step removes any items that had their `ids`.

        A replaced item keeps the details that `details` does not name.
        """
        items = self._validate_items(codes, ids, model, details, vectors)
        self._change_table(lambda table: table.upsert_items(items))

    def remove(self, ids: Any) -> None:
        """Removes the items with `ids`, which must all be present."""
        self._change_table(lambda table: table.remove_rows(table.require_rows(ids)))

    def search(
        self,
        query_codes: UInt8[Any, "*q bytes"],
        k: int = 10,
        *,
        model: Model | None = None,
        where: Where | None = None,
        allowed_ids: Any = None,
        progress: Progress = iter,
    ) -> ScoredIds:
        """Returns the Hamming distances and ids `[q, k]` of the k nearest items, or of all."""
        if model is not None:
            self.check_model(model)
        snapshot = self.snapshot
        query_codes, is_single = add_batch_axis(query_codes)
        row_mask = snapshot.get_row_mask(where, allowed_ids)
        distances, rows = snapshot.searcher.search_top_k(query_codes, k, row_mask, progress)
        return _attach_ids(snapshot.table, distances, rows, is_single)

    def radius_search(
        self,
        query_codes: UInt8[Any, "*q bytes"],
        radius: int,
        *,
        model: Model | None = None,
        where: Where | None = None,
        allowed_ids: Any = None,
    ) -> tuple[Any, Any]:
        """Returns the distances and ids of all items within `radius`, inclusive, nearest first.

        Each of the two results is a list with one array for each query.
        """
        self.check_model(model)
        snapshot = self.snapshot
        query_codes, is_single = add_batch_axis(query_codes)
        row_mask = snapshot.get_row_mask(where, allowed_ids)
        distances, rows, ends = snapshot.searcher.search_radius(query_codes, radius, row_mask)
        ids = snapshot.table.read_ids(rows)
        if is_single:
            return distances, ids
        return np.split(distances, ends)[:-1], np.split(ids, ends)[:-1]

    def search_vectors(
        self,
        query_vectors: Float[Any, "*q d"],
        k: int = 10,
        *,
        metric: vector_search.Metric = "cosine",
        shortlist: int | None = None,
        view: str | None = None,
        where: Where | None = None,
        allowed_ids: Any = None,
    ) -> ScoredIds:
        """Returns the scores and ids `[q, k]` of the best items for float queries, best first.

        A Hamming search selects a shortlist. It is ranked by the stored vectors if there are any,
        and otherwise from the bits.

        Args:
            query_vectors: Features that the index's model can encode.
            k: The number of results for each query.
            metric: "cosine", "inner_product" or "euclidean" (a distance, so its scores ascend).
            shortlist: The length of the shortlist. A longer one raises the recall and the time.
            view: The view of the queries, if the model has several.
        """
        if (model := self.model) is None:
            raise InputError("search_vectors needs the index's model; build it with model=")
        snapshot, indexed_view = self.snapshot, self.view
        has_one_space = indexed_view and model.hashers.keys() <= model.decoders.keys()
        view = model.resolve_view(view or (indexed_view if has_one_space else None))
        query_vectors, is_single = add_batch_axis(query_vectors, len(dict(model.shapes)[view]))
        table = snapshot.table
        scores, rows = vector_search.search_vectors(
            model,
            snapshot.searcher,
            table.codes.values,
            query_vectors,
            k,
            metric=metric,
            shortlist=shortlist,
            view=view,
            row_mask=snapshot.get_row_mask(where, allowed_ids),
            read_vectors=rescoring.get_stored_vector_reader(table, model, view, indexed_view),
        )
        return _attach_ids(table, scores, rows, is_single)

    def rescored_search(
        self,
        projections: Float[Any, "*q bits"],
        k: int = 10,
        shortlist: int | None = None,
        *,
        vectors: tuple[Float[Any, "*q d"], Float[Any, "n d"]] | None = None,
        model: Model | None = None,
        where: Where | None = None,
        allowed_ids: Any = None,
    ) -> ScoredIds:
        """Returns the cosines and ids `[q, k]` of the k best among the `shortlist` nearest codes.

        Args:
            projections: The queries, from `jhash.project`. They are compared with the stored bits.
            k: The number of results for each query.
            shortlist: By default, 10 times k.
            vectors: Features to compare instead: those of the queries, and those of all items in
                the order added, including removed ones. The second may be memory-mapped.
        """
        self.check_model(model)
        snapshot, external, compared = self.snapshot, None, None
        projections, is_single = add_batch_axis(projections)
        if vectors is not None:
            if not isinstance(vectors, tuple | list) or len(vectors) != 2:
                raise InputError("vectors is not a pair; pass (query_features, indexed_features)")
            external = rescoring.ExternalVectors(
                snapshot.table, vectors[1], model or self.model, self.view
            )
            compared = external.validate_queries(vectors[0], len(projections)), external.read_rows
        row_mask = snapshot.get_row_mask(where, allowed_ids)
        scores, rows = rescoring.search_projections(
            snapshot, projections, k, shortlist, row_mask, compared
        )
        if external is not None:
            external.verify_rows(rows)
        return _attach_ids(snapshot.table, scores, rows, is_single)

    def find_duplicates(
        self, radius: int = 0, *, where: Where | None = None, allowed_ids: Any = None
    ) -> list[Ids]:
        """Returns the ids of each group of two or more items, in the order added.

        Two items are in one group if a chain of items links them, each within Hamming distance
        `radius` of the next.
        """
        snapshot = self.snapshot
        rows = snapshot.find_matching_rows(where, allowed_ids)
        groups = find_duplicate_rows(snapshot.table.codes.read_rows(rows), radius)
        return [snapshot.table.read_ids(rows[group]) for group in groups]

    def save(self, path: PathLike, *, overwrite: bool = True) -> None:
        """Writes the index to `path`: a new or empty directory, another index, or a bucket URL.

        With `overwrite=False`, an index that this one was not loaded from is not replaced.

        Raises:
            InputError: If this index was loaded from or saved to `path`, and another writer has
                saved there since. That writer's version is left intact.
        """
        if not hosts.is_writer():
            return
        with self._save_lock:
            key = _get_canonical_path(path)
            default_revision = versioned_directory.ANY_REVISION if overwrite else None
            expected_revision = self._revisions.get(key, default_revision)
            if key in self._revisions and not versioned_directory.get_revision(path, index_io.KIND):
                expected_revision = None  # The directory was deleted.
            contents = index_io.IndexContents(self.snapshot.table, self.model, self.about)
            self._revisions[key] = index_io.write_index(path, contents, expected_revision)

    @classmethod
    def load(
        cls, path: PathLike, *, networks: Sequence[Any] = (), kernel: SearchKernel | None = None
    ) -> "Index":
        """Verifies the checksums of the index at `path`, and memory-maps it.

        `networks` are the model's own flax modules, as for `jhash.load`.
        """
        (table, model, metadata), revision = index_io.read_index(path, networks)
        index = cls(table.codes.values[:0], model=model)
        index.snapshot, index.about = Snapshot(table, kernel), metadata
        index._revisions[_get_canonical_path(path)] = revision
        return index

    def check_model(self, model: Model | None) -> None:
        """Raises `InputError` if `model` and the index's model have different hash functions."""
        if model is None or self.model is None or model is self.model:
            return
        if model is not self._equivalent_model:
            expected, actual = self.model.compute_fingerprint(), model.compute_fingerprint()
            if actual != expected:
                raise InputError(
                    f"model has the fingerprint {actual}, but the index holds codes of model "
                    f"{expected}; encode with the index's own model"
                )
            self._equivalent_model = model

    def attach_model(self, model: Model | None) -> None:
        """Checks `model` like `check_model`, and keeps it if the index has none."""
        self.check_model(model)
        if model is not None and self.model is None:
            table = self.snapshot.table
            vectors = None if table.vectors is None else table.vectors.values
            check_model_shapes(model, table.codes.values.shape[1], vectors)
            self.model = model

    def _validate_items(
        self, codes: Any, ids: Any, model: Model | None, details: Details | None, vectors: Any
    ) -> NewItems:
        self.check_model(model)
        byte_count = self.snapshot.table.codes.values.shape[1]
        items = validate_items(codes, ids, details, vectors, byte_count)
        if self.model is not None:
            check_model_shapes(self.model, byte_count, items.vectors)
        return items

    def _change_table(self, change: Callable[[ItemTable], ItemTable]) -> None:
        with self._write_lock:
            self.snapshot = self.snapshot.replace_table(change(self.snapshot.table))


def _attach_ids(
    table: ItemTable, scores: np.ndarray, rows: np.ndarray, is_single: bool
) -> ScoredIds:
    return (scores[0], table.read_ids(rows[0])) if is_single else (scores, table.read_ids(rows))


def _get_canonical_path(path: PathLike) -> str:
    return str(resolve_path(path).resolve())
