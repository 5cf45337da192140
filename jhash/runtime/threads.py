"""Thread pools: the one that runs batches, and those of the native BLAS libraries."""

import collections
import functools
import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax
import threadpoolctl

from jhash import limits

CORE_COUNT = limits.get_core_count()
_THREAD_PREFIX = "jhash-batch"


def map_in_threads[T, R](function: Callable[[T], R], tasks: Sequence[T]) -> Iterator[R]:
    """Yields `function(task)` in order, with a bounded number of tasks in flight.

    XLA runs a loop on one core, and both XLA and NumPy release the GIL, so threads use the other
    cores and overlap reading with computing. A nested call runs in the calling thread.
    """
    if len(tasks) <= 1 or threading.current_thread().name.startswith(_THREAD_PREFIX):
        yield from map(function, tasks)
        return
    x64 = jax.enable_x64.value

    def run_task(task: T) -> R:
        with jax.enable_x64(x64):  # The caller's mode may be thread-local.
            return function(task)

    # Executor.map(buffersize=) does this from Python 3.14 on; the source also runs on 3.12.
    pending: collections.deque[Future[R]] = collections.deque()
    for task in tasks:
        pending.append(_get_thread_pool().submit(run_task, task))
        if len(pending) > 4 * CORE_COUNT:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Limits BLAS and LAPACK to one thread, for loops with a small factorisation in each step.

    XLA calls SciPy's LAPACK, whose threads busy-wait after each call and starve XLA's threads.
    """
    return _get_native_pools().limit(limits=1, user_api="blas")


@functools.cache
def _get_native_pools() -> threadpoolctl.ThreadpoolController:
    importlib.import_module("scipy.linalg")  # The controller finds only loaded libraries.
    return threadpoolctl.ThreadpoolController()


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(CORE_COUNT, jax.local_device_count()), _THREAD_PREFIX)
