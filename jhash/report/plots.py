"""Draws a sweep's plots, as an overview and one file for each panel. Needs the `plots` extra."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jhash.errors import InputError, check_choice, require_extra
from jhash.experiment.plan import Run
from jhash.experiment.sweep import Result
from jhash.report.panels import PANEL_BUILDERS, Line, Panel, is_number
from jhash.report.results import (
    RECONSTRUCTION_NOTE,
    SIGNATURE,
    check_file_signature,
    format_row_name,
    make_unique_slugs,
)
from jhash.storage import atomic_write
from jhash.storage.paths import AnyPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PANEL_DIRECTORY = "panels"
# Okabe and Ito's colours, which colour-blind readers can distinguish, with grey for yellow.
_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")
_MARKERS = "osD^v<>PXph"
_DASHES = ("-", "--", "-.", ":")
_METADATA = {"pdf": {"Creator": SIGNATURE, "CreationDate": None}, "png": {"Software": SIGNATURE}}
_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    # Publishers reject the default Type 3 fonts.
    "pdf.fonttype": 42,
    # A dollar sign in a user's name is not mathematics.
    "text.parse_math": False,
    "text.usetex": False,
}


def check_plots(
    kinds: Sequence[str], runs: Sequence[Run], has_labels: bool, directory: AnyPath | None
) -> None:
    """Raises `InputError`, before any training, for a plot that cannot be drawn or saved."""
    for kind in kinds:
        check_choice("plot", kind, PANEL_BUILDERS)
        require_extra("plots", "matplotlib")
        if directory is None:
            raise InputError("--plots needs an output directory; give --workdir")
        if kind in ("pr", "precision") and not has_labels:
            raise InputError(f"the {kind} plot needs labels, and the data has none")
        if kind == "sensitivity" and not any(run.varied or run.varied_config for run in runs):
            raise InputError("the sensitivity plot needs a setting that varies; give --vary")
        if kind == "convergence" and not any(run.method.steps for run in runs):
            raise InputError("the convergence plot needs an iterative method, and there is none")
        for suffix in _METADATA:
            check_file_signature(directory / f"{kind}.{suffix}")
        atomic_write.check_writable(directory / PANEL_DIRECTORY / f"{kind}.pdf")


def write_plots(
    kinds: Sequence[str],
    results: Sequence[Result],
    metrics: Sequence[str],
    caption: str,
    directory: AnyPath,
) -> list[AnyPath]:
    """Saves each kind of plot that has data, and returns the paths in `directory`.

    The overview, in PDF and PNG, has `caption` as its footnote. Each of its panels is also a PDF
    file in `PANEL_DIRECTORY`.
    """
    check_plots(kinds, [result.run for result in results], True, directory)
    if any(run.method.is_reconstruction for run, _ in results):
        caption += f". {RECONSTRUCTION_NOTE}"
    metrics = [metric for metric in metrics if metric != "empty_balls"]
    paths = []
    for kind in kinds:
        import matplotlib

        if not (panels := list(PANEL_BUILDERS[kind](results, metrics))):
            continue
        # A line has the same style in every file, and a method in every kind of plot.
        shown = [name for panel in panels for name in panel.lines]
        rows = [name for run, _ in results if (name := format_row_name(run)) in shown]
        line_names = list(dict.fromkeys(rows + shown))
        with matplotlib.rc_context(_STYLE):
            figure = draw_figure(panels, line_names, caption)
            for suffix in _METADATA:
                paths.append(directory / f"{kind}.{suffix}")
                _save_figure(figure, paths[-1])
            for panel, name in zip(panels, _name_panel_files(kind, panels), strict=True):
                _save_figure(draw_figure([panel], line_names), directory / PANEL_DIRECTORY / name)
    return paths + [directory / PANEL_DIRECTORY] * bool(paths)


def draw_figure(panels: Sequence[Panel], line_names: Sequence[str], caption: str = "") -> "Figure":
    """Returns `panels` under one legend. The index in `line_names` selects a line's style."""
    from matplotlib.figure import Figure

    names = [name for name in line_names if any(name in panel.lines for panel in panels)]
    column_count = 2 if len(panels) in (2, 4) else min(len(panels), 3)
    tasks = [panel.title.partition("\n")[0] for panel in panels]
    if tasks.count(tasks[0]) in (2, 4):  # A row then holds the panels of one task.
        column_count = 2
    row_count, width = math.ceil(len(panels) / column_count), (3.5, 6.0, 7.8)[column_count - 1]
    legend_columns = max(int(width / (0.55 + 0.065 * max(map(len, names)))), 1)
    footnote = textwrap.wrap(caption and f"{caption}.", int(21 * width))
    footnote_height = 0.11 * len(footnote) + 0.1 * bool(footnote)
    body_height = 2.3 * row_count + 0.19 * math.ceil(len(names) / legend_columns)
    figure = Figure(figsize=(width, body_height + footnote_height), layout="constrained")
    body: Any = figure
    if footnote:
        ratios = body_height, footnote_height
        body, footer = figure.subfigures(2, squeeze=False, height_ratios=ratios).flat
        footer.text(0.5, 0.5, "\n".join(footnote), ha="center", va="center", size=5.5, color="0.35")
    handles = {}
    first_axes: dict[tuple[str, str], Any] = {}
    for number, panel in enumerate(panels, 1):
        # Panels of one quantity share the y axis, so that their slopes are comparable.
        quantity = panel.title, panel.y_label
        axes = body.add_subplot(row_count, column_count, number, sharey=first_axes.get(quantity))
        first_axes.setdefault(quantity, axes)
        for name, line in panel.lines.items():
            handles[name] = _draw_line(axes, panel, line, line_names.index(name))
        _format_axes(axes, panel)
    legend_style = {"loc": "outside upper center", "ncols": legend_columns, "frameon": False}
    body.legend([handles[name] for name in names], names, **legend_style)
    return figure


def _format_axes(axes: Any, panel: Panel) -> None:
    title = "\n".join(textwrap.fill(line, 38) for line in panel.title.splitlines())
    axes.set(title=title, xlabel=panel.x_label, ylabel=textwrap.fill(panel.y_label, 32))
    if panel.starts_at_origin:
        axes.set(xlim=(0, 1), ylim=(0, None))
    elif panel.log_x:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    elif panel.ticks:
        is_crowded = max(map(len, panel.ticks)) * len(panel.ticks) > 30
        rotation = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
        axes.set_xticks(range(len(panel.ticks)), panel.ticks, **rotation)
    elif all(isinstance(line.x, range) for line in panel.lines.values()):
        axes.xaxis.get_major_locator().set_params(integer=True)


def _draw_line(axes: Any, panel: Panel, line: Line, style_index: int) -> Any:
    cycle, colour_index = divmod(style_index, len(_COLOURS))
    colour = _COLOURS[colour_index]
    (handle,) = axes.plot(
        line.x,
        line.y,
        color=colour,
        # Categorical values are not interpolated.
        linestyle=_DASHES[cycle % len(_DASHES)] if all(map(is_number, panel.ticks)) else "none",
        marker=_MARKERS[style_index % len(_MARKERS)],
        markevery=1 if panel.ticks else math.ceil(len(line.x) / 16),
        clip_on=not panel.starts_at_origin,
    )
    if line.std is not None and np.isfinite(line.std).any():
        axes.errorbar(line.x, line.y, line.std, fmt="none", color=colour, lw=0.6, capsize=1.5)
    return handle


def _name_panel_files(kind: str, panels: Sequence[Panel]) -> list[str]:
    has_y_label, has_x_label = kind not in ("pr", "precision"), kind == "sensitivity"
    descriptions = (
        f"{kind} {panel.y_label * has_y_label} {panel.x_label * has_x_label} {panel.title}"
        for panel in panels
    )
    return [f"{slug}.pdf" for slug in make_unique_slugs(descriptions)]


def _save_figure(figure: "Figure", path: AnyPath) -> None:
    check_file_signature(path)
    suffix = path.suffix.removeprefix(".")
    with atomic_write.open_atomic_file(path) as file:
        figure.savefig(file, format=suffix, dpi=200, metadata=_METADATA[suffix])
