"""HashNet: deep hashing by continuation."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
    compute_masked_mean,
    compute_pair_likelihood_loss,
)


class HashNet(DeepMethod):
    """A class-balanced pairwise likelihood, on outputs through a tanh that sharpens with time.

    Cao, Long, Wang and Yu, ICCV 2017. With h = tanh(beta u) and t_ij = scale h_i . h_j / bits,

        loss = mean over similar pairs of nll(t, 1) + mean over dissimilar pairs of nll(t, 0)

    Departures: each kind of pair has total weight 1, an item is its own similar pair, and
    beta = sqrt(1 + epoch // continuation_epochs) counts epochs where the authors count updates.
    """

    scale: float = 10.0
    continuation_epochs: int = 3

    labels = "needed"

    def compute_loss(self, outputs: Outputs, targets: None, batch: Minibatch) -> Float[Array, ""]:
        (values,) = outputs.values()
        codes = jnp.tanh(jnp.sqrt(1 + batch.epoch // self.continuation_epochs) * values)
        logits = self.scale / self.bits * (codes @ codes.T)
        losses = compute_pair_likelihood_loss(logits, batch.is_similar)
        similar_loss = compute_masked_mean(losses, batch.is_similar)
        return similar_loss + compute_masked_mean(losses, batch.is_dissimilar)
