"""Search results as a table, as JSON lines, as CSV, or as one self-contained HTML page."""

import base64
import csv
import html
import importlib.resources
import io
import json
import string
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tabulate

from jhash.errors import InputError
from jhash.indexing.queries import Hit
from jhash.report import escape
from jhash.runtime import threads

_THUMBNAIL_PIXELS = 320
_MAX_CELL_LENGTH = 80


class HitList(NamedTuple):
    """The hits of one query, or the members of one group of duplicates.

    Attributes:
        name: The query's text, path, id or row index, or the group's number.
        image_path: The image to show beside the name.
        kind: "query" or "group".
    """

    name: Any
    hits: Sequence[Hit]
    image_path: Any = None
    kind: str = "query"


def format_table(results: Sequence[HitList]) -> str:
    """Returns one aligned table for each result."""
    tables = []
    for result in results:
        rows = [
            {
                escape.format_one_line(name): _format_cell(value, truncate=name != "id")
                for name, value in record.items()
                if name not in (result.kind, "path")
            }
            for record in _iterate_records([result])
        ]
        table = tabulate.tabulate(rows, "keys", disable_numparse=True) or "no hits"
        tables.append(f"{result.kind}: {_format_cell(result.name)}\n{table}\n")
    return "\n".join(tables) or "no hits\n"


def format_json_lines(results: Sequence[HitList]) -> str:
    """Returns one ASCII line for each hit."""
    return "".join(json.dumps(record) + "\n" for record in _iterate_records(results))


def format_csv(results: Sequence[HitList]) -> str:
    """Returns a header, and one row for each hit."""
    records, output = list(_iterate_records(results)), io.StringIO()
    names = list({name: None for record in records for name in record}) or ["query", "rank", "id"]
    rows: list[list[Any]] = [names, *([record.get(name) for name in names] for record in records)]
    writer = csv.writer(output, lineterminator="\n")
    writer.writerows(map(escape.escape_csv_cell, row) for row in rows)
    return escape.escape_surrogates(output.getvalue())


def format_html(results: Sequence[HitList]) -> str:
    """Returns an ASCII page with a card for each hit, and thumbnails as data URLs."""
    paths = {hit.details.get("path") for result in results for hit in result.hits}
    paths |= {result.image_path for result in results}
    image_paths = [path for path in paths if path and isinstance(path, str)]
    thumbnails = threads.map_in_threads(_render_thumbnail, image_paths)
    images: dict[Any, str] = dict(zip(image_paths, thumbnails, strict=True))
    sections = []
    for result in results:
        title = result.name if result.kind == "query" else f"Group {result.name}"
        cards = "".join(
            _render_card(rank, hit, images.get(hit.details.get("path"), ""))
            for rank, hit in enumerate(result.hits, 1)
        )
        sections.append(
            f"<h2>{images.get(result.image_path, '')}{_escape_html(title)}</h2>\n"
            f"<ol>{cards or 'No hits.'}</ol>"
        )
    template = (importlib.resources.files(__package__) / "hits.html").read_text("utf-8")
    page = string.Template(template).substitute(sections="\n".join(sections) or "<p>No hits.</p>")
    return page.encode("ascii", "xmlcharrefreplace").decode()


FORMATS: dict[str, Callable[[Sequence[HitList]], str]] = {
    "table": format_table,
    "jsonl": format_json_lines,
    "csv": format_csv,
    "html": format_html,
}


def _iterate_records(results: Sequence[HitList]) -> Iterator[dict[str, Any]]:
    for result in results:
        for rank, hit in enumerate(result.hits, 1):
            record = {result.kind: result.name, "rank": rank, "id": hit.id, hit.metric: hit.score}
            for name, value in hit.details.items():
                while name in record:  # A detail such as "rank" must not replace the hit's own.
                    name = f"detail_{name}"
                record[name] = value
            yield record


def _format_cell(value: Any, truncate: bool = True) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    text = escape.format_one_line("" if value is None else str(value))
    is_too_long = truncate and len(text) > _MAX_CELL_LENGTH
    return f"{text[: _MAX_CELL_LENGTH - 3]}..." if is_too_long else text


def _escape_html(value: Any) -> str:
    return html.escape(_format_cell(value, truncate=False))


def _render_card(rank: int, hit: Hit, image: str) -> str:
    name, caption = _escape_html(hit.id), _escape_html(hit.details.get("caption"))
    tile = image or f'<div class="tile{" short" * (len(name) < 9)}">{name}</div>'
    details = "".join(
        f'<p class="details">{_escape_html(key)}: {html.escape(_format_cell(value))}</p>'
        for key, value in hit.details.items()
        if key not in ("caption", "path") and value not in (None, "")
    )
    return (
        f"<li>{tile}<p><b>{rank}</b> {name} <i>{hit.metric} {_format_cell(hit.score)}</i></p>"
        f'<p class="caption" title="{caption}">{caption}</p>{details}</li>'
    )


def _render_thumbnail(path: str) -> str:
    from jhash.encoders import open_photo

    try:
        image = open_photo(path)
    except InputError as error:
        warnings.warn(f"no thumbnail: {escape.format_one_line(str(error))}", stacklevel=2)
        return ""
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return f'<img src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}" alt="">'
