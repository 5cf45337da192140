"""Limits on input, and the memory and cores that this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from jhash.errors import InputError

MAX_BITS = 4096
# Row indices in one training set or one evaluation are 32-bit. An Index has no such limit.
MAX_ROWS = 2**31 - 1
MAX_IMAGE_PIXELS = 100_000_000

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_core_count() -> int:
    """Returns the number of usable cores: the CPU affinity, capped by any cgroup CPU quota."""
    quotas = [
        *_read_cgroup_values("", "cpu.max"),
        *_read_cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min(
        [_count_schedulable_cores(), *(math.ceil(quota / period) for quota, period in quotas)]
    )


def limit_native_threads() -> None:
    """Applies a cgroup CPU quota to XLA, BLAS and OpenMP, which read only the CPU affinity.

    It affects libraries that start later, and keeps any value that the user has set.
    """
    if (core_count := get_core_count()) < _count_schedulable_cores():
        for variable in ("PJRT_NPROC", "OMP_NUM_THREADS"):
            os.environ.setdefault(variable, str(core_count))


def get_memory_limit() -> int:
    """Returns the usable memory in bytes: the physical memory, capped by any cgroup limit."""
    import psutil  # Its import is slow, and most runs of `jhash search` never reach it.

    limits = [
        *_read_cgroup_values("", "memory.max"),
        *_read_cgroup_values("memory", "memory.limit_in_bytes"),
    ]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def check_memory(
    description: str, byte_count: float, advice: str, limit: float | None = None
) -> None:
    """Raises `InputError` if `byte_count` exceeds `limit`, by default the memory limit."""
    limit = limit or get_memory_limit()
    if byte_count > limit:
        raise InputError(
            f"{description} needs about {byte_count / 1e9:,.1f} GB of memory and there are "
            f"{limit / 1e9:,.1f} GB; {advice}"
        )


def _count_schedulable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _read_cgroup_values(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yields the integers in `file_names` for this process's cgroup and each limited ancestor.

    `controller` is a cgroup v1 controller, or "" for cgroup v2. A container without a cgroup
    namespace sees the host's path for its cgroup, but has that cgroup mounted as the root.
    """
    lines = _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            cgroup = PurePosixPath(path.lstrip("/"))
            for ancestor in (cgroup, *cgroup.parents):
                files = [_CGROUP_ROOT / controller / ancestor / name for name in file_names]
                # No limit is written as "max" in v2, and as -1 in v1.
                with contextlib.suppress(OSError, ValueError):
                    values = [int(word) for file in files for word in file.read_text().split()]
                    if min(values) > 0:
                        yield values
