"""Preprocessing and ridge regression for methods with linear hash functions."""

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jhash import ops
from jhash.features import Features
from jhash.model import Model


def normalize_features(rows: Float[Array, "n d"]) -> Features:
    """Returns `rows` with zero mean and near-unit norm, which makes penalties scale-invariant."""
    return Features(rows).centred().unit_length().centred()


def factor_tuned_gram(x: Float[Array, "n d"], targets: Float[Array, "n t"]) -> Float[Array, "d d"]:
    """Returns the Cholesky factor of `x'x + e I`; e minimises leave-one-out error on `targets`."""
    gram = x.T @ x
    return ops.ridge_factor(gram, ops.leave_one_out_penalty(x, targets, gram))


def solve_view_weights(
    views: dict[str, Features],
    factors: dict[str, Float[Array, "d d"]],
    targets: Float[Array, "n t"],
) -> dict[str, Float[Array, "d t"]]:
    """Returns each view's ridge weights for `targets`, given the `factors` of its Gram matrix."""
    return {view: ops.ridge_solve(factors[view], x.values.T @ targets) for view, x in views.items()}


def build_shared_model(
    views: dict[str, Features],
    weights: dict[str, Float[Array, "d bits"]],
    codes: Float[Array, "n bits"],
) -> Model:
    """Returns a model with linear hash functions, whose views share the signs of `codes`."""
    hashers = {view: x.hasher(weights[view]) for view, x in views.items()}
    return Model(hashers, dict.fromkeys(views, ops.pack(codes)))


def compute_whitening(factor: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """Returns W with `W' A W = I`, given the Cholesky `factor` of A."""
    return solve_triangular(factor, jnp.eye(len(factor)), lower=True).T
