"""Deep cross-modal hashing."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
    compute_masked_mean,
    compute_pair_likelihood_loss,
)
from jhash.training.method import TrainingSet


class DCMH(DeepMethod):
    """The likelihood of the similarity of image outputs F and text outputs G, with shared codes B.

    Jiang and Li, CVPR 2017. After each epoch B = sign(F + G). The paper's objective over n^2:

        loss = mean_ij nll(f_i . g_j / 2, S_ij) + quantization (mse(B, F) + mse(B, G))
            + balance (|mean_i f_i|^2 + |mean_i g_i|^2)

    The paper's gamma is `quantization n / bits`; its value of 1 vanishes as n grows.

    Departures: each term is estimated without bias from the batch, where the authors keep memory
    banks, and both networks are updated at once.
    """

    quantization: float = 2.0
    balance: float = 1.0
    learning_rate: float = 5e-3
    epochs: int = 40
    input_dropout: float | None = None

    views = 2
    labels = "needed"

    def build_targets(self, key: Array, data: TrainingSet) -> Float[Array, "n bits"]:
        return jnp.zeros((data.rows, self.bits))

    def update_targets(self, targets: Array, outputs: Outputs) -> Float[Array, "n bits"]:
        image, text = outputs.values()
        return ops.sign(image + text)

    def compute_loss(self, outputs: Outputs, targets: Array, batch: Minibatch) -> Float[Array, ""]:
        image, text = outputs.values()
        losses = compute_pair_likelihood_loss(image @ text.T / 2, batch.is_similar)
        loss = compute_masked_mean(losses, batch.is_similar | batch.is_dissimilar)
        for values in (image, text):
            loss += self.quantization * jnp.mean((targets[batch.indices] - values) ** 2)
            loss += self.balance * _estimate_squared_mean(values, len(targets))
        return loss


def _estimate_squared_mean(values: Float[Array, "m bits"], row_count: int) -> Float[Array, ""]:
    """Returns an unbiased estimate of the squared norm of the mean of all `row_count` rows."""
    size, sum_of_squares = len(values), jnp.sum(values**2)
    mean_product = (jnp.sum(values.sum(0) ** 2) - sum_of_squares) / max(size * (size - 1), 1)
    return (mean_product * (row_count - 1) + sum_of_squares / size) / row_count
