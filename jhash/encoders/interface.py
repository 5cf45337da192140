"""The `Encoder` protocol, and the item validation and batch sizes that encoders share."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Shaped

from jhash.errors import InputError
from jhash.networks.pretrained import Pretrained
from jhash.progress import Progress
from jhash.runtime import devices
from jhash.runtime.batching import choose_batch_size

_ACCELERATOR_BATCH_FACTOR = 8


class Encoder(Protocol):
    """Maps items to one row of features each.

    An encoder may also define `encode_queries(items, progress)`, if it embeds queries differently
    from database items, and `encode_readable(paths, progress)`, to skip unreadable images.

    Attributes:
        view: "image" if the items are image paths, or "text" if they are strings.
        spec: The JSON from which `load_encoder` rebuilds the encoder; see `Pretrained.build_spec`.
    """

    view: str
    spec: str

    def __call__(
        self, items: Sequence[Any], progress: Progress = iter
    ) -> Shaped[np.ndarray, "n ..."]: ...


# The arguments are the checkpoint and the requested view, which a one-view factory may ignore.
type EncoderFactory = Callable[[Pretrained, str | None], Encoder]


def encode_queries(
    encoder: Encoder, items: Sequence[Any], progress: Progress = iter
) -> Shaped[np.ndarray, "n ..."]:
    """Returns one row for each of `items`, embedded as a query: with the query prompt, if any."""
    return getattr(encoder, "encode_queries", encoder)(items, progress)


def check_items(items: Sequence[Any], description: str, types: tuple[type, ...]) -> None:
    """Raises `InputError` unless `items` is a sequence of instances of `types`."""
    if isinstance(items, str | os.PathLike):
        raise InputError(f"items={str(items)[:60]!r} is one item; pass a list of {description}")
    for index, item in enumerate(items):
        if not isinstance(item, types):
            raise InputError(f"items[{index}] has type {type(item).__name__}; pass {description}")


def choose_encoder_batch_size(row_count: int, max_cpu_size: int) -> int:
    """Returns a power of two, up to `max_cpu_size` on a CPU and more on an accelerator."""
    factor = 1 if devices.get_device_kind() == "cpu" else _ACCELERATOR_BATCH_FACTOR
    return choose_batch_size(row_count, max_cpu_size * factor, growth_factor=2)
