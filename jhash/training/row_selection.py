"""Selecting training rows on the host, without reading them."""

import jax
import numpy as np
from jaxtyping import Int

from jhash.data.lazy_arrays import Rows
from jhash.errors import InputError
from jhash.training.method import TrainingSet

_MIN_VALIDATION_ROWS = 2


def take_rows(inputs: TrainingSet, indices: Int[np.ndarray, " m"]) -> TrainingSet:
    """Returns the rows at `indices` of `inputs`. NumPy and on-disk views are not read."""
    return inputs.replace(
        views={
            view: rows[indices]
            if isinstance(rows, jax.Array) or hasattr(rows, "tocsr")
            else Rows(rows, indices)
            for view, rows in inputs.views.items()
        },
        labels=None if inputs.labels is None else inputs.labels[indices],
    )


def draw_fixed_rows(row_count: int, sample_size: int) -> Int[np.ndarray, " sample"]:
    """Returns sorted random row indices that are the same for every seed and method."""
    size = min(sample_size, row_count)
    return np.sort(np.random.default_rng(0).choice(row_count, size, replace=False))


def hold_out_rows(inputs: TrainingSet, validation_rows: int) -> TrainingSet:
    """Moves `validation_rows` rows of `inputs` to its field `validation`."""
    if not _MIN_VALIDATION_ROWS <= validation_rows <= inputs.rows - 2:
        raise InputError(
            f"validation_rows is {validation_rows}, of {inputs.rows} training rows; give 0, or "
            f"{_MIN_VALIDATION_ROWS} to {inputs.rows - 2}"
        )
    held_out = draw_fixed_rows(inputs.rows, validation_rows)
    validation = take_rows(inputs.replace(network=None, class_vectors=None), held_out)
    remaining = np.delete(np.arange(inputs.rows), held_out)
    return take_rows(inputs, remaining).replace(validation=validation)
