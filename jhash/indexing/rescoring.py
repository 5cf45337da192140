"""Searches of a snapshot that rank a Hamming shortlist by a real-valued score."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jhash.errors import InputError, check_count
from jhash.hamming.row_mask import RowMask
from jhash.indexing.columns import Rows
from jhash.indexing.item_table import ItemTable
from jhash.indexing.new_items import add_batch_axis
from jhash.indexing.snapshot import Snapshot
from jhash.model import Model, encode
from jhash.runtime import batching
from jhash.runtime.conversion import convert_to_float, validate_features

ScoredRows = tuple[Float[np.ndarray, "q k"], Int[np.ndarray, "q k"]]
VectorReader = Callable[[Rows], Float[Any, "rows d"]]

_BATCH_VALUES = 2**20
_VERIFIED_ROW_COUNT = 64


def search_projections(
    snapshot: Snapshot,
    projections: Float[Any, "q bits"],
    k: int,
    shortlist: int | None,
    row_mask: RowMask | None,
    vectors: tuple[Float[Any, "q d"], VectorReader] | None = None,
) -> ScoredRows:
    """Returns the cosines and rows of the k best among the `shortlist` nearest codes.

    The cosines are between `projections` and the codes' -1/+1 values or, if `vectors` is given,
    between its query vectors and those that its reader returns.
    """
    projections = np.asarray(projections)
    if projections.dtype.kind != "f" or projections.ndim != 2 or not np.isfinite(projections).all():
        raise InputError(
            f"projections is {projections.dtype} of shape {projections.shape}; pass finite floats "
            "[queries, bits] from jhash.project"
        )
    k = check_count("k", k)
    shortlist = 10 * k if shortlist is None else check_count("shortlist", shortlist, k)

    def read_signs(rows: Rows) -> np.ndarray:
        codes = snapshot.table.codes.read_rows(rows)
        return 2 * np.unpackbits(codes, axis=1, count=projections.shape[1]).view(np.int8) - 1

    queries, read_vectors = vectors or (projections, read_signs)
    query_codes = np.packbits(projections > 0, axis=1)
    candidates = snapshot.searcher.search_top_k(query_codes, shortlist, row_mask).rows
    return rerank_by_cosine(np.asarray(convert_to_float(queries)), candidates, read_vectors, k)


def rerank_by_cosine(
    queries: Float[np.ndarray, "q d"],
    candidates: Int[np.ndarray, "q m"],
    read_vectors: VectorReader,
    k: int,
) -> ScoredRows:
    """Returns the k of each query's `candidates` whose vectors have the largest cosines with it."""

    def rerank_batch(batch: batching.Batch) -> ScoredRows:
        batch_queries, rows = (array[batch.start : batch.stop] for array in (queries, candidates))
        vectors = np.asarray(read_vectors(rows.ravel()), np.float32)
        vectors = vectors.reshape(*rows.shape, queries.shape[1])
        norms = np.sqrt(np.einsum("qmd,qmd->qm", vectors, vectors))
        norms *= np.linalg.norm(batch_queries, axis=1, keepdims=True)
        scores = (vectors @ batch_queries[..., None])[..., 0] / np.where(norms == 0, 1, norms)
        if not np.isfinite(scores).all():
            raise InputError("vectors holds NaN or infinity; repair those rows")
        best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        return np.take_along_axis(scores, best, axis=1), np.take_along_axis(rows, best, axis=1)

    batch_size = max(_BATCH_VALUES // max(candidates.shape[1] * queries.shape[1], 1), 1)
    return batching.map_batches(rerank_batch, range(len(queries)), batch_size)


def get_stored_vector_reader(
    table: ItemTable, model: Model, view: str, indexed_view: str | None
) -> VectorReader | None:
    """Returns a reader of the stored vectors, if queries of `view` can be compared with them."""
    if table.vectors is None:
        return None
    if indexed_view is None and not all(is_same_space(model, view, one) for one in model.hashers):
        raise InputError(
            f"the stored vectors could be of any of the views {', '.join(model.hashers)}; "
            'set index.about["view"]'
        )
    if not is_same_space(model, view, indexed_view or view):
        return None
    if table.vectors.values.shape[1:] != (shape := dict(model.shapes)[view]):
        raise InputError(
            f"the index stores vectors of shape {table.vectors.values.shape[1:]}, but the model's "
            f"{view} items have shape {shape}"
        )
    return table.vectors.read_rows


def is_same_space(model: Model, view: str, indexed_view: str) -> bool:
    """Returns whether vectors of `view` are comparable with those of the indexed items."""
    return view == indexed_view or {view, indexed_view} <= model.decoders.keys()


class ExternalVectors:
    """A user's array with one row for each item ever added, in the order added.

    Args:
        table: The items.
        vectors: The array, which may be memory-mapped.
        model: If given, a sample of the rows must encode to the stored codes.
        view: The view of the rows. None accepts any view of `model`.
    """

    def __init__(
        self, table: ItemTable, vectors: Any, model: Model | None, view: str | None
    ) -> None:
        self._table, self._model, self._view = table, model, view
        self._vectors = validate_features(vectors, "the vectors for rescoring")
        self.shape = self._vectors.shape
        if self.shape[0] != table.next_sequence_number or len(self.shape) != 2:
            raise self._make_error(
                f"their shape is {self.shape}, and {table.next_sequence_number} items were added"
            )
        if model is not None and self.shape[1:] not in self._get_item_shapes(model).values():
            raise self._make_error(f"the model does not take rows of shape {self.shape[1:]}")

    def validate_queries(self, query_vectors: Any, query_count: int) -> Float[Any, "q d"]:
        """Returns `query_vectors` as a batch of `query_count` rows of these vectors' width."""
        queries = validate_features(add_batch_axis(query_vectors)[0], "the query vectors")
        if queries.shape != (expected_shape := (query_count, self.shape[1])):
            raise InputError(f"the query vectors have shape {queries.shape}; pass {expected_shape}")
        return queries

    def read_rows(self, rows: Rows) -> Float[np.ndarray, "rows d"]:
        # Files are fastest, and HDF5 only works, when their rows are read in increasing order.
        numbers, inverse = np.unique(self._table.read_sequence_numbers(rows), return_inverse=True)
        return np.asarray(convert_to_float(self._vectors[numbers]))[inverse]

    def verify_rows(self, result_rows: np.ndarray) -> None:
        """Raises `InputError` unless samples of all rows and of `result_rows` give their codes."""
        model, table = self._model, self._table
        if model is None or not table.row_count:
            return
        spread_rows = np.linspace(0, table.row_count - 1, _VERIFIED_ROW_COUNT, dtype=np.int64)
        rows = np.concatenate([spread_rows, result_rows.T.ravel()[: 3 * _VERIFIED_ROW_COUNT]])
        rows = rows[~table.tombstones.contains_rows(rows)]
        codes, numbers = table.codes.read_rows(rows), table.read_sequence_numbers(rows)
        # The codes that a method learned for its training rows differ from those rows' encodings.
        for learned_codes in model.codes.values():
            is_complete = len(learned_codes) == table.next_sequence_number
            if is_complete and np.array_equal(np.asarray(learned_codes)[numbers], codes):
                return
        for view, shape in self._get_item_shapes(model).items():
            if shape == self.shape[1:]:
                differences = encode(model, self.read_rows(rows), view) ^ codes
                # Rounding on another device, or to float16, flips a few bits.
                if (np.bitwise_count(differences).sum(axis=1) <= max(model.bits // 8, 1)).all():
                    return
        raise self._make_error("the model does not encode them to the stored codes")

    def _get_item_shapes(self, model: Model) -> dict[str, tuple[int, ...]]:
        return {view: shape for view, shape in model.shapes if self._view in (None, view)}

    def _make_error(self, cause: str) -> InputError:
        return InputError(
            f"the vectors for rescoring are not the indexed ones: {cause}; pass one row for each "
            "item ever added, in that order"
        )
