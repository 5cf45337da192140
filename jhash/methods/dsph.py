"""Deep semantic-aware proxy hashing."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
    compute_code_cosines,
    compute_masked_mean,
)
from jhash.training.method import TrainingSet


class DSPH(DeepMethod):
    """Pulls both views' outputs to a learned proxy p_k of each of the item's classes.

    Huo, Qin, Dai, Wang, Zhang, Huang and Wang, TCSVT 2024. With h = tanh(u) and
    hinge(a, b) = max(cos(a, b) - z, 0),

        loss = sum_views [mean_{y_ik = 1} (1 - cos(h_i, p_k)) + mean_{y_ik = 0} hinge(h_i, p_k)]
            + pair_weight sum_{image-image, text-text, image-text} mean hinge(h_i, h_j)

    The last mean is over dissimilar items that each have two labels or more.

    Departures: the networks are `DeepMethod`'s where the authors fine-tune CLIP, the proxies share
    the networks' optimiser, and z comes from `compute_threshold` and not from a table.
    """

    pair_weight: float = 0.8
    learning_rate: float = 5e-3
    epochs: int = 40
    input_dropout: float | None = None

    views = 2
    labels = "needed"

    def build_loss_params(
        self, key: Array, data: TrainingSet, hidden_widths: dict[str, int]
    ) -> Float[Array, "c bits"]:
        return jax.random.normal(key, (data.class_count, self.bits)) / self.bits**0.5

    def compute_loss(self, outputs: Outputs, targets: None, batch: Minibatch) -> Float[Array, ""]:
        labels, proxies = batch.get_labels() > 0, batch.loss_params
        threshold = compute_threshold(len(proxies), self.bits)
        image, text = map(jnp.tanh, outputs.values())
        is_negative, loss = ~labels & batch.is_labelled[:, None], jnp.zeros(())
        for codes in (image, text):
            cosines = compute_code_cosines(codes, ops.unit_length(proxies))
            loss += compute_masked_mean(1 - cosines, labels)
            loss += compute_masked_mean(jax.nn.relu(cosines - threshold), is_negative)
        is_multi_label = labels.sum(1) > 1
        is_pair = batch.is_dissimilar & is_multi_label[:, None] & is_multi_label
        for first, second in (image, image), (text, text), (image, text):
            hinges = jax.nn.relu(compute_code_cosines(first, second) - threshold)
            loss += self.pair_weight * compute_masked_mean(hinges, is_pair)
        return loss


def compute_threshold(class_count: int, bits: int) -> float:
    """Returns `1 - 2 d / bits`, the cosine of words at the minimum distance d of a linear code.

    d is the largest even distance that the Griesmer bound allows for `class_count` words.
    """
    dimension = max(class_count - 1, 1).bit_length()
    distances = [
        distance
        for distance in range(2, bits + 1, 2)
        if sum(math.ceil(distance / 2**level) for level in range(dimension)) <= bits
    ]
    return 1 - 2 * max(distances, default=1) / bits
