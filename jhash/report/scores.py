"""Formats one run's scores as text, and writes them as results.json."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import tabulate

from jhash.errors import InputError
from jhash.report import escape
from jhash.storage import atomic_write
from jhash.storage.paths import AnyPath

_DENOMINATORS = {"hits": "hits", "capped": "min(relevant, k)", "relevant": "relevant items"}


def describe_metric(score: Mapping[str, Any]) -> str:
    """Returns the metric and the tie rule of a score record, in words."""
    if "map" not in score:
        metric = f", {score['metric']} neighbours" if "metric" in score else ""
        return f"recall in the top {score['top_k']}{metric}, {score['ties']} ties"
    name = "mAP over the full ranking"
    if score["top_k"]:
        name = f"mAP@{score['top_k']} (divided by {_DENOMINATORS[score['denominator']]})"
    if score["min_shared"] > 1:
        name += f", {score['min_shared']} shared labels needed"
    if score["related_hops"]:
        name += f", other classes within {score['related_hops']} steps"
    return f"{name}, {score['ties']} ties"


def describe_protocol(protocol: str, split: Mapping[str, Any], class_names: Any = None) -> str:
    """Returns the protocol and the sizes in `split`, a result of `describe_split`, in words."""
    parts = [f"{split['train']:,} training rows"] * bool(split["train"])
    if split.get("unlabelled"):
        parts[0] += f" ({split['unlabelled']:,} unlabelled)"
    parts.append(describe_sizes(split["query"], split["database"]))
    unseen = [str(i if class_names is None else class_names[i]) for i in split["unseen"]]
    if unseen:
        parts.append(
            f"unseen: {', '.join(unseen)}" if len(unseen) < 4 else f"{len(unseen)} unseen classes"
        )
    return escape.format_one_line(f"{protocol} protocol: {', '.join(parts)}")


def describe_sizes(query_count: int, database_count: int) -> str:
    """Returns the two row counts of a ranking, in words."""
    return f"{query_count:,} queries, {database_count:,} database items"


def format_scores(
    scores: Sequence[Mapping[str, Any]], notes: Sequence[str] = (), digits: int = 4
) -> str:
    """Returns the metric's name, a table with a row for each record, and `notes`."""
    headings = {
        "query": "query",
        "target": "target",
        "codes": "database",
        "map": "mAP",
        "ndcg": "NDCG",
        "partner_recall": "true partner",
        "partner_chance": "partner chance",
        "neighbour_recall": "10 float neighbours",
        "chance": "chance",
        "vector_recall": "search_vectors recall@10",
        "radius_precision": f"precision, radius {scores[0].get('radius')}",
        "empty_balls": "empty balls",
    }
    if not any("map" in score or "neighbour_recall" in score for score in scores):
        del headings["chance"]  # It is the baseline of one answer, and a query may have several.
    rows = [
        {heading: score[name] for name, heading in headings.items() if name in score}
        for score in scores
    ]
    table = tabulate.tabulate(rows, "keys", floatfmt=f".{digits}f")
    held_out_sizes = dict.fromkeys(
        describe_sizes(score["query_count"], score["database_count"])
        for score in scores
        if score.get("codes") == "held_out"
    )
    footer = [f"note: {note}" for note in notes]
    if held_out_sizes:
        footer.insert(
            0, f"held_out: no training row in the database; {' or '.join(held_out_sizes)}"
        )
    return "\n\n".join(filter(None, [describe_metric(scores[0]), table, "\n".join(footer)]))


def format_diagnostics(diagnostics: Mapping[str, Any]) -> str:
    """Returns the scalar `diagnostics` on one line. Arrays are only in results.json."""
    return ", ".join(
        f"{name} {value:.4g}"
        for name, value in diagnostics.items()
        if isinstance(value, int | float)
    )


def check_results_file(path: AnyPath, command: str) -> None:
    """Raises `InputError` unless `path` is writable, and absent or written by `jhash command`."""
    atomic_write.check_writable(path)
    try:
        is_replaceable = (
            not path.exists() or json.loads(path.read_bytes())["made_by"] == f"jhash {command}"
        )
    except (OSError, ValueError, KeyError, TypeError):
        is_replaceable = False
    if not is_replaceable:
        raise InputError(f"{path} exists and is not from jhash {command}; choose another --workdir")


def write_results_file(path: AnyPath, command: str, results: Mapping[str, Any]) -> None:
    """Writes `results` to `path` as JSON, marked as the output of `jhash command`."""
    check_results_file(path, command)
    text = json.dumps({"made_by": f"jhash {command}", **results}, indent=1, ensure_ascii=False)
    # A file name that is not UTF-8 has surrogates, which become JSON escapes.
    atomic_write.write_text(path, escape.escape_surrogates(text) + "\n")
