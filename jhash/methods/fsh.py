"""Fusion similarity hashing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.features import Features
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.linear import (
    build_shared_model,
    factor_tuned_gram,
    normalize_features,
    solve_view_weights,
)
from jhash.training.method import Method, TrainingSet


class Problem(Tree):
    views: dict[str, Features]  # X
    factors: dict[str, Float[Array, "d d"]]
    graphs: Float[Array, "2 n m"]  # A_1 and A_2


class State(Tree):
    codes: Float[Array, "n bits"]  # B
    graph_weight: Float[Array, ""]  # e


class FSH(Method):
    """Codes that agree with both views' hash functions and with a fused graph over paired anchors.

    Liu, Ji, Wu, Huang and Zhang, CVPR 2017. A_1[i, j] is the mean Gaussian similarity, as images,
    between item i's nearest image anchors and anchor j's nearest text anchors; A_2 swaps the
    views; and G = e A_1 + (1 - e) A_2. Over binary B and anchor codes B_s,

        min -tr(B' G B_s) + fit_weight sum_t |B - X_t W_t|^2

    and e is the weight in [0, 1] that brings G nearest to `B B_s' / bits`.

    Departures: B starts from random hyperplanes through both views, and each W_t has the ridge
    penalty with minimum leave-one-out error on the other view. Otherwise, on features that can
    fit any code, the random initial codes are a fixed point.
    """

    fit_weight: float = 300.0  # lambda
    anchors: int = 50
    neighbours: int = 10
    iterations: int = 10

    views = 2

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, State]:
        anchor_key, plane_key = jax.random.split(key)
        views = {view: normalize_features(rows) for view, rows in data.views.items()}
        image, text = (x.values for x in views.values())
        factors = factor_tuned_gram(image, text), factor_tuned_gram(text, image)
        graphs = jnp.stack(
            [
                self._build_anchor_graph(anchor_key, image, text),
                self._build_anchor_graph(anchor_key, text, image),
            ]
        )
        hyperplanes = jax.random.normal(plane_key, (image.shape[1] + text.shape[1], self.bits))
        codes = ops.sign(
            image @ hyperplanes[: image.shape[1]] + text @ hyperplanes[image.shape[1] :]
        )
        problem = Problem(views, dict(zip(views, factors, strict=True)), graphs)
        return problem, State(codes, jnp.asarray(0.5))

    def step(self, problem: Problem, state: State) -> tuple[State, Float[Array, ""]]:
        first, second = problem.graphs
        graph = second + state.graph_weight * (first - second)
        anchor_codes = ops.sign(graph.T @ state.codes)
        weights = solve_view_weights(problem.views, problem.factors, state.codes)
        projections = [x.values @ weights[view] for view, x in problem.views.items()]
        propagated = graph @ anchor_codes
        codes = ops.sign(propagated + 2 * self.fit_weight * sum(projections))
        target, difference = codes @ anchor_codes.T / self.bits - second, first - second
        graph_weight = jnp.sum(target * difference) / jnp.maximum(jnp.sum(difference**2), 1e-12)
        fit_error = sum(jnp.sum((codes - projected) ** 2) for projected in projections)
        return State(codes, jnp.clip(graph_weight, 0, 1)), self.fit_weight * fit_error - jnp.sum(
            codes * propagated
        )

    def finish(self, problem: Problem, state: State) -> Model:
        weights = solve_view_weights(problem.views, problem.factors, state.codes)
        return build_shared_model(problem.views, weights, state.codes)

    def _build_anchor_graph(
        self, key: Array, rows: Float[Array, "n d"], other_rows: Float[Array, "n e"]
    ) -> Float[Array, "n m"]:
        # One key draws the same rows from both views, which pairs the anchors.
        anchors, width = ops.rbf_anchors(key, rows, self.anchors)
        other_anchors, _ = ops.rbf_anchors(key, other_rows, self.anchors)
        neighbour_count = min(self.neighbours, len(anchors))
        similarity = ops.rbf_features(anchors, anchors, width)
        anchor_affinity = (
            similarity[ops.nearest_rows(other_anchors, other_anchors, neighbour_count)[1]].mean(1).T
        )
        return anchor_affinity[ops.nearest_rows(rows, anchors, neighbour_count)[1]].mean(1)
