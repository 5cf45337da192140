"""Greedy Hash."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
    compute_cross_entropy,
)
from jhash.training.method import TrainingSet


class GreedyHash(DeepMethod):
    """A linear classifier on the signs of the outputs, trained with a straight-through gradient.

    Su, Zhang, Han and Tian, NeurIPS 2018.

        loss = cross_entropy(sign(u) W, y) + quantization mean ||u| - 1|^3

    Departure: the labels of a multi-label item share its target equally.
    """

    quantization: float = 1.0

    labels = "needed"

    def build_loss_params(
        self, key: Array, data: TrainingSet, hidden_widths: dict[str, int]
    ) -> Float[Array, "bits c"]:
        return jax.random.normal(key, (self.bits, data.class_count)) / self.bits**0.5

    def compute_loss(self, outputs: Outputs, targets: None, batch: Minibatch) -> Float[Array, ""]:
        (values,) = outputs.values()
        logits = ops.straight_through_sign(values) @ batch.loss_params
        penalty = jnp.mean(jnp.abs(jnp.abs(values) - 1) ** 3)
        return compute_cross_entropy(logits, batch) + self.quantization * penalty
