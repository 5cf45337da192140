"""The order of views, which decides the view that a setting such as `image_weight` applies to."""

import re
from collections.abc import Iterable
from typing import Self

_IMAGE_WORDS = ("image", "img", "photo", "picture", "pic", "pixel", "visual", "vision", "frame")
_TEXT_WORDS = ("text", "txt", "caption", "tag", "word", "sentence", "title", "description", "token")
_ROLE_RANKS = dict.fromkeys(_IMAGE_WORDS, -1) | dict.fromkeys(_TEXT_WORDS, 1)


class ViewName(str):
    """A view's name that sorts by `rank`, and otherwise is equal to the plain string.

    JAX sorts the keys of every dict that it flattens. With these keys, any dict that a method
    builds from its views keeps their order through `jit`, `scan` and `tree.map`.
    """

    rank: int

    def __new__(cls, name: str, rank: int = 0) -> Self:
        view = super().__new__(cls, name)
        view.rank = rank
        return view

    def __lt__(self, other: str) -> bool:
        return self.rank < other.rank if isinstance(other, ViewName) else super().__lt__(other)


def order_views(names: Iterable[str]) -> list[ViewName]:
    """Returns `names` with images first, texts last, and otherwise in the order given."""
    return [ViewName(name, rank) for rank, name in enumerate(sorted(names, key=_get_role_rank))]


def convert_view_names[T](values: dict[str, T]) -> dict[str, T]:
    """Returns `values` with plain strings as keys, in the order that JAX gives those."""
    return {view: values[view] for view in sorted(map(str, values))}


def _get_role_rank(name: str) -> int:
    """The last word with a role decides, so "image_captions" is a text."""
    words = [word.lower().removesuffix("s") for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]
    return next((_ROLE_RANKS[word] for word in reversed(words) if word in _ROLE_RANKS), 0)
