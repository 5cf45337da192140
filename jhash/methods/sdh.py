"""Supervised discrete hashing."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.features import Features
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.linear import build_shared_model, normalize_features, solve_view_weights
from jhash.training.method import Method, TrainingSet


class Problem(Tree):
    views: dict[str, Features]  # Phi
    factors: dict[str, Float[Array, "m m"]]
    labels: Float[Array, "n c"]  # Y


class SDH(Method):
    """Binary codes from which a linear classifier can predict the labels.

    Shen, Shen, Liu and Shen, CVPR 2015. With Phi the centred Gaussian features over random anchors,

        min |Y - B W|^2 + lambda |W|^2 + nu (|B - Phi P|^2 + hash_penalty |P|^2)

    by ridge regressions for W and P, and discrete cyclic coordinate descent for B.

    Departure: Y is centred, since otherwise a bit can converge to a constant.
    """

    decoder_penalty: float = 1.0  # lambda
    nu: float = 1e-5
    hash_penalty: float = 1e-2
    features: Literal["linear", "rbf"] = "rbf"
    anchors: int = 1000
    width: float = 1.0
    iterations: int = 5

    labels = "needed"

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, Float[Array, "n bits"]]:
        assert data.labels is not None
        anchor_key, code_key = jax.random.split(key)
        views = {view: self._build_features(anchor_key, rows) for view, rows in data.views.items()}
        factors = {
            view: ops.ridge_factor(x.values.T @ x.values, self.hash_penalty)
            for view, x in views.items()
        }
        labelled = data.labels.any(axis=1, keepdims=True)
        labels = labelled * (data.labels - data.labels.sum(0) / jnp.maximum(labelled.sum(), 1))
        codes = jax.random.rademacher(code_key, (data.rows, self.bits), float)
        return Problem(views, factors, labels), codes

    def step(
        self, problem: Problem, state: Float[Array, "n bits"]
    ) -> tuple[Float[Array, "n bits"], Float[Array, ""]]:
        decoder = ops.ridge_from_codes(state, problem.labels, self.decoder_penalty)
        weights = solve_view_weights(problem.views, problem.factors, state)
        projections = [x.values @ weights[view] for view, x in problem.views.items()]
        codes = ops.dcc(state, decoder, problem.labels @ decoder.T + self.nu * sum(projections))
        objective = (
            jnp.sum((problem.labels - codes @ decoder) ** 2)
            + self.decoder_penalty * jnp.sum(decoder**2)
            + self.nu * sum(jnp.sum((codes - projected) ** 2) for projected in projections)
            + self.nu * self.hash_penalty * sum(jnp.sum(p**2) for p in weights.values())
        )
        return codes, objective

    def finish(self, problem: Problem, state: Float[Array, "n bits"]) -> Model:
        weights = solve_view_weights(problem.views, problem.factors, state)
        return build_shared_model(problem.views, weights, state)

    def _build_features(self, key: Array, rows: Float[Array, "n d"]) -> Features:
        if self.features == "linear":
            return normalize_features(rows)
        return Features(rows).centred().rbf(key, self.anchors, self.width).centred()
