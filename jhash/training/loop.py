"""The training loop: one pure program under a trace, and otherwise chunks run from the host."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jhash.errors import InputError
from jhash.model import Model
from jhash.progress import Progress
from jhash.runtime import threads
from jhash.runtime.devices import get_device_kind
from jhash.runtime.pytree import get_field_types, is_traced
from jhash.training.field_values import get_union_members
from jhash.training.input_validation import build_training_set, check_values, compute_checksums
from jhash.training.method import LoopState, Method, TrainingSet
from jhash.training.programs import (
    check_memory,
    compile_concurrently,
    finish_model,
    initialize_loop,
    read_training_set,
    run_chunk,
    run_steps,
)
from jhash.training.sanity_checks import choose_sanity_sample, warn_if_codes_degenerate
from jhash.training.sharding import RowSharding
from jhash.training.view_order import convert_view_names

# Target duration of a chunk of steps. Progress, checkpoints and signals are handled between chunks.
_CHUNK_SECONDS = 1.0


class Resumable(Protocol):
    """Saves and restores a run's state; see `jhash.Checkpoints`."""

    def resume(self, run: Any, loop: LoopState, layout: RowSharding) -> tuple[int, LoopState]: ...
    def save_if_due(self, step: int, loop: LoopState, layout: RowSharding) -> None: ...
    def defer_termination(self) -> contextlib.AbstractContextManager[None]: ...


def fit(
    method: Method,
    key: Array,
    features: Float[Any, "n ..."] | Mapping[str, Float[Any, "n ..."]],
    labels: Any = None,
    class_vectors: Float[Any, "c p"] | None = None,
    *,
    devices: Sequence[Any] | None = None,
    checkpoints: Resumable | None = None,
    progress: Progress = iter,
) -> Model:
    """Trains `method`, and returns its hash functions.

    Args:
        method: The hyperparameters, such as `jhash.RDMFH(bits=32)`.
        key: A JAX random key.
        features: For each view, by name, an array with a row for each item. A single array is the
            view "image". Where a method distinguishes an image view from a text view, names such
            as "photo" and "caption" decide, and otherwise the first view is the image.
        labels: Class ids, names or a multi-hot matrix. The id -1 means no label.
        class_vectors: A word vector for each class.
        devices: The devices to train on, for example `jax.devices()`. Rows are sharded over them.
        checkpoints: Saves the state during training, and resumes from it.
        progress: Wraps the steps, for example `tqdm.tqdm`.

    Under `jit`, `vmap` or `grad` only shapes are checked, and the last three are not used.
    """
    if not isinstance(method, Method):
        raise InputError(f"the method is {method!r}; pass an instance, such as jhash.ITQ(bits=64)")
    if not (
        hasattr(key, "dtype") and (key.shape or jnp.issubdtype(key.dtype, jax.dtypes.prng_key))
    ):
        raise InputError(f"the key is {key!r}; pass a random key, such as jax.random.key(0)")
    method.check()
    method = _convert_float_fields(method)
    inputs = build_training_set(method, features, labels, class_vectors)
    if is_traced(method, key, inputs):
        layout = RowSharding(inputs.rows)
        problem, loop = initialize_loop(method, key, read_training_set(inputs, layout), layout)
        if method.steps:
            loop = run_steps(method, problem, loop, 0, method.steps, layout)
        model, _ = finish_model(method, problem, loop, {}, layout)
    else:
        layout = RowSharding.build_for_devices(devices, inputs.rows)
        model = _run_host_loop(method, key, inputs, layout, checkpoints, progress)
    return model.replace(
        hashers=convert_view_names(model.hashers),
        codes=convert_view_names(model.codes),
        decoders=convert_view_names(model.decoders),
        method=type(method).__name__,
        bits=method.bits,
        shapes=tuple((str(view), tuple(rows.shape[1:])) for view, rows in inputs.views.items()),
    )


def _run_host_loop(
    method: Method,
    key: Array,
    inputs: TrainingSet,
    layout: RowSharding,
    checkpoints: Resumable | None,
    progress: Progress,
) -> Model:
    stream = method.create_stream(inputs, layout)
    resident_inputs = stream.sample if stream else inputs
    check_memory(method, key, resident_inputs, layout)
    data = read_training_set(resident_inputs, layout)
    check_values(resident_inputs, data, layout, method.accepts_missing_views)
    checksums = checkpoints and compute_checksums(data, layout)
    sample = choose_sanity_sample(inputs)
    features = {
        view: _read_rows(rows, sample.rows, inputs.get_converter(view))
        for view, rows in inputs.views.items()
    }
    key = layout.place(key)
    compile_concurrently(method, key, data, features, layout)
    problem, loop = initialize_loop(method, key, data, layout)
    del data
    completed, chunk_length = 0, 1
    if checkpoints is not None:
        run = method, key, (checksums, stream and np.uint32(stream.checksum))
        completed, loop = checkpoints.resume(run, loop, layout)
    with checkpoints.defer_termination() if checkpoints else contextlib.nullcontext():
        for step in progress(range(method.steps)):
            if step < completed:
                continue
            completed, start_time = min(step + chunk_length, method.steps), time.perf_counter()
            with threads.limit_blas_threads():
                if stream:
                    loop = stream.run_step(problem, loop, step)
                else:
                    loop = run_chunk(method, problem, loop, step, completed, layout)
                objective = np.asarray(layout.gather(loop.objective))
            if not np.isfinite(objective).all():
                raise _make_divergence_error(method, f"objective is not finite by step {completed}")
            if checkpoints is not None:
                checkpoints.save_if_due(completed, loop, layout)
            # All hosts must run the same chunks, and their clocks differ.
            if jax.process_count() == 1 and not stream:
                step_seconds = (time.perf_counter() - start_time) / (completed - step)
                chunk_length = max(1, int(_CHUNK_SECONDS / step_seconds))
    model, projections = layout.gather(finish_model(method, problem, loop, features, layout))
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model.hashers)):
        raise _make_divergence_error(method, "hash function is not finite")
    if projections:
        warn_if_codes_degenerate(
            type(method).__name__, sample, features, jax.device_get(projections)
        )
    return method.finalize_model(model)


def _read_rows(source: Any, indices: np.ndarray, convert: Any) -> np.ndarray:
    # Indexing a JAX array would compile a gather. On a CPU, a NumPy view of it is free.
    if isinstance(source, jax.Array) and source.is_fully_addressable and get_device_kind() == "cpu":
        source = np.asarray(source)
    return np.asarray(convert(source[indices]))


def _convert_float_fields(method: Method) -> Method:
    """A penalty given as 10 must share a compilation with one given as 10.0."""
    hints = get_field_types(type(method))
    values = {
        name: getattr(method, name) for name in hints if get_union_members(hints[name]) == [float]
    }
    return method.replace(**{name: x * 1.0 for name, x in values.items() if x is not None})


def _make_divergence_error(method: Method, symptom: str) -> InputError:
    return InputError(
        f"{type(method).__name__} diverged: its {symptom}; move the settings towards their defaults"
    )
