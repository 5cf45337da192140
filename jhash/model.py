"""A trained model, and the functions that map items to projections and codes."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from jhash import layers, ops
from jhash.data.encoder_spec import describe_spec, is_same_encoder
from jhash.data.lazy_arrays import get_source_row, release_pages
from jhash.errors import InputError, check_choice
from jhash.progress import Progress
from jhash.runtime import batching, devices, hosts
from jhash.runtime.conversion import make_non_finite_error, validate_features
from jhash.runtime.pytree import Tree, is_traced
from jhash.runtime.static_values import describe_value

# Input values in one batch. On a CPU a batch fits in cache; an accelerator needs larger ones.
_BATCH_VALUE_COUNT = {"cpu": 2**20, "accelerator": 2**24}
_MAX_BATCH_SIZE = {"cpu": 2**11, "accelerator": 2**16}
# A network's activations are far larger than its inputs.
_NETWORK_BATCH_DIVISOR = 8
# Annealing amplifies rounding errors, and XLA rounds the products of smaller batches differently.
_MIN_ANNEALED_BATCH_SIZE = 64
# The pages of a memory-mapped input are released once in this many batches.
_PAGE_RELEASE_INTERVAL = 16


class Model(Tree):
    """One hash function for each view, and the results of training.

    Attributes:
        hashers: The layers of each view.
        codes: The packed codes that training assigned to its rows, by view, if the method has any.
        diagnostics: Values to report, such as a penalty that the method selected.
        objective: The objective after each step.
        method: The name of the method's class.
        bits: The code length.
        shapes: The shape of one item of each view.
        encoders: For views that `embed` produced, the spec of the image or text encoder.
        origin: For a model from a launcher, JSON that identifies its data and its split.
        decoders: For views whose codes can be decoded, layers from -1/+1 codes to vectors.

    A method's `finish` sets `hashers`, `codes`, `diagnostics` and `decoders`; `fit` sets the rest.
    """

    hashers: dict[str, layers.Hasher]
    codes: dict[str, UInt8[Array, "n bytes"]] = dataclasses.field(default_factory=dict)
    diagnostics: dict[str, Array] = dataclasses.field(default_factory=dict)
    objective: Float[Array, " steps"] = dataclasses.field(default_factory=lambda: jnp.zeros(0))
    method: str = ""
    bits: int = 0
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    encoders: tuple[tuple[str, str], ...] = ()
    origin: str = ""
    decoders: dict[str, layers.Hasher] = dataclasses.field(default_factory=dict)

    def resolve_view(self, name: str | None) -> str:
        """Returns the validated view `name`, or the only view if `name` is None."""
        if name is None:
            if len(self.hashers) > 1:
                raise InputError(f"the model has the views {', '.join(self.hashers)}; name one")
            return next(iter(self.hashers))
        check_choice("view", name, self.hashers)
        return name

    def check_encoder(self, view: str, spec: str | None) -> None:
        """Raises `InputError` if `view` was trained on features of an encoder other than `spec`."""
        training_spec = dict(self.encoders).get(view)
        if training_spec and spec and not is_same_encoder(training_spec, spec):
            raise InputError(
                f"the {view} features come from {describe_spec(spec)}, but the model was trained "
                f"on {describe_spec(training_spec)}; embed them with that encoder, or index them "
                "with --input"
            )

    def compute_fingerprint(self) -> str:
        """Returns a digest of the hashers: view names, layer types, static fields and arrays."""
        leaves, structure = jax.tree.flatten({v: tuple(h) for v, h in self.hashers.items()})
        digest = hashlib.sha256(json.dumps(_describe_structure(structure)).encode())
        for leaf in map(np.asarray, leaves):
            dtype = np.int64 if leaf.dtype.kind in "biu" else np.float32
            digest.update(str(leaf.shape).encode() + leaf.astype(dtype).tobytes())
        return digest.hexdigest()[:16]


def _describe_structure(structure: Any) -> Any:
    node_type, static_values = structure.node_data() or (None, None)
    children = map(_describe_structure, structure.children())
    return [describe_value(node_type), describe_value(static_values), *children]


def project(
    model: Model, features: Float[Any, "n ..."], view: str | None = None
) -> Float[Array, "n bits"]:
    """Returns the real values whose signs are the codes. Differentiable in `model` and `features`.

    Args:
        model: A trained model.
        features: One row for each item. A single item gives a result without the batch axis.
        view: The view of `features`. It is optional if the model has one view.
    """
    return jnp.asarray(_apply_hasher(_project_rows, model, features, view, iter))


def encode(
    model: Model,
    features: Float[Any, "n ..."],
    view: str | None = None,
    *,
    progress: Progress = iter,
) -> UInt8[Any, "n bytes"]:
    """Returns packed codes, equal to `np.packbits(project(model, features, view) > 0, axis=-1)`.

    Outside a trace the codes are a NumPy array, and `features` is read in batches on all local
    devices, so it may be memory-mapped and larger than memory.

    Args:
        model: A trained model.
        features: One row for each item. A single item gives a result without the batch axis.
        view: The view of `features`. It is optional if the model has one view.
        progress: Wraps the list of batches, for example `tqdm.tqdm`.
    """
    return _apply_hasher(_encode_rows, model, features, view, progress)


def reconstruct_vectors(
    model: Model, codes: UInt8[Any, "n bytes"], view: str | None = None
) -> Float[Array, "n d"]:
    """Returns the vectors that `codes` approximate, for a method that learns a decoder.

    Args:
        model: A trained model with `decoders`.
        codes: Packed codes from `encode`. A single code gives a result without the batch axis.
        view: The view to reconstruct. It is optional if the model has one view.
    """
    view = model.resolve_view(view)
    if view not in model.decoders:
        raise InputError(f"the {model.method} model has no decoder; train the additive method")
    codes = codes if isinstance(codes, jax.Array) else np.asarray(codes)
    byte_count = -(-model.bits // 8)
    if codes.dtype != np.uint8 or codes.ndim not in (1, 2) or codes.shape[-1] != byte_count:
        raise InputError(
            f"codes is {codes.dtype} with shape {codes.shape}; expected uint8 with shape "
            f"(n, {byte_count}), as encode returns"
        )
    if codes.ndim == 1:
        return reconstruct_vectors(model, codes[None], view)[0]
    return _decode_rows(model.decoders[view], codes, model.bits)


@functools.partial(devices.jit_outermost, static_argnums=2)
def _decode_rows(decoder: layers.Hasher, codes: Array, bit_count: int) -> Float[Array, "n d"]:
    return layers.apply_layers(decoder, ops.unpack(codes, bit_count))


@devices.jit_outermost
def _project_rows(hasher: layers.Hasher, rows: Array) -> tuple[Float[Array, "n bits"], Array]:
    """Returns the projections, and whether each row's input and output are finite."""
    rows = layers.convert_rows(hasher, rows)
    values = layers.apply_layers_in_batches(hasher, rows)
    # NaN and infinity propagate through a sum, the fastest reduction, and through linear layers.
    is_linear = all(isinstance(layer, layers.Centre | layers.Affine) for layer in hasher)
    return values, jnp.isfinite(values.sum(1) + (0 if is_linear else rows.sum(range(1, rows.ndim))))


@devices.jit_outermost
def _encode_rows(hasher: layers.Hasher, rows: Array) -> tuple[UInt8[Array, "n bytes"], Array]:
    values, is_finite = _project_rows(hasher, rows)
    return ops.pack(values), is_finite


def _apply_hasher(
    function: Callable[[layers.Hasher, Any], tuple[Array, Array]],
    model: Model,
    features: Any,
    view: str | None,
    progress: Progress,
) -> Any:
    """Validates `features`, and applies `function` in batches on all devices and hosts."""
    view = model.resolve_view(view)
    hasher, item_shape = model.hashers[view], dict(model.shapes)[view]
    if _is_single_item(features, item_shape):
        item = features if isinstance(features, jax.Array) else np.asarray(features)
        return _apply_hasher(function, model, item[None], view, progress)[0]
    features = validate_features(features, f"the {view} features")
    if features.shape[1:] != item_shape:
        raise InputError(
            f"the {view} features have shape {features.shape}, but the model was trained on items "
            f"of shape {item_shape}; pass one row for each item, from the encoder used in training"
        )
    if is_traced(hasher, features):
        return function(hasher, features)[0]

    local_rows = hosts.get_row_partition(features.shape[0])
    max_size = _get_max_batch_size(hasher, item_shape)
    is_annealed = any(isinstance(layer, layers.AnnealedSigns) for layer in hasher)
    min_size = _MIN_ANNEALED_BATCH_SIZE if is_annealed else 0
    batch_size = batching.choose_batch_size(max(len(local_rows), min_size), max_size)
    replicas = devices.replicate_to_devices(hasher, -(-len(local_rows) // batch_size))

    def run_batch(batch: batching.Batch) -> np.ndarray:
        rows = layers.convert_rows(hasher, features[batch.start : batch.stop], keep_small=True)
        rows = batching.pad_rows(rows, batch.size)
        if (batch.number + 1) % _PAGE_RELEASE_INTERVAL == 0:
            release_pages(features)
        output, is_finite = jax.device_get(function(replicas[batch.number % len(replicas)], rows))
        if not is_finite[: batch.row_count].all():
            row_index = get_source_row(features, batch.start + is_finite.argmin())
            raise make_non_finite_error(row_index, view)
        return output

    parts = hosts.gather_arrays(batching.map_batches(run_batch, local_rows, batch_size, progress))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _is_single_item(features: Any, item_shape: tuple[int, ...]) -> bool:
    if isinstance(features, list | tuple) and features:  # Converting a whole batch would be slow.
        return (len(features), *np.shape(features[0])) == item_shape
    return getattr(features, "shape", None) == item_shape and not hasattr(features, "tocsr")


def _get_max_batch_size(hasher: layers.Hasher, item_shape: tuple[int, ...]) -> int:
    kind = devices.get_device_kind()
    has_network = any(isinstance(layer, layers.FlaxNetwork) for layer in hasher)
    limit = _MAX_BATCH_SIZE[kind] // (_NETWORK_BATCH_DIVISOR if has_network else 1)
    return min(max(_BATCH_VALUE_COUNT[kind] // math.prod(item_shape), 1), limit)
