"""Seeded samples of row indices for the protocols: in total, or for each class."""

from typing import NamedTuple

import numpy as np

from jhash.data.dataset import Dataset, Indices
from jhash.errors import InputError, check_count


class SampleSize(NamedTuple):
    """The size of a sample: in total, for each class, or neither for the protocol's default."""

    name: str
    total: int | None
    per_class: int | None

    @property
    def is_default(self) -> bool:
        return self.total is None and self.per_class is None

    def check_counts(self, dataset: Dataset) -> None:
        """Raises `InputError` unless at most one count is given and `dataset` supports it."""
        if self.total is not None:
            check_count(self.name, self.total)
        if self.per_class is not None:
            check_count(f"{self.name}_per_class", self.per_class)
            if self.total is not None:
                raise InputError(
                    f"{self.name} is {self.total} and {self.name}_per_class is {self.per_class}; "
                    "give one of them"
                )
            if dataset.labels is None:
                raise InputError(f"{self.name}_per_class needs labels, and the data has none")


def sample_rows(
    rng: np.random.Generator, rows: Indices, count: int, groups: Indices | None = None
) -> Indices:
    """Returns `count` of `rows`, sorted. With `groups`, at most one group is drawn in part."""
    # A prefix of one permutation, so a smaller sample is a subset of a larger one of the same seed.
    return np.sort(_permute_rows(rng, rows, groups)[:count])


def sample_each_class(
    rng: np.random.Generator,
    rows: Indices,
    size: SampleSize,
    dataset: Dataset,
    classes: Indices | None = None,
    groups: Indices | None = None,
) -> Indices:
    """Returns `size.per_class` of `rows` for each non-empty class, sorted, and no row twice."""
    assert dataset.labels is not None and size.per_class is not None
    rows = _permute_rows(rng, rows, groups)
    class_indices, offsets = np.nonzero(dataset.labels[rows].T)
    members = np.split(offsets, np.searchsorted(class_indices, range(1, dataset.labels.shape[1])))
    class_sizes = dataset.labels.sum(axis=0)
    is_drawn = np.zeros(len(rows), bool)
    # The smallest classes draw first, so that larger ones do not take their multi-label rows.
    for index in sorted(range(len(members)) if classes is None else classes, key=class_sizes.item):
        available = members[index][~is_drawn[members[index]]]
        if class_sizes[index] and len(available) < size.per_class:
            name = index if dataset.class_names is None else dataset.class_names[index]
            raise InputError(
                f"{size.name}_per_class is {size.per_class}, but class {name} has only "
                f"{len(available)} rows available; give a smaller count, or use --concepts"
            )
        is_drawn[available[: size.per_class]] = True
    return np.sort(rows[is_drawn])


def subtract_rows(rows: Indices, removed: Indices, groups: Indices | None = None) -> Indices:
    """Returns the `rows` that are not in `removed`, nor in a group with one of `removed`."""
    if groups is None:
        return rows[~np.isin(rows, removed)]
    return rows[~np.isin(groups[rows], groups[removed])]


def _permute_rows(rng: np.random.Generator, rows: Indices, groups: Indices | None) -> Indices:
    if groups is None:
        return rng.permutation(rows)
    return rows[np.argsort(rng.permutation(len(groups))[groups[rows]], kind="stable")]
