"""Protocols: the partition of a data set into training rows, queries and a database."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from jhash.data.dataset import Dataset, Indices, compute_index_complement
from jhash.data.row_identity import find_duplicate_groups
from jhash.data.sampling import SampleSize, sample_each_class, sample_rows, subtract_rows
from jhash.errors import InputError, check_choice, check_count

PROTOCOLS = ("standard", "zero-shot", "transductive")
ZERO_SHOT_QUERIES = 1000
ZERO_SHOT_TRAIN_ROWS = 10_000
NO_ROWS = np.zeros(0, np.int64)
# Public benchmarks have a few duplicate images (in Wiki, 3 of 693 queries). Up to this fraction of
# the rows and of the queries, duplicates are reported and the published split is kept.
MAX_DUPLICATE_FRACTION = 0.02


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Sorted row indices of each part of a data set.

    Attributes:
        unseen: The classes (label columns) that have no labelled training row.
        unlabelled: The rows of `train` whose labels training must not read.
        groups: If rows share images, an id of each row's image, for all rows of the data set.
        notes: Sentences on omitted or duplicate rows, to report with any score.
    """

    protocol: str
    train: Indices
    query: Indices
    database: Indices
    unseen: Indices
    unlabelled: Indices = dataclasses.field(default_factory=NO_ROWS.copy)
    groups: Indices | None = None
    notes: tuple[str, ...] = ()


def make_split(
    dataset: Dataset,
    protocol: str | None = None,
    *,
    seed: int = 0,
    unseen: str | Iterable[str | int] | None = None,
    queries: int | None = None,
    queries_per_class: int | None = None,
    train_rows: int | None = None,
    train_rows_per_class: int | None = None,
    exclude_train: bool = False,
    seen_share: float = 1.0,
    prefer_zero_shot: bool = False,
) -> Split:
    """Splits `dataset`. The queries do not depend on the arguments that select training rows.

    In labelled data every query has a label. Rows that share an image, such as the captions of
    one image, are never divided between the queries and the other parts.

    Args:
        protocol: "standard" keeps the data's own split, if it has one. "zero-shot" draws the
            queries from the unseen classes and trains on rows with no unseen label.
            "transductive" is the zero-shot split with the other database rows added to `train`
            and listed in `unlabelled`. The default is zero-shot if `unseen` is given, or with
            `prefer_zero_shot` if the data names its unseen classes.
        seed: Seeds every random draw.
        unseen: Class names or ids, in place of the data's own.
        queries: Draws this many queries; all other rows are the database.
        queries_per_class: Draws this many queries for each class, or each unseen class.
        train_rows: Trains on a sample of this many labelled rows.
        train_rows_per_class: Trains on this many rows for each class, or each seen class.
        exclude_train: Omits the training rows, except `unlabelled`, from the database.
        seen_share: The fraction of the seen classes that zero-shot training may use.
        prefer_zero_shot: Whether the method is a zero-shot one.
    """
    check_count("seed", seed, minimum=0)
    query_size = SampleSize("queries", queries, queries_per_class)
    train_size = SampleSize("train_rows", train_rows, train_rows_per_class)
    query_size.check_counts(dataset)
    train_size.check_counts(dataset)
    if not 0 < seen_share <= 1:
        raise InputError(f"seen_share is {seen_share}; give a fraction above 0 and at most 1")
    if unseen is not None and not isinstance(unseen, str | int):
        unseen = list(unseen) or None
    named_classes = None if unseen is None else dataset.class_ids(unseen)
    unseen_classes = dataset.unseen if named_classes is None else named_classes
    has_unseen = unseen_classes is not None and len(unseen_classes) > 0
    if protocol is None:
        is_zero_shot = named_classes is not None or (prefer_zero_shot and has_unseen)
        protocol = "zero-shot" if is_zero_shot else "standard"
    check_choice("protocol", protocol, PROTOCOLS)

    if protocol == "standard":
        if named_classes is not None or seen_share < 1:
            raise InputError(
                "the standard protocol holds no class out; give unseen and seen_share with the "
                "zero-shot or transductive protocol"
            )
        draw_split = functools.partial(_draw_standard_split, dataset)
    elif dataset.labels is None or unseen_classes is None or not has_unseen:
        raise InputError(f"the {protocol} protocol needs labels and unseen classes; give --unseen")
    else:
        draw_split = functools.partial(_draw_zero_shot_split, dataset, unseen_classes, seen_share)

    split = draw_split(np.random.default_rng(seed), query_size, train_size, None)
    split = annotate_duplicates(dataset, split)
    if split.groups is not None:
        split = draw_split(np.random.default_rng(seed), query_size, train_size, split.groups)
    if exclude_train:
        split = exclude_training_rows(split)
    if protocol == "transductive":
        unlabelled = subtract_rows(split.database, split.train)
        train = np.union1d(split.train, unlabelled)
        split = dataclasses.replace(split, protocol=protocol, train=train, unlabelled=unlabelled)
    return split


def annotate_duplicates(dataset: Dataset, split: Split) -> Split:
    """Returns `split` with `groups` if rows share images, and a note on any duplicate queries."""
    groups = find_duplicate_groups(dataset)
    if dataset.image_groups is not None:  # Merges the images that are copies of each other.
        _, first_rows = np.unique(dataset.image_groups, return_index=True)
        groups = groups[first_rows[dataset.image_groups]]
    other_rows = np.concatenate([split.train, split.database])
    duplicate_count = len(split.query) - len(subtract_rows(split.query, other_rows, groups))
    if duplicate_count:
        note = f"{duplicate_count:,} of the queries duplicate a training or database row"
        split = dataclasses.replace(split, notes=(*split.notes, note))
    repeat_fraction = np.mean(groups != np.arange(len(groups)))
    fraction = max(repeat_fraction, duplicate_count / len(split.query))
    if dataset.image_groups is not None or fraction > MAX_DUPLICATE_FRACTION:
        return dataclasses.replace(split, groups=groups)
    return split


def exclude_training_rows(split: Split) -> Split:
    """Returns `split` without its labelled training rows, and their images, in the database."""
    labelled_rows = subtract_rows(split.train, split.unlabelled)
    database = subtract_rows(split.database, labelled_rows, split.groups)
    if not len(database):
        raise InputError(
            f"exclude_train leaves no database, because all {len(split.database)} of its rows "
            "are training rows; give --train_rows or --train_rows_per_class"
        )
    return dataclasses.replace(split, database=database)


def make_held_out_split(split: Split) -> Split | None:
    """Returns `split` with a database that has no training row.

    The database is the rows of `split.database` that are not training rows. If these are fewer
    than half of the queries, one half of the queries is the database of the other half. The
    result is None if `split.database` has no training row, or if the queries cannot be halved.
    """
    query, database = split.query, subtract_rows(split.database, split.train, split.groups)
    if len(database) == len(split.database):
        return None
    if len(database) < max(len(query) // 2, 1):
        query = sample_rows(np.random.default_rng(0), query, len(query) // 2, split.groups)
        database = subtract_rows(split.query, query, split.groups)
    if not (len(query) and len(database)):
        return None
    return dataclasses.replace(split, query=query, database=database)


def most_frequent_concepts(dataset: Dataset, n: int) -> Dataset:
    """Returns `dataset` with its `n` most frequent label columns and the rows that have one."""
    if dataset.labels is None:
        raise InputError("the data has no labels to choose concepts from; give labels")
    if not 1 <= n <= (count := dataset.labels.shape[1]):
        raise InputError(f"{n} concepts were requested; the data has {count}")
    kept = np.sort(np.argsort(-dataset.labels.sum(axis=0), kind="stable")[:n])
    names, vectors, hops = dataset.class_names, dataset.class_vectors, dataset.class_hops
    labels = dataset.labels[:, kept]
    rows = np.flatnonzero(labels.any(axis=1))
    return dataclasses.replace(
        dataset.select(rows),
        labels=labels[rows],
        class_names=None if names is None else names[kept],
        class_vectors=None if vectors is None else vectors[kept],
        class_hops=None if hops is None else hops[np.ix_(kept, kept)],
        unseen=None if dataset.unseen is None else np.flatnonzero(np.isin(kept, dataset.unseen)),
    )


def _draw_standard_split(
    dataset: Dataset,
    rng: np.random.Generator,
    query_size: SampleSize,
    train_size: SampleSize,
    groups: Indices | None,
) -> Split:
    all_rows = np.arange(len(dataset))
    candidates = all_rows if dataset.labels is None else all_rows[dataset.labels.any(axis=1)]
    notes = []
    if query_size.is_default and dataset.has_own_split:
        dataset.check_split(dataset.train, dataset.query, dataset.database)
        query = np.intersect1d(dataset.query, candidates)
        if omitted_count := len(dataset.query) - len(query):
            notes.append(f"omitted {omitted_count:,} of the data's queries, which have no label")
        train, database = np.sort(dataset.train), np.sort(dataset.database)
    else:
        query = _draw_standard_queries(dataset, rng, candidates, query_size, groups)
        train = database = compute_index_complement(len(dataset), query)
    if groups is not None:
        rows = np.union1d(train, database)
        if omitted_count := len(rows) - len(subtract_rows(rows, query, groups)):
            notes.append(_describe_omitted_rows(omitted_count))
        train, database = (subtract_rows(part, query, groups) for part in (train, database))
    if not (len(train) and len(query) and len(database)):
        raise InputError(
            f"the split has {len(train)} training rows, {len(query)} queries and {len(database)} "
            f"database rows{''.join(f' ({note})' for note in notes)}; give more items, or draw a "
            "new split with --queries"
        )
    if train_size.per_class:
        train = sample_each_class(rng, train, train_size, dataset, groups=groups)
    elif train_size.total is not None:
        if train_size.total > len(train):
            raise InputError(
                f"{train_size.total} training rows were requested; the split has {len(train)}"
            )
        train = sample_rows(rng, train, train_size.total, groups)
    return Split("standard", train, query, database, NO_ROWS, groups=groups, notes=tuple(notes))


def _draw_standard_queries(
    dataset: Dataset,
    rng: np.random.Generator,
    candidates: Indices,
    size: SampleSize,
    groups: Indices | None,
) -> Indices:
    if not len(candidates):
        raise InputError("no row has a label, so none can be a query; check the labels")
    if size.per_class:
        return sample_each_class(rng, candidates, size, dataset, groups=groups)
    if size.total is not None and size.total >= len(candidates):
        kind = "items" if len(candidates) == len(dataset) else "labelled items"
        raise InputError(
            f"{size.total} queries leave nothing of {len(candidates)} {kind} to search; use fewer"
        )
    query = np.intersect1d(dataset.draw_queries(rng, size.total)[0], candidates)
    if groups is None or dataset.image_groups is not None:
        return query
    return sample_rows(rng, candidates, len(query), groups)


def _draw_zero_shot_split(
    dataset: Dataset,
    unseen: Indices,
    seen_fraction: float,
    rng: np.random.Generator,
    query_size: SampleSize,
    train_size: SampleSize,
    groups: Indices | None,
) -> Split:
    labels = dataset.labels
    assert labels is not None
    candidates = np.flatnonzero(labels[:, unseen].any(axis=1))
    if query_size.per_class:
        query = sample_each_class(rng, candidates, query_size, dataset, unseen, groups)
        query_count = len(query)
    else:
        query_count = query_size.total or max(min(ZERO_SHOT_QUERIES, len(candidates) // 2), 1)
        query = sample_rows(rng, candidates, query_count, groups)
    if not len(subtract_rows(candidates, query, groups)):
        raise InputError(
            f"the unseen classes have {len(candidates)} items, too few for {query_count} queries "
            "and a relevant database item; use fewer queries or hold out more classes"
        )
    database = subtract_rows(np.arange(len(labels)), query, groups)
    omitted_count = len(labels) - len(query) - len(database)
    notes = (_describe_omitted_rows(omitted_count),) if omitted_count else ()

    seen = rng.permutation(compute_index_complement(labels.shape[1], unseen))
    included = seen[: max(round(seen_fraction * len(seen)), 1)]
    excluded = compute_index_complement(labels.shape[1], included)
    train = subtract_rows(
        np.flatnonzero(labels[:, included].any(axis=1)),
        np.flatnonzero(labels[:, excluded].any(axis=1)),
        groups,
    )
    if not train.size:
        raise InputError("no item has only seen labels, so none can train; hold out fewer classes")
    if train_size.per_class:
        train = sample_each_class(rng, train, train_size, dataset, np.sort(included), groups)
    else:
        train = sample_rows(rng, train, train_size.total or ZERO_SHOT_TRAIN_ROWS, groups)
    return Split("zero-shot", train, query, database, unseen, groups=groups, notes=notes)


def _describe_omitted_rows(row_count: int) -> str:
    return f"omitted {row_count:,} of the rows, which share an image with a query"
