"""Frozen dataclasses that are pytrees, and detection of JAX transformations."""

import dataclasses
import types
import typing
from typing import Any, Literal, Self, dataclass_transform

import jax
import jax.extend.core
import numpy

with jax.core.eval_context():
    _EAGER_TRACE_STATE = jax.extend.core.get_opaque_trace_state()


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Tree:
    """Subclasses are frozen dataclasses that `jit`, `vmap` and `grad` accept.

    Fields annotated `int`, `bool`, `str` or `Literal`, or as tuples of those, are static, since
    they decide shapes and branches. So is a `dataclasses.field(metadata={"static": True})`, also
    where a subclass redeclares it. All other fields, `float` among them, are leaves.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        marked = {
            field.name
            for base in filter(dataclasses.is_dataclass, cls.__mro__)
            for field in dataclasses.fields(base)
            if field.metadata.get("static")
        }
        hints = get_field_types(cls)
        static = [name for name, hint in hints.items() if name in marked or _is_static(hint)]
        leaves = [name for name in hints if name not in static]
        jax.tree_util.register_dataclass(cls, data_fields=leaves, meta_fields=static)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy in which the fields in `changes` have new values."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def get_field_types(cls: type) -> dict[str, Any]:
    """Returns the annotation of each field of the dataclass `cls`, in order."""
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def is_traced(*trees: Any) -> bool:
    """Returns True if a leaf of `trees` is a tracer, or if the call is inside `jit`."""
    if jax.extend.core.get_opaque_trace_state() == _EAGER_TRACE_STATE:
        return False
    # Inside jit, operations on constants are traced too, which `trees` alone would not show.
    leaves = [_make_scalar(), *jax.tree.leaves(trees)]
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def get_array_namespace(array: Any) -> Any:
    """Returns `jax.numpy` for a tracer, and otherwise NumPy, which has float64 and no compiler."""
    return jax.numpy if isinstance(array, jax.core.Tracer) else numpy


@jax.jit
def _make_scalar() -> jax.Array:
    return jax.numpy.zeros(())


def _is_static(hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin in (tuple, types.UnionType, typing.Union):
        parts = set(typing.get_args(hint)) - {..., types.NoneType}
        return all(map(_is_static, parts))
    return origin is Literal or hint in (int, bool, str)
