"""Zero-shot hashing for one view, inductive or transductive."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from jhash import layers, ops
from jhash.features import Features
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.cross_validation import ValidationFold, build_class_folds, build_neighbour_fold
from jhash.solvers.transduction import Transduction, fit_transduction
from jhash.training.method import Method, TrainingSet
from jhash.training.subsampling import sample_masked_rows

# Multiples of the mean variance that are added before whitening. The last disables whitening.
_SHRINKAGES = (2.0, 8.0, 32.0, 1e4)
# The standard deviation of familiarity, relative to the norm of the other coordinates.
_FAMILIARITY_WEIGHTS = (0.0, 0.25, 0.4)
# The same for the predicted labels, if every row has several labels.
_LABEL_WEIGHT = 3.0
_MAX_DIRECTIONS = 512
_GRAPH_DIRECTIONS = 128
_VALIDATION_ROWS = 4096
_QUANTIZATION_ITERATIONS = 50


class ClassStatistics(Tree):
    """Rows in the eigenbasis of the within-class covariance, with their moments."""

    rows: Float[Array, "n p"]
    labels: Float[Array, "n c"] | None
    training_mask: Float[Array, " n"]
    axes: Float[Array, "p p"]
    within: Float[Array, " p"]
    total: Float[Array, "p p"]
    class_means: Float[Array, "c p"] | None


def compute_class_statistics(
    rows: Float[Array, "n p"], labels: Float[Array, "n c"] | None, mask: Float[Array, " n"]
) -> ClassStatistics:
    """Returns the moments of the `rows` where `mask` is 1. Without `labels` they form one class."""
    total = within = rows.T @ (rows * mask[:, None])
    means = None
    if labels is not None:
        labels = labels * mask[:, None]
        # Regression on the labels gives the class means, for multi-label data too.
        means = ops.ridge(labels, rows, 1e-3)
        within = total - (rows.T @ labels) @ means
    variances, axes = jnp.linalg.eigh(within)
    # The lower bound prevents division by zero when every class has one row.
    variances = jnp.maximum(variances, 1e-3 * jnp.trace(total) / len(total) + 1e-12)
    variances, total = variances / variances.mean(), axes.T @ total @ axes
    means = None if means is None else means @ axes
    return ClassStatistics(rows @ axes, labels, mask, axes, variances, total, means)


class WhitenedRows(Tree):
    """Whitened unit-norm rows, with familiarity as the last column if it is enabled."""

    gains: Float[Array, " p"]
    features: Features
    components: Float[Array, "p k"]
    label_weights: Float[Array, "p bits"]

    def build_head(
        self, embedding_layer: layers.Affine, rotation: Float[Array, "k bits"]
    ) -> layers.Affine:
        """Returns the layer from these rows to `V rotation` plus the label regression."""
        weights = (
            (embedding_layer.weights @ rotation)
            .at[: len(self.label_weights)]
            .add(self.label_weights)
        )
        return layers.Affine(weights, embedding_layer.bias @ rotation)

    def build_embedding_layer(self, mask: Float[Array, " n"], weight: Array) -> layers.Affine:
        """Returns the layer from these rows to V, with familiarity standardised over `mask`."""
        values = self.features.values
        if values.shape[1] == len(self.components):
            return layers.Affine.linear(self.components)
        row_weights = mask / jnp.maximum(mask.sum(), 1)
        mean = row_weights @ values[:, -1]
        variance = row_weights @ (values[:, -1] - mean) ** 2
        squared_norm = row_weights @ jnp.sum((values[:, :-1] @ self.components) ** 2, axis=1)
        gain = weight * jnp.sqrt(squared_norm / (variance + 1e-6))
        bias = jnp.append(jnp.zeros(self.components.shape[1]), -gain * mean)
        return layers.Affine(block_diag(self.components, gain), bias)


class Transfer(Method):
    """Principal components after within-class whitening, smoothed over any unlabelled rows.

    Rows are whitened by `(S + s mean(eig) I)^-1/2`, where S is the seen classes' within-class
    covariance, and scaled to unit norm. V holds their leading components and their familiarity:
    the maximum similarity to a seen class's centroid, which separates unseen classes from seen
    ones. The shrinkage s and the weight of familiarity are selected on held-out seen classes. The
    code is the sign of V R for a random rotation R, since a fitted one favours the seen classes.

    In multi-label data, rows of an unseen class have seen labels too. So a regression onto the
    seen labels is added to V R, in proportion to the fraction of multi-label rows.

    If some rows are unlabelled, training is transductive: V is diffused over the neighbour graph
    of at most `anchors` rows, and an item's projection is mostly the mean of its nearest anchors'.
    `anchors=0` disables this.

    With `labels=None`, S is the total covariance, there is no familiarity, s is selected by how
    well a sample's codes rank its nearest neighbours, and R minimises `|B - V R|^2`.
    """

    whiten: bool = True
    familiarity: bool = True
    predict_labels: bool = True
    rotation: Literal["auto", "random", "fitted"] = "auto"
    anchors: int = 20_000

    labels = "optional"
    zero_shot = True
    may_be_zero = ("anchors",)

    def init(self, key: Array, data: TrainingSet) -> tuple[Model, None]:
        validation_key, rotation_key = jax.random.split(key)
        view, rows = data.only_view()
        centred = Features(rows).centred()
        directions = ops.unit_length(centred.values)
        _, basis = ops.leading_eigenvectors(
            directions.T @ directions, max(_MAX_DIRECTIONS, self.bits)
        )
        reduced = directions @ basis
        mask = jnp.ones(data.rows) if data.labels is None else data.labels.max(axis=1)
        shrinkage, weight = self._select_hyperparameters(
            validation_key, centred.values, reduced, data
        )
        statistics = compute_class_statistics(reduced, data.labels, mask)
        whitened = self._whiten_rows(validation_key, statistics, shrinkage, len(basis))
        head = self._fit_inductive_head(rotation_key, whitened, statistics, weight)
        whitening = basis @ (statistics.axes * whitened.gains)
        preprocessing = (*centred.steps, layers.Affine.linear(whitening), *whitened.features.steps)
        diagnostics = {"shrinkage": shrinkage, "familiarity_weight": weight}
        if data.labels is not None and self.anchors and data.has_unlabelled_rows is not False:
            fitted = self._fit_transductive_head(key, whitened, data, head)
            hasher = (*preprocessing, fitted.head, fitted.neighbour_mean)
            diagnostics |= vars(fitted.hyperparameters)
        elif self._uses_familiarity(data.labels):
            hasher = (*preprocessing, head)
        else:  # Scaling a row cannot change its signs, so the linear layers merge.
            hasher = centred.hasher(whitening @ head.weights)
        return Model({view: hasher}, diagnostics=diagnostics), None

    def _uses_familiarity(self, labels: Array | None) -> bool:
        return self.familiarity and labels is not None and self.bits > 1

    def _fit_inductive_head(
        self, key: Array, whitened: WhitenedRows, statistics: ClassStatistics, weight: Array
    ) -> layers.Affine:
        embedding_layer = whitened.build_embedding_layer(statistics.training_mask, weight)
        rotation = ops.random_orthogonal(key, len(embedding_layer.bias), self.bits)
        if self.rotation == "fitted" or (self.rotation == "auto" and statistics.labels is None):
            embedding = embedding_layer(whitened.features.values)
            rotation = jax.lax.fori_loop(
                0,
                _QUANTIZATION_ITERATIONS,
                lambda _, rotation: ops.quantization_step(embedding, rotation)[0],
                rotation,
            )
        return whitened.build_head(embedding_layer, rotation)

    def _fit_transductive_head(
        self, key: Array, whitened: WhitenedRows, data: TrainingSet, inductive_head: layers.Affine
    ) -> Transduction:
        """Returns the layers from `whitened` rows to the bits, using the unlabelled rows too."""
        assert data.labels is not None
        anchor_key, graph_key = jax.random.split(jax.random.fold_in(key, 2))
        anchors = ops.sample_rows(anchor_key, data.rows, max(self.anchors, 2))
        width, labels = len(whitened.gains), data.labels[anchors]
        rows = whitened.features.values[anchors, :width]
        _, components = ops.leading_eigenvectors(rows.T @ rows, max(_GRAPH_DIRECTIONS, self.bits))
        label_weights = whitened.label_weights[:, : components.shape[1]]
        components = components.at[:, : self.bits].add(label_weights)
        last_layer = whitened.features.steps[-1]
        if isinstance(last_layer, layers.Familiarity):
            class_scores = rows @ last_layer.centres.T - last_layer.offsets
        else:  # With equal scores, withholding a class leaves the familiarity constant.
            class_scores = jnp.full_like(labels, -2)
        fit_rotation = self.rotation != "random"

        def fit_graph() -> Transduction:
            fitted = fit_transduction(
                graph_key, rows @ components, labels, class_scores, self.bits, fit_rotation
            )
            weights = block_diag(components, 1.0) @ fitted.head.weights
            if isinstance(last_layer, layers.Familiarity):
                return fitted.replace(head=fitted.head.replace(weights=weights))
            return fitted.replace(head=layers.Affine.linear(weights[:-1]))

        if data.has_unlabelled_rows:
            return fit_graph()

        # Traced labels cannot select the layers, so an empty graph reproduces the inductive codes.
        def build_empty_graph() -> Transduction:
            empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(fit_graph))
            head = jax.tree.map(
                lambda zeros, part: zeros.at[..., -self.bits :].set(part),
                empty.head,
                inductive_head,
            )
            return empty.replace(head=head)

        return jax.lax.cond(data.labels.any(axis=1).all(), build_empty_graph, fit_graph)

    def _whiten_rows(
        self, key: Array, statistics: ClassStatistics, shrinkage: Array, width: int
    ) -> WhitenedRows:
        # The mean variance is taken over all `width` features, and not only the directions kept.
        gains = (statistics.within + shrinkage * len(statistics.within) / width) ** -0.5
        features, component_count = Features(statistics.rows * gains).unit_length(), self.bits
        if self._uses_familiarity(statistics.labels):
            assert statistics.labels is not None and statistics.class_means is not None
            centroids, class_sizes = (
                ops.unit_length(statistics.class_means * gains),
                statistics.labels.sum(0),
            )
            cosine_sums = jnp.sum(statistics.labels.T @ features.values * centroids, axis=1)
            # The offset is half the mean cosine between a class's rows and its centroid. An empty
            # class gets 2, which excludes it from the maximum.
            offsets = jnp.where(class_sizes > 0, cosine_sums / jnp.maximum(class_sizes, 1) / 2, 2)
            features, component_count = (
                features.then(layers.Familiarity(centroids, offsets)),
                component_count - 1,
            )
        total = gains[:, None] * statistics.total * gains
        variances, axes = ops.leading_eigenvectors(total, len(gains))
        label_weights = jnp.zeros((len(gains), self.bits))
        if self.predict_labels and statistics.labels is not None:
            label_counts = statistics.labels.sum(1)
            multi_label_fraction = jnp.sum(label_counts > 1) / jnp.maximum(
                jnp.sum(label_counts > 0), 1
            )
            codewords = jax.random.normal(
                jax.random.fold_in(key, 0), (statistics.labels.shape[1], self.bits)
            )
            # Ridge regression onto the sums of the classes' random codewords, in the eigenbasis.
            correlations = (axes.T * gains) @ (statistics.rows.T @ (statistics.labels @ codewords))
            coefficients = correlations / (variances + variances.mean())[:, None]
            relative_variance = (
                variances @ jnp.sum(coefficients**2, axis=1) / variances[:component_count].sum()
            )
            label_weights = (
                axes
                @ coefficients
                * _LABEL_WEIGHT
                * multi_label_fraction
                / jnp.sqrt(relative_variance + 1e-12)
            )
        return WhitenedRows(gains, features, axes[:, :component_count], label_weights)

    def _select_hyperparameters(
        self,
        key: Array,
        centred: Float[Array, "n d"],
        reduced: Float[Array, "n p"],
        data: TrainingSet,
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Returns the shrinkage and the familiarity weight with the highest validation mAP."""
        sample_key, fold_key, rotation_key = jax.random.split(key, 3)
        labels = data.labels
        if labels is None or data.has_unlabelled_rows is False:
            sample = ops.sample_rows(sample_key, data.rows, _VALIDATION_ROWS)
        else:  # This sorts the mask, which gathers one value for each row on every device.
            sample = sample_masked_rows(sample_key, labels.max(axis=1), _VALIDATION_ROWS)
        rows, labels = reduced[sample], None if labels is None else labels[sample]
        uses_familiarity = self._uses_familiarity(labels)
        shrinkages = jnp.asarray(_SHRINKAGES if self.whiten else _SHRINKAGES[-1:])
        weights = jnp.asarray(
            _FAMILIARITY_WEIGHTS if uses_familiarity else _FAMILIARITY_WEIGHTS[:1]
        )
        coordinate_count = min(rows.shape[1] + uses_familiarity, self.bits)
        rotation = ops.random_orthogonal(rotation_key, coordinate_count, self.bits)

        def score_fold(fold: ValidationFold) -> Float[Array, "shrinkages weights"]:
            statistics = compute_class_statistics(rows, labels, fold.training_mask)

            def score_shrinkage(shrinkage: Array) -> Array:
                whitened = self._whiten_rows(key, statistics, shrinkage, centred.shape[1])

                def score_weight(weight: Array) -> Array:
                    embedding_layer = whitened.build_embedding_layer(fold.training_mask, weight)
                    head = whitened.build_head(embedding_layer, rotation)
                    return fold.score_codes(ops.sign(head(whitened.features.values)))

                return jax.lax.map(score_weight, weights)

            return jax.lax.map(score_shrinkage, shrinkages)

        if labels is None:
            scores = score_fold(build_neighbour_fold(fold_key, centred[sample]))
        else:
            scores = jax.lax.map(score_fold, build_class_folds(fold_key, labels)).sum(0)
        row, column = jnp.unravel_index(jnp.argmax(scores), scores.shape)
        return shrinkages[row], weights[column]
