"""Unsupervised contrastive cross-modal hashing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jhash import ops
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
)
from jhash.training.method import TrainingSet


class UCCH(DeepMethod):
    """A contrastive loss against binary keys from a memory bank M, and a cross-modal ranking loss.

    Hu, Zhu, Lin, Peng, Zhao and Peng, TPAMI 2023. With h = tanh(u) at norm 1, and C = H_1 H_2',

        loss = contrastive_weight L_c + (1 - contrastive_weight) L_r
        L_c = sum_views cross_entropy_j(h_i . sign(M_j) / (temperature sqrt(bits)), j = i)
        L_r = mean_i (logsumexp_j C_ij - C_ii + margin), plus the same for C'

    In L_r, C_ij is reduced by `shift` where it is below C_ii - margin. After each batch, M_i moves
    towards h_1i + h_2i. The first epoch uses the keys sign(h_1j + h_2j) of the batch.

    Departures: a batch shares its `negatives` keys, which never include an item's own; and the
    networks and the optimiser are `DeepMethod`'s.
    """

    contrastive_weight: float = 0.9
    temperature: float = 0.9
    margin: float = 0.2
    shift: float = 1.0
    memory_momentum: float = 0.4
    negatives: int = 4096
    learning_rate: float = 5e-3
    epochs: int = 40
    input_dropout: float | None = None

    views = 2
    labels = "unused"
    at_most_one = ("contrastive_weight", "memory_momentum")

    def build_targets(self, key: Array, data: TrainingSet) -> Float[Array, "n bits"]:
        return ops.unit_length(jax.random.normal(key, (data.rows, self.bits)))

    def record_batch(self, targets: Array, outputs: Outputs, batch: Minibatch) -> Array:
        image, text = map(_relax_codes, outputs.values())
        momentum = jnp.where(batch.epoch == 0, 0, self.memory_momentum)
        moved = momentum * targets[batch.indices] + (1 - momentum) * ops.unit_length(image + text)
        return targets.at[batch.indices].set(ops.unit_length(moved))

    def compute_loss(self, outputs: Outputs, targets: Array, batch: Minibatch) -> Float[Array, ""]:
        image, text = map(_relax_codes, outputs.values())

        def contrast_within_batch() -> Array:
            keys, is_other = ops.sign(image + text), ~jnp.eye(len(image), dtype=bool)
            return self.compute_contrastive_loss(jnp.stack([image, text]), keys, keys, is_other)

        def contrast_with_memory() -> Array:
            rows = ops.sample_rows(batch.key, len(targets), self.negatives)
            positives, negatives = ops.sign(targets[batch.indices]), ops.sign(targets[rows])
            is_other = batch.indices[:, None] != rows
            return self.compute_contrastive_loss(
                jnp.stack([image, text]), positives, negatives, is_other
            )

        contrast = jax.lax.cond(batch.epoch == 0, contrast_within_batch, contrast_with_memory)
        ranking = self.compute_ranking_loss(image @ text.T)
        return self.contrastive_weight * contrast + (1 - self.contrastive_weight) * ranking

    def compute_contrastive_loss(
        self,
        codes: Float[Array, "views m bits"],
        positives: Float[Array, "m bits"],
        negatives: Float[Array, "k bits"],
        is_other: Bool[Array, "m k"],
    ) -> Float[Array, ""]:
        """Returns L_c, given each item's key and the keys that `is_other` marks as negatives."""
        codes = codes / (self.temperature * self.bits**0.5)
        positive_logits = jnp.sum(codes * positives, axis=2, keepdims=True)
        logits = jnp.where(is_other, codes @ negatives.T, -jnp.inf)
        totals = jax.nn.logsumexp(jnp.concatenate([positive_logits, logits], axis=2), axis=2)
        return jnp.sum(jnp.mean(totals - positive_logits[..., 0], axis=1))

    def compute_ranking_loss(self, cosines: Float[Array, "m m"]) -> Float[Array, ""]:
        """Returns L_r of the image-text `cosines`."""
        both, matched = jnp.stack([cosines, cosines.T]), jnp.diag(cosines)
        shifted = both - self.shift * (both < matched[:, None] - self.margin)
        return jnp.sum(jnp.mean(jax.nn.logsumexp(shifted, axis=2) - matched + self.margin, axis=1))


def _relax_codes(values: Float[Array, "m bits"]) -> Float[Array, "m bits"]:
    """At one bit, scaling to norm 1 would leave no gradient."""
    return ops.unit_length(jnp.tanh(values)) if values.shape[1] > 1 else jnp.tanh(values)
