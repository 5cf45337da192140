"""Deep triplet-supervised hashing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
    compute_masked_mean,
    compute_quantization_loss,
)


class DTSH(DeepMethod):
    """The likelihood that an anchor q is nearer to a similar item p than to a dissimilar item n.

    Wang, Shi and Kitani, ACCV 2016. Over triplets with p different from q,

        loss = mean softplus(margin bits - (u_q . u_p - u_q . u_n) / 2)
            + quantization mean (u - sign(u))^2

    Departure: triplets come from the batch and not from a memory bank. Each anchor has at most
    `positives` positives, so that a batch costs m^2 and not m^3.
    """

    margin: float = 0.5
    quantization: float = 1.0
    positives: int = 8
    learning_rate: float = 3e-3

    labels = "needed"

    def compute_loss(self, outputs: Outputs, targets: None, batch: Minibatch) -> Float[Array, ""]:
        (values,) = outputs.values()
        products = values @ values.T / 2
        is_positive = batch.is_similar & ~jnp.eye(len(values), dtype=bool)
        # The batch is shuffled, so an anchor's first positives are a random sample of them.
        ranks = jnp.arange(1, min(self.positives, len(values)) + 1)[:, None]
        is_selected = is_positive[:, None] & (is_positive.cumsum(1)[:, None] == ranks)
        positive_products = jnp.sum(is_selected * products[:, None], axis=2, keepdims=True)
        losses = jax.nn.softplus(self.margin * self.bits - positive_products + products[:, None])
        is_triplet = is_selected.any(2, keepdims=True) & batch.is_dissimilar[:, None]
        likelihood = compute_masked_mean(losses, is_triplet)
        return likelihood + self.quantization * compute_quantization_loss(values)
