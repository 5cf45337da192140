"""Builds the tables of a sweep's results. `table_formats` renders them."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jhash.experiment.plan import Assignments, Run
from jhash.experiment.sweep import Result
from jhash.report import scores
from jhash.report.results import (
    RECONSTRUCTION_NOTE,
    Task,
    TaskResult,
    compute_mean_and_std,
    format_assignments,
    format_method_name,
    format_metric_label,
    format_row_name,
    format_run_name,
    format_slug,
    group_by,
    group_by_task,
    join_parts,
)

# The values that --vary gave the config, and the code length.
Column = tuple[Assignments, int]
_CHANCE_KEYS = {"map": "chance", "neighbour_recall": "chance", "partner_recall": "partner_chance"}
_DIGITS = 4


class Cell(NamedTuple):
    """A mean or a status such as "failed", with any standard deviation and remark, as text."""

    value: str
    std: str = ""
    remark: str = ""
    is_best: bool = False


class Row(NamedTuple):
    name: str
    cells: list[Cell]


class Block(NamedTuple):
    """The rows of one direction: the methods, then reference values such as chance."""

    direction: str
    method_rows: list[Row]
    reference_rows: list[Row]


class Table(NamedTuple):
    """One metric on one kind of database, with a block for each direction."""

    title: str
    label: str
    headings: list[str]
    blocks: list[Block]


@dataclasses.dataclass(frozen=True)
class Report:
    """The tables of a sweep, and the text that goes with them.

    Attributes:
        preamble: Lines that name the data, the metric and the splits.
        caption: `preamble` as one sentence, without split sizes that vary.
        method_notes: Remarks that a reader of a published table needs.
        run_notes: Warnings and errors of single runs.
        records: The unrounded figures, for CSV.
    """

    preamble: list[str]
    caption: str
    tables: list[Table]
    method_notes: list[str]
    run_notes: list[str]
    records: list[dict[str, Any]]


def build_report(
    results: Sequence[Result], metrics: Sequence[str], source: str, class_names: Any = None
) -> Report:
    """Returns the means of `metrics` over the seeds. `source` is the name of the data."""
    tasks = group_by_task(results)
    tables = []
    for metric, same_database in itertools.product(
        metrics, group_by(tasks, lambda task: task.codes).values()
    ):
        scored = {task: [r for r in tasks[task] if metric in r.score] for task in same_database}
        if scored := {task: results for task, results in scored.items() if results}:
            tables.append(_build_table(metric, scored, results))

    seed_count = len({result.run.seed for result in results})
    seeds = f"mean ± standard deviation over {seed_count} seeds" if seed_count > 1 else "one seed"
    preamble, caption = [f"On {source}, {seeds}"], [f"On {source}, {seeds}"]
    if all_scores := list(itertools.chain(*tasks.values())):
        rankings = _describe_each_config(all_scores, lambda r: scores.describe_metric(r.score))
        splits = _describe_each_config(all_scores, lambda r: _describe_split(r, class_names))
        protocol = all_scores[0].record["protocol"]
        preamble += rankings + splits
        is_one_split = len(splits) == 1 and " or " not in splits[0]
        caption += rankings + (splits if is_one_split else [f"{protocol} protocol"])
    notes = _collect_method_notes(results), _collect_run_notes(results)
    records = _build_records(tasks, metrics, class_names)
    return Report(preamble, "; ".join(caption), tables, *notes, records)


def _get_column(run: Run) -> Column:
    return run.varied_config, run.method.bits


def _build_table(
    metric: str, tasks: dict[Task, list[TaskResult]], results: Sequence[Result]
) -> Table:
    configs = list(dict.fromkeys(result.run.varied_config for result in results))
    columns = sorted(
        {_get_column(result.run) for result in results},
        key=lambda column: (configs.index(column[0]), column[1]),
    )
    bit_counts = {bits for _, bits in columns}
    has_bits_in_title = len(bit_counts) == 1 and len(configs) > 1
    headings = [
        join_parts(format_assignments(config), not has_bits_in_title and f"{bits} bits")
        for config, bits in columns
    ]
    first_task, all_scores = next(iter(tasks)), list(itertools.chain(*tasks.values()))
    title = join_parts(
        format_metric_label(metric, all_scores),
        first_task if len(tasks) == 1 else first_task.database,
        has_bits_in_title and f"{min(bit_counts)} bits",
    )
    if first_task.codes == "held_out":
        sizes = {(r.score["query_count"], r.score["database_count"]) for r in all_scores}
        size = f"; {scores.describe_sizes(*sizes.pop())}" if len(sizes) == 1 else ""
        title += f" (no training row{size})"
    blocks = [
        Block(
            task.direction,
            _build_method_rows(metric, task, scored, results, columns),
            _build_reference_rows(metric, scored, columns),
        )
        for task, scored in tasks.items()
    ]
    return Table(title, format_slug(f"{metric} {first_task.codes}"), headings, blocks)


def _build_method_rows(
    metric: str,
    task: Task,
    scored: list[TaskResult],
    results: Sequence[Result],
    columns: list[Column],
) -> list[Row]:
    planned = group_by(results, lambda r: (format_row_name(r.run), _get_column(r.run)))
    finished = group_by(scored, lambda r: (format_row_name(r.run), _get_column(r.run)))
    rows = []
    for name, row_results in group_by(results, lambda r: format_row_name(r.run)).items():
        keys = [(name, column) for column in columns]
        has_scores = any("scores" in record for _, record in row_results)
        is_cross_modal = not row_results[0].run.method.accepts_view_count(1)
        is_expected = task.codes == "encoded" and is_cross_modal == (task.query != task.target)
        if any(key in finished for key in keys) or (is_expected and not has_scores):
            cells = [_build_cell(metric, finished.get(k, []), planned.get(k, [])) for k in keys]
            rows.append(Row(name, cells))

    select_best = min if metric == "empty_balls" else max
    for index, column in enumerate(columns):
        competing = [row.cells for row in rows if (row.name, column) in finished]
        if len(competing) > 1:  # Means that are equal as displayed are all marked.
            best = select_best((cells[index].value for cells in competing), key=float)
            for cells in competing:
                cells[index] = cells[index]._replace(is_best=cells[index].value == best)
    return rows


def _build_reference_rows(
    metric: str, scored: list[TaskResult], columns: list[Column]
) -> list[Row]:
    # All methods of a seed have the same split, so each seed counts once.
    by_config = group_by(scored, lambda result: result.run.varied_config)
    seeds = [{r.run.seed: r for r in by_config.get(config, [])}.values() for config, _ in columns]

    def build_row(name: str, get_value: Callable[[TaskResult], float]) -> Row:
        means = [
            f"{sum(map(get_value, results)) / len(results):.{_DIGITS}f}" if results else "-"
            for results in seeds
        ]
        return Row(name, list(map(Cell, means)))

    rows = []
    if metric in _CHANCE_KEYS:
        rows.append(build_row("chance", lambda result: result.score[_CHANCE_KEYS[metric]]))
    varies_unseen = any("unseen" in dict(config) for config, _ in columns)
    if varies_unseen and scored[0].record["unseen_similarity"]:
        rows.append(build_row("word-vector similarity", lambda r: r.record["unseen_similarity"]))
    return rows


def _build_cell(metric: str, scored: list[TaskResult], planned: list[Result]) -> Cell:
    if not scored:
        if any("error" in record for _, record in planned):
            return Cell("failed")
        return Cell("-" if all(record for _, record in planned) else "not run")
    mean, std = compute_mean_and_std([result.score[metric] for result in scored])
    remark = f"({len(scored)} of {len(planned)} seeds)" * (len(scored) < len(planned))
    return Cell(f"{mean:.{_DIGITS}f}", "" if math.isnan(std) else f"{std:.{_DIGITS}f}", remark)


def _describe_split(result: TaskResult, class_names: Any) -> str:
    return scores.describe_protocol(result.record["protocol"], result.record["split"], class_names)


def _describe_each_config(
    scored: list[TaskResult], describe: Callable[[TaskResult], str]
) -> list[str]:
    """Returns one line if all configs have the same description, and otherwise one for each."""
    by_config = group_by(scored, lambda result: format_assignments(result.run.varied_config))
    lines = {
        config: " or ".join(dict.fromkeys(map(describe, results)))
        for config, results in by_config.items()
    }
    distinct = set(lines.values())
    return list(distinct) if len(distinct) == 1 else [f"{k}: {text}" for k, text in lines.items()]


def _collect_method_notes(results: Sequence[Result]) -> list[str]:
    notes = [RECONSTRUCTION_NOTE] * any(run.method.is_reconstruction for run, _ in results)
    for run, record in results:
        sample_size = record.get("diagnostics", {}).get("training_rows")
        if sample_size is not None and sample_size < (row_count := record["split"]["train"]):
            notes.append(
                f"{format_method_name(run)} trained on a sample of {sample_size:,.0f} of the "
                f"{row_count:,} rows"
            )
    return list(dict.fromkeys(notes))


def _collect_run_notes(results: Sequence[Result]) -> list[str]:
    notes = []
    for run, record in results:
        notes += record.get("split", {}).get("notes", ())
        notes += [f"{format_run_name(run)}: {warning}" for warning in record.get("warnings", ())]
        if "error" in record:
            notes.append(f"{format_run_name(run)} failed: {record['error']}")
    return list(dict.fromkeys(notes))


def _build_records(
    tasks: dict[Task, list[TaskResult]], metrics: Sequence[str], class_names: Any
) -> list[dict[str, Any]]:
    """Returns a record for each method, code length and task, with columns for each config."""
    records = []
    for task, scored in tasks.items():
        rows = group_by(scored, lambda r: (r.run.name, r.run.varied, r.run.method.bits))
        for (name, varied, bits), row in rows.items():
            record = {"method": name, "settings": format_assignments(varied), "bits": bits}
            record |= task._asdict()
            by_config = group_by(row, lambda r: format_assignments(r.run.varied_config))
            for config, seeds in by_config.items():
                cells = _summarize_seeds(seeds, metrics, class_names)
                record |= {f"{k} ({config})" if config else k: cell for k, cell in cells.items()}
            records.append(record)
    return records


def _summarize_seeds(
    seeds: list[TaskResult], metrics: Sequence[str], class_names: Any
) -> dict[str, Any]:
    first, results = seeds[0], [Result(result.run, result.record) for result in seeds]
    cells: dict[str, Any] = {"seeds": len(seeds)}
    for metric in (metric for metric in metrics if metric in first.score):
        mean, std = compute_mean_and_std([result.score[metric] for result in seeds])
        cells |= {metric: mean, f"{metric}_std": None if len(seeds) == 1 else std}
    if "partner_recall" in cells:
        cells["partner_chance"] = compute_mean_and_std([r.score["partner_chance"] for r in seeds])[
            0
        ]
    sizes = {"query": first.score["query_count"], "database": first.score["database_count"]}
    split = first.record["split"] | sizes
    return cells | {
        "chance": compute_mean_and_std([result.score["chance"] for result in seeds])[0],
        "metric": scores.describe_metric(first.score),
        "split": scores.describe_protocol(first.record["protocol"], split, class_names),
        "unseen_similarity": first.record["unseen_similarity"],
        "notes": "; ".join(_collect_method_notes(results) + _collect_run_notes(results)),
    }
