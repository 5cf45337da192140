"""Counts of items by distance and relevance level, from which tie-aware metrics need no sort."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from jhash.evaluation.metric_inputs import MetricInputs, compute_relevance_levels
from jhash.hamming import bit_ops
from jhash.runtime import batching, devices, hosts
from jhash.runtime.pytree import is_traced

_MAX_SEGMENT_ROWS = {"cpu": 2**18, "accelerator": 2**22}
_MAX_BATCH_SIZE = {"cpu": 64, "accelerator": 512}
# Atomic additions to one bin serialise on an accelerator, so each bin has this many replicas.
_BIN_REPLICAS = 32


def compute_histograms(inputs: MetricInputs) -> Int[Any, "q distances levels"]:
    """Returns each query's number of database items at each distance and relevance level.

    Histograms add, so the database is split into segments over all devices and hosts.
    """
    kind, local_devices = devices.get_device_kind(), jax.local_devices()
    count_segment = functools.partial(
        _count_segment,
        bit_count=8 * inputs.codes.shape[1],
        min_shared=inputs.min_shared,
        max_level=inputs.max_level,
        kind=kind,
    )
    queries = bit_ops.convert_to_words(inputs.query_codes), inputs.query_labels
    if is_traced(inputs):
        items = bit_ops.convert_to_words(inputs.codes).T, inputs.labels.T
        return count_segment(queries, items, len(inputs.codes))

    local_rows = hosts.get_row_partition(len(inputs.codes))
    # Segments have one size, from few possible ones, and each device gets as many as the others.
    per_device = max(-(-len(local_rows) // (_MAX_SEGMENT_ROWS[kind] * len(local_devices))), 1)
    size = max(-(-len(local_rows) // (per_device * len(local_devices))), 1)
    size += -size % max(2 ** size.bit_length() // 16, 2 * _BIN_REPLICAS)

    def build_segment(rows: batching.Batch) -> Any:
        parts = (
            bit_ops.convert_to_words(rows.read_rows(inputs.codes)),
            rows.read_rows(inputs.labels),
        )
        arrays = tuple(np.ascontiguousarray(part.T) for part in parts), np.int32(rows.row_count)
        return jax.device_put(arrays, local_devices[rows.number % len(local_devices)])

    segments = [build_segment(rows) for rows in batching.split_batches(local_rows, size)]

    def count_batch(batch: batching.Batch) -> Any:
        padded = tuple(map(batch.read_rows, queries))
        pending = [count_segment(padded, *segment) for segment in segments]
        return sum(np.asarray(counts, np.int64) for counts in pending)

    query_count = len(inputs.query_codes)
    batch_size = batching.choose_batch_size(query_count, _MAX_BATCH_SIZE[kind])
    local_counts = batching.map_batches(count_batch, range(query_count), batch_size)
    return sum(hosts.gather_arrays(local_counts))


@functools.partial(jax.jit, static_argnames=("bit_count", "min_shared", "max_level", "kind"))
def _count_segment(
    queries: tuple[UInt32[Array, "q words"], UInt32[Array, "q label_words"]],
    items: tuple[UInt32[Array, "words n"], UInt32[Array, "label_words n"]],
    valid_row_count: Int[Array, ""],
    bit_count: int,
    min_shared: int,
    max_level: int,
    kind: str,
) -> Int[Array, "q distances levels"]:
    bin_count, row_count = (bit_count + 1) * (max_level + 1), items[0].shape[1]
    # On a CPU, counting pairs of items in a square table halves the scalar additions.
    use_pairs = kind == "cpu" and row_count % 2 == 0 and row_count >= 2 * bin_count**2
    codes, labels = (part.reshape(len(part), 1 + use_pairs, -1) for part in items)

    def count_query(query: tuple[Array, Array]) -> Array:
        def compute_bins(half: int) -> Int[Array, " n"]:
            distances = bit_ops.compute_distances(query[0], codes[:, half])
            levels = compute_relevance_levels(query[1], labels[:, half], min_shared, max_level)
            return (distances * (max_level + 1) + levels).astype(jnp.int32)

        if use_pairs:
            pair_bins = compute_bins(0) * bin_count + compute_bins(1)
            table = _count_bins(pair_bins, bin_count**2).reshape(bin_count, bin_count)
            counts = table.sum(0) + table.sum(1)
        else:
            replicas = 1 if kind == "cpu" else _BIN_REPLICAS
            bins = compute_bins(0) * replicas + jnp.arange(row_count, dtype=jnp.int32) % replicas
            counts = _count_bins(bins, bin_count * replicas).reshape(bin_count, replicas).sum(1)
        # Padding rows are zero codes with no label. Subtracting them is cheaper than masking.
        padding_bin = bit_ops.count_bits(list(query[0])), 0
        counts = counts.reshape(bit_count + 1, max_level + 1)
        return counts.at[padding_bin].add(valid_row_count - row_count)

    batch_size = None if kind == "cpu" else _MAX_BATCH_SIZE[kind]
    return jax.lax.map(count_query, queries, batch_size=batch_size)


def _count_bins(bins: Int[Array, " n"], bin_count: int) -> Int[Array, " bin_count"]:
    counters = jnp.zeros(bin_count, jnp.int32).at[bins]
    return counters.add(1, mode="promise_in_bounds", wrap_negative_indices=False)
