"""Formats a few queries with their nearest items, for the demo on the bundled data."""

import numpy as np

from jhash.data import Dataset, Split
from jhash.experiment import encode_directions
from jhash.hamming.searcher import search
from jhash.model import Model


def format_examples(
    model: Model, data: Dataset, split: Split, query_count: int = 5, k: int = 8
) -> str:
    """Returns evenly spaced queries, each with its caption and the ids of its k nearest items."""
    assert data.ids is not None and data.captions is not None
    *_, direction = (d for d in encode_directions(model, data, split) if d.kind == "encoded")
    queries, database = direction.queries, direction.database
    offsets = np.linspace(0, len(queries.rows), query_count + 2)[1:-1].astype(int)
    _, nearest = search(queries.codes[offsets], database.codes, k)
    lines = [f"{direction.query_view} queries and their nearest {direction.target_view}s:"]
    for row, nearest_rows in zip(queries.rows[offsets], database.rows[nearest], strict=True):
        name = data.captions[row].partition(":")[0][:28]
        lines.append(f"  {name:28} {data.ids[row]}  ->  {' '.join(data.ids[nearest_rows])}")
    return "\n".join(lines)
