"""Timing jhash and its peers alternately in one process, after checking that they agree."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import threadpoolctl

from jhash.runtime.threads import CORE_COUNT

# OpenMP and BLAS threads busy-wait after their work, and would slow the next measurement.
_SETTLE_SECONDS = 0.1
# A run longer than this needs no warm-up, and is not repeated.
_LONG_SECONDS = 5.0

HEADER = (
    "| work | jhash | first call | fastest peer | ratio | other peers |\n|---|---|---|---|---|---|"
)


class Comparison(NamedTuple):
    """Best times in seconds. `first` is jhash's first call, which includes any compilation."""

    work: str
    ours: float
    first: float
    peers: dict[str, float]

    def format_row(self) -> str:
        cells = [self.work, format_seconds(self.ours), format_seconds(self.first), "", "", ""]
        if self.peers:
            (name, best), *others = sorted(self.peers.items(), key=lambda item: item[1])
            cells[3:5] = f"{name} {format_seconds(best)}", f"**{_format_ratio(best / self.ours)}**"
            cells[5] = ", ".join(f"{name} {_format_ratio(t / self.ours)}" for name, t in others)
        return f"| {' | '.join(cells)} |"


def time_call(work: Callable[[], Any], calls: int = 1) -> tuple[float, Any]:
    """Returns the mean seconds of `calls` consecutive calls of `work`, and the last result."""
    time.sleep(_SETTLE_SECONDS)
    start = time.perf_counter()
    for _ in range(calls):
        result = jax.block_until_ready(work())
    return (time.perf_counter() - start) / calls, result


def compare(
    work: str,
    ours: Callable[[], Any],
    peers: dict[str, Callable[[], Any]],
    agree: Callable[[Any, Any], bool],
    repeats: int = 3,
    thread_counts: Sequence[int] = (CORE_COUNT, 1),
    calls: int = 1,
) -> Comparison:
    """Times `ours` and each of `peers`, the latter with the best of `thread_counts`.

    `agree(our result, peer's result)` must be true. A peer's first call is a warm-up, unless it is
    so long that this makes no difference. Each measurement is the mean of `calls` calls.
    """
    first, result = time_call(ours)

    def time_peer(name: str, thread_count: int) -> tuple[float, Any]:
        with threadpoolctl.threadpool_limits(thread_count):
            return time_call(peers[name], calls)

    best = {}
    for name in peers:
        best[name, thread_counts[0]], peer_result = time_peer(name, thread_counts[0])
        if not agree(result, peer_result):
            raise AssertionError(f"{work}: jhash and {name} disagree")
        for thread_count in dict.fromkeys(thread_counts[1:]):
            best[name, thread_count] = time_peer(name, thread_count)[0]
    our_best = first
    for _ in range(repeats):
        our_best = min(our_best, time_call(ours, calls)[0])
        for key, seconds in best.items():
            if seconds < min(_LONG_SECONDS, 1.5 * min(best.values())):
                best[key] = min(seconds, time_peer(*key)[0])
    by_peer = {name: min(t for key, t in best.items() if key[0] == name) for name in peers}
    return Comparison(work, our_best, first, by_peer)


def warm_up[T](work: Callable[[], T]) -> Callable[[], T]:
    """Calls `work` once and returns it, for a peer whose first call compiles."""
    work()
    return work


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio >= 1 else f"{ratio:.2f}x"
