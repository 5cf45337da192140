"""The error for invalid input, the warning for doubtful results, and common argument checks."""

import importlib.util
import numbers
from collections.abc import Collection


class InputError(ValueError):
    """Invalid input. The message is one line that names the parameter, its value and the fix."""


class JhashWarning(UserWarning):
    """A result is valid but probably useless, for example because all codes are equal."""


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raises `InputError`, with the list of `choices`, if `value` is not one of them."""
    if value not in choices:
        raise InputError(f"unknown {name} {value!r}; choose from {', '.join(map(str, choices))}")


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Returns `value` as an int, or raises `InputError` unless it is an integer >= `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} is {value!r}; give a whole number of {minimum} or more")
    return int(value)


def require_extra(extra: str, *modules: str) -> None:
    """Raises `InputError`, with the install command for `extra`, if one of `modules` is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(f'{module} is not installed; run: pip install "jhash[{extra}]"')
