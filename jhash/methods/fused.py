"""Unsupervised cross-modal hashing for two or more views."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jhash import layers, ops
from jhash.model import Model
from jhash.ops.quantization import reduce_dimension
from jhash.runtime.pytree import Tree
from jhash.solvers.kernel_ridge import (
    MAX_VIEWS,
    KernelCandidates,
    build_kernel_candidates,
    compute_masked_mean,
    fit_kernel_ridge,
    fit_nystrom_ridge,
    get_presence_masks,
)
from jhash.training.method import Method, TrainingSet
from jhash.training.minibatch import TrainState

_VALIDATION_ROWS = 256
_CROSS_ANCHORS = 512
_DIRECTIONS = 128
_ROWS_PER_NEIGHBOUR = 10
_MAX_NEIGHBOURS = 64
_NEGATIVE_COUNT = 256
_SHARPNESS = 1.5
_SCALE = 6.0
_VOTE_SHARPNESS = 20.0
_EPSILON = 1e-12
_OPTIMIZER = optax.adam(0.15)


class Problem(Tree):
    views: dict[str, Float[Array, "n d"]]
    present: dict[str, Float[Array, " n"]]
    joint: Float[Array, "n k"]
    anchors: Int[Array, " m"]
    validation_anchors: Int[Array, " s"]
    candidates: dict[str, KernelCandidates]
    affinity: Float[Array, "m m"]  # (P + P') / 2
    view_weights: dict[str, Float[Array, ""]]


class Fused(Method):
    """Codes that preserve neighbours in all views jointly, then kernel ridge regression onto them.

    Each view is added to `cross_weight` times its mean leave-one-out prediction from the others,
    which amplifies their common signal, and is weighted by its correlation with that prediction.
    Where an item lacks a view, the prediction replaces it. The lower a view's weight, the more it
    is scaled along the predictable directions. P gives an item's r-th nearest neighbour in the
    concatenated views a probability proportional to 1 / r. The codes of the `anchors` solve

        min sum_i (log sum_j exp(c b_i . b_j) - sum_j P_ij c b_i . b_j),   j != i

    and any other row takes its code from the nearest anchors. If every row is an anchor, then with
    `memorise` each view of a training row is encoded to that row's code. The codes of new items
    are unaffected.
    """

    cross_weight: float = 1.0
    anchors: int = 4096
    iterations: int = 40
    weigh_views: bool = True
    favour_shared: bool = True
    memorise: bool = True

    views = 2
    max_views = MAX_VIEWS
    accepts_missing_views = True
    may_be_zero = ("iterations",)

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, TrainState]:
        anchor_key, validation_key, basis_key, rotation_key, negative_key = jax.random.split(key, 5)
        present = get_presence_masks(data)
        anchors = ops.sample_rows(anchor_key, data.rows, self.anchors)
        validation_anchors = ops.sample_rows(validation_key, len(anchors), _VALIDATION_ROWS)
        validation = anchors[validation_anchors]
        candidates = {
            view: build_kernel_candidates(rows[validation], present[view][validation])
            for view, rows in data.views.items()
        }
        cross_anchors = ops.sample_rows(validation_key, data.rows, _CROSS_ANCHORS)
        reduced, predictions, correlations = {}, {}, {}
        for view, rows in data.views.items():
            targets = reduce_dimension(basis_key, _normalize_rows(rows, present[view]), _DIRECTIONS)
            total, source_counts = jnp.zeros_like(targets), jnp.zeros(data.rows)
            for source in (source for source in data.views if source != view):
                regression = fit_nystrom_ridge(
                    candidates[source].select_hyperparameters(targets[validation]),
                    data.views[source],
                    targets,
                    present[source] * present[view],
                    cross_anchors,
                    present[source],
                )
                total += present[source][:, None] * regression.leave_one_out
                source_counts += present[source]
            reduced[view] = targets
            predictions[view] = total / jnp.maximum(source_counts, 1)[:, None]
            correlations[view] = _compute_correlation(
                targets * (source_counts[:, None] > 0), predictions[view] * present[view][:, None]
            )
        joint, weights = self._join_views(reduced, predictions, correlations, present)
        joint = ops.unit_length(reduce_dimension(basis_key, joint - joint.mean(0), _DIRECTIONS))
        initial = reduce_dimension(basis_key, joint[anchors], self.bits)
        initial @= ops.random_orthogonal(rotation_key, initial.shape[1], self.bits)
        initial = ops.unit_length(initial) * self.bits**0.5
        probabilities = compute_rank_weights(joint[anchors])
        affinity = (probabilities + probabilities.T) / 2
        problem = Problem(
            data.views, present, joint, anchors, validation_anchors, candidates, affinity, weights
        )
        return problem, TrainState.create(negative_key, initial, _OPTIMIZER)

    def step(self, problem: Problem, state: TrainState) -> tuple[TrainState, Float[Array, ""]]:
        anchor_count = len(problem.affinity)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), state.epoch)
        # A sample of negatives approximates the sum over all j.
        negatives = ops.sample_rows(key, anchor_count, _NEGATIVE_COUNT)
        is_other_row = jnp.arange(anchor_count)[:, None] != negatives

        def compute_loss(values: Float[Array, "m bits"]) -> Float[Array, ""]:
            codes = ops.relaxed_sign(values, _SHARPNESS) * (_SCALE / self.bits) ** 0.5
            # The affinity is symmetric, so one product gives the term and its derivative.
            fixed = jax.lax.stop_gradient(codes)
            positive_term = jnp.sum((2 * codes - fixed) * (problem.affinity @ fixed), axis=1)
            partition = jnp.sum(jnp.exp(codes @ codes[negatives].T) * is_other_row, axis=1)
            return jnp.mean(jnp.log(partition) - positive_term)

        state, objective = state.apply_gradient_step(compute_loss, _OPTIMIZER)
        return state.replace(epoch=state.epoch + 1), objective

    def finish(self, problem: Problem, state: TrainState) -> Model:
        codes, hashers = ops.sign(state.params), {}
        diagnostics = {f"{view}_weight": weight for view, weight in problem.view_weights.items()}
        targets = _extend_codes(codes, problem.joint, problem.anchors)
        for view, rows in problem.views.items():
            present, candidates = problem.present[view], problem.candidates[view]
            selected = candidates.select_hyperparameters(codes[problem.validation_anchors])
            hashers[view] = fit_kernel_ridge(
                selected, rows, targets, present, problem.anchors, self.memorise, present
            ).predictor
            diagnostics |= selected.get_diagnostics(view)
        return Model(hashers, diagnostics=diagnostics)

    def _join_views(
        self,
        reduced: dict[str, Float[Array, "n k"]],
        predictions: dict[str, Float[Array, "n k"]],
        correlations: dict[str, Float[Array, ""]],
        present: dict[str, Float[Array, " n"]],
    ) -> tuple[Float[Array, "n joint"], dict[str, Float[Array, ""]]]:
        """Returns the weighted concatenation of the views, and the weights."""
        exponent = 4 if self.weigh_views else 0
        scores = {
            view: jnp.maximum(value, 0.01) ** exponent for view, value in correlations.items()
        }
        weights = {view: score / sum(scores.values()) for view, score in scores.items()}
        parts = []
        for view, targets in reduced.items():
            # A missing row is zero, so its prediction replaces it.
            cross_weights = jnp.where(present[view], self.cross_weight, 1)[:, None]
            rows = targets + cross_weights * predictions[view]
            if self.favour_shared:
                rows @= compute_shared_transform(targets, predictions[view], 1 - weights[view])
            parts.append(ops.unit_length(rows) * weights[view] ** 0.5)
        return jnp.hstack(parts), weights


@ops.precise
def compute_shared_transform(
    rows: Float[Array, "n k"], prediction: Float[Array, "n k"], strength: Float[Array, ""]
) -> Float[Array, "k k"]:
    """Returns a map that amplifies the directions of `rows` that `prediction` explains.

    At `strength` 0.5 it gives a rotation of the canonical variates, each scaled by its
    correlation. At `strength` 0 it is the identity.
    """
    variances, axes = jnp.linalg.eigh(rows.T @ rows)
    variances = jnp.maximum(variances, 0) / (variances.mean() + _EPSILON) + 0.1
    whitening = axes * variances**-0.5
    # eigh takes the symmetric part, whose eigenvalues are about the squared correlations.
    eigenvalues, rotation = jnp.linalg.eigh(whitening.T @ (rows.T @ prediction) @ whitening)
    gains = jnp.maximum(eigenvalues / (jnp.abs(eigenvalues).max() + _EPSILON), 1e-3)
    transform = axes * variances ** -jnp.minimum(strength, 0.5) @ rotation * gains**strength
    # Rotating back cancels the eigenvectors' signs, which depend on rounding.
    return transform @ (axes @ rotation).T


@ops.precise
def compute_rank_weights(rows: Float[Array, "m k"]) -> Float[Array, "m m"]:
    """Returns weights proportional to 1 / rank over the nearest other unit-norm `rows`."""
    count = min(max(len(rows) // _ROWS_PER_NEIGHBOUR, 3), len(rows) // 2, _MAX_NEIGHBOURS)
    diagonal = jnp.eye(len(rows), dtype=bool)
    _, neighbours = jax.lax.top_k(jnp.where(diagonal, -2, rows @ rows.T), count)
    weights = 1 / jnp.arange(1, count + 1)
    row_indices = jnp.arange(len(rows))[:, None]
    return jnp.zeros(diagonal.shape).at[row_indices, neighbours].set(weights / weights.sum())


def _extend_codes(
    codes: Float[Array, "m bits"], joint: Float[Array, "n k"], anchors: Int[Array, " m"]
) -> Float[Array, "n bits"]:
    """Returns codes for all rows: the sign of a kernel-weighted sum of the anchors' `codes`."""
    if len(anchors) == len(joint):
        return codes
    scaled_anchors = _VOTE_SHARPNESS * joint[anchors].T
    return ops.map_over_blocks(lambda rows: ops.sign(jnp.exp(rows @ scaled_anchors) @ codes), joint)


def _compute_correlation(first: Float[Array, "n k"], second: Float[Array, "n k"]) -> Array:
    return jnp.sum(first * second) / jnp.sqrt(jnp.sum(first**2) * jnp.sum(second**2) + _EPSILON)


def _normalize_rows(rows: Float[Array, "n d"], present: Float[Array, " n"]) -> Float[Array, "n d"]:
    """Returns centred unit-norm rows, zero where missing. Non-negative data gets a square root."""

    def subtract_mean(rows: Array) -> Array:
        # Subtracting an estimate first keeps a large common offset out of the rounding error.
        for _ in range(2):
            rows -= compute_masked_mean(rows, present)
        return present[:, None] * rows

    rows = layers.Power(jnp.where(rows.min() >= 0, 0.5, 1))(rows)
    return subtract_mean(ops.unit_length(subtract_mean(rows)))
