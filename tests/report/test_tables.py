import csv
import shutil
import subprocess

import pytest
from synthetic_results import make_result

import jhash
from jhash.report import escape, scores, tables
from jhash.report.results import RECONSTRUCTION_NOTE, choose_metrics
from jhash.report.table_formats import (
    format_csv,
    format_latex,
    format_markdown,
    format_text,
    write_tables,
)

FORMATTERS = (format_text, format_markdown, format_latex, format_csv)


class Reconstructed(jhash.ITQ):
    is_reconstruction = True


def build_report(results, metrics=("map",)):
    return tables.build_report(results, metrics, "synthetic.npz")


def get_rows(report):
    """Returns the cells of each row of the Markdown tables, headers included."""
    lines = [line for line in format_markdown(report).splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def make_two_direction_results():
    results = []
    for name, values in ("a", (0.6, 0.2)), ("b", (0.3, 0.4)):
        for seed in range(2):
            first, second = (
                make_result(value + seed / 10, name, seed=seed, score={"query": q, "target": t})
                for value, (q, t) in zip(
                    values, [("image", "text"), ("text", "image")], strict=True
                )
            )
            first.record["scores"] += second.record["scores"]
            results.append(first)
    return results


def test_cells_hold_mean_and_sample_standard_deviation():
    results = [make_result(value, bits=32, seed=seed) for seed, value in enumerate((0.2, 0.4, 0.6))]
    report = build_report([*results, make_result(0.25)])
    assert get_rows(report) == [
        ["method", "16 bits", "32 bits"],
        ["itq", "0.2500", "0.4000 ± 0.2000"],
        ["chance", "0.1000", "0.1000"],
    ]
    row = next(csv.DictReader(format_csv(report).splitlines()))
    assert (float(row["map"]), float(row["map_std"])) == pytest.approx((0.4, 0.2))
    for text in (formatter(report) for formatter in FORMATTERS):
        assert "mAP over the full ranking, expected ties" in text
        assert "standard protocol: 90 training rows" in text


def test_one_table_has_both_directions_with_best_mean_in_bold():
    latex = format_latex(build_report(make_two_direction_results()), "My run")
    assert latex.count(r"\begin{table}") == 1 and r"\label{tab:my-run-map-encoded}" in latex
    assert r"Image to text & a & \textbf{0.6500} $\pm$ 0.0707 \\" in latex
    assert r"Text to image & a & 0.2500 $\pm$ 0.0707 \\" in latex
    assert r" & b & \textbf{0.4500} $\pm$ 0.0707 \\" in latex
    assert latex.count(r"\textbf") == 2


@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_latex_compiles(tmp_path, packages):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    results = make_two_direction_results() + [
        make_result(0.5, "[*_ 5% $& \\x", bits, method=Reconstructed, warnings=["a\n} b"])
        for bits in range(8, 88, 8)
    ]
    write_tables(build_report(results), tmp_path)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}"
        r"\begin{document}\input{table}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert ("Overfull" in process.stdout) == ("graphicx" not in packages)


def test_reconstructions_are_marked_in_every_format():
    report = build_report([make_result(0.5, "dbrc", method=Reconstructed), make_result(0.4)])
    assert [row[0] for row in get_rows(report)[1:3]] == ["dbrc†", "itq"]
    assert all(RECONSTRUCTION_NOTE in formatter(report) for formatter in FORMATTERS)


@pytest.mark.parametrize(
    ("name", "values"), [("top_k", (5, 50)), ("ties", ("index", "expected")), ("queries", (5, 9))]
)
def test_different_configs_get_different_columns(name, values):
    report = build_report(
        [
            make_result(score, varied_config=((name, str(value)),), score={name: value})
            for value, score in zip(values, (0.25, 0.5), strict=True)
        ]
    )
    headings = [f"{name}={value}" for value in values]
    assert get_rows(report)[:2] == [["method", *headings], ["itq", "0.2500", "0.5000"]]
    (row,) = csv.DictReader(format_csv(report).splitlines())
    assert [row[f"map ({heading})"] for heading in headings] == ["0.25", "0.5"]


def test_each_kind_of_database_gets_its_own_table():
    result = make_result(0.1, "zsh", score={"codes": "held_out", "database_count": 40})
    for value, codes in (0.9, "learned"), (0.3, "encoded"):
        result.record["scores"] += make_result(value, score={"codes": codes}).record["scores"]
    report = build_report([result, make_result(0.2)])
    assert [row for row in get_rows(report) if row[0] in ("zsh", "itq")] == [
        ["zsh", "**0.3000**"],
        ["itq", "0.2000"],
        ["zsh", "0.9000"],
        ["zsh", "0.1000"],
    ]
    _, learned, held_out = report.tables
    assert "learned" in learned.title and "10 queries, 40 database items" in held_out.title


def test_missing_runs_and_training_samples_are_reported():
    report = build_report(
        [
            make_result(0.5, diagnostics={"training_rows": 40}, warnings=["collapsed"]),
            make_result(None, seed=1, error="diverged"),
            make_result(None, "failing", error="exception"),
            make_result(None, "pending"),
        ]
    )
    assert [row[1] for row in get_rows(report)[1:4]] == [
        "0.5000 (1 of 2 seeds)",
        "failed",
        "not run",
    ]
    assert report.method_notes + report.run_notes == [
        "itq trained on a sample of 40 of the 90 rows",
        "itq, 16 bits, seed 0: collapsed",
        "itq, 16 bits, seed 1 failed: diverged",
        "failing, 16 bits, seed 0 failed: exception",
    ]


def test_report_is_written_when_all_runs_failed(tmp_path):
    write_tables(build_report([make_result(None, error="exception")]), tmp_path)
    assert "failed: exception" in (tmp_path / "table.md").read_text()
    write_tables(build_report([make_result(0.5)]), tmp_path)
    assert "0.5000" in (tmp_path / "table.tex").read_text()


def test_varied_unseen_classes_show_their_similarity():
    result = make_result(0.5, varied_config=(("unseen", "cat"),), unseen_similarity=0.375)
    assert get_rows(build_report([result]))[-1] == ["word-vector similarity", "0.3750"]


def test_radius_precision_comes_with_empty_balls_where_lowest_is_best():
    results = [make_result(0.8, "a"), make_result(0.4, "b", score={"empty_balls": 0.1})]
    report = build_report(results, choose_metrics(["radius_precision"], has_labels=True))
    values = [row[1] for row in get_rows(report) if row[0] != "method"]
    assert values == ["**0.4000**", "0.2000", "0.2500", "**0.1000**"]
    assert "empty balls at radius 2" in report.tables[1].title


def test_user_text_is_escaped():
    names = "=1+1 | <b>\n\\input{x} 5% a_b $&", "[*"
    report = build_report([make_result(0.5, names[0]), make_result(0.6, names[1])])
    assert r"| =1+1 \| \<b\> \\input{x} 5% a_b \$\& " in format_markdown(report)
    assert r"\textbackslash{}input\{x\} 5\% a\_b \$\& & 0.5000" in format_latex(report)
    assert "\n{[}{*} & " in format_latex(report)
    assert next(csv.DictReader(format_csv(report).splitlines()))["method"].startswith("'=1+1")


def test_latex_uses_commands_for_symbols_that_pdflatex_lacks():
    text = '\N{GREEK SMALL LETTER ALPHA}≤λ "a--b"'
    expected = r"$\alpha$$\leq$$\lambda$ \texttt{\char34}a-{}-b\texttt{\char34}"
    assert escape.escape_latex(text) == expected


def test_partner_recall_is_reported_with_its_own_random_baseline():
    result = make_result(0.5, score={"partner_recall": 0.7, "partner_chance": 0.41, "top_k": 9})
    (score,) = result.record["scores"]
    del score["map"]
    text = scores.format_scores([score])
    assert "0.4100" in text and "0.1000" not in text
    (row,) = csv.DictReader(format_csv(build_report([result], ["partner_recall"])).splitlines())
    assert float(row["partner_chance"]) == 0.41
