"""Computes the panels of each kind of plot from a sweep's results. `plots` draws them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jhash.experiment.plan import Run
from jhash.experiment.sweep import Result
from jhash.report.results import (
    TaskResult,
    compute_mean_and_std,
    format_assignments,
    format_method_name,
    format_metric_label,
    format_row_name,
    group_by,
    group_by_task,
    join_parts,
)
from jhash.runtime.pytree import get_field_types

# At a radius where fewer queries than this fraction retrieve an item, precision is mostly noise.
_MIN_NON_EMPTY_FRACTION = 0.5
_CURVE_LABELS = {"validation_map": "validation mAP"}


class Line(NamedTuple):
    """Means over the seeds and, for error bars, their standard deviations."""

    x: Any
    y: Any
    std: Any = None


class Panel(NamedTuple):
    """One pair of axes. With `ticks`, x is an index into those evenly spaced values."""

    title: str
    x_label: str
    y_label: str
    lines: dict[str, Line]
    ticks: Sequence[str] = ()
    log_x: bool = False
    starts_at_origin: bool = False


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _build_bits_panels(results: Sequence[Result], metrics: Sequence[str]) -> Iterator[Panel]:
    ticks = [str(bits) for bits in sorted({result.run.method.bits for result in results})]
    for metric, (task, scored) in itertools.product(metrics, group_by_task(results).items()):
        scored = [result for result in scored if metric in result.score]
        by_config = group_by(scored, lambda r: format_assignments(r.run.varied_config))
        for config, group in by_config.items():
            lines = {
                name: _build_line(group_by(row, lambda r: str(r.run.method.bits)), ticks, metric)
                for name, row in group_by(group, lambda r: format_row_name(r.run)).items()
            }
            label = format_metric_label(metric, group)
            yield Panel(f"{task}\n{config}".strip(), "code length (bits)", label, lines, ticks)


def _build_sensitivity_panels(results: Sequence[Result], metrics: Sequence[str]) -> Iterator[Panel]:
    assignments = [pair for run, _ in results for pair in run.varied + run.varied_config]
    bit_counts = sorted({result.run.method.bits for result in results})
    for metric, (task, scored) in itertools.product(metrics, group_by_task(results).items()):
        scored = [result for result in scored if metric in result.score]
        title = f"{task}\n{join_parts(*bit_counts)} bits"
        for setting, pairs in group_by(assignments, lambda pair: pair[0]).items():
            ticks = list(dict.fromkeys(value for _, value in pairs))
            if all(map(is_number, ticks)):
                ticks.sort(key=float)
            if lines := _build_setting_lines(setting, ticks, metric, scored):
                yield Panel(title, setting, format_metric_label(metric, scored), lines, ticks)


def _build_setting_lines(
    setting: str, ticks: Sequence[str], metric: str, scored: list[TaskResult]
) -> dict[str, Line]:
    has_several_lengths = len({result.run.method.bits for result in scored}) > 1

    def get_varied(result: TaskResult) -> dict[str, str]:
        return dict(result.run.varied + result.run.varied_config)

    def format_name(result: TaskResult) -> str:
        others = tuple(pair for pair in get_varied(result).items() if pair[0] != setting)
        bits = has_several_lengths and f"{result.run.method.bits} bits"
        return join_parts(format_method_name(result.run), format_assignments(others), bits)

    rows = group_by((result for result in scored if setting in get_varied(result)), format_name)
    lines = {
        name: _build_line(group_by(row, lambda r: get_varied(r)[setting]), ticks, metric)
        for name, row in rows.items()
    }
    # A method without the setting is a horizontal reference line, unless the config varies.
    if lines and not any(setting in dict(result.run.varied_config) for result in scored):
        varied_names = {result.run.name for result in scored if result.run.varied}
        constant = (result for result in scored if result.run.name not in varied_names)
        for name, row in group_by(constant, format_name).items():
            lines[name] = _build_line(dict.fromkeys(ticks, row), ticks, metric)
    return lines


def _build_pr_panels(results: Sequence[Result], metrics: Sequence[str]) -> Iterator[Panel]:
    def build_line(row: list[TaskResult]) -> Line:
        recall, precision, empty = (
            np.mean([result.score["pr_curve"][name] for result in row], axis=0)
            for name in ("recall", "precision", "empty")
        )
        # The stored precision counts an empty ball as 0, which would bend the curve to the origin.
        is_shown = 1 - empty >= _MIN_NON_EMPTY_FRACTION
        precision = precision[is_shown] / (1 - empty[is_shown])
        return Line(np.r_[0, recall[is_shown]], np.r_[precision[0], precision])

    template = Panel("", "recall", "precision", {}, starts_at_origin=True)
    return _build_curve_panels(results, build_line, template)


def _build_precision_panels(results: Sequence[Result], metrics: Sequence[str]) -> Iterator[Panel]:
    def build_line(row: list[TaskResult]) -> Line:
        curves = [result.score["precision_at_k"] for result in row]
        length = min(len(curve["k"]) for curve in curves)  # Database sizes may vary with the seed.
        precisions = [curve["precision"][:length] for curve in curves]
        return Line(curves[0]["k"][:length], *compute_mean_and_std(precisions))

    return _build_curve_panels(
        results, build_line, Panel("", "k", "precision at k", {}, log_x=True)
    )


def _build_curve_panels(
    results: Sequence[Result], build_line: Callable[[list[TaskResult]], Line], template: Panel
) -> Iterator[Panel]:
    for task, scored in group_by_task(results).items():
        for column, group in group_by(scored, lambda r: _format_column_name(r.run)).items():
            rows = group_by(group, lambda r: format_row_name(r.run))
            lines = {name: build_line(row) for name, row in rows.items()}
            yield template._replace(title=f"{task}\n{column}", lines=lines)


def _build_convergence_panels(results: Sequence[Result], metrics: Sequence[str]) -> Iterator[Panel]:
    """Yields a panel for each method and curve, since no two methods have the same objective."""
    curves = [(name, r) for r in results for name in r.record.get("curves", ())]
    for (title, name), group in group_by(
        curves, lambda c: (format_row_name(c[1].run), c[0])
    ).items():
        lines = {}
        for column, seeds in group_by(group, lambda c: _format_column_name(c[1].run)).items():
            # Early stopping gives the seeds different lengths; the mean ends with the shortest.
            steps = zip(*(result.record["curves"][name] for _, result in seeds), strict=False)
            mean = np.mean(list(steps), axis=1)
            lines[column] = Line(range(1, len(mean) + 1), mean)
        has_epochs = "epochs" in get_field_types(type(group[0][1].run.method))
        y_label = _CURVE_LABELS.get(name, name.replace("_", " "))
        if has_epochs and name == "objective":
            y_label = "training loss"
        yield Panel(title, "epoch" if has_epochs else "iteration", y_label, lines)


def _build_line(by_tick: dict[str, list[TaskResult]], ticks: Sequence[str], metric: str) -> Line:
    present = [tick for tick in ticks if tick in by_tick]
    pairs = [compute_mean_and_std([r.score[metric] for r in by_tick[tick]]) for tick in present]
    return Line([ticks.index(tick) for tick in present], *np.transpose(pairs))


def _format_column_name(run: Run) -> str:
    return join_parts(format_assignments(run.varied_config), f"{run.method.bits} bits")


PANEL_BUILDERS: dict[str, Callable[[Sequence[Result], Sequence[str]], Iterator[Panel]]] = {
    "bits": _build_bits_panels,
    "pr": _build_pr_panels,
    "precision": _build_precision_panels,
    "convergence": _build_convergence_panels,
    "sensitivity": _build_sensitivity_panels,
}
