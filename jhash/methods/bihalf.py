"""Bi-half: unsupervised hashing by maximising bit entropy."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
)


class BiHalf(DeepMethod):
    """Codes with exactly balanced bits in each batch, whose cosines reproduce the features'.

    Li and van Gemert, AAAI 2021. With b = `assign_balanced_signs(u)`, and item i paired with item
    j = i + m / 2,

        loss = mean (cos(b_i, b_j) - cos(x_i, x_j))^2 + (quantization / 2) mean (u - b)^2

    Departure: the features x are centred, which suits signed features too.
    """

    quantization: float = 6.0
    input_dropout: float | None = None
    dropout: float | None = None

    labels = "unused"
    uses_features = True

    def compute_loss(self, outputs: Outputs, targets: None, batch: Minibatch) -> Float[Array, ""]:
        ((view, values),) = outputs.items()
        signs, half = assign_balanced_signs(values), len(values) // 2
        codes = signs + (values - jax.lax.stop_gradient(values))
        code_cosines, feature_cosines = (
            jnp.sum(rows[:half] * rows[half : 2 * half], axis=1)
            for rows in (ops.unit_length(codes), ops.unit_length(batch.features[view]))
        )
        penalty = jnp.mean((values - signs) ** 2) / 2
        return jnp.mean((code_cosines - feature_cosines) ** 2) + self.quantization * penalty


def assign_balanced_signs(values: Float[Array, "m bits"]) -> Float[Array, "m bits"]:
    """Returns +1 for the `m // 2` largest values of each bit, and -1 for the others."""
    values = jax.lax.stop_gradient(values)
    # Counting is faster than sorting at these sizes. Of tied values, the earlier is larger.
    is_earlier = jnp.tri(len(values), k=-1, dtype=bool)[:, :, None]
    is_larger = jnp.where(is_earlier, values >= values[:, None], values > values[:, None])
    return jnp.where(is_larger.sum(1) < len(values) // 2, 1.0, -1.0)
