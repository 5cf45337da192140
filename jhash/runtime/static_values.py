"""JSON descriptions of static values, such as hyperparameters and flax modules."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np


def describe_value(value: Any) -> Any:
    """Returns `value` as JSON data that is equal in every process, so it has no addresses."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [describe_value(element) for element in value]
    if isinstance(value, Mapping):
        return {str(key): describe_value(element) for key, element in value.items()}
    if isinstance(value, functools.partial):
        return describe_value([value.func, value.args, value.keywords])
    if isinstance(value, type) or (callable(value) and not dataclasses.is_dataclass(value)):
        return getattr(value, "__name__", type(value).__name__)
    if dataclasses.is_dataclass(value):
        # Flax adds the fields parent and name to every module.
        names = [field.name for field in dataclasses.fields(value)]
        names = [name for name in names if name not in ("parent", "name")]
        fields = {name: describe_value(getattr(value, name)) for name in names}
        return {type(value).__name__: fields}
    if hasattr(value, "shape") and not isinstance(value, np.dtype):
        return np.asarray(value).tolist()
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
