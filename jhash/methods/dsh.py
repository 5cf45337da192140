"""Deep supervised hashing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
    compute_masked_mean,
)


class DSH(DeepMethod):
    """A contrastive loss on the squared distances D between the outputs of a batch.

    Liu, Wang, Shan and Chen, CVPR 2016. Over pairs of different items,

        loss = mean (S D + (1 - S) max(margin bits - D, 0)) / 2 + quantization mean ||u| - 1|
    """

    margin: float = 2.0
    quantization: float = 1.0
    learning_rate: float = 3e-3
    epochs: int = 24

    labels = "needed"

    def compute_loss(self, outputs: Outputs, targets: None, batch: Minibatch) -> Float[Array, ""]:
        (values,) = outputs.values()
        squared_norms = jnp.sum(values**2, axis=1)
        distances = squared_norms[:, None] + squared_norms - 2 * values @ values.T
        hinges = jax.nn.relu(self.margin * self.bits - distances)
        is_pair = (batch.is_similar | batch.is_dissimilar) & ~jnp.eye(len(values), dtype=bool)
        contrast = compute_masked_mean(jnp.where(batch.is_similar, distances, hinges), is_pair) / 2
        return contrast + self.quantization * jnp.mean(jnp.abs(jnp.abs(values) - 1))
