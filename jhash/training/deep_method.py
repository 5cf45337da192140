"""The base class of methods that train a network for each view by minibatch gradient descent."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jhash import layers, ops
from jhash.errors import InputError
from jhash.model import Model
from jhash.networks.dropout import apply_dropout
from jhash.networks.flax_modules import NetworkOutput
from jhash.training.deep_setup import DeepSettings
from jhash.training.deep_state import DeepProblem, DeepState, InitKeys, PreparedRows
from jhash.training.early_stopping import ValidationHistory, compute_validation_map
from jhash.training.losses import Minibatch
from jhash.training.method import TrainingSet
from jhash.training.row_selection import draw_fixed_rows
from jhash.training.sharding import RowSharding
from jhash.training.subsampling import draw_sample
from jhash.training.view_encoder import crop_and_flip, standardize_features

type Outputs = dict[str, Float[Array, "m bits"]]

# Input statistics of images come from this many, unless the loss needs the features of all.
_STATISTICS_ROWS = 256
_WARMUP_FRACTION = 0.05


class DeepMethod(DeepSettings):
    """A method that is defined by its loss. A subclass writes `compute_loss`; see docs/deep.md."""

    # With k augmentations, the outputs have k m rows: all items once, then all items again.
    augmentation_count: ClassVar[int] = 1
    updates_per_batch: ClassVar[int] = 1

    def compute_loss(self, outputs: Outputs, targets: Any, batch: Minibatch) -> Float[Array, ""]:
        """Returns the loss of one batch.

        Args:
            outputs: For each view, the network's `[m, bits]` outputs. Their signs are the codes.
            targets: The result of `build_targets`, as the update methods last left it.
            batch: The items' labels, indices and features, and the loss's own parameters.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute_loss")

    def build_targets(self, key: Array, data: TrainingSet) -> Any:
        """Returns a pytree that the loss reads and the optimiser does not change.

        `data.views` holds the unstandardised fixed features. For streamed rows, and for images
        without `uses_features`, its arrays are a sample; `data.rows` is always the full count.
        """
        return None

    def build_loss_params(
        self, key: Array, data: TrainingSet, hidden_widths: dict[str, int]
    ) -> Any:
        """Returns a pytree that is trained with the networks, such as a classifier's weights."""
        return None

    def record_batch(self, targets: Any, outputs: Outputs, batch: Minibatch) -> Any:
        """Returns the targets after a batch, for example with a memory bank updated."""
        return targets

    def update_targets(self, targets: Any, outputs: dict[str, Float[Array, "n bits"]]) -> Any:
        """Returns the targets after an epoch, given each training row's latest outputs."""
        return targets

    def build_output_layers(self, targets: Any, loss_params: Any) -> layers.Hasher:
        """Returns layers that follow each network in the trained model."""
        return ()

    def build_optimizer(self) -> optax.GradientTransformation:
        """Returns the optimiser. `schedule` and `network_rate` then scale its updates."""
        if self.optimizer == "adamw":
            return optax.adamw(self.learning_rate, self.momentum, weight_decay=self.weight_decay)
        decay = optax.add_decayed_weights(self.weight_decay)
        return optax.chain(decay, optax.sgd(self.learning_rate, self.momentum))

    def augment_features(
        self, key: Array, rows: Float[Array, "m d"], view_index: int, batch: Minibatch
    ) -> Float[Array, "m d"]:
        """Returns a network's float input features with the training noise."""
        return rows if self.input_dropout is None else apply_dropout(key, rows, self.input_dropout)

    def split_init_key(self, key: Array, view_count: int) -> InitKeys:
        """Returns the keys that `init` uses."""
        order, sample, targets, loss, *networks = jax.random.split(key, 4 + view_count)
        return InitKeys(order, networks, sample, targets, loss)

    def init(self, key: Array, data: TrainingSet) -> tuple[DeepProblem, DeepState]:
        keys, diagnostics = self.split_init_key(key, len(data.views)), dict[str, Array]()
        if self.max_training_rows:
            data, _, diagnostics = draw_sample(keys.sample, data, self.max_training_rows)
        encoders, features, variables, hidden_widths = self.select_encoders(data), {}, {}, {}
        for (view, rows), network_key in zip(data.views.items(), keys.networks, strict=True):
            encoder, sample = encoders[view], rows[draw_fixed_rows(len(rows), _STATISTICS_ROWS)]
            features[view] = layers.apply_layers_in_batches(
                encoder.build_feature_layers(data.network),
                rows if self.uses_features or rows.ndim == 2 else sample,
            )
            standardized = standardize_features(features[view])
            encoders[view] = encoder.replace(standardization=standardized.steps)
            sample = sample if encoder.is_raw else standardized.values[:1]
            network = encoder.build_network(self.bits)
            variables[view] = network.init(network_key, sample)
            hidden_widths[view] = jax.eval_shape(
                network.apply, variables[view], sample
            ).hidden.shape[1]
        labels = None if data.labels is None else data.labels.astype(float)
        feature_data = data.replace(views=features, labels=labels, streamed_row_count=data.rows)
        targets = self.build_targets(keys.targets, feature_data)
        params = {
            "encoders": {view: {"params": variables[view].pop("params")} for view in encoders},
            "loss": self.build_loss_params(keys.loss, feature_data, hidden_widths),
            "network": data.network,
        }
        is_streamed = bool(data.streamed_row_count)
        problem = DeepProblem(
            encoders,
            None if is_streamed else self.prepare_rows(encoders, None, data, features),
            None if self._updates_targets else targets,
            data.network if is_streamed else None,
            data.validation,
            diagnostics,
            RowSharding(data.rows, data.mesh),
        )
        state = DeepState.create(keys.order, params, self.build_optimizer()).replace(
            network_states=variables, targets=targets if self._updates_targets else None
        )
        if self._is_overridden("update_targets"):
            state = state.replace(
                outputs=dict.fromkeys(encoders, jnp.zeros((data.rows, self.bits)))
            )
        if data.validation is not None:
            hashers = self._build_hashers(problem, state)
            history = ValidationHistory(jnp.zeros(self.epochs), jnp.zeros((), int), hashers)
            state = state.replace(history=history)
        return problem, state

    def step(self, problem: DeepProblem, state: DeepState) -> tuple[DeepState, Float[Array, ""]]:
        """Runs one epoch, unless training has stopped early. Returns the mean loss."""
        rows = problem.rows
        assert rows is not None

        def train_batch(state: DeepState, batch: tuple[Array, ...]) -> tuple[DeepState, Array]:
            return self.train_batch(problem, state, rows.select_rows(batch[0]), *batch)

        def run_epoch(state: DeepState) -> tuple[DeepState, Array]:
            order = state.shuffle_batches(problem.layout.rows, self.batch)
            batches = (
                order,
                state.build_batch_keys(order),
                jnp.arange(len(order)) / len(order),
            )
            state, losses = jax.lax.scan(train_batch, state, batches)
            return self.complete_epoch(problem, state), losses.mean()

        if state.history is None:
            return run_epoch(state)
        return jax.lax.cond(self.has_stopped(state), lambda s: (s, jnp.zeros(())), run_epoch, state)

    def finish(self, problem: DeepProblem, state: DeepState) -> Model:
        if state.history is None:
            return Model(self._build_hashers(problem, state), diagnostics=problem.diagnostics)
        diagnostics = problem.diagnostics | {
            "validation_map": state.history.scores,
            "best_epoch": state.history.best_epoch,
            "trained_epochs": state.epoch,
        }
        return Model(state.history.best_hashers, diagnostics=diagnostics)

    def finalize_model(self, model: Model) -> Model:
        """Removes from the curves the epochs that early stopping skipped."""
        if not self.validation_rows:
            return model
        epoch_count = int(model.diagnostics["trained_epochs"])
        scores = np.asarray(model.diagnostics["validation_map"])[:epoch_count]
        return model.replace(
            objective=np.asarray(model.objective)[:epoch_count],
            diagnostics=model.diagnostics | {"validation_map": scores},
        )

    @ops.precise
    def objective(
        self,
        problem: DeepProblem,
        params: Any,
        batch: Int[Array, " m"],
        epoch: Any,
        key: Array | None = None,
        state: DeepState | None = None,
    ) -> Float[Array, ""]:
        """Returns the loss of `params` on the training rows at the indices `batch`.

        Without `key`, there is no augmentation and the networks run in inference mode. `state` is
        needed only for batch statistics and for targets that change during training.
        """
        assert problem.rows is not None
        state = state or DeepState(params, None, jnp.zeros(2, jnp.uint32), epoch)
        state = state.replace(params=params, epoch=epoch)
        return self._evaluate_batch(problem, state, problem.rows.select_rows(batch), batch, key)[0]

    def train_batch(
        self,
        problem: DeepProblem,
        state: DeepState,
        rows: PreparedRows,
        indices: Int[Array, " m"],
        key: Array,
        epoch_fraction: Float[Array, ""],
    ) -> tuple[DeepState, Float[Array, ""]]:
        """Returns the state after the updates on one batch, and the loss before them."""
        optimizer = self._build_scaled_optimizer((state.epoch + epoch_fraction) / self.epochs)

        def apply_update(state: DeepState, update_index: Any) -> tuple[DeepState, Array]:
            def compute_batch_loss(params: Any) -> tuple[Array, DeepState]:
                candidate = state.replace(params=params)
                return self._evaluate_batch(problem, candidate, rows, indices, key, update_index)

            (loss, after), gradient = jax.value_and_grad(compute_batch_loss, has_aux=True)(
                state.params
            )
            return after.replace(params=state.params).apply_gradient(gradient, optimizer), loss

        if self.updates_per_batch == 1:
            return apply_update(state, 0)
        state, losses = jax.lax.scan(apply_update, state, jnp.arange(self.updates_per_batch))
        return state, losses[0]

    def complete_epoch(self, problem: DeepProblem, state: DeepState) -> DeepState:
        """Updates the targets and scores the held-out rows."""
        state = state.replace(epoch=state.epoch + 1)
        if state.outputs is not None:
            state = state.replace(targets=self.update_targets(state.targets, state.outputs))
        if state.history is None or problem.validation is None:
            return state
        hashers = self._build_hashers(problem, state)
        score = compute_validation_map(hashers, problem.validation)
        return state.replace(history=state.history.record_epoch(state.epoch, score, hashers))

    def has_stopped(self, state: DeepState) -> Bool[Array, ""]:
        """Returns True once `early_stopping_epochs` epochs have followed the best one."""
        if state.history is None:
            return jnp.array(False)
        return state.epoch - state.history.best_epoch >= self.early_stopping_epochs

    def _evaluate_batch(
        self,
        problem: DeepProblem,
        state: DeepState,
        rows: PreparedRows,
        indices: Array,
        key: Array | None,
        update_index: Any = 0,
    ) -> tuple[Float[Array, ""], DeepState]:
        """Returns the loss, and `state` with new batch statistics, targets and outputs."""
        labels = None if rows.labels is None else rows.labels.astype(float)
        batch = Minibatch(
            indices,
            labels,
            rows.features,
            rows.raw_features,
            {},
            state.params["loss"],
            state.epoch,
            update_index,
            key,
        )
        results = {
            view: self._run_network(problem, state, rows, view, batch) for view in problem.encoders
        }
        outputs = {view: result.outputs for view, result in results.items()}
        batch = batch.replace(hidden={view: result.hidden for view, result in results.items()})
        loss = self.compute_loss(outputs, self._get_targets(problem, state), batch)
        if jnp.shape(loss) != ():
            raise InputError(
                f"compute_loss returned shape {jnp.shape(loss)}; return a scalar, such as its mean"
            )
        state = state.replace(network_states={view: results[view].state for view in results})
        if self._updates_targets:
            state = state.replace(targets=self.record_batch(state.targets, outputs, batch))
        if state.outputs is not None:
            recorded = jax.tree.map(
                lambda old, new: old.at[indices].set(new[: len(indices)]), state.outputs, outputs
            )
            state = state.replace(outputs=recorded)
        return loss, state

    def _run_network(
        self,
        problem: DeepProblem,
        state: DeepState,
        rows: PreparedRows,
        view: str,
        batch: Minibatch,
    ) -> NetworkOutput:
        encoder, view_index = problem.encoders[view], list(problem.encoders).index(view)
        inputs = rows.features[view] if encoder.takes_fixed_features else rows.inputs[view]
        inputs = jnp.concatenate([inputs] * self.augmentation_count)
        crop_key = noise_key = network_key = None
        if batch.key is not None:
            keys = jax.random.split(batch.key, (len(problem.encoders), 3))
            crop_key, noise_key, network_key = keys[view_index]
        if not encoder.takes_fixed_features:
            # The default MLP is too small to gain from data parallelism.
            inputs = problem.layout.shard_rows(inputs)
            if crop_key is not None and encoder.is_image and (self.crop is not None or self.flip):
                crop = 0 if self.crop is None else self.crop
                inputs = crop_and_flip(crop_key, inputs, crop, self.flip)
            inputs = layers.apply_layers(
                encoder.build_input_layers(state.params["network"]), inputs
            )
        if (
            noise_key is not None
            and inputs.ndim == 2
            and jnp.issubdtype(inputs.dtype, jnp.floating)
        ):
            inputs = self.augment_features(noise_key, inputs, view_index, batch)
        variables = state.params["encoders"][view] | (state.network_states or {}).get(view, {})
        return encoder.build_network(self.bits).apply(variables, inputs, network_key, self.dropout)

    def _build_scaled_optimizer(self, progress: Array) -> optax.GradientTransformation:
        """`progress` runs from 0 to 1 during training."""
        optimizer = self.build_optimizer()
        factor = jnp.minimum(
            0.1 + progress / _WARMUP_FRACTION, (1 + jnp.cos(jnp.pi * progress)) / 2
        )

        def compute_updates(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            updates: Any
            updates, state = optimizer.update(gradient, state, params)
            if self.schedule == "cosine":
                updates = optax.tree.scale(factor, updates)
            return updates | {
                "network": optax.tree.scale(self.network_rate, updates["network"])
            }, state

        return optax.GradientTransformation(optimizer.init, compute_updates)

    def _build_hashers(self, problem: DeepProblem, state: DeepState) -> dict[str, layers.Hasher]:
        params = state.params
        output_layers = self.build_output_layers(self._get_targets(problem, state), params["loss"])
        return {
            view: encoder.build_hasher(
                params["encoders"][view] | state.network_states[view], params["network"], self.bits
            )
            + output_layers
            for view, encoder in problem.encoders.items()
        }

    def _get_targets(self, problem: DeepProblem, state: DeepState) -> Any:
        return state.targets if self._updates_targets else problem.targets

    @property
    def _updates_targets(self) -> bool:
        return self._is_overridden("record_batch") or self._is_overridden("update_targets")

    def _is_overridden(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(DeepMethod, name)
