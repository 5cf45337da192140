"""A deep method's hyperparameters, its choice of networks, and the preparation of its inputs."""

import dataclasses
import math
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax.numpy as jnp

from jhash import layers
from jhash.errors import InputError, check_count
from jhash.networks.cnn import ConvolutionalNetwork
from jhash.networks.flax_modules import make_hashable
from jhash.networks.mlp import MLPHashNetwork
from jhash.runtime.devices import get_device_kind
from jhash.training.deep_state import PreparedRows
from jhash.training.method import Method, RowStream, TrainingSet
from jhash.training.row_selection import draw_fixed_rows, hold_out_rows, take_rows
from jhash.training.sharding import RowSharding
from jhash.training.streaming import BatchStream, count_values_per_row
from jhash.training.view_encoder import ViewEncoder

# Resident rows are held up to three times over, beside the networks' activations.
_MAX_RESIDENT_FRACTION = 1 / 5


class DeepSettings(Method):
    """The fields of `DeepMethod`. docs/deep.md describes them."""

    networks: tuple[nn.Module | None, ...] = dataclasses.field(
        default=(), metadata={"static": True}
    )
    network: Literal["auto", "mlp", "cnn", "resnet"] = "auto"
    hidden: int = 256
    image_network: str = "timm/resnet18.a1_in1k"
    network_rate: float = 0.01
    epochs: int = 12
    batch: int = 64
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: float = 1.5e-3
    schedule: Literal["cosine", "constant"] = "cosine"
    momentum: float = 0.9
    weight_decay: float = 1e-4
    dropout: float | None = 0.1
    input_dropout: float | None = 0.1
    crop: float | None = 0.05
    flip: bool = True
    validation_rows: int = 0
    early_stopping_epochs: int = 10
    stream: Literal["auto", "always", "never"] = "auto"

    labels: ClassVar[Literal["needed", "optional", "unused"]] = "optional"
    boolean_labels = True
    # Whether the loss reads `Minibatch.features` and `Minibatch.raw_features`.
    uses_features: ClassVar[bool] = False
    uses_raw_features: ClassVar[bool] = False
    default_image_network: ClassVar[Literal["cnn", "resnet"]] = "cnn"
    # On a CPU, streaming costs almost no time, so it starts at this size and not only at need.
    max_resident_cpu_bytes: ClassVar[float] = 2**28

    def __post_init__(self) -> None:
        networks = self.networks if isinstance(self.networks, tuple | list) else (self.networks,)
        object.__setattr__(self, "networks", make_hashable(tuple(networks)))

    @property
    def steps(self) -> int:
        return self.epochs

    @property
    def max_training_rows(self) -> int | None:
        """For a method whose cost is quadratic, the size of the sample that it trains on."""
        return None

    def check(self) -> None:
        super().check()
        check_count("early_stopping_epochs", self.early_stopping_epochs)
        for name in ("momentum", "dropout", "input_dropout", "crop"):
            value = getattr(self, name)
            if isinstance(value, int | float) and value >= 1:
                raise InputError(f"{name} is {value!r}; give a number from 0 to less than 1")
        for module in self.networks:
            if not isinstance(module, nn.Module | None):
                raise InputError(
                    f"networks holds {module!r}; pass instances of flax.linen modules, such as "
                    "networks=(MyNetwork(),)"
                )
            try:
                hash(module)
            except TypeError:
                raise InputError(
                    f"the network {type(module).__name__} has an unhashable field, such as an "
                    "array; create arrays inside the module, with self.param or self.variable"
                ) from None

    def select_encoders(self, data: TrainingSet) -> dict[str, ViewEncoder]:
        """Returns each view's network, chosen by `networks`, `network` and the inputs' rank."""
        if len(self.networks) not in (0, 1, len(data.views)):
            raise InputError(
                f"networks has {len(self.networks)} modules for the views {', '.join(data.views)}; "
                "give one for each view, or one for all"
            )
        encoders = {}
        for index, (view, rows) in enumerate(data.views.items()):
            module = self.networks[index % len(self.networks)] if self.networks else None
            rank, network = len(rows.shape), self.network
            # For a user's network, rank 3 means images only with bytes: it may be a sequence.
            is_image = rank == 4 or (rank == 3 and (module is None or rows.dtype == jnp.uint8))
            if network == "auto" and module is None:
                network = self.default_image_network
            if module is None and is_image and network == "cnn":
                module = ConvolutionalNetwork(hidden=self.hidden)
            uses_resnet = is_image and network == "resnet"
            if uses_resnet and rows.shape[3:] not in ((), (1,), (3,)):
                raise InputError(
                    f"the {view} view has shape {rows.shape}, but the ResNet takes greyscale or "
                    "RGB images; pass [n, height, width] or [n, height, width, 3]"
                )
            module = MLPHashNetwork(self.hidden) if module is None else module
            encoders[view] = ViewEncoder(module, uses_resnet, is_image, rank, str(rows.dtype))
        if self.network in ("cnn", "resnet") and not any(e.is_image for e in encoders.values()):
            raise InputError(
                f"network is {self.network!r}, but no view holds images; pass pixels "
                "[n, height, width] or [n, height, width, channels], or use mlp"
            )
        return encoders

    def prepare_inputs(self, inputs: TrainingSet) -> TrainingSet:
        encoders = self.select_encoders(inputs)
        inputs = inputs.replace(raw_views=tuple(str(v) for v in encoders if encoders[v].is_raw))
        if self.validation_rows:
            inputs = hold_out_rows(inputs, self.validation_rows)
        if self.max_training_rows and self._should_stream(inputs, RowSharding(inputs.rows)):
            # `init` draws its sample from these, so the other rows are never read.
            inputs = take_rows(inputs, draw_fixed_rows(inputs.rows, 2 * self.max_training_rows))
        if any(encoder.uses_resnet for encoder in encoders.values()):
            from jhash.networks import resnet

            inputs = inputs.replace(network=resnet.load_resnet(self.image_network))
        return inputs

    def create_stream(self, inputs: TrainingSet, layout: RowSharding) -> RowStream | None:
        if self.max_training_rows or not self._should_stream(inputs, layout):
            return None
        return BatchStream(self, inputs, layout)

    def prepare_rows(
        self, encoders: dict[str, ViewEncoder], resnet: Any, data: TrainingSet, features: Any = None
    ) -> PreparedRows:
        """Prepares the rows of `data` for batches. `features` are their features, if known."""
        rows = PreparedRows({}, {}, {}, data.labels)
        for view, encoder in encoders.items():
            if not encoder.takes_fixed_features:
                rows.inputs[view] = data.views[view]
            if encoder.takes_fixed_features or self.uses_features:
                front = encoder.build_feature_layers(resnet)
                raw = features[view] if features else layers.apply_layers(front, data.views[view])
                rows.features[view] = layers.apply_layers(encoder.standardization, raw)
                if self.uses_raw_features:
                    rows.raw_features[view] = raw
        return rows

    def _should_stream(self, inputs: TrainingSet, layout: RowSharding) -> bool:
        if self.stream != "auto":
            return self.stream == "always"
        max_bytes: Any = _MAX_RESIDENT_FRACTION * layout.get_memory_capacity()
        if get_device_kind() == "cpu":
            max_bytes = min(max_bytes, self.max_resident_cpu_bytes)
        byte_count = 4 * count_values_per_row(inputs) * inputs.rows
        for rows in inputs.views.values():
            if len(rows.shape) > 2 and rows.dtype == jnp.uint8:  # Images stay bytes.
                byte_count -= 3 * math.prod(rows.shape)
        return byte_count > max_bytes
