"""Transductive codes for `Transfer`: an embedding diffused over a graph of all training rows."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jhash import layers, ops
from jhash.runtime.pytree import Tree
from jhash.solvers.cross_validation import ValidationFold, build_class_folds
from jhash.training.subsampling import sample_masked_rows

# The candidates that validation selects from.
_NEIGHBOUR_COUNTS = (4, 12, 36)
_GRAPH_FAMILIARITY_WEIGHTS = (0.0, 0.15, 0.3)
_RESIDUAL_WEIGHTS = (0.3, 0.6, 1.2)

_DIFFUSION_ITERATIONS = 2
# The weight of a row's undiffused embedding in each iteration.
_RESTART_WEIGHT = 0.5
# Standard deviations of the two novelty coordinates, relative to the unit-norm embedding.
_FAMILIARITY_DEVIATION = 0.25
_LABEL_DENSITY_DEVIATION = 0.5
# Keeps a few unlabelled rows from being scaled up into outliers.
_MIN_DENSITY_VARIANCE = 0.05**2
_VALIDATION_ROWS = 2048
_QUANTIZATION_ROWS = 2048
_QUANTIZATION_ITERATIONS = 12


class GraphHyperparameters(Tree):
    neighbour_count: Float[Array, ""]
    graph_familiarity_weight: Float[Array, ""]
    residual_weight: Float[Array, ""]


class AnchorGraph(Tree):
    """The anchors, each with candidate neighbours that do not depend on a fold or hyperparameter.

    Attributes:
        embedding: The anchors' principal components.
        labels: Their labels, all zero for an unlabelled anchor.
        class_scores: Their similarity to each class, whose maximum is the familiarity.
        candidates: The nearest other anchors by cosine in `embedding`.
        candidate_products: The inner product of each anchor with each of its candidates.
    """

    embedding: Float[Array, "m p"]
    labels: Float[Array, "m c"]
    class_scores: Float[Array, "m c"]
    candidates: Int[Array, "m k"]
    candidate_products: Float[Array, "m k"]

    def standardize_familiarity(self, held_out_classes: Array) -> tuple[Array, Array, Array]:
        """Returns the standardised familiarity, and the mean and scale that standardise it."""
        # Empty classes score about -2, so this value also excludes a class from the maximum.
        familiarity = jnp.where(held_out_classes, -2, self.class_scores).max(axis=1)
        mean, scale = familiarity.mean(), jax.lax.rsqrt(familiarity.var() + 1e-6)
        return (familiarity - mean) * scale, mean, scale

    def rank_candidates(self, coordinate: Float[Array, " m"]) -> tuple[Array, Array]:
        """Returns ascending distances and indices, with `coordinate` appended to the embedding."""
        inverse_norms = jax.lax.rsqrt(jnp.sum(self.embedding**2, axis=1) + coordinate**2 + 1e-12)
        products = self.candidate_products + coordinate[:, None] * coordinate[self.candidates]
        cosines = products * inverse_norms[:, None] * inverse_norms[self.candidates]
        cosines, order = jax.lax.top_k(cosines, cosines.shape[1])
        return 2 - 2 * cosines, jnp.take_along_axis(self.candidates, order, axis=1)

    def diffuse_embedding(
        self,
        distances: Float[Array, "m k"],
        neighbours: Int[Array, "m k"],
        neighbour_count: Float[Array, ""],
        familiarity: Float[Array, " m"],
        held_out_classes: Bool[Array, " c"],
    ) -> Float[Array, "m p+2"]:
        """Returns the centred, diffused embedding with familiarity and label density appended.

        Label density is the diffused indicator of labelled anchors. It is near 0 inside a class
        that has no labelled row.
        """
        weights = ops.compute_neighbour_weights(distances, neighbour_count)
        labelled = self.labels.any(axis=1) & (self.labels @ held_out_classes == 0)
        rank_count = jnp.minimum(neighbour_count.astype(int), neighbours.shape[1])

        def run_iteration(_: Array, values: Array) -> Array:
            def add_rank(rank: Array, total: Array) -> Array:
                return total + weights[:, rank, None] * values[neighbours[:, rank]]

            means = jax.lax.fori_loop(0, rank_count, add_rank, jnp.zeros_like(values))
            embedding = ops.unit_length(means[:, :-2] + _RESTART_WEIGHT * self.embedding)
            return jnp.hstack([embedding, means[:, -2:]])

        values = jnp.column_stack([self.embedding, familiarity, labelled])
        values = jax.lax.fori_loop(0, _DIFFUSION_ITERATIONS, run_iteration, values)
        values -= values.mean(0)
        variances = jnp.mean(values[:, -2:] ** 2, axis=0) + jnp.array([1e-6, _MIN_DENSITY_VARIANCE])
        deviations = jnp.array([_FAMILIARITY_DEVIATION, _LABEL_DENSITY_DEVIATION])
        return values.at[:, -2:].multiply(deviations * jax.lax.rsqrt(variances))


class Transduction(Tree):
    """The last two layers of a hash function, from rows with p components and their familiarity."""

    head: layers.Affine
    neighbour_mean: layers.NeighbourMean
    hyperparameters: GraphHyperparameters


@ops.precise
def fit_transduction(
    key: Array,
    embedding: Float[Array, "m p"],
    labels: Float[Array, "m c"],
    class_scores: Float[Array, "m c"],
    bits: int,
    fit_rotation: bool,
) -> Transduction:
    """Diffuses the anchors' `embedding` over their neighbour graph, and quantises it to `bits`.

    Args:
        key: A PRNG key.
        embedding: The anchors' principal components, with a norm near 1.
        labels: Their labels, all zero for an unlabelled anchor.
        class_scores: Their similarity to each class, whose maximum is the familiarity.
        bits: The code length.
        fit_rotation: Whether the rotation minimises the quantisation error, or is random.
    """
    validation_key, rotation_key = jax.random.split(key)
    graph = _build_graph(*jax.lax.stop_gradient((embedding, labels, class_scores)))
    selected = _select_hyperparameters(validation_key, graph, bits, fit_rotation)
    no_classes = jnp.zeros(labels.shape[1], bool)
    familiarity, mean, scale = graph.standardize_familiarity(no_classes)
    coordinate = selected.graph_familiarity_weight * familiarity
    values = graph.diffuse_embedding(
        *graph.rank_candidates(coordinate), selected.neighbour_count, familiarity, no_classes
    )
    projection = _fit_projection(rotation_key, values, bits, fit_rotation)
    ones = jnp.ones(embedding.shape[1])
    query_weights = jnp.diag(jnp.append(ones, selected.graph_familiarity_weight))
    residual_weights = selected.residual_weight * _get_residual_projection(projection)
    weights = jnp.hstack([query_weights, residual_weights])
    head = layers.Affine(weights.at[-1].multiply(scale), -mean * scale * weights[-1])
    anchors = ops.unit_length(jnp.column_stack([graph.embedding, coordinate]))
    neighbour_mean = layers.NeighbourMean(anchors, values @ projection, selected.neighbour_count)
    return Transduction(head, neighbour_mean, selected)


def _build_graph(
    embedding: Float[Array, "m p"], labels: Float[Array, "m c"], class_scores: Float[Array, "m c"]
) -> AnchorGraph:
    directions, norms = ops.unit_length(embedding), jnp.linalg.norm(embedding, axis=1)
    count = min(layers.NeighbourMean.max_neighbours + 2, len(embedding))
    # The first neighbour is the anchor itself, or an equal row.
    distances, candidates = (
        part[:, 1:] for part in ops.nearest_rows(directions, directions, count)
    )
    products = (1 - distances / 2) * norms[:, None] * norms[candidates]
    return AnchorGraph(embedding, labels, class_scores, candidates, products)


def _fit_projection(
    key: Array, values: Float[Array, "m d"], bits: int, fit_rotation: bool
) -> Float[Array, "d bits"]:
    """Returns the principal directions of `values`, times a random or an ITQ rotation."""
    sample_key, rotation_key = jax.random.split(key)
    sample = values[ops.sample_rows(sample_key, len(values), _QUANTIZATION_ROWS)]
    _, components = ops.leading_eigenvectors(sample.T @ sample, bits)
    reduced = sample @ components
    initial = ops.random_orthogonal(rotation_key, components.shape[1], bits)
    rotation = jax.lax.fori_loop(
        0,
        _QUANTIZATION_ITERATIONS if fit_rotation else 0,
        lambda _, rotation: ops.quantization_step(reduced, rotation)[0],
        initial,
    )
    return components @ rotation


def _get_residual_projection(projection: Float[Array, "p+2 bits"]) -> Float[Array, "p+1 bits"]:
    """Returns the rows of `projection` for a new item, which has no label density of its own."""
    return projection[:-1].at[-1].multiply(_FAMILIARITY_DEVIATION)


def _select_hyperparameters(
    key: Array, graph: AnchorGraph, bits: int, fit_rotation: bool
) -> GraphHyperparameters:
    """Returns the candidate with the highest mAP on seen classes whose labels are withheld.

    The graph has all the anchors, so that its density is the final one. Only labelled anchors are
    scored, each encoded as a new item would be: without itself as a neighbour.
    """
    sample_key, fold_key, rotation_key = jax.random.split(key, 3)
    scored = sample_masked_rows(sample_key, graph.labels.any(axis=1), _VALIDATION_ROWS)
    dtype = graph.embedding.dtype
    familiarity_weights, neighbour_counts, residual_weights = (
        jnp.asarray(candidates, dtype)
        for candidates in (_GRAPH_FAMILIARITY_WEIGHTS, _NEIGHBOUR_COUNTS, _RESIDUAL_WEIGHTS)
    )

    def score_graph(fold: ValidationFold, familiarity_weight: Array) -> Array:
        assert fold.held_out_classes is not None
        held_out_classes = fold.held_out_classes
        familiarity, _, _ = graph.standardize_familiarity(held_out_classes)
        distances, neighbours = graph.rank_candidates(familiarity_weight * familiarity)
        scored_rows = jnp.column_stack([graph.embedding[scored], familiarity[scored]])

        def score_count(count: Array) -> Array:
            values = graph.diffuse_embedding(
                distances, neighbours, count, familiarity, held_out_classes
            )
            weights = ops.compute_neighbour_weights(distances[scored], count)
            means = jnp.sum(weights[..., None] * values[neighbours[scored]], axis=1)
            projection = _fit_projection(rotation_key, values, bits, fit_rotation)
            smoothed = means @ projection
            residual = scored_rows @ _get_residual_projection(projection)
            return jax.lax.map(
                lambda weight: fold.score_codes(ops.sign(smoothed + weight * residual)),
                residual_weights,
            )

        return jax.lax.map(score_count, neighbour_counts)

    scores = jax.lax.map(
        lambda fold: jax.lax.map(functools.partial(score_graph, fold), familiarity_weights),
        build_class_folds(fold_key, graph.labels[scored]),
    ).sum(0)
    weight, count, residual = jnp.unravel_index(jnp.argmax(scores), scores.shape)
    return GraphHyperparameters(
        neighbour_counts[count],
        familiarity_weights[weight],
        residual_weights[residual],
    )
