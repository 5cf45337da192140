"""Deep binary reconstruction for cross-modal hashing: a reconstruction of the method."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash.networks.mlp import MLPHashNetwork
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.losses import (
    Minibatch,
)
from jhash.training.method import TrainingSet


class DBRC(DeepMethod):
    """A two-view autoencoder whose code layer is a tanh with a learned scale alpha for each bit.

    After Li, Hu and Nie, ACM Multimedia 2017. **The objective is a reconstruction** from the
    abstract and a third party's code, not from the paper's text. With h = tanh(alpha s),

        loss = mean_s sum_t mean (x_t - decoder_t(h))^2 + scale_penalty sum_k alpha_k^-2

    s is in turn u_1 + u_2, u_1 and u_2, so each view alone learns to reconstruct both. The views
    are joined in the code layer, and there is no pretraining by a Boltzmann machine.
    """

    scale_penalty: float = 1e-3
    decoder_hidden: int = 128
    learning_rate: float = 5e-3
    epochs: int = 40
    input_dropout: float | None = None

    views = 2
    labels = "unused"
    is_reconstruction = True
    uses_features = True

    def build_loss_params(
        self, key: Array, data: TrainingSet, hidden_widths: dict[str, int]
    ) -> Any:
        decoders = {
            view: self._build_decoder(rows).init(view_key, jnp.zeros((1, self.bits)))
            for (view, rows), view_key in zip(
                data.views.items(), jax.random.split(key), strict=True
            )
        }
        return {"decoders": decoders, "scales": jnp.ones(self.bits)}

    def compute_loss(self, outputs: Outputs, targets: None, batch: Minibatch) -> Float[Array, ""]:
        image, text = outputs.values()
        scales, decoders = batch.loss_params["scales"], batch.loss_params["decoders"]
        codes = jnp.tanh(scales * jnp.stack([image + text, image, text]))
        loss = self.scale_penalty * jnp.sum(scales**-2)
        for view, rows in batch.features.items():
            _, decoded = self._build_decoder(rows).apply(decoders[view], codes)
            loss += jnp.mean((rows - decoded) ** 2)
        return loss

    def _build_decoder(self, rows: Float[Array, "n d"]) -> Any:
        return MLPHashNetwork(self.decoder_hidden, rows.shape[1])
