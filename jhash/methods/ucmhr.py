"""Unsupervised cross-modal hashing with graph convolutions."""

import math
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jhash import ops
from jhash.training.deep_method import DeepMethod, Outputs
from jhash.training.deep_state import InitKeys
from jhash.training.losses import Minibatch, compute_code_cosines
from jhash.training.method import TrainingSet


class GraphBranch(nn.Module):
    """Two graph convolutions over a batch, and a value for each bit."""

    hidden: int
    bits: int

    @nn.compact
    def __call__(
        self, adjacency: Float[Array, "m m"], rows: Float[Array, "m d"]
    ) -> Float[Array, "m bits"]:
        for name in ("first", "second"):
            shape = (rows.shape[1], self.hidden)
            weights = self.param(name, nn.initializers.lecun_normal(), shape)
            rows = ops.graph_convolution(adjacency, rows, weights)
        return nn.Dense(self.bits, name="hash")(rows)


class UCMHR(DeepMethod):
    """Encoders whose codes reproduce the fused similarity of paired images and texts.

    Ding, Yu, Li and Guo, Application Research of Computers, 2023. On each batch, with M the
    views' weighted mean cosine and S = scale ((1 - mu) M + mu M M' / m),

        L(U, V) = alpha mse(cos(U, V), S) + beta mse(cos(U, U), S) + gamma mse(cos(V, V), S)
        loss = L(H_1, H_2) + L(G_1, G_2) + consistency sum_t mse(cos(H_t, G_t), S)

    H_t comes from view t's encoder, and G_t from a two-layer GCN on that encoder's hidden layer,
    both through tanh(sqrt(epoch + 1) x). The GCN is used only in training.

    The equations are reconstructed from the paper's prose, which leaves open the adjacency (here
    max(M, 0)^2), the widths, the rates and the last term. The defaults depart from its weights,
    its optimiser and its `2 cos - 1`, all of which `UCMHRPaper` keeps. Centred cosines have about
    half that range, so the default scale is twice DJSRH's 1.5.

    Noise of deviation `image_noise` on the standardised image features replaces the random
    crops that such methods train on.

    A view of raw images goes through the pretrained `image_network`, which is trained too, at
    `network_rate` times the learning rate. Its initial features stay the source of S.
    """

    alpha: float = 1.0
    beta: float = 0.3
    gamma: float = 0.3
    consistency: float = 0.3
    image_weight: float = 0.3  # lambda
    second_order: float = 0.4  # mu
    scale: float = 3.0
    similarity: Literal["centred", "shifted"] = "centred"
    gcn: bool = True
    hidden: int = 512
    gcn_hidden: int = 128
    image_noise: float = 0.25
    learning_rate: float = 1e-3
    schedule: Literal["cosine", "constant"] = "constant"
    batch: int = 32
    epochs: int = 40
    dropout: float | None = None
    input_dropout: float | None = None
    crop: float | None = None
    flip: bool = False

    views = 2
    labels = "unused"
    at_most_one = ("image_weight", "second_order")
    uses_features = True
    default_image_network = "resnet"
    # Streamed rows are centred on a sample's mean, so streaming is used only where it is needed.
    max_resident_cpu_bytes = math.inf

    @property
    def uses_raw_features(self) -> bool:  # type: ignore[override]
        return self.similarity == "shifted"

    def split_init_key(self, key: Array, view_count: int) -> InitKeys:
        order_key, *view_keys = jax.random.split(key, 1 + view_count)
        network_keys, gcn_keys = zip(*map(jax.random.split, view_keys), strict=True)
        return InitKeys(order_key, network_keys, key, key, gcn_keys)

    def build_targets(self, key: Array, data: TrainingSet) -> dict[str, Bool[Array, ""]]:
        """For similarity="shifted", whether `2 cos - 1` applies to each view."""
        views = data.views if self.uses_raw_features else {}
        return {view: _is_suited_to_shift(rows) for view, rows in views.items()}

    def build_loss_params(self, key: Any, data: TrainingSet, hidden_widths: dict[str, int]) -> Any:
        """Each view's GCN."""
        return {
            view: self._graph_branch.init(view_key, jnp.ones((1, 1)), jnp.ones((1, width)))
            for (view, width), view_key in zip(hidden_widths.items(), key, strict=True)
            if self.gcn
        }

    def augment_features(
        self, key: Array, rows: Float[Array, "m d"], view_index: int, batch: Minibatch
    ) -> Float[Array, "m d"]:
        if view_index == 0:
            rows += self.image_noise * 3**0.5 * jax.random.uniform(batch.key, rows.shape, minval=-1)
        return super().augment_features(key, rows, view_index, batch)

    def compute_loss(self, outputs: Outputs, targets: Any, batch: Minibatch) -> Float[Array, ""]:
        image, text = (self._compute_similarity(view, targets, batch) for view in outputs)
        mean, fused = ops.fuse_similarities(image, text, self.image_weight, self.second_order)
        values = list(outputs.values())
        # The weight of each pair of code sets, in the order H_1, H_2, G_1, G_2.
        weights = jnp.array([[self.beta, self.alpha], [0, self.gamma]])
        if self.gcn:
            weights = jnp.block([[weights, self.consistency * jnp.eye(2)], [0 * weights, weights]])
            adjacency = jnp.maximum(mean, 0) ** 2
            values += [
                self._graph_branch.apply(batch.loss_params[view], adjacency, batch.hidden[view])
                for view in outputs
            ]
        sharpness = jnp.sqrt(batch.epoch + 1)
        # One product for all pairs is faster than a small one for each.
        codes = jnp.concatenate([jnp.tanh(sharpness * part) for part in values])
        cosines = compute_code_cosines(codes, codes).reshape((len(weights), len(mean)) * 2)
        errors = (cosines - self.scale * fused[:, None, :]) ** 2
        return jnp.sum(weights[:, None, :, None] * errors) / len(mean) ** 2

    @property
    def _graph_branch(self) -> Any:
        return GraphBranch(self.gcn_hidden, self.bits)

    def _compute_similarity(self, view: str, targets: Any, batch: Minibatch) -> Float[Array, "m m"]:
        centred = ops.cosine(batch.features[view], batch.features[view])
        if self.similarity == "centred":
            return centred
        raw = batch.raw_features[view]
        return jnp.where(targets[view], 2 * ops.cosine(raw, raw) - 1, centred)


class UCMHRPaper(UCMHR):
    """UCMHR with the paper's settings for Wiki.

    Its `2 cos - 1` presumes cosines spread from 0 to 1. A view without that gets centred cosines.
    """

    alpha: float = 0.1
    gamma: float = 0.1
    scale: float = 1.5
    image_noise: float = 0.0
    similarity: Literal["centred", "shifted"] = "shifted"
    optimizer: Literal["adamw", "sgd"] = "sgd"
    learning_rate: float = 0.1  # Not in the paper. Ten times DJSRH's, as alpha is a tenth.
    momentum: float = 0.8
    weight_decay: float = 5e-4


def _is_suited_to_shift(rows: Float[Array, "n d"]) -> Bool[Array, ""]:
    """Returns True if the features are non-negative, and no offset aligns their directions."""
    mean_cosine = jnp.sum(ops.unit_length(rows).mean(0) ** 2)
    return (rows.min() >= 0) & (mean_cosine < 0.9)
