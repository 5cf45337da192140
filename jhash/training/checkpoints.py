"""Saving and restoring the state of a training run."""

import contextlib
import dataclasses
import hashlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jhash.errors import InputError
from jhash.runtime import hosts
from jhash.storage import arrays as array_storage
from jhash.storage import atomic_write, versioned_directory
from jhash.storage.manifest import Manifest
from jhash.storage.paths import PathLike, resolve_path
from jhash.training.method import LoopState, Method
from jhash.training.sharding import RowSharding

_KIND = "checkpoint"
_CHECKPOINT_FORMAT = 1


class Checkpoints:
    """Pass to `fit` to save its state periodically, and on SIGTERM.

    The same `fit` call then resumes, and returns the model of an uninterrupted run.

    Args:
        path: A local directory or a bucket URL. It must be new, empty or a checkpoint.
        seconds: The minimum interval between periodic saves.

    Attributes:
        resumed_step: The step that `fit` resumed from, or 0.
    """

    def __init__(self, path: PathLike, seconds: float = 60.0) -> None:
        self.path, self.seconds = resolve_path(path), seconds
        versioned_directory.check_replaceable(self.path, _KIND)
        if hosts.is_writer():
            atomic_write.check_writable(self.path)
        self.resumed_step = 0
        self._is_terminating = False
        self._previous_handler: Any = signal.SIG_DFL

    def resume(self, run: Any, loop: LoopState, layout: RowSharding) -> tuple[int, LoopState]:
        """Returns the saved step and state, or 0 and `loop`. `run` is (method, key, checksums)."""
        method, key, checksums = run
        self._run = {
            "method": type(method).__name__,
            **_format_hyperparameters(method),
            "seed": str(jax.random.key_data(key)),
            "data": hashlib.sha256(np.array(jax.tree.leaves(checksums)).tobytes()).hexdigest(),
        }

        def read_state(contents: Path, manifest: Manifest) -> tuple[int, LoopState]:
            self._check_run(manifest["run"], method)
            arrays = array_storage.read_orbax(contents, manifest["arrays"])
            template = jax.tree.map(_unwrap_key, loop)
            self._check_shapes(arrays, jax.eval_shape(layout.trim, template))
            return manifest["step"], jax.tree.map(_wrap_key, layout.scatter(arrays, template), loop)

        step = 0
        if versioned_directory.get_revision(self.path, _KIND):
            step, loop = versioned_directory.read_directory(
                self.path, _KIND, _CHECKPOINT_FORMAT, read_state
            )
        steps = np.concatenate(hosts.gather_arrays(np.array([step]))).tolist()
        if len(set(steps)) > 1:
            raise InputError(
                f"the processes read the steps {steps} from {self.path}; keep checkpoints on a "
                "shared file system or in a bucket"
            )
        self.resumed_step, self._last_save_time = step, time.monotonic()
        return step, loop

    @contextlib.contextmanager
    def defer_termination(self) -> Iterator[None]:
        """Defers SIGTERM until `save_if_due` has saved the state, or the block ends."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not is_main_thread or signal.getsignal(signal.SIGTERM) in (signal.SIG_IGN, None):
            yield
            return

        def record_signal(*_: Any) -> None:
            self._is_terminating = True

        self._previous_handler = signal.signal(signal.SIGTERM, record_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, self._previous_handler)
        if self._is_terminating:
            self._exit_process()

    def save_if_due(self, step: int, loop: LoopState, layout: RowSharding) -> None:
        """Saves the state after `step` steps if a save is due, and exits after a SIGTERM."""
        is_due = time.monotonic() - self._last_save_time >= self.seconds
        # All processes must act at the same step, whichever one's clock or signal triggers it.
        requests = hosts.gather_arrays(np.array([is_due, self._is_terminating]))
        is_due, is_terminating = np.any(requests, axis=0)
        if not (is_due or is_terminating):
            return
        state = layout.gather(jax.tree.map(_unwrap_key, loop))
        if hosts.is_writer():
            arrays = list(map(np.asarray, jax.tree.leaves(state)))
            specs = array_storage.describe_arrays(arrays)
            metadata = {"step": step, "run": self._run, "arrays": specs}
            with versioned_directory.write_directory(
                self.path, _KIND, _CHECKPOINT_FORMAT, metadata
            ) as contents:
                array_storage.write_orbax(contents, arrays)
        self._last_save_time = time.monotonic()
        if is_terminating:
            hosts.gather_arrays(np.zeros(1))  # No process exits before the save is complete.
            if hosts.is_writer():
                message = f"SIGTERM: saved step {step} to {self.path}; repeat the run to resume"
                print(message, file=sys.stderr, flush=True)
            self._exit_process()

    def remove(self) -> None:
        """Deletes the checkpoint, and no other file in its directory."""
        if hosts.is_writer():
            versioned_directory.remove_directory(self.path, _KIND)

    def _exit_process(self) -> None:
        """Calls the program's own SIGTERM handler, or exits with the shell's status for SIGTERM."""
        self._is_terminating = False
        if not callable(self._previous_handler):
            # Raising the signal would not terminate process 1 of a container.
            sys.exit(128 + signal.SIGTERM)
        self._previous_handler(signal.SIGTERM, None)

    def _check_run(self, saved_run: dict[str, str], method: Method) -> None:
        # A hyperparameter that is newer than the checkpoint had its default value then.
        defaults = {
            field.name: field.default
            for field in dataclasses.fields(method)
            if field.name not in saved_run and field.default is not dataclasses.MISSING
        }
        saved_run = _format_hyperparameters(method.replace(**defaults)) | saved_run
        for name, value in self._run.items():
            if saved_run[name] != value:
                raise InputError(
                    f"{self.path} is from a run with another {name} ({saved_run[name]:.60}, not "
                    f"{value:.60}); repeat that run to resume it, or delete the checkpoint"
                )

    def _check_shapes(self, arrays: list[np.ndarray], state: LoopState) -> None:
        if [array.shape for array in arrays] != [leaf.shape for leaf in jax.tree.leaves(state)]:
            raise InputError(
                f"the state in {self.path} has other shapes than this run's, so the code of the "
                "method or its network has changed; restore that code, or delete the checkpoint"
            )


def _format_hyperparameters(method: Method) -> dict[str, str]:
    return {name: str(value) for name, value in method.describe_settings().items()}


def _is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrap_key(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _wrap_key(data: jax.Array, like: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like)) if _is_key(like) else data
