import csv
import io
import json

import pytest
from PIL import Image

from jhash.indexing.queries import Hit
from jhash.report import escape, hits

MARKUP = '<script>alert("x")</script> & \x1b[31m\x9b'


def make_results(*ids, **details):
    return [hits.HitList("query", [Hit(item_id, 0, "distance", details) for item_id in ids])]


def read_csv(results):
    return list(csv.DictReader(io.StringIO(hits.format_csv(results), newline="")))


def test_html_and_table_show_users_text_as_text(tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    details = {"caption": MARKUP, "path": str(tmp_path / "a.png"), MARKUP: MARKUP}
    results = [*make_results("007", MARKUP, **details), hits.HitList(MARKUP, [])]
    page, table = hits.format_html(results), hits.format_table(results)
    assert "<script" not in page and "&lt;script&gt;" in page and "data:image/jpeg" in page
    assert " 007 " in table
    assert not {"\x1b", "\x9b"} & set(page + table)


def test_csv_returns_ids_unchanged():
    ids = [
        "007",
        " a  b ",
        "a\tb\r\nc",
        '"a",b',
        "-5",
        "-dQw4-9.jpg",
        "@user",
        "+44",
        "é\xa0",
        "\x1b",
    ]
    assert [row["id"] for row in read_csv(make_results(*ids))] == ids


def test_csv_marks_formulas_as_text():
    ids = ["=1", "@SUM(A1)", "+1+1", "-2+3|cmd!A0", "\t=1", " =A1"]
    assert [row["id"] for row in read_csv(make_results(*ids))] == [f"'{one}" for one in ids]


def test_control_characters_are_escaped_for_terminals():
    assert escape.escape_controls("a\x1b[0m\r\x9b\u202e\t\n") == "a\\x1b[0m\\r\\x9b\\u202e\t\n"


@pytest.mark.parametrize("format_name", hits.FORMATS)
def test_non_utf8_file_name_is_written_in_every_format(format_name):
    text = hits.FORMATS[format_name](make_results("caf\udce9", caption="caf\udce9"))
    assert b"caf\\udce9" in text.encode()


def test_detail_does_not_replace_field_of_same_name():
    record = json.loads(hits.format_json_lines(make_results("a", id=7, rank=9)))
    assert (record["id"], record["rank"], record["detail_id"], record["detail_rank"]) == (
        "a",
        1,
        7,
        9,
    )


def test_csv_aligns_hits_with_different_metrics():
    rows = read_csv([*make_results("a"), hits.HitList("b", [Hit("c", 0.5, "cosine", {})])])
    assert [(row["distance"], row["cosine"]) for row in rows] == [("0", ""), ("", "0.5")]
