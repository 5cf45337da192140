"""jhash's own method for embeddings without labels: binary codes that can be decoded."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float, UInt32

from jhash import layers, ops
from jhash.errors import InputError
from jhash.features import Features
from jhash.model import Model
from jhash.ops import codebooks, scale_codes, sign_search
from jhash.progress import Progress
from jhash.runtime.conversion import convert_to_float, make_non_finite_error, validate_features
from jhash.runtime.pytree import Tree
from jhash.training.loop import fit
from jhash.training.method import Method, TrainingSet
from jhash.training.subsampling import draw_sample

_MAX_SAMPLE_ROWS = 2**16
_COMPONENTS_PER_BIT = 3
# Candidates for the initial codebook. Skewed spectra and long codes are easier to search in stages.
_STAGE_FRACTIONS = ((), (1 / 16,), (1 / 8, 3 / 8))
_SELECTION_ROWS = 256
_BATCH_ROWS = 4096
_TRAINING_SWEEPS = 8
_MIN_NOISE_FRACTION = 0.2
_CALIBRATION_ROWS = 1024
_NEIGHBOUR_COUNT = 8
# Norms below this fraction of the largest one are clipped.
_MIN_NORM_FRACTION = 1e-3
# The weight of the log norm's error, relative to that of the direction's unit offset.
_NORM_WEIGHT_RANGE = (2.0, 1e4)
# The multiple of the Gram matrix's mean eigenvalue that is added before it whitens a query.
_WHITENING_DAMPING = 4.0

# `fit_vector_model` pads smaller collections to this many rows.
_MIN_COLLECTION_ROWS = 256
_MIN_SPREAD_ROWS = 4  # Fewer rows say too little about the spread of later ones.
_COLLECTION_BITS = (128, 768)


class Problem(Tree):
    """The training rows, as `layers.AnnealedSigns` takes them, and the layers that made them.

    `variances` are those of the search targets: the unit offset's components and the log norm.
    """

    view: str
    features: Features
    axes: Float[Array, "d p"]
    mean_log_norm: Float[Array, ""]
    norm_weight: Float[Array, ""]
    variances: Float[Array, " p+1"]
    query_slopes: Float[Array, " p"]


class State(Tree):
    """The codebook, and the fraction of each target component that the last codes reproduced."""

    key_data: UInt32[Array, " key"]
    codebook: Float[Array, "codewords p+1"]
    fractions: Float[Array, " p+1"]


class Additive(Method):
    """Codes that can be decoded: a row's direction is `mean + scale * signs @ codebook`.

    The last few bits store the scale, and the others are the signs. The log of the row's norm is
    another linear function of the signs, which takes no bits if all norms are equal.

    The codebook starts from the rate-distortion solution for the rows' covariance. Each iteration
    encodes a batch of rows with added noise, and moves the codebook towards their least-squares
    fit. The objective is the batch's squared error, relative to its variance.

    Attributes:
        iterations: The number of batches.
        sweeps: The annealing sweeps that encode a row. Encoding time is proportional to them.
    """

    iterations: int = 10
    sweeps: int = 14

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, State]:
        sample_key, query_key, codebook_key, step_key = jax.random.split(key, 4)
        view, vectors = draw_sample(sample_key, data, _MAX_SAMPLE_ROWS)[0].only_view()
        split = _fit_split(vectors)
        features = Features(vectors).then(split)
        offsets, log_norms = features.values[:, :-1], features.values[:, -1]
        variances, axes = _estimate_components(offsets, _COMPONENTS_PER_BIT * self.bits)
        mean_log_norm = log_norms.mean()
        # For Euclidean distances, the log norm has the same unit as the offsets before scaling.
        mean_square = jnp.sum(offsets**2) / len(offsets)
        norm_weight = jnp.clip(jax.lax.rsqrt(mean_square), *_NORM_WEIGHT_RANGE)
        weights = jnp.column_stack(
            [block_diag(axes, norm_weight), jnp.append(split.mean_direction, 0)]
        )
        bias = jnp.zeros(weights.shape[1]).at[-2].set(-norm_weight * mean_log_norm)
        features = features.then(layers.Affine(weights, bias))
        variances = jnp.append(variances, jnp.var(features.values[:, -2]) + 1e-12)
        slopes = _estimate_query_slopes(query_key, features.values[:, :-2])
        scale_bits = scale_codes.choose_bit_count(self.bits, vectors.shape[1])
        problem = Problem(view, features, axes, mean_log_norm, norm_weight, variances, slopes)
        candidates = jnp.stack(
            [
                codebooks.build_staged_codebook(
                    codebook_key, variances, self.bits - scale_bits, fractions
                )
                for fractions in _STAGE_FRACTIONS
            ]
        )
        targets = self._draw_targets(query_key, problem, _SELECTION_ROWS)
        errors = jax.lax.map(
            lambda codebook: jnp.sum((targets - self._search(targets, codebook) @ codebook) ** 2),
            candidates,
        )
        codebook = candidates[errors.argmin()]
        return problem, State(jax.random.key_data(step_key), codebook, jnp.ones_like(variances))

    def step(self, problem: Problem, state: State) -> tuple[State, Float[Array, ""]]:
        key, batch_key = jax.random.split(jax.random.wrap_key_data(state.key_data))
        batch_size = max(min(64 * self.bits, _BATCH_ROWS), 4 * self.bits)
        targets = self._draw_targets(batch_key, problem, batch_size)
        signs = self._search(targets, state.codebook)
        decoded = signs @ state.codebook
        products = jnp.sum(targets * decoded, axis=0)
        column_scales = (products + 1e-6) / (jnp.sum(decoded**2, axis=0) + 1e-6)
        errors = targets - decoded * column_scales
        update = ops.ridge(signs, errors, 1e-3 * batch_size)
        # Sampling noise alone explains the fraction codewords / batch_size of the errors. The rate
        # follows the part of the update that exceeds it, as in James-Stein shrinkage.
        explained = jnp.sum(update * (signs.T @ errors)) / (jnp.sum(errors**2) + 1e-30)
        rate = jnp.clip(2 * (1 - signs.shape[1] / batch_size / explained), 0, 1)
        codebook = state.codebook * column_scales + rate * update
        fractions = products / jnp.sum(targets**2, axis=0)
        objective = jnp.sum((targets - decoded) ** 2) / jnp.sum(targets**2)
        return State(jax.random.key_data(key), codebook, fractions), objective

    def finish(self, problem: Problem, state: State) -> Model:
        split, rows = problem.features.steps[0], problem.features.values
        assert isinstance(split, layers.SplitVectors)
        gram, fractions = state.codebook @ state.codebook.T, jnp.clip(state.fractions[:-1], 0, 1)
        # Least squares shrinks the components of low variance, which tell near neighbours apart.
        gains = 2 - fractions
        # Offsets of length r have products of order r^2 with the mean. For r under 0.1, the signs'
        # error along the mean would swamp those, so it is damped and the scale levels supply them.
        mean_gain = jnp.minimum((10 / problem.norm_weight) ** 2, 1)
        mean_axis = ops.unit_length(split.mean_direction)
        codebook = (state.codebook[:, :-1] * gains) @ problem.axes.T
        codebook -= (1 - mean_gain) * jnp.outer(codebook @ mean_axis, mean_axis)
        search = layers.AnnealedSigns(
            state.codebook,
            gram,
            sign_search.build_schedule(gram, self.sweeps),
            gains,
            mean_gain * split.mean_direction @ problem.axes,
            problem.query_slopes,
            jnp.sum(split.mean_direction**2),
            scale_levels=jnp.zeros((1, 2)),
            scale_prior=jnp.zeros(2),
        )
        sample = rows[np.linspace(0, len(rows) - 1, min(len(rows), _CALIBRATION_ROWS), dtype=int)]
        unbiasing_factor = _compute_unbiasing_factor(problem, fractions, gains)
        levels, prior = scale_codes.fit_levels(
            search.search_tile(sample)[1], unbiasing_factor, self.bits - len(gram)
        )
        direction_gram = state.codebook[:, :-1] @ state.codebook[:, :-1].T
        damping = _WHITENING_DAMPING * jnp.trace(gram) / len(gram)
        decoder = layers.AdditiveDecoder(
            split.mean_direction,
            codebook,
            levels,
            state.codebook[:, -1] / problem.norm_weight,
            problem.mean_log_norm,
            1 / unbiasing_factor,
            damping * ops.ridge_solve(ops.ridge_factor(gram, damping), jnp.eye(len(gram))),
            jnp.trace(direction_gram) ** 2 / (jnp.sum(direction_gram**2) + 1e-30),
        )
        hasher = (*problem.features.steps, search.replace(scale_levels=levels, scale_prior=prior))
        return Model({problem.view: hasher}, decoders={problem.view: (decoder,)})

    def _search(
        self, targets: Float[Array, "n p+1"], codebook: Float[Array, "codewords p+1"]
    ) -> Float[Array, "n codewords"]:
        gram = codebook @ codebook.T
        schedule = sign_search.build_schedule(gram, min(self.sweeps, _TRAINING_SWEEPS))

        def search_tile(tile: Array) -> Array:
            return sign_search.search_signs(codebook @ tile.T, gram, schedule).T

        return ops.sign(sign_search.map_tiles(search_tile, targets))

    def _draw_targets(
        self, key: Array, problem: Problem, batch_size: int
    ) -> Float[Array, "batch p+1"]:
        """Returns random rows mixed with Gaussian noise, more of it the fewer rows there are."""
        row_key, noise_key = jax.random.split(key)
        rows = problem.features.values
        noise_fraction = min(max(4 * self.bits / len(rows), _MIN_NOISE_FRACTION), 0.9)
        rows = rows[jax.random.randint(row_key, (batch_size,), 0, len(rows))]
        targets = jnp.column_stack([ops.unit_length(rows[:, :-2]), rows[:, -2]])
        noise = jax.random.normal(noise_key, targets.shape) * jnp.sqrt(problem.variances)
        targets = (1 - noise_fraction) ** 0.5 * targets + noise_fraction**0.5 * noise
        return targets.at[:, :-1].set(ops.unit_length(targets[:, :-1]))


def _fit_split(vectors: Float[Array, "n d"]) -> layers.SplitVectors:
    norms = jnp.linalg.norm(vectors, axis=1)
    max_norm = jnp.where(norms.max() > 0, norms.max(), 1)
    min_norm = jnp.where(norms > 0, norms, max_norm).min()
    norm_range = jnp.stack([jnp.maximum(min_norm, _MIN_NORM_FRACTION * max_norm), max_norm])
    (centre,) = Features(ops.unit_length(vectors)).centred().steps
    assert isinstance(centre, layers.Centre)
    return layers.SplitVectors(centre.mean, norm_range)


def _estimate_components(
    offsets: Float[Array, "n d"], count: int
) -> tuple[Float[Array, " p"], Float[Array, "d p"]]:
    """Returns the variances, with a sum of 1, and the axes of the unit offsets' components.

    The variances are shrunk towards their mean, so that a codebook from few rows also covers the
    directions that those rows do not span.
    """
    (row_count, width), directions = offsets.shape, ops.unit_length(offsets)
    variances, axes = ops.leading_eigenvectors(directions.T @ directions / row_count, count)
    shrinkage = max((width / (width + row_count)) ** 2, 1e-6)
    variances = (1 - shrinkage) * jnp.maximum(variances, 0) + shrinkage / width
    return variances / variances.sum(), axes


def _estimate_query_slopes(key: Array, components: Float[Array, "n p"]) -> Float[Array, " p"]:
    """Returns each component's regression slope of the nearest neighbours' mean on the row."""
    rows = components[ops.sample_rows(key, len(components), _CALIBRATION_ROWS)]
    _, neighbours = ops.nearest_rows(rows, components, min(_NEIGHBOUR_COUNT + 1, len(components)))
    products = jnp.sum(rows * components[neighbours[:, 1:]].mean(1), axis=0)
    squares = jnp.sum(rows**2, axis=0)
    return jnp.clip(products / jnp.where(squares > 0, squares, 1), 0.05, 1)


def _compute_unbiasing_factor(
    problem: Problem, fractions: Float[Array, " p"], gains: Float[Array, " p"]
) -> Float[Array, ""]:
    """Returns the scale that is unbiased for the expected query, over the least-squares scale."""
    variances, slopes = problem.variances[:-1], problem.query_slopes
    covariances = fractions * gains * variances + 1e-30
    unbiased_scale = slopes @ variances / (slopes @ covariances)
    return jnp.clip(unbiased_scale * (gains @ covariances / covariances.sum()), 1, 2)


def fit_vector_model(
    vectors: Float[Any, "n d"],
    view: str,
    *,
    encoders: Mapping[str, str] | None = None,
    bits: int | None = None,
    progress: Progress = iter,
) -> Model:
    """Fits `Additive` to the vectors of the items that an index is about to hold.

    Args:
        vectors: The items' vectors; at least one. Only a sample of many rows is read.
        view: The name of their view.
        encoders: The encoder spec of each view whose vectors are in the same space, such as both
            views of SigLIP. These views share the hash function and the decoder.
        bits: The code length. The default is one bit for each dimension, from 128 to 768.
        progress: Wraps the training steps.
    """
    vectors = validate_features(vectors, f"the {view} features")
    if len(vectors.shape) != 2 or not vectors.shape[0]:
        raise InputError(
            f"the {view} features have shape {vectors.shape}; pass one or more vectors"
        )
    row_count, width = vectors.shape
    indices = np.linspace(0, row_count - 1, min(row_count, _MAX_SAMPLE_ROWS), dtype=int)
    rows = np.asarray(convert_to_float(vectors[indices]))
    if not (is_finite := np.isfinite(rows).all(1)).all():
        raise make_non_finite_error(int(indices[is_finite.argmin()]), view)
    if bits is None:
        bits = int(np.clip(width + -width % 32, *_COLLECTION_BITS))
    method = Additive(bits=bits, iterations=4)
    model = fit(method, jax.random.key(0), {view: _pad_collection(rows)}, progress=progress)
    views = list(dict.fromkeys([view, *(encoders or {})]))
    return model.replace(
        hashers=dict.fromkeys(views, model.hashers[view]),
        decoders=dict.fromkeys(views, model.decoders[view]),
        shapes=tuple((name, (width,)) for name in views),
        encoders=tuple((encoders or {}).items()),
    )


def _pad_collection(rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "padded d"]:
    """Appends noisy copies to few rows, so that the model also suits items that are added later."""
    rng = np.random.default_rng(0)
    copies = rows[rng.integers(len(rows), size=max(_MIN_COLLECTION_ROWS - len(rows), 0))]
    noise = rng.standard_normal(copies.shape) * np.sqrt(np.mean(copies**2, axis=1, keepdims=True))
    angles = rng.uniform(0.2, 1.2, (len(copies), 1))
    # Noise in proportion to the norms would swamp rows that lie far from the origin.
    if len(rows) >= _MIN_SPREAD_ROWS and (variance := rows.var(0, dtype=np.float64).mean()):
        angles *= min(2 * np.sqrt(variance / np.mean(np.square(rows, dtype=np.float64))), 1)
    return np.concatenate(
        [rows, np.cos(angles) * copies + np.sin(angles) * noise], dtype=rows.dtype
    )
