"""Base class of LFH, COSDISH and DLFH: codes fitted to sampled columns of the similarity."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jhash import ops
from jhash.features import Features
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.linear import factor_tuned_gram, normalize_features
from jhash.training.method import Method, TrainingSet


class Problem(Tree):
    views: dict[str, Features]
    labels: Float[Array, "n c"]


class State(Tree):
    codes: dict[str, Float[Array, "n bits"]]
    key_data: Array


class ColumnSample(Tree):
    """The columns `indices` of the n x n label similarity matrix."""

    indices: Int[Array, " m"]
    similar: Bool[Array, "n m"]  # The pair has a common label.
    labelled_pairs: Bool[Array, "n m"]  # Both rows have a label.

    @property
    def similar_pair_scale(self) -> Float[Array, ""]:
        """Ten times the fraction of labelled pairs that are similar, clipped to at most 1."""
        similar_fraction = self.similar.sum(dtype=float) / jnp.maximum(
            self.labelled_pairs.sum(dtype=float), 1
        )
        return jnp.clip(10 * similar_fraction, 1e-4, 1)

    def compute_log_loss(self, logits: Float[Array, "n m"]) -> Float[Array, ""]:
        """Returns the mean negative log-likelihood of the labelled pairs under `logits`."""
        losses = jax.nn.softplus(logits) - self.similar * logits
        return jnp.sum(self.labelled_pairs * losses) / jnp.maximum(
            self.labelled_pairs.sum(dtype=float), 1
        )


class ColumnSampling(Method):
    """Learns codes from the labels, then a linear ridge regression onto them for each view.

    A step samples `max(columns, bits, class count)` columns. An unlabelled row is excluded from
    the objective, and its learned code is the output of its hash function.
    """

    columns: int = 16

    labels = "needed"

    def init_codes(self, key: Array, x: Float[Array, "n d"]) -> Float[Array, "n bits"]:
        """Returns the initial codes for one view's features `x`."""
        return jax.random.rademacher(key, (len(x), self.bits), float)

    def update_codes(
        self, columns: ColumnSample, codes: list[Float[Array, "n bits"]]
    ) -> tuple[list[Float[Array, "n bits"]], Float[Array, ""]]:
        """Returns each view's updated `codes`, and the objective on `columns`."""
        raise NotImplementedError

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, State]:
        assert data.labels is not None
        column_key, *view_keys = jax.random.split(key, 1 + self.views)
        views = {view: normalize_features(rows) for view, rows in data.views.items()}
        codes = {
            view: self.init_codes(view_key, x.values)
            for (view, x), view_key in zip(views.items(), view_keys, strict=True)
        }
        return Problem(views, data.labels), State(codes, jax.random.key_data(column_key))

    def step(self, problem: Problem, state: State) -> tuple[State, Float[Array, ""]]:
        columns, key_data = self.sample_columns(problem, state)
        codes, objective = self.update_codes(columns, [state.codes[view] for view in problem.views])
        return State(dict(zip(problem.views, codes, strict=True)), key_data), objective

    def finish(self, problem: Problem, state: State) -> Model:
        labelled = problem.labels.any(axis=1, keepdims=True)
        hashers, codes = {}, {}
        for view, features in problem.views.items():
            x, targets = labelled * features.values, labelled * state.codes[view]
            weights = ops.ridge_solve(factor_tuned_gram(x, targets), x.T @ targets)
            hashers[view] = features.hasher(weights)
            codes[view] = ops.pack(jnp.where(labelled, targets, features.values @ weights))
        return Model(hashers, codes)

    def sample_columns(self, problem: Problem, state: State) -> tuple[ColumnSample, Array]:
        """Returns the next step's columns, preferring labelled rows, and the next PRNG key data."""
        key, next_key = jax.random.split(jax.random.wrap_key_data(state.key_data))
        labelled = problem.labels.any(axis=1)
        column_count = min(max(self.columns, self.bits, problem.labels.shape[1]), len(labelled))
        _, indices = jax.lax.top_k(jax.random.uniform(key, labelled.shape) + labelled, column_count)
        similar = problem.labels @ problem.labels[indices].T > 0
        columns = ColumnSample(indices, similar, labelled[:, None] & labelled[indices])
        return columns, jax.random.key_data(next_key)
