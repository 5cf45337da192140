"""The stored form of the flax module in a `FlaxNetwork` layer.

A saved model holds no code. A built-in module is rebuilt from its class name and fields. A
user-defined one is an argument of `load`, and must reproduce the outputs that were saved for a
fixed input, so that a module whose code has changed cannot silently produce other codes.
"""

import contextlib
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jhash import layers
from jhash.errors import InputError
from jhash.runtime import devices
from jhash.runtime.static_values import describe_value

# The accepted median error, relative to the mean magnitude of the outputs. The larger one allows
# for bfloat16 on other hardware, and applies if the class name and all fields are unchanged.
_TOLERANCE, _SAME_FIELDS_TOLERANCE = 1e-4, 3e-2

_apply_layers = devices.jit_outermost(layers.apply_layers)


def describe_networks(hasher: layers.Hasher, item_shape: tuple[int, ...]) -> layers.Hasher:
    """Returns `hasher` with each flax module replaced by its JSON description."""

    def describe_layer(index: int, layer: layers.Layer) -> layers.Layer:
        if not isinstance(layer, layers.FlaxNetwork):
            return layer
        ((name, fields),) = describe_value(layer.network).items()
        description = {"class": name, "fields": fields}
        if not _is_builtin(layer.network, description):
            description["outputs"] = _compute_outputs(hasher[: index + 1], item_shape).tolist()
        return layer.replace(network=description)

    return tuple(describe_layer(index, layer) for index, layer in enumerate(hasher))


def restore_networks(
    hasher: layers.Hasher, item_shape: tuple[int, ...], networks: Sequence[Any]
) -> layers.Hasher:
    """Reverses `describe_networks`, taking each user-defined module from `networks`."""
    restored: layers.Hasher = ()
    for layer in hasher:
        if isinstance(layer, layers.FlaxNetwork):
            if "outputs" in layer.network:
                layer = _select_network(restored, layer, item_shape, networks)
            else:
                layer = layer.replace(network=_build_builtin(layer.network))
        restored += (layer,)
    return restored


def _is_builtin(module: Any, description: dict[str, Any]) -> bool:
    from jhash.networks.registry import NETWORKS

    is_registered = NETWORKS.get(description["class"]) is type(module)
    return is_registered and _build_builtin(description) == module


def _build_builtin(description: dict[str, Any]) -> Any:
    from jhash.networks.flax_modules import make_hashable
    from jhash.networks.registry import NETWORKS

    if description["class"] not in NETWORKS:
        raise InputError(f"the network {description['class']!r:.60} is unknown; upgrade jhash")
    return make_hashable(NETWORKS[description["class"]](**description["fields"]))


def _select_network(
    previous_layers: layers.Hasher,
    layer: layers.FlaxNetwork,
    item_shape: tuple[int, ...],
    networks: Sequence[Any],
) -> layers.FlaxNetwork:
    """Returns `layer` with the module of `networks` that reproduces its saved outputs."""
    import flax.linen as nn

    from jhash.networks.flax_modules import make_hashable

    name, fields = layer.network["class"], layer.network["fields"]
    expected = np.array(layer.network["outputs"])
    signature = f"{name}({', '.join(f'{k}={json.dumps(v)}' for k, v in fields.items()):.200})"
    if not isinstance(networks, Sequence) or not all(isinstance(m, nn.Module) for m in networks):
        raise InputError(f"networks is {networks!r:.80}; pass a tuple such as ({name}(),)")
    if not networks:
        raise InputError(
            f"the model uses the user-defined network {signature}, and holds no code; supply it "
            f"with networks=({name}(),), or with --network=file.py:{name}"
        )
    modules = [make_hashable(module) for module in networks]
    if "bits" in fields:  # Training overrides this field, so its value is arbitrary.
        modules = [m.clone(bits=fields["bits"]) if hasattr(m, "bits") else m for m in modules]
    matching = [module for module in modules if describe_value(module) == {name: fields}]
    for module in matching or modules:
        candidate = layer.replace(network=module)
        tolerance = _SAME_FIELDS_TOLERANCE if matching else _TOLERANCE
        with contextlib.suppress(Exception):  # Another architecture fails on the variables.
            errors = np.abs(_compute_outputs((*previous_layers, candidate), item_shape) - expected)
            if np.median(errors) <= tolerance * np.abs(expected).mean():
                return candidate
    raise InputError(
        f"the model was trained with the network {signature}, and no supplied network reproduces "
        "its outputs; pass one with the same code and fields"
    )


def _compute_outputs(hasher: layers.Hasher, item_shape: tuple[int, ...]) -> np.ndarray:
    """Returns the outputs for one fixed item. That item is part of the stored format."""
    dtype = hasher[0].dtype if isinstance(hasher[0], layers.FlaxNetwork) else "float32"
    values: np.ndarray = ((np.arange(math.prod(item_shape)) + 17) ** 2 % 251).reshape(
        1, *item_shape
    )
    if "float" in dtype:
        values = (values + 1) / 251  # Positive, in case the network takes a logarithm.
    elif dtype != "uint8":
        values %= 2  # Token ids must lie inside any vocabulary.
    outputs = _apply_layers(hasher, layers.convert_rows(hasher, values.astype(dtype)))
    return np.nan_to_num(np.asarray(outputs[0], np.float64))
