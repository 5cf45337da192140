"""Packed codes as 32-bit words, and XOR and popcount on them."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, UInt, UInt8, UInt32

from jhash import limits
from jhash.errors import InputError
from jhash.runtime import devices

# An array whose first axis is the words, or a list with one array for each word.
type Words = Iterable[UInt32[Array, "..."]]


def validate_codes(codes: Any, name: str, byte_count: int | None = None) -> UInt8[Any, "n bytes"]:
    """Returns `codes` as an array, or raises `InputError` if they are not packed codes.

    Args:
        codes: The caller's argument.
        name: What the error message calls it.
        byte_count: The required length of a code, if there is one.
    """
    if type(codes) is not np.ndarray and not isinstance(codes, jax.core.Tracer):
        codes = np.asarray(codes)
    if codes.dtype != np.uint8 or codes.ndim != 2 or not codes.shape[1]:
        raise InputError(
            f"the {name} are {codes.dtype} of shape {codes.shape}; pass packed uint8 "
            "[items, bytes], as jhash.encode and jhash.pack return"
        )
    if 8 * codes.shape[1] > limits.MAX_BITS:
        raise InputError(
            f"the {name} have {8 * codes.shape[1]} bits; the limit is {limits.MAX_BITS}"
        )
    if byte_count not in (None, codes.shape[1]):
        raise InputError(
            f"the {name} have {codes.shape[1]} bytes each and the database's have {byte_count}; "
            "encode both with one model"
        )
    return codes


def convert_to_words(
    codes: UInt8[Any, "n bytes"], row_count: int | None = None, word_bytes: int = 4
) -> UInt[Any, "row_count words"]:
    """Returns `codes` as little-endian words, zero-padded to whole words and `row_count` rows.

    A NumPy result may share memory with `codes`. Traced codes need `word_bytes=4`.
    """
    code_count, byte_count = codes.shape
    row_count = code_count if row_count is None else row_count
    padding = (0, row_count - code_count), (0, -byte_count % word_bytes)
    if isinstance(codes, np.ndarray):
        if padding != ((0, 0), (0, 0)) or not codes.flags.c_contiguous:
            padded = np.zeros((row_count, byte_count + padding[1][1]), np.uint8)
            padded[:code_count, :byte_count] = codes
            codes = padded
        return codes.view(f"<u{word_bytes}")
    return jax.lax.bitcast_convert_type(
        jnp.pad(codes, padding).reshape(row_count, -(-byte_count // 4), 4), jnp.uint32
    )


def unpack_word_bits(words: UInt32[Array, "*shape"]) -> Bool[Array, "*shape 32"]:
    """Returns the bits of each word, least significant first."""
    return (words[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1).astype(bool)


def get_distance_dtype(word_count: int) -> Any:
    """Returns the narrowest dtype whose maximum, which marks an excluded row, is no distance."""
    return jnp.uint8 if 32 * word_count < 255 else jnp.uint16


def add_bitwise(terms: Iterable[tuple[int, UInt32[Array, "..."]]]) -> list[UInt32[Array, "..."]]:
    """Adds words as 32 independent one-bit numbers each, with a tree of carry-save adders.

    A term `(exponent, word)` has the weight `2**exponent`. The result is the binary digits of the
    sums, least significant first. Reducing terms as they arrive keeps the live values in registers.
    """
    pending: list[list[Array]] = [[] for _ in range(32)]

    def add_term(exponent: int, word: Array) -> None:
        pending[exponent].append(word)
        if len(pending[exponent]) == 3:
            # With the running sum as the last operand, XLA's schedule spills fewer registers.
            total, a, b = pending[exponent]
            pending[exponent] = [a ^ b ^ total]
            add_term(exponent + 1, a ^ ((a ^ b) & (a ^ total)))

    for exponent, word in terms:
        add_term(exponent, word)
    for exponent in range(len(pending)):
        if len(pending[exponent]) == 2:
            a, b = pending[exponent]
            pending[exponent] = [a ^ b]
            add_term(exponent + 1, a & b)
    return [words[0] for words in pending if words]


def count_bits(words: list[UInt32[Array, "..."]]) -> UInt[Array, "..."]:
    """Returns the elementwise sum of the popcounts of `words`."""
    terms = [(0, word) for word in words]
    if len(words) > 4 and not devices.has_vector_popcount():
        terms = list(enumerate(add_bitwise(terms)))  # This leaves fewer words to count.
    return functools.reduce(
        operator.add, (jax.lax.population_count(word) << exponent for exponent, word in terms)
    )


def compute_distances(queries: Words, items: Words) -> UInt[Array, "..."]:
    """Returns Hamming distances. The axes after the word axis broadcast."""
    return count_bits([query ^ item for query, item in zip(queries, items, strict=True)])
