"""Renders a sweep's report as plain text, Markdown, LaTeX and CSV."""

import csv
import io
from collections.abc import Callable

import tabulate

from jhash.report.escape import escape_csv_cell, escape_latex, escape_markdown, format_one_line
from jhash.report.results import SIGNATURE, check_file_signature, format_slug
from jhash.report.tables import Cell, Report, Table
from jhash.storage import atomic_write
from jhash.storage.paths import AnyPath

FILES = ("table.md", "table.tex", "table.csv")
_CSV_HEADER = "method,settings,bits,query,target,codes"


def check_output_directory(directory: AnyPath) -> None:
    """Raises `InputError` if a table would replace a file that no sweep wrote."""
    for path in (directory / name for name in FILES):
        atomic_write.check_writable(path)
        check_file_signature(path, _CSV_HEADER if path.suffix == ".csv" else "")


def write_tables(report: Report, directory: AnyPath) -> list[AnyPath]:
    """Writes `FILES` in `directory`, and returns their paths."""
    check_output_directory(directory)
    latex = format_latex(report, directory.resolve().name)
    for name, text in zip(FILES, (format_markdown(report), latex, format_csv(report)), strict=True):
        atomic_write.write_text(directory / name, text)
    return [directory / name for name in FILES]


def format_text(report: Report) -> str:
    """Returns the report for a terminal."""

    def format_lines(lines: list[str]) -> str:
        return "\n".join(map(format_one_line, lines))

    tables = [
        f"{format_one_line(table.title)}\n{_format_grid(table, 'simple', format_one_line, '{}')}"
        for table in report.tables
    ]
    notes = format_lines(report.method_notes + report.run_notes)
    return "\n\n".join(filter(None, [format_lines(report.preamble), *tables, notes]))


def format_markdown(report: Report) -> str:
    """Returns the report as Markdown, with the best mean of each column and direction in bold."""

    def format_list(lines: list[str]) -> str:
        return "\n".join(f"- {escape_markdown(line)}" for line in lines)

    parts = [f"<!-- {SIGNATURE}. -->", format_list(report.preamble)]
    for table in report.tables:
        parts.append(f"### {escape_markdown(table.title)}")
        parts.append(_format_grid(table, "pipe", escape_markdown, "**{}**"))
    parts.append(format_list(report.method_notes + report.run_notes))
    return "\n\n".join(filter(None, parts)) + "\n"


def format_latex(report: Report, label_prefix: str = "") -> str:
    """Returns a float for each table, labelled `tab:PREFIX-METRIC-DATABASE`."""
    lines = [f"% {SIGNATURE}.", r"% It needs \usepackage{booktabs,graphicx}."]
    lines += [f"% {format_one_line(note)}" for note in report.run_notes]
    for table in report.tables:
        title = (
            table.title if table.title.startswith("mAP") else _capitalize_first_letter(table.title)
        )
        rows = [row for block in table.blocks for row in block.method_rows]
        has_bold = any(cell.is_best for row in rows for cell in row.cells)
        sentences = [title, report.caption, *["The best mean is in bold"] * has_bold]
        caption = " ".join(f"{sentence}." for sentence in sentences + report.method_notes)
        lines += [
            "",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape_latex(caption)}}}",
            rf"\label{{tab:{format_slug(f'{label_prefix} {table.label}')}}}",
            r"\smallskip",
            # A table that is wider than the line is scaled down, if graphicx is loaded.
            r"\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            *_format_tabular(table),
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def format_csv(report: Report) -> str:
    """Returns the report's unrounded records as CSV."""
    columns = [*_CSV_HEADER.split(","), *(name for record in report.records for name in record)]
    output = io.StringIO()
    writer = csv.DictWriter(output, list(dict.fromkeys(columns)), lineterminator="\n")
    writer.writeheader()
    for record in report.records:
        writer.writerow({name: escape_csv_cell(cell) for name, cell in record.items()})
    return output.getvalue()


def _format_tabular(table: Table) -> list[str]:
    def format_row(texts: list[str]) -> str:
        return " & ".join(texts) + r" \\"

    has_directions = len(table.blocks) > 1
    names = ["Task"] * has_directions + ["Method"]
    lines = [
        rf"\begin{{tabular}}{{{'l' * len(names)}{'c' * len(table.headings)}}}",
        r"\toprule",
        format_row([*names, *map(escape_latex, table.headings)]),
    ]
    for block in table.blocks:
        lines.append(r"\midrule")
        for index, row in enumerate(block.method_rows + block.reference_rows):
            if index == len(block.method_rows):
                lines.append(rf"\cmidrule{{{len(names)}-{len(names) + len(table.headings)}}}")
            task = [
                escape_latex(_capitalize_first_letter(block.direction)) * (index == 0)
            ] * has_directions
            cells = [_format_cell(cell, r"\textbf{{{}}}", r"$\pm$") for cell in row.cells]
            lines.append(format_row([*task, escape_latex(row.name), *cells]))
    return [*lines, r"\bottomrule", r"\end{tabular}}"]


def _format_grid(table: Table, style: str, escape: Callable[[str], str], bold: str) -> str:
    has_directions = len(table.blocks) > 1
    header = ["task"] * has_directions + ["method", *map(escape, table.headings)]
    rows = [
        [escape(block.direction)] * has_directions
        + [escape(row.name), *(_format_cell(cell, bold, "±") for cell in row.cells)]
        for block in table.blocks
        for row in block.method_rows + block.reference_rows
    ]
    return tabulate.tabulate(rows, header, style, disable_numparse=True)


def _format_cell(cell: Cell, bold: str, plus_minus: str) -> str:
    value = bold.format(cell.value) if cell.is_best else cell.value
    return " ".join(filter(None, [value, cell.std and f"{plus_minus} {cell.std}", cell.remark]))


def _capitalize_first_letter(text: str) -> str:
    return text[:1].upper() + text[1:]
