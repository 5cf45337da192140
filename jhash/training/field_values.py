"""Parsing command-line text as the value of a dataclass field."""

import re
import types
import typing
from typing import Any, Literal

from jhash.errors import InputError, check_choice

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}
# A plus sign separates elements where a comma already separates values, as in --vary.
_ELEMENT_SEPARATOR = re.compile(r",|(?<=[^eE,\s])\+")


def parse_field_value(name: str, text: str, hint: Any) -> Any:
    """Converts command-line text to a value of the annotated type.

    Args:
        name: The field's name, for error messages.
        text: For example "-0.5", "true", "none" for an optional field, or "1,2", "(1, 2)" or
            "1+2" for a tuple.
        hint: `bool`, `int`, `float`, `str`, a `Literal`, or a tuple or union of those.
    """
    origin, arguments, stripped = typing.get_origin(hint), typing.get_args(hint), text.strip()
    if origin in (types.UnionType, typing.Union):
        if types.NoneType in arguments and stripped.lower() in ("none", "null", ""):
            return None
        *first_members, last_member = get_union_members(hint)
        for member in first_members:
            try:
                return parse_field_value(name, text, member)
            except InputError:
                continue
        return parse_field_value(name, text, last_member)
    if origin is tuple:
        elements = _ELEMENT_SEPARATOR.split(stripped.strip("()[]"))
        elements = [element.strip(" '\"") for element in elements if element.strip()]
        hints = arguments[:1] * len(elements) if ... in arguments else arguments
        if len(hints) != len(elements):
            raise InputError(f"{name} is {text!r}; give {len(hints)} values, separated by commas")
        return tuple(map(parse_field_value, [name] * len(hints), elements, hints))
    if origin is Literal:
        choices = {str(choice): choice for choice in arguments}
        check_choice(name, stripped, choices)
        return choices[stripped]
    if hint is str:
        return text
    if hint not in _EXPECTED:
        raise InputError(f"{name} is {text!r}, but its type has no text form; set it in Python")
    try:
        return _BOOLEANS[stripped.lower()] if hint is bool else hint(stripped)
    except (KeyError, ValueError):
        raise InputError(f"{name} is {text!r}; give {_EXPECTED[hint]}") from None


def get_union_members(hint: Any) -> list[Any]:
    """Returns the members of the union `hint` other than None, or `[hint]` for any other type."""
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        return [member for member in typing.get_args(hint) if member is not types.NoneType]
    return [hint]
