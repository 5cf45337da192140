"""Latent semantic sparse hashing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.features import Features
from jhash.layers import Affine, SparseCode
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.linear import normalize_features
from jhash.training.method import Method, TrainingSet


class State(Tree):
    sparse: Float[Array, "n atoms"]  # S
    latent: Float[Array, "n bits"]  # A
    dictionary: Float[Array, "atoms d1"]  # D
    topics: Float[Array, "bits d2"]  # U
    mapping: Float[Array, "atoms bits"]  # R


class LSSH(Method):
    """Sparse codes S of the images and latent topics A of the texts, tied by a linear map.

    Zhou, Ding and Guo, SIGIR 2014. With X_1 the images' principal components, at unit length,

        min |X_1 - S D|^2 + lambda |S|_1 + mu |X_2 - A U|^2 + gamma |A - S R|^2

    over D, U and R with row norms of at most 1. Each item's lambda is `sparsity` times the smallest
    that would zero its code; since lambda varies, the reported objective omits its term. The
    learned codes are the signs of A.

    Departures: a step gives S `lasso_iterations` of FISTA and D, U and R one sweep of coordinate
    descent, each from its previous value, where the paper solves each to convergence.
    """

    mu: float = 0.05
    gamma: float = 0.2
    sparsity: float = 0.5
    atoms: int = 512
    components: int = 64
    lasso_iterations: int = 20
    iterations: int = 20

    views = 2
    at_most_one = ("sparsity",)

    def init(self, key: Array, data: TrainingSet) -> tuple[dict[str, Features], State]:
        atom_key, topic_key, mapping_key = jax.random.split(key, 3)
        image, text = (normalize_features(rows) for rows in data.views.values())
        _, components = ops.leading_eigenvectors(image.values.T @ image.values, self.components)
        image = image.then(Affine.linear(components)).unit_length()
        dictionary = image.values[ops.sample_rows(atom_key, data.rows, self.atoms)]
        return dict(zip(data.views, (image, text), strict=True)), State(
            sparse=jnp.zeros((data.rows, len(dictionary))),
            latent=jnp.zeros((data.rows, self.bits)),
            dictionary=dictionary,
            topics=ops.unit_length(jax.random.normal(topic_key, (self.bits, text.values.shape[1]))),
            mapping=ops.unit_length(jax.random.normal(mapping_key, (len(dictionary), self.bits))),
        )

    def step(self, problem: dict[str, Features], state: State) -> tuple[State, Float[Array, ""]]:
        image, text = (x.values for x in problem.values())
        linear_term = self.gamma * (state.sparse @ state.mapping) + self.mu * (
            text @ state.topics.T
        )
        latent = ops.ridge_solve(self._factor_topic_gram(state), linear_term.T).T
        sparse = ops.lasso(
            jnp.hstack([image, self.gamma**0.5 * latent]),
            jnp.hstack([state.dictionary, self.gamma**0.5 * state.mapping]),
            self.sparsity,
            state.sparse,
            self.lasso_iterations,
        )
        dictionary = ops.bounded_least_squares(sparse, image, state.dictionary)
        topics = ops.bounded_least_squares(latent, text, state.topics)
        mapping = ops.bounded_least_squares(sparse, latent, state.mapping)
        objective = (
            jnp.sum((image - sparse @ dictionary) ** 2)
            + self.mu * jnp.sum((text - latent @ topics) ** 2)
            + self.gamma * jnp.sum((latent - sparse @ mapping) ** 2)
        )
        return State(sparse, latent, dictionary, topics, mapping), objective

    def finish(self, problem: dict[str, Features], state: State) -> Model:
        image, text = problem.values()
        coding = SparseCode(state.dictionary, jnp.asarray(self.sparsity))
        hashers = (
            (*image.steps, coding, Affine.linear(state.mapping)),
            text.hasher(ops.ridge_solve(self._factor_topic_gram(state), state.topics).T),
        )
        codes = dict.fromkeys(problem, ops.pack(state.latent))
        return Model(dict(zip(problem, hashers, strict=True)), codes)

    def _factor_topic_gram(self, state: State) -> Float[Array, "bits bits"]:
        return ops.ridge_factor(self.mu * (state.topics @ state.topics.T), self.gamma)
