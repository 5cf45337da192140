"""One calling convention for any flax.linen module that serves as a hash network."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash.errors import InputError
from jhash.networks.convolution import intercept_convolution

# The usual names of the mode flag, and the value of each during training.
_MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class NetworkOutput(NamedTuple):
    """A batch's last hidden layer and outputs, and the updated non-parameter collections."""

    hidden: Float[Array, "m h"]
    outputs: Float[Array, "m bits"]
    state: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class HashNetwork:
    """`module` followed by a linear head with `bits` outputs.

    A module with a field `bits` gets that value and has no head. It returns the outputs, or the
    pair (last hidden layer, outputs).
    """

    module: nn.Module
    bits: int

    def init(self, key: Array, inputs: Array) -> dict[str, Any]:
        """Returns the initial variables, as plain dicts, for a batch like `inputs`."""
        # Some modules create batch norm or dropout layers only in training mode.
        keys = {"params": key, "dropout": jax.random.fold_in(key, 1)}
        variables = self._build_module().init(keys, inputs, **self._get_arguments(True, None))
        return {name: dict(variables[name]) for name in variables if name != "intermediates"}

    def apply(
        self,
        variables: dict[str, Any],
        inputs: Array,
        key: Array | None = None,
        dropout: Any = None,
    ) -> NetworkOutput:
        """Runs the network: in training mode with `key`, and otherwise in inference mode.

        `dropout` is passed to a module whose `__call__` has a parameter of that name.
        """
        module, arguments = self._build_module(), self._get_arguments(key is not None, dropout)
        state: Any = {name: values for name, values in variables.items() if name != "params"}
        if key is not None:
            keys = {"dropout": key, "params": jax.random.fold_in(key, 1)}
            with nn.intercept_methods(intercept_convolution):
                result, state = module.apply(
                    variables, inputs, **arguments, rngs=keys, mutable=list(state)
                )
        else:
            try:
                result = module.apply(variables, inputs, **arguments)
            except (flax.errors.ModifyScopeVariableError, flax.errors.InvalidRngError):
                raise InputError(
                    f"{self._name} updates batch statistics or draws random numbers during "
                    "inference; give its __call__ a parameter `train`, and pass `not train` as "
                    "use_running_average and deterministic"
                ) from None
        hidden, outputs = result if isinstance(result, tuple) else (result, result)
        if outputs.shape != (len(inputs), self.bits):
            raise InputError(
                f"{self._name} has a field bits={self.bits}, but returned shape {outputs.shape} "
                f"for {len(inputs)} items; return [items, bits]"
            )
        return NetworkOutput(hidden, outputs.astype(float), state)

    @property
    def _name(self) -> str:
        return type(self.module).__name__

    def _build_module(self) -> nn.Module:
        if _has_bits_field(self.module):
            return self.module.clone(bits=self.bits)
        return _WithLinearHead(self.module, self.bits)

    def _get_arguments(self, is_training: bool, dropout: Any) -> dict[str, Any]:
        parameters = inspect.signature(type(self.module).__call__).parameters
        arguments = {name: is_training == value for name, value in _MODE_FLAGS.items()}
        if is_training and dropout is not None:
            arguments["dropout"] = dropout
        return {name: value for name, value in arguments.items() if name in parameters}


class _WithLinearHead(nn.Module):
    backbone: nn.Module
    bits: int

    @nn.compact
    def __call__(self, inputs: Array, **arguments: Any) -> tuple[Array, Array]:
        hidden = self.backbone(inputs, **arguments)
        if not isinstance(hidden, jax.Array):
            raise InputError(
                f"{type(self.backbone).__name__} returned a {type(hidden).__name__}; return one "
                "array with a row for each item"
            )
        hidden = jnp.reshape(hidden, (len(inputs), -1))
        return hidden, nn.Dense(self.bits, name="hash")(hidden)


def create_network(module_class: type[nn.Module]) -> nn.Module:
    """Instantiates `module_class` with its defaults. Training sets a field named `bits`."""
    try:
        return module_class(**{"bits": 0} if _has_bits_field(module_class) else {})
    except TypeError as error:
        raise InputError(f"{error}; give every field of the network a default") from None


def make_hashable(value: Any) -> Any:
    """Returns a module with its lists as tuples, recursively, so that it can be static."""
    if isinstance(value, list) or type(value) is tuple:
        return tuple(map(make_hashable, value))
    if type(value) is dict:
        return flax.core.FrozenDict({name: make_hashable(value[name]) for name in value})
    if not isinstance(value, nn.Module):
        return value
    names = [field.name for field in dataclasses.fields(value) if field.init]
    fields = {name: getattr(value, name) for name in names if name not in ("parent", "name")}
    try:
        hash(value)
    except TypeError:
        return value.clone(**{name: make_hashable(field) for name, field in fields.items()})
    return value


def _has_bits_field(module: Any) -> bool:
    return any(field.name == "bits" for field in dataclasses.fields(module))
