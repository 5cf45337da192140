"""Supervised matrix factorisation hashing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jhash import layers, ops
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.linear import normalize_features
from jhash.solvers.matrix_factorization import CollectiveFactorization, FactoredViews
from jhash.training.method import TrainingSet
from jhash.training.subsampling import draw_sample


class Problem(Tree):
    """The sample in the eigenbasis of L, where the Sylvester equation is diagonal.

    Every other term is unchanged by that rotation of the rows, so L is decomposed only once.
    """

    rotated: FactoredViews
    eigenvalues: Float[Array, " sample"]
    eigenvectors: Float[Array, "sample sample"]
    sample_indices: Int[Array, " sample"]
    rows: dict[str, Float[Array, "n d"]]
    diagnostics: dict[str, Array]


class SMFH(CollectiveFactorization):
    """CMFH's objective plus `smoothness tr(V' L V)`, for a graph of neighbours and shared labels.

    Tang, Wang and Shao, IEEE TIP 2016. L is the Laplacian of both views' 0/1 neighbour graphs plus
    `Y Y'`, so the update of V is a Sylvester equation.

    Its cost is cubic, so it trains on `sample` rows; the learned code of any other row is the sign
    of the sum of its two projections.
    """

    smoothness: float = 1.0
    neighbours: int = 5
    sample: int = 5000

    labels = "needed"

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, Float[Array, "sample bits"]]:
        sample_key, start_key = jax.random.split(key)
        sample, sample_indices, diagnostics = draw_sample(sample_key, data, self.sample)
        assert sample.labels is not None
        views = {view: normalize_features(rows) for view, rows in sample.views.items()}
        affinity = sample.labels @ sample.labels.T
        for x in views.values():
            affinity += ops.knn_graph(x.values, self.neighbours, jnp.inf).dense()
        values, vectors = jnp.linalg.eigh(ops.laplacian(affinity))
        rotated, latent = self._init_factorization(
            start_key, {view: x.replace(values=vectors.T @ x.values) for view, x in views.items()}
        )
        # Rotating the initial V makes the result independent of the solver's choice of eigenbasis.
        problem = Problem(rotated, values, vectors, sample_indices, data.views, diagnostics)
        return problem, vectors.T @ latent

    def step(
        self, problem: Problem, state: Float[Array, "sample bits"]
    ) -> tuple[Float[Array, "sample bits"], Float[Array, ""]]:
        row_penalty = self.smoothness * problem.eigenvalues[:, None]
        return self._build_objective(problem.rotated, state).minimize(row_penalty)

    def finish(self, problem: Problem, state: Float[Array, "sample bits"]) -> Model:
        hashers = self._build_model(problem.rotated, state).hashers
        image, text = (
            layers.apply_layers(hashers[view], rows) for view, rows in problem.rows.items()
        )
        latent = (image + text).at[problem.sample_indices].set(problem.eigenvectors @ state)
        return Model(hashers, dict.fromkeys(hashers, ops.pack(latent)), problem.diagnostics)
