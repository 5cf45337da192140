"""The problem and the state of a deep method."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
from jaxtyping import Array, Float, Int

from jhash.runtime.pytree import Tree
from jhash.training.early_stopping import ValidationHistory
from jhash.training.method import TrainingSet
from jhash.training.minibatch import TrainState
from jhash.training.sharding import RowSharding
from jhash.training.view_encoder import ViewEncoder


class InitKeys(NamedTuple):
    """The keys of the batch order, each network, the row sample, the targets and the loss."""

    order: Array
    networks: Any
    sample: Array
    targets: Array
    loss: Any


class PreparedRows(Tree):
    """Training rows in the forms that batches need; see `Minibatch` for the features."""

    inputs: dict[str, Array]
    features: dict[str, Float[Array, "n d"]]
    raw_features: dict[str, Float[Array, "n d"]]
    labels: Any

    def select_rows(self, indices: Int[Array, " m"]) -> Self:
        return jax.tree.map(lambda rows: rows[indices], self)


class DeepProblem(Tree):
    """Everything that is constant during training.

    Attributes:
        encoders: Each view's network.
        rows: All training rows, or None if they are streamed.
        targets: The result of `build_targets`, or None if it changes and so is in the state.
        resnet: For streamed rows, the ResNet before fine-tuning, which gives the fixed features.
        validation: The held-out rows, if any.
        diagnostics: Reported with the model.
        layout: The number of training rows, and the devices over which a batch is sharded.
    """

    encoders: dict[str, ViewEncoder]
    rows: PreparedRows | None
    targets: Any
    resnet: Any
    validation: TrainingSet | None
    diagnostics: dict[str, Array]
    layout: RowSharding = dataclasses.field(metadata={"static": True})


class DeepState(TrainState):
    """`params` has the keys "encoders" (by view), "loss" and "network" (the ResNet).

    Attributes:
        network_states: Each network's other collections, such as batch statistics.
        targets: The current targets, if the method updates them.
        outputs: The latest training output of each row, if the method defines `update_targets`.
        history: The validation scores, if rows are held out.
    """

    network_states: Any = None
    targets: Any = None
    outputs: Any = None
    history: ValidationHistory | None = None
