"""The layers of hash functions. Their names and fields are the stored format."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from jhash import ops
from jhash.errors import InputError
from jhash.ops import scale_codes, sign_search
from jhash.runtime.conversion import convert_to_float, convert_to_integer
from jhash.runtime.pytree import Tree

_MAX_IMAGE_BATCH_VALUES = 2**20


class Layer(Tree):
    """A function of each row independently, so that a code never depends on its batch."""

    def __call__(self, rows: Array) -> Float[Array, "n out"]:
        raise NotImplementedError


class Centre(Layer):
    mean: Float[Array, " d"]

    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n d"]:
        return rows - self.mean


class Scale(Layer):
    factor: Float[Array, "*#d"]

    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n d"]:
        return rows * self.factor


class UnitLength(Layer):
    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n d"]:
        return ops.unit_length(rows)


class Root(Layer):
    """The signed square root, which turns distances between histograms into Hellinger's."""

    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n d"]:
        return rows * jax.lax.rsqrt(jnp.where(rows == 0, 1, jnp.abs(rows)))


class Rbf(Layer):
    anchors: Float[Array, "m d"]
    width: Float[Array, ""]

    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n m"]:
        return ops.rbf_features(rows, self.anchors, self.width)


class NearestAnchors(Layer):
    """Gaussian weights that sum to 1 over a row's nearest anchors, and are 0 for the others."""

    anchors: Float[Array, "m d"]
    width: Float[Array, ""]

    count: ClassVar[int] = 5

    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n m"]:
        logits = -ops.squared_distances(rows, self.anchors) / self.width
        nearest, columns = jax.lax.top_k(logits, min(self.count, len(self.anchors)))
        row_indices = jnp.arange(len(rows))[:, None]
        return jnp.zeros_like(logits).at[row_indices, columns].set(jax.nn.softmax(nearest))


class SparseCode(Layer):
    """A row's lasso coefficients over a dictionary; see `ops.lasso`."""

    dictionary: Float[Array, "atoms d"]
    share: Float[Array, ""]

    iterations: ClassVar[int] = 50

    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n atoms"]:
        zeros = jnp.zeros((len(rows), len(self.dictionary)), jnp.result_type(rows, self.dictionary))
        return ops.lasso(rows, self.dictionary, self.share, zeros, self.iterations)


class Power(Layer):
    """Raises each value's magnitude to a power and keeps its sign."""

    exponent: Float[Array, ""]

    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n d"]:
        return rows * jnp.where(rows == 0, 1, jnp.abs(rows)) ** (self.exponent - 1)


class LengthPower(Layer):
    """Raises each row's norm to a power and keeps its direction."""

    exponent: Float[Array, ""]

    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n d"]:
        squared = jnp.sum(rows * rows, axis=1, keepdims=True)
        return rows * jnp.where(squared > 0, squared, 1) ** ((self.exponent - 1) / 2)


class SpikedRbf(Layer):
    """`Rbf` plus a Gaussian of height `spike`, so narrow that it is 0 except at an anchor.

    The rows must have a norm near 1.
    """

    anchors: Float[Array, "m d"]
    width: Float[Array, ""]
    spike: Float[Array, ""]

    spike_width: ClassVar[float] = 1e-3

    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n m"]:
        logits = -ops.squared_distances(rows, self.anchors)
        return jnp.exp(logits / self.width) + self.spike * jnp.exp(logits / self.spike_width)


class Familiarity(Layer):
    """Appends the column `max_k (row . centres[k] - offsets[k])`, a seen-class score."""

    centres: Float[Array, "c d"]
    offsets: Float[Array, " c"]

    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n d+1"]:
        return jnp.column_stack([rows, jnp.max(rows @ self.centres.T - self.offsets, axis=1)])


class NeighbourMean(Layer):
    """Returns `rows[:, p:]` plus the weighted mean of `values` over the nearest anchors.

    The first p columns of a row are its query among the `anchors`. `neighbour_count`, at most
    `max_neighbours`, is the number of anchors with a positive weight; see
    `ops.compute_neighbour_weights`.
    """

    anchors: Float[Array, "m p"]
    values: Float[Array, "m out"]
    neighbour_count: Float[Array, ""]

    max_neighbours: ClassVar[int] = 48

    def __call__(self, rows: Float[Array, "n p+out"]) -> Float[Array, "n out"]:
        queries, residual = jnp.split(rows, [self.anchors.shape[1]], axis=1)
        count = min(self.max_neighbours + 1, len(self.anchors))
        distances, indices = ops.nearest_rows(ops.unit_length(queries), self.anchors, count)
        weights = ops.compute_neighbour_weights(distances, self.neighbour_count)
        return residual + jnp.einsum("nk,nko->no", weights, self.values[indices])


class Flatten(Layer):
    def __call__(self, rows: Array) -> Float[Array, "n d"]:
        return rows.reshape(len(rows), math.prod(rows.shape[1:])).astype(float)


class Relu(Layer):
    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n d"]:
        return jax.nn.relu(rows)


class Affine(Layer):
    weights: Float[Array, "d out"]
    bias: Float[Array, " out"]

    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n out"]:
        return rows @ self.weights + self.bias

    @classmethod
    def linear(cls, weights: Float[Array, "d out"]) -> "Affine":
        return cls(weights, jnp.zeros(weights.shape[1]))


class SplitVectors(Layer):
    """Gives a row's direction minus the mean direction, and then the log of its clipped norm."""

    mean_direction: Float[Array, " d"]
    norm_range: Float[Array, " 2"]

    def __call__(self, rows: Float[Array, "n d"]) -> Float[Array, "n d+1"]:
        squared_norms = jnp.clip(jnp.sum(rows**2, axis=1), *self.norm_range**2)
        directions, mean = ops.unit_length(rows), self.mean_direction
        offsets = directions - mean
        # A direction's norm has a rounding error, which would swamp the small offsets of rows far
        # from the origin. The error is measured on the offsets, and removed.
        excess = jnp.sum(offsets * (offsets + 2 * mean), axis=1) - (1 - jnp.sum(mean**2))
        offsets -= excess[:, None] / 2 * directions
        return jnp.column_stack([offsets, jnp.log(squared_norms) / 2])


class AnnealedSigns(Layer):
    """The encoder of `methods.additive`: values for the codewords' signs, then the scale's bits.

    A row holds p components of a direction's offset, the weighted log norm, and the offset's
    product with the mean direction. The scale makes the decoded offset's product with the expected
    query, `mean_components + query_slopes * components`, equal to the true product.
    """

    codebook: Float[Array, "codewords p+1"]
    gram: Float[Array, "codewords codewords"]
    schedule: Float[Array, "sweeps 3 codewords"]
    gains: Float[Array, " p"]
    mean_components: Float[Array, " p"]
    query_slopes: Float[Array, " p"]
    squared_mean_norm: Float[Array, ""]
    scale_levels: Float[Array, "levels 2"]
    scale_prior: Float[Array, " 2"]

    def __call__(self, rows: Float[Array, "n p+2"]) -> Float[Array, "n bits"]:
        def encode_tile(tile: Array) -> Array:
            fields, terms = self.search_tile(tile)
            indices = scale_codes.select_levels(terms, self.scale_levels, self.scale_prior)
            scale_signs = scale_codes.convert_indices_to_signs(indices, len(self.scale_levels))
            return jnp.hstack([fields, scale_signs])

        return sign_search.map_tiles(encode_tile, rows)

    def search_tile(self, rows: Float[Array, "n p+2"]) -> tuple[Array, scale_codes.ScaleTerms]:
        """Returns the values for the codewords' signs, and the products that decide the scale."""
        components, mean_products = rows[:, :-2], rows[:, -1]
        targets = jnp.column_stack([ops.unit_length(components), rows[:, -2]])
        fields = sign_search.search_signs(self.codebook @ targets.T, self.gram, self.schedule).T
        decoded = ops.sign(fields) @ self.codebook[:, :-1] * self.gains
        queries = self.query_slopes * components
        return fields, scale_codes.ScaleTerms(
            jnp.sum(queries * components, axis=1) + mean_products,
            jnp.sum((queries + self.mean_components) * decoded, axis=1),
            jnp.sum(queries * self.mean_components, axis=1) + self.squared_mean_norm,
            jnp.sum(components * decoded, axis=1),
            jnp.sum(decoded**2, axis=1),
        )


class AdditiveDecoder(Layer):
    """Decodes the signs of `AnnealedSigns` as `norm * ((1 + f) * mean + s * signs @ codebook)`.

    The last bits select `(s, f)` from `scale_levels`. Each s gives unbiased products with nearby
    queries; `shrinkage` multiplies it here, to minimise the vector's squared error instead.

    The last two fields are for the search. `query_whitening` maps a query's products with the
    codewords to values whose signs predict its neighbours' signs. `effective_rank` is the
    participation ratio of the codebook's spectrum.
    """

    mean_direction: Float[Array, " d"]
    codebook: Float[Array, "codewords d"]
    scale_levels: Float[Array, "levels 2"]
    log_norm_weights: Float[Array, " codewords"]
    mean_log_norm: Float[Array, ""]
    shrinkage: Float[Array, ""]
    query_whitening: Float[Array, "codewords codewords"]
    effective_rank: Float[Array, ""]

    def __call__(self, rows: Float[Array, "n bits"]) -> Float[Array, "n d"]:
        signs, scale_signs = jnp.split(rows, [len(self.codebook)], axis=1)
        levels = jnp.asarray(self.scale_levels)[scale_codes.convert_signs_to_indices(scale_signs)]
        offsets = self.shrinkage * levels[:, :1] * (signs @ self.codebook)
        norms = jnp.exp(signs @ self.log_norm_weights + self.mean_log_norm)
        return norms[:, None] * ((1 + levels[:, 1:]) * self.mean_direction + offsets)


class ResNet(Layer):
    """The pooled features of RGB or greyscale images with values from 0 to 255."""

    weights: dict[str, Array]

    def __call__(self, rows: UInt8[Array, "n height width *channels"]) -> Float[Array, "n d"]:
        from jhash.networks.resnet import resnet_features

        pixels = jnp.broadcast_to(rows.reshape(*rows.shape[:3], -1), (*rows.shape[:3], 3))
        return resnet_features(self.weights, pixels)


class FlaxNetwork(Layer):
    """A flax.linen module in inference mode, with a linear head unless it has a field `bits`.

    Attributes:
        variables: The parameters, and other collections such as batch statistics.
        network: The module. Only its name and fields are saved, never its code.
        bits: The number of outputs.
        dtype: The dtype of the training inputs.
    """

    variables: dict[str, Any]
    network: Any = dataclasses.field(metadata={"static": True})
    bits: int
    dtype: str

    def __call__(self, rows: Array) -> Float[Array, "n bits"]:
        from jhash.networks.flax_modules import HashNetwork

        return HashNetwork(self.network, self.bits).apply(self.variables, rows).outputs


# One view's hash function: layers applied in order. The last gives a value for each bit.
Hasher = tuple[Layer, ...]


@ops.precise
def apply_layers(hasher: Hasher, rows: Array) -> Float[Array, "n out"]:
    """Applies the layers of `hasher` to `rows` in order, with full-precision products."""
    for layer in hasher:
        rows = layer(rows)
    return rows


def apply_layers_in_batches(hasher: Hasher, rows: Array) -> Float[Array, "n out"]:
    """Like `apply_layers`, but bounds the memory of the activations of large images."""
    batch_size = max(_MAX_IMAGE_BATCH_VALUES // math.prod(rows.shape[1:]), 1)
    if rows.ndim == 2 or len(rows) <= batch_size:
        return apply_layers(hasher, rows)
    # Padding to whole batches avoids a second copy of the network for the remainder.
    padded = jnp.pad(rows, [(0, -len(rows) % batch_size)] + [(0, 0)] * (rows.ndim - 1))
    batches = padded.reshape(-1, batch_size, *rows.shape[1:])
    outputs = jax.lax.map(lambda batch: apply_layers(hasher, batch), batches)
    return outputs.reshape(len(padded), -1)[: len(rows)]


def convert_rows(hasher: Hasher, rows: Any, keep_small: bool = False) -> Any:
    """Returns `rows` in the dtype that `hasher` takes; see `convert_to_float` for `keep_small`.

    A network gets the kind of dtype that it was trained on. Converting between kinds would turn
    token ids into floats, or confuse pixels from 0 to 1 with pixels from 0 to 255.
    """
    if not (hasher and isinstance(network := hasher[0], FlaxNetwork)):
        return convert_to_float(rows, keep_small)
    takes_integers = jnp.issubdtype(network.dtype, jnp.integer)
    if takes_integers and jnp.issubdtype(rows.dtype, jnp.integer):
        return convert_to_integer(rows, network.dtype)
    is_image = len(rows.shape) > 2
    if takes_integers and is_image and isinstance(rows, jax.core.Tracer):
        return rows  # Derivatives with respect to pixels need floats.
    if takes_integers or (is_image and rows.dtype == jnp.uint8):
        raise InputError(
            f"the inputs are {rows.dtype}, but the network was trained on {network.dtype}; pass "
            "the same dtype and scale as in training"
        )
    return convert_to_float(rows, keep_small)


# The layers that a saved model may hold.
LAYERS: dict[str, type[Layer]] = {
    "AdditiveDecoder": AdditiveDecoder,
    "Affine": Affine,
    "AnnealedSigns": AnnealedSigns,
    "Centre": Centre,
    "Familiarity": Familiarity,
    "Flatten": Flatten,
    "FlaxNetwork": FlaxNetwork,
    "LengthPower": LengthPower,
    "NearestAnchors": NearestAnchors,
    "NeighbourMean": NeighbourMean,
    "Power": Power,
    "Rbf": Rbf,
    "Relu": Relu,
    "ResNet": ResNet,
    "Root": Root,
    "Scale": Scale,
    "SparseCode": SparseCode,
    "SpikedRbf": SpikedRbf,
    "SplitVectors": SplitVectors,
    "UnitLength": UnitLength,
}
