"""Unsupervised deep cross-modal hashing: a reconstruction of the method."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jhash import ops
from jhash.errors import InputError
from jhash.runtime.pytree import Tree
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
)
from jhash.training.method import TrainingSet
from jhash.training.view_encoder import standardize_features


class Targets(Tree):
    """The factorisation: unit-norm features Z_t, signed graphs, codes B and view weights w."""

    features: dict[str, Float[Array, "n d"]]
    neighbours: dict[str, Int[Array, "n 2k"]]  # The k nearest, then the k farthest.
    codes: Float[Array, "n bits"]
    view_weights: Float[Array, " 2"]


class UDCMH(DeepMethod):
    """Factorises both views into shared codes B, in alternation with networks f_t that fit B.

    After Wu, Lin, Han, Liu, Ding, Zhang and Shen, IJCAI 2018. **The objective is a
    reconstruction** from the abstract and later papers' descriptions, and no published
    hyperparameter is known. It minimises sum_t w_t^view_exponent J_t, where the w_t sum to 1 and

        J_t = |Z_t - B U_t|^2 + ridge |U_t|^2 + (graph_weight / bits) sum_ij |b_i - s_ij b_j|^2 / 2k
            + (network_weight / bits) |B - f_t(X_t)|^2

    j ranges over the k nearest (s = 1) and k farthest (s = -1) neighbours of i. Z_t is the fixed
    features, not a hidden layer. After each epoch U_t, w and B are updated, and none of these steps
    can increase the objective. The graphs are quadratic, so it trains on `sample` rows.
    """

    graph_weight: float = 0.1
    network_weight: float = 0.1
    ridge: float = 1.0
    view_exponent: float = 5.0
    neighbours: int = 10
    sample: int = 5000
    learning_rate: float = 5e-3
    epochs: int = 40
    input_dropout: float | None = None

    views = 2
    labels = "unused"
    is_reconstruction = True
    uses_features = True

    @property
    def max_training_rows(self) -> int:
        return self.sample

    def check(self) -> None:
        super().check()
        if isinstance(self.view_exponent, int | float) and self.view_exponent <= 1:
            raise InputError(f"view_exponent is {self.view_exponent!r}; give a number above 1")

    def build_targets(self, key: Array, data: TrainingSet) -> Targets:
        features = {
            view: ops.unit_length(standardize_features(rows).values)
            for view, rows in data.views.items()
        }
        count = min(self.neighbours, max(data.rows // 4, 1))
        # Among unit vectors, the farthest from z are the nearest to -z.
        neighbours = {
            view: jnp.hstack(
                [
                    ops.nearest_rows(rows, rows, count + 1)[1][:, 1:],
                    ops.nearest_rows(-rows, rows, count)[1],
                ]
            )
            for view, rows in features.items()
        }
        joint = jnp.hstack([*features.values()])
        # One power iteration concentrates the random directions on the principal ones.
        directions = joint.T @ (joint @ jax.random.normal(key, (joint.shape[1], self.bits)))
        return Targets(features, neighbours, ops.sign(joint @ directions), jnp.full(2, 0.5))

    def compute_loss(
        self, outputs: Outputs, targets: Targets, batch: Minibatch
    ) -> Float[Array, ""]:
        codes = targets.codes[batch.indices]
        return jnp.stack([jnp.mean((codes - values) ** 2) for values in outputs.values()]).sum()

    def update_targets(self, targets: Targets, outputs: Outputs) -> Targets:
        codes = targets.codes
        bases = {
            view: ops.ridge(codes, rows, self.ridge) for view, rows in targets.features.items()
        }
        costs = self.compute_view_costs(targets, bases, outputs)
        view_weights = jax.nn.softmax(jnp.log(costs) / (1 - self.view_exponent))
        weights = view_weights**self.view_exponent
        decoders, linear_term = [], jnp.zeros_like(codes)
        for weight, (view, rows) in zip(weights, targets.features.items(), strict=True):
            graph_term = _majorize_graph_cost(codes, targets.neighbours[view])
            penalties = self.graph_weight * graph_term + self.network_weight * outputs[view]
            linear_term += weight * (rows @ bases[view].T + penalties / self.bits)
            decoders.append(jnp.sqrt(weight) * bases[view])
        codes = ops.dcc(codes, jnp.hstack(decoders), linear_term)
        return targets.replace(codes=codes, view_weights=view_weights)

    def compute_view_costs(
        self, targets: Targets, bases: dict[str, Float[Array, "bits d"]], outputs: Outputs
    ) -> Float[Array, " 2"]:
        """Returns each view's J_t, given its basis U_t and its network's outputs."""
        codes, costs = targets.codes, []
        for view, rows in targets.features.items():
            neighbours = targets.neighbours[view]
            differences = codes[:, None] - _get_edge_signs(neighbours) * codes[neighbours]
            graph_cost = jnp.sum(differences**2) / neighbours.shape[1]
            network_cost = jnp.sum((codes - outputs[view]) ** 2)
            costs.append(
                jnp.sum((rows - codes @ bases[view]) ** 2)
                + self.ridge * jnp.sum(bases[view] ** 2)
                + (self.graph_weight * graph_cost + self.network_weight * network_cost) / self.bits
            )
        return jnp.stack(costs)


def _get_edge_signs(neighbours: Int[Array, "n 2k"]) -> Float[Array, "2k 1"]:
    return jnp.repeat(jnp.array([1.0, -1.0]), neighbours.shape[1] // 2)[:, None]


def _majorize_graph_cost(
    codes: Float[Array, "n bits"], neighbours: Int[Array, "n 2k"]
) -> Float[Array, "n bits"]:
    """Returns P such that `constant - 2 trace(B' P)` bounds the graph cost, tightly at `codes`.

    For binary codes the cost is a constant minus the convex `sum |b_i + s_ij b_j|^2 / 2k`.
    """
    signs = _get_edge_signs(neighbours)
    sums = codes[:, None] + signs * codes[neighbours]
    return sums.sum(1).at[neighbours].add(signs * sums) / neighbours.shape[1]
