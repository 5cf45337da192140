"""Lists of arrays on disk: safetensors for models, orbax for checkpoints and version 1 models.

The manifest holds each array's dtype and shape, as `describe_arrays` returns them.
"""

import contextlib
import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from jhash import limits

type ArraySpecs = Sequence[tuple[str, Sequence[int]]]

_SAFETENSORS_NAME = "arrays.safetensors"
_ORBAX_NAME = "arrays"


def describe_arrays(arrays: Sequence[np.ndarray]) -> ArraySpecs:
    """Returns the dtype name and the shape of each array."""
    return [(array.dtype.name, array.shape) for array in arrays]


def write_safetensors(contents: Path, arrays: Sequence[np.ndarray]) -> None:
    """Writes `arrays` to one file in the directory `contents`, keyed by list index."""

    def convert_array(array: np.ndarray) -> np.ndarray:
        array = np.asarray(array, order="C")  # safetensors ignores strides.
        # Its NumPy reader lacks bfloat16, the 8-bit floats and complex128, so they become bytes.
        is_supported = re.fullmatch(r"bool|(u?int|float)(8|16|32|64)", array.dtype.name)
        return array if is_supported else array.reshape(-1).view(np.uint8)

    tensors = {str(index): convert_array(array) for index, array in enumerate(arrays)}
    (contents / _SAFETENSORS_NAME).write_bytes(safetensors.numpy.save(tensors))


def read_safetensors(contents: Path, specs: ArraySpecs) -> list[np.ndarray]:
    """Returns the arrays that `write_safetensors` wrote to `contents`."""
    _check_memory(contents, specs)
    tensors = safetensors.numpy.load((contents / _SAFETENSORS_NAME).read_bytes())
    return [
        tensors[str(index)].reshape(-1).view(dtype).reshape(shape)
        for index, (dtype, shape) in enumerate(specs)
    ]


def write_orbax(contents: Path, arrays: Sequence[np.ndarray]) -> None:
    """Writes `arrays` as an orbax checkpoint in the directory `contents`."""
    with _link_plain_path(contents) as directory:
        try:
            _build_checkpointer().save(directory / _ORBAX_NAME, _index_nonempty_arrays(arrays))
        except ValueError as error:  # TensorStore reports a full disk as ValueError.
            raise OSError(f"could not write {contents}: {str(error).partition(' [')[0]}") from error


def read_orbax(contents: Path, specs: ArraySpecs) -> list[np.ndarray]:
    """Returns the arrays that `write_orbax` wrote to `contents`."""
    _check_memory(contents, specs)
    import orbax.checkpoint as ocp

    arrays = [np.empty(shape, dtype) for dtype, shape in specs]
    expected = _index_nonempty_arrays(arrays)
    checkpointer = _build_checkpointer()
    with _link_plain_path(contents) as directory:
        metadata = checkpointer.metadata(directory / _ORBAX_NAME).item_metadata
        if any(tuple(metadata[key].shape) != array.shape for key, array in expected.items()):
            raise ValueError("the array shapes differ from the manifest")
        as_numpy = dict.fromkeys(expected, ocp.RestoreArgs(restore_type=np.ndarray))
        stored = checkpointer.restore(directory / _ORBAX_NAME, item=expected, restore_args=as_numpy)
    return [np.asarray(stored.get(str(index), array)) for index, array in enumerate(arrays)]


def _check_memory(contents: Path, specs: ArraySpecs) -> None:
    byte_count = sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in specs)
    limits.check_memory(f"{contents.parent}", byte_count, "it is corrupt, or needs more memory")


def _index_nonempty_arrays(arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """orbax rejects empty arrays, which their specs describe completely."""
    return {str(index): array for index, array in enumerate(arrays) if array.size}


@contextlib.contextmanager
def _link_plain_path(directory: Path) -> Iterator[Path]:
    """Yields a path to `directory` without glob or non-UTF-8 characters, which break orbax."""
    if re.fullmatch(r"[\w ./\\:-]+", str(directory)):
        yield directory
        return
    with tempfile.TemporaryDirectory() as parent:
        link = Path(parent, "contents")
        link.symlink_to(directory, target_is_directory=True)
        yield link


def _build_checkpointer() -> Any:
    """Returns a synchronous checkpointer that does not wait for other hosts."""
    import orbax.checkpoint as ocp  # The import takes about a second.

    process = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)
