"""Supervised hashing for one or more views."""

import itertools

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from jhash import layers, ops
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.kernel_ridge import (
    MAX_VIEWS,
    Regression,
    build_kernel_candidates,
    compute_masked_mean,
    fit_kernel_ridge,
    get_presence_masks,
)
from jhash.training.method import Method, TrainingSet
from jhash.training.minibatch import TrainState

_VALIDATION_ROWS = 1024
# With more classes than this or `bits`, the regression targets are class embeddings of that width.
_MAX_SCORES = 256
_BATCH_SIZE = 256
_BATCHES_PER_EPOCH = 16
_LEARNING_RATE = 0.12
_SHARPNESS = 2.0
_BASE_SCALE = 4.0
# The noise on the leave-one-out scores, relative to their standard deviation.
_SCORE_NOISE = 0.25


class Problem(Tree):
    regressions: dict[str, Regression]
    targets: Float[Array, "n t"]
    anchor_targets: Float[Array, "m t"]
    anchor_labels: Bool[Array, "m c"]
    anchor_masks: Float[Array, "views m"]  # 1 if the anchor has a label and the view.
    centring: layers.Centre
    diagnostics: dict[str, Array]


class Aligned(Method):
    """Label scores from each view, and one codebook that is trained to rank by them.

    Kernel ridge regression predicts the labels from each view. An item's code is the sign of an
    affine map of its scores, the codebook; a learned code has the labels as scores. The codebook
    maximises a smooth average precision. Its queries are leave-one-out scores, which have a new
    item's error distribution. Its databases are the learned codes and the other views'
    leave-one-out scores or, with one view, that view's. An item trains the views that it has.

    With more than 256 classes, the scores are an embedding of the classes, so that their width is
    bounded. With at most `anchors` rows the regression is exact, and with `memorise` a training
    item is encoded to its learned code. The scores of new items are unaffected.
    """

    anchors: int = 4096
    epochs: int = 12
    memorise: bool = True

    views = 1
    max_views = MAX_VIEWS
    accepts_missing_views = True
    labels = "needed"
    boolean_labels = True
    may_be_zero = ("epochs",)

    @property
    def steps(self) -> int:
        return self.epochs

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, TrainState]:
        assert data.labels is not None
        anchor_key, validation_key, codebook_key, batch_key, class_key = jax.random.split(key, 5)
        labels, present = data.labels.astype(bool), get_presence_masks(data)
        labelled, width = labels.any(axis=1), min(labels.shape[1], max(_MAX_SCORES, self.bits))
        if width < labels.shape[1]:
            targets = embed_labels(class_key, labels, data.views, present, width)
        else:
            targets = labels.astype(float)
        anchors = ops.sample_rows(anchor_key, data.rows, self.anchors)
        validation = ops.sample_rows(validation_key, data.rows, _VALIDATION_ROWS)
        regressions, anchor_masks = {}, []
        diagnostics: dict[str, Array] = {}
        for view, rows in data.views.items():
            row_mask = labelled * present[view]
            candidates = build_kernel_candidates(rows[validation], row_mask[validation])
            selected = candidates.select_hyperparameters(targets[validation])
            diagnostics |= selected.get_diagnostics(view)
            regressions[view] = fit_kernel_ridge(
                selected, rows, targets, row_mask, anchors, self.memorise, present[view]
            )
            anchor_masks.append(row_mask[anchors])
        problem = Problem(
            regressions=regressions,
            targets=targets,
            anchor_targets=targets[anchors],
            anchor_labels=labels[anchors],
            anchor_masks=jnp.stack(anchor_masks),
            centring=layers.Centre(compute_masked_mean(targets, labelled.astype(float))),
            diagnostics=diagnostics,
        )
        weights = ops.random_orthogonal(codebook_key, width, self.bits)
        codebook = layers.Affine.linear(weights * max(width, self.bits) ** 0.5)
        return problem, TrainState.create(batch_key, codebook, self._build_optimizer())

    def step(self, problem: Problem, state: TrainState) -> tuple[TrainState, Float[Array, ""]]:
        # Index 0 is the learned codes, and index v + 1 is view v.
        predictions = [regression.leave_one_out for regression in problem.regressions.values()]
        scores = problem.centring(jnp.stack([problem.anchor_targets, *predictions]))
        masks = jnp.vstack([problem.anchor_masks.max(0), problem.anchor_masks])
        variances = jnp.sum(masks * jnp.mean(scores**2, axis=2), axis=1) / (masks.sum(1) + 1)
        noise_scales = (_SCORE_NOISE * jnp.sqrt(variances + 1e-12)).at[0].set(0)[:, None, None]
        view_indices = range(1, len(scores))
        view_pairs = list(itertools.permutations(view_indices, 2)) or [(1, 1)]
        pairs = [(view, 0) for view in view_indices] + view_pairs
        query_indices, database_indices = jnp.array(pairs).T
        # The learned codes and the encoded views each get half of the weight.
        pair_weights = 0.5 / jnp.where(database_indices == 0, len(view_indices), len(view_pairs))
        batch_size = min(_BATCH_SIZE, scores.shape[1])
        is_self = (query_indices == database_indices)[:, None, None] & jnp.eye(
            batch_size, dtype=bool
        )

        def update_codebook(state: TrainState, key: Array) -> tuple[TrainState, Float[Array, ""]]:
            batch_key, noise_key = jax.random.split(key)
            batch = ops.sample_rows(batch_key, scores.shape[1], batch_size)
            labels, batch_masks = problem.anchor_labels[batch].astype(float), masks[:, batch]
            valid = (
                batch_masks[query_indices, :, None] * batch_masks[database_indices, None] * ~is_self
            )
            positives = valid * (labels @ labels.T > 0)
            inputs = scores[:, batch]
            inputs += noise_scales * jax.random.normal(noise_key, inputs.shape)

            def compute_loss(codebook: layers.Affine) -> Float[Array, ""]:
                codes = ops.relaxed_sign(codebook(inputs), _SHARPNESS)
                similarities = codes[query_indices] @ codes[database_indices].mT / self.bits
                precisions = compute_smooth_precision(similarities, positives, valid - positives)
                return 1 - pair_weights @ precisions

            return state.apply_gradient_step(compute_loss, self._build_optimizer())

        epoch_key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), state.epoch)
        keys = jax.random.split(epoch_key, _BATCHES_PER_EPOCH)
        state, losses = jax.lax.scan(update_codebook, state, keys)
        return state.replace(epoch=state.epoch + 1), losses.mean()

    def finish(self, problem: Problem, state: TrainState) -> Model:
        codebook = problem.centring, state.params
        codes = ops.pack(layers.apply_layers(codebook, problem.targets))
        return Model(
            {view: (*fit.predictor, *codebook) for view, fit in problem.regressions.items()},
            dict.fromkeys(problem.regressions, codes),
            problem.diagnostics,
        )

    def _build_optimizer(self) -> optax.GradientTransformation:
        schedule = optax.linear_schedule(_LEARNING_RATE, 0, self.epochs * _BATCHES_PER_EPOCH)
        # Without `eps_root`, Adam's square root has an infinite derivative at a zero gradient.
        return optax.adam(schedule, eps_root=1e-12)


@ops.precise
def embed_labels(
    key: Array,
    labels: Bool[Array, "n c"],
    views: dict[str, Float[Array, "n d"]],
    present: dict[str, Float[Array, " n"]],
    width: int,
) -> Float[Array, "n width"]:
    """Returns each row's sum of class embeddings, without converting all of `labels` to floats.

    A class's embedding is its normalised mean of random features of the `views`. Similar classes
    get similar embeddings, which a regression with fewer anchors than classes can still predict.
    """
    features = jnp.zeros((len(labels), width))
    for (view, rows), view_key in zip(
        views.items(), jax.random.split(key, len(views)), strict=True
    ):
        directions = ops.unit_length(rows - compute_masked_mean(rows, present[view]))
        values = jnp.tanh(directions @ jax.random.normal(view_key, (rows.shape[1], width)))
        features += present[view][:, None] * (values - compute_masked_mean(values, present[view]))
    sums = ops.sum_over_blocks(
        lambda block, values: block.T.astype(float) @ values, labels, features
    )
    embeddings = ops.unit_length(sums)
    return ops.map_over_blocks(lambda block: block.astype(float) @ embeddings, labels)


def compute_smooth_precision(
    similarities: Float[Array, "... q n"],
    positives: Float[Array, "... q n"],
    negatives: Float[Array, "... q n"],
) -> Float[Array, "..."]:
    """Returns the mean over queries and their `positives` of `e / (e + sum of negatives' e / R)`.

    Here `e = exp(scale * similarities)`, and R is the query's number of positives. With equal
    similarities the result is the fraction of positives, like average precision. The scale grows
    with the log of the ratio of all pairs to positives, since more negatives must be outweighed.
    Queries with no positive are excluded.
    """
    counts = positives.sum(-1, keepdims=True)
    query_count = jnp.maximum(jnp.sum(counts > 0, axis=(-2, -1), dtype=counts.dtype), 1)
    pair_count = jnp.sum((counts > 0) * (positives + negatives), axis=(-2, -1), keepdims=True)
    ratio = jnp.maximum(pair_count, 1) / jnp.maximum(counts.sum(-2, keepdims=True), 1)
    weights = jnp.exp((_BASE_SCALE + 2 * jnp.log(ratio)) * similarities)
    counts = jnp.maximum(counts, 1)
    negative_weight = jnp.sum(negatives * weights, axis=-1, keepdims=True) / counts
    precisions = weights / (weights + negative_weight)
    return jnp.sum(positives / counts * precisions, axis=(-2, -1)) / query_count
