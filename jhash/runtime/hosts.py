"""Partitioning work between the processes of a multi-host run.

After `join`, every process must make the same jhash calls with the same arguments. Each computes
one partition, and all receive the complete result.
"""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jhash.errors import InputError

_joined = False


def join(
    coordinator: str | None = None,
    processes: int | None = None,
    process: int | None = None,
    timeout: int = 100,
) -> None:
    """Starts `jax.distributed`, before any other JAX work.

    Args:
        coordinator: "host:port" of process 0, which listens on that address alone. Without it,
            JAX detects a Cloud TPU, Slurm or Open MPI cluster.
        processes: The number of processes.
        process: The index of this process, from 0.
        timeout: Seconds without a heartbeat after which a process counts as failed.
    """
    global _joined
    if coordinator is not None and not (process is not None and 0 <= process < (processes or 0)):
        raise InputError(
            f"coordinator={coordinator!r} requires 0 <= process < processes; "
            f"got process={process}, processes={processes}"
        )
    # JAX's preemption service would intercept SIGTERM and keep running. `Checkpoints` handles the
    # signal during training, and at any other time it must terminate the process.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator,
            heartbeat_timeout_seconds=timeout,
        )
    except ValueError as error:
        raise InputError(f"no cluster was found ({error}); pass a coordinator address") from None
    _joined = True


def get_process_count() -> int:
    """Returns the number of joined processes, which is 1 before `join`."""
    return jax.process_count() if _joined else 1


def get_process_index() -> int:
    """Returns the index of this process, which is 0 before `join`."""
    return jax.process_index() if _joined else 0


def is_writer() -> bool:
    """Returns True in the one process that writes files and prints results."""
    return get_process_index() == 0


def get_row_partition(row_count: int, process: int | None = None) -> range:
    """Returns the consecutive rows assigned to `process`, by default this process."""
    process = get_process_index() if process is None else process
    process_count = get_process_count()
    return range(row_count * process // process_count, row_count * (process + 1) // process_count)


def gather_arrays(array: np.ndarray) -> list[np.ndarray]:
    """Returns each process's `array`, in order. Shapes may differ; ranks and dtypes may not."""
    if get_process_count() == 1:
        return [array]
    shapes = _gather_bytes(np.array(array.shape, np.int64)).view(np.int64)
    padded = np.zeros(max(shapes.prod(axis=1).max(), 1), array.dtype)
    padded[: array.size] = array.ravel()
    parts = _gather_bytes(padded).view(array.dtype)
    return [part[: shape.prod()].reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _gather_bytes(array: np.ndarray) -> Any:
    # Bytes are gathered because JAX would truncate 64-bit values to 32 bits.
    return np.array(multihost_utils.process_allgather(array.view(np.uint8)))
