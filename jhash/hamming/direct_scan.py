"""Search in NumPy, for so few codes and queries that dispatching a program would take longer."""

import numpy as np
from jaxtyping import Int, UInt8, UInt64

from jhash.hamming import bit_ops, top_k

# The number of 64-bit XOR and popcount operations that takes about as long as a dispatch.
MAX_WORD_PAIRS = 2**17


def build_columns(codes: UInt8[np.ndarray, "n bytes"]) -> UInt64[np.ndarray, "words n"]:
    """Returns `codes` as 64-bit words, with one contiguous row for each word."""
    return np.ascontiguousarray(bit_ops.convert_to_words(codes, word_bytes=8).T)


def search_top_k(
    columns: UInt64[np.ndarray, "words n"],
    query_codes: UInt8[np.ndarray, "q bytes"],
    k: int,
) -> tuple[Int[np.ndarray, "q k"], Int[np.ndarray, "q k"]]:
    """Returns the distances and indices of the k nearest codes, or of all if fewer."""
    queries = bit_ops.convert_to_words(query_codes, word_bytes=8)
    if len(columns) == 1:
        distances = np.bitwise_count(columns ^ queries)
    else:
        counts = np.bitwise_count(columns ^ queries[..., None])
        dtype = bit_ops.get_distance_dtype(-(-query_codes.shape[1] // 4)).dtype
        distances = np.add.reduce(counts, axis=1, dtype=dtype)
    if not distances.size:
        return distances.astype(np.int32), distances.astype(np.int64)
    if len(distances) > 1:
        distances, indices = top_k.select_top_k(distances, min(k, distances.shape[1]))
        return distances, indices.astype(np.int64)
    indices = top_k.select_in_row(distances[0], k)[None]
    return distances[0][indices].astype(np.int32), indices
