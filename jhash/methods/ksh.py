"""Kernel-based supervised hashing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jhash import ops
from jhash.features import Features
from jhash.layers import Affine, Hasher
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.linear import compute_whitening
from jhash.training.method import Method, TrainingSet
from jhash.training.subsampling import draw_sample


class Problem(Tree):
    view: str
    kernel: Hasher
    whitening: Float[Array, "m m"]
    whitened: Float[Array, "l m"]  # K, with K'K near I
    labelled: Bool[Array, " l"]
    diagnostics: dict[str, Array]


class State(Tree):
    residual: Float[Array, "l l"]  # T
    reduced: Float[Array, "m m"]  # K' T K
    weights: Float[Array, "m bits"]
    bit: Int[Array, ""]


class KSH(Method):
    """Kernel hash functions that minimise `|bits S - H H'|^2`, with a step for each bit.

    Liu, Wang, Ji, Jiang and Chang, CVPR 2012. S is +1 for a shared label and otherwise -1, K holds
    centred Gaussian features, and T is the residual of `bits S` after the earlier bits. A bit
    starts as the top solution of `K'T K a = e K'K a`, is refined by accelerated ascent on `y'T y`
    with `y = tanh(K a / 2)`, and the better of the two after binarisation is kept.

    Its cost is quadratic, so it trains on `sample` rows. Departures: the ascent has a fixed step
    length in whitened coordinates, without a line search; and unlabelled rows are excluded.
    """

    anchors: int = 300
    width: float = 1.0
    penalty: float = 1e-4
    refinements: int = 100
    learning_rate: float = 0.05
    momentum: float = 0.9
    sample: int = 2000

    labels = "needed"
    may_be_zero = ("refinements",)
    at_most_one = ("momentum",)

    @property
    def steps(self) -> int:
        return self.bits

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, State]:
        sample_key, anchor_key = jax.random.split(key)
        data, _, diagnostics = draw_sample(sample_key, data, self.sample)
        assert data.labels is not None
        view, rows = data.only_view()
        kernel = Features(rows).centred().rbf(anchor_key, self.anchors, self.width).centred()
        labelled = data.labels.any(axis=1)
        values = labelled[:, None] * kernel.values
        whitening = compute_whitening(ops.ridge_factor(values.T @ values, self.penalty))
        whitened = values @ whitening
        labelled_pairs = labelled[:, None] & labelled
        residual = self.bits * (2.0 * (data.labels @ data.labels.T > 0) - labelled_pairs)
        return Problem(view, kernel.steps, whitening, whitened, labelled, diagnostics), State(
            residual=residual,
            reduced=whitened.T @ residual @ whitened,
            weights=jnp.zeros((len(whitening), self.bits)),
            bit=jnp.zeros((), int),
        )

    def step(self, problem: Problem, state: State) -> tuple[State, Float[Array, ""]]:
        spectral = ops.leading_eigenvectors(state.reduced, 1)[1][:, 0]
        candidates = jnp.stack([spectral, self._refine_direction(problem, state, spectral)])
        signs = problem.labelled * ops.sign(candidates @ problem.whitened.T)
        best_index = jnp.argmax(jnp.sum(signs * (signs @ state.residual), axis=1))
        residual = state.residual - jnp.outer(signs[best_index], signs[best_index])
        explained = signs[best_index] @ problem.whitened
        state = State(
            residual=residual,
            reduced=state.reduced - jnp.outer(explained, explained),
            weights=state.weights.at[:, state.bit].set(problem.whitening @ candidates[best_index]),
            bit=state.bit + 1,
        )
        return state, jnp.mean((residual / self.bits) ** 2)

    def finish(self, problem: Problem, state: State) -> Model:
        hasher = (*problem.kernel, Affine.linear(state.weights))
        return Model({problem.view: hasher}, diagnostics=problem.diagnostics)

    def _refine_direction(self, problem: Problem, state: State, start: Float[Array, " m"]) -> Array:
        # A unit vector then gives |K a|^2 = l, the scale at which the paper starts.
        kernel = jnp.sqrt(problem.labelled.sum()) * problem.whitened

        def run_ascent_step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            direction, velocity = carry
            relaxed = jnp.tanh(kernel @ (direction + self.momentum * velocity) / 2)
            gradient = ((state.residual @ relaxed) * (1 - relaxed**2)) @ kernel
            velocity = self.momentum * velocity + self.learning_rate * ops.unit_length(gradient)
            return direction + velocity, velocity

        return jax.lax.fori_loop(
            0, self.refinements, run_ascent_step, (start, jnp.zeros_like(start))
        )[0]
