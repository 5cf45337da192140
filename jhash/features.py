"""A builder of hash functions that transforms the training rows as it adds layers."""

import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from jhash import layers, ops
from jhash.runtime.pytree import Tree


class Features(Tree):
    """Transformed training rows, with the layers that apply the same transformation to new rows.

    For example, `Features(x).centred().rbf(key, 500).centred().hasher(weights)`.
    """

    values: Float[Array, "n d"]
    steps: layers.Hasher = ()

    def then(self, layer: layers.Layer) -> "Features":
        """Applies `layer` to the rows, and appends it to the steps."""
        return Features(layers.apply_layers((layer,), self.values), (*self.steps, layer))

    def centred(self) -> "Features":
        """Subtracts the mean row."""
        # Summing differences from one row keeps a large common offset out of the rounding.
        origin = self.values[0]
        return self.then(layers.Centre(origin + jnp.mean(self.values - origin, axis=0)))

    def unit_length(self) -> "Features":
        """Scales each row to norm 1."""
        return self.then(layers.UnitLength())

    def unit_scale(self) -> "Features":
        """Scales all rows by one factor, so that their mean squared norm is 1."""
        mean_square = jnp.sum(self.values**2) / len(self.values)
        return self.then(layers.Scale(jnp.where(mean_square > 0, mean_square, 1) ** -0.5))

    def root(self) -> "Features":
        """Takes the signed square root of each value."""
        return self.then(layers.Root())

    def rbf(self, key: Array, anchors: int, width: ScalarLike = 1.0) -> "Features":
        """Gaussian features over random anchors. `width` multiplies the mean squared distance."""
        anchor_rows, mean_distance = ops.rbf_anchors(key, self.values, anchors)
        return self.then(layers.Rbf(anchor_rows, mean_distance * width))

    def hasher(
        self, weights: Float[Array, "d bits"], bias: Float[Array, " bits"] | None = None
    ) -> layers.Hasher:
        """Returns the hash function: the steps, then `rows @ weights + bias`."""
        head = layers.Affine.linear(weights) if bias is None else layers.Affine(weights, bias)
        return (*self.steps, head)
