"""Epochs over rows that stay on the host or on disk, and are read a block of batches at a time.

The batches, their order and their random keys are those of training on resident rows.
"""

import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jhash import ops
from jhash.data.lazy_arrays import LazyArray, get_source_row, release_pages
from jhash.runtime.conversion import make_non_finite_error
from jhash.runtime.devices import jit_outermost
from jhash.training.input_validation import scan_features
from jhash.training.method import IN_PLACE_OPTIONS, LoopState, TrainingSet
from jhash.training.row_selection import draw_fixed_rows, take_rows
from jhash.training.sharding import RowSharding

_BLOCK_VALUES = 2**22
# `init` computes the input statistics from a sample of at most this size.
_SAMPLE_VALUES = 2**23
_MIN_SAMPLE_ROWS = 256


def count_values_per_row(inputs: TrainingSet) -> int:
    """Returns the number of values in one row of all the views and the labels."""
    arrays = [*inputs.views.values(), *([] if inputs.labels is None else [inputs.labels])]
    return sum(math.prod(array.shape[1:]) for array in arrays)


class BatchStream:
    """A `RowStream` for a `DeepMethod`."""

    def __init__(self, method: Any, inputs: TrainingSet, layout: RowSharding) -> None:
        self._method, self._inputs, self._layout = method, inputs, layout
        row_values = count_values_per_row(inputs)
        self._block_rows = max(_BLOCK_VALUES // row_values, 1)
        sample_size = max(_SAMPLE_VALUES // row_values, _MIN_SAMPLE_ROWS)
        sample = take_rows(inputs, draw_fixed_rows(inputs.rows, sample_size))
        self.sample = sample.replace(streamed_row_count=inputs.rows)
        self.checksum = self._scan_rows()

    def run_step(self, problem: Any, loop: LoopState, step: int) -> LoopState:
        """Runs epoch `step`, unless training has stopped early."""
        method, inputs, layout = self._method, self._inputs, self._layout
        has_stopped, order = jax.device_get(
            layout.gather(_begin_epoch(method, problem, loop, layout))
        )
        if has_stopped:
            return loop
        block_length = min(max(self._block_rows // order.shape[1], 1), len(order))
        for start in range(0, len(order), block_length):
            # The last block is filled with batches that are not used, so that one program serves.
            indices = np.resize(order[start : start + block_length], (block_length, order.shape[1]))
            views = {
                view: layout.read(_BatchBlock(rows, indices), inputs.get_converter(view))
                for view, rows in inputs.views.items()
            }
            labels = (
                None if inputs.labels is None else layout.read(_BatchBlock(inputs.labels, indices))
            )
            block = TrainingSet(views, labels, raw_views=inputs.raw_views)
            # This block was read while the previous one ran. Waiting bounds the blocks in memory.
            jax.block_until_ready(loop)
            loop = _train_block(method, problem, loop, block, indices, start, len(order), layout)
        return _end_epoch(method, problem, loop, layout)

    def _scan_rows(self) -> int:
        """Raises `InputError` for a non-finite row. Returns a checksum of all the rows."""
        inputs = self._inputs
        checksum = 0 if inputs.labels is None else zlib.crc32(np.ascontiguousarray(inputs.labels))
        for view, source in inputs.views.items():
            for start in range(0, inputs.rows, self._block_rows):
                rows: Any = source[start : start + self._block_rows]
                rows = np.ascontiguousarray(inputs.get_converter(view)(rows, keep_small=True))
                row, _ = scan_features({view: rows}, self._layout)[0][view]
                if row >= 0:
                    raise make_non_finite_error(get_source_row(source, start + row), view)
                checksum = zlib.crc32(rows.view(np.uint8), checksum)
                release_pages(source)
        return checksum


class _BatchBlock(LazyArray):
    """The batches `source[indices]` with shape `[m, batches, ...]`, so each batch is sharded."""

    def __init__(self, source: Any, indices: Int[np.ndarray, "batches m"]) -> None:
        self.source, self.indices = source, indices.T
        self.shape, self.dtype = (*self.indices.shape, *source.shape[1:]), source.dtype

    def _read(self, rows: np.ndarray) -> np.ndarray:
        # Files are read fastest in ascending order, and some readers accept no other.
        indices, inverse = np.unique(self.indices[rows], return_inverse=True)
        parts = []
        # A random read maps the pages around it too, so they are released every few rows.
        for part in np.array_split(indices, len(indices) // 512 + 1):
            values = self.source[part]
            parts.append(values.toarray() if hasattr(values, "toarray") else np.asarray(values))
            release_pages(self.source)
        return np.concatenate(parts)[inverse.reshape(len(rows), self.shape[1])]


def _compute_order(
    method: Any, problem: Any, loop: LoopState, layout: RowSharding
) -> tuple[Array, Int[Array, "batches m"]]:
    state = layout.trim(loop).state
    return layout.pad((method.has_stopped(state), state.shuffle_batches(layout.rows, method.batch)))


@ops.precise
def _train_batches(
    method: Any,
    problem: Any,
    loop: LoopState,
    block: TrainingSet,
    indices: Int[Array, "batches m"],
    start: Array,
    batch_count: Array,
    layout: RowSharding,
) -> LoopState:
    problem, loop, block = layout.trim((problem, loop, block))
    keys = loop.state.build_batch_keys(indices)

    def train_batch(offset: Array, carry: tuple[Any, Float[Array, ""]]) -> Any:
        batch = jax.tree.map(lambda rows: rows[:, offset], block)
        views = {view: batch.get_converter(view)(rows) for view, rows in batch.views.items()}
        rows = method.prepare_rows(problem.encoders, problem.resnet, batch.replace(views=views))
        state, loss = method.train_batch(
            problem, carry[0], rows, indices[offset], keys[offset], (start + offset) / batch_count
        )
        return state, carry[1] + loss

    stop = jnp.minimum(len(indices), batch_count - start)
    state, total = jax.lax.fori_loop(0, stop, train_batch, (loop.state, jnp.zeros(())))
    return layout.pad(LoopState(state, loop.objective.at[state.epoch].add(total / batch_count)))


@ops.precise
def _complete_epoch(method: Any, problem: Any, loop: LoopState, layout: RowSharding) -> LoopState:
    problem, loop = layout.trim((problem, loop))
    return layout.pad(loop.replace(state=method.complete_epoch(problem, loop.state)))


_begin_epoch = jit_outermost(_compute_order, static_argnames="layout")
_train_block = jit_outermost(
    _train_batches, IN_PLACE_OPTIONS, static_argnames="layout", donate_argnames="loop"
)
_end_epoch = jit_outermost(_complete_epoch, static_argnames="layout", donate_argnames="loop")
