"""`save_dataset`: writing the native layout, a .npz file with a key for each Dataset field."""

import json
import os
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from jhash.data.dataset import CLASS_FIELDS, ITEM_FIELDS, SPLIT_FIELDS, Dataset
from jhash.data.layouts import DETAIL_PREFIX, VIEW_PREFIX
from jhash.data.lazy_arrays import LazyArray, convert_to_native_dtype, iterate_blocks
from jhash.errors import InputError
from jhash.storage.atomic_write import open_atomic_file
from jhash.storage.paths import PathLike, resolve_path


def save_dataset(path: PathLike, dataset: Dataset) -> None:
    """Writes `dataset` to the .npz file or URL `path`, which is replaced atomically."""
    target = resolve_path(path)
    if target.suffix != ".npz":
        raise InputError(f"path={str(path)!r} does not end in .npz; add that suffix")
    names: tuple[str, ...] = (*ITEM_FIELDS, *CLASS_FIELDS, "unseen", "neighbours", "metric")
    names += SPLIT_FIELDS * dataset.has_own_split
    arrays = {name: value for name in names if (value := getattr(dataset, name)) is not None}
    if dataset.paths is not None:
        directory = target.resolve().parent if isinstance(target, Path) else None
        arrays["paths"] = np.array([_make_portable(image, directory) for image in dataset.paths])
    if dataset.encoders:
        arrays["encoders"] = np.array(json.dumps(dataset.encoders))
    arrays |= {DETAIL_PREFIX + name: values for name, values in dataset.details.items()}
    views = {
        name if name in ("image", "text") else VIEW_PREFIX + name: convert_to_native_dtype(view)
        for name, view in dataset.views.items()
    }
    with open_atomic_file(target) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in (views | arrays).items():
            member = zipfile.ZipInfo(f"{name}.npy")
            # Features compress poorly, and uncompressed members can be memory-mapped.
            member.compress_type = zipfile.ZIP_STORED if name in views else zipfile.ZIP_DEFLATED
            with archive.open(member, "w", force_zip64=True) as stream:
                _write_npy(stream, array)


def _write_npy(stream: IO[bytes], array: Any) -> None:
    if not isinstance(array, LazyArray):
        np.lib.format.write_array(stream, np.asarray(array), allow_pickle=False)
        return
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(stream, header)
    for block in iterate_blocks(array):
        stream.write(block.tobytes())


def _make_portable(image: str, directory: Path | None) -> str:
    """Returns `image` relative to `directory`, or absolute if the data file is in a bucket."""
    if not image or directory is None:
        return image and str(Path(image).absolute())
    try:
        return Path(os.path.relpath(image, directory)).as_posix()
    except ValueError:  # On another Windows drive.
        return image
