"""The interface that every hashing method implements."""

import dataclasses
import math
import numbers
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Protocol, Self

import jax
from jaxtyping import Array, Bool, Float, Int

from jhash import limits
from jhash.errors import InputError, check_choice, check_count
from jhash.model import Model
from jhash.runtime.conversion import convert_network_input, convert_to_float
from jhash.runtime.pytree import Tree, get_field_types
from jhash.runtime.static_values import describe_value
from jhash.training.field_values import get_union_members, parse_field_value
from jhash.training.sharding import RowSharding

# Compiler options that let an optimiser update its arrays in place.
IN_PLACE_OPTIONS = {"xla_cpu_copy_insertion_use_region_analysis": True}


class TrainingSet(Tree):
    """The validated inputs of a method.

    Attributes:
        views: Float features by view: images first, texts last, otherwise in the caller's order.
        labels: 0/1, if the caller gave labels and the method uses them. A row may be all zero.
        class_vectors: A word vector for each class, if the caller gave them.
        network: Pretrained ResNet weights, if a deep method fine-tunes them.
        present: For a method that accepts missing views, whether each item has each view. A
            missing row of `views` is zero.
        validation: The rows that a deep method holds out. They are not in the other fields.
        raw_views: The views whose integers are not converted to floats, such as token ids.
        streamed_row_count: If the rows are streamed, their number. The arrays are then a sample.
        has_unlabelled_rows: Whether a row of `labels` is all zero. It is None unless the method's
            labels are optional, and given, and not traced.
        mesh: The devices over which the rows are sharded, if there are several.
    """

    views: dict[str, Float[Array, "n ..."]]
    labels: Float[Array, "n c"] | None = None
    class_vectors: Float[Array, "c p"] | None = None
    network: dict[str, Array] | None = None
    present: dict[str, Bool[Array, " n"]] | None = None
    validation: Any = None
    raw_views: tuple[str, ...] = ()
    streamed_row_count: int = 0
    has_unlabelled_rows: bool | None = None
    mesh: Any = dataclasses.field(default=None, metadata={"static": True})

    @property
    def rows(self) -> int:
        """The number of training rows."""
        return self.streamed_row_count or next(iter(self.views.values())).shape[0]

    @property
    def class_count(self) -> int:
        """The number of classes. Raises `InputError` if there are no labels."""
        if self.labels is None:
            raise InputError("the method uses labels, and labels is None; pass labels to fit")
        return self.labels.shape[1]

    def only_view(self) -> tuple[str, Float[Array, "n d"]]:
        """Returns the name and features of a one-view method's view."""
        (item,) = self.views.items()
        return item

    def get_converter(self, view: str) -> Callable[..., Any]:
        """Returns the function that converts rows of `view` to the dtype that the method takes."""
        return convert_network_input if view in self.raw_views else convert_to_float

    def select_rows(self, indices: Int[Array, " m"]) -> Self:
        """Returns the rows at `indices` of the views, the labels and the presence masks."""
        fields = {"views": self.views, "labels": self.labels, "present": self.present}
        return self.replace(**jax.tree.map(lambda rows: rows[indices], fields))


class LoopState(Tree):
    """Everything that a step changes."""

    state: Any
    objective: Float[Array, " steps"]


class RowStream(Protocol):
    """Runs steps from the host, on rows that are too large to keep on the devices."""

    sample: TrainingSet  # Replaces the whole training set as the argument of `init`.
    checksum: int

    def run_step(self, problem: Any, loop: LoopState, step: int) -> LoopState: ...


class Method(Tree):
    """A method's hyperparameters, and its three pure functions `init`, `step` and `finish`.

    Fields annotated `float` are leaves, so they can be mapped over and differentiated without a
    new compilation. The others are static.
    """

    bits: int = 64

    # The number of views or, with `max_views`, the minimum number.
    views: ClassVar[int] = 1
    max_views: ClassVar[int | None] = None
    # Whether an all-NaN row is accepted, and means that the item lacks that view.
    accepts_missing_views: ClassVar[bool] = False
    labels: ClassVar[Literal["needed", "optional", "unused"]] = "unused"
    # Whether `TrainingSet.labels` stays boolean, which takes a quarter of the memory.
    boolean_labels: ClassVar[bool] = False
    zero_shot: ClassVar[bool] = False
    # Whether the objective was reconstructed without the paper's text or the authors' code.
    is_reconstruction: ClassVar[bool] = False
    # The ranges of fields: built-in floats are at least 0, and counts at least 1, except as here.
    may_be_zero: ClassVar[tuple[str, ...]] = ()
    may_be_negative: ClassVar[tuple[str, ...]] = ()
    at_most_one: ClassVar[tuple[str, ...]] = ()

    @property
    def steps(self) -> int:
        """The number of steps: the field `iterations` or `epochs`, or 0 without a `step`."""
        if type(self).step is Method.step:
            return 0
        for name in ("iterations", "epochs"):
            if hasattr(self, name):
                return getattr(self, name)
        raise InputError(
            f"{type(self).__name__} defines step but no step count; add an int field named "
            "iterations or epochs, or override the property steps"
        )

    def init(self, key: Array, data: TrainingSet) -> tuple[Any, Any]:
        """Returns the problem, a pytree of everything constant, and the initial state."""
        raise NotImplementedError

    def step(self, problem: Any, state: Any) -> tuple[Any, Float[Array, ""]]:
        """Returns the next state, with the same shapes and dtypes, and the objective there."""
        raise NotImplementedError

    def finish(self, problem: Any, state: Any) -> Model:
        """Returns the hash functions, with any learned codes and diagnostics.

        A closed form needs only `init`, which returns its model and None.
        """
        return problem

    def prepare_inputs(self, inputs: TrainingSet) -> TrainingSet:
        """Validates or changes the inputs on the host, before their rows are read."""
        for view, rows in inputs.views.items():
            if len(rows.shape) > 2:
                raise InputError(
                    f"the {view} view has shape {rows.shape}, but {type(self).__name__} takes "
                    "features [n, d] and not raw images; embed them first, or use a deep method "
                    "such as csq or ucmhr"
                )
        return inputs

    def create_stream(self, inputs: TrainingSet, layout: RowSharding) -> RowStream | None:
        """Returns a stream over `inputs`, or None to keep all rows on the devices."""
        return None

    def finalize_model(self, model: Model) -> Model:
        """Changes the model on the host, where shapes may depend on values. Not run in a trace."""
        return model

    @classmethod
    def accepts_view_count(cls, view_count: int) -> bool:
        """Returns True if the method can be trained on `view_count` views."""
        return cls.views <= view_count <= (cls.max_views or cls.views)

    @classmethod
    def from_text(cls, settings: Mapping[str, str]) -> Self:
        """Returns the method whose fields have the command-line values in `settings`."""
        hints = get_field_types(cls)
        for name in settings:
            check_choice(f"{cls.__name__} setting", name, hints)
        values = {name: parse_field_value(name, settings[name], hints[name]) for name in settings}
        method = cls(**values)
        method.check()
        return method

    def describe_settings(self) -> dict[str, Any]:
        """Returns the value of each field as JSON data."""
        return {name: describe_value(getattr(self, name)) for name in get_field_types(type(self))}

    def check(self) -> None:
        """Raises `InputError` if a field is out of range."""
        for name, hint in get_field_types(type(self)).items():
            value, members = getattr(self, name), get_union_members(hint)
            if (value is None and members != [hint]) or isinstance(value, jax.core.Tracer):
                continue
            if len(members) == 1:
                self._check_field(name, value, members[0])
        if self.bits > limits.MAX_BITS:
            raise InputError(f"bits is {self.bits}; the limit is {limits.MAX_BITS}")
        check_count(f"{type(self).__name__}.views", self.views)
        check_count("the step count", self.steps, minimum=0)

    def _check_field(self, name: str, value: Any, hint: Any) -> None:
        if typing.get_origin(hint) is Literal:
            check_choice(name, value, typing.get_args(hint))
        if hint not in (int, float):
            return
        # A default is always in range, so its sign extends the range.
        default = getattr(type(self), name, None)
        default = default if isinstance(default, numbers.Real) else 1
        is_signed = name in self.may_be_negative or default < 0
        # Built-in fields are counts, weights and rates. Of a user's, only counts have a bound.
        owner = next((cls for cls in reversed(type(self).__mro__) if name in vars(cls)), type(self))
        is_signed |= (hint is float or default == 0) and not owner.__module__.startswith("jhash.")
        if hint is int:
            minimum = 0 if name in self.may_be_zero or default == 0 else 1
            check_count(name, value, minimum=-(2**31) if is_signed else minimum)
        elif value is None or isinstance(value, str) or not math.isfinite(value):
            raise InputError(f"{name} is {value!r}; give a finite number")
        elif name in self.at_most_one and not 0 <= value <= 1:
            raise InputError(f"{name} is {value!r}; give a number from 0 to 1")
        elif value < 0 and not is_signed:
            raise InputError(f"{name} is {value!r}; give a finite number of 0 or more")
