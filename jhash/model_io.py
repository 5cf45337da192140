"""Saving and loading models.

The manifest describes each tree in JSON: an integer is an index into the list of arrays, an object
is a dictionary, and a list is a tag and its value. Format 1 has arrays and dictionaries only, and
stores the arrays with orbax. Format 2 adds the tags and `decoders`, and uses safetensors.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhash import layers, network_io
from jhash.errors import InputError
from jhash.model import Model
from jhash.runtime import hosts
from jhash.storage import arrays as array_storage
from jhash.storage import versioned_directory
from jhash.storage.manifest import MANIFEST, Manifest
from jhash.storage.paths import PathLike, resolve_path

MODEL_FORMAT = 2
_LAYER_FIELDS = ("hashers", "decoders")
_ARRAY_FIELDS = ("codes", "diagnostics", "objective")


def save(path: PathLike, model: Model) -> None:
    """Writes `model` atomically. In a multi-host run, only process 0 writes.

    Args:
        path: A local directory or a bucket URL. It must be new, empty or another saved model.
        model: One model, as `fit` returns it.
    """
    if not isinstance(model, Model):
        raise InputError(f"model is a {type(model).__name__}; call save(path, model)")
    if np.ndim(model.objective) != 1:
        raise InputError("model is a batch of models, as vmap returns; save one model at a time")
    encoder = _TreeEncoder()
    metadata = {
        "method": model.method,
        "bits": int(model.bits),
        "shapes": dict(model.shapes),
        "encoders": dict(model.encoders),
        "origin": model.origin,
    }
    for name in _LAYER_FIELDS:
        metadata[name] = {
            view: [
                encoder.encode_layer(layer)
                for layer in network_io.describe_networks(
                    hasher, _get_input_shape(metadata, name, view)
                )
            ]
            for view, hasher in getattr(model, name).items()
        }
    metadata |= {name: encoder.encode_tree(getattr(model, name)) for name in _ARRAY_FIELDS}
    metadata["arrays"] = array_storage.describe_arrays(encoder.arrays)
    if hosts.is_writer():
        with versioned_directory.write_directory(path, "model", MODEL_FORMAT, metadata) as contents:
            array_storage.write_safetensors(contents, encoder.arrays)


def load(path: PathLike, networks: Sequence[Any] = ()) -> Model:
    """Reads a model that `save` wrote, on any number of devices. It runs no code from the files.

    Args:
        path: A saved model, or a launcher's --workdir that holds one; local or a bucket URL.
        networks: The user-defined flax modules that the model was trained with, if any.
    """
    directory = resolve_path(path)
    if (directory / "model" / MANIFEST).exists():
        directory /= "model"
    read_contents = functools.partial(_read_model, networks=networks)
    return versioned_directory.read_directory(directory, "model", MODEL_FORMAT, read_contents)


def _read_model(contents: Path, manifest: Manifest, networks: Sequence[Any]) -> Model:
    is_format_1 = manifest["version"] == 1
    read_arrays = array_storage.read_orbax if is_format_1 else array_storage.read_safetensors
    decoder = _TreeDecoder(read_arrays(contents, manifest["arrays"]))
    fields = {name: decoder.decode_tree(manifest[name]) for name in _ARRAY_FIELDS}
    for name in _LAYER_FIELDS:
        fields[name] = {
            view: network_io.restore_networks(
                tuple(map(decoder.decode_layer, hasher)),
                _get_input_shape(manifest, name, view),
                networks,
            )
            for view, hasher in manifest.get(name, {}).items()
        }
    return Model(
        method=manifest["method"],
        bits=manifest["bits"],
        shapes=tuple((view, tuple(shape)) for view, shape in manifest["shapes"].items()),
        encoders=tuple(manifest["encoders"].items()),
        origin=manifest["origin"],
        **fields,
    )


def _get_input_shape(manifest: Manifest, field: str, view: str) -> tuple[int, ...]:
    return (manifest["bits"],) if field == "decoders" else tuple(manifest["shapes"].get(view, ()))


@dataclasses.dataclass
class _TreeEncoder:
    """Converts trees to JSON, and collects their leaves in `arrays`."""

    arrays: list[np.ndarray] = dataclasses.field(default_factory=list)

    def encode_layer(self, layer: layers.Layer) -> list[Any]:
        name = type(layer).__name__
        if layers.LAYERS.get(name) is not type(layer):
            raise InputError(f"the layer {name} cannot be saved; build hashers from jhash.layers")
        children, _ = jax.tree.flatten_with_path(layer, is_leaf=lambda node: node is not layer)
        fields = {field: ["static", value] for field, value in vars(layer).items()}
        return [name, fields | {key.name: self.encode_tree(child) for (key,), child in children}]

    def encode_tree(self, node: Any) -> Any:
        if node is None:
            return None
        if isinstance(node, layers.Layer):
            return ["layer", self.encode_layer(node)]
        if isinstance(node, Mapping):
            children = {key: self.encode_tree(child) for key, child in node.items()}
            has_text_keys = all(isinstance(key, str) for key in children)
            return children if has_text_keys else ["dict", list(children.items())]
        if type(node) in (tuple, list):
            return [type(node).__name__, list(map(self.encode_tree, node))]
        if not jax.tree_util.all_leaves([node]) or not _is_numeric(node):
            raise InputError(
                f"the model holds a {type(node).__name__}, which cannot be saved; "
                "use numeric arrays in dictionaries, tuples and lists"
            )
        self.arrays.append(np.asarray(node))
        return len(self.arrays) - 1


@dataclasses.dataclass
class _TreeDecoder:
    """The inverse of `_TreeEncoder`."""

    arrays: Sequence[np.ndarray]

    def decode_layer(self, node: list[Any]) -> Any:
        name, fields = node
        if name not in layers.LAYERS:
            raise InputError(f"the model has the unknown layer {name!r:.60}; upgrade jhash")
        return layers.LAYERS[name](**self.decode_tree(fields))

    def decode_tree(self, node: Any) -> Any:
        match node:
            case None:
                return None
            case int():
                return self.arrays[node]
            case dict():
                return {key: self.decode_tree(child) for key, child in node.items()}
            case ["dict", items]:
                return {_convert_lists(key): self.decode_tree(child) for key, child in items}
            case ["tuple", children]:
                return tuple(map(self.decode_tree, children))
            case ["list", children]:
                return list(map(self.decode_tree, children))
            case ["layer", layer]:
                return self.decode_layer(layer)
            case ["static", value]:
                return _convert_lists(value)
        raise ValueError(f"unknown node {node!r}")


def _is_numeric(leaf: Any) -> bool:
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.number, jnp.bool))


def _convert_lists(value: Any) -> Any:
    """Restores the tuples of a hashable value that JSON has stored as lists."""
    return tuple(map(_convert_lists, value)) if isinstance(value, list) else value
