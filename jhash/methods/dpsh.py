"""Deep pairwise-supervised hashing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jhash.runtime.pytree import Tree
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
    compute_masked_mean,
    compute_pair_likelihood_loss,
    compute_quantization_loss,
)
from jhash.training.method import TrainingSet


class MemoryBank(Tree):
    """A ring buffer of recent outputs and their labels. An unwritten row has no label."""

    outputs: Float[Array, "size bits"]
    labels: Float[Array, "size c"]
    next_row: Int[Array, ""]


class DPSH(DeepMethod):
    """Maximises the likelihood of pairwise similarity labels, given the outputs' inner products.

    Li, Wang and Kang, IJCAI 2016. With i in the batch, and j in a memory bank that the gradient
    holds constant,

        loss = mean nll(u_i . u_j / 2, S_ij) + quantization mean (u - sign(u))^2

    Departure: the bank holds the latest `memory_rows` outputs and not those of all rows, so that
    an epoch's time is linear in the rows.
    """

    quantization: float = 0.5
    memory_rows: int = 2048
    learning_rate: float = 3e-3
    epochs: int = 24

    labels = "needed"

    def build_targets(self, key: Array, data: TrainingSet) -> MemoryBank:
        size = min(max(self.memory_rows, self.batch), data.rows)
        outputs, labels = jnp.zeros((size, self.bits)), jnp.zeros((size, data.class_count))
        return MemoryBank(outputs, labels, jnp.zeros((), int))

    def record_batch(self, targets: MemoryBank, outputs: Outputs, batch: Minibatch) -> MemoryBank:
        (values,) = outputs.values()
        rows = (targets.next_row + jnp.arange(len(values))) % len(targets.outputs)
        return MemoryBank(
            targets.outputs.at[rows].set(jax.lax.stop_gradient(values)),
            targets.labels.at[rows].set(batch.get_labels()),
            rows[-1] + 1,
        )

    def compute_loss(
        self, outputs: Outputs, targets: MemoryBank, batch: Minibatch
    ) -> Float[Array, ""]:
        (values,) = outputs.values()
        bank = self.record_batch(targets, outputs, batch)
        is_similar = batch.get_labels() @ bank.labels.T > 0
        losses = compute_pair_likelihood_loss(values @ bank.outputs.T / 2, is_similar)
        is_known = batch.is_labelled[:, None] & (bank.labels.max(1) > 0)
        likelihood = compute_masked_mean(losses, is_known)
        return likelihood + self.quantization * compute_quantization_loss(values)
