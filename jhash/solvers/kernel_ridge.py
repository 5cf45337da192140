"""Kernel ridge regression with leave-one-out model selection, for `Aligned` and `Fused`.

`row_mask` is 1 for a row that has both features and a target, and 0 for an excluded row.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int, Shaped

from jhash import layers, ops
from jhash.features import Features
from jhash.runtime.pytree import Tree
from jhash.training.method import TrainingSet

# `Aligned` and `Fused` process each pair of views, so their cost is quadratic in this.
MAX_VIEWS = 16
# Exponents of the values and of the row norms: Euclidean, cosine and Hellinger distances.
_INPUT_EXPONENTS = ((1.0, 1.0), (1.0, 0.0), (0.5, 0.0))
# Multiples of the mean squared distance between rows.
_WIDTHS = (2.0, 1.0, 1 / 3)
_PENALTIES = tuple(10.0 ** np.arange(-1.5, 1.6, 0.5))
# The fraction of the penalty that `memorise` leaves on the diagonal, since equal rows may have
# different targets.
_RIDGE_FRACTION = 0.01
_PANEL_WIDTH = 512


class Kernel(Tree):
    power: Float[Array, ""]
    length_power: Float[Array, ""]
    width: Float[Array, ""]

    def normalize_inputs(self, rows: Float[Array, "m d"]) -> Features:
        """Returns `rows` transformed so that their mean squared distance is 2."""
        centred = Features(rows).then(layers.Power(self.power)).centred()
        return centred.then(layers.LengthPower(self.length_power)).centred().unit_scale()

    def build_features(self, anchors: Float[Array, "m d"], spike: Float[Array, ""]) -> Features:
        inputs = self.normalize_inputs(anchors)
        return inputs.then(layers.SpikedRbf(inputs.values, 2 * self.width, spike))


class KernelHyperparameters(Tree):
    kernel: Kernel
    penalty: Float[Array, ""]

    def get_diagnostics(self, view: str) -> dict[str, Array]:
        values = {**vars(self.kernel), "penalty": self.penalty}
        return {f"{view}_{name}": value for name, value in values.items()}


class KernelCandidates(Tree):
    """The eigendecomposition of each candidate kernel on a sample, reusable for any targets."""

    kernels: Kernel
    values: Float[Array, "candidates s"]
    vectors: Float[Array, "candidates s s"]
    row_mask: Float[Array, " s"]

    @ops.precise
    def select_hyperparameters(self, targets: Float[Array, "s t"]) -> KernelHyperparameters:
        """Returns the kernel and penalty with minimum leave-one-out error on `targets`."""
        penalties = jnp.asarray(_PENALTIES, targets.dtype)
        targets = self.row_mask[:, None] * (targets - compute_masked_mean(targets, self.row_mask))

        def compute_errors(spectrum: tuple[Array, Array]) -> Array:
            values, vectors = spectrum
            gains = 1 / (values + penalties[:, None])
            weights = vectors @ (gains[..., None] * (vectors.T @ targets))
            return jnp.sum((weights / (gains @ vectors.T**2)[..., None]) ** 2, axis=(1, 2))

        errors = jax.lax.map(compute_errors, (self.values, self.vectors))
        kernel, penalty = jnp.unravel_index(jnp.argmin(errors), errors.shape)
        return KernelHyperparameters(
            jax.tree.map(lambda leaf: leaf[kernel], self.kernels), penalties[penalty]
        )


@ops.precise
def build_kernel_candidates(
    rows: Float[Array, "s d"], row_mask: Float[Array, " s"]
) -> KernelCandidates:
    """Returns the eigendecomposition of each candidate kernel on `rows`."""
    # Selection is discrete, and the derivative of `eigh` is infinite at repeated eigenvalues.
    rows = fill_missing_rows(jax.lax.stop_gradient(rows), row_mask)
    grid = [(*pair, width) for pair, width in itertools.product(_INPUT_EXPONENTS, _WIDTHS)]
    kernels = Kernel(*jnp.asarray(grid, rows.dtype).T)

    def decompose_gram(kernel: Kernel) -> tuple[Array, Array]:
        gram = kernel.build_features(rows, jnp.zeros(())).values
        return jnp.linalg.eigh(row_mask[:, None] * gram * row_mask)

    values, vectors = jax.lax.map(decompose_gram, kernels)
    return KernelCandidates(kernels, values, vectors, row_mask)


class Regression(Tree):
    """A fitted predictor, and its leave-one-out predictions for some training rows."""

    predictor: layers.Hasher
    leave_one_out: Float[Array, "m t"]


@ops.precise
def fit_kernel_ridge(
    hyperparameters: KernelHyperparameters,
    rows: Float[Array, "n d"],
    targets: Float[Array, "n t"],
    row_mask: Float[Array, " n"],
    anchors: Int[Array, " m"],
    memorise: bool,
    present: Shaped[Array, " n"],
) -> Regression:
    """Regresses `targets` on `rows`, with leave-one-out predictions for the `anchors`.

    The solution is exact if every row is an anchor. Then `memorise` moves the penalty from the
    diagonal of the system into the kernel, as a narrow second Gaussian. The weights and the
    predictions for new rows are unchanged, and a training row's target is interpolated.
    `present` is zero for the rows that have no features.
    """
    if len(anchors) < len(rows):
        return fit_nystrom_ridge(
            hyperparameters, rows, targets, row_mask, anchors, present, score_anchors=True
        )
    spike = hyperparameters.penalty * (1 - _RIDGE_FRACTION) * memorise
    features = hyperparameters.kernel.build_features(fill_missing_rows(rows, present), spike)
    mean = compute_masked_mean(targets, row_mask)
    factor = ops.ridge_factor(
        row_mask[:, None] * features.values * row_mask, hyperparameters.penalty - spike
    )
    weights = ops.ridge_solve(factor, row_mask[:, None] * (targets - mean))
    leave_one_out = targets - weights / jnp.sum(_invert_factor(factor) ** 2, axis=0)[:, None]
    return Regression(features.hasher(weights, mean), leave_one_out)


@ops.precise
def fit_nystrom_ridge(
    hyperparameters: KernelHyperparameters,
    rows: Float[Array, "n d"],
    targets: Float[Array, "n t"],
    row_mask: Float[Array, " n"],
    anchors: Int[Array, " m"],
    present: Shaped[Array, " n"],
    score_anchors: bool = False,
) -> Regression:
    """Regresses `targets` on all `rows`, within the span of the `anchors`' kernel functions.

    Leave-one-out predictions are returned for all rows, with the basis fixed. With `score_anchors`
    they are for the anchors, and each also omits its own kernel function, which a new item would
    not have. `present` is zero for the rows that have no features.
    """
    anchor_rows = fill_missing_rows(rows[anchors], present[anchors])
    gram = hyperparameters.kernel.build_features(anchor_rows, jnp.zeros(()))
    # The kernel's large constant component would make the normal equations ill-conditioned.
    features, mean = gram.centred(), compute_masked_mean(targets, row_mask)

    def build_normal_equations(block: Array, block_targets: Array, block_mask: Array) -> tuple:
        values = block_mask[:, None] * layers.apply_layers(features.steps, block)
        panels = [
            values[:, start : start + _PANEL_WIDTH].T @ values[:, start:] for start in panel_starts
        ]
        return panels, values.T @ (block_targets - mean)

    # The system is symmetric, so only the panels on and above its diagonal are summed.
    panel_starts = range(0, len(anchors), _PANEL_WIDTH)
    panels, right = ops.sum_over_blocks(build_normal_equations, rows, targets, row_mask)
    upper = jnp.vstack(
        [
            jnp.pad(panel, ((0, 0), (start, 0)))
            for start, panel in zip(panel_starts, panels, strict=True)
        ]
    )
    system = jnp.triu(upper) + jnp.triu(upper, 1).T
    factor = ops.ridge_factor(system + hyperparameters.penalty * gram.values, 0)
    head = layers.Affine(ops.ridge_solve(factor, right), mean)
    scored = anchors if score_anchors else slice(None)
    values = layers.apply_layers(features.steps, rows[scored])
    inverse_factor = _invert_factor(factor)
    # A matmul keeps the rows sharded, whereas a triangular solve would all-gather them.
    whitened = row_mask[scored, None] * (values @ inverse_factor.T)
    gains = 1 / jnp.maximum(1 - jnp.sum(whitened**2, axis=1, keepdims=True), 1e-3)
    residuals = gains * (targets[scored] - head(values))
    if score_anchors:
        # After the rank-one downdate that removes row j, a second update sets weight j to zero.
        influence = jnp.sum(whitened * inverse_factor.T, axis=1, keepdims=True)
        inverse_diagonal = jnp.sum(inverse_factor**2, axis=0)[:, None] + gains * influence**2
        residuals += gains * influence * (head.weights - influence * residuals) / inverse_diagonal
    return Regression((*features.steps, head), targets[scored] - residuals)


def get_presence_masks(data: TrainingSet) -> dict[str, Float[Array, " n"]]:
    """Returns, for each view of `data`, 1 for the rows that have the view and 0 for the others."""
    present = data.present or dict.fromkeys(data.views, jnp.ones(data.rows))
    return {view: present[view].astype(rows.dtype) for view, rows in data.views.items()}


def fill_missing_rows(
    rows: Float[Array, "m d"], present: Shaped[Array, " m"]
) -> Float[Array, "m d"]:
    """Replaces the `rows` where `present` is zero by copies of others, to keep moments unbiased."""
    indices = jnp.arange(len(rows))
    present_first = jnp.argsort(present == 0, stable=True)
    sources = present_first[jnp.cumsum(present == 0) % jnp.maximum(jnp.count_nonzero(present), 1)]
    return rows[jnp.where(present, indices, sources)]


def compute_masked_mean(
    targets: Float[Array, "n t"], row_mask: Float[Array, " n"]
) -> Float[Array, " t"]:
    """Returns the mean of `targets` over the rows where `row_mask` is 1."""
    return row_mask @ targets / jnp.maximum(row_mask.sum(), 1)


def _invert_factor(factor: Float[Array, "m m"]) -> Float[Array, "m m"]:
    return solve_triangular(factor, jnp.eye(len(factor)), lower=True)
