"""Robust multi-view hashing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jhash import layers, ops
from jhash.features import Features
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.linear import factor_tuned_gram, normalize_features
from jhash.solvers.reconstruction import (
    Reconstruction,
    build_reconstruction_step,
    init_reconstruction,
)
from jhash.training.method import Method, TrainingSet
from jhash.training.subsampling import draw_sample


class Problem(Tree):
    views: dict[str, Features]  # X
    factors: dict[str, Float[Array, "d d"]]  # of X'X + e I
    laplacian: Float[Array, "s s"]  # L
    latent_factor: Float[Array, "s s"]  # of (beta + eta) I + gamma L
    sample_indices: Int[Array, " s"]
    all_rows: dict[str, Float[Array, "n d"]]
    diagnostics: dict[str, Array]


class State(Tree):
    latent: Float[Array, "s bits"]  # V
    weights: dict[str, Float[Array, "d bits"]]  # P
    reconstructions: dict[str, Reconstruction]
    mu: Float[Array, ""]


class RMVH(Method):
    """Graph-regularised codes whose linear hash functions reconstruct each view.

    This is a reconstruction from the RDMFH paper's description of its baseline, checked against
    neither the original paper nor its code. It amounts to an ablation of `RDMFH`: the same
    constraint, defaults and initialisation, without the factorisation. By ADMM,

        min beta / 2 sum_t |V - X_t P_t|^2 + gamma tr(V' L V) + eta |B - V|^2
            + sparsity sum_t |E_t|_1
        subject to X_t = X_t P_t Q_t' + E_t, Q_t orthogonal, B binary.

    L is the Laplacian of the labels' cosine graph plus each view's 0/1 neighbour graph, divided by
    the row count. V is centred after each solve. The cost is cubic, so it trains on `sample` rows;
    the learned code of any other row is the sign of the sum of its two projections.
    """

    beta: float = 10.0
    gamma: float = 100.0
    eta: float = 10.0
    sparsity: float = 1e-3
    mu: float = 1e-2
    rho: float = 1.5
    neighbours: int = 5
    sample: int = 5000
    iterations: int = 10

    views = 2
    labels = "needed"
    is_reconstruction = True

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, State]:
        sample_key, codeword_key, *decoder_keys = jax.random.split(key, 4)
        sample, sample_indices, diagnostics = draw_sample(sample_key, data, self.sample)
        assert sample.labels is not None
        labels = ops.unit_length(sample.labels)
        latent = labels @ jax.random.normal(codeword_key, (labels.shape[1], self.bits))
        latent -= latent.mean(0)
        affinity = labels @ labels.T
        views, factors, weights, reconstructions = {}, {}, {}, {}
        for (view, rows), decoder_key in zip(sample.views.items(), decoder_keys, strict=True):
            views[view] = normalize_features(rows)
            x = views[view].values
            affinity += ops.knn_graph(x, self.neighbours, jnp.inf).dense()
            factors[view] = factor_tuned_gram(x, ops.sign(latent))
            weights[view] = ops.ridge_solve(factors[view], x.T @ latent)
            reconstructions[view] = init_reconstruction(decoder_key, x, self.bits)
        laplacian = ops.laplacian(affinity) / sample.rows
        latent_factor = ops.ridge_factor(self.gamma * laplacian, self.beta + self.eta)
        problem = Problem(
            views, factors, laplacian, latent_factor, sample_indices, data.views, diagnostics
        )
        return problem, State(latent, weights, reconstructions, jnp.asarray(self.mu))

    def step(self, problem: Problem, state: State) -> tuple[State, Float[Array, ""]]:
        projection_sum = sum(x.values @ state.weights[view] for view, x in problem.views.items())
        right_hand_side = self.beta / 2 * projection_sum + self.eta * ops.sign(state.latent)
        latent = ops.ridge_solve(problem.latent_factor, right_hand_side)
        latent -= latent.mean(0)
        objective = self.gamma * jnp.sum(latent * (problem.laplacian @ latent))
        objective += self.eta * jnp.sum((ops.sign(latent) - latent) ** 2)
        weights, reconstructions = {}, {}
        for view, features in problem.views.items():
            x = features.values
            admm = build_reconstruction_step(
                x, state.reconstructions[view], self.sparsity, state.mu, self.rho
            )
            correlation = x.T @ admm.compute_regression_targets(self.beta, latent)
            weights[view] = admm.solve_weights(self.beta, problem.factors[view], correlation)
            projections = x @ weights[view]
            reconstructions[view] = admm.update_reconstruction(projections)
            error, _ = reconstructions[view].split_residual(self.sparsity, state.mu)
            objective += self.beta / 2 * jnp.sum((latent - projections) ** 2)
            objective += self.sparsity * jnp.sum(jnp.abs(error))
        return State(latent, weights, reconstructions, state.mu * self.rho), objective

    def finish(self, problem: Problem, state: State) -> Model:
        hashers = {view: x.hasher(state.weights[view]) for view, x in problem.views.items()}
        image, text = (
            layers.apply_layers(hashers[view], rows) for view, rows in problem.all_rows.items()
        )
        latent = (image + text).at[problem.sample_indices].set(state.latent)
        return Model(hashers, dict.fromkeys(hashers, ops.pack(latent)), problem.diagnostics)
