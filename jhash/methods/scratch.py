"""Scalable discrete matrix factorisation hashing."""

import jax
from jaxtyping import Array, Float

from jhash import ops
from jhash.features import Features
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.matrix_factorization import CollectiveFactorization, FactoredViews, Quadratic
from jhash.training.method import TrainingSet


class Problem(Tree):
    kernels: FactoredViews  # Phi
    labels: Float[Array, "n c"]  # Y


class State(Tree):
    latent: Float[Array, "n bits"]  # V
    rotation: Float[Array, "bits bits"]  # R


class SCRATCH(CollectiveFactorization):
    """CMFH on Gaussian features, whose latent rows also reconstruct the labels and the codes.

    Li, Chen, Zhang, Luo, Nie, Zhang and Xu, ACM Multimedia 2018. To CMFH's objective it adds

        alpha |Y - V G|^2 + gamma |G|^2 + |B - V R|^2

    over binary B and orthogonal R. A new item's code is `sgn(phi(x) P_t R)`.
    """

    mu: float = 1000.0
    gamma: float = 5.0
    iterations: int = 20
    alpha: float = 500.0
    anchors: int = 500
    width: float = 2.0

    labels = "needed"

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, State]:
        assert data.labels is not None
        anchor_key, latent_key, rotation_key = jax.random.split(key, 3)
        kernels, latent = self._init_factorization(
            latent_key,
            {
                view: Features(rows).centred().rbf(anchor_key, self.anchors, self.width).centred()
                for view, rows in data.views.items()
            },
        )
        rotation = ops.random_orthogonal(rotation_key, self.bits, self.bits)
        return Problem(kernels, data.labels), State(latent, rotation)

    def step(self, problem: Problem, state: State) -> tuple[State, Float[Array, ""]]:
        codes = ops.sign(state.latent @ state.rotation)
        rotation = ops.procrustes(state.latent, codes)
        latent, objective = (
            self._build_objective(problem.kernels, state.latent)
            + self._build_reconstruction_term(self.alpha, state.latent, problem.labels)
            + Quadratic.build_proximity_term(1.0, codes @ rotation.T)
        ).minimize()
        return State(latent, rotation), objective

    def finish(self, problem: Problem, state: State) -> Model:
        return self._build_model(problem.kernels, state.latent @ state.rotation)
