"""Base class of CMFH, SMFH and SCRATCH: one latent matrix that factorises both views."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.features import Features
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.linear import build_shared_model, solve_view_weights
from jhash.training.method import Method


class FactoredViews(Tree):
    features: dict[str, Features]  # X
    factors: dict[str, Float[Array, "d d"]]  # of X'X + gamma / mu I


class Quadratic(Tree):
    """The function `tr(V curvature V') - 2 tr(V' linear_term) + constant` of the latent V."""

    curvature: Float[Array, "bits bits"]
    linear_term: Float[Array, "n bits"]
    constant: Float[Array, ""]

    def __add__(self, other: "Quadratic") -> "Quadratic":
        return jax.tree.map(jnp.add, self, other)

    @classmethod
    def build_proximity_term(cls, weight: float, target: Float[Array, "n bits"]) -> "Quadratic":
        """Returns `weight |V - target|^2`."""
        return cls(weight * jnp.eye(target.shape[1]), weight * target, weight * jnp.sum(target**2))

    def minimize(
        self, row_penalty: Float[Array, "n 1"] | float = 0.0
    ) -> tuple[Float[Array, "n bits"], Float[Array, ""]]:
        """Returns the minimiser V and the minimum, with `row_penalty_i |v_i|^2` added by row."""
        values, vectors = jnp.linalg.eigh(self.curvature)
        latent = (self.linear_term @ vectors / (values + row_penalty)) @ vectors.T
        return latent, self.constant - jnp.sum(latent * self.linear_term)


class CollectiveFactorization(Method):
    """The hyperparameters of CMFH's objective, and its updates of U and P."""

    image_weight: float = 0.5
    mu: float = 100.0
    gamma: float = 1e-2
    iterations: int = 25

    views = 2
    at_most_one = ("image_weight",)

    def _init_factorization(
        self, key: Array, views: dict[str, Features]
    ) -> tuple[FactoredViews, Float[Array, "n bits"]]:
        factors = {
            view: ops.ridge_factor(x.values.T @ x.values, self.gamma / self.mu)
            for view, x in views.items()
        }
        row_count = len(next(iter(views.values())).values)
        return FactoredViews(views, factors), jax.random.normal(key, (row_count, self.bits))

    def _build_objective(self, views: FactoredViews, latent: Float[Array, "n bits"]) -> Quadratic:
        """Returns the objective as a function of the next V, with U and P fitted to `latent`."""
        total = Quadratic.build_proximity_term(self.gamma, jnp.zeros_like(latent))
        view_weights = self.image_weight, 1 - self.image_weight
        projections = solve_view_weights(views.features, views.factors, latent)
        for (view, weights), view_weight in zip(projections.items(), view_weights, strict=True):
            x = views.features[view].values
            total += self._build_reconstruction_term(
                view_weight, latent, x
            ) + Quadratic.build_proximity_term(self.mu, x @ weights)
            total = total.replace(constant=total.constant + self.gamma * jnp.sum(weights**2))
        return total

    def _build_reconstruction_term(
        self, weight: float, latent: Float[Array, "n bits"], x: Float[Array, "n d"]
    ) -> Quadratic:
        """Returns `weight |x - V U|^2 + gamma |U|^2`, for the optimal U at V = `latent`."""
        factor = ops.ridge_factor(weight * (latent.T @ latent), self.gamma)
        basis = ops.ridge_solve(factor, weight * (latent.T @ x))
        constant = weight * jnp.sum(x**2) + self.gamma * jnp.sum(basis**2)
        return Quadratic(weight * (basis @ basis.T), weight * (x @ basis.T), constant)

    def _build_model(self, views: FactoredViews, latent: Float[Array, "n bits"]) -> Model:
        weights = solve_view_weights(views.features, views.factors, latent)
        return build_shared_model(views.features, weights, latent)
