"""Groups and names a sweep's results, in the same way for its tables and its plots."""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jhash.errors import InputError, check_choice
from jhash.experiment import Score
from jhash.experiment.plan import Assignments, Run
from jhash.experiment.sweep import Record, Result
from jhash.storage.paths import AnyPath

# Every table and plot contains this text, and a file without it is never replaced.
SIGNATURE = "Made by jhash sweep, which may replace this file"
LABEL_METRICS = ("map", "ndcg", "radius_precision", "empty_balls")
RECALL_METRICS = ("partner_recall", "neighbour_recall", "vector_recall")
RECONSTRUCTION_MARK = "\N{DAGGER}"
RECONSTRUCTION_NOTE = (
    f"{RECONSTRUCTION_MARK} A reconstruction from partial descriptions, which may differ from "
    "the published method"
)
_MAX_SLUG_LENGTH = 160
_DATABASE_KINDS = ("encoded", "learned", "held_out")


class Task(NamedTuple):
    """The query view, the database view, and the kind of database codes."""

    query: str
    target: str
    codes: str

    @property
    def direction(self) -> str:
        return f"{self.query} to {self.target}"

    @property
    def database(self) -> str:
        return f"{self.codes.replace('_', '-')} database"

    def __str__(self) -> str:
        return f"{self.direction}, {self.database}"


class TaskResult(NamedTuple):
    """One run's score on one task."""

    run: Run
    record: Record
    score: Score


def choose_metrics(requested: Sequence[str], has_labels: bool) -> list[str]:
    """Returns the metrics to report. `radius_precision` always comes with `empty_balls`."""
    for metric in requested:
        check_choice("metric", metric, LABEL_METRICS if has_labels else RECALL_METRICS)
    metrics = list(requested or (("map",) if has_labels else RECALL_METRICS))
    return list(dict.fromkeys(metrics + ["empty_balls"] * ("radius_precision" in metrics)))


def check_file_signature(path: AnyPath, header: str = "") -> None:
    """Raises `InputError` if `path` exists, lacks `SIGNATURE` and does not start with `header`."""
    if not path.exists():
        return
    content = path.read_bytes()
    if SIGNATURE.encode() not in content and not (header and content.startswith(header.encode())):
        raise InputError(
            f"{path} exists and is not a sweep's output; move it, or choose another --workdir"
        )


def group_by[Item, Key: Hashable](
    items: Iterable[Item], key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    """Returns the items by key, in order of first occurrence."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def group_by_task(results: Sequence[Result]) -> dict[Task, list[TaskResult]]:
    """Returns the scores of the successful runs: encoded databases, then learned, then held-out."""
    scores = [
        TaskResult(run, record, score)
        for run, record in results
        for score in record.get("scores", ())
    ]
    tasks = group_by(scores, lambda result: Task(*(result.score[name] for name in Task._fields)))
    order = sorted(tasks, key=lambda task: (_DATABASE_KINDS.index(task.codes), task))
    return {task: tasks[task] for task in order}


def compute_mean_and_std(values: Sequence[Any]) -> tuple[Any, Any]:
    """Returns the mean over axis 0 and the sample standard deviation, which is NaN for one seed."""
    mean = np.mean(values, axis=0)
    return mean, np.std(values, axis=0, ddof=1) if len(values) > 1 else mean * np.nan


def format_assignments(assignments: Assignments) -> str:
    return ", ".join(f"{name}={value}" for name, value in assignments)


def join_parts(*parts: object) -> str:
    """Joins the truthy `parts` with commas."""
    return ", ".join(str(part) for part in parts if part)


def format_slug(text: str) -> str:
    """Returns `text` with only ASCII characters that are safe in a file name or LaTeX label."""
    return "-".join(re.findall(r"[a-z0-9]+(?:\.[0-9]+)?", text.lower()))


def make_unique_slugs(texts: Iterable[str]) -> list[str]:
    """Returns a distinct file name, without a suffix, for each of `texts`."""
    slugs, counts = [], collections.Counter[str]()
    for text in texts:
        slug = format_slug(text)[:_MAX_SLUG_LENGTH]
        counts[slug] += 1
        slugs.append(slug if counts[slug] == 1 else f"{slug}_{counts[slug]}")
    return slugs


def format_method_name(run: Run) -> str:
    return (run.label or run.name) + RECONSTRUCTION_MARK * run.method.is_reconstruction


def format_row_name(run: Run) -> str:
    return join_parts(format_method_name(run), format_assignments(run.varied))


def format_run_name(run: Run) -> str:
    bits, seed = f"{run.method.bits} bits", f"seed {run.seed}"
    return join_parts(format_row_name(run), format_assignments(run.varied_config), bits, seed)


def format_metric_label(metric: str, results: Sequence[TaskResult]) -> str:
    """Returns a short name, with the value of k or the radius if all `results` have the same."""

    def get_common_value(name: str, symbol: str) -> Any:
        values = {result.score.get(name) for result in results}
        return values.pop() if len(values) == 1 else symbol

    k, radius = get_common_value("top_k", "k"), get_common_value("radius", "r")
    depth = f"@{k}" if k else ""
    return {
        "map": f"mAP{depth}",
        "ndcg": f"NDCG{depth}",
        "radius_precision": f"precision within radius {radius}",
        "empty_balls": f"fraction of empty balls at radius {radius}",
        "partner_recall": f"recall{depth} of the true partner",
        "neighbour_recall": f"recall{depth} of the float neighbours",
        "vector_recall": "recall@10 of search_vectors",
    }[metric]
