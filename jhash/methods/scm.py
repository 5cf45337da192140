"""Semantic correlation maximisation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jhash import ops
from jhash.features import Features
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.linear import compute_whitening, factor_tuned_gram, normalize_features
from jhash.training.method import Method, TrainingSet

# If this does not converge, the leading correlations are close enough for any mixture to suffice.
_POWER_ITERATIONS = 100


class Problem(Tree):
    views: dict[str, Features]  # X
    whitening_matrices: dict[str, Float[Array, "d d"]]
    initial_vectors: Float[Array, "bits d2"]


class State(Tree):
    residual: Float[Array, "d1 d2"]  # C, whitened on both sides
    weights: dict[str, Float[Array, "d bits"]]
    bit: Int[Array, ""]


class SCM(Method):
    """Linear hash functions that minimise `|bits S - H_1 H_2'|^2`, with a step for each bit.

    Zhang and Li, AAAI 2014, in its sequential form. S = 2 G G' - 1 for unit-length label rows G,
    and is never formed. From `C = bits X_1' S X_2`, a bit is the leading canonical pair of C, and
    its signs h_t subtract `(X_1' h_1)(X_2' h_2)'` from C. The objective is C's whitened norm.

    Departures: the pair is found by power iteration; each covariance has the ridge penalty with
    minimum leave-one-out error on the labels; and with many small classes C is scaled up.
    """

    views = 2
    labels = "needed"

    @property
    def steps(self) -> int:
        return self.bits

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, State]:
        assert data.labels is not None
        labels = ops.unit_length(data.labels)
        views = {view: normalize_features(rows) for view, rows in data.views.items()}
        whitening_matrices = {
            view: compute_whitening(factor_tuned_gram(x.values, labels))
            for view, x in views.items()
        }
        # The features are centred, so the -1 in S adds nothing.
        image, text = (labels.T @ x.values @ whitening_matrices[view] for view, x in views.items())
        initial_vectors = jax.random.normal(key, (self.bits, text.shape[1]))
        weights = {view: jnp.zeros((len(w), self.bits)) for view, w in whitening_matrices.items()}
        target = 2 * self.bits * image.T @ text
        # A bit subtracts up to n from C. With a smaller norm, successive bits would oscillate.
        target *= jnp.maximum(data.rows / (jnp.linalg.norm(target, 2) + 1e-6), 1)
        state = State(target, weights, jnp.zeros((), int))
        return Problem(views, whitening_matrices, initial_vectors), state

    def step(self, problem: Problem, state: State) -> tuple[State, Float[Array, ""]]:
        def run_power_iteration(_: Array, right: Array) -> Array:
            return ops.unit_length(ops.unit_length(state.residual @ right) @ state.residual)

        right = jax.lax.fori_loop(
            0, _POWER_ITERATIONS, run_power_iteration, problem.initial_vectors[state.bit]
        )
        pair = ops.unit_length(state.residual @ right), right
        weights, explained = {}, []
        for (view, x), whitened in zip(problem.views.items(), pair, strict=True):
            direction = problem.whitening_matrices[view] @ whitened
            weights[view] = state.weights[view].at[:, state.bit].set(direction)
            explained.append(
                ops.sign(x.values @ direction) @ x.values @ problem.whitening_matrices[view]
            )
        residual = state.residual - jnp.outer(explained[0], explained[1])
        return State(residual, weights, state.bit + 1), jnp.linalg.norm(residual)

    def finish(self, problem: Problem, state: State) -> Model:
        return Model({view: x.hasher(state.weights[view]) for view, x in problem.views.items()})
