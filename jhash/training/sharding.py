"""Sharding training rows over devices and hosts, transparently to the methods.

Inside a compiled program XLA shards any number of rows, but its inputs and outputs must divide
evenly. So arrays are padded on output and trimmed on input. Neither moves data between devices,
and methods never receive a padding row.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jhash import limits
from jhash.errors import InputError
from jhash.runtime import batching
from jhash.runtime.conversion import convert_to_float
from jhash.runtime.pytree import Tree


class PaddedArray(Tree):
    """An array whose first `row_count` rows are valid."""

    array: Array
    row_count: int


@dataclasses.dataclass(frozen=True)
class RowSharding:
    """The placement of training arrays: over `mesh`, on `device`, or else JAX's default."""

    rows: int
    mesh: Mesh | None = None
    device: Any = None

    @classmethod
    def build_for_devices(cls, devices: Sequence[Any] | None, rows: int) -> Self:
        """Returns the sharding of `rows` rows over `devices`."""
        if devices is None:
            return cls(rows)
        if not (isinstance(devices, Sequence | np.ndarray) and len(devices)):
            raise InputError(f"devices is {devices!r}; pass a list such as jax.devices()")
        if len(devices) == 1:
            return cls(rows, device=devices[0])
        return cls(rows, Mesh(np.array(devices), ("rows",)))

    def read(self, source: Any, convert: Callable[..., Any] = convert_to_float) -> Any:
        """Puts `convert(source)` on the devices. Each process reads only its devices' rows."""
        if self.mesh is None:
            return self.place(convert(source, keep_small=True))
        row_count, shard_size = source.shape[0], -(-source.shape[0] // self.mesh.size)

        def read_shard(index: Any) -> np.ndarray:
            return batching.pad_rows(convert(source[index[0]], keep_small=True), shard_size)

        shape = (shard_size * self.mesh.size, *source.shape[1:])
        array = jax.make_array_from_callback(shape, self._get_sharding("rows"), read_shard)
        return PaddedArray(array, row_count)

    def place[T](self, tree: T) -> T:
        """Puts `tree` on the single device. With a mesh, each program replicates it instead."""
        return tree if self.mesh else jax.device_put(tree, self.device)

    def pad(self, tree: Any) -> Any:
        """Shards the leaves that have a row for each item, and replicates the others."""
        if self.mesh is None:
            return tree
        padding = -self.rows % self.mesh.size

        def constrain(leaf: Array) -> Any:
            if jnp.shape(leaf)[:1] != (self.rows,):
                return jax.lax.with_sharding_constraint(leaf, self._get_sharding())
            padded = jnp.pad(self.shard_rows(leaf), [(0, padding)] + [(0, 0)] * (leaf.ndim - 1))
            return PaddedArray(self.shard_rows(padded), self.rows)

        return jax.tree.map(constrain, tree)

    def trim(self, tree: Any) -> Any:
        """Reverses `pad` inside a compiled program."""
        return _map_padded(lambda leaf: self.shard_rows(leaf.array[: leaf.row_count]), tree)

    def gather(self, tree: Any) -> Any:
        """Reverses `pad` on the host, and gives every process a complete copy of each array."""
        if self.mesh is None:
            return tree
        complete = jax.tree.map(_copy_to_host, tree)
        return _map_padded(lambda leaf: leaf.array[: leaf.row_count], complete)

    def scatter(self, arrays: Sequence[np.ndarray], like: Any) -> Any:
        """Reverses `gather`: returns a tree with the leaves `arrays`, placed as `like` is."""

        def place_leaf(array: np.ndarray, template: Array) -> Array | np.ndarray:
            if self.mesh is None:
                return self.place(array)
            padded = batching.pad_rows(array, len(template)) if array.ndim else array
            return jax.make_array_from_callback(
                template.shape, template.sharding, padded.__getitem__
            )

        return jax.tree.map(place_leaf, jax.tree.unflatten(jax.tree.structure(like), arrays), like)

    def shard_rows(self, array: Array) -> Array:
        """Constrains the first axis of a traced array to be sharded."""
        if self.mesh is None:
            return array
        return jax.lax.with_sharding_constraint(array, self._get_sharding("rows"))

    def get_memory_capacity(self) -> int:
        """Returns the total bytes of the devices or, where they report none, of the hosts."""
        device_limit = get_device_memory_limit(self.device or jax.local_devices()[0])
        if device_limit:
            return device_limit * (self.mesh.size if self.mesh else 1)
        return limits.get_memory_limit() * (jax.process_count() if self.mesh else 1)

    def _get_sharding(self, *axes: str) -> NamedSharding:
        assert self.mesh is not None
        return NamedSharding(self.mesh, PartitionSpec(*axes))


def get_device_memory_limit(device: Any) -> int | None:
    """Returns the bytes that `device` can allocate, or None for a CPU, which reports no limit."""
    return (device.memory_stats() or {}).get("bytes_limit")


def _copy_to_host(array: Array) -> np.ndarray:
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def _map_padded(function: Callable[[PaddedArray], Any], tree: Any) -> Any:
    def is_padded(node: Any) -> bool:
        return isinstance(node, PaddedArray)

    return jax.tree.map(
        lambda node: function(node) if is_padded(node) else node, tree, is_leaf=is_padded
    )
