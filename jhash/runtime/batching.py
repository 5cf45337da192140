"""Applying a compiled function to any number of rows, in padded batches of a few fixed sizes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Shaped

from jhash.progress import Progress
from jhash.runtime import threads


class Batch(NamedTuple):
    """Rows `start` to `stop`, to be padded to `size` rows. `number` counts batches from 0."""

    number: int
    start: int
    stop: int
    size: int

    @property
    def row_count(self) -> int:
        return self.stop - self.start

    def read_rows(self, array: Shaped[Any, "n ..."]) -> Shaped[Any, "size ..."]:
        """Returns this batch's rows of `array`, padded with zeros."""
        return pad_rows(array[self.start : self.stop], self.size)


def choose_batch_size(row_count: int, max_size: int, growth_factor: int = 8) -> int:
    """Returns the smallest power of `growth_factor` that holds `row_count` rows, or `max_size`.

    Each size is a compilation, so a larger factor trades padding for fewer compilations.
    """
    size = 1
    while size < row_count:
        size *= growth_factor
    return min(size, max_size)


def pad_rows(rows: Shaped[Any, "n ..."], size: int) -> Shaped[Any, "size ..."]:
    """Appends rows of zeros to `rows`, up to `size` rows."""
    if len(rows) == size:
        return rows
    padded = np.zeros((size, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = np.asarray(rows)
    return padded


def split_batches(rows: range, batch_size: int) -> list[Batch]:
    """Returns the batches of `rows`. No rows give one empty batch, to show shapes and dtypes."""
    return [
        Batch(number, start, min(start + batch_size, rows.stop), batch_size)
        for number, start in enumerate(rows[::batch_size] or [rows.start])
    ]


def iterate_batches[R](
    function: Callable[[Batch], R], rows: range, batch_size: int, progress: Progress = iter
) -> Iterator[tuple[Batch, R]]:
    """Yields each batch of `rows` with `function(batch)`, in order, computed in the thread pool."""
    batches = split_batches(rows, batch_size)
    return zip(progress(batches), threads.map_in_threads(function, batches), strict=True)


def map_batches(
    function: Callable[[Batch], Any], rows: range, batch_size: int, progress: Progress = iter
) -> Any:
    """Concatenates `function(batch)` over the batches of `rows`, without the padding rows.

    Args:
        function: Returns an array, or a pytree of arrays, with at least `batch.row_count` rows.
        rows: The row indices to process.
        batch_size: The padded size of each batch; see `choose_batch_size`.
        progress: Wraps the list of batches.

    Returns:
        NumPy arrays of `len(rows)` rows, in the structure that `function` returns.
    """

    def run_batch(batch: Batch) -> Any:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[: batch.row_count], function(batch))

    if len(rows) <= batch_size:  # One batch needs no thread and no copy.
        result = run_batch(Batch(0, rows.start, rows.stop, batch_size))
        return jax.tree.map(lambda leaf: leaf if leaf.flags.writeable else leaf.copy(), result)
    output = None
    for batch, result in iterate_batches(run_batch, rows, batch_size, progress):
        if output is None:
            output = jax.tree.map(
                lambda leaf: np.empty((len(rows), *leaf.shape[1:]), leaf.dtype), result
            )
        for target, leaf in zip(jax.tree.leaves(output), jax.tree.leaves(result), strict=True):
            target[batch.start - rows.start : batch.stop - rows.start] = leaf
    return output
