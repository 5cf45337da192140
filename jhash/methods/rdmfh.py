"""Reconstruction-constrained discrete matrix factorisation hashing."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.features import Features
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.linear import build_shared_model, factor_tuned_gram
from jhash.solvers.reconstruction import (
    Reconstruction,
    build_reconstruction_step,
    init_reconstruction,
)
from jhash.training.method import Method, TrainingSet


class Problem(Tree):
    views: dict[str, Features]  # X
    factors: dict[str, Float[Array, "d d"]]  # of X'X + e I
    squared_norms: dict[str, Float[Array, ""]]  # |X|^2
    labels: Float[Array, "n c"]  # G
    initial_codes: Float[Array, "n bits"]


class State(Tree):
    latent: Float[Array, "n bits"]  # K
    codes: Float[Array, "n bits"]  # B
    bases: dict[str, Float[Array, "bits d"]]  # U
    weights: dict[str, Float[Array, "d bits"]]  # P
    reconstructions: dict[str, Reconstruction]
    mu: Float[Array, ""]


class FeatureProducts(NamedTuple):
    basis_products: Float[Array, "n bits"]  # X U'
    projections: Float[Array, "n bits"]  # X P


class RDMFH(Method):
    """Shared codes from a label-smoothed factorisation, whose projections reconstruct each view.

    Zhang Wanzhen, Liu Tonglai and Li Zhimei. With view weights a = (alpha, 1 - alpha), by ADMM,

        min sum_t a_t |X_t - K U_t|^2 + gamma tr(K' L K) + eta |B - K|^2
            + beta / 2 sum_t |B - X_t P_t|^2 + sparsity sum_t |E_t|_1
        subject to X_t = X_t P_t Q_t' + E_t, Q_t orthogonal, B binary.

    The equations are reconstructed from the paper's prose. Departures: L is the Laplacian of the
    labels' cosine graph over n, and is never formed; K starts from random class codewords and is
    centred after each solve, since `start="random"` fails on multi-label data; and
    each P_t has a ridge penalty chosen by leave-one-out error.

    The paper's ablations are `reconstruction=False`, `discrete=False`, and both.
    """

    alpha: float = 0.5
    beta: float = 10.0
    gamma: float = 100.0
    eta: float = 10.0
    sparsity: float = 1e-3
    mu: float = 1e-2
    rho: float = 1.5
    basis_penalty: float = 1e-3
    iterations: int = 10
    features: Literal["linear", "rbf"] = "linear"
    anchors: int = 1000
    width: float = 1.0
    start: Literal["labels", "random"] = "labels"
    scale_graph: bool = True
    reconstruction: bool = True
    discrete: bool = True

    views = 2
    labels = "needed"
    at_most_one = ("alpha",)

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, State]:
        assert data.labels is not None
        start_key, anchor_key, *decoder_keys = jax.random.split(key, 4)
        labels = ops.unit_length(data.labels)
        if self.start == "labels":
            latent = labels @ jax.random.normal(start_key, (labels.shape[1], self.bits))
        else:
            latent = jax.random.normal(start_key, (data.rows, self.bits))
        latent -= latent.mean(0)
        codes = ops.sign(latent)
        views, factors, zeros, reconstructions = {}, {}, {}, {}
        for (view, rows), decoder_key in zip(data.views.items(), decoder_keys, strict=True):
            views[view] = self._build_features(anchor_key, rows)
            x = views[view].values
            factors[view] = factor_tuned_gram(x, codes)
            zeros[view] = jnp.zeros((x.shape[1], self.bits))
            if self.reconstruction:
                reconstructions[view] = init_reconstruction(decoder_key, x, self.bits)
        bases = jax.tree.map(jnp.transpose, zeros)
        state = State(latent, codes, bases, zeros, reconstructions, jnp.asarray(self.mu))
        squared_norms = {view: jnp.sum(x.values**2) for view, x in views.items()}
        return Problem(views, factors, squared_norms, labels, codes), state

    def step(self, problem: Problem, state: State) -> tuple[State, Float[Array, ""]]:
        view_weights = self._get_view_weights(problem)
        latent_factor = ops.ridge_factor(state.latent.T @ state.latent, self.basis_penalty)
        curvature, right_hand_side = self.eta * jnp.eye(self.bits), self.eta * state.codes
        bases, weights, reconstructions, products = {}, {}, {}, {}
        # U and P both depend only on the previous state, so they share two passes over each X.
        for view, features in problem.views.items():
            x, targets, admm = features.values, state.codes, None
            if self.reconstruction:
                admm = build_reconstruction_step(
                    x, state.reconstructions[view], self.sparsity, state.mu, self.rho
                )
                targets = admm.compute_regression_targets(self.beta, targets)
            latent_correlation, correlation = jnp.hsplit(
                x.T @ jnp.hstack([state.latent, targets]), 2
            )
            basis = bases[view] = ops.ridge_solve(latent_factor, latent_correlation.T)
            if admm is None:
                weights[view] = ops.ridge_solve(problem.factors[view], correlation)
            else:
                weights[view] = admm.solve_weights(self.beta, problem.factors[view], correlation)
            products[view] = _multiply_features(x, basis, weights[view])
            if admm is not None:
                reconstructions[view] = admm.update_reconstruction(products[view].projections)
            curvature += view_weights[view] * (basis @ basis.T)
            right_hand_side += view_weights[view] * products[view].basis_products
        graph_weight = self._compute_graph_weight(problem)
        latent = ops.solve_label_sylvester(problem.labels, graph_weight, curvature, right_hand_side)
        latent -= latent.mean(0)
        projection_sum = sum(product.projections for product in products.values())
        linear_term = 2 * self.eta * latent + self.beta * projection_sum
        relaxed_codes = linear_term / (2 * self.eta + 2 * self.beta)
        codes = ops.sign(linear_term) if self.discrete else relaxed_codes
        state = State(latent, codes, bases, weights, reconstructions, state.mu * self.rho)
        return state, self._compute_objective(problem, state, products)

    def finish(self, problem: Problem, state: State) -> Model:
        flipped = jnp.mean(ops.sign(state.codes) != problem.initial_codes)
        model = build_shared_model(problem.views, state.weights, state.codes)
        return model.replace(diagnostics={"bits_flipped": flipped})

    @ops.precise
    def objective(self, problem: Problem, state: State) -> Float[Array, ""]:
        """Returns the paper's objective at `state`. ADMM does not decrease it monotonically."""
        products = {
            view: _multiply_features(x.values, state.bases[view], state.weights[view])
            for view, x in problem.views.items()
        }
        return self._compute_objective(problem, state, products)

    def _compute_objective(
        self, problem: Problem, state: State, products: dict[str, FeatureProducts]
    ) -> Float[Array, ""]:
        latent, codes, view_weights = state.latent, state.codes, self._get_view_weights(problem)
        curvature = sum(view_weights[view] * (u @ u.T) for view, u in state.bases.items())
        graph_term = ops.label_laplacian(problem.labels, latent)
        # |X - K U|^2 is expanded to avoid an n x d product. All n x bits terms share one sum.
        terms = latent * (self._compute_graph_weight(problem) * graph_term + latent @ curvature)
        terms += self.eta * (codes - latent) ** 2
        total = jnp.zeros(())
        for view, (basis_products, projections) in products.items():
            terms -= 2 * view_weights[view] * latent * basis_products
            terms += self.beta / 2 * (codes - projections) ** 2
            total += view_weights[view] * problem.squared_norms[view]
        for reconstruction in state.reconstructions.values():
            error, _ = reconstruction.split_residual(self.sparsity, state.mu / self.rho)
            total += self.sparsity * jnp.sum(jnp.abs(error))
        return total + terms.sum()

    def _build_features(self, key: Array, rows: Float[Array, "n d"]) -> Features:
        features = Features(rows)
        if self.features == "rbf":
            features = features.root().centred().rbf(key, self.anchors, self.width)
        return features.centred().unit_length()

    def _get_view_weights(self, problem: Problem) -> dict[str, float]:
        return dict(zip(problem.views, (self.alpha, 1 - self.alpha), strict=True))

    def _compute_graph_weight(self, problem: Problem) -> float:
        return self.gamma / len(problem.labels) if self.scale_graph else self.gamma


def _multiply_features(
    x: Float[Array, "n d"], basis: Float[Array, "bits d"], weights: Float[Array, "d bits"]
) -> FeatureProducts:
    return FeatureProducts(*jnp.hsplit(x @ jnp.hstack([basis.T, weights]), 2))
