"""The flags that run a launcher on several hosts."""

import os
import sys
from pathlib import Path

from absl import flags

_DISTRIBUTED = flags.DEFINE_bool(
    "distributed", False, "Run as one process of a Cloud TPU, Slurm or Open MPI job."
)
_COORDINATOR = flags.DEFINE_string(
    "coordinator", None, "Run as one of several processes, with process 0 at this host:port."
)
_PROCESSES = flags.DEFINE_integer("processes", None, "With --coordinator: the process count.")
_PROCESS = flags.DEFINE_integer("process", None, "With --coordinator: the process index, from 0.")


def join_hosts() -> None:
    """Joins the other processes, if the flags request it. Only process 0 prints results."""
    if _DISTRIBUTED.value or _COORDINATOR.value:
        from jhash.runtime import hosts

        hosts.join(_COORDINATOR.value, _PROCESSES.value, _PROCESS.value)
        if not hosts.is_writer():
            sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    elif _PROCESSES.value is not None or _PROCESS.value is not None:
        raise flags.ValidationError("--processes and --process need --coordinator")
