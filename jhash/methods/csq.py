"""Central similarity quantisation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash.solvers.class_centres import ClassCentres, build_class_centres
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
)
from jhash.training.method import TrainingSet


class CSQ(DeepMethod):
    """Pulls each item's outputs to its class's hash centre c by a binary cross-entropy.

    Yuan, Wang, Zhang, Tay, Jie, Liu and Feng, CVPR 2020.

        loss = mean softplus(-2 c u) + quantization mean (|tanh(u)| - 1)^2

    Departure: where the authors draw random centres, `build_class_centres` constructs them.
    """

    quantization: float = 1e-4

    labels = "needed"

    def build_targets(self, key: Array, data: TrainingSet) -> ClassCentres:
        return build_class_centres(key, data.class_count, self.bits)

    def compute_loss(
        self, outputs: Outputs, targets: ClassCentres, batch: Minibatch
    ) -> Float[Array, ""]:
        (values,) = outputs.values()
        cross_entropy = jax.nn.softplus(-2 * targets.compute_item_centres(batch) * values)
        penalty = jnp.mean((jnp.abs(jnp.tanh(values)) - 1) ** 2)
        return batch.average_labelled(cross_entropy) + self.quantization * penalty
