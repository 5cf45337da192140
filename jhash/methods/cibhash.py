"""Unsupervised hashing with a contrastive information bottleneck."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
    compute_code_cosines,
)


class CIBHash(DeepMethod):
    """A contrastive loss between the codes of two augmentations of each item.

    Qiu, Su, Ou, Yu and Chen, IJCAI 2021. With p = sigmoid(u), straight-through codes
    z = sign(p - 1/2), and i+ the other augmentation of item i,

        loss = mean_i [logsumexp_{j != i} cos(z_i, z_j) / temperature - cos(z_i, z_i+) / temperature
            + bottleneck KL(p_i || stop_gradient(p_i+))]

    Departures: features are augmented by `input_dropout`, and images by `crop` and `flip` without
    colour changes.
    """

    temperature: float = 0.3
    bottleneck: float = 1e-3
    input_dropout: float | None = 0.5
    dropout: float | None = None
    crop: float | None = 0.15

    labels = "unused"
    augmentation_count = 2

    def compute_loss(self, outputs: Outputs, targets: None, batch: Minibatch) -> Float[Array, ""]:
        (values,) = outputs.values()
        probabilities, item_count = jax.nn.sigmoid(values), len(values) // 2
        codes = ops.sign(values) + (probabilities - jax.lax.stop_gradient(probabilities))
        logits = compute_code_cosines(codes, codes) / self.temperature
        is_self = jnp.eye(len(values), dtype=bool)
        positives = jnp.sum(logits * jnp.roll(is_self, item_count, axis=1), axis=1)
        contrast = jax.nn.logsumexp(jnp.where(is_self, -jnp.inf, logits), axis=1) - positives
        others = jax.lax.stop_gradient(jnp.roll(values, item_count, axis=0))
        # The divergence between Bernoulli distributions, in terms of their logits.
        divergences = (
            probabilities * (values - others) + jax.nn.softplus(others) - jax.nn.softplus(values)
        )
        return jnp.mean(contrast + self.bottleneck * divergences.sum(1))
