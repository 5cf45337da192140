"""OrthoHash: deep hashing with one cosine loss."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import layers
from jhash.runtime.pytree import Tree
from jhash.solvers.class_centres import build_class_centres
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
    compute_code_cosines,
    compute_cross_entropy,
)
from jhash.training.method import TrainingSet

_BATCH_NORM_EPSILON = 1e-5
_BATCH_NORM_MOMENTUM = 0.9


class Targets(Tree):
    centres: Float[Array, "c bits"]
    running_mean: Float[Array, " bits"]


class OrthoHash(DeepMethod):
    """A softmax over the cosines between batch-normalised outputs and the class centres c_k.

    Hoe, Ng, Zhang, Chan, Song and Xiang, NeurIPS 2021. The supplement has scale 1.

        loss = cross_entropy(scale sqrt(bits) (cos(batch_norm(u), c_k) - margin y_k), y / sum(y))

    Departures: the centres are those of `build_class_centres`, and the batch norm has no learned
    scale or offset. Only its running mean affects a sign, so the model stores only that.
    """

    scale: float = 0.7
    margin: float = 0.2

    labels = "needed"

    def build_targets(self, key: Array, data: TrainingSet) -> Targets:
        centres = build_class_centres(key, data.class_count, self.bits).centres
        return Targets(centres, jnp.zeros(self.bits))

    def compute_loss(
        self, outputs: Outputs, targets: Targets, batch: Minibatch
    ) -> Float[Array, ""]:
        (values,) = outputs.values()
        normalized = jax.nn.standardize(values, axis=0, epsilon=_BATCH_NORM_EPSILON)
        return self.compute_cosine_loss(normalized, targets.centres, batch)

    def compute_cosine_loss(
        self, normalized: Float[Array, "m bits"], centres: Float[Array, "c bits"], batch: Minibatch
    ) -> Float[Array, ""]:
        """Returns the loss of outputs that are already batch-normalised."""
        cosines = compute_code_cosines(normalized, centres) - self.margin * batch.get_labels()
        return compute_cross_entropy(self.scale * self.bits**0.5 * cosines, batch)

    def record_batch(self, targets: Targets, outputs: Outputs, batch: Minibatch) -> Targets:
        (values,) = outputs.values()
        change = (1 - _BATCH_NORM_MOMENTUM) * (values.mean(0) - targets.running_mean)
        return targets.replace(running_mean=targets.running_mean + change)

    def build_output_layers(self, targets: Targets, loss_params: None) -> layers.Hasher:
        return (layers.Centre(targets.running_mean),)
