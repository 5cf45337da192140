"""Well-separated binary codes for classes, which several deep methods use as targets."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jhash import ops
from jhash.runtime.pytree import Tree
from jhash.training.losses import Minibatch


class ClassCentres(Tree):
    """A -1/+1 centre for each class, and the signs that break ties between an item's labels."""

    centres: Float[Array, "c bits"]
    tie_signs: Float[Array, " bits"]

    def compute_item_centres(self, batch: Minibatch) -> Float[Array, "m bits"]:
        """Returns the bitwise majority of the centres of each item's labels."""
        return ops.sign(batch.get_labels() @ self.centres + self.tie_signs / 2)


def build_class_centres(key: Array, class_count: int, bits: int) -> ClassCentres:
    """Returns `class_count` centres of `bits` bits.

    For at most `2 bits` classes they are rows of `[H; -H]`, at a distance of at least `bits / 2`,
    where Sylvester's and Paley's constructions give a Hadamard matrix H: at 12, 24 and 48 bits and
    powers of two, among others. Otherwise they are words of a linear code, which are distinct for
    up to `2 ** bits` classes. Time and memory are near-linear in `class_count`.
    """
    order_key, sign_key = jax.random.split(key)
    hadamard = _build_hadamard_matrix(bits) if class_count <= 2 * bits else None
    if hadamard is not None:
        # The first rows of Sylvester's matrix would leave some bits constant, so rows are random.
        rows = jnp.asarray(hadamard, float)[jax.random.permutation(order_key, bits)]
        centres = jnp.concatenate([rows, -rows])[:class_count]
    else:
        parity_masks = _search_linear_code(min(max(class_count - 1, 1).bit_length(), bits), bits)
        messages = jax.random.permutation(order_key, class_count)
        centres = 1.0 - 2.0 * (jax.lax.population_count(messages[:, None] & parity_masks) & 1)
    signs, tie_signs = jax.random.rademacher(sign_key, (2, bits), float)
    return ClassCentres(centres * signs, tie_signs)


def _build_hadamard_matrix(order: int) -> Int[np.ndarray, "order order"] | None:
    prime = order - 1
    if order == 1:
        return np.ones((1, 1), np.int8)
    if order % 2 == 0 and (half := _build_hadamard_matrix(order // 2)) is not None:
        return np.block([[half, half], [half, -half]])
    if order % 4 or any(prime % factor == 0 for factor in range(2, math.isqrt(prime) + 1)):
        return None
    # Paley: the quadratic character of i - j modulo the prime, with -1 on the diagonal.
    residues, character = np.arange(prime), np.full(prime, -1, np.int8)
    character[residues[1:] ** 2 % prime] = 1
    return np.pad(character[residues[:, None] - residues], (1, 0), constant_values=1)


@functools.cache
def _search_linear_code(dimension: int, bits: int) -> Int[np.ndarray, " bits"]:
    """Returns, for each bit, the mask of the message bits whose parity it is.

    The first masks copy the message. Each further one is chosen greedily to add weight to the
    lightest words, since the minimum weight of a linear code is its minimum distance.
    """
    messages, masks = np.arange(2**dimension), list[int]()
    weights = np.zeros(len(messages))
    for bit in range(bits):
        if bit < dimension:
            masks.append(1 << bit)
        else:
            priorities = np.r_[0, 0.2 ** (weights[1:] - weights[1:].min())]
            masks.append(int(_apply_walsh_hadamard_transform(priorities).argmin()))
        weights += np.bitwise_count(messages & masks[-1]) & 1
    return np.array(masks, np.int32)


def _apply_walsh_hadamard_transform(values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Returns `sum_x values[x] (-1) ** parity(x & mask)` for every mask."""
    for _ in range(len(values).bit_length() - 1):
        values = np.concatenate([values[::2] + values[1::2], values[::2] - values[1::2]])
    return values
