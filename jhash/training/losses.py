"""The batch that a deep method's loss receives, and terms that several losses share."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jhash import ops
from jhash.errors import InputError
from jhash.runtime.pytree import Tree


class Minibatch(Tree):
    """The m items of one update.

    Attributes:
        indices: Their indices among the training rows.
        labels: 0/1, or None without labels. An all-zero row is an unlabelled item.
        features: Each view's fixed features, centred and of norm sqrt(d). An image view has them
            only if the method sets `uses_features`.
        raw_features: The same before standardisation, if the method sets `uses_raw_features`.
        hidden: Each network's last hidden layer.
        loss_params: The current value of the pytree that `build_loss_params` returned.
        epoch: The number of completed epochs.
        update_index: Counts the `updates_per_batch` updates on this batch, from 0.
        key: A random key for this batch.
    """

    indices: Int[Array, " m"]
    labels: Float[Array, "m c"] | None = None
    features: dict[str, Float[Array, "m d"]] = dataclasses.field(default_factory=dict)
    raw_features: dict[str, Float[Array, "m d"]] = dataclasses.field(default_factory=dict)
    hidden: dict[str, Float[Array, "m h"]] = dataclasses.field(default_factory=dict)
    loss_params: Any = None
    epoch: Any = 0
    update_index: Any = 0
    key: Any = None

    def get_labels(self) -> Float[Array, "m c"]:
        """Returns `labels`, or raises `InputError` if there are none."""
        if self.labels is None:
            raise InputError("the loss uses labels, and labels is None; pass labels to fit")
        return self.labels

    @property
    def is_labelled(self) -> Bool[Array, " m"]:
        """Whether each item has a label."""
        return self.get_labels().max(1) > 0

    @property
    def is_similar(self) -> Bool[Array, "m m"]:
        """Whether two items share a label. A labelled item is similar to itself."""
        return self.get_labels() @ self.get_labels().T > 0

    @property
    def is_dissimilar(self) -> Bool[Array, "m m"]:
        """Whether two items both have labels, and share none."""
        return self.is_labelled[:, None] & self.is_labelled & ~self.is_similar

    def average_labelled(self, values: Float[Array, "m ..."]) -> Float[Array, ""]:
        """Returns the mean of `values` over the labelled items."""
        return compute_masked_mean(values.reshape(len(values), -1).mean(1), self.is_labelled)


def compute_masked_mean(values: Float[Array, "..."], mask: Bool[Array, "..."]) -> Float[Array, ""]:
    """Returns the mean of `values` where `mask` holds, or 0 if it holds nowhere."""
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


def compute_pair_likelihood_loss(
    logits: Float[Array, "..."], is_similar: Any
) -> Float[Array, "..."]:
    """Returns the negative log-likelihood of `is_similar` under `sigmoid(logits)`."""
    return jax.nn.softplus(jnp.where(is_similar, -logits, logits))


def compute_cross_entropy(logits: Float[Array, "m c"], batch: Minibatch) -> Float[Array, ""]:
    """Returns the mean softmax cross-entropy. An item's labels share its target equally."""
    labels = batch.get_labels()
    targets = labels / jnp.maximum(labels.sum(1, keepdims=True), 1)
    return batch.average_labelled(-jnp.sum(targets * jax.nn.log_softmax(logits), axis=1))


def compute_quantization_loss(outputs: Float[Array, "m bits"]) -> Float[Array, ""]:
    """Returns the mean squared distance of `outputs` from their signs."""
    return jnp.mean((outputs - ops.sign(outputs)) ** 2)


def compute_code_cosines(
    codes: Float[Array, "m bits"], others: Float[Array, "n bits"]
) -> Float[Array, "m n"]:
    """Returns the cosines of relaxed codes or, at one bit, where they are constant, products."""
    return ops.cosine(codes, others) if codes.shape[1] > 1 else codes * others.T
