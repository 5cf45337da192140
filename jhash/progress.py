"""How long work reports progress without printing."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

# Long functions loop over `progress(steps)`. Pass `tqdm.tqdm` for a bar; `iter` is silent.
Progress = Callable[[Sequence[Any]], Iterable[Any]]
