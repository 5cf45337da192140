"""An epoch of minibatch gradient descent."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jhash.runtime.pytree import Tree

# An epoch over few rows makes several passes, so that it has at least this many updates.
MIN_BATCHES = 16


class TrainState(Tree):
    """The state of minibatch training. The order of the fields is the checkpoint format."""

    params: Any
    optimizer: Any
    key_data: Array
    epoch: Int[Array, ""]

    @classmethod
    def create(cls, key: Array, params: Any, optimizer: optax.GradientTransformation) -> Self:
        """Returns the state before the first epoch. `key` decides the order of the rows."""
        return cls(params, optimizer.init(params), jax.random.key_data(key), jnp.zeros((), int))

    def apply_gradient_step(
        self, loss: Callable[[Any], Float[Array, ""]], optimizer: optax.GradientTransformation
    ) -> tuple[Self, Float[Array, ""]]:
        """Returns the state after one update against `loss(params)`, and the loss before it."""
        value, gradient = jax.value_and_grad(loss)(self.params)
        return self.apply_gradient(gradient, optimizer), value

    def apply_gradient(self, gradient: Any, optimizer: optax.GradientTransformation) -> Self:
        """Returns the state after one update by `gradient`."""
        updates, optimizer_state = optimizer.update(gradient, self.optimizer, self.params)
        params = optax.apply_updates(self.params, updates)
        return self.replace(params=params, optimizer=optimizer_state)

    def shuffle_batches(self, row_count: int, batch_size: int) -> Int[Array, "batches m"]:
        """Returns the row indices of this epoch's batches. An incomplete batch is dropped."""
        batch_size = min(batch_size, row_count)
        key = jax.random.fold_in(jax.random.wrap_key_data(self.key_data), self.epoch)
        pass_keys = jax.random.split(key, -(-MIN_BATCHES // (row_count // batch_size)))
        orders = jax.vmap(lambda pass_key: jax.random.permutation(pass_key, row_count))(pass_keys)
        return orders[:, : row_count - row_count % batch_size].reshape(-1, batch_size)

    def build_batch_keys(self, order: Int[Array, "batches m"]) -> Array:
        """Returns a key for each batch, which its epoch and its first row identify."""
        key = jax.random.split(jax.random.wrap_key_data(self.key_data))[1]
        key = jax.random.fold_in(key, self.epoch)
        return jax.vmap(jax.random.fold_in, (None, 0))(key, order[:, 0])

    def run_epoch(
        self,
        update: Callable[[Self, Int[Array, " m"]], tuple[Self, Float[Array, ""]]],
        row_count: int,
        batch_size: int,
    ) -> tuple[Self, Float[Array, ""]]:
        """Calls `update` on the row indices of each batch. Returns the state and the mean loss."""
        state, losses = jax.lax.scan(update, self, self.shuffle_batches(row_count, batch_size))
        return state.replace(epoch=self.epoch + 1), losses.mean()
