"""The three compiled programs of `fit`: initialisation, a chunk of steps, and the model."""

import math
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jhash import layers, limits, ops
from jhash.model import Model
from jhash.runtime import threads
from jhash.runtime.conversion import convert_to_float
from jhash.runtime.devices import jit_outermost
from jhash.training.method import IN_PLACE_OPTIONS, LoopState, Method, TrainingSet
from jhash.training.sharding import RowSharding


def read_training_set(inputs: TrainingSet, layout: RowSharding) -> TrainingSet:
    """Returns `inputs` with its arrays on the devices."""
    vectors, validation = inputs.class_vectors, inputs.validation
    return inputs.replace(
        views={
            view: layout.read(rows, inputs.get_converter(view))
            for view, rows in inputs.views.items()
        },
        labels=None if inputs.labels is None else layout.read(inputs.labels),
        class_vectors=None if vectors is None else convert_to_float(vectors),
        network=layout.place(inputs.network),
        validation=validation and read_training_set(validation, layout),
    )


@ops.precise
def _initialize_loop(
    method: Method, key: Array, data: TrainingSet, layout: RowSharding
) -> tuple[Any, LoopState]:
    data = _convert_training_set(method, layout.trim(data)).replace(mesh=layout.mesh)
    problem, state = method.init(key, data)
    # A weak type would become strong in the first step, and the second would compile again.
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(jnp.asarray(leaf).dtype), state)
    return layout.pad((problem, LoopState(state, jnp.zeros(method.steps))))


@ops.precise
def run_steps(
    method: Method, problem: Any, loop: LoopState, start: int, stop: int, layout: RowSharding
) -> LoopState:
    """Runs steps `start` to `stop`. With static bounds this is a scan, which `grad` accepts."""
    problem, loop = layout.trim((problem, loop))

    def run_step(step: Array, loop: LoopState) -> LoopState:
        state, objective = method.step(problem, loop.state)
        return LoopState(state, loop.objective.at[step].set(objective))

    return layout.pad(jax.lax.fori_loop(start, stop, run_step, loop))


@ops.precise
def _finish_model(
    method: Method, problem: Any, loop: LoopState, sample: dict[str, Array], layout: RowSharding
) -> tuple[Model, dict[str, Array]]:
    """Also projects `sample`, which saves the sanity check a compilation for each view."""
    problem, loop = layout.trim((problem, loop))
    model = method.finish(problem, loop.state).replace(objective=loop.objective)
    projections = {
        view: layers.apply_layers_in_batches(hasher, layers.convert_rows(hasher, sample[view]))
        for view in sample
        if (hasher := model.hashers.get(view)) is not None
    }
    return layout.pad((model, projections))


initialize_loop = jit_outermost(_initialize_loop, static_argnames="layout")
# The bounds are traced, so chunks of any length share one compilation.
run_chunk = jit_outermost(
    run_steps, IN_PLACE_OPTIONS, static_argnames="layout", donate_argnames="loop"
)
finish_model = jit_outermost(_finish_model, static_argnames="layout")
_compiled_jaxprs: weakref.WeakSet[Any] = weakref.WeakSet()


def _convert_training_set(method: Method, data: TrainingSet) -> TrainingSet:
    """Converts narrow dtypes to floats, and missing rows to zeros and a presence mask."""
    views = {view: data.get_converter(view)(rows) for view, rows in data.views.items()}
    present = None
    if method.accepts_missing_views:
        present = {view: ~jnp.isnan(rows).all(1) for view, rows in views.items()}
        views = {view: jnp.where(present[view][:, None], rows, 0) for view, rows in views.items()}
    keeps_labels = data.labels is None or method.boolean_labels
    return data.replace(
        views=views,
        present=present,
        labels=data.labels if keeps_labels else convert_to_float(data.labels),
        validation=data.validation and _convert_training_set(method, data.validation),
    )


def trace_initialization(
    method: Method, key: Array, inputs: TrainingSet, layout: RowSharding | None = None
) -> Any:
    """Traces `method.init` on the shapes and dtypes of `inputs`, without reading them."""
    shapes = read_training_set(inputs, _ShapeReader(inputs.rows))
    return initialize_loop.trace(method, key, shapes, layout or RowSharding(inputs.rows))


def check_memory(method: Method, key: Array, inputs: TrainingSet, layout: RowSharding) -> None:
    """Raises `InputError` if the peak memory, estimated from shapes alone, exceeds the capacity."""

    def count_bytes(tree: Any) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    # Without a mesh this is the trace that training uses, so it costs nothing.
    traced = trace_initialization(method, key, inputs, None if layout.mesh else layout)
    problem, loop = traced.out_info
    # A step's temporaries are about as large as its state, and those of `init` as its problem.
    resident_bytes = count_bytes(traced.args_info) + count_bytes(problem) + 2 * count_bytes(loop)
    temporary_bytes, capacity = count_bytes(problem), layout.get_memory_capacity()
    # Some methods need several times that. The compiler's figure is used where it could matter.
    if 1 / 8 < (resident_bytes + temporary_bytes) / capacity <= 1:
        temporary_bytes = traced.lower().compile().memory_analysis().temp_size_in_bytes
    limits.check_memory(
        f"{type(method).__name__} on {layout.rows:,} rows",
        resident_bytes + temporary_bytes,
        "train on fewer rows (--train_rows), or with smaller settings",
        capacity,
    )


def compile_concurrently(
    method: Method, key: Array, data: TrainingSet, sample: dict[str, Any], layout: RowSharding
) -> None:
    """Compiles the three programs in threads, so that the first call waits only for the slowest.

    The calls that follow find them in JAX's caches. With a mesh, the shardings of one program's
    inputs are unknown until the previous one is compiled, so nothing is done.
    """
    if layout.mesh or threads.CORE_COUNT == 1:
        return
    traced = initialize_loop.trace(method, key, data, layout)
    if traced.jaxpr in _compiled_jaxprs:
        return
    sharding = key.sharding if layout.device else None
    problem, loop = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type
        ),
        traced.out_info,
    )
    lowerings = [traced.lower, lambda: finish_model.lower(method, problem, loop, sample, layout)]
    if method.steps and not data.streamed_row_count:
        lowerings.insert(1, lambda: run_chunk.lower(method, problem, loop, 0, 1, layout))
    list(threads.map_in_threads(lambda lower: lower().compile(), lowerings))
    _compiled_jaxprs.add(traced.jaxpr)


class _ShapeReader(RowSharding):
    """Gives the shape and dtype that each array would have on the devices, without reading it."""

    def read(self, source: Any, convert: Any = convert_to_float) -> jax.ShapeDtypeStruct:
        dtype = convert(np.zeros((0, *source.shape[1:]), source.dtype), keep_small=True).dtype
        return jax.ShapeDtypeStruct(source.shape, dtype)

    def place[T](self, tree: T) -> T:
        return tree
