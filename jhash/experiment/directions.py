"""Encodes a split, and pairs each view's queries with each other view's database."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from jhash.data import Dataset, Rows, Split, row_identity
from jhash.data.dataset import Indices
from jhash.data.protocols import make_held_out_split
from jhash.errors import InputError
from jhash.model import Model, encode
from jhash.progress import Progress


class EncodedRows(NamedTuple):
    """Sorted row indices of a data set, and the packed codes of those rows in one view."""

    rows: Indices
    codes: UInt8[np.ndarray, "rows bytes"]

    def select_rows(self, rows: Indices) -> "EncodedRows":
        """Returns the part that is among `rows`."""
        is_selected = np.isin(self.rows, rows)
        return EncodedRows(self.rows[is_selected], self.codes[is_selected])


class Direction(NamedTuple):
    """The queries of the view `query_view` and the database of the view `target_view`.

    Attributes:
        kind: The database codes: "encoded" by the hash function, "learned" in training, or
            "held_out", which are encoded codes of rows that training never read.
        target_queries: The query rows, encoded in the target view.
    """

    query_view: str
    target_view: str
    kind: str
    queries: EncodedRows
    database: EncodedRows
    target_queries: EncodedRows


def encode_directions(
    model: Model, data: Dataset, split: Split, progress: Progress = iter
) -> Iterator[Direction]:
    """Yields each ordered pair of views with each kind of database, the held-out ones last.

    A row that lacks a view is omitted from that view. Learned codes are used only if they cover
    the complete database.
    """
    views = [view for view in model.hashers if view in data.views]
    if not views:
        raise InputError(
            f"the model takes {' and '.join(model.hashers)} features, and the data has "
            f"{' and '.join(data.views) or 'none'}; give data with one of the model's views"
        )
    encoded = {}
    for view in views:
        model.check_encoder(view, data.encoders.get(view))
        rows = np.union1d(split.query, split.database)
        rows = row_identity.select_rows_with_view(data, view, rows)
        codes = encode(model, Rows(data.views[view], rows), view, progress=progress)
        encoded[view] = EncodedRows(rows, codes)

    has_scores = False
    view_pairs = list(itertools.permutations(views, 2)) or [(views[0], views[0])]
    for kind, part in ("encoded", split), ("held_out", make_held_out_split(split)):
        if part is None:
            continue
        for query_view, target_view in view_pairs:
            queries = encoded[query_view].select_rows(part.query)
            database = encoded[target_view].select_rows(part.database)
            if not (len(queries.rows) and len(database.rows)):
                continue
            has_scores = True
            target_queries = encoded[target_view].select_rows(part.query)
            direction = Direction(query_view, target_view, kind, queries, database, target_queries)
            yield direction
            learned_codes = model.codes.get(target_view, ())
            if kind == "encoded" and 0 < len(learned_codes) == len(split.train):
                learned = EncodedRows(split.train, np.asarray(learned_codes))
                learned = learned.select_rows(database.rows)
                if len(learned.rows) == len(database.rows):
                    yield direction._replace(kind="learned", database=learned)
    if not has_scores:
        raise InputError(
            f"the queries or the database rows all lack {' or '.join(views)} features; "
            "check the data's split"
        )
