"""Inductive hashing on manifolds."""

import jax
import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array, Float

from jhash import ops
from jhash.features import Features
from jhash.layers import Affine, Hasher, NearestAnchors
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.training.method import Method, TrainingSet


class Problem(Tree):
    view: str
    weighting: Hasher
    affinity: Float[Array, "m m"]  # P


class State(Tree):
    embedding: Float[Array, "m bits"]
    velocity: Float[Array, "m bits"]


class IMHManifold(Method):
    """An item's code is the sign of the weighted mean embedding of its five nearest centroids.

    Shen, Shen, Shi, van den Hengel and Tang, CVPR 2013, in its t-SNE form. The `anchors` centroids
    come from k-means, and the steps embed them in `bits` dimensions by minimising KL(P, Q), for
    Gaussian affinities P between the centroids and Student-t affinities Q between their embeddings.

    Departures: t-SNE starts from a small random projection and has no early exaggeration, and the
    Gaussian weights' width is the mean squared distance from an item to its five centroids.
    """

    anchors: int = 400
    clustering_rounds: int = 10
    width: float = 1.0
    perplexity: float = 30.0
    momentum: float = 0.8
    iterations: int = 300

    at_most_one = ("momentum",)

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, State]:
        centroid_key, start_key = jax.random.split(key)
        view, rows = data.only_view()
        features = Features(rows).centred().unit_scale()
        x = features.values
        centroids = jax.lax.fori_loop(
            0,
            self.clustering_rounds,
            lambda _, centroids: _run_lloyd_iteration(x, centroids),
            x[ops.sample_rows(centroid_key, data.rows, self.anchors)],
        )
        distances, _ = ops.nearest_rows(x, centroids, min(NearestAnchors.count, len(centroids)))
        # The lower bound covers data with few distinct rows, whose distances are all zero.
        weighting = NearestAnchors(centroids, self.width * jnp.maximum(distances.mean(), 1e-6))
        start = 1e-4 * centroids @ jax.random.normal(start_key, (x.shape[1], self.bits))
        problem = Problem(view, (*features.steps, weighting), self._compute_affinity(centroids))
        return problem, State(start, jnp.zeros_like(start))

    def step(self, problem: Problem, state: State) -> tuple[State, Float[Array, ""]]:
        affinity, anchor_count = problem.affinity, len(problem.affinity)
        distances = ops.squared_distances(state.embedding, state.embedding)
        student_kernel = (1 - jnp.eye(anchor_count)) / (1 + distances)
        gradient_weights = (affinity - student_kernel / student_kernel.sum()) * student_kernel
        # This is the gradient times m / 4 for m anchors: a row of P sums to about 1 / m.
        velocity = (
            self.momentum * state.velocity
            - anchor_count * ops.laplacian(gradient_weights) @ state.embedding
        )
        divergence = jnp.sum(affinity * jnp.log1p(distances) - entr(affinity))
        return State(state.embedding + velocity, velocity), divergence + jnp.log(
            student_kernel.sum()
        )

    def finish(self, problem: Problem, state: State) -> Model:
        centred = state.embedding - state.embedding.mean(0)
        return Model({problem.view: (*problem.weighting, Affine.linear(centred))})

    def _compute_affinity(self, centroids: Float[Array, "m d"]) -> Float[Array, "m m"]:
        """Returns symmetrised Gaussian neighbour probabilities, with bandwidths by bisection."""
        distances, off_diagonal = (
            ops.squared_distances(centroids, centroids),
            ~jnp.eye(len(centroids), dtype=bool),
        )
        entropy = jnp.log(jnp.minimum(self.perplexity, len(centroids) / 4))

        def compute_probabilities(log_precision: Array) -> Array:
            return jax.nn.softmax(-jnp.exp(log_precision) * distances, where=off_diagonal)

        def bisect_interval(iteration: Array, log_precision: Array) -> Array:
            excess = entr(compute_probabilities(log_precision)).sum(axis=1, keepdims=True) - entropy
            return log_precision + 8 * 0.5**iteration * jnp.sign(excess)

        conditional = compute_probabilities(
            jax.lax.fori_loop(0, 20, bisect_interval, jnp.zeros((len(centroids), 1)))
        )
        return (conditional + conditional.T) / (2 * len(centroids))


def _run_lloyd_iteration(
    rows: Float[Array, "n d"], centroids: Float[Array, "m d"]
) -> Float[Array, "m d"]:
    """Returns the mean of the `rows` assigned to each centroid. An empty cluster is unchanged."""
    nearest = ops.nearest_rows(rows, centroids, 1)[1][:, 0]
    cluster_sizes = jnp.bincount(nearest, length=len(centroids))[:, None]
    sums = jax.ops.segment_sum(rows, nearest, len(centroids))
    return jnp.where(cluster_sizes > 0, sums / jnp.maximum(cluster_sizes, 1), centroids)
