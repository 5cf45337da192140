"""Zero-shot hashing."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.errors import InputError
from jhash.features import Features
from jhash.model import Model
from jhash.ops.graphs import approximate_knn_graph
from jhash.runtime.pytree import Tree
from jhash.training.method import Method, TrainingSet


class Problem(Tree):
    view: str
    kernel: Features  # Phi
    semantics: Float[Array, "n p"]  # E
    gram: Float[Array, "m m"]  # Phi' (I + gamma / alpha L) Phi
    factor: Float[Array, "m m"]  # of gram + beta / alpha I


class State(Tree):
    codes: Float[Array, "n bits"]  # B
    decoder: Float[Array, "bits p"]  # W
    weights: Float[Array, "m bits"]  # P
    rotation: Float[Array, "p p"]  # R


class ZSH(Method):
    """Codes that predict each class's word vector, so that they generalise to unseen classes.

    Yang, Luo, Chen, Shen, Shao and Shen, ACM Multimedia 2016. Over binary B and orthogonal R,

        min |E R - B W|^2 + lambda |W|^2 + alpha |Phi P - B|^2 + beta |P|^2
            + gamma tr(P' Phi' L Phi P)

    E holds each item's unit word vector (the normalised mean, with several labels), Phi its
    centred Gaussian features over random anchors, and L is the Laplacian of the neighbour graph.
    Rows are centred and scaled to unit length first. W absorbs R, so the rotation cannot change
    the codes.

    Departures: building the graph takes quadratic time, so above `graph_rows` rows it uses a sample
    of that size, and its term is scaled up to the full number of rows. On more than about
    4000 rows of more than 128 features, neighbours are approximate: candidates come from 64
    principal directions and are reranked exactly.
    """

    alpha: float = 1e-5
    beta: float = 1e-4
    gamma: float = 1e-6
    decoder_penalty: float = 1e-2  # lambda
    width: float = 1.0
    anchors: int = 1000
    neighbours: int = 10
    graph_rows: int = 10_000
    iterations: int = 10
    supervision: Literal["class_vectors", "one_hot"] = "class_vectors"

    labels = "needed"
    zero_shot = True
    may_be_zero = ("neighbours",)

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, State]:
        anchor_key, graph_key, code_key = jax.random.split(key, 3)
        view, rows = data.only_view()
        normalized = Features(rows).centred().unit_length()
        kernel = normalized.rbf(anchor_key, self.anchors, self.width).centred()
        gram = self._compute_gram(graph_key, normalized.values, kernel.values)
        semantics = self._compute_semantics(data)
        problem = Problem(
            view, kernel, semantics, gram, ops.ridge_factor(gram, self.beta / self.alpha)
        )
        return problem, State(
            codes=jax.random.rademacher(code_key, (data.rows, self.bits), float),
            decoder=jnp.zeros((self.bits, semantics.shape[1])),
            weights=jnp.zeros((len(gram), self.bits)),
            rotation=jnp.eye(semantics.shape[1]),
        )

    def step(self, problem: Problem, state: State) -> tuple[State, Float[Array, ""]]:
        kernel, semantics = problem.kernel.values, problem.semantics
        decoder = (
            ops.ridge_from_codes(state.codes, semantics, self.decoder_penalty) @ state.rotation
        )
        weights = ops.ridge_solve(problem.factor, kernel.T @ state.codes)
        linear_term = semantics @ (state.rotation @ decoder.T) + self.alpha * (kernel @ weights)
        codes = ops.dcc(state.codes, decoder, linear_term)
        rotation = ops.polar((semantics.T @ codes) @ decoder)
        state = State(codes, decoder, weights, rotation)
        return state, self.objective(problem, state)

    def finish(self, problem: Problem, state: State) -> Model:
        return Model(
            {problem.view: problem.kernel.hasher(state.weights)},
            {problem.view: ops.pack(state.codes)},
        )

    @ops.precise
    def objective(self, problem: Problem, state: State) -> Float[Array, ""]:
        """Returns the paper's objective for `problem` at `state`."""
        # R is square and orthogonal, so it can act on the small W in place of the tall E.
        predicted = state.codes @ (state.decoder @ state.rotation.T)
        projections = problem.kernel.values @ state.weights
        # The expansion of |Phi P - B|^2 has the term P' Phi' Phi P, which `gram` includes.
        hash_terms = jnp.sum(state.weights * (problem.gram @ state.weights))
        hash_terms += jnp.sum(state.codes * (state.codes - 2 * projections))
        return (
            jnp.sum((problem.semantics - predicted) ** 2)
            + self.decoder_penalty * jnp.sum(state.decoder**2)
            + self.alpha * hash_terms
            + self.beta * jnp.sum(state.weights**2)
        )

    def _compute_semantics(self, data: TrainingSet) -> Float[Array, "n p"]:
        assert data.labels is not None
        if self.supervision == "one_hot":
            return ops.unit_length(data.labels)
        if data.class_vectors is None:
            raise InputError(
                "class_vectors is None, but ZSH with supervision='class_vectors' needs a word "
                "vector for each class; pass class_vectors, or set supervision=one_hot"
            )
        return ops.unit_length(data.labels @ ops.unit_length(data.class_vectors))

    def _compute_gram(
        self, key: Array, rows: Float[Array, "n d"], kernel: Float[Array, "n m"]
    ) -> Float[Array, "m m"]:
        """Returns `Phi' (I + gamma / alpha L) Phi`, with one product if the graph has all rows."""
        if not self.neighbours:
            return kernel.T @ kernel
        graph_weight = self.gamma / self.alpha
        if len(rows) > self.graph_rows:
            sample = ops.sample_rows(key, len(rows), self.graph_rows)
            graph = approximate_knn_graph(key, rows[sample], self.neighbours)
            graph_weight *= len(rows) / self.graph_rows
            return kernel.T @ kernel + graph_weight * graph.laplacian_form(kernel[sample])
        graph = approximate_knn_graph(key, rows, self.neighbours)
        half = kernel.T @ (kernel / 2 + graph_weight * graph.apply_half_laplacian(kernel))
        return half + half.T
