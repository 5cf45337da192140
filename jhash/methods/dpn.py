"""Deep polarised network."""

import jax
from jaxtyping import Array, Float

from jhash.solvers.class_centres import ClassCentres, build_class_centres
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
)
from jhash.training.method import TrainingSet


class DPN(DeepMethod):
    """A hinge loss on each bit against the class's centre c, which bounds their Hamming distance.

    Fan, Ng, Ju, Zhang and Chan, IJCAI 2020.

        loss = mean over items of sum over bits of max(margin - c u, 0)

    Departures: the centres are those of `build_class_centres` and stay fixed, a multi-label item
    has their majority, and codes are binary and not ternary.
    """

    margin: float = 1.0

    labels = "needed"

    def build_targets(self, key: Array, data: TrainingSet) -> ClassCentres:
        return build_class_centres(key, data.class_count, self.bits)

    def compute_loss(
        self, outputs: Outputs, targets: ClassCentres, batch: Minibatch
    ) -> Float[Array, ""]:
        (values,) = outputs.values()
        hinges = jax.nn.relu(self.margin - targets.compute_item_centres(batch) * values)
        return batch.average_labelled(hinges.sum(1))
