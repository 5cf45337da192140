"""Deep graph-neighbour coherence preserving network."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.deep_state import InitKeys
from jhash.training.losses import Minibatch, compute_code_cosines
from jhash.training.method import TrainingSet
from jhash.training.view_encoder import standardize_features

# Which view's codes are signs in each of a batch's three updates.
_IS_SIGNED = ((False, False), (False, True), (True, False))


class DGCPN(DeepMethod):
    """Encoders whose codes reproduce the similarity of items and of their neighbourhoods.

    Yu, Zhou, Zhan and Tao, AAAI 2021. C is the views' weighted mean similarity, and a row of N
    holds an item's k largest entries of C, scaled to sum to 1. The target is

        S = 2 ((1 - coherence) C + coherence scale k N N') - 1

    The loss pulls a true pair's cosine towards 1.5, and the image-image, image-text and text-text
    cosines of other pairs towards S and each other. A batch makes three updates: with both codes
    real, then each against the other's signs.

    It is quadratic, so it trains on `sample` rows. Departures: a view's similarity is (1 + cos) / 2
    of its centred rows, which suits signed features too; the views weigh the same; k is at most
    two fifths of the rows; the encoders share one optimiser; and training runs for `epochs`, where
    the authors stop on labelled validation data.
    """

    image_weight: float = 0.5
    coherence: float = 0.3
    scale: float = 2.0
    neighbours: int = 2000
    sample: int = 5000
    hidden: int = 1024
    optimizer: Literal["adamw", "sgd"] = "sgd"
    learning_rate: float = 5e-3
    schedule: Literal["cosine", "constant"] = "constant"
    weight_decay: float = 5e-4
    batch: int = 32
    epochs: int = 20
    dropout: float | None = None
    input_dropout: float | None = None

    views = 2
    labels = "unused"
    at_most_one = ("image_weight", "coherence")
    uses_features = True
    updates_per_batch = len(_IS_SIGNED)
    max_resident_cpu_bytes = math.inf

    @property
    def max_training_rows(self) -> int:
        return self.sample

    def split_init_key(self, key: Array, view_count: int) -> InitKeys:
        sample_key, order_key, *network_keys = jax.random.split(key, 2 + view_count)
        return InitKeys(order_key, network_keys, sample_key, key, key)

    def build_targets(self, key: Array, data: TrainingSet) -> Float[Array, "n n"]:
        """Returns sqrt(k) N."""
        features = (standardize_features(rows).values for rows in data.views.values())
        count = min(self.neighbours, max(2 * data.rows // 5, 1))
        others = self._compute_similarity(features) * (1 - jnp.eye(data.rows))
        nearest = others * (others >= jax.lax.top_k(others, count)[0][:, -1:])
        return count**0.5 * nearest / jnp.maximum(nearest.sum(1, keepdims=True), 1e-6)

    def compute_loss(self, outputs: Outputs, targets: Any, batch: Minibatch) -> Float[Array, ""]:
        neighbourhoods = targets[batch.indices]
        direct = self._compute_similarity(batch.features.values())
        shared = self.scale * (neighbourhoods @ neighbourhoods.T)
        target = 2 * ((1 - self.coherence) * direct + self.coherence * shared) - 1
        values, is_signed = (
            jnp.stack([*outputs.values()]),
            jnp.array(_IS_SIGNED)[batch.update_index],
        )
        image, text = jnp.where(is_signed[:, None, None], ops.sign(values), jnp.tanh(values))
        cross = compute_code_cosines(image, text)
        matrices = jnp.stack(
            [target, compute_code_cosines(image, image), cross, compute_code_cosines(text, text)]
        )
        # Every two of the four matrices, each pair once.
        differences = jnp.sum((matrices[:, None] - matrices) ** 2, axis=(0, 1)) / 2
        errors = (1 - jnp.eye(len(cross))) * differences + (cross - cross.T) ** 2
        return jnp.mean((jnp.diag(cross) - 1.5) ** 2) + errors.mean()

    def _compute_similarity(self, features: Iterable[Float[Array, "m d"]]) -> Float[Array, "m m"]:
        image, text = (ops.cosine(rows, rows) for rows in features)
        return (1 + self.image_weight * image + (1 - self.image_weight) * text) / 2
